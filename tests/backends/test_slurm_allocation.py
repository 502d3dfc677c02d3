"""Dividing allocations that the labs do not have."""

import pytest

from roving import RovingError
from roving.backends import Resources
from roving.backends._slurm.allocation import Allocation, Node, Request

pytestmark = pytest.mark.pure

LISTING = """\
JobId=71 ArrayJobId=7 ArrayTaskId=0 JobName=other
     Nodes=far CPU_IDs=0 Mem=1 GRES=
JobId=7 ArrayJobId=7 ArrayTaskId=1 JobName=mine
   Requeue=1 Restarts=2 BatchFlag=1
   NumNodes=5 NumCPUs=20
     Nodes=r[1-2]n[09-10] CPU_IDs=0-3,8-11 Mem=0 GRES=
     Nodes=big CPU_IDs=0-15 Mem=900 GRES=gpu:v100:1(IDX:3),nic:1(IDX:0),gpu:a100:2(IDX:0,2)
"""


@pytest.fixture
def allocation(tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setenv("SLURM_JOB_CPUS_PER_NODE", "4(x4),8")
    return Allocation(lambda words: LISTING, str(tmp_path))


def test_an_arrays_last_task_reads_its_own_nodes(allocation):
    small = dict.fromkeys(["r1n09", "r1n10", "r2n09", "r2n10"], Node(4, 0, []))
    assert allocation.nodes == small | {"big": Node(8, 900, ["a100", "a100", "v100"])}
    assert allocation.room_for(Request(Resources(cpu=3, memory=500), "")) == 5


def test_a_step_has_only_gpus_of_its_type(allocation, tmp_path):
    request = Request(Resources(1, 1), "v100")
    claims = allocation.claim(str(tmp_path), [("a", request), ("b", request)], ())
    assert {name: claim.gpus for name, claim in claims.items()} == {"a": [2]}
    with pytest.raises(RovingError, match="large enough for cpu=1, gpu=2 of the type v100"):
        allocation.refuse_if_too_large(Request(Resources(1, 2), "v100"))


def test_the_claims_of_a_driver_that_has_ended_lapse(allocation, tmp_path):
    wanted = [("a", Request(Resources(1, 3), ""))]
    (first := tmp_path / "first").mkdir()
    assert allocation.claim(str(first), wanted, ())
    assert not allocation.claim(str(tmp_path), wanted, ())
    first.rmdir()
    assert allocation.claim(str(tmp_path), wanted, ())
    allocation.release(str(tmp_path), ["a"])
    assert not list(tmp_path.iterdir())
