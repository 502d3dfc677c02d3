"""How a driver's Job is judged, in states that a cluster passes through too quickly to catch."""

import pytest

from roving.backends._base import JobStatus
from roving.backends._kubernetes import states

pytestmark = pytest.mark.pure

RUNNING = {"running": {}}
FAILED = {"terminated": {"exitCode": 3}}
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
    ],
)
def test_a_job_and_its_pods(found, pods, state, exit_status, restarts):
    status = states.of_driver(found, pods, lambda: pytest.fail("it asked for warnings"))
    assert (status.state, status.exit_status, status.restarts) == (state, exit_status, restarts)


def test_a_job_that_gets_no_pod_is_explained_by_its_warning():
    assert states.of_driver(job(), [], lambda: {"walk": NO_QUOTA}) == NO_QUOTA
