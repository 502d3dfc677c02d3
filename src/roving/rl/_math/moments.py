"""Running statistics of observations, for normalising them."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray


class Moments(NamedTuple):
    """The count, the mean and the sum of squared deviations of some vectors."""

    samples: int
    mean: NDArray[np.float64]
    squared_deviations: NDArray[np.float64]

    @classmethod
    def empty(cls, size: int) -> Self:
        return cls(0, np.zeros(size), np.zeros(size))

    @classmethod
    def of(cls, rows: NDArray[Any]) -> Self:
        """Compute the moments of an array of shape (samples, size)."""
        deviations = rows.astype(np.float64)
        mean = deviations.sum(axis=0) / len(rows)
        deviations -= mean
        return cls(len(rows), mean, np.square(deviations, out=deviations).sum(axis=0))

    @classmethod
    def from_tensors(cls, samples: int, tensors: Mapping[str, NDArray[Any]], prefix: str) -> Self:
        return cls(samples, tensors[f"{prefix}.mean"], tensors[f"{prefix}.squared_deviations"])

    def tensors(self, prefix: str) -> dict[str, NDArray[Any]]:
        """Name the arrays for a checkpoint. `from_tensors` reads them back."""
        return {
            f"{prefix}.mean": self.mean,
            f"{prefix}.squared_deviations": self.squared_deviations,
        }

    def merge(self, other: "Moments") -> "Moments":
        """The moments of both samples (Chan, Golub and LeVeque, 1979).

        Rounding depends on the order of merges, so callers keep to a fixed one.
        """
        if not self.samples:
            return other
        samples = self.samples + other.samples
        shift = other.mean - self.mean
        between = np.square(shift) * (self.samples * other.samples / samples)
        return Moments(
            samples,
            self.mean + shift * (other.samples / samples),
            self.squared_deviations + other.squared_deviations + between,
        )

    def normaliser(self, min_std: float) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """`mean` and `scale` for `(observation - mean) * scale`; before any sample, 0 and 1."""
        std = np.ones_like(self.mean)
        if self.samples:
            std = np.maximum(np.sqrt(self.squared_deviations / self.samples), min_std)
        return self.mean.astype(np.float32), (1 / std).astype(np.float32)
