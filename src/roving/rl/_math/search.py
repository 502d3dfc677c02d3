"""The mathematics of evolution: from the fitness of mirrored pairs to the next parameters.

`fitness` has shape (directions, 2): the value at `parameters + noise_std * direction`, then at
`parameters - noise_std * direction`. Parameters, directions and gradients are float32 vectors of
one length. The optimizers maximize.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from roving.rl._math.arrays import Vector

Scalars = NDArray[np.float64]


class SearchState(NamedTuple):
    """The distribution that evolution draws from, and the state of its optimizer."""

    parameters: Vector
    """The distribution's mean."""
    optimizer: Mapping[str, Vector]
    updates: int
    sigma: Vector | None = None
    """A standard deviation for each parameter, where those are learnt. It replaces `noise_std`."""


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
    if (std := fitness[best].std()) > 0:
        weights[best] = (fitness[best, 0] - fitness[best, 1]) / (len(best) * std)
    return weights


def pgpe_mean_gradient(fitness: Scalars, directions: Sequence[Vector], sigma: Vector) -> Vector:
    """The gradient of the parameters (Sehnke et al., 2010, symmetric sampling), on ranks."""
    ranks = centered_ranks(fitness) / fitness.size
    return weighted_sum(ranks[:, 0] - ranks[:, 1], directions, sigma.size) * sigma


def pgpe_sigma_gradient(fitness: Scalars, directions: Sequence[Vector], sigma: Vector) -> Vector:
    """The gradient of `sigma`, from the same paper.

    A pair that did better than the mean of all, which for centred ranks is zero, widens the noise
    of those parameters that it moved most.
    """
    ranks = centered_ranks(fitness) / fitness.size
    return weighted_sum(ranks.sum(axis=1), (z * z - 1 for z in directions), sigma.size) * sigma


def weighted_sum(weights: Scalars, directions: Iterable[Vector], size: int) -> Vector:
    """Sum weighted directions, in index order and without BLAS, so that the bits never vary."""
    total = np.zeros(size, np.float32)
    term = np.empty_like(total)
    for weight, direction in zip(weights.astype(np.float32), directions, strict=True):
        if weight:
            total += np.multiply(direction, weight, out=term)
    return total


def sgd(search: SearchState, gradient: Vector, *, step_size: float, momentum: float) -> SearchState:
    """One step up the gradient's running mean."""
    velocity = _blend(search.optimizer.get("velocity"), gradient, momentum)
    parameters = search.parameters + np.float32(step_size) * velocity
    return SearchState(parameters, {"velocity": velocity}, search.updates + 1)


def adam(
    search: SearchState,
    gradient: Vector,
    *,
    step_size: float,
    momentum: float,
    beta2: float = 0.999,
    epsilon: float = 1e-8,
) -> SearchState:
    """One step up the gradient (Kingma and Ba, 2015); `momentum` is their beta 1."""
    updates = search.updates + 1
    mean = _blend(search.optimizer.get("mean"), gradient, momentum)
    square = _blend(search.optimizer.get("square"), gradient * gradient, beta2)
    unbiased_step = np.float32(step_size * (1 - beta2**updates) ** 0.5 / (1 - momentum**updates))
    parameters = search.parameters + unbiased_step * mean / (np.sqrt(square) + np.float32(epsilon))
    return SearchState(parameters, {"mean": mean, "square": square}, updates)


def clipup(
    search: SearchState, gradient: Vector, *, step_size: float, momentum: float, max_speed: float
) -> SearchState:
    """Momentum on the gradient's direction alone, with a speed limit (arXiv:2008.02387)."""
    velocity = (gradient.astype(np.float64) * (step_size / (norm(gradient) or 1))).astype(
        np.float32
    )
    if "velocity" in search.optimizer:
        velocity += np.float32(momentum) * search.optimizer["velocity"]
    if (speed := norm(velocity)) > max_speed:
        velocity *= np.float32(max_speed / speed)
    return SearchState(search.parameters + velocity, {"velocity": velocity}, search.updates + 1)


def norm(vector: NDArray[Any]) -> float:
    """The Euclidean norm, summed in float64."""
    return float(np.sqrt(np.square(vector, dtype=np.float64).sum()))


def _blend(average: Vector | None, value: Vector, keep: float) -> Vector:
    """A running mean that starts from zero."""
    fresh = np.float32(1 - keep) * value
    return fresh if average is None else np.float32(keep) * average + fresh
