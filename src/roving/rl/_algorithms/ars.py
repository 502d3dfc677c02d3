"""Augmented Random Search (Mania et al., 2018, arXiv:1803.07055).

Only the directions with the best returns count, and the step is divided by the standard deviation
of those returns. The policy is linear by default. `evolution.py` plays the episodes.
"""

from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from roving.rl._algorithms.evolution import EvolutionAlgorithm
from roving.rl._algorithms.evolution_search import EvolutionSettings, Optimizer
from roving.rl._algorithms.presets import ANT
from roving.rl._math.arrays import Vector
from roving.rl._math.search import Scalars, SearchState, ars_weights, weighted_sum
from roving.rl._settings import Batch, Count, Fraction, Given, NotNegative, Positive, Preset
from roving.settings import SettingError


class ArsSettings(EvolutionSettings, frozen=True, kw_only=True):
    best_directions: Count = 8
    """How many of the directions the step uses. Unless you set it, it is at most directions."""

    directions: Batch = 16
    noise_std: Positive = 0.03
    step_size: Positive = 0.02
    optimizer: Optimizer = "sgd"
    momentum: Fraction = 0.0
    weight_decay: NotNegative = 0.0
    hidden: tuple[Count, ...] = ()
    bias: bool = False
    observation_clip: Positive | None = None
    eval_every: Count | None = 10


def _preset(
    steps: float, step_size: float, noise_std: float, directions: int, best: int, **more: Any
) -> Preset:
    search = {"step_size": step_size, "noise_std": noise_std, "directions": directions}
    return Preset.of(steps, **search, best_directions=best, **more)


# Hopper's is RL Baselines3 Zoo's, and Humanoid's the authors'. Walker2d dives without some bonus.
PRESETS = {
    "Acrobot": _preset(5e5, 0.02, 0.05, 8, 4),
    "CartPole": _preset(3e5, 0.02, 0.03, 8, 4, eval_every=5),
    "MountainCar": _preset(5e5, 0.5, 0.5, 16, 16, bias=True),
    "MountainCarContinuous": _preset(1e6, 0.2, 1.0, 16, 4, eval_every=5),
    "Pendulum": _preset(3e6, 0.5, 0.3, 16, 16, hidden=(16,), bias=True),
    "Ant": _preset(20e6, 0.005, 0.02, 24, 12, **ANT),
    "HalfCheetah": _preset(6e6, 0.02, 0.03, 16, 4, eval_every=20),
    "Hopper": _preset(5e6, 0.01, 0.025, 8, 4, survival_bonus=1),
    "Humanoid": _preset(250e6, 0.02, 0.0075, 230, 230, survival_bonus=5),
    "HumanoidStandup": _preset(20e6, 0.01, 0.0075, 16, 8),
    "InvertedDoublePendulum": _preset(2e6, 0.01, 0.02, 16, 8),
    "InvertedPendulum": _preset(3e5, 0.3, 0.5, 8, 4, normalize=False),
    "Pusher": _preset(5e6, 0.01, 0.02, 16, 8, bias=True),
    "Reacher": _preset(3e6, 0.005, 0.01, 32, 16, bias=True),
    "Swimmer": _preset(1e6, 0.1, 0.2, 4, 4, normalize=False),
    "Walker2d": _preset(20e6, 0.03, 0.04, 32, 12, survival_bonus=0.7),
}


class Ars(EvolutionAlgorithm[ArsSettings]):
    """Augmented Random Search: the best directions, scaled by the deviation of their returns."""

    Settings = ArsSettings
    presets = PRESETS

    @classmethod
    def estimate_gradient(
        cls,
        settings: ArsSettings,
        search: SearchState,
        directions: Sequence[Vector],
        fitness: Scalars,
    ) -> Vector:
        weights = ars_weights(fitness, settings.best_directions)
        return weighted_sum(weights, directions, search.parameters.size)

    @classmethod
    def resolve_settings(
        cls, settings: ArsSettings, parameter_count: int, given: Given, preset: Given
    ) -> ArsSettings:
        settings = super().resolve_settings(settings, parameter_count, given, preset)
        if settings.best_directions <= settings.directions:
            return settings
        if "best_directions" in given:
            raise SettingError(
                "best_directions",
                f"best_directions cannot be {settings.best_directions}, since there are only "
                f"{settings.directions} directions. Lower it, or raise directions.",
            )
        return replace(settings, best_directions=settings.directions)
