"""The mathematics of evolution: from the fitness of mirrored pairs to the next parameters.

Nothing here knows of environments. `fitness` has shape (directions, 2): the value at
`parameters + noise_std * direction`, then at `parameters - noise_std * direction`. In `pgpe`,
each parameter has a `noise_std` of its own, which is learnt: together they are the `spread`.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from roving._errors import RovingError
from roving._runs.checkpoints import Checkpoint
from roving.rl._evolution.settings import ArsSettings, EsSettings, PgpeSettings, SearchSettings
from roving.rl._policy.spaces import Vector

Scalars = NDArray[np.float64]


class Search(NamedTuple):
    parameters: Vector
    optimizer: Mapping[str, Vector]
    updates: int
    spread: Vector | None = None

    @classmethod
    def start(cls, parameters: Vector, settings: SearchSettings) -> "Search":
        learns_spread = isinstance(settings, PgpeSettings)
        spread = np.full_like(parameters, settings.noise_std) if learns_spread else None
        return cls(parameters, {}, 0, spread)

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint, parameters: Vector) -> "Search":
        optimizer = {
            name.removeprefix("optimizer."): vector
            for name, vector in checkpoint.tensors.items()
            if name.startswith("optimizer.")
        }
        spread = checkpoint.tensors.get("noise_std")
        return cls(parameters, optimizer, checkpoint.facts["updates"], spread)

    def to_checkpoint(self) -> Checkpoint:
        """All but the parameters."""
        tensors = {f"optimizer.{name}": vector for name, vector in self.optimizer.items()}
        if self.spread is not None:
            tensors["noise_std"] = self.spread
        return Checkpoint(tensors, {"updates": self.updates})

    def distance(self, settings: SearchSettings) -> float:
        """How far a trial lies along its direction, once that is scaled by any `spread`."""
        return settings.noise_std if self.spread is None else 1.0

    def metrics(self, earlier: "Search") -> dict[str, float]:
        parameters = self.parameters.astype(np.float64)
        metrics = {
            "parameter_norm": norm(parameters),
            "update_norm": norm(parameters - earlier.parameters),
        }
        if self.spread is not None:
            metrics["noise_std_mean"] = float(self.spread.mean(dtype=np.float64))
        return metrics


class Slope(NamedTuple):
    parameters: Vector
    spread: Vector | None = None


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


def pgpe_slope(fitness: Scalars, directions: Sequence[Vector], spread: Vector) -> Slope:
    """Sehnke et al., 2010, with symmetric sampling, on ranks.

    A pair's difference moves the parameters. Its mean, over the mean of all, which for centred
    ranks is zero, widens the noise of those parameters that the pair moved most.
    """
    ranks = centered_ranks(fitness) / fitness.size
    along = weighted_sum(ranks[:, 0] - ranks[:, 1], directions, spread.size)
    wider = weighted_sum(ranks.sum(axis=1), (z * z - 1 for z in directions), spread.size)
    return Slope(along * spread, wider * spread)


def weighted_sum(weights: Scalars, directions: Iterable[Vector], size: int) -> Vector:
    """Summed in index order and without BLAS, so that the bits are always the same."""
    total = np.zeros(size, np.float32)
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


def adam(
    search: Search,
    gradient: Vector,
    *,
    step_size: float,
    momentum: float,
    beta2: float = 0.999,
    epsilon: float = 1e-8,
) -> Search:
    """One step up the gradient (Kingma and Ba, 2015); `momentum` is their beta 1."""
    updates = search.updates + 1
    mean = _blend(search.optimizer.get("mean"), gradient, momentum)
    square = _blend(search.optimizer.get("square"), gradient * gradient, beta2)
    unbiased_step = np.float32(step_size * (1 - beta2**updates) ** 0.5 / (1 - momentum**updates))
    parameters = search.parameters + unbiased_step * mean / (np.sqrt(square) + np.float32(epsilon))
    return Search(parameters, {"mean": mean, "square": square}, updates)


def clipup(
    search: Search, gradient: Vector, *, step_size: float, momentum: float, max_speed: float
) -> Search:
    """Momentum on the gradient's direction alone, with a speed limit (arXiv:2008.02387)."""
    velocity = (gradient.astype(np.float64) * (step_size / (norm(gradient) or 1))).astype(
        np.float32
    )
    if "velocity" in search.optimizer:
        velocity += np.float32(momentum) * search.optimizer["velocity"]
    if (speed := norm(velocity)) > max_speed:
        velocity *= np.float32(max_speed / speed)
    return Search(search.parameters + velocity, {"velocity": velocity}, search.updates + 1)


def estimate(
    search: Search, settings: SearchSettings, directions: Sequence[Vector], fitness: Scalars
) -> Slope:
    if search.spread is not None:
        return pgpe_slope(fitness, directions, search.spread)
    if isinstance(settings, ArsSettings):
        weights = ars_weights(fitness, settings.best_directions)
    elif isinstance(settings, EsSettings) and settings.shaping == "sign":
        weights = (fitness[:, 0] - fitness[:, 1]) / fitness.size
    else:
        weights = es_weights(fitness)
    return Slope(weighted_sum(weights, directions, search.parameters.size))


def climb(search: Search, settings: SearchSettings, slope: Slope) -> Search:
    gradient = slope.parameters - np.float32(settings.weight_decay) * search.parameters
    optimizers: dict[str, tuple[Any, dict[str, float]]] = {
        "sgd": (sgd, {}),
        "adam": (adam, {"beta2": settings.adam_beta2, "epsilon": settings.adam_epsilon}),
        "clipup": (clipup, {"max_speed": settings.longest_step}),
    }
    optimizer, more = optimizers[settings.optimizer]
    moved: Search = optimizer(
        search, gradient, step_size=settings.step_size, momentum=settings.momentum, **more
    )
    if search.spread is None or slope.spread is None:
        return moved
    assert isinstance(settings, PgpeSettings)
    most = np.float32(settings.noise_std_max_change) * search.spread
    change = np.clip(np.float32(settings.noise_std_step) * slope.spread, -most, most)
    return moved._replace(spread=search.spread + change)


def advance(
    search: Search, settings: SearchSettings, directions: Sequence[Vector], fitness: Scalars
) -> tuple[Search, Slope]:
    with np.errstate(over="ignore", invalid="ignore"):
        slope = estimate(search, settings, directions, fitness)
        moved = climb(search, settings, slope)
    if not np.isfinite(moved.parameters).all():
        raise RovingError(
            f"Update {moved.updates} overflowed and was discarded "
            f"(step_size={settings.step_size}, weight_decay={settings.weight_decay}). "
            "Train again with smaller values and --fresh."
        )
    return moved, slope


def norm(vector: NDArray[Any]) -> float:
    return float(np.sqrt(np.square(vector, dtype=np.float64).sum()))


def _blend(average: Vector | None, value: Vector, keep: float) -> Vector:
    """A running mean that starts from zero."""
    fresh = np.float32(1 - keep) * value
    return fresh if average is None else np.float32(keep) * average + fresh
