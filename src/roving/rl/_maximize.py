"""`rl.maximize`: the searches of `rl.train`, on any function of a vector."""

import hashlib
import os
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import ArrayLike
from threadpoolctl import threadpool_limits

from roving._errors import UsageError, unknown
from roving._runs.files import as_path, safe_name
from roving._runs.folder import RunFolder
from roving._runs.signals import DeferredSignals
from roving.rl._collect.workers import Workers, worker_count
from roving.rl._evolution.ascent import Ascent, Limits
from roving.rl._evolution.objective import Objective, prepare
from roving.rl._evolution.settings import ALGORITHMS, EvolutionSettings, SearchSettings, settle
from roving.rl._parsing import parse, parse_struct
from roving.rl._policy.spaces import Vector
from roving.rl._provenance import record_of, source_code
from roving.rl._settings import Saving, Seed
from roving.rl._training.loop import Callback

_ITERATIONS = 100
_OF_EPISODES = {*EvolutionSettings.__struct_fields__, "shaping"} - {
    *SearchSettings.__struct_fields__
}


@dataclass(frozen=True)
class Maximum:
    """A finished search."""

    x: Vector
    """The best of the points that the search stood at, in the shape of `start`."""
    fitness: float
    """The function's value there."""
    metrics: list[dict[str, Any]] = field(repr=False)
    """A row for each iteration, those of earlier attempts included."""
    path: Path | None


def maximize(
    function: Objective,
    start: ArrayLike,
    *,
    algorithm: str = "pgpe",
    workers: int | None = None,
    seed: int = 0,
    iterations: int | None = None,
    seconds: float | None = None,
    until: float | None = None,
    out: str | os.PathLike[str] | None = None,
    fresh: bool = False,
    callback: Callback | None = None,
    **settings: Any,
) -> Maximum:
    """Search for the `x` that makes `function(x)` greatest, calling it in parallel.

    Args:
        function: From a float32 array to one number. It may be called twice for the same point.
        start: The first `x`.
        algorithm: "pgpe", "es" or "ars".
        workers: By default, one a CPU. The result does not depend on it.
        iterations, seconds, until: End at the first iteration that reaches this count, this much
            time, or this fitness. By default, 100 iterations.
        out: A run folder, from which the same call resumes. By default, nothing is written.
        fresh: Replace the run in the folder.
        callback: Gets each iteration's metrics. It may return True to end the search.
        settings: Those of the search, as in `directions=64`.
    """
    for name, given in (("function", function), ("callback", callback or print)):
        if not callable(given):
            raise UsageError(f"{name} cannot be {given!r}. Give a function.")
    x = _as_point(start)
    search = _search_settings(algorithm, settings, x.size)
    limits = parse_struct(Limits, {"iterations": iterations, "seconds": seconds, "until": until})
    if limits == Limits():
        limits = Limits(iterations=_ITERATIONS)
    seed, fresh = parse("seed", seed, Seed), parse("fresh", fresh, bool)
    saving = parse_struct(Saving, settings)
    if out is None and (fresh or saving != Saving()):
        raise UsageError(
            "fresh, resume_anyway and the checkpoint settings need a run folder. Give one as out."
        )
    path = None if out is None else as_path("out", out)
    count = worker_count(workers, 2 * search.directions + 1, "calls", "directions")
    name = getattr(function, "__name__", type(function).__name__)

    with ExitStack() as stack:
        signals = stack.enter_context(DeferredSignals())
        folder = None
        if path:
            fixed = {k: v for k, v in msgspec.to_builtins(search).items() if k not in _OF_EPISODES}
            digest = hashlib.sha256(x.tobytes()).hexdigest()[:16]
            record = record_of(
                source_code(function),
                name=safe_name(path.absolute().name),
                algorithm=f"maximize {algorithm}",
                seed=seed,
                settings={**fixed, "function": name, "start": digest},
                budget=msgspec.to_builtins(limits),
            )
            folder = stack.enter_context(RunFolder(path, record, fresh=fresh))
        subject, setup = f"Function {name}", partial(prepare, function, x.shape)
        pool = Workers(count, setup, signals.check, subject=subject, sent=subject)
        stack.enter_context(pool)
        stack.enter_context(threadpool_limits(1))
        ascent = Ascent(x.ravel(), search, seed, pool, folder, saving, limits)
        best, fitness, _ = ascent.run(callback, signals.check)
        return Maximum(best.reshape(x.shape).copy(), fitness, ascent.metrics, path)


def _as_point(start: ArrayLike) -> Vector:
    try:
        with np.errstate(over="ignore"):
            x = np.array(np.asarray(start), np.float32)
    except (TypeError, ValueError, RuntimeError) as error:
        raise UsageError(f"start must be an array of numbers: {error}") from None
    if not x.ndim or not x.size or not np.isfinite(x).all():
        raise UsageError("start must be an array of finite numbers, such as numpy.zeros(10).")
    return x


def _search_settings(algorithm: str, given: Mapping[str, object], size: int) -> SearchSettings:
    if str(algorithm) not in ALGORITHMS:
        raise unknown("algorithm", str(algorithm), ALGORITHMS)
    kind = ALGORITHMS[algorithm]
    known = {*kind.__struct_fields__, *Saving.__struct_fields__} - _OF_EPISODES
    for key in given.keys() - known:
        raise unknown(f"{algorithm} setting", key, {*known, "iterations", "seconds", "until"})
    # Decay would move the maximum.
    defaults = {"weight_decay": 0}
    return settle(parse_struct(kind, {**defaults, **given}), size, given, defaults)
