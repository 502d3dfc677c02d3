"""A worker's side of collecting rollouts: it keeps actors between tasks, and rebuilds lost ones."""

import atexit
import time
from collections.abc import Callable
from contextlib import closing
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from roving.rl._collect.actor import Actor
from roving.rl._collect.behaviour import Acting, Behaviour, Draws
from roving.rl._collect.evaluator import Evaluator
from roving.rl._collect.games_actor import GamesActor, Seating
from roving.rl._collect.mujoco_evaluator import Mismatch, fast_evaluator
from roving.rl._collect.rollout import Rollout, RolloutSpec
from roving.rl._envs.batch import BatchEnv, Copies, EnvCall, GymnasiumBatchEnv
from roving.rl._envs.batched import MakeOne
from roving.rl._envs.cartpole import FEWEST_ENVS, CartPoleBatchEnv, has_batched_form
from roving.rl._envs.environment import Env, build
from roving.rl._envs.mujoco import MujocoBatchEnv
from roving.rl._envs.pettingzoo import make_copies
from roving.rl._envs.vector import VectorBatchEnv
from roving.rl._math.arrays import Array
from roving.rl._math.randomness import seed_globals
from roving.rl._policy.layers import Architecture
from roving.rl._policy.model import Model
from roving.rl._policy.spaces import is_plain_box
from roving.rl._settings import EnvSpec

# An actor that has missed this many turns has moved to another worker.
_TURNS_KEPT = 10


class ActorConfig(NamedTuple):
    """The configuration that all of a run's actors share."""

    make: Callable[[], Env]
    model: Model
    spec: RolloutSpec
    env_spec: EnvSpec
    seed: int
    pixels: bool
    tuned: bool
    acting: Callable[[Model, RolloutSpec, Any], Acting] = Behaviour
    """Makes the policy that acts, from what the driver sends with each request."""
    wide: bool = False
    """Whether flat observations are float64, so that no number of the environment's is rounded."""
    seating: Seating | None = None
    """Which policy plays each agent, if there are several. Requests then bring a `Lineup`."""

    @property
    def is_batched(self) -> bool:
        """Whether actors have batched simulators, whose episodes cannot be played again."""
        return isinstance(self.make, MakeOne)


class RolloutRequest(NamedTuple):
    """The driver's request to an actor for one rollout."""

    indices: range
    """The indices of the actor's environments, among all those of the run."""
    number: tuple[int, int]
    """Names the rollout. With the seed and an environment's index, it decides every random draw."""
    epsilon: float = 0.0
    retry: int = 0
    is_exact: bool = False
    """Whether an environment must go the same way in any actor, and so needs a cursor."""
    follows: tuple[int, int] | None = None
    """The number of the rollout that this one must go on from, if it matters."""
    history: Any = None
    """The episodes and the actions that lead to where that rollout ended, from the driver's log."""
    calls: tuple[EnvCall, ...] = ()
    """The run's calls into its environments. The actor first makes those that it has not."""


class RolloutResult(NamedTuple):
    rollout: Rollout
    cursors: Any
    """Where the episodes stand, if the request is exact and they can be played again."""
    mismatch: str | None
    """Why the MuJoCo fast path failed its check, if it did."""
    seconds: float
    """How long the actor took."""


class _Kept(NamedTuple):
    actor: Actor | GamesActor
    number: tuple[int, int]
    turn: int


class ActorHost:
    """Keeps a worker's actors, each under the range of its environments."""

    def __init__(self, config: ActorConfig) -> None:
        self._config = config
        self._kept: dict[range, _Kept] = {}
        self._turn = 0
        self._mismatch: str | None = None

    def collect(self, request: RolloutRequest, parameters: Any) -> RolloutResult | None:
        """Collect a rollout, or return None if the request must bring its `history`."""
        began = time.monotonic()
        config, kept = self._config, self._kept.pop(request.indices, None)
        if kept and _is_outdated(kept, request):
            kept.actor.envs.close()
            kept = None
        can_replay = not config.is_batched
        if not kept and can_replay and request.follows and not request.history:
            return None
        key = *request.number, request.retry
        acting: Any = parameters
        if not config.seating:
            acting = config.acting(config.model, config.spec, parameters)
        actor = kept.actor if kept else self._new_actor(request, acting)
        actor.call(request.calls)
        seed_globals(hash((config.seed, *key, request.indices.start)) % 2**32)
        draws = Draws(config.seed, key, config.spec, request.indices, is_exact=request.is_exact)
        rollout = actor.roll_out(acting, draws, request.epsilon)
        self._turn += 1
        self._kept[request.indices] = _Kept(actor, request.number, self._turn)
        self.close(before=self._turn - _TURNS_KEPT * len(self._kept))
        cursors = actor.cursors() if request.is_exact and can_replay else None
        return RolloutResult(rollout, cursors, self._mismatch, time.monotonic() - began)

    def close(self, before: float = np.inf) -> None:
        """Close the actors that were last used before this turn."""
        for envs in [envs for envs, kept in self._kept.items() if kept.turn < before]:
            self._kept.pop(envs).actor.envs.close()

    def make_envs(self, count: int, *, may_be_fast: bool) -> BatchEnv:
        """Make so many environments of one agent, on a fast path if one passes its check."""
        config, architecture = self._config, self._config.model.architecture
        name, limit = config.env_spec.environment, config.env_spec.episode_steps
        space = architecture.observations
        dtype = np.uint8 if config.pixels else np.float64 if config.wide else np.float32
        observations = np.zeros((count, space.size), dtype)
        if isinstance(config.make, MakeOne):
            return VectorBatchEnv(config.make.simulator, space, observations, limit)
        fast = may_be_fast and is_plain_box(space) and self._fast_path
        if fast and (fast is not CartPoleBatchEnv or count >= FEWEST_ENVS):
            return fast(build(name, config.make), observations)
        actions = architecture.actions
        return GymnasiumBatchEnv(config.make, name, space, actions, observations, limit)

    @cached_property
    def _fast_path(self) -> Callable[[Env, Array], BatchEnv] | None:
        config, architecture = self._config, self._config.model.architecture
        linear = Architecture.linear(architecture.observations, architecture.actions, bias=False)
        with closing(Evaluator(config.make, linear, config.env_spec)) as general:
            if has_batched_form(general.env):
                return CartPoleBatchEnv
            try:
                return MujocoBatchEnv if fast_evaluator(general) else None
            except Mismatch as mismatch:
                self._mismatch = str(mismatch)
                return None

    def _new_actor(self, request: RolloutRequest, acting: Acting) -> Actor | GamesActor:
        config, count = self._config, len(request.indices)
        may_be_fast = config.tuned and not request.calls
        if seating := config.seating:
            agents = seating.agents
            fast = may_be_fast and seating.may_be_fast and not agents.shows_state and agents.fast
            make = fast or partial(make_copies, config.make, config.env_spec.environment, agents)
            of_games = GamesActor(make(count), seating, config.spec, config.env_spec)
            if request.history:
                of_games.catch_up(request.history, request.calls)
            return of_games
        envs = self.make_envs(count, may_be_fast=may_be_fast)
        actor = Actor(envs, acting.state_size, config.spec, config.env_spec)
        if request.history:
            actor.catch_up(acting, request.history, request.calls)
        return actor


def _is_outdated(kept: _Kept, request: RolloutRequest) -> bool:
    # A fast path has no environments to make calls in.
    if request.calls and not isinstance(kept.actor.envs, Copies | VectorBatchEnv):
        return True
    return bool(request.retry) or request.follows not in (None, kept.number)


_host: ActorHost


def prepare(config: ActorConfig) -> None:
    """Make this worker ready to host actors."""
    global _host
    _host = ActorHost(config)
    atexit.register(_host.close)
    if (own := config.model.architecture.network) and own.needs_jax:
        import jax

        # Each process would claim most of the learner's GPU.
        jax.config.update("jax_platforms", "cpu")  # type: ignore[no-untyped-call]


def collect(request: RolloutRequest, parameters: Any) -> RolloutResult | None:
    """Call `ActorHost.collect` on the host that `prepare` made."""
    return _host.collect(request, parameters)
