"""An actor: some environments in a worker, whose episodes go on from one rollout to the next."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from roving._errors import RovingError
from roving.rl._deep import Array
from roving.rl._learning.behaviour import Behaviour, batch_decoder
from roving.rl._learning.distributions import chosen
from roving.rl._learning.envs import End, Endings, Envs
from roving.rl._learning.model import Model
from roving.rl._learning.rollout import Rollout, Score, Steps
from roving.rl._learning.settings import LearnerSettings
from roving.rl._playing.episodes import BadAnswer, Episode, failed_episode
from roving.rl._policy_files import Rules

_MOST_FAILED_RESETS = 10


class Bookmark(NamedTuple):
    """Where an episode stands. With its actions so far, that is enough to play it again."""

    seed: int
    steps: int
    memory: Array


class _Lane:
    def __init__(self, settings: LearnerSettings, seed: int, row: int) -> None:
        self.seed = seed
        self.score = Score(settings.gamma, settings.reward_clip)
        self.row = row
        """The first whose reward has not been entered."""


class Actor:
    def __init__(self, envs: Envs, model: Model, settings: LearnerSettings, rules: Rules) -> None:
        self._envs, self._settings, self._rules = envs, settings, rules
        self._space = model.architecture.actions
        self._decode = batch_decoder(self._space)
        self._all = list(range(len(envs.seen)))
        self._lanes: dict[int, _Lane] = {}
        self._clock = self._soonest_limit = 0
        self._limits = [0] * len(self._all)
        self._zeros = np.zeros(envs.seen.size, envs.seen.dtype)
        self._memory = np.zeros((len(self._all), model.architecture.memory_size), np.float32)
        self._cut: list[int] = []
        """Lanes that show the last observation of an episode that was cut."""

    @np.errstate(all="ignore")  # A number that is not finite is reported as the environment's.
    def roll_out(
        self, behaviour: Behaviour, rngs: Sequence[np.random.Generator], epsilon: float
    ) -> Rollout:
        """With a generator for each lane, none depends on which others are here. One is quicker."""
        seen, rows = self._envs.seen, self._settings.rollout_shape[0]
        each = len(seen) // len(rngs)
        drawn = [behaviour.noise(rng, rows * each, epsilon).reshape(rows, each, -1) for rng in rngs]
        noise = np.concatenate(drawn, axis=1)
        outputs, observations = np.empty_like(noise), np.empty((rows + 1, *seen.shape), seen.dtype)
        self._rngs, self._episodes = [*rngs] * each, [list[Episode]() for _ in self._all]
        self._rewards, self._discounted = np.zeros((2, rows, len(seen)), np.float32)
        terminated, valid = np.zeros((rows, len(seen)), bool), np.ones((rows, len(seen)), bool)
        for lane in self._all:
            if lane not in self._lanes:
                self._begin(lane, 0)
        first_memory = self._memory[None].copy()

        for row in range(rows):
            observations[row] = seen
            outputs[row], self._memory = behaviour.outputs(seen, self._memory)
            resting, self._cut = self._cut, []
            lanes = [lane for lane in self._all if lane not in resting] if resting else self._all
            for lane, ending in self._step(outputs[row] + noise[row], lanes).items():
                terminated[row, lane] = ending is End.TERMINATED
                valid[row, lane] = isinstance(ending, End)
                self._end(lane, row, ending)
            for lane in resting:
                valid[row, lane] = False
                self._begin(lane, row + 1)
        observations[rows] = seen

        for lane, standing in self._lanes.items():
            if lane not in self._cut:
                self._enter_rewards(lane, rows)
            standing.row = 0
        actions = chosen(self._space, outputs + noise)
        log_probs = behaviour.log_probs(outputs, actions)
        steps = Steps(
            observations, actions, log_probs, self._rewards, terminated, valid, first_memory
        )
        episodes = [episode for of_lane in self._episodes for episode in of_lane]
        return Rollout(
            steps, self._discounted, behaviour.version, episodes, behaviour.errors(steps)
        )

    def bookmarks(self) -> list[Bookmark]:
        lanes = [self._lanes[lane] for lane in self._all]
        return [
            Bookmark(lane.seed, lane.score.steps, memory)
            for lane, memory in zip(lanes, self._memory, strict=True)
        ]

    @np.errstate(all="ignore")
    def catch_up(self, bookmarks: Sequence[Bookmark], actions: Sequence[Array]) -> None:
        """Play each lane's episode again. One that goes otherwise this time is begun anew."""
        longest, going = max(each.steps for each in bookmarks), list[int]()
        rows = np.zeros((longest, len(self._all), self._space.size), np.float32)
        for lane, taken in enumerate(actions):
            rows[longest - len(taken) :, lane] = taken
        # They are timed to arrive together, since no lane may pause.
        for left in range(longest, -1, -1):
            for lane, (seed, steps, _) in enumerate(bookmarks):
                if steps == left and self._reset(lane, seed, 0) is None:
                    going.append(lane)
            for lane, ending in self._step(rows[-left], going).items() if left else ():
                if ending is End.TRUNCATED and left == 1:
                    self._cut.append(lane)
                else:
                    going.remove(lane)
                    del self._lanes[lane]
                    self._envs.discard(lane)
        for lane in going:
            self._lanes[lane].score.add(self._envs.take_rewards(lane))
            self._memory[lane] = bookmarks[lane].memory

    def close(self) -> None:
        self._envs.close()

    def _step(self, noisy_outputs: Array, lanes: list[int]) -> Endings:
        endings, seen = self._envs.step(self._decode(noisy_outputs), lanes), self._envs.seen
        self._clock += 1
        if self._clock >= self._soonest_limit:
            self._soonest_limit = min(self._limits)
            late = [lane for lane in lanes if self._clock >= self._limits[lane]]
            endings = dict.fromkeys(late, End.TRUNCATED) | endings
        # Zero times any finite number is zero, and this is the quickest way to ask.
        if seen.dtype.kind == "f" and self._zeros.dot(seen.ravel()) != 0:
            bad = [lane for lane in lanes if not np.isfinite(seen[lane]).all()]
            endings |= dict.fromkeys(bad, BadAnswer.observation())
        return endings

    def _end(self, lane: int, row: int, ending: End | BaseException) -> None:
        score = self._lanes[lane].score
        if isinstance(ending, End):
            self._enter_rewards(lane, row + 1)
            hit_limit = ending is End.TRUNCATED and score.steps == self._rules.episode_steps
            self._episodes[lane].append(Episode(score.total, score.steps, hit_limit))
        else:
            # The steps before it are sound, and are learnt from as if it had been cut there.
            self._enter_rewards(lane, row)
            self._episodes[lane].append(
                failed_episode(ending, score.steps + 1, self._lanes[lane].seed)
            )
            self._envs.discard(lane)
        if ending is End.TRUNCATED:
            self._cut.append(lane)
        else:
            self._begin(lane, row + 1)

    def _enter_rewards(self, lane: int, stop: int) -> None:
        standing = self._lanes[lane]
        rewards = self._envs.take_rewards(lane)[: stop - standing.row]
        span = slice(standing.row, stop)
        self._rewards[span, lane], self._discounted[span, lane] = standing.score.add(rewards)

    def _begin(self, lane: int, row: int) -> None:
        for _ in range(_MOST_FAILED_RESETS):
            failed = self._reset(lane, int(self._rngs[lane].integers(2**31)), row)
            if failed is None:
                return
            self._episodes[lane].append(failed)
        assert failed
        assert failed.failure
        raise RovingError(
            f"Environment {self._rules.environment} {failed.failure.summary}. It failed to begin "
            f"{_MOST_FAILED_RESETS} episodes in a row. Mend it, then run the same command to "
            f"resume.\n{failed.failure.traceback}".strip()
        )

    def _reset(self, lane: int, seed: int, row: int) -> Episode | None:
        """Returns the episode if it failed at once."""
        try:
            self._envs.reset(lane, seed)
            if not np.isfinite(self._envs.seen[lane]).all():
                raise BadAnswer.observation()
        except RovingError:
            raise
        except (Exception, SystemExit) as error:
            self._envs.discard(lane)
            return failed_episode(error, 0, seed)
        self._lanes[lane] = _Lane(self._settings, seed, row)
        self._limits[lane], self._memory[lane] = self._clock + self._rules.episode_steps, 0
        return None
