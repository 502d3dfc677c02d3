"""Small environments of several agents, whose every number can be worked out by hand."""

import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv
from pettingzoo.utils import BaseParallelWrapper, BaseWrapper


def box(size):
    return spaces.Box(-np.inf, np.inf, (size,))


class Relay(AECEnv):
    """Two players take turns. Move m pays its mover m, and the other player 100 m.

    A player sees the moves so far and the sum of their actions. Action 0 is forbidden on odd moves.
    """

    possible_agents = ("first", "second")
    bonus = 0

    def __init__(self, moves=5, ending="terminations", varies=False):
        self.metadata, self.moves, self.ending, self.varies = {}, moves, ending, varies

    def observation_space(self, agent):
        return spaces.Dict(observation=box(2), action_mask=spaces.MultiBinary(3))

    def action_space(self, agent):
        return spaces.Discrete(3)

    def reset(self, seed=None, options=None):
        self.agents, self.agent_selection = list(self.possible_agents), "first"
        self.made = self.total = 0
        self.last_move = self.moves + self.varies * (seed % 5)
        self.rewards, self._cumulative_rewards, self.terminations, self.truncations = (
            dict.fromkeys(self.agents, 0) for _ in range(4)
        )
        self.infos = {agent: {} for agent in self.agents}

    def observe(self, agent):
        return {"observation": [self.made, self.total], "action_mask": [self.made % 2, 1, 1]}

    def step(self, action):
        mover = self.agent_selection
        if self.terminations[mover] or self.truncations[mover]:
            return self._was_dead_step(action)
        assert self.observe(mover)["action_mask"][action]
        self.made, self.total = self.made + 1, self.total + action + self.bonus
        self.agent_selection = self.possible_agents[self.made % 2]
        self._cumulative_rewards[mover] = 0
        self.rewards = {mover: self.made, self.agent_selection: 100 * self.made}
        self._accumulate_rewards()
        if self.made == self.last_move:
            setattr(self, self.ending, dict.fromkeys(self.agents, True))
        return None


class Shifts(ParallelEnv):
    """Agents that come and go. `early` acts at times 0 to 2, and is truncated. `late` has other
    spaces, acts at times 2 to 4, and terminates. The step to time t pays them t and -t.
    """

    possible_agents = ("early", "late")

    def __init__(self):
        self.metadata = {}

    def observation_space(self, agent):
        return box(1 if agent == "early" else 2)

    def action_space(self, agent):
        return spaces.Discrete(2, start=5) if agent == "early" else spaces.Box(0, 10, (2, 1))

    def state(self):
        return np.array([10.0 * self.time])

    def reset(self, seed=None, options=None):
        self.time, self.agents = 0, ["early"]
        return {"early": [0]}, {"early": {}}

    def step(self, actions):
        assert list(actions) == self.agents
        assert all(self.action_space(agent).contains(actions[agent]) for agent in actions)
        time = self.time = self.time + 1
        self.agents = ["early"] * (time < 3) + ["late"] * (2 <= time < 5)
        seen, rewards = {"early": [time], "late": [time, time]}, {"early": time, "late": -time}
        ends = {"early": False, "late": time == 5}, {"early": time == 3, "late": False}
        return seen, rewards, *ends, {"late": {"is_success": 1}}


class Signals(ParallelEnv):
    """Each agent sees a bit. All are paid the share of them that name their own, for 3 steps."""

    possible_agents = ("red_0", "red_1", "blue_0")

    def __init__(self):
        self.metadata = {"name": "signals"}

    def observation_space(self, agent):
        return spaces.Discrete(2)

    action_space = observation_space

    def state(self):
        return np.array(list(self.bits.values()))

    def reset(self, seed=None, options=None):
        self.rng, self.time, self.agents = np.random.default_rng(seed), 0, [*self.possible_agents]
        return self._draw(), {}

    def step(self, actions):
        share = np.mean([actions[agent] == bit for agent, bit in self.bits.items()])
        self.time += 1
        self.agents = self.agents if self.time < 3 else []
        each = (dict.fromkeys(actions, x) for x in (share, not self.agents, False))
        return self._draw(), *each, {}

    def _draw(self):
        self.bits = dict(zip(self.possible_agents, self.rng.integers(2, size=3), strict=True))
        return self.bits


def echo(observation):
    return observation


class Tripled(BaseParallelWrapper):
    def step(self, actions):
        observations, rewards, *rest = self.env.step(actions)
        return observations, {agent: 3 * reward for agent, reward in rewards.items()}, *rest


class PaidToMove(BaseWrapper):
    def last(self, observe=True):
        observation, reward, *rest = self.env.last(observe)
        return observation, reward + 0.5, *rest


class Duel(AECEnv):
    """Two players take turns at 0 or 1, and the last move says who gets the first of `prizes`.

    Only a move of 1 after the first `length` ends it. The second player's mask comes with its turn.
    """

    possible_agents = ("first", "second")

    def __init__(self, prizes=(1, -1), length=1, second_has=2):
        self.metadata, self.prizes, self.length = {}, prizes, length
        self.choices = {"first": 2, "second": second_has}

    def observation_space(self, agent):
        return spaces.Discrete(1)

    def action_space(self, agent):
        return spaces.Discrete(self.choices[agent])

    def reset(self, seed=None, options=None):
        self.agents, self.agent_selection, self.made = list(self.possible_agents), "first", 0
        self.rewards, self._cumulative_rewards, self.terminations, self.truncations = (
            dict.fromkeys(self.agents, 0) for _ in range(4)
        )
        self.infos = {agent: {} for agent in self.agents}

    def observe(self, agent):
        return 0

    def step(self, action):
        mover = self.agent_selection
        if self.terminations[mover]:
            return self._was_dead_step(action)
        assert action < 2
        self.made += 1
        self.agent_selection = self.possible_agents[self.made % 2]
        if self.choices["second"] > 2:
            self.infos["second"] = {"action_mask": np.arange(self.choices["second"]) < 2}
        if action and self.made > self.length:
            self.rewards = dict(zip((mover, self.agent_selection), self.prizes, strict=True))
            self._cumulative_rewards = dict(self.rewards)
            self.terminations = dict.fromkeys(self.agents, True)
        return None


class Senses(ParallelEnv):
    """An agent with pixels and a mask in its info, and one with an image among other parts."""

    possible_agents = ("eye", "mixed")
    image = spaces.Box(0, 255, (8, 8, 1), np.uint8)

    def __init__(self):
        self.metadata = {}

    def observation_space(self, agent):
        return self.image if agent == "eye" else spaces.Dict(image=self.image, speed=box(1))

    def action_space(self, agent):
        return spaces.MultiDiscrete([2, 3]) if agent == "eye" else spaces.MultiBinary(2)

    def reset(self, seed=None, options=None):
        self.agents, image = list(self.possible_agents), np.full((8, 8, 1), 200, np.uint8)
        self.seen = {"eye": image, "mixed": {"image": image, "speed": [0.25]}}
        return self.seen, {"eye": {"action_mask": ([0, 1], [0, 0, 1])}, "mixed": {}}

    def step(self, actions):
        assert actions["eye"].tolist() == [1, 2]
        assert self.action_space("mixed").contains(actions["mixed"])
        self.agents = []
        return self.seen, *(dict.fromkeys(actions, x) for x in (1, False, True)), {}
