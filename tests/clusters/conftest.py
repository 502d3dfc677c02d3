"""Real engines only. One that is missing fails these tests; nothing here is ever skipped."""

import os
import sys
from pathlib import Path

import pytest
from engines import (
    BASE_IMAGE,
    CLAIM,
    CONTAINERS,
    IS_HOSTS_LAB,
    NAMESPACE,
    REGISTRY,
    VENV_CLAIM,
    LabEngines,
    apply,
    kubectl,
)

import roving
from roving.backends.testing import User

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
def nothing_is_left_on_the_engine(namespace):
    with LabEngines().left_clear():
        yield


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


@pytest.fixture
def user(tmp_path):
    with User.at(LabEngines(), tmp_path) as user:
        yield user
