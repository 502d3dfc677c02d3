"""Rollouts and whole episodes of several agents, on worked numbers and with no worker."""

from functools import partial

import numpy as np
import pytest
from msgspec.structs import replace
from numpy.testing import assert_allclose, assert_array_equal

from roving import RovingError
from roving.rl._collect.actor_host import ActorConfig, ActorHost, RolloutRequest
from roving.rl._collect.games_actor import OWN, CursorLog, Lineup, Seating
from roving.rl._collect.games_evaluator import GamesEvaluator
from roving.rl._collect.rollout import Parameters, RolloutSpec, side_by_side
from roving.rl._envs.batch import EnvCall
from roving.rl._envs.pettingzoo_rules import resolve_any
from roving.rl._policy import distributions
from roving.rl._policy.layers import Architecture
from roving.rl._policy.model import Model
from roving.rl._policy.team import RANDOM, Script
from roving.rl._settings import EnvSpec

pytest.importorskip("pettingzoo")
from tests.rl.toy_games import Relay, Shifts, Signals

pytestmark = pytest.mark.pure


def env_spec(limit=100):
    return EnvSpec(environment="toy", from_function=True, episode_steps=limit, rebuild_env=False)


class Run:
    """What a driver does, with hosts in this process."""

    def __init__(self, make, policies, rows, *, games=1, limit=100, lstm=None, **options):
        agents = resolve_any(make).agents
        agents = type(agents)(**vars(agents) | {"shows_state": options.pop("shows_state", False)})
        self.models, learnt = {}, {}
        for index, name in enumerate(policies):
            linear = Architecture.linear(agents.observations[index], agents.actions[index])
            model = self.models[name] = Model(replace(linear, hidden=(24,), lstm=lstm), True)
            vector = np.random.default_rng(0).normal(0, 0.3, model.size).astype("f")
            ones = np.ones(linear.observations.size, "f")
            learnt[name] = Parameters(vector, 0 * ones, ones, 0)
        self.lineup, self.games = Lineup(0, learnt, **options), games
        spec = RolloutSpec(rows, games, 0.5, None)
        seating = Seating(agents, policies, self.models, True)
        config = ActorConfig(make, model, spec, env_spec(limit), 0, False, True)
        self.new_host = partial(ActorHost, config._replace(seating=seating))
        self.host, self.log, self.last = self.new_host(), CursorLog(), None

    def take(self, ends=None, calls=()):
        number, results = (0, self.last[1] + 1 if self.last else 0), []
        for indices in map(range, (0, *(ends or ())), (*(ends or ()), self.games)):
            request = RolloutRequest(indices, number, is_exact=True, follows=self.last, calls=calls)
            again = request._replace(history=self.log.history(indices))
            collect = partial(self.host.collect, parameters=self.lineup)
            results.append(collect(request) or collect(again))
        self.last = number
        self.log.add(None, [result.cursors for result in results])
        return side_by_side([result.rollout for result in results])


def column(rollout, index=0):
    """The first number of each valid step's observation and of the next, its reward and its end."""
    steps = rollout.steps
    seen = steps.observations[:, index, 0]
    return [
        (seen[row], steps.rewards[row, index], None if ends else seen[row + 1])
        for row, ends in enumerate(steps.terminated[:, index])
        if steps.valid[row, index]
    ]


def test_a_reward_on_the_others_turn_goes_to_the_last_action_and_no_row_is_left_empty():
    rollout = Run(Relay, ("one", "two"), rows=3).take()

    # The first player makes moves 1, 3 and 5. The second's last move, 4, is paid for move 5 too.
    assert column(rollout.by_policy["one"]) == [(0, 201, 2), (2, 403, 4), (4, 5, None)]
    assert column(rollout.by_policy["two"]) == [(1, 302, 3), (3, 504, None)]
    assert_array_equal(rollout.by_policy["one"].discounted[:, 0], [201, 503.5, 256.75])
    # What came before the second player's first move counts in its return, but is no step's.
    (episode,) = rollout.episodes
    assert (episode.returns, episode.reward, episode.steps) == ((609, 906), 757.5, 5)
    assert episode.policies == {"one": 609, "two": 906}


def test_a_step_that_waits_for_its_reward_is_learnt_from_once_in_the_next_rollout():
    run = Run(Relay, ("one", "two"), rows=2)
    first, second = run.take().by_policy["two"], run.take().by_policy["two"]

    assert column(first) == [(1, 302, 3)]
    assert column(second)[0] == (3, 504, None)
    assert first.steps.log_probs[1, 0] == second.steps.log_probs[0, 0] < 0
    assert_array_equal(first.steps.actions[1], second.steps.actions[0])


@pytest.mark.parametrize(
    ("make", "limit"), [(partial(Relay, 3, "truncations"), 100), (partial(Relay, 50), 3)]
)
def test_each_truncated_agent_leaves_its_true_last_observation(make, limit):
    rollout = Run(make, ("one", "two"), rows=3, limit=limit).take()

    assert column(rollout.by_policy["one"]) == [(0, 201, 2), (2, 3, 3)]
    assert column(rollout.by_policy["two"]) == [(1, 302, 3)]
    assert rollout.by_policy["one"].truncated[:, 0].tolist() == [False, True, False]
    assert (rollout.episodes[0].returns, rollout.episodes[0].hit_limit) == ((204, 402), limit == 3)


def test_agents_with_other_spaces_join_and_end_at_their_own_times():
    rollout = Run(Shifts, ("early", "late"), rows=5, shows_state=True).take()
    early, late = rollout.by_policy.values()

    assert column(early) == [(0, 1, 1), (1, 2, 2), (2, 3, 3), (0, 1, 1)]
    assert column(late) == [(2, -3, 3), (3, -4, 4), (4, -5, None)]
    assert early.steps.observations[:4, 0].tolist() == [[0, 0], [1, 10], [2, 20], [3, 30]]
    assert late.steps.observations[0, 0].tolist() == [2, 2, 20]
    assert (rollout.episodes[0].returns, rollout.episodes[0].info) == ((6, -14), {"is_success": 1})


class SecondOrFirst:
    """Plays one side at random in two games of three, after an opening of up to one move."""

    def seat(self, seeds):
        return np.where(seeds[:, None] % 3 == [0, 1], 7, OWN)

    def opening(self, seeds):
        return seeds % 2

    def policy(self, opponent):
        return {7: RANDOM}[opponent]


@pytest.mark.parametrize(
    ("make", "policies", "options"),
    [
        (partial(Relay, varies=True), ("both", "both"), {}),
        (partial(Relay, 4, "truncations", True), ("both", "both"), {"opponents": SecondOrFirst()}),
        (Shifts, ("early", "late"), {}),
    ],
)
def test_a_learner_that_unrolls_each_column_finds_the_recurrent_states_that_acted(
    make, policies, options
):
    run = Run(make, policies, rows=5, games=3, lstm=4, **options)
    for _ in range(4):
        for name, rollout in run.take().by_policy.items():
            model, steps = run.models[name], rollout.steps
            policy, state = model.policy(*run.lineup.learnt[name][:3]), steps.lstm_state[0]
            log_std = model.weights(run.lineup.learnt[name].vector).get("log_std")
            assert steps.valid.any()
            for row, valid in enumerate(steps.valid):
                outputs, state = policy.forward(steps.observations[row], state)
                space, actions = model.architecture.actions, steps.actions[row]
                log_probs = distributions.log_probs(space, outputs, log_std, actions)
                assert_allclose(log_probs[valid], steps.log_probs[row, valid], atol=1e-5)
                state = state * (valid & ~steps.terminated[row])[:, None]


def test_the_grid_stays_full_when_opponents_take_seats():
    run = Run(partial(Relay, varies=True), ("both",) * 2, 64, games=4, opponents=SecondOrFirst())
    rollout = run.take()

    assert rollout.steps.valid.mean() > 0.95
    # An episode's reward is that of its learners, so with an opponent it is one of the returns.
    assert 0.4 < np.mean([each.reward in each.returns for each in rollout.episodes]) < 0.9


@pytest.mark.parametrize("games", [3, 40])
def test_rollouts_do_not_depend_on_how_games_are_shared_or_on_a_lost_worker(games):
    options = {"games": games, "lstm": 4, "opponents": SecondOrFirst()}
    whole, broken = (Run(partial(Relay, 9, varies=True), ("p", "p"), 3, **options) for _ in "ab")
    bonuses = tuple(EnvCall(number, "bonus", (number,), sets=True) for number in (1, 2))
    for calls, ends in ((), [1]), (bonuses[:1], [games // 2 + 1]), (bonuses, []), (bonuses, [2]):
        broken.host = broken.new_host()
        ours, theirs = whole.take(calls=calls), broken.take(ends, calls)

        for one, other in zip(ours.steps, theirs.steps, strict=True):
            assert_array_equal(one, other)
        assert_array_equal(ours.discounted, theirs.discounted)
        assert ours.episodes == theirs.episodes


class FailsOnce(Relay):
    has_failed = False

    def step(self, action):
        if self.made == 3 and self.moves == 6 and not FailsOnce.has_failed:
            FailsOnce.has_failed = True
            raise OSError("lost the board")
        return super().step(action)


def test_a_failure_drops_only_the_open_steps():
    run = Run(partial(FailsOnce, 6), ("one", "two"), rows=3)
    FailsOnce.has_failed = False
    rollout = run.take()

    assert column(rollout.by_policy["one"]) == [(0, 201, 2), (0, 201, 2)]
    assert column(rollout.by_policy["two"]) == [(1, 302, 3)]
    assert "raised OSError: lost the board" in rollout.episodes[0].failure.summary


def test_a_whole_episode_depends_only_on_its_seed_and_players():
    evaluator = GamesEvaluator(Signals, resolve_any(Signals).agents, env_spec())
    coin = Script("coin#0", lambda observation, rng: rng.integers(2))
    members, seeds = [RANDOM, coin, Script("tests.rl.toy_games:echo")], list(range(11))
    together = evaluator.match(members, seeds)

    assert together == [evaluator.match(members, [seed])[0] for seed in seeds]
    assert 1 <= min(each.reward for each in together) < max(each.reward for each in together) <= 3


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda observation: 0, "chose 0 for first"),
        (lambda observation: "up", "chose 'up' for first"),
        (lambda observation, agent, mask: {}[agent], "raised KeyError: 'first'"),
    ],
)
def test_a_script_is_blamed_for_its_own_mistakes(function, message):
    evaluator = GamesEvaluator(Relay, resolve_any(Relay).agents, env_spec())
    with pytest.raises(RovingError, match=f"scripted policy mine {message}"):
        evaluator.match([Script("mine#0", function), RANDOM], [0])
