"""Choosing the kind of sweep that the options ask for, and refusing those that do not combine."""

import math
from collections.abc import Mapping
from typing import Any

from roving._errors import UsageError, unknown
from roving._sweeps import points
from roving._sweeps.points import Point, SearchSpace
from roving._sweeps.population import Population
from roving._sweeps.results import Ranking
from roving._sweeps.search import Method, Search
from roving._sweeps.sweep import Sweep

_SCHEDULER_OF = {"grace": "asha", "step_key": "asha", "interval": "pbt"}


def sweep_of(
    command: list[str],
    source: SearchSpace | list[Point],
    samples: int | None,
    on: str | None,
    options: Mapping[str, Any],
    ranking: Ranking,
    method: Method,
) -> Sweep:
    """Make the sweep of `command` over `source`, with these launch options."""
    _refuse_what_would_do_nothing(ranking, method)
    if method.search and not (isinstance(source, dict) and samples):
        raise UsageError(
            "--search tpe chooses the points itself. Give each parameter's values, as with "
            "--grid 'lr=loguniform(1e-5,1e-2)', and how many points to try with --samples N."
        )
    if method.scheduler == "pbt" and method.search:
        raise UsageError("--scheduler pbt chooses new points by changing good ones. Drop --search.")
    if method.scheduler == "pbt" and ranking.over:
        raise UsageError("The copies of --scheduler pbt are not repeats of a setting. Drop --over.")
    if not (method.search or method.scheduler):
        return Sweep(command, points.choose(source, samples, ranking.over), on, options, ranking)
    kind = Population if method.scheduler == "pbt" else Search
    return kind(command, source, samples, on, options, ranking, method)


def _refuse_what_would_do_nothing(ranking: Ranking, method: Method) -> None:
    if method.search not in (None, "tpe"):
        raise unknown("--search", method.search or "", ["tpe"])
    if method.scheduler not in (None, "asha", "pbt"):
        raise unknown("--scheduler", method.scheduler or "", ["asha", "pbt"])
    if ranking.lowest and not ranking.metric:
        raise UsageError("--lowest needs a --metric to rank by.")
    if (method.search or method.scheduler) and not ranking.metric:
        option = f"--search {method.search}" if method.search else f"--scheduler {method.scheduler}"
        raise UsageError(
            f"{option} needs a --metric to judge by, such as a training's return_mean."
        )
    for key, scheduler in _SCHEDULER_OF.items():
        option, value = f"--{key.replace('_', '-')}", getattr(method, key)
        if value is not None and method.scheduler != scheduler:
            raise UsageError(f"{option} has a meaning only with --scheduler {scheduler}.")
        if isinstance(value, int | float) and not 0 < value < math.inf:
            raise UsageError(f"{option} is {value:g}. Give a number of steps above 0.")
