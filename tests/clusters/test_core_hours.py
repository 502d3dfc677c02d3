"""Runs' core-hours on every remote backend, and against what the engines themselves record."""

import contextlib
import json
import shutil
import subprocess
import time
from datetime import datetime
from pathlib import Path

import pytest
from engines import IS_HOSTS_LAB, NAMESPACE, REMOTE, command, eventually

BURSTS = Path(__file__).with_name("project") / "bursts.py"
HOLDS = """
    import time, roving
    if __name__ == "__main__":
        with roving.Pool(1, cpu=2) as pool:
            pool.apply(time.sleep, (1,))
            while not roving.should_stop():
                time.sleep(0.1)
"""


@pytest.mark.parametrize("backend", REMOTE)
@pytest.mark.long_on("kubernetes", "ssh", "ray")
def test_a_run_counts_its_jobs_while_it_lives_and_keeps_the_figure(backend, user):
    user.write("holds.py", HOLDS)
    began = time.time()
    user("run", f"--on={backend}", "--name=holds", "--detach", "python", "holds.py")
    user.working("holds", 1)
    live = user.status("holds")["core_hours"]
    user("stop", "holds")
    final = json.loads(user("status", "holds", "--json").stdout)
    assert 2 / 3600 < live <= final["core_hours"] < 4 * (time.time() - began) / 3600
    record = json.loads((user.folder / "runs/holds/run.json").read_text())
    assert record["core_hours"] == pytest.approx(final["core_hours"], rel=0.1)
    assert final["gpu_hours"] == 0


@contextlib.contextmanager
def slurms_records(folder):
    """Give the CPUs and seconds of each job that ends within the block, from the completion log."""

    def ended():
        fields = "--format=JobID,NCPUS,Start,End"
        return set(command("sacct", "--completion", "-nP", fields).splitlines())

    before, jobs = ended(), []
    yield jobs
    eventually(lambda: not command("squeue", "--noheader"))
    for _, cpus, start, end in (line.split("|") for line in ended() - before):
        jobs.append((int(cpus), seconds_between(start, end)))


@contextlib.contextmanager
def pods_records(folder):
    """Give the CPUs that each pod requested, and the seconds for which its command ran."""
    container = ".status.containerStatuses[?(@.name=='roving')].state.terminated"
    facts = ".metadata.name", ".spec.containers[0].resources.requests.cpu"
    facts += f"{container}.startedAt", f"{container}.finishedAt"
    line = " ".join(f"{{{fact}}}" for fact in facts) + r'{"\n"}'
    watch = "kubectl", f"--namespace={NAMESPACE}", "get", "pods", "--watch"
    jobs = []
    with open(folder / "pods", "w") as log:
        watcher = subprocess.Popen([*watch, f"--output=jsonpath={line}"], stdout=log)
    with watcher:
        try:
            yield jobs
        finally:
            watcher.kill()
    lines = [line.split() for line in (folder / "pods").read_text().splitlines()]
    for cpu, start, end in {name: rest for name, *rest in lines if rest[1:]}.values():
        cpus = int(cpu[:-1]) / 1000 if cpu.endswith("m") else int(cpu)
        jobs.append((cpus, seconds_between(start, end)))


def seconds_between(start, end):
    return (datetime.fromisoformat(end) - datetime.fromisoformat(start)).total_seconds()


@pytest.mark.long
def test_the_hours_of_a_bursty_load_agree_with_the_engines(user, tmp_path):
    backend, records, cpu = (
        ("slurm", slurms_records, "2") if IS_HOSTS_LAB else ("kubernetes", pods_records, "0.25")
    )
    shutil.copy(BURSTS, user.folder)
    options = f"--on={backend}", "--name=bursts", f"--volume={user.volume}", "--detach"
    with records(tmp_path) as jobs:
        user("run", *options, "python", "bursts.py", "10", cpu, "0")
        assert user.ended("bursts") == "finished"
    assert len(jobs) == 1 + 2 * 3  # The pool grew to its maximum twice.
    charged = sum(cpus * seconds for cpus, seconds in jobs) / 3600
    reported = user.status("bursts")["core_hours"]
    print(f"{backend}: {reported:.6f} core-hours reported, {charged:.6f} charged")
    assert reported == pytest.approx(charged, rel=0.1)
