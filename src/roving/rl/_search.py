"""The mathematics of evolution: from the fitness of mirrored pairs to the next parameters.

Nothing here knows of environments. `fitness` has shape (directions, 2): the value at
`parameters + noise_std * direction`, then at `parameters - noise_std * direction`.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from roving.rl._network import Vector
from roving.rl._settings import ArsSettings, EvolutionSettings

Scalars = NDArray[np.float64]


class Search(NamedTuple):
    parameters: Vector
    optimizer: Mapping[str, Vector]
    updates: int


def centered_ranks(values: Scalars) -> Scalars:
    """Ranks spread over [-0.5, 0.5]. Ties share a rank, so that equal returns push nowhere."""
    _, groups, sizes = np.unique(values.ravel(), return_inverse=True, return_counts=True)
    mean_ranks = np.cumsum(sizes) - (sizes + 1) / 2
    return np.reshape(mean_ranks[groups] / (values.size - 1) - 0.5, values.shape)


def es_weights(fitness: Scalars) -> Scalars:
    """Each direction's share of the gradient (Salimans et al., 2017, arXiv:1703.03864).

    As in the authors' code, the factor 1 / noise_std is left to the step size.
    """
    ranks = centered_ranks(fitness)
    return (ranks[:, 0] - ranks[:, 1]) / fitness.size


def ars_weights(fitness: Scalars, best_directions: int) -> Scalars:
    """Each direction's share of the step (Mania et al., 2018, arXiv:1803.07055, algorithm 2)."""
    best = np.argsort(-fitness.max(axis=1), kind="stable")[:best_directions]
    weights = np.zeros(len(fitness))
    if (spread := fitness[best].std()) > 0:
        weights[best] = (fitness[best, 0] - fitness[best, 1]) / (len(best) * spread)
    return weights


def weighted_sum(weights: Scalars, directions: Sequence[Vector]) -> Vector:
    """Summed in index order and without BLAS, so that the bits are always the same."""
    total = np.zeros_like(directions[0])
    term = np.empty_like(total)
    for weight, direction in zip(weights.astype(np.float32), directions, strict=True):
        if weight:
            total += np.multiply(direction, weight, out=term)
    return total


def sgd(search: Search, gradient: Vector, *, step_size: float, momentum: float) -> Search:
    """One step up the gradient's running mean."""
    velocity = _blend(search.optimizer.get("velocity"), gradient, momentum)
    parameters = search.parameters + np.float32(step_size) * velocity
    return Search(parameters, {"velocity": velocity}, search.updates + 1)


def adam(search: Search, gradient: Vector, *, step_size: float, momentum: float) -> Search:
    """One step up the gradient (Kingma and Ba, 2015); `momentum` is their beta 1."""
    beta2, epsilon = 0.999, np.float32(1e-8)
    updates = search.updates + 1
    mean = _blend(search.optimizer.get("mean"), gradient, momentum)
    square = _blend(search.optimizer.get("square"), gradient * gradient, beta2)
    unbiased_step = np.float32(step_size * (1 - beta2**updates) ** 0.5 / (1 - momentum**updates))
    parameters = search.parameters + unbiased_step * mean / (np.sqrt(square) + epsilon)
    return Search(parameters, {"mean": mean, "square": square}, updates)


def advance(
    search: Search, settings: EvolutionSettings, directions: Sequence[Vector], fitness: Scalars
) -> Search:
    if isinstance(settings, ArsSettings):
        weights = ars_weights(fitness, settings.best_directions)
    else:
        weights = es_weights(fitness)
    gradient = weighted_sum(weights, directions)
    gradient -= np.float32(settings.weight_decay) * search.parameters
    optimizer = {"adam": adam, "sgd": sgd}[settings.optimizer]
    return optimizer(search, gradient, step_size=settings.step_size, momentum=settings.momentum)


def _blend(average: Vector | None, value: Vector, keep: float) -> Vector:
    """A running mean that starts from zero."""
    fresh = np.float32(1 - keep) * value
    return fresh if average is None else np.float32(keep) * average + fresh
