"""What can be set for evolution. docs/training.md explains each setting."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

from roving.rl._parsing import SettingError, refuse_idle
from roving.rl._settings import (
    Activation,
    Batch,
    Count,
    Fraction,
    NotNegative,
    Positive,
    RunOptions,
    Share,
    Wrapper,
)

Optimizer = Literal["adam", "sgd", "clipup"]
Shaping = Literal["centered_rank", "sign", "centered_sign_rank"]

# The search radius in longest steps, from Toklu et al., 2020 (arXiv:2008.02387, section 3.2).
_PGPE_RADIUS = 15


class EvolutionRunOptions(RunOptions, frozen=True, kw_only=True):
    starter_table: bool = False


class SearchSettings(Struct, frozen=True, kw_only=True):
    """What applies to any function of a vector."""

    directions: Batch = 32
    noise_std: Positive = 0.02
    step_size: Positive = 0.01
    optimizer: Optimizer = "adam"
    momentum: Fraction = 0.9
    weight_decay: NotNegative = 0.005
    adam_beta2: Fraction = 0.999
    adam_epsilon: Positive = 1e-8
    max_speed: Positive | None = None

    @property
    def longest_step(self) -> float:
        return self.max_speed or 2 * self.step_size


class EvolutionSettings(SearchSettings, frozen=True, kw_only=True):
    min_steps: Count | None = None
    max_directions: Batch | None = None

    hidden: tuple[Count, ...] = (64, 64)
    activation: Activation = "tanh"
    bias: bool = True
    action_bins: tuple[Annotated[float, Meta(ge=-1, le=1)], ...] = ()
    action_noise_std: NotNegative = 0.0
    init_from: str | None = None

    normalize: bool = True
    normalize_episodes: Count = 64
    observation_clip: Positive | None = 5.0
    observation_min_std: Annotated[float, Meta(ge=1e-12)] = 0.01

    env_args: dict[str, Any] = {}
    wrappers: tuple[Wrapper, ...] = ()
    survival_bonus: float = 0.0
    episode_steps: Count | None = None
    cutoff_steps: Count | None = None
    cutoff_share: Share = 0.5
    cutoff_growth: Annotated[float, Meta(ge=1)] = 2.0
    rebuild_env: bool = False

    eval_every: Count | None = 5
    eval_episodes: Batch = 10
    eval_alongside: bool = False


class EsSettings(EvolutionSettings, frozen=True, kw_only=True):
    shaping: Shaping = "centered_rank"


class ArsSettings(EvolutionSettings, frozen=True, kw_only=True):
    directions: Batch = 16
    best_directions: Count = 8
    noise_std: Positive = 0.03
    step_size: Positive = 0.02
    optimizer: Optimizer = "sgd"
    momentum: Fraction = 0.0
    weight_decay: NotNegative = 0.0
    hidden: tuple[Count, ...] = ()
    bias: bool = False
    observation_clip: Positive | None = None
    eval_every: Count | None = 10


class PgpeSettings(EvolutionSettings, frozen=True, kw_only=True):
    """`noise_std` is where each parameter's noise starts; `settle` gives it its default."""

    step_size: Positive = 0.075
    optimizer: Optimizer = "clipup"
    weight_decay: NotNegative = 0.0
    noise_std_step: NotNegative = 0.1
    noise_std_max_change: Fraction = 0.2
    hidden: tuple[Count, ...] = ()
    observation_clip: Positive | None = None


ALGORITHMS: dict[str, type[EvolutionSettings]] = {
    "ars": ArsSettings,
    "es": EsSettings,
    "pgpe": PgpeSettings,
}


def settle(
    settings: EvolutionSettings,
    parameter_count: int,
    given: Mapping[str, object],
    preset: Mapping[str, object],
) -> EvolutionSettings:
    """Fill in the defaults that follow from other settings, and refuse what cannot take effect."""
    refuse_idle(settings, given, _needs(settings))
    directions = settings.directions
    if isinstance(settings, ArsSettings) and settings.best_directions > directions:
        if "best_directions" in given:
            raise SettingError(
                "best_directions",
                f"best_directions cannot be {settings.best_directions}, since there are only "
                f"{directions} directions. Lower it, or raise directions.",
            )
        settings = replace(settings, best_directions=directions)
    if settings.max_directions and settings.max_directions < directions:
        if "max_directions" in given:
            raise SettingError(
                "max_directions",
                f"max_directions cannot be {settings.max_directions}, since an iteration begins "
                f"with {directions} directions. Raise it, or lower directions.",
            )
        settings = replace(settings, max_directions=directions)
    if isinstance(settings, PgpeSettings) and "noise_std" not in {*given, *preset}:
        radius = _PGPE_RADIUS * settings.longest_step
        settings = replace(settings, noise_std=float(f"{radius / parameter_count**0.5:.3g}"))
    return settings


def _needs(settings: EvolutionSettings) -> dict[str, tuple[str, object]]:
    return {
        "adam_beta2": ("optimizer=adam", settings.optimizer == "adam"),
        "adam_epsilon": ("optimizer=adam", settings.optimizer == "adam"),
        "max_speed": ("optimizer=clipup", settings.optimizer == "clipup"),
        "max_directions": ("min_steps", settings.min_steps),
        "cutoff_share": ("cutoff_steps", settings.cutoff_steps),
        "cutoff_growth": ("cutoff_steps", settings.cutoff_steps),
        "eval_alongside": ("eval_every", settings.eval_every),
    }
