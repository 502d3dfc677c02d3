"""Evolution Strategies (Salimans et al., 2017, arXiv:1703.03864).

Every direction counts, weighted by how much higher one of its sides ranks than the other, and Adam
follows their sum. `evolution.py` plays the episodes.
"""

from collections.abc import Sequence
from typing import Any, Literal

from roving.rl._algorithms.evolution import EvolutionAlgorithm
from roving.rl._algorithms.evolution_search import EvolutionSettings
from roving.rl._algorithms.presets import ANT
from roving.rl._collect.evaluator import Episode
from roving.rl._math.arrays import Vector
from roving.rl._math.search import Scalars, SearchState, es_weights, weighted_sum
from roving.rl._settings import Given, Preset
from roving.settings import SettingError


class EsSettings(EvolutionSettings, frozen=True, kw_only=True):
    shaping: Literal["centered_rank", "sign", "centered_sign_rank"] = "centered_rank"
    """What is compared: the ranks of returns, sums of the rewards' signs, or those sums' ranks."""


def _preset(
    steps: float, step_size: float, noise_std: float, directions: int, **more: Any
) -> Preset:
    return Preset.of(steps, step_size=step_size, noise_std=noise_std, directions=directions, **more)


PRESETS = {
    "Acrobot": _preset(1e6, 0.03, 0.1, 16, hidden=(16,)),
    "CartPole": _preset(3e5, 0.03, 0.1, 16, hidden=(16,)),
    "MountainCar": _preset(1e6, 0.05, 0.3, 16, hidden=(16,)),
    "MountainCarContinuous": _preset(2e6, 0.1, 0.5, 16, hidden=(16,)),
    "Pendulum": _preset(
        3e6, 5, 0.3, 16, hidden=(16,), optimizer="sgd", momentum=0.5, weight_decay=0
    ),
    "Ant": _preset(20e6, 0.003, 0.02, 24, hidden=(), **ANT),
    "HalfCheetah": _preset(10e6, 0.01, 0.05, 16, hidden=(32,)),
    "Hopper": _preset(10e6, 0.02, 0.05, 16, hidden=(32,), survival_bonus=1, eval_every=10),
    "Humanoid": _preset(500e6, 0.01, 0.02, 256, hidden=(256, 256)),
    "HumanoidStandup": _preset(20e6, 0.01, 0.02, 16),
    "InvertedDoublePendulum": _preset(3e6, 0.02, 0.02, 16, hidden=(16,), weight_decay=0),
    "InvertedPendulum": _preset(5e5, 0.03, 0.1, 16, hidden=(16,)),
    "Pusher": _preset(5e6, 0.005, 0.02, 32, hidden=(32,)),
    "Reacher": _preset(5e6, 0.005, 0.02, 64, hidden=(32,)),
    "Swimmer": _preset(2e6, 0.1, 0.2, 8, hidden=(), bias=False, normalize=False),
    "Walker2d": _preset(20e6, 0.02, 0.04, 24, hidden=(), survival_bonus=0.7, eval_every=10),
}


class Es(EvolutionAlgorithm[EsSettings]):
    """Evolution Strategies: every direction, weighted by rank."""

    Settings = EsSettings
    presets = PRESETS
    takes_infinity = True

    def fitness(self, episode: Episode) -> float:
        by_return = self.settings.shaping == "centered_rank"
        return super().fitness(episode) if by_return else episode.signs

    @classmethod
    def estimate_gradient(
        cls,
        settings: EsSettings,
        search: SearchState,
        directions: Sequence[Vector],
        fitness: Scalars,
    ) -> Vector:
        if settings.shaping == "sign":
            weights = (fitness[:, 0] - fitness[:, 1]) / fitness.size
        else:
            weights = es_weights(fitness)
        return weighted_sum(weights, directions, search.parameters.size)

    @classmethod
    def search_settings(cls) -> set[str]:
        return super().search_settings() - {"shaping"}

    @classmethod
    def resolve_settings(
        cls, settings: EsSettings, parameter_count: int, given: Given, preset: Given
    ) -> EsSettings:
        by_signs = settings.shaping != "centered_rank"
        if by_signs and settings.survival_bonus and "survival_bonus" in given:
            raise SettingError(
                "survival_bonus", "survival_bonus has no effect when shaping counts signs. Drop it."
            )
        return super().resolve_settings(settings, parameter_count, given, preset)
