"""Real engines only. One that is missing fails these tests; nothing here is ever skipped."""

import contextlib
import dataclasses
import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import engines
import pytest
from engines import (
    BASE_IMAGE,
    CLAIM,
    CONTAINERS,
    IS_HOSTS_LAB,
    NAMESPACE,
    REGISTRY,
    VENV_CLAIM,
    apply,
    eventually,
    kubectl,
)

import roving
from roving._runs import index, provision

PROJECT = Path(__file__).with_name("project")


@pytest.hookimpl(tryfirst=True)  # Before `-m` chooses.
def pytest_collection_modifyitems(items):
    for item in items:
        item.add_marker(pytest.mark.timeout(900))
        slow = item.get_closest_marker("long_on")
        if slow and item.callspec.params["backend"] in slow.args:
            item.add_marker(pytest.mark.long)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped:
        report.outcome, report.longrepr = (
            "failed",
            f"Skipped, which is a failure: {report.longrepr}",
        )
    return report


def make_claim(name, folder):
    """The lab has no StorageClass, so there the volume is that folder."""
    wanted = {
        "accessModes": ["ReadWriteMany"],
        "storageClassName": os.environ.get("TEST_STORAGE_CLASS", ""),
    }
    size = {"storage": "1Gi"}
    if "LAB" in os.environ:
        place = {
            "hostPath": {"path": str(folder)},
            "claimRef": {"namespace": NAMESPACE, "name": name},
            "persistentVolumeReclaimPolicy": "Retain",
        }
        volume = f"{NAMESPACE}-{name}"
        apply("v1", "PersistentVolume", volume, spec={**wanted, **place, "capacity": size})
    apply("v1", "PersistentVolumeClaim", name, spec={**wanted, "resources": {"requests": size}})


@pytest.fixture(autouse=True, scope="session")
def namespace(tmp_path_factory):
    if IS_HOSTS_LAB:
        yield
        return
    kubectl("create", "namespace", NAMESPACE)
    (disk := tmp_path_factory.mktemp("claim")).chmod(0o777)
    claims = {CLAIM: disk} | ({VENV_CLAIM: sys.prefix} if "LAB" in os.environ else {})
    for name, folder in claims.items():
        make_claim(name, folder)
    # Only the base image, which the tests' own images are built on, is ever named.
    os.environ |= {
        "ROVING_NAMESPACE": NAMESPACE,
        "ROVING_BASE_IMAGE": BASE_IMAGE,
        "ROVING_REGISTRY": REGISTRY,
    }
    yield
    kubectl("delete", "namespace", NAMESPACE, "--wait=false")
    if "LAB" in os.environ:
        volumes = (f"{NAMESPACE}-{name}" for name in claims)
        kubectl("delete", "persistentvolume", *volumes, "--wait=false")


@pytest.fixture(autouse=True)
def nothing_is_left_on_the_engines(namespace):
    before = engines.jobs()
    yield
    try:
        eventually(lambda: engines.jobs() <= before, "the engines to be clear", 90)
    except AssertionError:
        left = engines.jobs() - before
        engines.command("scancel", "--me") if IS_HOSTS_LAB else engines.clear_kubernetes()
        pytest.fail(f"Left behind: {left}")


@pytest.fixture
def use(monkeypatch):
    """Choose a backend for this process, which then drives workers in the bare image."""
    monkeypatch.chdir(PROJECT)
    monkeypatch.syspath_prepend(PROJECT)

    def choose(backend, **settings):
        image = {"image": BASE_IMAGE} if backend in CONTAINERS else {}
        roving.init(backend, **image | settings)

    return choose


@pytest.fixture
def tasks(use):
    import tasks

    return tasks


class User:
    """Someone at a terminal, in a project's folder."""

    def __init__(self, folder):
        self.folder = folder
        self.started = []
        self.volume = CLAIM
        if IS_HOSTS_LAB:
            self.volume = str(folder.parent / "shared disk")
            os.mkdir(self.volume)

    def write(self, name, text):
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / name).write_text(textwrap.dedent(text))

    def start(self, *words, python=("-m", "roving"), **variables):
        process = subprocess.Popen(
            [sys.executable, *python, *words],
            cwd=self.folder,
            env=os.environ | variables,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        self.started.append(process)
        return process

    def __call__(self, *words, status=0, input="", **options):
        process = self.start(*words, **options)
        out, err = process.communicate(input, timeout=800)
        assert process.returncode == status, out + err
        return subprocess.CompletedProcess(words, status, out, err)

    def status(self, run):
        """Asked in this process: to start another for each look would starve what is awaited."""
        with contextlib.chdir(self.folder):
            return dataclasses.asdict(roving.Run(run).status())

    def ended(self, run):
        """How the run ends."""
        eventually(lambda: self.status(run)["state"] not in ("pending", "running"), f"{run} to end")
        return self.status(run)["state"]

    def working(self, run, count):
        """The run's workers, once there are `count` and each has done a task."""

        def look():
            status = self.status(run)
            assert status["state"] in ("pending", "running"), self("logs", run).stdout
            workers = status["workers"]
            return len(workers) == count and all(w["tasks_done"] for w in workers) and workers

        return eventually(look, f"{count} workers to work")


@pytest.fixture
def user(tmp_path, monkeypatch):
    monkeypatch.setenv("ROVING_HOME", str(tmp_path / "home"))
    name = """my "project's" 100%j"""
    (tmp_path / name).mkdir()
    shutil.copy(PROJECT / "roving.toml", tmp_path)
    user = User(tmp_path / name)
    yield user
    for process in user.started:
        with process:
            process.kill()
    roving.init()
    with contextlib.chdir(user.folder):
        for entry in index.entries():
            if user.status(entry.id)["state"] in ("pending", "running"):
                user("stop", entry.id)
        list(provision.clean(on=None, forget=False))
