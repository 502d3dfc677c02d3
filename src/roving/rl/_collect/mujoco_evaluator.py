"""The tuned path: episodes of a MuJoCo task played side by side, straight through MuJoCo.

It gives the very bits that `Player` gives through Gymnasium. `tune` checks that against the
installed versions, and an episode that goes wrong is handed to `Player`, which can say why.

The forward pass of several policies at once, one for each lane of the tuned path.

A stacked product makes the same BLAS call for each lane as a lone `Network` makes, so a lane's
actions do not depend on which others are beside it.
"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from importlib import metadata

import numpy as np

from roving.rl._collect.episodes import Episode, EpisodeSpec, Population
from roving.rl._collect.evaluator import BLOCK_STEPS, LARGEST_RETURN, Evaluator
from roving.rl._collect.survey import fingerprint, random_policy
from roving.rl._envs.environment import summarise, without_bookkeeping
from roving.rl._envs.mujoco import Simulations, Task, task_of
from roving.rl._math.moments import Moments
from roving.rl._math.randomness import Stream, generator
from roving.rl._policy.mlp import Architecture, Network, aligned
from roving.rl._policy.spaces import (
    BinnedActions,
    BoxActions,
    Vector,
    bin_chooser,
    decoder,
    is_plain_box,
    output_std,
)


class Networks:
    """Their policies must share the normaliser of `like`, and differ only in parameters."""

    def __init__(self, like: Network, lanes: int) -> None:
        self._like = like
        size = like.seen.shape[1]
        self._rows = aligned(lanes, size + 1)
        self._rows[:, size] = 1
        self.seen = self._rows[:, :size]
        self._normalised = aligned(lanes, size)
        self._weights = [
            aligned(lanes, stage.weight.size).reshape(lanes, *stage.weight.shape)
            for stage in like.stages
        ]
        self._biases = [aligned(lanes, len(stage.weight)) for stage in like.stages]
        self._outputs = [aligned(lanes, len(stage.weight)) for stage in like.stages]
        self.is_folded = like.is_folded

    def take(self, lane: int) -> None:
        """Give `lane` the policy that `like` now has."""
        for stage, weights, biases in zip(
            self._like.stages, self._weights, self._biases, strict=True
        ):
            weights[lane] = stage.weight
            if stage.bias is not None:
                biases[lane] = stage.bias

    def forward(self, lanes: int | slice) -> Callable[[], Vector]:
        """A function that gives the outputs for `seen[lanes]`."""
        seen, normalised = self.seen[lanes], self._normalised[lanes]
        normalise = None if self.is_folded else self._like.normalise
        x = self._rows[lanes] if self.is_folded else normalised
        stages = []
        for index, (_, bias, activate, _) in enumerate(self._like.stages):
            output = self._outputs[index][lanes]
            weights = self._weights[index][lanes]
            product = partial(np.matmul, weights, x[..., None], output[..., None])
            if isinstance(lanes, int):
                product = partial(weights.dot, x, output)
            biases = None if bias is None else self._biases[index][lanes]
            stages.append((product, biases, activate, x := output))

        def run() -> Vector:
            if normalise:
                normalise(seen, normalised)
            for product, biases, activate, output in stages:
                product()
                if biases is not None:
                    np.add(output, biases, output)
                if activate is not None:
                    activate(output, output)
            return x

        return run


notices = logging.getLogger("roving.rl")

_MOST_LANES = 16
# Lanes save on calls, but each has its own parameters, and those should stay in the CPU's cache.
_CACHED_PARAMETERS = 1 << 18
# Only `env_args` can make returns this large. Through Gymnasium, a learner checks each reward.
_OUTLANDISH_RETURN = 1e9
_CHECK = [EpisodeSpec(seed, observe=True, cutoff=100) for seed in range(2)]


class Mismatch(Exception):
    """Why the tuned path cannot be used, as the rest of a sentence that begins with its name."""


@dataclass(slots=True)
class _Tally:
    """An episode so far."""

    trial: EpisodeSpec
    limit: int
    rng: np.random.Generator | None
    moments: Moments
    reward: float = 0.0
    signs: int = 0
    steps: int = 0
    fell: bool = False
    is_sound: bool = True

    def episode(self) -> Episode | None:
        seen = self.moments if self.trial.observe else None
        episode = Episode(self.reward, self.steps, not self.fell, seen, signs=self.signs)
        return episode if self.is_sound else None


def tune(general: Evaluator) -> "MujocoEvaluator | None":
    """None if the environment is not one of the tuned tasks as Gymnasium made it."""
    env = without_bookkeeping(general.env)
    describe = task_of(env)
    if describe is None or env.render_mode or not isinstance(general.architecture, Architecture):
        return None
    if not is_plain_box(general.architecture.observations):
        return None
    population = Population(random_policy(general.architecture))
    expected = general.play_all(population, _CHECK)
    if any(episode.failure or abs(episode.reward) > _OUTLANDISH_RETURN for episode in expected):
        return None
    try:
        tuned = MujocoEvaluator(general, describe(env))
        found = tuned.play_wave(population, _CHECK)
    except Exception as error:
        raise Mismatch(f"raised {summarise(error)} with {_versions()}") from error
    if [each and fingerprint(each) for each in found] != [fingerprint(each) for each in expected]:
        raise Mismatch(f"does not give the same numbers as {_versions()}")
    return tuned


def report_mismatch(environment: str, mismatch: str) -> None:
    notices.warning(
        "The tuned path for %s %s, so Gymnasium steps it. Only speed is lost.",
        environment,
        mismatch,
    )


def _versions() -> str:
    return " and ".join(f"{name} {metadata.version(name)}" for name in ("gymnasium", "mujoco"))


class MujocoEvaluator:
    def __init__(self, general: Evaluator, task: Task) -> None:
        assert isinstance(general.network, Network)
        self._general, self._network, self.task = general, general.network, task
        architecture = general.architecture
        self.lanes = max(2, min(_CACHED_PARAMETERS // architecture.parameter_count, _MOST_LANES))
        env = without_bookkeeping(general.env)
        self._simulations = Simulations(env, task, self.lanes, BLOCK_STEPS)
        self._networks = Networks(self._network, self.lanes)
        actions, self._choose_bins = architecture.actions, None
        if isinstance(actions, BinnedActions):
            self._choose_bins, actions = bin_chooser(actions), actions.box
        assert isinstance(actions, BoxActions)
        self._to_actions = decoder(actions)
        self._noise = np.zeros((BLOCK_STEPS, self.lanes, actions.size))

    @property
    def even_wave(self) -> int:
        """How many episodes are best given at once. Those that vary in length need small batches,
        or one worker would be left with the long ones."""
        return 0 if self._simulations.may_fall else self.lanes

    def play_all(self, population: Population, trials: Sequence[EpisodeSpec]) -> list[Episode]:
        episodes = []
        for start in range(0, len(trials), self.lanes):
            wave = trials[start : start + self.lanes]
            try:
                found = self.play_wave(population, wave)
            except self._simulations.FatalError:
                found = [None] * len(wave)
            for trial, episode in zip(wave, found, strict=True):
                episodes.append(episode or self._general.play_all(population, [trial])[0])
        return episodes

    def close(self) -> None:
        self._general.close()

    @np.errstate(all="ignore")
    def play_wave(
        self, population: Population, trials: Sequence[EpisodeSpec]
    ) -> list[Episode | None]:
        """A lane for each trial. An episode is None if it met a number that is not finite."""
        tallies = [self._begin(lane, population, trial) for lane, trial in enumerate(trials)]
        running = list(range(len(trials)))
        while running:
            running = self._play_block(tallies, running)
        return [tally.episode() for tally in tallies]

    def _begin(self, lane: int, population: Population, trial: EpisodeSpec) -> _Tally:
        network = self._network
        population.load(network, trial)
        if network.is_folded != self._networks.is_folded:
            self._networks = Networks(network, self.lanes)
        self._networks.take(lane)
        self._simulations.reset(lane, trial.seed)
        rng = generator(trial.seed, Stream.ACTIONS) if trial.action_std else None
        moments = Moments.empty(network.seen.shape[1])
        return _Tally(trial, self._general.limit(trial.cutoff), rng, moments)

    def _play_block(self, tallies: list[_Tally], running: list[int]) -> list[int]:
        """Returns the lanes whose episodes go on."""
        noisy = self._draw_noise(tallies, running)
        step, done = self._simulations.step, 0
        self._simulations.rewind()
        while running and done < BLOCK_STEPS:
            act = self._actor(running, noisy)
            pause = min(BLOCK_STEPS, *(tallies[i].limit - tallies[i].steps for i in running))
            fallen: list[int] = []
            while done < pause and not fallen:
                act(done)
                fallen = step(running)
                done += 1
            going_on = []
            for lane in running:
                tally = tallies[lane]
                tally.fell = lane in fallen
                is_over = tally.fell or tally.steps + done == tally.limit
                if is_over or done == BLOCK_STEPS:
                    self._count(lane, tally)
                if not is_over and tally.is_sound:
                    going_on.append(lane)
            running = going_on
        return running

    def _draw_noise(self, tallies: list[_Tally], running: list[int]) -> bool:
        if noisy := any(tallies[lane].rng for lane in running):
            for lane in running:
                rng, trial = tallies[lane].rng, tallies[lane].trial
                std = output_std(self._general.architecture.actions, trial.action_std)
                self._noise[:, lane] = rng.normal(0, std, self._noise[:, lane].shape) if rng else 0
        return noisy

    def _actor(self, running: list[int], noisy: bool) -> Callable[[int], None]:
        # Finished lanes between running ones act too, which is cheaper than closing the gaps.
        # A lone lane gets flat arrays, on which NumPy's calls cost half as much.
        lanes = slice(running[0], running[-1] + 1) if len(running) > 1 else running[0]
        observe, raw = self._simulations.observe, self._simulations.raw_observations[lanes]
        seen, forward = self._networks.seen[lanes], self._networks.forward(lanes)
        actions, noise = self._simulations.actions[lanes], self._noise[:, lanes]
        choose_bins, to_actions = self._choose_bins, self._to_actions

        def act(step: int) -> None:
            observe(raw, seen)
            outputs = choose_bins(forward()) if choose_bins else forward()
            if noisy:
                np.add(outputs, noise[step], outputs)
            actions[...] = to_actions(outputs)

        return act

    def _count(self, lane: int, tally: _Tally) -> None:
        observations, rewards = self._simulations.trajectory(lane)
        # One after another, as a loop over steps adds them.
        totals = np.add.accumulate(np.concatenate(([tally.reward], rewards)))
        tally.is_sound = bool(
            np.isfinite(observations).all() and abs(totals).max() < LARGEST_RETURN
        )
        if tally.is_sound:
            tally.reward = float(totals[-1])
            tally.signs += int(np.sign(rewards).sum())
            tally.steps += len(rewards)
            if tally.trial.observe:
                tally.moments = tally.moments.merge(Moments.of(observations[:-1]))
