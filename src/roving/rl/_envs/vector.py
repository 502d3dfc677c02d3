"""A batched simulator as a `BatchEnv`.

A simulator steps all its environments at once, and mostly resets them itself. So it cannot leave
one idle, and `reset` only tells where each stands:

    NEXT_STEP   The step after an end begins the next episode, so that is "later".
    SAME_STEP   The next episode has begun already, and its first observation was held back.
    DISABLED    The environment is reset now, by a `reset_mask`.

Roving may also end an episode that the simulator has not, at a time limit or for a number that is
not finite. If the simulator cannot reset that environment alone, it is idle until the simulator
ends the episode too. Once most are idle so, the rest are dropped and all begin anew.
"""

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode
from numpy.typing import NDArray

from roving.rl._envs.batch import LARGEST_REWARD, BatchEnv, Ending, EnvCall, NotBegun
from roving.rl._envs.batched import (
    Simulator,
    UnfitSimulator,
    holds_copies,
    info_of,
    masks_from_method,
)
from roving.rl._envs.errors import BadEnvOutput
from roving.rl._policy import masks
from roving.rl._policy.flat import encode, encode_batch
from roving.rl._policy.spaces import (
    Composite,
    Masked,
    Observations,
    is_plain_box,
    seen,
    spans,
)

# Simulators add an environment's index to the seed, and the sum must fit a C int.
_SEEDS = 2**30


class VectorBatchEnv(BatchEnv):
    """A batched simulator. It is built at the first reset, and again after it has raised."""

    is_independent = False

    def __init__(
        self,
        make: Callable[[int], Any],
        space: Observations,
        observations: NDArray[Any],
        limit: float = math.inf,
    ) -> None:
        """`limit` is the caller's time limit, at which an action mask may allow nothing."""
        self._limit, self._last_steps, self._clock = limit, np.zeros(len(observations)), 0
        self.observations, self._count = observations, len(observations)
        self._make, self._space, self._seen = make, space, seen(space)
        self._simulator: Simulator
        self._is_built = self._is_running = False
        self._error: BaseException | None = None
        """What the simulator raised in resetting some environments, which ends them all."""
        self._is_fresh, self._is_over, self._allows_nothing = np.zeros((3, self._count), bool)
        """Whether each is at the start of an episode, or at the end, as the simulator sees it."""
        self._held_back: dict[int, NDArray[Any]] = {}
        self._infos: Mapping[str, Any] = {}
        self._rewards: list[NDArray[np.float64]] = []
        self._calls: list[EnvCall] = []

    def reset(self, seeds: Mapping[int, int]) -> Mapping[int, NotBegun]:
        if self._is_running:
            waits = self._simulator.mode is AutoresetMode.NEXT_STEP
            unended = [i for i in seeds if not (self._is_fresh[i] or (waits and self._is_over[i]))]
            if unended and self._simulator.resets_alone:
                self._reset_some(unended)
            elif len(unended) == self._count:
                self._is_running = False
        if not self._is_running and len(seeds) == self._count and (error := self._restart(seeds)):
            return dict.fromkeys(seeds, error)
        not_begun: dict[int, NotBegun] = {}
        if isinstance(self._space, Masked):
            self._last_steps[list(seeds)] = self._clock + self._limit
        for index in seeds:
            if not (self._is_running and self._is_fresh[index]):
                not_begun[index] = "later"
            elif self._allows_nothing[index]:
                not_begun[index] = masks.BadMask.empty()
            elif index in self._held_back:
                self.observations[index] = self._held_back[index]
        return not_begun

    def step(self, actions: NDArray[Any], idle: Collection[int]) -> dict[int, Ending]:
        ending: Ending = self._error or "dropped"
        self._rewards.append(rewards := np.zeros(self._count))
        if self._is_running and not self._is_stuck(idle):
            try:
                return self._step(actions, idle, rewards)
            except UnfitSimulator:
                raise
            except (Exception, SystemExit) as error:  # It does not say whose fault it was.
                ending = error
                self.close()
        self._is_running, self._error = False, None
        return {index: ending for index in range(self._count) if index not in idle}

    def take_rewards(self) -> NDArray[np.float64]:
        taken, self._rewards = self._rewards, []
        return np.array(taken).reshape(-1, self._count)

    def last_info(self, index: int) -> Mapping[str, Any]:
        if not self._infos:
            return {}
        if self._simulator.mode is AutoresetMode.SAME_STEP and not self._is_fresh[index]:
            return info_of(self._infos, index)  # Roving has ended it, so it has no final_info.
        return self._simulator.last_info(self._infos, index)

    def call(self, call: EnvCall) -> None:
        self._calls.append(call)
        if self._is_built:
            self._make_call(call)

    def discard(self, index: int) -> None:
        self._is_fresh[index] = False

    def close(self) -> None:
        if self._is_built:
            self._simulator.close()
        self._is_built = self._is_running = False

    def _is_stuck(self, idle: Collection[int]) -> bool:
        """Whether most environments wait for the end of an episode that Roving has left."""
        if 2 * len(idle) <= self._count:
            return False
        return bool(2 * np.count_nonzero(~self._is_over[list(idle)]) > self._count)

    def _restart(self, seeds: Mapping[int, int]) -> BaseException | None:
        if not self._is_built:
            self._simulator, self._is_built = Simulator.built(self._make, self._count), True
            for call in self._calls:
                self._make_call(call)
        try:
            self._write(*self._simulator.restart(seeds[0] % _SEEDS))
        except (Exception, SystemExit) as error:
            self.close()
            return error
        self._is_fresh[:], self._is_over[:] = True, False
        self._is_running, self._held_back, self._error = True, {}, None
        return None

    def _reset_some(self, indices: list[int]) -> None:
        try:
            observations, infos, places = self._simulator.reset_some(indices)
            self._write(observations, infos, indices, places)
        except (Exception, SystemExit) as error:
            self._error = error
            self.close()
        self._is_fresh[indices], self._is_over[indices] = True, False
        for index in indices:
            self._held_back.pop(index, None)

    def _step(
        self, actions: NDArray[Any], idle: Collection[int], rewards: NDArray[np.float64]
    ) -> dict[int, Ending]:
        observations, gains, terminated, truncated, self._infos = self._simulator.env.step(actions)
        self._write(observations, self._infos)
        rewards[:], terminated, truncated = (
            np.asarray(each).reshape(self._count) for each in (gains, terminated, truncated)
        )
        has_ended, self._held_back = np.logical_or(terminated, truncated), {}
        if resets_at_once := self._simulator.mode is AutoresetMode.SAME_STEP:
            self._is_fresh = has_ended.copy()
        else:
            self._is_fresh, self._is_over = self._is_over, has_ended

        endings: dict[int, Ending] = {}
        for index in has_ended.nonzero()[0].tolist():
            endings[index] = "terminated" if terminated[index] else "truncated"
            if resets_at_once and not terminated[index] and index not in idle:
                self._show_last_observation(index)
        if isinstance(self._space, Masked):
            self._clock += 1
            goes_on = ~has_ended & (self._clock < self._last_steps)
            stranded = np.flatnonzero(self._allows_nothing & goes_on).tolist()
            endings |= dict.fromkeys(stranded, masks.BadMask.empty())
        if not np.abs(rewards).max() < LARGEST_REWARD:
            for index in np.flatnonzero(~(np.abs(rewards) < LARGEST_REWARD)).tolist():
                endings[index] = BadEnvOutput.reward(rewards[index])
        for index in idle:
            endings.pop(index, None)
        return endings

    def _show_last_observation(self, index: int) -> None:
        row, space = self.observations[index], self._space
        self._held_back[index] = row.copy()
        observation = self._simulator.last_observation(self._infos, index)
        encode(self._seen, observation, row[: self._seen.size])
        if isinstance(space, Masked):
            given = masks.found_in(space, observation, self.last_info(index))
            row[self._seen.size :] = 1  # A method can no longer tell.
            with suppress(masks.BadMask):
                row[self._seen.size :] = masks.read(space.actions, given)

    def _write(
        self, observations: Any, infos: Any, rows: Any = slice(None), places: Any = slice(None)
    ) -> None:
        """Write those `places` of a batch, with their masks, into these `rows`."""
        space, size = self._space, self._seen.size
        for span, flat in _flat_parts(self._seen, observations, 0):
            self.observations[rows, span] = flat[places]
        if isinstance(space, Masked):
            allowed = self._masks(space, observations, infos)[places]
            self.observations[rows, size:] = allowed
            self._allows_nothing[rows] = masks.allow_nothing(space.actions, allowed)

    def _masks(self, space: Masked, observations: Any, infos: Any) -> NDArray[Any]:
        """Read a batch's masks. One that is missing allows nothing."""
        if space.source == "method":
            given = masks_from_method(self._simulator.env)
        else:
            given = masks.found_in(space, observations, infos)
        missing = np.zeros(space.mask_size, bool)
        if given is None:
            return np.tile(missing, (self._count, 1))
        if isinstance(given, list) or getattr(given, "dtype", None) == np.object_:
            given = [missing if each is None else each for each in given]
        return masks.read_batch(space.actions, given)

    def _make_call(self, call: EnvCall) -> None:
        env = self._simulator.env
        if not holds_copies(env):
            return call.make_in(env)
        with call.explained():
            inner = env.unwrapped
            if not all(inner.call("has_wrapper_attr", call.name)):
                raise AttributeError(f"it has no attribute {call.name!r}")
            if call.sets:
                inner.set_attr(call.name, [*call.arguments] * self._count)
            else:
                inner.call(call.name, *call.arguments, **call.keywords)
        return None


def _flat_parts(space: Observations, batch: Any, start: int) -> Iterator[tuple[slice, Any]]:
    """Yield each part of a batch as flat rows, with its place in the whole row."""
    if isinstance(space, Composite):
        for (part, span), key in zip(spans(space), space.keys, strict=True):
            if part.size:
                yield from _flat_parts(part, batch[key], start + span.start)
    elif not is_plain_box(space):
        yield slice(start, start + space.size), encode_batch(space, batch)
    elif (shape := np.shape(batch))[1:] == space.shape:
        yield slice(start, start + space.size), np.asarray(batch).reshape(shape[0], -1)
    else:
        raise BadEnvOutput(f"observations of shape {shape[1:]} in place of {space.shape}")
