"""Whatever ends the driver, its workers go, and nothing is left behind."""

import os
import signal

import psutil
import pytest
from support import announced_pid, is_gone, wait_until

BUSY = """
    import ctypes, os, numpy, roving, support

    def hold_the_gil():
        open("busy", "w").close()
        ctypes.PyDLL(None).sleep(600)

    def start_a_grandchild():
        roving.Process(target=support.announce_and_block, args=("grandchild",)).start()

    if __name__ == "__main__":
        pool = roving.Pool(2)
        pool.apply(len, (numpy.zeros(1 << 20),))
        pool.apply_async(hold_the_gil)
        roving.Process(target=start_a_grandchild).start()
        support.wait_for_file("busy")
        support.wait_for_file("grandchild")
        if os.fork() == 0:  # It inherits every descriptor, and outlives the driver.
            support.announce_and_block("fork")
        support.block()
"""


def test_the_drivers_sigkill_leaves_no_process_or_file(scripts, tmp_path, monkeypatch):
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setenv("TMPDIR", str(scratch))
    driver = scripts.start(BUSY)
    fork = announced_pid(tmp_path / "fork")
    family = [p for p in psutil.Process(driver.pid).children(recursive=True) if p.pid != fork]
    try:
        assert len(family) >= 4
        named = [m.path for p in family for m in p.memory_maps() if m.path.startswith("/dev/shm")]
        driver.kill()
        wait_until(lambda: all(is_gone(process.pid) for process in family), "the workers to die")
    finally:
        os.kill(fork, signal.SIGKILL)
    assert named == []
    assert list(scratch.iterdir()) == []


def test_ctrl_c_gives_one_traceback_and_ends_the_pool(scripts, tmp_path):
    driver = scripts.start("""
        import roving, support
        with roving.Pool(2) as pool:
            pool.map(support.announce_and_block, ["a", "b"])
    """)
    workers = [announced_pid(tmp_path / name) for name in "ab"]
    os.killpg(driver.pid, signal.SIGINT)
    _, errors = driver.communicate(timeout=60)
    assert errors.count("Traceback") == 1
    assert errors.strip().endswith("KeyboardInterrupt")
    assert all(map(is_gone, workers))


def test_a_pool_works_on_after_interrupts_at_any_point(scripts):
    source = """
        import random, signal, roving, support
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        with roving.Pool(2) as pool:
            pool.wait_until_workers_up()
            for _ in range(25):
                try:
                    signal.setitimer(signal.ITIMER_REAL, random.uniform(0.001, 0.003))
                    while True:
                        pool.apply(support.square, (3,))
                except KeyboardInterrupt:
                    assert pool.apply(support.square, (4,)) == 16
            pool.close()
            pool.join()
            print("done")
    """
    assert scripts.run(source).stdout == "done\n"


@pytest.mark.slow
def test_a_paused_driver_loses_nothing(scripts, tmp_path):
    """As under a debugger, for three times as long as a job may be silent."""
    driver = scripts.start("""
        import os, signal, roving
        roving.init(lost_after=1)
        with roving.Pool(1, retries=0) as pool:
            pid = pool.apply(os.getpid)
            wake = "import os, signal, time; time.sleep(3); os.kill(%d, signal.SIGCONT)"
            os.posix_spawn(os.sys.executable, ["python", "-c", wake % os.getpid()], os.environ)
            os.kill(os.getpid(), signal.SIGSTOP)
            print(pool.apply(os.getpid) == pid)
    """)
    assert driver.communicate(timeout=60) == ("True\n", "")


@pytest.mark.one_pass
def test_local_workers_open_no_port_and_no_named_socket(direct, pool):
    for process in (psutil.Process(pid) for pid in pool.map(lambda _: os.getpid(), range(9))):
        assert [found for found in process.net_connections("all") if found.laddr] == []


PORTABLE = """
import fcntl, os
del os.memfd_create, os.pidfd_open, os.sched_getaffinity, fcntl.F_SETSIG
import socket
del socket.MSG_CMSG_CLOEXEC
"""


def test_everything_works_without_the_calls_that_only_linux_has(scripts, tmp_path):
    (tmp_path / "portable").mkdir()
    (tmp_path / "portable" / "sitecustomize.py").write_text(PORTABLE)
    driver = scripts.start("""
        import os, sys
        os.environ["PYTHONPATH"] += os.pathsep + os.path.abspath("portable")
        exec(open("portable/sitecustomize.py").read(), {})
        import numpy, roving, support
        with roving.Pool(retries=0) as pool:
            assert not pool.apply(lambda: hasattr(os, "memfd_create"))
            ones = numpy.ones(1 << 20)
            assert pool.apply(numpy.add, (ones, pool.share(ones))).sum() == 2 << 20
            lost = pool.apply_async(support.die)
            lost.wait()
            assert not lost.successful()
            pool.apply(support.announce_and_block, ("worker",))
    """)
    wait_until(lambda: (tmp_path / "worker").exists() or driver.poll() is not None)
    assert driver.poll() is None, driver.stderr.read()
    driver.kill()
    wait_until(lambda: is_gone(announced_pid(tmp_path / "worker")))
