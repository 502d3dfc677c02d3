"""Matches: who has won, their summary, `against=`, and a game at the terminal."""

import io
import json
import random

import numpy as np
import pettingzoo
import pytest
from gymnasium.spaces import Discrete
from pettingzoo.utils.env import ParallelEnv
from pettingzoo.utils.wrappers import BaseWrapper

from benchmarks.games_search import connect_four_search, perfect_tic_tac_toe
from roving import UsageError, rl
from roving._cli import policies
from roving._cli.policies import show_match
from roving._runs.checkpoints import encode
from roving.rl._collect.evaluator import Episode, Failure
from roving.rl._envs.pettingzoo_rules import resolve_any
from roving.rl._league.matches import Rules, games_for, share_of_stakes, summarise_match
from roving.rl._league.terminal import picture
from roving.rl._policy import spaces
from roving.rl._policy.layers import Architecture
from roving.rl._policy.team import RANDOM
from roving.rl._policy_files import SavedPolicy
from roving.rl._settings import EnvSpec
from tests.rl.toy_games import Duel

pytestmark = pytest.mark.pure
GAME = "pettingzoo:classic/tictactoe-v3"


def lowest_first(env=GAME):
    """A policy whose outputs are all 0, and which so takes the first legal move."""
    environment = resolve_any(env)
    layers = Architecture.linear(environment.observations, environment.actions)
    zeros = np.zeros(environment.observations.size, np.float32)
    return rl.Policy(layers, np.zeros(layers.parameter_count, np.float32), zeros, zeros + 1)


def highest_first(observation):
    return np.flatnonzero(observation["action_mask"])[-1]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    spec = EnvSpec(environment=GAME, from_function=False, episode_steps=99, rebuild_env=False)
    path = tmp_path_factory.mktemp("match") / "lowest.safetensors"
    path.write_bytes(encode(SavedPolicy(lowest_first(), spec, 7).to_checkpoint()))
    return str(path)


def test_a_summary_counts_each_side_and_its_error_is_that_of_pairs():
    games = games_for(range(7))
    episodes = [Episode(outcome, 6) for outcome in (1, -1, 1, 1, 0, -1)]
    match = summarise_match(games, [*episodes, Episode(np.nan, 1, failure=Failure(""))], "ab")
    assert match[:5] == (6, 3, 1, 2, pytest.approx(3.5 / 6))
    assert match.points_stderr == pytest.approx(np.std([0.5, 1, 0.25], ddof=1) / 3**0.5)
    assert [side[:4] for side in match.sides.values()] == [(3, 2, 1, 0), (3, 1, 0, 2)]


def test_a_rating_counts_each_game_by_its_stakes():
    # Three small pots are won, and a large one is lost.
    episodes = [Episode(chips, 6) for chips in (1, 1, 1, -9)]
    match = summarise_match(games_for(range(4)), episodes)
    assert (match.points, match.return_mean, share_of_stakes(episodes)) == (0.75, -1.5, 0.25)
    assert "; mean return -1.5" in show_match(match, "random")
    assert share_of_stakes([Episode(chips, 6) for chips in (5, 5, 0, -5)]) == 0.625
    assert share_of_stakes([Episode(np.nan, 1, failure=Failure(""))]) == 0.5


def test_a_games_reward_is_what_was_won_in_it():
    def high_stakes():
        return Duel((7, -7), length=0)

    match = rl.evaluate(lowest_first(high_stakes), high_stakes, against=lambda seen: 1, episodes=2)
    assert (match.losses, match.return_mean) == (2, -7)


def test_random_play_keeps_to_the_mask_though_the_policy_has_none():
    game = resolve_any(GAME).without_masks()
    spec = EnvSpec(environment=GAME, from_function=False, episode_steps=99, rebuild_env=False)
    episodes = Rules(game.make, game.agents, spec).play(RANDOM, RANDOM, games_for(range(20)))
    assert min(episode.steps for episode in episodes) >= 5


class PaysTheSecond(BaseWrapper):
    def step(self, action):
        super().step(action)
        if action is not None:
            self.rewards["player_2"] += 5

    def last(self, observe=True):
        observation, reward, *rest = super().last()
        return observation, reward + 5 * (self.agent_selection == "player_2"), *rest


@pytest.mark.parametrize("wrappers", [[], [f"{__name__}:PaysTheSecond"]])
def test_the_games_own_rewards_decide_it_from_both_sides(wrappers):
    # Each fills its own row, so whoever begins wins, in five moves.
    match = rl.evaluate(lowest_first(), GAME, against=highest_first, episodes=4, wrappers=wrappers)
    assert (match.sides["player_1"].wins, match.sides["player_2"].losses) == (2, 2)
    assert (match.points, match.points_stderr, match.length_mean) == (0.5, 0, 5)


def test_an_illegal_move_loses_a_game_that_has_no_masks():
    game = resolve_any(GAME).without_masks()
    layers = Architecture.linear(game.observations, game.actions)
    zeros = np.zeros(game.observations.size, np.float32)
    always_0 = rl.Policy(layers, np.zeros(layers.parameter_count, np.float32), zeros, zeros)
    assert rl.evaluate(always_0, GAME, against=highest_first, episodes=2)[:4] == (2, 0, 0, 2)


class LowerWins(ParallelEnv):
    """Each round, the lower number takes the difference. The last round is always even."""

    possible_agents = ("a", "b")

    def observation_space(self, agent):
        return Discrete(2)

    action_space = observation_space

    def reset(self, seed=None, options=None):
        self.agents, self.round = ["a", "b"], 0
        return {"a": 0, "b": 0}, {"a": {}, "b": {}}

    def step(self, actions):
        lead, self.round = (actions["b"] - actions["a"]) * (not self.round), self.round + 1
        ends = dict.fromkeys("ab", self.round == 2)
        self.agents = [] if ends["a"] else self.agents
        return {"a": 0, "b": 0}, {"a": lead, "b": -lead}, ends, ends, {"a": {}, "b": {}}


def test_a_parallel_game_is_won_by_all_its_rounds():
    match = rl.evaluate(lowest_first(LowerWins), LowerWins, against=lambda seen: 1, episodes=4)
    assert match[:4] == (4, 4, 0, 0)


def test_a_run_plays_itself_evenly_in_games_that_differ(saved, capfd):
    policies.evaluate(saved, against=saved, episodes="40", as_json=True)
    match = json.loads(capfd.readouterr().out)
    assert (match["games"], match["points"], match["iteration"]) == (40, 0.5, 7)
    assert 0 < match["sides"]["player_1"]["wins"] < 20
    assert rl.evaluate(saved, against=saved, opening_moves=0).sides["player_1"].wins == 50


def test_a_person_sees_the_board_and_outlasts_bad_input_and_its_end(saved, capfd, monkeypatch):
    moves = b"9\n\n\xc2\xb2\nfour\n8\n8\n 7 \n6\n8\n7\n4\n"
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(moves), "utf-8"))
    match = rl.evaluate(saved, against="human")
    said = capfd.readouterr().out
    assert (match.sides["player_2"].losses, match.sides["player_1"].wins, match.games) == (1, 1, 2)
    assert "  O  1  2     You are X.\n  3  4  5\n  6  7  X\nYour move (1 2 3 4 5 6 7): " in said
    assert "  O  O  2     You are X.\n  3  4  5\n  X  X  X\nYou win.\n" in said
    assert (said.count("not a legal move"), said.count("The policy wins.")) == (5, 1)
    assert "Game 3. You are player_1." in said
    monkeypatch.setattr("sys.stdin", io.StringIO("Q\n"))
    policies.evaluate(saved, against="human", as_json=True)
    assert (
        '"games": 0, "wins": 0, "draws": 0, "losses": 0, "points": null' in capfd.readouterr().out
    )


class Drawn(Duel):
    def __init__(self):
        super().__init__()
        self.metadata, self.render_mode = {"render_modes": ["ansi"]}, None

    def step(self, action):
        assert self.render_mode is None
        super().step(action)

    def render(self):
        return self.render_mode and f"{self.made} moves were made."


def env():
    return Drawn()


def test_a_person_sees_the_games_own_text(capfd, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("0\n1\n"))
    rl.evaluate(lowest_first(Drawn), Drawn, against="human")
    said = capfd.readouterr().out
    assert "2 moves were made.\nYour move (0 1): \n3 moves were made.\nYou win." in said


@pytest.mark.parametrize("form", ["{}:Drawn", "{}:env", "pettingzoo:{}:env"])
def test_a_game_is_named_by_its_class_or_its_env_function(form, tmp_path):
    game = resolve_any(name := form.format(__name__))
    spec, path = game.spec(None), tmp_path / "lowest.safetensors"
    path.write_bytes(encode(SavedPolicy(lowest_first(name), spec, 7).to_checkpoint()))
    assert spec.environment == name
    assert rl.evaluate(path, against=lambda seen: 1, episodes=2).losses == 2


def test_a_name_cannot_call_just_anything(tmp_path):
    assert resolve_any("gymnasium.envs.classic_control:PendulumEnv", {"g": 2}).make().g == 2
    for name in "os:mkdir", "pettingzoo:os:mkdir", "zipfile:ZipFile":
        with pytest.raises(UsageError, match=r"Unknown .* module:Class"):
            resolve_any(name, {"path": str(tmp_path / "made")})
    assert not list(tmp_path.iterdir())


def test_columns_are_numbered_and_other_observations_are_shown_as_they_are():
    moves = spaces.Discrete(3, 0)
    planes = np.array([[[0, 0], [0, 0], [0, 0]], [[0, 1], [1, 0], [0, 0]]])
    assert picture(planes, moves) == "  .  .  .     You are X.\n  O  X  .\n  0  1  2"
    assert picture(np.array([3, 4]), moves) == "[3 4]"


def test_a_match_that_cannot_be_played_is_refused(saved):
    with pytest.raises(UsageError, match=r"cannot play .*tictactoe.* other observations"):
        rl.evaluate(saved, against=lowest_first(LowerWins))
    with pytest.raises(UsageError, match="needs a game of two agents, and CartPole-v1 has one"):
        rl.evaluate(lowest_first("CartPole-v1"), "CartPole-v1", against="random")
    with pytest.raises(UsageError, match="Say who it is against"):
        rl.evaluate(saved, opening_moves=2)


def test_the_benchmarks_searches_see_as_far_as_they_should():
    def choices(moves, search, name="connect_four"):
        (env := pettingzoo.make("aec", f"classic/{name}-v3")).reset()
        for move in moves:
            env.step(int(move))
        return {search(env.last()[0]) for _ in range(30)}

    random.seed(0)
    assert choices("06060", connect_four_search(2)) == {0}
    assert choices("060606", connect_four_search(2)) == {0}
    # Two stones with room on both sides must be met at once, which takes four plies to see.
    assert choices("223", connect_four_search(4)) == {1, 4}
    assert len(choices("223", connect_four_search(2))) > 4
    assert choices("0", perfect_tic_tac_toe, "tictactoe") == {4}
