"""What can be set for each algorithm. docs/training.md explains each setting."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from roving.rl._network import Activation

Count = Annotated[int, Meta(ge=1)]
# The driver holds a record of every episode in a batch.
Batch = Annotated[int, Meta(ge=1, le=1_000_000)]
Positive = Annotated[float, Meta(gt=0)]
NotNegative = Annotated[float, Meta(ge=0)]
Fraction = Annotated[float, Meta(ge=0, lt=1)]
Seed = Annotated[int, Meta(ge=0)]
Optimizer = Literal["adam", "sgd"]


class Budget(Struct, frozen=True, kw_only=True):
    """A run ends at the first iteration that reaches any of these. They count all attempts."""

    steps: Count | None = None
    seconds: Positive | None = None
    until: float | None = None


class Saving(Struct, frozen=True, kw_only=True):
    """These have no effect on what is learnt, so they may change when a run resumes."""

    checkpoint_seconds: NotNegative = 30.0
    # Two, so that a damaged checkpoint always has one to fall back to.
    keep_checkpoints: Annotated[int, Meta(ge=2)] = 3


class EvolutionSettings(Struct, frozen=True, kw_only=True):
    directions: Batch = 32
    noise_std: Positive = 0.02
    step_size: Positive = 0.01
    optimizer: Optimizer = "adam"
    momentum: Fraction = 0.9
    weight_decay: NotNegative = 0.005

    hidden: tuple[Count, ...] = (64, 64)
    activation: Activation = "tanh"
    bias: bool = True

    normalize: bool = True
    normalize_episodes: Count = 64
    observation_clip: Positive | None = 5.0
    observation_min_std: Annotated[float, Meta(ge=1e-12)] = 0.01

    survival_bonus: float = 0.0
    episode_steps: Count | None = None
    rebuild_env: bool = False

    eval_every: Count = 5
    eval_episodes: Batch = 10


class EsSettings(EvolutionSettings, frozen=True, kw_only=True):
    pass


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
    eval_every: Count = 10


ALGORITHMS: dict[str, type[EvolutionSettings]] = {"ars": ArsSettings, "es": EsSettings}
