"""Ten thousand tasks, while workers and whole jobs are killed and frozen at random."""

import contextlib
import random
import signal
import time

import psutil
import pytest

import roving

TASKS = 10_000


def work(index):
    time.sleep(0.001)
    return index, bytes(200_000 if index % 500 == 0 else 10)


@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=pytest.mark.long)])
@pytest.mark.slow
def test_every_result_comes_exactly_once(seed):
    generator, delivered, blows = random.Random(seed), [], []
    moments = set(generator.sample(range(TASKS - 500), 20))

    def on_result(result):
        delivered.append(result[0])
        if len(delivered) in moments:
            pids = sorted(worker.pid for worker in roving.active_children() if worker.pid)
            how = generator.choice([signal.SIGKILL, signal.SIGSTOP])
            whole_job = generator.random() < 0.3
            with contextlib.suppress(psutil.NoSuchProcess, IndexError):
                victim = psutil.Process(generator.choice(pids))
                if whole_job and victim.parent() in psutil.Process().children():
                    victim = victim.parent()
                victim.send_signal(how)
                blows.append(how)

    roving.init(lost_after=1, workers_per_job=2)
    with roving.Pool(4) as pool:
        results = [pool.apply_async(work, (index,), callback=on_result) for index in range(TASKS)]
        assert [result.get()[0] for result in results] == list(range(TASKS))
    assert sorted(delivered) == list(range(TASKS))
    assert min(blows.count(signal.SIGKILL), blows.count(signal.SIGSTOP)) >= 3
