"""The workers' side of `rl.maximize`: the user's function, called at points that seeds name."""

import math
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from roving import UsageError
from roving.rl._envs.fingerprint import PLAY_SECONDS, Fingerprint, Values
from roving.rl._math.arrays import Vector
from roving.rl._math.randomness import NoiseTable, seed_globals

Objective = Callable[[Vector], Any]

_FINGERPRINT_DISTANCES = 0.02, -0.1


class Perturbation(NamedTuple):
    """A point to try: the search's parameters, moved by `distance * noise[direction]`."""

    seed: int
    direction: int = 0
    distance: float = 0.0


_objective: Objective
_shape: tuple[int, ...]


def prepare(objective: Objective, shape: tuple[int, ...]) -> None:
    """Give this worker the function, and the shape of its argument."""
    global _objective, _shape
    _objective, _shape = objective, shape


def measure(
    distribution: tuple[Vector, Vector | None], noise: NoiseTable, points: list[Perturbation]
) -> list[float]:
    """Call the function at each of `points`. `distribution` is the parameters and any sigma."""
    parameters, sigma = distribution
    return [
        _call(parameters + np.float32(distance) * noise.scaled(direction, sigma), seed)
        for seed, direction, distance in points
    ]


def fingerprints(start: Vector, batch: list[int]) -> list[Fingerprint]:
    """Take the function's fingerprint, once for each number of rounds in `batch`."""
    return [Fingerprint.of_rounds([_fingerprint(start) for _ in range(n)]) for n in batch]


def _fingerprint(start: Vector) -> Fingerprint:
    values = Values()
    values.add("function", _objective)
    outputs: dict[str, list[float]] = {}
    deadline = time.monotonic() + PLAY_SECONDS
    # Not at the start itself, which is often zeros, where many functions agree.
    for index, distance in enumerate(_FINGERPRINT_DISTANCES):
        offset = distance * np.cos(np.arange(start.size) + index)
        with suppress(Exception):  # The search reports it, if it comes there.
            if math.isfinite(value := _call((start + offset).astype(np.float32), index)):
                outputs[f"values at {distance} from the start"] = [value]
        if time.monotonic() > deadline:
            break
    return Fingerprint(values.found, outputs)


def _call(x: Vector, seed: int) -> float:
    seed_globals(seed)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seed)
    value = _as_number(_objective(x.reshape(_shape).copy()))
    # The function may have imported PyTorch just now, too late for the seed.
    return _call(x, seed) if not torch and sys.modules.get("torch") else value


def _as_number(value: Any) -> float:
    try:
        if isinstance(value, str | bytes):
            raise TypeError
        return float(value.item() if hasattr(value, "item") else value)
    except (TypeError, ValueError, RuntimeError):
        shape = f" of shape {value.shape}" if hasattr(value, "shape") else ""
        kind = f"{type(value).__name__}{shape}"
        raise UsageError(f"The function to maximize must return one number, not {kind}.") from None
