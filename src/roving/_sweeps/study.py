"""What a sweep asks of Optuna: which point to try next, and whether a run may go on.

Optuna stores nothing here. Each study is rebuilt in memory from the sweep's history.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import optuna
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)
from optuna.trial import TrialState

from roving._sweeps.points import Distribution, Point, SearchSpace

_SUGGESTIONS = 20


class Tried(NamedTuple):
    """A point, and what has come of it so far."""

    point: Point
    has_ended: bool
    result: float | None
    """Only a point that ran to its end has one."""
    rungs: Sequence[float | None] = ()


def _study(
    lowest: bool,
    sampler: optuna.samplers.BaseSampler,
    pruner: optuna.pruners.BasePruner | None = None,
) -> optuna.Study:
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    direction: Literal["minimize", "maximize"] = "minimize" if lowest else "maximize"
    return optuna.create_study(direction=direction, sampler=sampler, pruner=pruner)


def _or_worst(value: float | None, lowest: bool) -> float:
    return value if value is not None else math.inf if lowest else -math.inf


class Asha:
    """Asynchronous successive halving (Li et al., 2020, arXiv:1810.05934).

    At each rung, a trial goes on if it is among the best one in `reduction` that have come so far.
    """

    def __init__(self, reduction: int, lowest: bool) -> None:
        pruner = optuna.pruners.SuccessiveHalvingPruner(1, reduction)
        self._study = _study(lowest, optuna.samplers.RandomSampler(0), pruner)
        self._reduction, self._lowest = reduction, lowest
        self._trials: dict[str, optuna.Trial] = {}

    def promotes(self, name: str, rung: int, value: float | None) -> bool:
        """Record a trial's value at its next rung, and say whether it may go on."""
        if name not in self._trials:
            self._trials[name] = self._study.ask()
        self._trials[name].report(_or_worst(value, self._lowest), self._reduction**rung)
        return not self._trials[name].should_prune()


def suggestions(space: SearchSpace, tried: Sequence[Tried], lowest: bool) -> Iterator[Point]:
    """Yield points that TPE expects to do well (Bergstra et al., 2011). Some may be repeats."""
    distributions = {key: _distribution(values) for key, values in space.items()}
    sampler = optuna.samplers.TPESampler(seed=len(tried), n_startup_trials=2)
    study = _study(lowest, sampler)
    for point, has_ended, result, rungs in tried:
        if (values := _values_of(point, space)) is None:
            continue
        # Optuna would ignore a failed trial, and so try its like again. A pruned one counts as bad.
        ended = TrialState.PRUNED if result is None else TrialState.COMPLETE
        trial = optuna.trial.create_trial(
            state=ended if has_ended else TrialState.RUNNING,
            value=result,
            params=values,
            distributions=distributions,
            intermediate_values={k: _or_worst(value, lowest) for k, value in enumerate(rungs)},
        )
        study.add_trial(trial)
    for _ in range(_SUGGESTIONS):
        chosen = study.ask(distributions).params
        yield {
            key: values.text(chosen[key]) if isinstance(values, Distribution) else chosen[key]
            for key, values in space.items()
        }


def _distribution(values: Sequence[object] | Distribution) -> BaseDistribution:
    if not isinstance(values, Distribution):
        return CategoricalDistribution([*dict.fromkeys(map(str, values))])
    if values.kind == "randint":
        return IntDistribution(int(values.low), int(values.high))
    return FloatDistribution(values.low, values.high, log=values.kind == "loguniform")


def _values_of(point: Point, space: SearchSpace) -> dict[str, object] | None:
    """Return a point as Optuna has it, or None if the space has been narrowed to leave it out."""
    found: dict[str, object] = {}
    for key, values in space.items():
        if isinstance(values, Distribution):
            found[key] = values.number(point[key])
        else:
            found[key] = point[key] if point[key] in map(str, values) else None
    return None if None in found.values() else found
