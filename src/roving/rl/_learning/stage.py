"""A worker's side of gathering rollouts: it keeps the actors of the seats that it holds."""

import atexit
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from roving.rl._deep import Array
from roving.rl._environments.environment import Env, build
from roving.rl._learning.actor import Actor, Bookmark
from roving.rl._learning.behaviour import Behaviour
from roving.rl._learning.envs import Envs, GymnasiumEnvs, TunedEnvs, tuned_task
from roving.rl._learning.model import Model
from roving.rl._learning.rollout import Parameters, Rollout
from roving.rl._learning.settings import LearnerSettings
from roving.rl._playing.mujoco_tasks import Task
from roving.rl._playing.tuned import Mismatch
from roving.rl._policy_files import Rules
from roving.rl._randomness import Stream, generator, seed_globals

# An actor that has missed this many turns has moved to another worker.
_TURNS_KEPT = 10


class Script(NamedTuple):
    """What every actor of a run is told."""

    make: Callable[[], Env]
    model: Model
    settings: LearnerSettings
    rules: Rules
    seed: int
    pixels: bool
    tuned: bool


class Order(NamedTuple):
    """For one rollout."""

    lanes: range
    """Which of the run's environments."""
    number: tuple[int, int]
    """With the seed and the lane, it decides every random number."""
    epsilon: float = 0.0
    retry: int = 0
    is_exact: bool = False
    """Whether a lane must go the same way in any actor, and so needs a bookmark."""
    follows: tuple[int, int] | None = None
    """The rollout that it must go on from, if it matters."""
    trail: tuple[list[Bookmark], list[Array]] | None = None
    """How to get to where that one ended."""


class Answer(NamedTuple):
    rollout: Rollout
    bookmarks: list[Bookmark]
    mismatch: str | None


class _Kept(NamedTuple):
    actor: Actor
    number: tuple[int, int]
    turn: int


class _Stage:
    def __init__(self, script: Script) -> None:
        self._script = script
        self._kept: dict[range, _Kept] = {}
        self._turn = 0
        self._is_checked = not script.tuned
        self._task: Task | None = None
        self._mismatch: str | None = None

    def perform(self, order: Order, parameters: Parameters) -> Answer | None:
        script, kept = self._script, self._kept.pop(order.lanes, None)
        if kept and (order.retry or order.follows not in (None, kept.number)):
            kept.actor.close()
            kept = None
        if not kept and order.follows and not order.trail:
            return None
        key = *order.number, order.retry
        own = order.lanes if order.is_exact else order.lanes[:1]
        rngs = [generator(script.seed, Stream.ROLLOUTS, *key, lane) for lane in own]
        actor = kept.actor if kept else self._new_actor(order)
        seed_globals(hash((script.seed, *key, order.lanes.start)) % 2**32)
        behaviour = Behaviour(script.model, script.settings, parameters)
        rollout = actor.roll_out(behaviour, rngs, order.epsilon)
        self._turn += 1
        self._kept[order.lanes] = _Kept(actor, order.number, self._turn)
        self.close(before=self._turn - _TURNS_KEPT * len(self._kept))
        return Answer(rollout, actor.bookmarks() if order.is_exact else [], self._mismatch)

    def close(self, before: float = np.inf) -> None:
        for lanes in [lanes for lanes, kept in self._kept.items() if kept.turn < before]:
            self._kept.pop(lanes).actor.close()

    def _new_actor(self, order: Order) -> Actor:
        script = self._script
        actor = Actor(self._new_envs(len(order.lanes)), script.model, script.settings, script.rules)
        if order.trail:
            actor.catch_up(*order.trail)
        return actor

    def _new_envs(self, count: int) -> Envs:
        make, model, _, rules, *_ = script = self._script
        if not self._is_checked:
            try:
                self._task = tuned_task(make, model.architecture, rules)
            except Mismatch as mismatch:
                self._mismatch = str(mismatch)
            self._is_checked = True
        space = model.architecture.observations
        seen = np.zeros((count, space.size), np.uint8 if script.pixels else np.float32)
        if self._task:
            return TunedEnvs(build(rules.environment, make), self._task, seen)
        return GymnasiumEnvs(make, rules.environment, space, seen)


_stage: _Stage


def prepare(script: Script) -> None:
    global _stage
    _stage = _Stage(script)
    atexit.register(_stage.close)
    if script.model.architecture.network:
        import jax

        # Each process would claim most of the learner's GPU.
        jax.config.update("jax_platforms", "cpu")  # type: ignore[no-untyped-call]


def perform(order: Order, parameters: Parameters) -> Answer | None:
    """None if this worker needs the order's `trail`."""
    return _stage.perform(order, parameters)
