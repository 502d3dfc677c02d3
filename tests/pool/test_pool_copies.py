"""What a task does to its function or arguments, and how often it runs, as the standard has it."""

import functools
import gc
import os
import time
import weakref

import numpy as np
import pytest
from support import block, die, first_time, identity, wait_until

import roving


class Model:
    def __init__(self):
        self.seen = 0

    def fit(self, seconds):
        time.sleep(seconds)
        self.seen += 1
        return self.seen

    def fit_and_die_once(self, path):
        if self.seen == 1 and first_time(path):
            die()
        return self.fit(0)


def add_one(weights, _):
    weights += 1
    return weights[0]


def counter():
    count = 0

    def step(_):
        nonlocal count
        count += 1
        return count

    return step


def test_each_task_of_imap_has_its_own_copy_of_a_function_with_state(pool):
    assert set(pool.imap(Model().fit, [0] * 200)) == {1}
    assert set(pool.imap_unordered(counter(), range(200))) == {1}
    step = counter()
    assert {each.get() for each in [pool.apply_async(step, (0,)) for _ in range(200)]} == {1}


@pytest.mark.parametrize("size", [1, 8_000, 100_000], ids=["small", "out of band", "shared"])
def test_each_chunk_has_its_own_copy_of_an_array(pool, size):
    function = functools.partial(add_one, np.zeros(size))
    assert pool.map(function, range(40), chunksize=2) == [1, 2] * 20


def test_chunks_that_share_state_are_the_standard_librarys_and_stay_whole(pool):
    assert pool.map(Model().fit, [0] * 24) == [1, 2, 3] * 8
    assert pool.map(Model().fit, [0.06, 0.06, 0, 0] * 2, chunksize=4) == [1, 2, 3, 4] * 2
    weights = np.zeros(1)
    assert pool.starmap(add_one, [(weights, index) for index in range(24)]) == [1, 2, 3] * 8


def test_a_chunk_that_shares_state_is_run_again_whole(pool, tmp_path):
    assert pool.map(Model().fit_and_die_once, [tmp_path / "died"] * 3, chunksize=3) == [1, 2, 3]


def test_a_finished_result_does_not_keep_its_function_or_callback(pool):
    model = Model()
    watch = weakref.ref(model)
    results = [
        pool.apply_async(model.fit, (0,), callback=model.fit),
        pool.map_async(model.fit, [0]),
    ]
    iterator = pool.imap(model.fit, [0])
    del model
    assert [each.get() for each in results] + list(iterator) == [1, [1], 1]
    pool.map(identity, range(4))
    wait_until(lambda: gc.collect() is None or watch() is None, "the model to be freed")


def note_and_die_at(folder, fatal, number):
    with open(folder / "runs", "a") as file:
        file.write(f"{number}\n")
    if number == fatal:
        die()
    return number


def outcome(result):
    try:
        return result.get()
    except roving.WorkerLost:
        return "lost"


def test_with_no_retries_no_task_runs_twice_and_only_the_one_that_died_is_lost(tmp_path):
    task = functools.partial(note_and_die_at, tmp_path, 150)
    with roving.Pool(1, retries=0) as pool:
        results = [pool.apply_async(task, (number,)) for number in range(200)]
        assert [*map(outcome, results)] == [*range(150), "lost", *range(151, 200)]
        assert (tmp_path / "runs").read_text().split() == [*map(str, range(200))]
        (tmp_path / "runs").unlink()
        with pytest.raises(roving.WorkerLost, match="retries=0"):
            pool.map(task, range(200))
    runs = (tmp_path / "runs").read_text().split()
    assert len(runs) == len(set(runs))


@pytest.mark.one_pass
def test_with_no_retries_a_lost_jobs_task_does_not_run_again(supervised, tmp_path):
    def lose_job():
        if first_time(tmp_path / "first"):
            os.kill(os.getppid(), 9)
            block()

    with roving.Pool(1, retries=0) as pool, pytest.raises(roving.WorkerLost, match="was lost"):
        pool.apply(lose_job)


def test_with_no_retries_a_slow_batch_is_not_given_to_another_worker():
    with roving.Pool(2, retries=0) as pool:
        pool.wait_until_workers_up()
        slow = pool.map_batches_async(lambda xs: time.sleep(0.5 * (19 in xs)) or xs, range(20))
        assert (slow.get(), slow.reissued) == ([*range(20)], 0)
