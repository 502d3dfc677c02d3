import asyncio
import concurrent.futures
import itertools
import operator
import signal

import pytest
from support import (
    announce_and_block,
    announced_pid,
    die,
    first_time,
    square,
    wait_for_file,
    wait_until,
)

import roving


@pytest.mark.parametrize("start", ["with roving.Executor(1) as e:", "if e := roving.Executor(1):"])
def test_one_ctrl_c_ends_a_program_whose_tasks_are_unfinished(scripts, start):
    source = f"""
        import time, roving
        {start}
            futures = [e.submit(time.sleep, 600) for _ in range(2)]
            raise KeyboardInterrupt
    """
    scripts.run(source, status=-signal.SIGINT)


def test_it_is_an_executor():
    async def in_a_loop(executor):
        return await asyncio.get_running_loop().run_in_executor(executor, square, 6)

    with roving.Executor(2) as executor:
        assert isinstance(executor, concurrent.futures.Executor)
        assert executor.submit(int, "ff", base=16).result() == 255
        for chunksize in (1, 7):
            sums = executor.map(operator.add, range(50), range(99), chunksize=chunksize)
            assert list(sums) == list(range(0, 100, 2))
        futures = [executor.submit(square, x) for x in range(20)]
        assert set(concurrent.futures.as_completed(futures)) == set(futures)
        assert isinstance(executor.submit(square, "x").exception(), TypeError)
        assert asyncio.run(in_a_loop(executor)) == 36
    with pytest.raises(RuntimeError, match="after shutdown"):
        executor.submit(square, 1)


@pytest.mark.parametrize("chunksize", [1, 3])
def test_a_map_with_a_buffer_reads_only_that_far_ahead(chunksize):
    endless = itertools.count()
    with roving.Executor(1) as executor:
        assert list(executor.map(pow, range(9), [2] * 5, buffersize=2)) == [0, 1, 4, 9, 16]
        with pytest.raises(ValueError, match="buffersize must be at least 1"):
            executor.map(square, [1], buffersize=0)
        squares = executor.map(square, endless, chunksize=chunksize, buffersize=2)
        assert next(squares) == 0
        assert next(endless) == 3 * chunksize


@pytest.mark.parametrize(
    ("method", "number"), [("terminate_workers", signal.SIGTERM), ("kill_workers", signal.SIGKILL)]
)
def test_stopping_the_workers_ends_every_future(tmp_path, method, number):
    executor = roving.Executor(1)
    running = executor.submit(announce_and_block, tmp_path / "pid")
    pid = announced_pid(tmp_path / "pid")
    (worker,) = [child for child in roving.active_children() if child.pid == pid]
    waiting = executor.submit(square, 2)
    getattr(executor, method)()
    assert waiting.cancelled()
    assert isinstance(running.exception(60), roving.RovingError)
    executor.shutdown()
    assert worker.exitcode == -number


def test_a_lost_worker_breaks_nothing(tmp_path):
    with roving.Executor(1, retries=1) as executor:
        assert executor.submit(lambda: first_time(tmp_path / "once") and die()).result() is False
        assert isinstance(executor.submit(die).exception(), roving.WorkerLost)
        assert executor.submit(square, 2).result() == 4


def test_only_what_has_not_begun_can_be_cancelled(tmp_path):
    executor = roving.Executor(1)
    running = executor.submit(wait_for_file, tmp_path / "go")
    wait_until(running.running)
    waiting = [executor.submit((tmp_path / name).touch) for name in "abc"]
    assert (running.cancel(), waiting[0].cancel()) == (False, True)
    executor.shutdown(wait=False, cancel_futures=True)
    (tmp_path / "go").touch()
    assert not concurrent.futures.wait([running, *waiting], 60).not_done
    executor.shutdown()
    assert [path.name for path in tmp_path.iterdir()] == ["go"]


def test_shutdown_cancels_what_a_slow_task_has_handed_back(tmp_path):
    executor = roving.Executor(1)
    list(executor.map(square, range(5000)))  # Batches are now large.
    gate = executor.submit(wait_for_file, tmp_path / "gate")
    slow = executor.submit(wait_for_file, tmp_path / "go")
    others = [executor.submit(square, x) for x in range(20)]
    (tmp_path / "gate").touch()
    gate.result()
    wait_until(slow.running)
    waiting = executor._pool._scheduler.waiting
    wait_until(lambda: len(waiting) == len(others))
    executor.shutdown(wait=False, cancel_futures=True)
    (tmp_path / "go").touch()
    for future in others:
        with pytest.raises(concurrent.futures.CancelledError):
            future.result()
    executor.shutdown()


@pytest.mark.parametrize("chunksize", [1, 2])
def test_a_map_after_shutdown_is_refused_as_the_standard_one_is(chunksize):
    with roving.Executor(1) as executor:
        pass
    with pytest.raises(RuntimeError, match="after shutdown"):
        executor.map(square, range(3), chunksize=chunksize)


def test_a_program_waits_for_its_futures_before_it_ends(scripts):
    assert scripts.output("import roving; roving.Executor(1).submit(print, 'ran')") == "ran"


def test_joblib_runs_on_a_pool_that_survives_a_lost_worker(tmp_path):
    import joblib

    import roving.joblib

    def task(x):
        if x == 50 and first_time(tmp_path / "once"):
            die()
        return x * x, roving.current_process().name.partition("-")[0]

    with joblib.parallel_config(backend="roving", n_jobs=2):
        results = joblib.Parallel()(joblib.delayed(task)(x) for x in range(100))
        assert results == [(x * x, "PoolWorker") for x in range(100)]
        with pytest.raises(TypeError):
            joblib.Parallel()(joblib.delayed(square)(x) for x in [1, "x", 3])
    with joblib.parallel_config(backend="roving", n_jobs=2, retries=0):  # noqa: SIM117
        with pytest.raises(roving.WorkerLost, match="retries=0"):
            joblib.Parallel()([joblib.delayed(die)()])
