"""What `--dry-run` prints, which needs no engine."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml


@pytest.fixture
def dry_run(tmp_path):
    def run(*options, status=0, before=()):
        command = [sys.executable, "-m", "roving", *before, "run", "--dry-run", *options, "true"]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == status, done.stderr
        return done.stderr if status else done.stdout

    return run


@pytest.mark.slow
def test_fibers_flags_and_a_drivers_least_rights(dry_run):
    flags = "-a", "--gpu", "2", "--cpu", "4", "--memory", "1000", "-v", "results"
    text = dry_run("--on", "kubernetes", *flags, before=["-d", "example.org/team"])
    job, _, role, *_ = yaml.safe_load_all(text)
    (container,) = job["spec"]["template"]["spec"]["containers"]
    assert container["image"].startswith("example.org/team/")
    assert container["resources"]["limits"] == {"memory": "1000Mi", "nvidia.com/gpu": "2"}
    assert container["volumeMounts"][-1]["mountPath"] == "/persistent"
    assert {rule["resources"][0]: rule["verbs"] for rule in role["rules"]}["secrets"] == ["create"]
    alone = dry_run("--on", "kubernetes", "--image", "i", "--workers-on", "local")
    kinds = {each["kind"] for each in yaml.safe_load_all(alone)}
    assert kinds == {"Job", "Secret", "PersistentVolumeClaim"}


@pytest.mark.long
def test_large_code_goes_on_a_claim_that_is_named_by_its_content(dry_run, tmp_path):
    def code_claim():
        job, *_, own, code = yaml.safe_load_all(dry_run("--on", "kubernetes", "--image", "i"))
        modes = own["spec"]["accessModes"], code["spec"]["accessModes"]
        assert modes == (["ReadWriteOnce"], ["ReadWriteMany"])
        mount = job["spec"]["template"]["spec"]["containers"][0]["volumeMounts"][-1]
        assert (mount["mountPath"], mount["readOnly"]) == ("/roving-code", True)
        return code["metadata"]["name"]

    (tmp_path / "table.bin").write_bytes(os.urandom(13 << 20))
    first = code_claim()
    assert code_claim() == first
    (tmp_path / "edit").touch()
    assert code_claim() != first


def test_docker_is_asked_for_what_the_options_say(dry_run, tmp_path):
    options = "--gpu", "1", "--cpu", "1.5", "--memory", "1G", "-v", ".:/data:ro"
    host = json.loads(dry_run("--on", "docker", *options))["create"]["HostConfig"]
    assert (host["NanoCpus"], host["Memory"]) == (1_500_000_000, 1 << 30)
    assert host["DeviceRequests"][0]["Count"] == 1
    assert host["Mounts"] == [
        {"Type": "bind", "Source": str(tmp_path), "Target": "/data", "ReadOnly": True}
    ]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_pod_template_is_laid_over_rovings(dry_run, tmp_path, encoding):
    template = """\
apiVersion: v1
kind: Pod
metadata: {name: mine, labels: {team: café}}
spec:
  securityContext: null
  tolerations: [{key: spot}]
  containers:
  - {name: main, env: [{name: PYTHONUNBUFFERED, value: ""}]}
  - {name: sidecar, image: other}
"""
    (tmp_path / "pod.yaml").write_text(template, encoding, newline="\r\n")
    text = dry_run("--on", "kubernetes", "--image", "i", "--option", "pod_template=pod.yaml")
    pod = next(yaml.safe_load_all(text))["spec"]["template"]
    ours, sidecar = pod["spec"]["containers"]
    assert (pod["metadata"]["labels"]["team"], ours["image"], sidecar["image"]) == (
        "café",
        "i",
        "other",
    )
    assert {"name": "PYTHONUNBUFFERED", "value": ""} in ours["env"]
    assert ("securityContext" in pod["spec"], len(pod["spec"]["tolerations"])) == (False, 3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--on kubernetes --name 1st_Try", "Try --name run-1st-try."),
        ("--on kubernetes --image i -v a --out /elsewhere", "on no volume"),
        ("--on kubernetes --workers-on docker", "cannot start workers on docker"),
        ("--on kubernetes --option namespce=a", "Did you mean 'namespace'"),
        ("--on kubernetes --option namespace=a/b", "must be lower-case"),
        ("--on docker -v a:/roving", "DEST of its own"),
        ("--on docker --nodes 2", "on one machine"),
        ("--on slurm --nodes 2 uv run torchrun --nnodes=2", "Add --replicas 2"),
        ("--on docker -v a:relative", "absolute DEST"),
        ("--on dokcer", "Did you mean 'docker'"),
        ("--image i", "this machine's own Python"),
        ("--time soon", 'such as "90m"'),
        ("-e NOT_SET_HERE", "it is not set here"),
        ("--secret KEY=hunter2", "by its name alone"),
        ("-e TOKEN=hunter2 -e 1=a", "cannot name a variable"),
        ("--on docker --mirror backup", "would end with the job"),
        ("--requeue 2", "needs --time"),
        ("--on docker --no-ship --include a", "nothing is"),
        ("--mirror s4://bucket", "knows no s4://"),
    ],
)
def test_a_wrong_option_is_one_line(dry_run, options, message):
    said = dry_run(*options.split(), status=2).splitlines()
    assert message in said[-1]
    assert "hunter2" not in said[-1]


def test_the_doctor_says_that_ssh_needs_hosts(tmp_path):
    command = [sys.executable, "-m", "roving", "doctor", "--on", "ssh"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert "SSH needs hosts" in done.stdout + done.stderr
    assert "Traceback" not in done.stderr


PLUG_IN = """
import functools, os, subprocess, sys
from typing import NamedTuple
import msgspec
from roving.backends import INDEX_VARIABLE, Backend, JobStatus, WorkerJobs

class Processes(WorkerJobs):
    def __init__(self, settings):
        super().__init__(settings)
        self.jobs = {}
    def listen_address(self):
        return "127.0.0.1"
    def submit(self, spec, count):
        options = self.settings.options
        for index in range(count):
            own = {INDEX_VARIABLE: str(index), "GREETING": options.greeting * options.times}
            job = subprocess.Popen(
                [sys.executable, "-"], stdin=subprocess.PIPE, env=os.environ | own
            )
            with job.stdin:
                job.stdin.write(spec.program)
            self.jobs[str(job.pid)] = job
        return list(self.jobs)[-count:]
    def status(self, ids):
        codes = {job: self.jobs[job].poll() for job in ids}
        return {
            job: JobStatus("running") if code is None else JobStatus.exited(code)
            for job, code in codes.items()
        }
    def logs(self, job_id):
        return ""
    def cancel(self, ids):
        for job in map(self.jobs.pop, ids):
            job.kill()
            job.wait()

class Greeter(Backend):
    class Options(BASE):
        greeting: str = ""
        times: int = 1
    @functools.cached_property
    def workers(self):
        return Processes(self.settings)
"""


BATCH_PLUG_IN = """
from typing import Annotated, NamedTuple
from roving.backends import BatchBackend, PerRole

class Greeter(BatchBackend):
    class Options(NamedTuple):
        queue: Annotated[str, PerRole()] = "short"
        site: str = ""
    index_variable, cancel_command = "INDEX", ("cancel",)
    def submit_command(self, request):
        return ["enqueue", self.settings.options.queue]
    def job_id(self, output):
        return output
    def query(self):
        return {}
"""


def install_plug_in(folder, source):
    (info := folder / "extra-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: extra\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[roving.backends]\ngreeter = extra:Greeter\n")
    (folder / "extra.py").write_text(source)


@pytest.mark.slow
def test_a_role_can_give_those_options_of_a_plug_in_that_are_per_role(tmp_path, dry_run):
    install_plug_in(tmp_path, BATCH_PLUG_IN)
    (tmp_path / "job.yaml").write_text("{on: greeter, roles: {a: {queue: long}, b: {}}}")
    command = [sys.executable, "-m", "roving", "run", "--dry-run", "-f", "job.yaml", "true"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert done.stderr.count('queue: "long"') == 1
    assert "enqueue short" in done.stdout
    (tmp_path / "job.yaml").write_text("{on: greeter, roles: {a: {site: north}}}")
    assert "roles.a.site is the whole group's" in dry_run("-f", "job.yaml", status=2)


@pytest.mark.parametrize("base", ["msgspec.Struct", "object"])
def test_a_plug_ins_options_must_be_frozen(tmp_path, dry_run, base):
    install_plug_in(tmp_path, PLUG_IN.replace("BASE", base))
    assert "Change that class in extra." in dry_run("--on", "greeter", status=2)


@pytest.mark.parametrize("base", ["NamedTuple", "msgspec.Struct, frozen=True"])
def test_another_package_can_add_a_backend_with_plain_options(tmp_path, scripts, dry_run, base):
    install_plug_in(tmp_path, PLUG_IN.replace("BASE", base))
    source = """
        import os, roving
        roving.init("greeter", greeting="hello", times="2")
        with roving.Pool(1) as pool:
            print(pool.apply(os.getenv, ("GREETING",)))
    """
    assert scripts.output(source) == "hellohello"
    assert "greeter runs only workers" in dry_run("--on", "greeter", status=2)


def test_the_manuals_backend_runs_a_pool(tmp_path, scripts):
    page = (Path(__file__).parents[2] / "docs/how-to/add-a-backend.md").read_text()
    (example,) = (b for b in re.findall(r"(?s)```python\n(.*?)```", page) if "(Backend)" in b)
    install_plug_in(tmp_path, f"{example}\nGreeter = ProcessBackend")
    source = """
        import roving
        roving.init("greeter")
        with roving.Pool(2) as pool:
            print(pool.map(abs, [-1, -2]))
    """
    assert scripts.output(source) == "[1, 2]"


PLUG_IN_WITH_DRIVERS = """
import contextlib, functools, os, shutil, subprocess, sys
from pathlib import Path
from roving.backends import *

JOBS = Path(os.environ["ROVING_HOME"], "jobs")

class Drivers(DriverJobs):
    python, keeps_output = sys.executable, False
    def render(self, spec):
        return spec.job_name
    def submit(self, spec):
        own = {"work": "work", "bundle": ["bundle"], "leaves_status": True}
        (folder := JOBS / spec.job_name).mkdir(parents=True)
        for name, data in (job_runner_files(spec.runner | own) | {"bundle": spec.bundle}).items():
            (folder / name).write_bytes(data)
        variables = os.environ | spec.variables | spec.secrets
        subprocess.run([self.python, "job_runner.py", "orders.json"], cwd=folder, env=variables)
        return spec.job_name
    def status(self, job):
        if (status := JOBS / job / "status").exists():
            return JobStatus.exited(int(status.read_text()))
    def execute(self, job, command, streams, worker=None):
        stdin, stdout, stderr, _ = streams
        return subprocess.call(command, stdin=stdin, stdout=stdout, stderr=stderr)
    def stop(self, job): ...
    def remove(self, job):
        shutil.rmtree(JOBS / job)

class InJobs(RemoteStorage):
    def __init__(self, drivers):
        self.drivers = drivers
    def own_place(self, name, run_id):
        return Place(f"{JOBS}/{name}-{run_id}/run", stash=f"{JOBS}/{name}-{run_id}/stash")
    def open(self, job, place):
        return contextlib.nullcontext(Files(self.drivers, job))

class Greeter(Backend):
    workers = None
    drivers = functools.cached_property(lambda self: Drivers(self.settings))
    storage = functools.cached_property(lambda self: InJobs(self.drivers))
"""


def test_a_plug_in_can_run_a_driver_in_a_copy_with_public_names(tmp_path, monkeypatch):
    monkeypatch.setenv("ROVING_HOME", str(tmp_path / "home"))
    (project := tmp_path / "project").mkdir()
    install_plug_in(project, PLUG_IN_WITH_DRIVERS)
    (project / "main.py").write_text("import os; open('where.txt', 'w').write(os.getcwd())")
    command = [sys.executable, "-m", "roving", "run", "--on", "greeter", sys.executable, "main.py"]
    subprocess.run(command, cwd=project, check=True)
    assert (project / "where.txt").read_text().startswith(str(tmp_path / "home/jobs"))
