"""An `Actor`, which steps a `BatchEnv` with a policy, and the log from which one is rebuilt.

An actor's episodes go on from one rollout to the next. It works on whole arrays, and turns to a
single environment only when an episode ends. A simulator's state is never saved, so an actor that
has lost its worker is rebuilt by playing the seeds and actions of its unfinished episodes again.
"""

from collections import deque
from collections.abc import Collection, Mapping, Sequence
from operator import attrgetter
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from roving import RovingError
from roving.rl._collect.behaviour import Acting, Draws
from roving.rl._collect.evaluator import Episode, failed_episode
from roving.rl._collect.rollout import Rollout, RolloutArrays, RolloutSpec, RunningReturns
from roving.rl._envs.batch import (
    BatchEnv,
    Ending,
    EnvCall,
    NotBegun,
    reported_info,
    unsound_clearer,
)
from roving.rl._envs.errors import BadEnvOutput
from roving.rl._math.arrays import Array
from roving.rl._settings import EnvSpec

MOST_FAILED_RESETS = 10

Envs = TypeVar("Envs", bound=BatchEnv)


class Cursors(NamedTuple):
    """Where each environment's episode stands. With its actions, that is enough to replay it."""

    seeds: Array
    steps: Array
    states: Array
    """The policy's recurrent states."""


class History(NamedTuple):
    """The way to where some environments' episodes stand."""

    cursors: Cursors
    actions: Array
    """A grid as long as the longest episode. Each episode's actions are at its column's end."""
    last_calls: list[int]
    """The number of the last call made before the row that comes before those, and before each."""


class _End(NamedTuple):
    """The end of an episode, whose return is not known until the end of the rollout."""

    column: int
    row: int | None
    """The row of its last step, or None if it failed to begin."""
    ending: Ending
    seed: int
    info: Mapping[str, float] = {}


class BaseActor(Generic[Envs]):
    """What an actor does with its environments, whether they have one agent or several."""

    def __init__(self, envs: Envs, spec: RolloutSpec, env_spec: EnvSpec) -> None:
        self.envs, self._spec, self._env_spec = envs, spec, env_spec
        self.last_call = 0
        """The number of the last call that was made in the environments."""
        self._unbegun = list(range(len(envs.observations)))
        """The environments to reset before the next rollout."""

    def call(self, calls: Sequence[EnvCall], up_to: float = np.inf) -> None:
        """Make those of `calls` that have not been made yet."""
        for call in calls:
            if self.last_call < call.number <= up_to:
                self.envs.call(call)
                self.last_call = call.number

    def _never_began(self, last: Episode) -> RovingError:
        assert last.failure
        return RovingError(
            f"Environment {self._env_spec.environment} {last.failure.summary}. It failed to begin "
            f"{MOST_FAILED_RESETS} episodes in a row. Mend it, then run the same command to "
            f"resume.\n{last.failure.traceback}".strip()
        )


class Actor(BaseActor[BatchEnv]):
    """Fills rollouts from some environments. rollout.py explains the grid."""

    def __init__(
        self, envs: BatchEnv, state_size: int, spec: RolloutSpec, env_spec: EnvSpec
    ) -> None:
        super().__init__(envs, spec, env_spec)
        count = len(envs.observations)
        self._idle: list[int] = []
        """Those to reset after the next step, as one that shows a truncated episode's end."""
        self._last_observations = list[tuple[int, int, Array]]()
        """The row, column and last observation of each truncation that had no row of its own."""
        self._returns = RunningReturns(count, spec.gamma, spec.reward_clip)
        self._clock = self._soonest_limit = 0
        self._limits, self._seeds, self._lengths = np.zeros((3, count), np.int64)
        self._clear_unsound = unsound_clearer(envs)
        self._state = np.zeros((count, state_size), np.float32)

    @np.errstate(all="ignore")  # A number that is not finite is reported as the environment's.
    def roll_out(self, acting: Acting, draws: Draws, epsilon: float) -> Rollout:
        """Collect one rollout."""
        envs, rows, count = self.envs, self._spec.steps, len(self._state)
        acting.begin(draws, epsilon)
        self._spare_seeds, self._seeds_used = draws.seeds(rows + MOST_FAILED_RESETS), [0] * count
        self._ends = list[_End]()
        valid, continues = np.ones((rows, count), bool), np.ones(count, bool)
        cut_short = [index for _, index, _ in self._last_observations]
        continues[self._unbegun + cut_short], self._last_observations = False, []
        self._begin(self._unbegun)
        self._unbegun, first_state = [], self._state[None].copy()
        first = acting.stored(envs.observations)
        observations = np.empty((rows + 1, *first.shape), first.dtype)
        observations[0] = first

        for row in range(rows):
            actions, self._state = acting.act(envs.observations, self._state)
            idle = self._idle
            endings = self._step(actions, set(idle))
            if idle:
                valid[row, idle], self._idle = False, []
            if endings or idle:
                self._go_on(row, endings, idle)
            observations[row + 1] = acting.stored(envs.observations)
        return self._rollout(acting, observations, valid, first_state)._replace(continues=continues)

    def cursors(self) -> Cursors:
        return Cursors(self._seeds.copy(), self._lengths, self._state.copy())

    @np.errstate(all="ignore")
    def catch_up(self, acting: Acting, history: History, calls: Sequence[EnvCall]) -> None:
        """Play each episode again, up to its cursor. One that goes otherwise is begun anew."""
        (seeds, lengths, states), rows = history.cursors, len(history.actions)
        idle, goes_on = set(self._unbegun), np.zeros((rows, len(seeds)), bool)
        # They are timed to arrive together, since an episode cannot pause.
        for row in range(-1, rows):
            self.call(calls, up_to=history.last_calls[row + 1])
            if row >= 0:
                for index, ending in self._step(acting.decode(history.actions[row]), idle).items():
                    idle.add(index)
                    if ending == "truncated" and row == rows - 1:
                        self._idle.append(index)
                    else:
                        self.envs.discard(index)
                goes_on[row] = True
                goes_on[row, list(idle)] = False
            if due := np.flatnonzero(lengths == rows - 1 - row).tolist():
                idle -= {*due} - self._reset({index: int(seeds[index]) for index in due}).keys()
        self._returns.add(np.where(goes_on, self.envs.take_rewards(), 0), goes_on)
        self._unbegun, self._state = sorted(idle - {*self._idle}), states.copy()

    def _step(self, actions: Array, idle: Collection[int]) -> dict[int, Ending]:
        """Step the environments, then apply the time limit and check the observations."""
        endings = self.envs.step(actions, idle)
        self._clock += 1
        if self._clock >= self._soonest_limit:
            self._soonest_limit = int(self._limits.min())
            for index in np.flatnonzero(self._limits <= self._clock).tolist():
                if index not in idle:
                    endings.setdefault(index, "truncated")
        for index in self._clear_unsound():
            if index not in idle:
                endings[index] = BadEnvOutput.observation()
        return endings

    def _go_on(self, row: int, endings: dict[int, Ending], idle: list[int]) -> None:
        """Note the episodes that ended in this row, and begin the next ones."""
        envs, keys, to_begin, shown = self.envs, self._env_spec.info_keys, [*idle], {}
        for index, ending in endings.items():
            info = {}
            if isinstance(ending, BaseException):
                envs.discard(index)
            elif ending != "dropped":
                info = reported_info(envs.last_info(index), keys)
            self._ends.append(_End(index, row, ending, self._seeds.item(index), info))
            if ending != "truncated":
                to_begin.append(index)
            elif envs.is_independent:
                self._idle.append(index)
            else:
                shown[index] = envs.observations[index].copy()
                to_begin.append(index)
        self._begin(to_begin)
        if shown:
            begun = shown.keys() - self._idle
            self._last_observations += [(row + 1, index, shown[index]) for index in begun]

    def _begin(self, indices: list[int]) -> None:
        """Begin an episode in each of these environments, with a new seed after each failure."""
        spare, used = self._spare_seeds, self._seeds_used
        for _ in range(MOST_FAILED_RESETS):
            seeds = {index: spare.item(used[index] % len(spare), index) for index in indices}
            for index in indices:
                used[index] += 1
            indices = []
            for index, reason in self._reset(seeds).items():
                if isinstance(reason, BaseException):
                    self._ends.append(_End(index, None, error := reason, seed := seeds[index]))
                    indices.append(index)
                else:
                    self._idle.append(index)
            if not indices:
                return
        raise self._never_began(self._failed(error, 0, seed))

    def _reset(self, seeds: dict[int, int]) -> dict[int, NotBegun]:
        """Reset some environments, and return those that have not begun."""
        if not seeds:
            return {}
        unsound: dict[int, NotBegun] = dict(self.envs.reset(seeds))
        for index in self._clear_unsound():
            unsound.setdefault(index, BadEnvOutput.observation())
        limit, is_recurrent = self._clock + self._env_spec.episode_steps, self._state.size
        for index, seed in seeds.items():
            if index not in unsound:
                self._seeds[index], self._limits[index] = seed, limit
                if is_recurrent:
                    self._state[index] = 0
            elif isinstance(unsound[index], BaseException):
                self.envs.discard(index)
        return unsound

    def _rollout(self, acting: Acting, observations: Array, valid: Array, state: Array) -> Rollout:
        """Work out the rest of the grid, and the episodes' returns, from the ends and rewards."""
        terminated, truncated = np.zeros((2, *valid.shape), bool)
        for index, row, ending, _, _ in self._ends:
            if ending == "terminated":
                terminated[row, index] = True
            elif ending == "truncated":
                truncated[row, index] = True
            elif row is not None:
                # The steps before it are learnt from as if it had been truncated there.
                valid[row, index] = False
        goes_on = valid & ~(terminated | truncated)
        rewards, totals, discounted, lengths = self._returns.add(
            np.where(valid, self.envs.take_rewards(), 0), goes_on
        )
        self._lengths = lengths[-1] * (goes_on[-1] | truncated[-1])
        rewards, discounted = rewards.astype(np.float32), np.where(valid, discounted, 0).astype("f")
        actions, log_probs, extras = acting.taken()

        flags = rewards, discounted, terminated, truncated, valid
        # An environment that cannot be idle had no row for the end of a truncated episode. The
        # rest of its column moves down to make one, and so its last step is not learnt from.
        for row, index, last in reversed(self._last_observations):
            for grid in observations, actions, log_probs, *extras.values(), *flags:
                grid[row + 1 :, index] = grid[row:-1, index]
            observations[row, index] = acting.stored(last[None])[0]
            for grid in flags:
                grid[row : row + 1, index] = 0

        steps = RolloutArrays(observations, actions, log_probs, rewards, terminated, valid, state)
        episodes, errors = self._episodes(totals, lengths), acting.errors(steps)
        return Rollout(steps, discounted, acting.version, episodes, errors, truncated, extras)

    def _episodes(self, totals: Array, lengths: Array) -> list[Episode]:
        """The episodes that ended, by column, so that their order is the same on any workers."""
        episodes, failed, limit = [], dict[int, Episode](), self._env_spec.episode_steps
        for index, row, ending, seed, info in sorted(self._ends, key=attrgetter("column")):
            steps = 0 if row is None else lengths.item(row, index)
            if isinstance(ending, BaseException):
                # A simulator that fails as a whole gives every column the same exception.
                if id(ending) not in failed:
                    failed[id(ending)] = self._failed(ending, steps, seed)
                episodes.append(failed[id(ending)]._replace(steps=steps))
            elif ending != "dropped":
                hit_limit = ending == "truncated" and steps == limit
                episodes.append(Episode(totals.item(row, index), steps, hit_limit, info=info))
        return episodes

    def _failed(self, error: BaseException, steps: int, seed: int) -> Episode:
        return failed_episode(error, steps, seed if self.envs.is_independent else None)


class ActionLog:
    """The driver's log of actions, back to the start of the oldest unfinished episode."""

    def __init__(self) -> None:
        self._grids: deque[tuple[Array, int]] = deque()
        self._rows = 0
        self._cursors: Cursors

    def add(self, actions: Array, cursors: Sequence[Cursors | None], last_call: int = 0) -> None:
        """Log a rollout's actions, with the cursors of each of its actors.

        `last_call` is the number of the last call into the environments that came before it.
        """
        if not (given := [each for each in cursors if each]):
            return
        self._cursors = Cursors(*map(np.concatenate, zip(*given, strict=True)))
        self._grids.append((actions, last_call))
        self._rows += len(actions)
        longest = self._cursors.steps.max()
        # One row more is kept, since an episode begins under the calls of the row before its first.
        while self._rows - len(self._grids[0][0]) > longest:
            self._rows -= len(self._grids.popleft()[0])

    @property
    def first_call(self) -> int:
        """The number of the last call before all that is logged, or -1 if nothing is."""
        return self._grids[0][1] if self._grids else -1

    def history(self, indices: range) -> History:
        columns = slice(indices.start, indices.stop)
        cursors = Cursors(*(part[columns] for part in self._cursors))
        first = self._rows - int(cursors.steps.max())
        actions = np.concatenate([grid[:, columns] for grid, _ in self._grids])
        calls = [call for grid, call in self._grids for _ in range(len(grid))]
        return History(cursors, actions[first:], [calls[0], *calls][first:])
