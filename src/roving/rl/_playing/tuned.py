"""The tuned path: episodes of a MuJoCo task played side by side, straight through MuJoCo.

It gives the very bits that `Player` gives through Gymnasium. `tune` checks that against the
installed versions, and an episode that goes wrong is handed to `Player`, which can say why.
"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import metadata

import numpy as np

from roving.rl._environments.environment import summarise, without_bookkeeping
from roving.rl._moments import Moments
from roving.rl._network import Architecture, Network
from roving.rl._playing.episodes import Episode
from roving.rl._playing.mujoco_tasks import Task, task_of
from roving.rl._playing.networks import Networks
from roving.rl._playing.player import BLOCK_STEPS, LARGEST_RETURN, Player
from roving.rl._playing.probe import fingerprint, random_policy
from roving.rl._playing.simulations import Simulations
from roving.rl._playing.trials import Population, Trial
from roving.rl._randomness import Stream, generator
from roving.rl._spaces import (
    BinnedActions,
    BoxActions,
    bin_chooser,
    decoder,
    is_plain_box,
    output_std,
)

notices = logging.getLogger("roving.rl")

_MOST_LANES = 16
# Lanes save on calls, but each has its own parameters, and those should stay in the CPU's cache.
_CACHED_PARAMETERS = 1 << 18
# Only `env_args` can make returns this large. Through Gymnasium, a learner checks each reward.
_OUTLANDISH_RETURN = 1e9
_CHECK = [Trial(seed, observe=True, cutoff=100) for seed in range(2)]


class Mismatch(Exception):
    """Why the tuned path cannot be used, as the rest of a sentence that begins with its name."""


@dataclass(slots=True)
class _Tally:
    """An episode so far."""

    trial: Trial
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


def tune(general: Player) -> "TunedPlayer | None":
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
        tuned = TunedPlayer(general, describe(env))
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


class TunedPlayer:
    def __init__(self, general: Player, task: Task) -> None:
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

    def play_all(self, population: Population, trials: Sequence[Trial]) -> list[Episode]:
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
    def play_wave(self, population: Population, trials: Sequence[Trial]) -> list[Episode | None]:
        """A lane for each trial. An episode is None if it met a number that is not finite."""
        tallies = [self._begin(lane, population, trial) for lane, trial in enumerate(trials)]
        running = list(range(len(trials)))
        while running:
            running = self._play_block(tallies, running)
        return [tally.episode() for tally in tallies]

    def _begin(self, lane: int, population: Population, trial: Trial) -> _Tally:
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
