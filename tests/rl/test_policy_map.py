"""What is settled, or refused, about an environment of several agents before training starts."""

from functools import partial

import numpy as np
import pytest
from gymnasium import spaces

from roving import UsageError, rl
from roving.rl._configure import configure
from roving.rl._envs.pettingzoo_rules import resolve_any
from roving.rl._experiments import from_words

pytest.importorskip("pettingzoo")
pytest.importorskip("jax")
from pettingzoo import ParallelEnv
from pettingzoo.utils import BaseWrapper

from tests.rl.toy_games import Duel, PaidToMove, Relay, Senses, Shifts, Signals, echo

pytestmark = pytest.mark.pure
TOYS = "tests.rl.toy_games"


@pytest.mark.parametrize(
    ("policies", "names", "learnt"),
    [
        ({}, "shared shared shared", "shared"),
        ("red_*=a,*=b", "a a b", "a b"),
        ({"*": "random", "red_*": "a", "red_0": "b"}, "b a others", "b a"),
        ({"red_*": echo, "blue_0": "red"}, "red_ red_ red", "red"),
    ],
)
def test_a_name_beats_a_pattern_which_beats_the_star(policies, names, learnt):
    found = configure("ppo", Signals, {"policies": policies}).build().map
    assert (found.policies, found.learnt) == (tuple(names.split()), tuple(learnt.split()))


@pytest.mark.parametrize(
    ("algorithm", "env", "settings", "message"),
    [
        ("ppo", Signals, {"policies": {"red_*": "a"}}, "gives blue_0 no policy"),
        ("ppo", Signals, {"policies": {"*": "a", "blue0": "b"}}, "no agent.*mean 'blue_0'"),
        ("ppo", Signals, {"policies": {"red_*": "a", "*_0": "b"}}, "red_0 matches 'red_.' and"),
        ("ppo", Signals, {"policies": {"*": "random"}}, "nothing to learn"),
        ("ppo", Signals, {"policies": {"*": "runs/old"}}, "run:RUN for a frozen one"),
        ("ppo", Signals, {"policies": {"*": "a", "red_0": "run:gone"}}, "give 'red_0' run:gone"),
        ("ppo", Signals, {"policies": {"*": "a", "red_0": "no:such"}}, "Could not import"),
        ("ppo", Signals, {"policies": {"*": "a", "red_0": lambda x, y: 0}}, "cannot be called"),
        ("ppo", Signals, {"policies": echo}, "a table, and not a function"),
        ("ppo", Shifts, {}, "early and late of Shifts cannot share.*'early=early,late=late'"),
        ("ppo", Relay, {"state_critic": True, "self_play": False}, r"needs a state\(\)"),
        ("ppo", "CartPole-v1", {"policies": {"*": "a"}}, "needs an environment of several"),
        ("ppo", Signals, {"equal_updates": True}, "no effect without policies"),
        ("ppo", "pettingzoo:classic/conect_four-v3", {}, "mean 'classic/connect_four-v3'"),
        ("ppo", Relay, {"wrappers": [f"{TOYS}:Tripled"]}, "not be built with these wrappers"),
        ("dqn", Signals, {}, "dqn trains one agent"),
        ("ars", Shifts, {}, "cannot share a policy"),
        ("ars", "pettingzoo:tictactoe", {}, "ars needs agents that share a reward"),
    ],
)
def test_a_mistake_is_refused_by_name(algorithm, env, settings, message):
    with pytest.raises(UsageError, match=message):
        configure(algorithm, env, settings)


def test_what_takes_one_agent_or_one_return_says_so():
    with pytest.raises(UsageError, match="takes environments of one agent"):
        rl.Collector(Signals, echo)
    with pytest.raises(UsageError, match="clients are each one agent"):
        configure("ppo", Signals, {}, has_actors=False)
    with pytest.raises(UsageError, match="do not share their rewards"):
        configure("ppo", Shifts, {"policies": "early=a,late=b"}, until=1)


def broken(kind, **members):
    return type("Broken", (kind,), members)


def changing(place, change):
    """`Signals`, with a change to one of the five things that its step returns."""

    def step(self, actions):
        returned = list(Signals.step(self, actions))
        returned[place] = change(returned[place])
        return returned

    return broken(Signals, step=step)


def never_cleared(self, action):
    kept = dict(self._cumulative_rewards)
    Relay.step(self, action)
    for agent in self.agents:
        self._cumulative_rewards[agent] = kept[agent] + self.rewards[agent]


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (broken(Signals, possible_agents=()), "has no possible_agents"),
        (broken(Signals, reset=lambda self: None), "unexpected keyword argument 'seed'"),
        (broken(Signals, reset=lambda self, seed: {}), r"a dict from reset\(\)"),
        (changing(slice(4, 5), lambda infos: []), r"4 values from step\(\)"),
        (changing(0, lambda seen: {}), "no observation to 'red_0'"),
        (changing(0, lambda seen: dict.fromkeys(seen, 2)), "'red_0' an observation that does not"),
        (changing(1, lambda rewards: {}), "'red_0' no reward"),
        (changing(2, lambda ends: dict.fromkeys(ends, True)), "end to 'red_0' without removing"),
        (changing(2, lambda ends: dict.fromkeys(ends, False)), "'red_0' no termination"),
        (broken(Shifts, possible_agents=["early"]), "'late', which is not among its possible"),
        (broken(Relay, _was_dead_step=lambda self, action: None), "'second' another turn"),
        (broken(Relay, _was_dead_step=lambda self, _: self.agents.clear()), "'first' no last turn"),
        (broken(Relay, step=never_cleared), "'second' a reward of 402 from last.*add up to 302"),
        (
            broken(Relay, observe=lambda *_: {"observation": [0, 0], "action_mask": np.zeros(3)}),
            "'first' an action mask that allows no action",
        ),
    ],
)
def test_an_environment_that_breaks_the_rules_is_refused(env, message):
    with pytest.raises(UsageError, match=f"Environment .*{message}"):
        resolve_any(env)


def test_a_game_with_shaped_rewards_is_still_known_to_be_zero_sum():
    env = resolve_any("pettingzoo:tictactoe_v3", {}, [f"{TOYS}:PaidToMove"])

    assert (env.name, env.task) == ("pettingzoo:classic/tictactoe-v3", "tictactoe")
    assert env.agents.is_zero_sum
    assert env.agents.is_turn_based
    assert env.observations.source == "observation"


class Wordy(Duel):
    def observation_space(self, agent):
        return spaces.Text(3)


class InNumbers(BaseWrapper):
    def observation_space(self, agent):
        return spaces.Discrete(1)


class PaidByLength(Duel):
    """Both earn more from a long game than the winner takes from the loser."""

    def step(self, action):
        self.prizes = 10 * self.made + 1, 10 * self.made - 1
        super().step(action)


class PaidToStay(ParallelEnv):
    """Both are paid a random sum in the first round, and the second is won or lost."""

    possible_agents = ("a", "b")

    def observation_space(self, agent):
        return spaces.Discrete(2)

    action_space = observation_space

    def reset(self, seed=None, options=None):
        self.agents, self.pay = ["a", "b"], 10 * (seed + 1)
        return {"a": 0, "b": 0}, {"a": {}, "b": {}}

    def step(self, actions):
        pay, self.pay, ends = self.pay, 0, dict.fromkeys("ab", not self.pay)
        self.agents = self.agents if pay else []
        return {"a": 0, "b": 0}, {"a": pay or 1, "b": pay or -1}, ends, ends, {"a": {}, "b": {}}


@pytest.mark.parametrize(
    ("make", "wrappers", "is_zero_sum"),
    [
        pytest.param(lambda: PaidToMove(Duel()), [], True, id="shaped in its function"),
        pytest.param(partial(Duel, length=400), [], True, id="long, as chess is"),
        pytest.param(partial(Duel, (1, 0)), [], True, id="1 for a win and 0 for a loss"),
        pytest.param(Wordy, [f"{__name__}:InNumbers"], True, id="unfit without its wrapper"),
        pytest.param(partial(Duel, (1, 1)), [], False, id="both gain"),
        pytest.param(partial(Duel, (1, 1), 400), [], False, id="both gain at last"),
        pytest.param(PaidByLength, [], None, id="shaped heavily by the game"),
        pytest.param(PaidToStay, [], None, id="shaped heavily by a parallel game"),
        pytest.param(partial(Duel, (0, 0)), [], None, id="never rewarded"),
    ],
)
def test_rivals_are_told_from_partners(make, wrappers, is_zero_sum):
    assert resolve_any(make, {}, wrappers).agents.is_zero_sum == is_zero_sum


def test_rewards_that_an_outer_wrapper_would_drop_are_refused():
    with pytest.raises(UsageError, match=r"PaidToMove changes what last\(\) gives, and InNumbers"):
        resolve_any(Duel, {}, [f"{TOYS}:PaidToMove", f"{__name__}:InNumbers"])
    assert resolve_any(Duel, {}, [f"{__name__}:InNumbers", f"{TOYS}:PaidToMove"]).agents


def test_a_mask_is_found_that_an_agent_gets_only_with_its_turn():
    first, second = resolve_any(partial(Duel, second_has=9)).agents.observations
    assert (getattr(first, "source", None), second.source) == (None, "info")


@pytest.mark.parametrize(("brightest", "is_image"), [(5, False), (200, True)])
def test_a_grid_of_labels_is_not_divided_by_255(brightest, is_image):
    class Grids(Senses):
        def reset(self, seed=None, options=None):
            returned = super().reset()
            self.seen["eye"][:] = brightest
            return returned

    agents = configure("ppo", Grids, {"policies": "eye=eye,mixed=mixed"}).build().agents
    assert agents.is_image[0] == agents.observations[1].parts[0].is_rescaled == is_image


class Spoiled(Signals):
    """The blue agent loses all that the others gain."""

    def step(self, actions):
        seen, rewards, *rest = super().step(actions)
        return seen, {**rewards, "blue_0": -2 * rewards["blue_0"]}, *rest


class Greedy(Signals):
    """The blue agent loses more than the others gain, so the game is not zero-sum."""

    def step(self, actions):
        seen, rewards, *rest = super().step(actions)
        return seen, {**rewards, "blue_0": -5 * rewards["blue_0"]}, *rest


@pytest.mark.parametrize(
    ("env", "settings", "keeps_latest"),
    [
        (Spoiled, {}, True),
        (Spoiled, {"policies": "red_*=red,*=random"}, False),
        (Spoiled, {"policies": "red_0=a,red_1=b,*=random"}, False),
        (Spoiled, {"policies": "red_0=a,blue_0=b,*=random"}, True),
        (Greedy, {}, True),
        (Duel, {"self_play": False}, True),
        (Duel, {}, False),
        (Signals, {}, False),
    ],
)
def test_the_latest_is_kept_where_the_learners_mean_return_says_nothing(
    env, settings, keeps_latest
):
    assert configure("ppo", env, settings).build().keeps_latest == keeps_latest


@pytest.mark.parametrize("has_pixels", Senses.possible_agents)
def test_each_policy_takes_the_settings_that_suit_its_spaces(has_pixels):
    class Unlike(Senses):
        def observation_space(self, agent):
            return self.image if agent == has_pixels else spaces.Box(0, 1, (1,))

        def action_space(self, agent):
            return spaces.Discrete(2) if agent == has_pixels else spaces.Box(0, 1, (1,))

        def reset(self, seed=None, options=None):
            super().reset()
            self.seen = {agent: self.observation_space(agent).low for agent in self.agents}
            return self.seen, {}

        def step(self, actions):
            self.agents = []
            return self.seen, *(dict.fromkeys(actions, x) for x in (1, True, False)), {}

    config = configure("ppo", Unlike, {"policies": "eye=eye,mixed=mixed", "action_std": 0.2})
    for name, learner in config.build().learners.items():
        own = bool(learner.architecture.convolutions), learner.settings.action_std
        assert own == ((True, 1) if name == has_pixels else (False, 0.2))
    assert (config.settings.cnn, config.settings.action_std) == (("16x3x1",), 0.2)
    with pytest.raises(UsageError, match="cnn needs observations"):
        configure("ppo", Signals, {"cnn": "4x1x1"})


@pytest.mark.parametrize(
    ("env", "settings", "updates"),
    [
        (Signals, {"policies": "red_*=a,*=b"}, [24, 12]),
        (Signals, {"policies": "red_*=a,*=b", "equal_updates": True}, [24, 24]),
        (Signals, {"policies": "red_*=a,*=b", "equal_updates": True, "lstm": 2}, [24, 24]),
        (Signals, {"policies": "red_*=random,*=b", "equal_updates": True}, [12]),
        ("pettingzoo:simple_tag", {"env_args": {"max_cycles": 2}}, [36, 36]),
    ],
)
def test_a_policy_with_fewer_agents_may_have_as_many_updates(env, settings, updates):
    small = {"envs": 4, "batch_steps": 64, "minibatch_size": 16, "epochs": 3}
    run = configure("ppo", env, small | settings).build()
    minibatches = [
        learner.shuffle(0, rows=16, columns=4 * run.map.policies.count(name))
        for name, learner in run.learners.items()
    ]
    assert [len(each) for each in minibatches] == updates


def test_a_particle_task_is_parallel_unless_a_wrapper_takes_turns():
    env = resolve_any("pettingzoo:simple_spread", {"max_cycles": 4})
    assert (env.agents.is_turn_based, env.agents.share_a_reward()) == (False, True)
    assert env.agents.state_size == 3 * 18
    wrapped = resolve_any(env.name, {"max_cycles": 2}, [f"{TOYS}:PaidToMove"])
    assert wrapped.agents.is_turn_based


def test_a_job_gets_the_extra_and_the_runs_of_its_frozen_policies():
    settings = {"policies": "a*=new,b*=run:runs/old#prey", "init_from": "start"}
    experiment = from_words("ppo", "pettingzoo:simple_tag", {}, settings)

    assert "pettingzoo" in experiment.extras()
    assert experiment.earlier_runs() == [("init_from", "start"), ("policies", "runs/old")]
