import os
import signal
import sys
import weakref

import pytest
from support import Unloadable, Unpicklable, announce_and_block, announced_pid, block, die

import roving
from roving.connection import wait


def run(target, *args, **options):
    process = roving.Process(target=target, args=args, **options)
    process.start()
    process.join()
    return process


def report(connection, *args, **keywords):
    me = roving.current_process()
    connection.send(
        (me.name, me.pid, roving.parent_process().pid, bytes(me.authkey), args, keywords)
    )


def test_a_process_gets_its_arguments_and_knows_its_family():
    here, there = roving.Pipe()
    process = run(report, there, 1, kwargs={"two": 2}, name="Reporter")
    authkey = bytes(roving.current_process().authkey)
    assert here.recv() == ("Reporter", process.pid, os.getpid(), authkey, (1,), {"two": 2})
    assert (process.exitcode, process.is_alive()) == (0, False)
    assert process not in roving.active_children()


class Doubler(roving.Process):
    def __init__(self, connection):
        super().__init__()
        self.connection = connection

    def run(self):
        self.connection.send(2 * self.connection.recv())


def test_an_interrupt_is_raised_in_the_process():
    def wait_for_interrupt(connection):
        try:
            connection.send("waiting")
            block()
        except KeyboardInterrupt:
            sys.exit(7)

    here, there = roving.Pipe()
    process = roving.Process(target=wait_for_interrupt, args=(there,))
    process.start()
    here.recv()
    process.interrupt()
    process.join()
    assert process.exitcode == 7


def test_a_subclass_runs_and_gets_what_was_sent_before_it_started():
    here, there = roving.Pipe()
    here.send(21)
    process = Doubler(there)
    process.start()
    there.close()
    assert here.recv() == 42
    process.join()


@pytest.mark.parametrize(
    ("target", "exitcode"),
    [(lambda: sys.exit(5), 5), (lambda: 1 / 0, 1), (die, -signal.SIGKILL), (lambda: None, 0)],
)
def test_the_exit_code_is_the_real_one(target, exitcode):
    assert run(target).exitcode == exitcode


def test_terminate_works_before_and_after_the_process_runs(tmp_path):
    early = roving.Process(target=block)
    late = roving.Process(target=announce_and_block, args=(tmp_path / "pid",))
    early.start()
    early.terminate()
    late.start()
    announced_pid(tmp_path / "pid")
    late.join(0.01)
    assert late.is_alive()
    assert wait([late.sentinel], 0) == []
    late.terminate()
    for process in (early, late):
        assert wait([process.sentinel]) == [process.sentinel]
        process.join()
        assert process.exitcode == -signal.SIGTERM


def test_start_lets_go_of_children_that_have_ended_and_polls_no_other(monkeypatch):
    ended, living = roving.Process(), roving.Process(target=block)
    living.start()
    ended.start()
    ended._worker.wait()  # Not `join`, which would let go of it.
    ended = weakref.ref(ended)
    with monkeypatch.context() as patch:
        patch.setattr(living._popen, "poll", lambda: pytest.fail("it was polled"))
        run(None)
    assert ended() is None
    living.terminate()
    living.join()


def test_arguments_are_copied_at_start():
    import numpy as np

    here, there = roving.Pipe()
    array = np.ones(1 << 20)
    process = roving.Process(target=lambda: there.send(array.sum()))
    process.start()
    array[:] = 0
    assert here.recv() == 1 << 20
    process.join()


def test_output_and_tracebacks_reach_the_drivers_terminal(scripts):
    done = scripts.run("""
        import roving
        process = roving.Process(target=lambda: (print("näive", "x" * 500_000, end="!"), 1 / 0))
        process.start()
        process.join()
        print("joined")
    """)
    assert done.stdout == f"näive {'x' * 500_000}!joined\n"
    assert "ZeroDivisionError" in done.stderr


def test_what_cannot_be_pickled_raises_in_start():
    with pytest.raises(TypeError, match="refuses to be pickled"):
        roving.Process(target=print, args=(Unpicklable(),)).start()


def test_a_process_that_cannot_load_its_arguments_says_so_to_its_pipe():
    here, there = roving.Pipe()
    process = roving.Process(target=print, args=(Unloadable(), there))
    process.start()
    there.close()
    with pytest.raises(EOFError, match=r"(?s)exited with status 1.*refuses to be unpickled"):
        here.recv()


def sum_in_a_pool_of_its_own(n):
    with roving.Pool(1) as pool:
        return sum(pool.map(lambda x: x + n, range(10)))


def test_workers_can_start_workers(pool):
    assert pool.map(sum_in_a_pool_of_its_own, [0, 1]) == [45, 55]


def test_a_worker_starts_in_the_folder_and_environment_of_the_moment(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GREETING", 'it\'s $(not) a "command"')
    here, there = roving.Pipe()
    run(lambda: there.send((os.getcwd(), os.environ["GREETING"])))
    assert here.recv() == (str(tmp_path), 'it\'s $(not) a "command"')
