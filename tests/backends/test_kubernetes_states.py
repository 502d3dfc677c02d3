"""How a driver's Job is judged, in states that a cluster passes through too quickly to catch."""

from types import SimpleNamespace

import pytest

from roving._runs import tracker
from roving._runs.index import Entry
from roving.backends._base import JobStatus
from roving.backends._kubernetes import kueue, states

pytestmark = pytest.mark.pure

RUNNING = {"running": {}}
FAILED = {"terminated": {"exitCode": 3}}
OUT_OF_MEMORY = {"terminated": {"exitCode": 137, "reason": "OOMKilled"}}
NO_QUOTA = JobStatus("pending", "exceeded quota")


def job(*conditions, restarts=0, failed=0):
    return {
        "metadata": {"name": "walk", "creationTimestamp": "2020-01-01T00:00:00Z"},
        "spec": {"backoffLimit": restarts, "suspend": False},
        "status": {"failed": failed, "conditions": [{"type": c, "message": c} for c in conditions]},
    }


def pod(state, **conditions):
    status = {
        "containerStatuses": [{"name": states.CONTAINER, "state": state}],
        "conditions": [{"type": kind, "status": str(on)} for kind, on in conditions.items()],
    }
    return {"metadata": {"name": "walk-1"}, "spec": {"nodeName": "node1"}, "status": status}


@pytest.mark.parametrize(
    ("found", "pods", "state", "exit_status", "restarts"),
    [
        (job("Complete"), [], "ended", 0, 0),
        (job("Failed", failed=1), [pod(FAILED)], "ended", 3, 0),
        (job("Failed", failed=1), [], "ended", None, 0),
        (job("FailureTarget"), [pod(RUNNING)], "running", None, 0),
        (job("Failed"), [pod(RUNNING, Ready=False, ContainersReady=True)], "ended", None, 0),
        (job(restarts=2, failed=1), [pod(FAILED)], "pending", None, 1),
        (
            job(restarts=2, failed=1),
            [pod({"waiting": {"reason": "InvalidImageName"}})],
            "ended",
            None,
            1,
        ),
        (job(restarts=2, failed=1), [pod(FAILED), pod(RUNNING)], "running", None, 1),
        (job(restarts=9, failed=1), [pod(OUT_OF_MEMORY)], "ended", 137, 0),
        (
            job(restarts=9, failed=1),
            [pod(OUT_OF_MEMORY, DisruptionTarget=True)],
            "pending",
            None,
            1,
        ),
    ],
)
def test_a_job_and_its_pods(found, pods, state, exit_status, restarts):
    status = states.of_driver(found, pods, lambda: pytest.fail("it asked for warnings"))
    assert (status.state, status.exit_status, status.restarts) == (state, exit_status, restarts)


def test_a_job_that_gets_no_pod_is_explained_by_its_warning():
    assert states.of_driver(job(), [], lambda: {"walk": NO_QUOTA}) == NO_QUOTA


@pytest.mark.parametrize("is_suspended", [True, False])
def test_a_preempted_job_waits_whatever_its_last_pod_did(is_suspended):
    preempted, last = job(), pod({"terminated": {"exitCode": 143}})
    preempted["metadata"] |= {"labels": {kueue.LABEL: "team"}, "generation": 3}
    preempted["spec"]["suspend"] = is_suspended
    last["metadata"]["deletionTimestamp"] = "2020-01-01T00:00:00Z"
    status = states.of_driver(preempted, [last], dict)
    assert (status.state, status.restarts, status.queued) == ("pending", 1, is_suspended)


def test_a_pod_says_that_it_ran_out_of_memory_and_what_it_held():
    killed = pod(OUT_OF_MEMORY)
    killed["spec"]["containers"] = [{"resources": {"requests": {"cpu": "100m"}}}]
    assert (states.of_pod(killed).out_of_memory, states.of_pod(killed).granted.cpu) == (True, 0.1)


@pytest.mark.parametrize(
    ("said", "is_final"),
    [
        ("r.test/timeout:1: not found", True),
        ("failed to authorize: failed to fetch anonymous token: status: 401 Unauthorized", True),
        ("failed to authorize: failed to fetch oauth token: status: 403 Forbidden", True),
        ("pull access denied, repository does not exist or may require authorization", True),
        (
            'failed to authorize: Get "https://r.test/token": dial tcp 10.0.0.1:443: i/o timeout',
            False,
        ),
        (
            "failed to authorize: failed to fetch oauth token: status: 503 Service Unavailable",
            False,
        ),
        ("429 Too Many Requests - Server message: toomanyrequests: access denied for now", False),
        ("", False),
    ],
)
def test_only_a_registrys_refusal_is_final(said, is_final):
    message = f'failed to resolve reference "r.test/access-denied:1": {said}'
    status = states.of_pod(pod({"waiting": {"reason": "ErrImagePull", "message": message}}))
    assert (status.state, status.permanent) == ("ended" if is_final else "pending", is_final)


@pytest.mark.parametrize(
    ("said", "state", "queued"),
    [
        (
            "exceeded quota: invalid, requested: cpu=500m, used: cpu=1, limited: cpu=1",
            "pending",
            True,
        ),
        ("exceeded quota: q, requested: cpu=2,pods=1, used: cpu=0, limited: cpu=1", "ended", False),
        ("failed quota: q: must specify limits.cpu for: roving", "ended", False),
        ('error looking up service account: serviceaccount "other" not found', "ended", False),
        ('error looking up service account: serviceaccount "walk" not found', "pending", False),
    ],
)
def test_a_refused_pod(said, state, queued):
    message = f'Error creating: pods "walk-x1" is forbidden: {said}'
    event = {"reason": "FailedCreate", "message": message, "involvedObject": {"name": "walk"}}
    assert (states.of_warning(event).state, states.of_warning(event).queued) == (state, queued)


@pytest.mark.parametrize(("start_timeout", "last"), [(600.0, "ended"), (900.0, None)])
def test_time_in_a_queue_counts_only_if_the_user_has_set_a_limit(start_timeout, last, monkeypatch):
    statuses = [JobStatus("pending", queued=True)] * 20 + [
        JobStatus("pending"),
        JobStatus.exited(0),
    ]
    # Each look at the engine comes 100 s after the last.
    clock = SimpleNamespace(monotonic=lambda: -100.0 * len(statuses), sleep=lambda seconds: None)
    monkeypatch.setattr(tracker, "time", clock)
    drivers = SimpleNamespace(status=lambda job: statuses.pop(0), remove=lambda job: None)
    storage = SimpleNamespace(release=lambda job: None)
    settings = {"start_timeout": start_timeout}
    entry = Entry(name="walk", id="1", created=0, command=[], job="walk", settings=settings)
    run = tracker.Tracker(
        entry, SimpleNamespace(start_timeout=600, drivers=drivers, storage=storage)
    )
    run.gives_up = True
    assert next((status.state for status in run.watch()), None) == last
