"""Whole episodes on the MuJoCo fast path, and the check that decides whether to take that path.

The fast path gives the very bits that Gymnasium gives. `fast_evaluator` checks that against the
installed versions, for evolution and for actors alike. An episode that goes wrong is played again
by `Evaluator`, which can say why. Users turn the fast path off with `tuned=False`.
"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import metadata

import numpy as np

from roving.rl._collect.evaluator import (
    BLOCK_STEPS,
    LARGEST_RETURN,
    Episode,
    EpisodeSpec,
    Evaluator,
    Population,
)
from roving.rl._collect.survey import outcome, random_policy
from roving.rl._envs.environment import without_bookkeeping
from roving.rl._envs.errors import summarise
from roving.rl._envs.mujoco import Simulations, has_fast_path
from roving.rl._math.moments import Moments
from roving.rl._math.randomness import Stream, generator
from roving.rl._policy.flat import bin_chooser, decoder, output_std
from roving.rl._policy.mlp import StackedMlps
from roving.rl._policy.spaces import BinnedActions, BoxActions, SquashedActions, is_plain_box

notices = logging.getLogger("roving.rl")

_WIDEST_BATCH = 16
# A wider batch saves calls, but each episode has its own parameters, which should stay cached.
_CACHED_PARAMETERS = 1 << 18
# Only `env_args` can make returns this large. Through Gymnasium, a learner checks each reward.
_OUTLANDISH_RETURN = 1e9
_CHECK = [EpisodeSpec(seed, observe=True, cutoff=100) for seed in range(2)]


class Mismatch(Exception):
    """Why the fast path cannot be used, as the rest of a sentence that begins with its name."""


@dataclass(slots=True)
class _Progress:
    """An episode so far."""

    spec: EpisodeSpec
    limit: int
    rng: np.random.Generator | None
    moments: Moments
    reward: float = 0.0
    signs: int = 0
    steps: int = 0
    fell: bool = False
    is_sound: bool = True

    def episode(self) -> Episode | None:
        moments = self.moments if self.spec.observe else None
        episode = Episode(self.reward, self.steps, not self.fell, moments, signs=self.signs)
        return episode if self.is_sound else None


def fast_evaluator(general: Evaluator) -> "MujocoEvaluator | None":
    """An evaluator on the fast path, or None if that does not cover the environment and policy.

    Raises `Mismatch` if it should cover them, and does not give Gymnasium's numbers.
    """
    if not has_fast_path(without_bookkeeping(general.env)) or not general.mlp:
        return None
    if general.env_spec.info_keys or not is_plain_box(general.architecture.observations):
        return None
    population = Population(random_policy(general.architecture))
    expected = general.play_all(population, _CHECK)
    if any(episode.failure or abs(episode.reward) > _OUTLANDISH_RETURN for episode in expected):
        return None
    try:
        fast = MujocoEvaluator(general)
        found = fast.play_batch(population, _CHECK)
    except Exception as error:
        raise Mismatch(f"raised {summarise(error)} with {_versions()}") from error
    if [each and outcome(each) for each in found] != [outcome(each) for each in expected]:
        raise Mismatch(f"does not give the same numbers as {_versions()}")
    return fast


def report_mismatch(environment: str, mismatch: str) -> None:
    """Warn that the fast path failed its check."""
    notices.warning(
        "The MuJoCo fast path for %s %s, so Gymnasium steps it. Only speed is lost.",
        environment,
        mismatch,
    )


def _versions() -> str:
    return " and ".join(f"{name} {metadata.version(name)}" for name in ("gymnasium", "mujoco"))


class MujocoEvaluator:
    """Plays up to `width` episodes side by side, each with its own variation of an MLP."""

    def __init__(self, general: Evaluator) -> None:
        assert general.mlp
        self._general, self._mlp = general, general.mlp
        architecture = general.architecture
        self.width = max(2, min(_CACHED_PARAMETERS // architecture.parameter_count, _WIDEST_BATCH))
        self._simulations = Simulations(without_bookkeeping(general.env), self.width, BLOCK_STEPS)
        self._mlps = StackedMlps(self._mlp, self.width)
        actions, self._choose_bins = architecture.actions, None
        if isinstance(actions, BinnedActions):
            self._choose_bins, actions = bin_chooser(actions), actions.box
        assert isinstance(actions, BoxActions | SquashedActions)
        self._to_actions = decoder(actions)
        self._noise = np.zeros((BLOCK_STEPS, self.width, actions.size))

    @property
    def even_batch(self) -> int:
        """How many episodes are best given to a worker at once, or 0 if they vary in length.

        Those need small batches, or one worker would be left with the long ones.
        """
        return 0 if self._simulations.may_fall else self.width

    def play_all(self, population: Population, specs: Sequence[EpisodeSpec]) -> list[Episode]:
        episodes = []
        for start in range(0, len(specs), self.width):
            batch = specs[start : start + self.width]
            try:
                found = self.play_batch(population, batch)
            except self._simulations.FatalError:
                found = [None] * len(batch)
            for spec, episode in zip(batch, found, strict=True):
                episodes.append(episode or self._general.play_all(population, [spec])[0])
        return episodes

    def close(self) -> None:
        self._general.close()

    @np.errstate(all="ignore")
    def play_batch(
        self, population: Population, specs: Sequence[EpisodeSpec]
    ) -> list[Episode | None]:
        """Play up to `width` episodes at once. One that met NaN or infinity is None."""
        episodes = [self._begin(index, population, spec) for index, spec in enumerate(specs)]
        running = list(range(len(specs)))
        while running:
            running = self._play_block(episodes, running)
        return [progress.episode() for progress in episodes]

    def _begin(self, index: int, population: Population, spec: EpisodeSpec) -> _Progress:
        population.load(self._mlp, spec)
        if self._mlp.is_folded != self._mlps.is_folded:
            self._mlps = StackedMlps(self._mlp, self.width)
        self._mlps.copy_to(index)
        self._simulations.reset(index, spec.seed)
        rng = generator(spec.seed, Stream.ACTIONS) if spec.action_std else None
        moments = Moments.empty(self._mlp.observations.shape[1])
        return _Progress(spec, self._general.limit(spec.cutoff), rng, moments)

    def _play_block(self, episodes: list[_Progress], running: list[int]) -> list[int]:
        """Play up to `BLOCK_STEPS` steps, and return the indices of the episodes that go on."""
        noisy = self._draw_noise(episodes, running)
        step, done = self._simulations.step, 0
        self._simulations.rewind()
        while running and done < BLOCK_STEPS:
            act = self._acting(running, noisy)
            pause = min(BLOCK_STEPS, *(episodes[i].limit - episodes[i].steps for i in running))
            fallen: list[int] = []
            while done < pause and not fallen:
                act(done)
                fallen = step(running)
                done += 1
            going_on = []
            for index in running:
                progress = episodes[index]
                progress.fell = index in fallen
                is_over = progress.fell or progress.steps + done == progress.limit
                if is_over or done == BLOCK_STEPS:
                    self._count(index, progress)
                if not is_over and progress.is_sound:
                    going_on.append(index)
            running = going_on
        return running

    def _draw_noise(self, episodes: list[_Progress], running: list[int]) -> bool:
        if noisy := any(episodes[index].rng for index in running):
            for index in running:
                rng, spec = episodes[index].rng, episodes[index].spec
                std = output_std(self._general.architecture.actions, spec.action_std)
                self._noise[:, index] = (
                    rng.normal(0, std, self._noise[:, index].shape) if rng else 0
                )
        return noisy

    def _acting(self, running: list[int], noisy: bool) -> Callable[[int], None]:
        # Finished episodes between running ones act too, which is cheaper than closing the gaps.
        # A lone one gets flat arrays, on which NumPy's calls cost half as much.
        which = slice(running[0], running[-1] + 1) if len(running) > 1 else running[0]
        observe, raw = self._simulations.observe, self._simulations.raw_observations[which]
        rows, forward = self._mlps.observations[which], self._mlps.forward(which)
        actions, noise = self._simulations.actions[which], self._noise[:, which]
        choose_bins, to_actions = self._choose_bins, self._to_actions

        def act(step: int) -> None:
            observe(raw, rows)
            outputs = choose_bins(forward()) if choose_bins else forward()
            if noisy:
                np.add(outputs, noise[step], outputs)
            actions[...] = to_actions(outputs)

        return act

    def _count(self, index: int, progress: _Progress) -> None:
        observations, rewards = self._simulations.trajectory(index)
        # One after another, as a loop over steps adds them.
        totals = np.add.accumulate(np.concatenate(([progress.reward], rewards)))
        progress.is_sound = bool(
            np.isfinite(observations).all() and abs(totals).max() < LARGEST_RETURN
        )
        if progress.is_sound:
            progress.reward = float(totals[-1])
            progress.signs += int(np.sign(rewards).sum())
            progress.steps += len(rewards)
            if progress.spec.observe:
                progress.moments = progress.moments.merge(Moments.of(observations[:-1]))
