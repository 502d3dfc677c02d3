import itertools
import os
import queue

import numpy as np
import pytest
from support import identity, square, wait_for_file, wait_until

import roving
from roving.pool._imap import MOST_TASKS_AHEAD


def wait_if(path):
    if path:
        wait_for_file(path)
    return os.getpid()


def test_a_slow_task_holds_up_none_of_its_batch(pool, tmp_path):
    pool.map(wait_if, [None] * 20_000)  # Batches are now large.
    go = tmp_path / "go"
    results = [pool.apply_async(wait_if, (go if i == 1500 else None,)) for i in range(3000)]
    slow = results.pop(1500)
    for result in results:
        result.get(60)
    assert not slow.ready()
    go.touch()
    slow.get()


def note_and_wait(folder, index, slow):
    with open(folder / "runs", "a") as file:
        file.write(f"{index}\n")
    if index == slow:
        wait_until(lambda: len((folder / "runs").read_text().split()) == 2000)
    return index


def test_tasks_handed_back_from_a_map_run_exactly_once(pool, tmp_path):
    items = [(tmp_path, index, 510) for index in range(2000)]
    assert pool.starmap(note_and_wait, items, chunksize=500) == list(range(2000))
    assert sorted(map(int, (tmp_path / "runs").read_text().split())) == list(range(2000))


def test_imap_unordered_yields_past_a_slow_task(pool, tmp_path):
    results = pool.imap_unordered(wait_if, [tmp_path / "go", *[None] * 10_000])
    assert len(list(itertools.islice(results, 10_000))) == 10_000
    (tmp_path / "go").touch()
    assert len(list(results)) == 1


def test_imap_reads_only_a_bounded_way_into_an_endless_input(pool):
    source = itertools.count()
    results = pool.imap(square, source)
    assert list(itertools.islice(results, 10)) == [x * x for x in range(10)]
    pool.map(square, range(100_000))  # time enough to run away, if it could
    assert next(source) <= 10 + MOST_TASKS_AHEAD + 1


def test_an_endless_imap_that_is_left_lets_its_pool_finish(pool):
    for value in pool.imap(square, itertools.count()):
        if value > 100:
            break
    pool.close()
    pool.join()
    assert roving.active_children() == []


def test_an_imap_that_is_run_for_its_effects_runs_whole(pool):
    done = roving.Queue()
    pool.imap_unordered(done.put, iter(range(100)))
    assert sorted(done.get(timeout=60) for _ in range(100)) == list(range(100))


def test_imap_reads_less_far_ahead_of_large_items(pool):
    taken = itertools.count()
    results = pool.imap(np.sum, (np.zeros(4 << 20) for _ in taken))
    assert results.next() == 0
    pool.map(square, range(100_000))
    assert next(taken) <= 10


def test_imap_input_may_wait_for_its_own_results(pool):
    feedback = queue.SimpleQueue()
    feedback.put(2)
    seen = []
    for value in pool.imap(square, iter(feedback.get, None)):
        seen.append(value)
        feedback.put(value if value < 200 else None)
    assert seen == [4, 16, 256]


def test_imap_copies_a_buffer_that_its_input_reuses(pool):
    def refill():
        buffer = np.zeros(50_000)
        for index in range(50):
            buffer[:] = index
            yield buffer

    assert list(pool.imap(np.mean, refill())) == list(range(50))


def test_imap_raises_each_error_in_its_place(pool):
    def source():
        yield from (1, "x", 3, 4)
        raise KeyError("the input broke")

    results = pool.imap(square, source(), chunksize=2)
    assert next(results) == 1
    with pytest.raises(TypeError):
        next(results)
    assert [next(results), next(results)] == [9, 16]
    with pytest.raises(KeyError, match="the input broke"):
        next(results)
    assert list(results) == []


def test_join_finishes_an_imap_that_no_one_has_consumed(pool):
    results = pool.imap(identity, range(3 * MOST_TASKS_AHEAD))
    pool.close()
    pool.join()
    assert list(results) == list(range(3 * MOST_TASKS_AHEAD))


def blas_threads():
    import threadpoolctl

    return {library["num_threads"] for library in threadpoolctl.threadpool_info()}


def test_workers_share_the_cpus_between_their_libraries(monkeypatch):
    for name in [name for name in os.environ if name.endswith("_NUM_THREADS")]:
        monkeypatch.delenv(name)
    with roving.Pool(1) as pool:
        assert pool.apply(os.getenv, ("OMP_NUM_THREADS",)) == str(roving.cpu_count())
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "1")
    monkeypatch.setenv("MKL_NUM_THREADS", "7")
    with roving.Pool() as pool:
        assert pool._processes == 1
        assert pool.apply(blas_threads) == {1}
        assert pool.apply(os.getenv, ("MKL_NUM_THREADS",)) == "7"
