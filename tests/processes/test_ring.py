import os
import signal
import socket
import sys
import time

import pytest
from support import block, die

import roving
from roving.experimental.ring import Ring


def as_in_fiber(ring):
    master, (ip, port, interface) = ring.members[0], roving.backend.get_backend().get_listen_addr()
    assert all(member.connected for member in ring.members)
    assert (master.ip, str(master.port)) == (os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"])
    assert (ip, port) == (ring.members[ring.rank].ip, ring.members[ring.rank].port)
    assert interface == os.environ["GLOO_SOCKET_IFNAME"]
    with socket.create_server((ip, port)):
        ring.initargs.put(("initialized", ring.rank))


def test_members_are_initialized_and_then_called_with_their_ranks():
    heard = roving.Queue()

    def work(rank, size):
        heard.put((f"{os.environ['RANK']} of {os.environ['WORLD_SIZE']}", rank, size))

    ring = Ring(3, work, as_in_fiber, heard)
    ring.run()
    messages = [heard.get(timeout=60) for _ in range(6)]
    for rank in range(3):
        assert messages.index(("initialized", rank)) < messages.index((f"{rank} of 3", rank, 3))
    assert [member.exitcode for member in ring.members] == [0, 0, 0]
    assert len({member.port for member in ring.members}) == 3


@pytest.mark.parametrize(
    ("failure", "exitcode", "cause"),
    [
        (lambda: 1 / 0, 1, "ZeroDivisionError"),
        (lambda: sys.exit(7), 7, "exited with status 7"),
        (die, -signal.SIGKILL, "SIGKILL"),
    ],
)
def test_a_failure_ends_the_ring_with_its_real_status(failure, exitcode, cause):
    ring = roving.Ring(2, lambda rank, size: failure() if rank else block())
    with pytest.raises(roving.WorkerLost, match=f"(?s)came first: Rank 1 .*{cause}"):
        ring.run()
    assert [member.exitcode for member in ring.members] == [-signal.SIGTERM, exitcode]


def test_meta_gives_each_member_its_own_gpus(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    heard = roving.Queue()

    @roving.meta(gpu=1)
    def work(rank, size):
        heard.put((os.environ["CUDA_VISIBLE_DEVICES"], os.environ["LOCAL_RANK"]))

    roving.Ring(2, work).run()
    assert {heard.get(timeout=60) for _ in range(2)} == {("0", "0"), ("1", "0")}


def test_a_wrong_ring_is_refused():
    with pytest.raises(ValueError, match="at least 1 process"):
        roving.Ring(0, print)
    with pytest.raises(TypeError, match="callables"):
        roving.Ring(2, print, "gloo")


def test_a_peer_that_exits_later_without_a_word_is_not_blamed():
    failing = roving.Event()

    def work(rank, size):
        if rank:
            failing.set()
            raise ValueError("the cause")
        failing.wait()
        time.sleep(1.5)  # Well past the moment in which a silent end counts as the earlier.
        os._exit(1)

    with pytest.raises(roving.WorkerLost, match=r"(?s)came first: Rank 1 .*the cause"):
        roving.Ring(2, work).run()
