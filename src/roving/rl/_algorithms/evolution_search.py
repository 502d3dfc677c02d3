"""Evolution's settings, and the steps of its search, which know nothing of environments."""

from collections.abc import Callable
from functools import partial
from typing import Annotated, Literal

import numpy as np
from msgspec import Meta

from roving.rl._math.arrays import Vector, within
from roving.rl._math.search import SearchState, adam, clipup, norm, sgd
from roving.rl._settings import (
    AlgorithmSettings,
    Batch,
    Count,
    Fraction,
    NotNegative,
    Positive,
    Share,
)
from roving.runs import Checkpoint

Optimizer = Literal["adam", "sgd", "clipup"]


class EvolutionSettings(AlgorithmSettings, frozen=True, kw_only=True):
    """The settings that every evolution algorithm has. Subclass it to add your own."""

    directions: Batch = 32
    """The directions that an iteration draws. It tries both sides of each."""
    noise_std: Positive = 0.02
    """The standard deviation of the perturbations."""
    step_size: Positive = 0.01
    """The optimizer's learning rate."""
    optimizer: Optimizer = "adam"
    """The optimizer that follows the estimated gradient."""
    momentum: Fraction = 0.9
    """The optimizer's momentum, which in Adam is beta 1."""
    weight_decay: NotNegative = 0.005
    """This times the parameters is taken off the gradient."""
    adam_beta2: Fraction = 0.999
    """The decay of Adam's second moment."""
    adam_epsilon: Positive = 1e-8
    """What Adam adds to its denominator."""
    max_speed: Positive | None = None
    """The length of ClipUp's longest update. By default, it is twice step_size."""

    min_steps: Count | None = None
    """An iteration draws more directions until it has taken this many steps."""
    max_directions: Batch | None = None
    """The most directions that min_steps may lead to."""

    bias: bool = True
    """Whether the layers have biases."""
    action_bins: tuple[Annotated[float, Meta(ge=-1, le=1)], ...] = ()
    """Choose each Box action among these values, where -1 and 1 are its bounds."""
    action_noise_std: NotNegative = 0.0
    """Gaussian noise on Box actions in training, in their own units."""
    normalize_episodes: Count = 64
    """With normalize, how many episodes of each iteration feed the statistics of observations."""

    survival_bonus: float = 0.0
    """This is taken off each step's reward when directions are compared, but not in reported
    returns. A preset's follows healthy_reward in env_args."""
    cutoff_steps: Count | None = None
    """A first limit on the length of training episodes, which then grows."""
    cutoff_share: Share = 0.5
    """The limit grows when this share of an iteration's episodes reach it."""
    cutoff_growth: Annotated[float, Meta(ge=1)] = 2.0
    """The limit grows by this factor."""
    rebuild_env: bool = False
    """Build the environment anew for each episode."""
    eval_alongside: bool = False
    """Evaluate the policy that an iteration starts with, among its other episodes."""

    observation_clip: Positive | None = 5.0
    eval_every: Count | None = 5

    @property
    def longest_step(self) -> float:
        """ClipUp's bound on a step."""
        return self.max_speed or 2 * self.step_size


SEARCH_SETTINGS = {
    *("directions", "noise_std", "step_size", "optimizer", "momentum", "weight_decay"),
    *("adam_beta2", "adam_epsilon", "max_speed"),
}


def optimizer_step(
    settings: EvolutionSettings, search: SearchState, gradient: Vector
) -> SearchState:
    decayed = gradient - np.float32(settings.weight_decay) * search.parameters
    optimizers: dict[Optimizer, Callable[..., SearchState]] = {
        "sgd": sgd,
        "adam": partial(adam, beta2=settings.adam_beta2, epsilon=settings.adam_epsilon),
        "clipup": partial(clipup, max_speed=settings.longest_step),
    }
    step = optimizers[settings.optimizer]
    return step(search, decayed, step_size=settings.step_size, momentum=settings.momentum)


def perturbation_scale(settings: EvolutionSettings, search: SearchState) -> float:
    """The factor on a direction. A learnt `sigma` is applied apart, in the workers."""
    return settings.noise_std if search.sigma is None else 1.0


def search_metrics(search: SearchState, earlier: SearchState) -> dict[str, float]:
    """The metrics of the update from `earlier` to `search`."""
    parameters = search.parameters.astype(np.float64)
    metrics = {
        "parameter_norm": norm(parameters),
        "update_norm": norm(parameters - earlier.parameters),
    }
    if search.sigma is not None:
        metrics["noise_std_mean"] = float(search.sigma.mean(dtype=np.float64))
    return metrics


def save_search(search: SearchState) -> Checkpoint:
    """Name all of a search's state but its parameters, which are saved as the policy."""
    tensors = {f"optimizer.{name}": vector for name, vector in search.optimizer.items()}
    if search.sigma is not None:
        tensors["noise_std"] = search.sigma
    return Checkpoint(tensors, {"updates": search.updates})


def restore_search(checkpoint: Checkpoint, parameters: Vector) -> SearchState:
    """Undo `save_search`."""
    optimizer, sigma = within(checkpoint.tensors, "optimizer"), checkpoint.tensors.get("noise_std")
    return SearchState(parameters, optimizer, checkpoint.facts["updates"], sigma)
