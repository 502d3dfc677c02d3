"""Core-hours against the requests and times of the pods themselves."""

import contextlib
import shutil
import subprocess
import threading
import time
from datetime import datetime
from pathlib import Path

import pytest
from engines import NAMESPACE

BURSTS = Path(__file__).parents[1] / "project/bursts.py"


@contextlib.contextmanager
def pods_records():
    """Give the CPUs that each pod requested, and the seconds for which its command ran."""
    state = ".status.containerStatuses[?(@.name=='roving')].state"
    facts = ".metadata.name", ".spec.containers[0].resources.requests.cpu"
    facts += f"{state}.*.startedAt", f"{state}.terminated.finishedAt"
    line = " ".join(f"{{{fact}}}" for fact in facts) + r'{"\n"}'
    watch = "kubectl", f"--namespace={NAMESPACE}", "get", "pods", "--watch"
    pods = {}

    def follow():
        for name, cpu, *times in map(str.split, watcher.stdout):
            if times:  # A deleted pod may go without saying when it ended. This is its last word.
                start, *end = (datetime.fromisoformat(each).timestamp() for each in times)
                seconds = (end[0] if end else int(time.time())) - start
                pods[name] = int(cpu.removesuffix("m")) / 1000, seconds

    words = *watch, f"--output=jsonpath={line}"
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True) as watcher:
        (follower := threading.Thread(target=follow)).start()
        try:
            yield pods.values()
        finally:
            watcher.kill()
            follower.join()


@pytest.mark.long
def test_the_hours_of_a_bursty_load_agree_with_the_pods(user):
    shutil.copy(BURSTS, user.folder)
    options = "--on=kubernetes", "--name=bursts", f"--volume={user.volume}", "--detach"
    with pods_records() as pods:
        user("run", *options, "python", "bursts.py", "12", "0.25", "0")
        assert user.ended("bursts") == "finished"
    assert len(pods) == 1 + 2 * 3  # The pool grew to its maximum twice.
    charged = sum(cpus * seconds for cpus, seconds in pods) / 3600
    reported = user.status("bursts")["core_hours"]  # It is read from the claim.
    print(f"{reported:.6f} core-hours reported, and {charged:.6f} charged")
    assert reported == pytest.approx(charged, rel=0.1)
