"""What collectors ask of actors, and how many act at once, on a simulated clock."""

import heapq
import itertools
from types import SimpleNamespace

import numpy as np
import pytest
from toy_envs import Follow

from roving.rl._collect import collectors
from roving.rl._collect.actor_host import RolloutResult
from roving.rl._collect.collectors import make_collector
from roving.rl._collect.rollout import Parameters
from roving.rl._configure import configure

pytestmark = pytest.mark.pure


class TimedWorkers:
    """Each rollout takes about a second, and begins when its worker has finished the one before."""

    def __init__(self, count):
        self.count, self.now, self.round_trip, self.busy_until = count, 0.0, 0.0, {}
        self._due, self._numbers, self._rng = [], itertools.count(), np.random.default_rng(0)

    def check_stop(self):
        pass

    def submit(self, function, request, parameters, affinity, callback, **options):
        seconds, one_way = self._rng.uniform(0.9, 1.1), self.round_trip / 2
        result = RolloutResult(SimpleNamespace(version=parameters.version), [], None, seconds)
        ends = max(self.now + one_way, self.busy_until.get(affinity, 0)) + seconds
        self.busy_until[affinity] = ends
        heapq.heappush(self._due, (ends + one_way, next(self._numbers), callback, result))

    def run(self, seconds):
        end = self.now + seconds
        while self._due and self._due[0][0] <= end:
            self.now, _, callback, result = heapq.heappop(self._due)
            callback(result)
        self.now = end


@pytest.fixture
def simulate(monkeypatch):
    def simulate(count, update_seconds, round_trip=lambda version: 0, updates=1000):
        """The lags and queue depths of the last 500 updates, and the updates a second."""
        workers = TimedWorkers(count)
        monkeypatch.setattr(collectors, "time", SimpleNamespace(monotonic=lambda: workers.now))
        impala = configure("impala", Follow, {}).build()
        actors = make_collector(impala._actors, workers, stall_seconds=600)
        actors._changed.wait = lambda seconds: workers.run(0.005)
        lags, depths, times = [], [], []
        for version in range(updates):
            workers.round_trip = round_trip(version)
            actors.publish(Parameters(np.zeros(1), None, None, version))
            depths.append(actors.queue_depth)
            lags.append(version - actors.take().version)
            workers.run(update_seconds)
            times.append(workers.now)
        assert set(workers.busy_until) == set(range(count))
        assert max(depths) <= count + 2
        return lags[-500:], depths[-500:], 499 / (times[-1] - times[-500])

    return simulate


@pytest.mark.parametrize("count", [8, 128])
def test_with_a_slow_learner_further_workers_add_no_lag(simulate, count):
    lags, depths, rate = simulate(count, update_seconds=0.25)
    # Four rollouts are under way during an update, and two may wait.
    assert max(*lags, *depths) <= 9
    assert rate > 0.98 * 4


def test_synchronous_actors_are_sent_the_epsilon_of_the_parameters_version():
    dqn = configure("dqn", "CartPole-v1", {"epsilon_steps": 1024, "final_epsilon": 0}).build()

    class Sent(Exception):
        pass

    def submit(function, request, parameters, **options):
        raise Sent(request.epsilon)

    collector = make_collector(dqn._actors, SimpleNamespace(count=1, submit=submit), 600)
    collector.publish(Parameters(np.zeros(1), None, None, version=3))
    with pytest.raises(Sent, match=r"^0\.25$"):
        collector.take()


def test_with_a_quick_learner_every_worker_is_kept_busy(simulate):
    assert simulate(32, update_seconds=0.01)[2] > 0.95 * 32


@pytest.mark.parametrize("round_trip", [0.3, 4])
def test_actors_that_are_far_away_do_not_wait_between_rollouts(simulate, round_trip):
    lags, _, rate = simulate(4, 0.01, lambda version: round_trip)
    assert rate > 0.95 * 4
    assert np.mean(lags) < 4 * (2 + 1.25 * round_trip)


def test_an_actor_that_is_near_has_one_request_even_if_it_was_once_far(simulate):
    lags, _, _ = simulate(2, 0.01, lambda version: 4 if version < 50 else 0.01, updates=1200)
    assert max(lags) <= 3
