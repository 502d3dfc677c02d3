"""Training by self-play: when it is chosen, what it keeps, and that it repeats and learns."""

import os
import signal
from functools import partial

import pytest
from small_runs import bits

from benchmarks.games_search import perfect_tic_tac_toe
from roving import UsageError, rl
from roving._cli.progress import _figures
from roving._core import control
from roving.rl._configure import configure
from roving.rl._league.self_play import SelfPlay
from roving.rl._viz.plot import chart
from roving.runs import newest_checkpoint, read_record
from tests.rl.toy_games import Duel

GAME = "pettingzoo:classic/tictactoe-v3"
TINY = {"envs": 4, "batch_steps": 32, "minibatch_size": 32, "epochs": 1, "hidden": 8}
TINY |= {"eval_every": 1, "eval_episodes": 4, "opponents": 3, "past_share": 0.5}
TINY |= {"learning_rate": 0.05, "report_episodes": 8}


def the_pool():
    (pool,) = (pool for pool in control.pools if pool._running)
    return pool


@pytest.mark.pure
def test_self_play_is_the_default_only_for_one_policy_in_a_zero_sum_game():
    def plays_itself(env, **settings):
        config = configure("ppo", env, settings)
        assert isinstance(config.build(), SelfPlay) == bool(config.settings.self_play)
        return bool(config.settings.self_play)

    assert plays_itself(GAME)
    assert not plays_itself(GAME, self_play=False)
    assert not plays_itself(GAME, policies={"player_1": "first", "player_2": "random"})
    pair = {"env_args": {"N": 2, "max_cycles": 3}}
    assert not plays_itself("pettingzoo:simple_spread", **pair)
    assert plays_itself("pettingzoo:simple_spread", self_play=True, **pair)


class DuelWithTips(Duel):
    """Its own class pays a little for each move, so its returns never quite cancel."""

    def step(self, action):
        self.prizes = 1 + self.made / 100, -1
        super().step(action)


@pytest.mark.pure
@pytest.mark.parametrize("game", [partial(Duel, length=10_000), DuelWithTips])
def test_a_game_that_random_play_leaves_in_doubt_needs_the_setting(game):
    with pytest.raises(UsageError, match=r"whether the two agents of Duel.* are rivals"):
        configure("ppo", game, {})
    for choice in True, False:
        assert configure("ppo", game, {"self_play": choice}).settings.self_play is choice


@pytest.mark.pure
@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        ("CartPole-v1", {"self_play": True}, "self_play needs an environment of several"),
        ("CartPole-v1", {"opponents": 4}, "opponents has no effect without self_play"),
        (GAME, {"self_play": False, "past_share": 0.5}, "past_share has no effect without"),
        (GAME, {"self_play": True, "policies": {"*": "all"}}, "policies cannot be given"),
        (GAME, {"eval_every": None}, "eval_every cannot be none"),
        ("pettingzoo:simple_spread", {"self_play": True, "env_args": {"max_cycles": 1}}, "has 3"),
    ],
)
def test_what_self_play_cannot_do_is_refused(env, settings, message):
    with pytest.raises(UsageError, match=message):
        configure("ppo", env, settings)


@pytest.mark.slow
def test_a_run_is_judged_by_ratings_and_resumes_with_its_opponents(tmp_path, direct, monkeypatch):
    sent, reduce = [], rl.Policy.__reduce_ex__
    monkeypatch.setattr(rl.Policy, "__reduce_ex__", lambda *a: sent.append(a[0]) or reduce(*a))
    settings = TINY | {"eval_episodes": 60}
    first = rl.train(
        "ppo", GAME, callback=lambda row: row["iteration"] == 6, out=tmp_path, workers=1, **settings
    )
    rows, saved = first.metrics, newest_checkpoint(tmp_path)
    assert [row["opponents"] for row in rows] == [1, 2, 3, 3, 3, 3]
    # Each is sent once, and the best again if it has left the pool.
    assert len({*sent[:6]}) == 6 >= len(sent) - 1
    ratings = {row["iteration"]: row["rating"] for row in rows}
    assert len({*ratings.values()}) > 3
    best = max(n for n, rating in ratings.items() if rating >= max(ratings.values()) - 30)
    assert (read_record(tmp_path).result["iteration"], first.rating) == (best, ratings[best])
    match = rl.evaluate(tmp_path, against="random", episodes=8)
    assert (first.win_rate, first.return_mean) == (match.wins / 8, (match.wins - match.losses) / 8)
    assert rl.evaluate(tmp_path, episodes=8).return_mean == first.return_mean != 0
    assert chart([str(tmp_path)]).metric == "rating"
    assert dict(_figures(rows[-1]))["beats random"] == f"{rows[-1]['win_rate']:.0%}"

    kept = saved.facts["opponents"]
    assert [each["rating"] for each in kept] == [ratings[each["iteration"]] for each in kept]
    assert {each["points"] for each in kept} != {0.5}
    algorithm = configure("ppo", GAME, settings, out=tmp_path).build()
    with algorithm.start_workers(lambda: None) as pool, algorithm.connect(pool, lambda: None):
        again = algorithm.to_checkpoint(algorithm.from_checkpoint(saved))
    assert again.facts["opponents"] == kept
    assert all((saved.tensors[name] == tensor).all() for name, tensor in again.tensors.items())
    assert len({name.split(".")[1] for name in again.tensors if name.startswith("opponents")}) == 3


@pytest.mark.slow
def test_self_play_repeats_on_any_workers_on_either_form_of_the_game(tmp_path, direct):
    def disturb(row):
        if row["iteration"] == 3:
            os.kill(the_pool().apply(os.getpid), signal.SIGKILL)
        if row["iteration"] == 5:
            the_pool().resize(3)

    settings = {"steps": 500, "lstm": 4, **TINY}
    calm = rl.train("ppo", GAME, out=tmp_path / "calm", workers=1, **settings)
    other = rl.train(
        "ppo", GAME, out=tmp_path / "other", workers=2, callback=disturb, tuned=False, **settings
    )
    assert {row["workers"] for row in other.metrics} == {2, 3}
    assert bits(other) == bits(calm)

    resumed = rl.train("ppo", GAME, out=calm.path, **settings | {"steps": 600})
    assert resumed.metrics[: len(calm.metrics)] == calm.metrics
    assert resumed.metrics[len(calm.metrics)]["opponents"] == 3
    stopped = rl.train("ppo", GAME, out=calm.path, until=0.01, **settings | {"steps": 9000})
    assert stopped.metrics == resumed.metrics


@pytest.mark.long
@pytest.mark.parametrize("algorithm", ["ppo", "appo", "impala"])
def test_the_presets_learn_tic_tac_toe(tmp_path, algorithm):
    result = rl.train(algorithm, GAME, out=tmp_path, workers=2, steps=600_000)
    assert result.win_rate > 0.8
    assert rl.evaluate(result.path, against=perfect_tic_tac_toe).points > 0.4
