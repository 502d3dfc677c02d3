"""Measure Roving and its peers in turn, and state the outcome as ratios.

Absolute speeds drift by a third on a shared machine. Within a round the contenders run back to
back, so the ratio of each round is taken first and the median of those ratios is the figure.
"""

import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import median

OURS = "roving"
TIMES = ("s", "ms", "µs", "ns")


@dataclass(frozen=True)
class Figure:
    """One line of the report: the median of `samples`, held against a target if it has one."""

    name: str
    samples: Sequence[float]
    unit: str = ""
    at_least: float | None = None
    at_most: float | None = None
    detail: str = ""

    @property
    def value(self) -> float:
        return median(self.samples)

    @property
    def met(self) -> bool:
        high_enough = self.at_least is None or self.value >= self.at_least
        return high_enough and (self.at_most is None or self.value <= self.at_most)


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def by_seed(seeds: Sequence[int], values: Sequence[float]) -> str:
    return "; ".join(f"seed {n}: {number(value)}" for n, value in zip(seeds, values, strict=True))


def in_turn(contenders: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, list[float]]:
    """Each contender's measurements. The order flips each round, so drift favours no one."""
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for index in range(rounds):
        for name in reversed(list(contenders)) if index % 2 else contenders:
            samples[name].append(contenders[name]())
    return samples


def medians(samples: Mapping[str, Sequence[float]], unit: str) -> str:
    return ", ".join(
        f"{name} {number(median(row))} {unit}".rstrip() for name, row in samples.items()
    )


def compare(
    name: str,
    unit: str,
    contenders: Mapping[str, Callable[[], float]],
    *,
    at_least: Mapping[str, float] | None = None,
    at_most: Mapping[str, float] | None = None,
    rounds: int = 5,
) -> Iterator[Figure]:
    """The ratio of the contender named "roving" to each other one. Targets are keyed by peer."""
    samples = in_turn(contenders, rounds)
    for peer, theirs in samples.items():
        if peer != OURS:
            yield Figure(
                name,
                [ours / their for ours, their in zip(samples[OURS], theirs, strict=True)],
                f"x the {'time' if unit in TIMES else 'speed'} of {peer}",
                at_least=(at_least or {}).get(peer),
                at_most=(at_most or {}).get(peer),
                detail=medians({OURS: samples[OURS], peer: theirs}, unit),
            )


def python_of(venv: str | None) -> str:
    """The interpreter in a venv that `make bench` keeps beside the usual one, or else this one."""
    return (
        f"{os.environ.get('BENCHMARKS_VENV', '.venv')}-{venv}/bin/python"
        if venv
        else sys.executable
    )


def apart(module: str, *arguments: object, python: str = sys.executable) -> Callable[[], float]:
    """A measurement in a fresh interpreter: `python -m module`, whose last line is the number."""

    def measure() -> float:
        command = [python, "-m", module, *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True, timeout=900)
        if done.returncode:
            raise RuntimeError(f"{' '.join(command)} failed:\n{done.stderr}")
        return float(json.loads(done.stdout.splitlines()[-1]))

    return measure
