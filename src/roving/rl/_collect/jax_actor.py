"""Act in a JAX simulator, in pure functions that are compiled together with the simulator.

`roll_out` fills the same grid as an `Actor` does, which rollout.py explains. The simulator begins a
new episode in the step that ends one. After a truncation that is too early, so the last observation
is shown for a row, and the environment is then reset again.

A simulator has the interface of gymnax 1.1, whose `step` gives `terminated` and `truncated` apart,
and `info["final_observation"]`.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from roving.rl._collect.evaluator import Episode, Failure
from roving.rl._collect.rollout import RolloutArrays, RolloutSpec
from roving.rl._envs.batch import LARGEST_REWARD
from roving.rl._jax_simulator import advance, begin, checked
from roving.rl._math.arrays import Array, jax, jnp
from roving.rl._policy import distributions
from roving.rl._policy.layers import Layers, Weights
from roving.rl._policy.model import LOG_STD
from roving.rl._policy.spaces import (
    MASK_KEY,
    Actions,
    BoxActions,
    Composite,
    Discrete,
    Masked,
    Observations,
    ShiftedObservations,
)
from roving.rl._settings import EnvSpec

_GOES_ON, _ENDED, _HIT_LIMIT, _FAILED = range(4)
_FAILURE = Failure(
    "gave an observation or a reward with NaN or infinity, or an action mask that allows nothing"
)


class ActorInputs(NamedTuple):
    """The numbers that acting depends on."""

    weights: Weights
    mean: Array
    scale: Array
    params: Any
    """The simulator's parameters."""


class Columns(NamedTuple):
    """The episodes that are under way. Each array has a row for each environment."""

    simulator: Any
    """The simulator's own state."""
    observations: Array
    lstm_state: Array
    is_paused: Array
    """Whether it shows the last observation of a truncated episode."""
    steps: Array
    total: Array
    discounted: Array


class Endings(NamedTuple):
    """For each step of a grid: how it ended its episode, if it did, and that episode's numbers."""

    kind: Array
    total: Array
    steps: Array
    info: Mapping[str, Array]

    def episodes(self) -> list[Episode]:
        """The episodes that ended, once the arrays have been computed."""
        ended = np.flatnonzero(self.kind)
        kinds, totals, steps = (np.ravel(each)[ended] for each in self[:3])
        hit_limit = (kinds == _HIT_LIMIT).tolist()
        episodes = list(map(Episode, totals.tolist(), steps.tolist(), hit_limit))
        for key, values in self.info.items():
            for index, value in enumerate(np.ravel(values)[ended].tolist()):
                if np.isfinite(value):
                    info = {**episodes[index].info, key: value}
                    episodes[index] = episodes[index]._replace(info=info)
        for index in np.flatnonzero(kinds == _FAILED).tolist():
            episodes[index] = Episode(np.nan, episodes[index].steps, failure=_FAILURE)
        return episodes


class JaxActor:
    """Steps many copies of a simulator with a policy. JAX traces all of its methods."""

    def __init__(
        self,
        simulator: Any,
        layers: Layers,
        spaces: tuple[Observations, Actions],
        spec: RolloutSpec,
        env_spec: EnvSpec,
    ) -> None:
        self._simulator, self._layers = simulator, layers
        self._observations, self._actions = spaces
        self._spec, self._env_spec = spec, env_spec

    def start(self, params: Any, key: Array, state_size: int) -> Columns:
        """Begin an episode in every environment."""
        count = self._spec.envs
        keys = jax.random.split(key, count)
        return self._begun(jax.vmap(self._simulator.reset, (0, None))(keys, params), state_size)

    def roll_out(
        self, acting: ActorInputs, columns: Columns, key: Array
    ) -> tuple[Columns, RolloutArrays, Array, Endings]:
        """Collect one rollout. Also returns `Rollout.discounted`, and the episodes that ended."""
        space, (rows, count, gamma, clip, *_) = self._actions, self._spec
        log_std = acting.weights.get(LOG_STD)
        noise_key, step_key, reset_key = jax.random.split(key, 3)
        if log_std is None:
            noise = jax.random.gumbel(noise_key, (rows, count, space.size))
        else:
            noise = jax.random.normal(noise_key, (rows, count, space.size)) * jnp.exp(log_std)

        def step(now: Columns, drawn: tuple[Array, Array, Array]) -> tuple[Columns, Any]:
            noise, keys, reset_key = drawn
            shown = _finite(now.observations)
            outputs, lstm_state = self._outputs(acting, shown, now.lstm_state)
            stepped = jax.vmap(self._simulator.step, (0, 0, 0, None))(
                keys, now.simulator, _decode(space, outputs + noise), acting.params
            )
            following, simulator, rewards, terminated, truncated, info = checked(stepped)
            last = self._encode(info["final_observation"])
            rewards, endings = self._judge(now, last, rewards, terminated, truncated, info)
            endings = endings._replace(kind=endings.kind * ~now.is_paused)
            valid = ~now.is_paused & (endings.kind != _FAILED)
            terminated = terminated.reshape(count).astype(bool) & valid
            pauses = (endings.kind != _GOES_ON) & valid & ~terminated
            rewards = jnp.where(valid, rewards.clip(-clip, clip) if clip else rewards, 0)
            discounted = gamma * now.discounted + rewards
            goes_on = valid & ~terminated
            later = Columns(
                _like(simulator, now.simulator),
                _where(pauses, last, self._encode(following)),
                _where(goes_on, lstm_state, 0),
                pauses,
                *(_where(goes_on, x, 0) for x in (endings.steps, endings.total, discounted)),
            )

            def begun_again() -> Columns:
                new = self.start(acting.params, reset_key, lstm_state.shape[1])
                return jax.tree.map(lambda a, b: _where(valid, a, b), later, _like(new, later))  # type: ignore[no-any-return]

            later = jax.lax.cond(valid.all(), lambda: later, begun_again)
            return later, (shown, outputs, rewards, terminated, valid, discounted, endings)

        keys = jax.random.split(step_key, (rows, count)), jax.random.split(reset_key, rows)
        after, grid = jax.lax.scan(step, columns, (noise, *keys))
        observations, outputs, rewards, terminated, valid, discounted, endings = grid
        actions = outputs + noise
        if isinstance(space, Discrete):
            actions = jax.nn.one_hot(actions.argmax(axis=-1), space.size)
        steps = RolloutArrays(
            jnp.concatenate([observations, _finite(after.observations)[None]]),
            actions,
            distributions.log_probs(space, outputs, log_std, actions),
            rewards,
            terminated,
            valid,
            columns.lstm_state[None],
        )
        return after, steps, discounted, endings

    def play(self, acting: ActorInputs, seeds: Array, state_size: int) -> Endings:
        """Play an episode for each seed with the best actions, as `JaxEnv` would play it."""
        simulator, params = self._simulator, acting.params

        def step(now: Columns) -> tuple[Columns, Endings]:
            outputs, lstm_state = self._outputs(acting, now.observations, now.lstm_state)
            _, state, *outcome, info = jax.vmap(lambda *each: advance(simulator, params, *each))(
                seeds, now.steps + 1, now.simulator, _decode(self._actions, outputs)
            )
            last = self._encode(info["final_observation"])
            _, endings = self._judge(now, last, *outcome, info)
            later = Columns(_like(state, now.simulator), last, lstm_state, *now[3:])
            return later._replace(steps=endings.steps, total=endings.total), endings

        def go_on(carried: tuple[Columns, Endings]) -> tuple[Columns, Endings]:
            (later, new), kept = step(carried[0]), carried[1]
            return later, jax.tree.map(lambda a, b: _where(kept.kind == _GOES_ON, a, b), new, kept)

        begun = jax.vmap(lambda seed: begin(simulator, params, seed))(seeds)
        first = self._begun(begun, state_size)
        nothing = jax.tree.map(jnp.zeros_like, jax.eval_shape(step, first)[1])
        _, endings = jax.lax.while_loop(
            lambda carried: (carried[1].kind == _GOES_ON).any(), go_on, (first, nothing)
        )
        return Endings(*endings)

    def _begun(self, returned: tuple[Any, Any], state_size: int) -> Columns:
        """The columns for what the simulator's `reset` returned."""
        rows, simulator = self._encode(returned[0]), returned[1]
        count = len(rows)
        return Columns(
            # A Python number in a state has a weak type, which a step would change.
            _like(simulator, simulator),
            rows,
            jnp.zeros((count, state_size), jnp.float32),
            *(jnp.zeros(count, dtype) for dtype in (bool, jnp.int32, jnp.float32, jnp.float32)),
        )

    def _outputs(self, acting: ActorInputs, rows: Array, lstm_state: Array) -> tuple[Array, Array]:
        x = self._layers.normalise(rows, acting.mean, acting.scale)
        return self._layers.outputs(acting.weights, x, lstm_state)

    def _judge(self, before: Columns, last: Array, *outcome: Any) -> tuple[Array, Endings]:
        """Apply the time limit and check the numbers. Returns the rewards, and what has ended."""
        *numbers, info = outcome
        rewards, terminated, truncated = (each.reshape(len(last)) for each in numbers)
        rewards, steps = rewards.astype(jnp.float32), before.steps + 1
        is_sound = jnp.isfinite(last).all(axis=1) & jnp.isfinite(before.observations).all(axis=1)
        is_sound &= jnp.abs(rewards) < LARGEST_REWARD
        if isinstance(space := self._observations, Masked):
            is_sound &= before.observations[:, -space.mask_size :].any(axis=1)
        is_late = steps >= self._env_spec.episode_steps
        kind = jnp.where(truncated, _ENDED, _GOES_ON)
        kind = jnp.where(terminated, _ENDED, jnp.where(is_late, _HIT_LIMIT, kind))
        reported = {
            key: info[key].reshape(-1).astype(jnp.float32)
            for key in ("is_success", *self._env_spec.info_keys)
            if getattr(info.get(key), "size", None) == len(last)
        }
        kind = jnp.where(is_sound, kind, _FAILED).astype(jnp.int8)
        return rewards, Endings(kind, before.total + rewards, steps, reported)

    def _encode(self, observations: Any) -> Array:
        return _encode(self._observations, observations)


def _encode(space: Observations, batch: Any) -> Array:
    """Flat rows for a batch of observations, as `flat.encode` writes them."""
    match space:
        case Masked():
            mask = batch[MASK_KEY].reshape(-1, space.mask_size) != 0
            return jnp.concatenate([_encode(space.seen, batch), mask], axis=1)
        case Composite():
            parts = zip(space.parts, space.keys, strict=True)
            return jnp.concatenate([_encode(part, batch[key]) for part, key in parts], axis=1)
        case Discrete():
            return jax.nn.one_hot(batch.reshape(len(batch)) - space.start, space.size)
    rows = batch.reshape(len(batch), space.size)
    if isinstance(space, ShiftedObservations):
        rows = rows - np.array(space.origin, rows.dtype)
    return rows.astype(jnp.float32)


def _decode(space: Actions, outputs: Array) -> Array:
    """The best action for each row of outputs, as `flat.batch_decoder` gives them."""
    if isinstance(space, Discrete):
        return outputs.argmax(axis=1) + space.start
    assert isinstance(space, BoxActions)
    centre, scale = space.centre_and_scale()
    values = centre.astype(np.float32) + scale.astype(np.float32) * outputs
    values = values if np.dtype(space.dtype).kind == "f" else jnp.rint(values)
    bounded = jnp.fmin(jnp.fmax(values, jnp.array(space.low)), jnp.array(space.high))
    return bounded.astype(jax.dtypes.canonicalize_dtype(space.dtype)).reshape(-1, *space.shape)


def _where(chosen: Array, these: Array, others: Any) -> Array:
    """Rows of `these` where they are `chosen`, and otherwise of `others`."""
    return jnp.where(chosen.reshape(-1, *[1] * (these.ndim - 1)), these, others)


def _finite(rows: Array) -> Array:
    return jnp.where(jnp.isfinite(rows), rows, 0)


def _like(tree: Any, model: Any) -> Any:
    """`tree` with the types of `model`, since what a loop carries must keep its types."""

    def convert(array: Array, like: Array) -> Array:
        is_key = jnp.issubdtype(like.dtype, jax.dtypes.prng_key)
        return array if is_key else array.astype(like.dtype)

    return jax.tree.map(convert, tree, model)
