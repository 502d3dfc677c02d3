"""Which driver gives way, of several that hold what their workers need."""

from types import SimpleNamespace

import pytest

from roving.backends import Resources, Settings, _gpus
from roving.backends._gpus import WaitingDriver
from roving.backends._kubernetes import deadlock

pytestmark = pytest.mark.pure

OF_QUEUE = "insufficient unused quota for cpu in flavor lab, {} more needed"
OF_NAMESPACE = "exceeded quota: q, requested: {0}=1, used: {0}=2, limited: {0}=2"


@pytest.mark.parametrize(
    ("gpus", "wanted", "gives_way"),
    [
        ({"a": 1, "b": 1}, (1, 1), [False, True]),
        ({"a": 2, "b": 2}, (2, 2), [False, True]),
        ({"a": 2, "b": 1}, (1, 1), [False, False]),
        ({"a": 2, "b": 2}, (1, 2), [False, False]),  # The first will get its worker, and end.
        ({"a": 1, "b": 1, "c": 1}, (1, 1), [False, False]),
    ],
)
def test_one_gives_way_only_if_no_worker_could_ever_have_gpus(gpus, wanted, gives_way):
    drivers = [WaitingDriver(host, "7", 1, count) for host, count in zip("ab", wanted, strict=True)]
    assert [_gpus.must_give_way(own, drivers, gpus) for own in drivers] == gives_way


@pytest.mark.parametrize(("workers_on", "at_once"), [("ssh", 2), ("local", 4)])
def test_a_sweep_leaves_gpus_for_a_worker(workers_on, at_once):
    settings = Settings(backend="ssh", target="ssh", workers_on=workers_on, worker_gpu=2)
    assert _gpus.drivers_beside_a_worker(4, Resources(gpu=1), settings) == at_once


@pytest.mark.parametrize(
    ("own", "marked", "refusal", "gives_way"),
    [
        ("2", "12", OF_QUEUE.format("200m"), True),
        ("1", "12", OF_QUEUE.format("200m"), False),
        ("2", "2", OF_QUEUE.format("200m"), False),
        ("2", "12", OF_QUEUE.format("1"), False),
        ("2", "12", OF_NAMESPACE.format("pods"), True),
        ("2", "12", OF_NAMESPACE.format("requests.nvidia.com/gpu"), False),
        ("2", "12", "a quota, in other words", False),
    ],
)
def test_the_newest_gives_way_only_if_waiting_drivers_hold_what_is_lacking(
    own, marked, refusal, gives_way, monkeypatch
):
    monkeypatch.setenv("ROVING_POD_NAME", own)
    pods = [
        {
            "metadata": {"name": name, "creationTimestamp": name, "labels": {"roving/job": name}},
            "spec": {"containers": [{"resources": {"requests": {"cpu": "100m"}}}]},
            "status": {"containerStatuses": [{"name": "roving", "state": {"running": {}}}]},
        }
        for name in "12"
    ]
    jobs = {f"jobs/{n}": {"metadata": {"annotations": {"roving/waiting-pod": n}}} for n in marked}
    api = SimpleNamespace(items=lambda kind, **query: pods, get=jobs.get)
    assert deadlock.must_give_way(api, refusal) == gives_way
