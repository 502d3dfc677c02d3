"""Parameter-exploring policy gradients (Sehnke et al., 2010) with ClipUp (arXiv:2008.02387).

It is like `es`, but its steps have a bounded length, and it learns a standard deviation, `sigma`,
for the noise on each parameter. `evolution.py` plays the episodes.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from msgspec.structs import replace

from roving.rl._algorithms.evolution import EvolutionAlgorithm
from roving.rl._algorithms.evolution_search import EvolutionSettings, Optimizer
from roving.rl._algorithms.presets import ANT
from roving.rl._math.arrays import Vector
from roving.rl._math.search import Scalars, SearchState, pgpe_mean_gradient, pgpe_sigma_gradient
from roving.rl._settings import Count, Fraction, Given, NotNegative, Positive, Preset

# The search radius in longest steps, from Toklu et al., 2020 (arXiv:2008.02387, section 3.2).
_RADIUS = 15


class PgpeSettings(EvolutionSettings, frozen=True, kw_only=True):
    noise_std: Positive = 0.02
    """Where each parameter's noise starts. Unless you or a preset set it, it is 15 times max_speed
    over the square root of the number of parameters."""
    noise_std_step: NotNegative = 0.1
    """The learning rate of the noise."""
    noise_std_max_change: Fraction = 0.2
    """The most that the noise changes in an iteration, as a share of itself."""

    step_size: Positive = 0.075
    optimizer: Optimizer = "clipup"
    weight_decay: NotNegative = 0.0
    hidden: tuple[Count, ...] = ()
    observation_clip: Positive | None = None


def _preset(steps: float, step_size: float, directions: int, **more: Any) -> Preset:
    return Preset.of(steps, step_size=step_size, directions=directions, **more)


PRESETS = {
    "Acrobot": _preset(5e5, 0.075, 16),
    "CartPole": _preset(3e5, 0.075, 16),
    "MountainCar": _preset(1e6, 0.15, 16),
    "MountainCarContinuous": _preset(1e6, 0.15, 16),
    "Pendulum": _preset(3e6, 0.5, 16, hidden=(16,), noise_std=0.3),
    "Ant": _preset(20e6, 0.02, 24, noise_std=0.02, **ANT),
    "HalfCheetah": _preset(6e6, 0.03, 8, noise_std=0.05, eval_every=20),
    "Hopper": _preset(10e6, 0.0075, 16, survival_bonus=1, eval_every=10),
    "Humanoid": _preset(
        60e6,
        0.02,
        64,
        max_speed=0.027,
        noise_std=0.005,
        min_steps=40_000,
        normalize_episodes=200,
        observation_min_std=0.1,
        survival_bonus=5,
        eval_every=10,
    ),
    "HumanoidStandup": _preset(20e6, 0.0075, 16, observation_min_std=0.1),
    "InvertedDoublePendulum": _preset(3e6, 0.0075, 32),
    "InvertedPendulum": _preset(5e5, 0.15, 16, normalize=False),
    "Pusher": _preset(5e6, 0.015, 32),
    "Reacher": _preset(3e6, 0.003, 32),
    "Swimmer": _preset(2e6, 0.15, 8, bias=False, normalize=False),
    "Walker2d": _preset(20e6, 0.03, 24, survival_bonus=0.7, eval_every=10),
}


class Pgpe(EvolutionAlgorithm[PgpeSettings]):
    """Parameter-exploring policy gradients: it learns how much noise each parameter gets."""

    Settings = PgpeSettings
    presets = PRESETS
    # The noise is learnt, so its setting is only where it starts.
    adjustable = "step_size", "weight_decay", "noise_std_step"
    structural = (*EvolutionAlgorithm.structural, "noise_std")
    takes_infinity = True

    @classmethod
    def start_search(cls, settings: PgpeSettings, parameters: Vector) -> SearchState:
        return SearchState(parameters, {}, 0, sigma=np.full_like(parameters, settings.noise_std))

    @classmethod
    def estimate_gradient(
        cls,
        settings: PgpeSettings,
        search: SearchState,
        directions: Sequence[Vector],
        fitness: Scalars,
    ) -> Vector:
        assert search.sigma is not None
        return pgpe_mean_gradient(fitness, directions, search.sigma)

    @classmethod
    def update(
        cls,
        settings: PgpeSettings,
        search: SearchState,
        directions: Sequence[Vector],
        fitness: Scalars,
    ) -> tuple[SearchState, Vector]:
        assert search.sigma is not None
        moved, gradient = super().update(settings, search, directions, fitness)
        sigma_gradient = pgpe_sigma_gradient(fitness, directions, search.sigma)
        most = np.float32(settings.noise_std_max_change) * search.sigma
        with np.errstate(over="ignore", invalid="ignore"):
            change = np.clip(np.float32(settings.noise_std_step) * sigma_gradient, -most, most)
        return moved._replace(sigma=search.sigma + change), gradient

    @classmethod
    def resolve_settings(
        cls, settings: PgpeSettings, parameter_count: int, given: Given, preset: Given
    ) -> PgpeSettings:
        settings = super().resolve_settings(settings, parameter_count, given, preset)
        if "noise_std" in given or "noise_std" in preset:
            return settings
        radius = _RADIUS * settings.longest_step
        return replace(settings, noise_std=float(f"{radius / parameter_count**0.5:.3g}"))
