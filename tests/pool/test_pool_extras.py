"""What the standard library's pool does not have."""

import gc
import importlib
import os
import time
import weakref

import numpy as np
import pytest
from support import block, identity, is_gone, square, wait_for_file, wait_until

import roving
from roving._core import large_values
from roving.pool import TaskTimeout, _share


def test_resize_adds_workers_and_lets_busy_ones_finish(pool, tmp_path):
    pool.resize(4)
    barrier = roving.Barrier(5)
    busy = [
        pool.apply_async(lambda: (barrier.wait(), wait_for_file(tmp_path / "go"), os.getpid()))
        for _ in range(4)
    ]
    barrier.wait()
    pool.resize(1)
    (tmp_path / "go").touch()
    pids = {result.get()[-1] for result in busy}
    assert len(pids) == 4
    wait_until(lambda: sum(map(is_gone, pids)) == 3)
    assert pool.apply(os.getpid) in pids
    assert pool._processes == 1


def test_a_shared_value_arrives_as_itself_as_it_was(pool):
    array = np.arange(1e6)
    handle = pool.share({"array": array})
    array[:] = 0
    assert pool.starmap(lambda big, i: big["array"][i], [(handle, i) for i in range(99)]) == [
        *range(99)
    ]
    assert pool.apply(lambda: handle["array"].sum()) == np.arange(1e6).sum()


@pytest.mark.one_pass
def test_a_shared_value_crosses_to_each_job_once(supervised, monkeypatch):
    sent, send = [], large_values.Stored.send
    roving.init(workers_per_job=2)
    with roving.Pool(4) as pool:
        pool.wait_until_workers_up()
        monkeypatch.setattr(
            large_values.Stored, "send", lambda *args: sent.append(args) or send(*args)
        )
        handle, barrier = pool.share(bytes(1 << 20)), roving.Barrier(4)
        for _ in range(3):
            sizes = pool.map(lambda big: (barrier.wait(), len(big))[1], [handle] * 4, chunksize=1)
            assert sizes == [1 << 20] * 4
    assert len(sent) == 2


def test_a_dropped_share_is_freed_in_the_workers():
    with roving.Pool(1) as pool:
        for index in range(20):
            assert pool.apply(identity, (pool.share(index),)) == index
        gc.collect()
        wait_until(lambda: pool.apply(lambda: len(_share._loaded)) == 0)


def test_a_dropped_share_is_freed_in_a_worker_that_gets_no_more_tasks(tmp_path):
    def watch(value):
        weakref.finalize(value, (tmp_path / "freed").touch)

    with roving.Pool(1) as pool:
        pool.apply(watch, (pool.share({1}),))
        wait_until((tmp_path / "freed").exists)
        assert pool.apply(square, (3,)) == 9


@pytest.mark.slow
def test_a_task_past_its_timeout_ends_and_the_others_go_on():
    # Importing this module would count against a worker's first task.
    with roving.Pool(2, importlib.import_module, (__name__,), timeout=1) as pool:
        results = pool.imap(lambda x: block() if x == 3 else x, range(6))
        assert [next(results) for _ in range(3)] == [0, 1, 2]
        with pytest.raises(TaskTimeout, match=r"<lambda>\(3\) ran past its timeout of 1 s"):
            next(results)
        assert list(results) == [4, 5]
        assert pool.apply(time.sleep, (1.5,), timeout=60) is None
        with pytest.raises(roving.TimeoutError):
            pool.apply(block, timeout=0.1)


def test_a_timeout_may_add_up_to_months(pool):
    assert pool.apply_async(square, (3,), timeout=1e8).get() == 9
    assert pool.map_batches(identity, range(5000), timeout=3600) == list(range(5000))


def test_progress_is_shown_only_when_asked_for(pool, capfd):
    pool.map(square, range(50))
    assert capfd.readouterr().err == ""
    pool.map(square, range(50), progress=True)
    assert "50/50" in capfd.readouterr().err
    assert len(list(pool.imap(square, range(7), progress=True))) == 7
    wait_until(lambda: "7/7" in capfd.readouterr().err)


def equipment():
    return os.environ.get("OMP_NUM_THREADS"), os.environ.get("CUDA_VISIBLE_DEVICES")


@pytest.fixture
def four_gpus(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)


def test_each_worker_gets_its_threads_and_gpus_of_its_own(four_gpus):
    barrier = roving.Barrier(2)
    with roving.Pool(2, cpu=3, gpu=2) as pool:
        found = pool.map(lambda _: (barrier.wait(), equipment())[1], range(2))
    assert sorted(found) == [("3", "4,5"), ("3", "6,7")]


def test_meta_equips_a_process(four_gpus):
    here, there = roving.Pipe()
    process = roving.Process(target=roving.meta(cpu=2, gpu=1)(lambda: there.send(equipment())))
    process.start()
    assert here.recv() == ("2", "4")
    process.join()


@pytest.mark.one_pass
def test_a_remote_pool_is_sized_by_its_first_task_and_refuses_a_larger(supervised, four_gpus):
    with roving.Pool(1) as pool:
        assert roving.active_children() == []
        assert pool.apply(roving.meta(cpu=2, memory="1G")(lambda: equipment()))[0] == "2"
        assert pool.apply(roving.meta(memory=1024)(lambda: 1)) == 1
        with pytest.raises(ValueError, match=r"needs memory=2048, but .* have cpu=2, memory=1024"):
            pool.apply(roving.meta(memory="2 GiB")(lambda: 1))


def test_a_laptop_runs_what_asks_for_more_than_it_has_and_says_so(monkeypatch, caplog):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    roving._messages.notice.cache_clear()
    with roving.Pool(1, gpu=1, memory="900T") as pool:
        assert pool.apply(square, (2,)) == 4
    assert "gpu=1, and this machine has 0" in caplog.text
    assert "more than this machine has" in caplog.text
