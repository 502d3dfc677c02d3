"""The settings that every algorithm has, and the types that settings are declared with.

The docstring under a field is its help. This module needs no extra, since a machine that only
submits a run reads it too.
"""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Annotated, Any, Literal, NamedTuple

from msgspec import Meta, Struct

from roving import UsageError
from roving.settings import SettingError

# The driver holds a record of every episode in a batch.
LARGEST_BATCH = 1_000_000
# A deterministic policy can go round in circles for ever where there is no time limit.
FALLBACK_EPISODE_STEPS = 10_000

Count = Annotated[int, Meta(ge=1)]
Batch = Annotated[int, Meta(ge=1, le=LARGEST_BATCH)]
Positive = Annotated[float, Meta(gt=0)]
NotNegative = Annotated[float, Meta(ge=0)]
Fraction = Annotated[float, Meta(ge=0, lt=1)]
Share = Annotated[float, Meta(ge=0, le=1)]
Seed = Annotated[int, Meta(ge=0)]
Word = Annotated[str, Meta(pattern="^[^,]*$")]
"""Text with no comma, so that a list of it can be written as `a,b`."""
Activation = Literal["tanh", "relu", "lrelu", "elu"]
SinkName = Literal["tensorboard", "wandb"]
Wrapper = str | dict[str, dict[str, Any]]
"""A wrapper's name, or {name: arguments}."""

STARTS = "init_from", "resume_from"
"""The settings that name an earlier run or checkpoint."""

FROZEN = "run:"
"""In `policies`, this comes before the run that a frozen policy is from."""

Given = Mapping[str, object]
"""Settings as the user or a preset wrote them, before they are parsed."""


@contextmanager
def about_setting(key: str) -> Iterator[None]:
    """Lay any `UsageError` to this setting, so that an experiment file can show its line."""
    try:
        yield
    except UsageError as error:
        raise SettingError(key, str(error)) from error.__cause__


def split_name(run: str) -> tuple[str, str | None]:
    """The run and the policy's name in `RUN#NAME`, unless that is the path of something."""
    before, _, name = run.rpartition("#")
    return (before, name) if before and "/" not in name and not os.path.exists(run) else (run, None)


class Budget(Struct, frozen=True, kw_only=True):
    """A run ends at the first iteration that reaches any of these. They count all attempts."""

    steps: Count | None = None
    seconds: Positive | None = None
    until: float | None = None


class Saving(Struct, frozen=True, kw_only=True):
    """How a run is saved and resumed."""

    checkpoint_seconds: NotNegative = 30.0
    """The time between checkpoints."""
    keep_checkpoints: Annotated[int, Meta(ge=2)] = 3
    """How many checkpoints to keep. A damaged one needs another to fall back to."""
    resume_anyway: bool = False
    """Resume even though the environment or the network has changed."""


class RunOptions(Saving, frozen=True, kw_only=True):
    """The settings that have no effect on what is learnt, and so may change when a run resumes."""

    snapshot_every: Count | None = None
    """Keep the policy of every such iteration in snapshots/."""
    report_episodes: Batch | None = None
    """The episodes that the final return is measured on. By default, as many as take a tenth of
    the training's steps, from eval_episodes up to 100."""
    log_to: tuple[SinkName, ...] = ()
    """Send the metrics to tensorboard or wandb too."""
    tuned: bool = True
    """Step CartPole, MuJoCo's locomotion tasks and four of PettingZoo's games in batches: the same
    numbers, but faster."""
    info_keys: tuple[Word, ...] = ()
    """Report the mean of these keys of an episode's last info, beside is_success."""


class AlgorithmSettings(Struct, frozen=True, kw_only=True):
    """The settings that every algorithm has. A run cannot change them when it resumes."""

    hidden: tuple[Count, ...] = (64, 64)
    """The sizes of the hidden layers. With none, the policy is linear."""
    activation: Activation = "tanh"
    """The activation function of the hidden layers. The slope of lrelu is 0.2."""
    init_from: str | None = None
    """Start from the policy in this run or checkpoint, whichever algorithm trained it. Its
    statistics of observations count as 100,000 samples."""
    resume_from: str | None = None
    """Continue this run or checkpoint, with all that it learnt, and its settings as defaults."""

    normalize: bool = True
    """Normalise observations by their running mean and standard deviation."""
    observation_clip: Positive | None = 10.0
    """With normalize, the bound on normalised observations."""
    observation_min_std: Annotated[float, Meta(ge=1e-12)] = 0.01
    """With normalize, the least standard deviation to divide an observation by."""

    env_args: dict[str, Any] = {}
    """Keyword arguments for gymnasium.make, or for your function."""
    wrappers: tuple[Wrapper, ...] = ()
    """Wrappers to put on the environment, in order: Gymnasium's by name, or module:Class."""
    episode_steps: Count | None = None
    """A limit on the length of episodes, on top of the environment's own."""
    action_masks: bool = True
    """Take only the actions that the environment's action mask allows, if it has one."""

    eval_every: Count | None = 10
    """The iterations between evaluations. With none, there is one at the end only."""
    eval_episodes: Batch = 10
    """The episodes in an evaluation."""


class EnvSpec(Struct, frozen=True, kw_only=True):
    """How a policy's episodes were played, so that they can be played that way again."""

    environment: str
    from_function: bool
    episode_steps: int
    rebuild_env: bool
    env_args: dict[str, Any] = {}
    wrappers: tuple[Wrapper, ...] = ()
    info_keys: tuple[str, ...] = ()


class Preset(NamedTuple):
    """Settings that learn a task, and the steps to train for when the user gives no budget."""

    steps: int
    settings: dict[str, Any]

    @classmethod
    def of(cls, steps: float, **settings: Any) -> "Preset":
        """Make a preset from keywords, as in `Preset.of(1e6, hidden=(32,))`."""
        return cls(int(steps), settings)


DEFAULT_PRESET = Preset(1_000_000, {})
