"""A run is resumed and evaluated only on the environment that it was trained on."""

import inspect
import itertools
import sys
import tempfile
import time
from argparse import Namespace
from functools import partial

import gymnasium
import numpy as np
import pytest
from small_runs import train
from toy_envs import DrawsGlobally, Follow, IgnoresSeeds, Remembers

from roving._errors import UsageError
from roving.rl._collect.survey import survey
from roving.rl._envs.environment import resolve
from roving.rl._envs.fingerprint import compare
from roving.rl._evaluate import evaluate_run

SOURCE = """
import gymnasium, toy_envs

JACKPOT = 5

class Mine(toy_envs.Follow):
    def step(self, action):
        observation, reward, *rest = super().step(action)
        if reward > 0:  # Never, in a few steps.
            reward = JACKPOT * 7
        return observation, reward, *rest
"""
COUNTER = itertools.count()


class Holds(Follow):
    """What it holds has no effect that a few steps would show."""

    def __init__(self, held=None):
        self.held = held


class Configured(Holds):
    def reset(self, *, seed=None, options=None):
        self.bonus = self.held.bonus
        return super().reset(seed=seed)


class Maker:
    def __init__(self, held):
        self.held = held

    def __call__(self):
        return Holds(self.held)


class Incidental(Follow):
    def __init__(self, folder):
        self.logs, self.began = tempfile.mkdtemp(dir=folder), time.time()
        self.number, self.coin = next(COUNTER), int(np.random.default_rng().integers(1000))


class HasItsOwnSeed(Follow):
    def __init__(self, began):
        self.rng = np.random.default_rng(int(began))

    def draw(self):
        return self.rng.uniform(-1, 1, 2)


class Noisy(Follow):
    def __init__(self, shape):
        self.shape, self.rng = shape, np.random.default_rng()

    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, self.shape(reward) + self.rng.normal(0, 0.001), *rest


class Limited(Holds):
    def is_over(self):
        return self.held["steps"] < 0


class Aiming(Follow):
    def __init__(self, goal_dir):
        self.goal_dir = goal_dir


def with_high_score(best):
    source = "class Mine(Follow):\n best = BEST\n def note(self, score): Mine.best = score"
    exec(source, names := {"__name__": "scored", "Follow": Follow, "BEST": best})
    return names["Mine"]


def closure(held):
    return lambda: Holds(held)


def with_class_attribute(held):
    return type("Made", (Follow,), {"held": held, "__module__": __name__})


def heavier(gravity):
    env = gymnasium.make("InvertedPendulum-v5")
    env.unwrapped.model.opt.gravity[2] = gravity
    return env


def rewarding(factor):
    return gymnasium.wrappers.TransformReward(Follow(), lambda r: r if r < 0 else factor * r)


def edited(*change):
    exec(SOURCE.replace(*change) if change else SOURCE, names := {"__name__": "edited"})
    return names["Mine"]


def changes(before, after):
    def take(source, rounds):
        return survey(resolve(source), rounds).fingerprint

    return "; ".join(compare(take(before, 2), partial(take, after)).changes)


@pytest.mark.parametrize(
    ("before", "after", "named"),
    [
        (partial(Holds, 1), partial(Holds, 2), "Holds.held was 1 and is now 2"),
        (closure("easy"), closure("hard"), "Holds.held has changed"),
        (Maker({"a": [1, 2]}), Maker({"a": [1, 3]}), "Holds.held.a[1] was 2 and is now 3"),
        (Maker({"a": 1}), Maker({"a": 1, "b": 1}), "Holds.held has changed"),
        (Maker(np.eye(40)), Maker(np.eye(40)[::-1]), "Holds.held has changed"),
        (Holds, partial(Holds, (1, 2)), "Holds.held has changed"),
        (with_class_attribute(1), with_class_attribute(2), "Made.held was 1"),
        (*(partial(Configured, Namespace(bonus=n)) for n in (1, 2)), "held.bonus was 1"),
        (partial(rewarding, 1), partial(rewarding, 2), "factor was 1"),
        (Follow, lambda: gymnasium.wrappers.ClipAction(Follow()), "wrappers has changed"),
        (edited(), edited("= 5", "= 6"), "JACKPOT was 5 and is now 6"),
        (edited(), edited("* 7", "* 8"), "a number in Mine.step was 7 and is now 8"),
        (edited(), edited("return observation, ", "return observation, -"), "other rewards"),
        (edited(), edited("return obs", "return -obs"), "other observations"),
        (partial(Noisy, lambda r: r), partial(Noisy, lambda r: -r), "other rewards"),
        (*(partial(Limited, {"steps": n}) for n in (200, 500)), "held.steps was 200"),
        (partial(Aiming, 1), partial(Aiming, -1), "goal_dir was 1"),
        (closure("prices_2019.csv"), closure("prices_2020.csv"), "held has changed"),
        (closure(np.__file__), closure(inspect.__file__), "held has changed"),
        (lambda: heavier(-9), lambda: heavier(-3), "was -9 and is now -3"),
    ],
)
def test_another_environment_is_noticed(before, after, named):
    assert named in changes(before, after)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (partial(Holds, 1), closure(1.0)),
        *((env, env) for env in (IgnoresSeeds, DrawsGlobally, Remembers, "FrozenLake-v1")),
        (partial(HasItsOwnSeed, time.time()), partial(HasItsOwnSeed, time.time() + 60)),
        tuple(partial(Configured, Namespace(bonus=1, budget=n, steps=n)) for n in (1, 2)),
        (partial(Noisy, abs), partial(Noisy, abs)),
        (partial(Aiming, "first"), partial(Aiming, "second")),
        (with_high_score(1), with_high_score(2)),
        (closure(time.perf_counter()), closure(time.perf_counter() - 1)),
        (closure("./tmpab_cd"), closure("./tmpxy_zw")),
        (closure("run-20240101-0900"), closure("run-20240102-1000")),
        (edited(), edited("        return", "        str(reward)  # Mended.\n        return")),
        (Follow, lambda: gymnasium.wrappers.RecordEpisodeStatistics(Follow())),
    ],
)
def test_the_same_environment_passes(before, after):
    assert changes(before, after) == ""


def test_where_and_when_it_runs_does_not_count(tmp_path):
    assert changes(partial(Incidental, tmp_path), partial(Incidental, str(tmp_path))) == ""


def test_an_id_that_is_registered_with_other_arguments_is_another(monkeypatch):
    def take(gravity, rounds=2):
        spec = gymnasium.envs.registration.EnvSpec(
            "Moon-v0", gymnasium.spec("Pendulum-v1").entry_point, kwargs={"g": gravity}
        )
        monkeypatch.setitem(gymnasium.registry, spec.id, spec)
        return survey(resolve(spec.id), rounds).fingerprint

    assert "PendulumEnv.g was 1 and is now 2" in compare(take(1), partial(take, 2)).changes


@pytest.mark.slow
def test_a_refusal_changes_nothing_and_can_be_overruled(tmp_path):
    def paying(wage):
        return gymnasium.wrappers.TransformReward(Follow(), lambda reward: reward + wage)

    def files():
        kept = [tmp_path / "run.json", tmp_path / "metrics.jsonl", *tmp_path.rglob("*.safetensors")]
        return {path: path.read_bytes() for path in kept}

    short = {"workers": 1, "steps": 400}
    train("ars", partial(paying, 100), tmp_path, **short)
    before = files()
    with pytest.raises(UsageError, match=r"another environment: .*wage was 100 and is now 0"):
        train("ars", partial(paying, 0), tmp_path, **short)
    assert files() == before

    # The best policy has to earn its place again, and from then on this is the run's environment.
    train("ars", partial(paying, 0), tmp_path, resume_anyway=True, **short)
    rows = train("ars", lambda: paying(0), tmp_path, workers=1, steps=1200, until=50).metrics
    assert rows[-1]["steps"] >= 1200


def test_eval_refuses_an_environment_that_has_been_edited(tmp_path, monkeypatch):
    def install(source):
        (tmp_path / "mine.py").write_text(f"{source}\ngymnasium.register('Mine-v0', Mine)")
        sys.modules.pop("mine", None)
        gymnasium.registry.pop("Mine-v0", None)

    monkeypatch.syspath_prepend(tmp_path)
    install(SOURCE)
    result = train("ars", "mine:Mine-v0", tmp_path / "run", workers=1, steps=1)
    assert evaluate_run(result.path, episodes=3)[1].return_mean == result.return_mean
    install(SOURCE.replace("return observation, ", "return observation, -"))
    with pytest.raises(UsageError, match=r"is not the environment that .* other rewards"):
        evaluate_run(result.path, episodes=3)
    assert evaluate_run(result.path, episodes=3, anyway=True)[1].return_mean == -result.return_mean
    del gymnasium.registry["Mine-v0"], sys.modules["mine"]
