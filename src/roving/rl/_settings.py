"""What can be set for any run. It needs no extra, since the training may be elsewhere."""

from typing import Annotated, Any, Literal, NamedTuple

from msgspec import Meta, Struct

# The driver holds a record of every episode in a batch.
LARGEST_BATCH = 1_000_000

Count = Annotated[int, Meta(ge=1)]
Batch = Annotated[int, Meta(ge=1, le=LARGEST_BATCH)]
Positive = Annotated[float, Meta(gt=0)]
NotNegative = Annotated[float, Meta(ge=0)]
Fraction = Annotated[float, Meta(ge=0, lt=1)]
Share = Annotated[float, Meta(ge=0, le=1)]
Seed = Annotated[int, Meta(ge=0)]
Activation = Literal["tanh", "relu", "lrelu", "elu"]
SinkName = Literal["tensorboard", "wandb"]
Wrapper = str | dict[str, dict[str, Any]]
"""A name, or {name: arguments}."""


class Budget(Struct, frozen=True, kw_only=True):
    """A run ends at the first iteration that reaches any of these. They count all attempts."""

    steps: Count | None = None
    seconds: Positive | None = None
    until: float | None = None


class Saving(Struct, frozen=True, kw_only=True):
    checkpoint_seconds: NotNegative = 30.0
    # Two, so that a damaged checkpoint always has one to fall back to.
    keep_checkpoints: Annotated[int, Meta(ge=2)] = 3
    resume_anyway: bool = False


class RunOptions(Saving, frozen=True, kw_only=True):
    """These have no effect on what is learnt, so they may change when a run resumes."""

    snapshot_every: Count | None = None
    log_to: tuple[SinkName, ...] = ()
    tuned: bool = True


class Preset(NamedTuple):
    """Settings that learn a task, and the budget to give it when the user gives none."""

    steps: int
    settings: dict[str, Any]


DEFAULT = Preset(1_000_000, {})
