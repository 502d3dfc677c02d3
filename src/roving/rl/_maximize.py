"""`rl.maximize`: the searches of `rl.train`, on any function of a vector."""

import hashlib
import math
import os
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Unpack, overload

import msgspec
import numpy as np
from numpy.typing import ArrayLike
from threadpoolctl import threadpool_limits

from roving import RovingError, UsageError
from roving.rl._algorithms import ALGORITHMS, load
from roving.rl._algorithms.evolution import EvolutionAlgorithm
from roving.rl._algorithms.evolution_search import (
    EvolutionSettings,
    perturbation_scale,
    restore_search,
    save_search,
    search_metrics,
)
from roving.rl._collect.objective import Objective, Perturbation, fingerprints, measure, prepare
from roving.rl._collect.workers import Workers, split_range, worker_count
from roving.rl._configure import find_algorithm
from roving.rl._envs.fingerprint import Fingerprint, compare, source_code
from roving.rl._keywords import MaximizeSettings
from roving.rl._math.arrays import Vector
from roving.rl._math.randomness import NoiseTable, Stream, seeds
from roving.rl._math.search import Scalars, SearchState
from roving.rl._settings import Count, Given, Positive, Saving, Seed
from roving.rl._training.loop import Callback, Loop, Row, RunKeywords, record_of, refuse_to_resume
from roving.runs import Checkpoint, DeferredSignals, RunFolder, as_path, notice, safe_name
from roving.settings import parse, parse_struct, unknown

Search = EvolutionAlgorithm[Any]

_ITERATIONS = 100


@dataclass(frozen=True)
class Maximum:
    """A finished search, as `rl.maximize` returns it."""

    x: Vector
    """The best of the points that the search stood at, in the shape of `start`."""
    fitness: float
    """The function's value there, from a new call, so that a lucky one does not inflate it."""
    metrics: list[dict[str, Any]] = field(repr=False)
    """A row for each iteration, those of earlier attempts included."""
    path: Path | None
    """The run folder, if `out` was given."""


class _Keywords(MaximizeSettings, RunKeywords, total=False):
    algorithm: str
    iterations: int | None
    callback: Callback | None


@overload
def maximize(function: Objective, start: ArrayLike, **keywords: Unpack[_Keywords]) -> Maximum: ...
@overload
def maximize(
    function: Objective, start: ArrayLike, *, algorithm: type[Search], **keywords: Any
) -> Maximum: ...
def maximize(
    function: Objective,
    start: ArrayLike,
    *,
    algorithm: str | type[EvolutionAlgorithm[Any]] = "pgpe",
    workers: int | str | None = None,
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

    The search ends at the first iteration that reaches `iterations`, `seconds` or `until`. With
    none of them, it takes 100 iterations. An exception from `function` ends it too, and is raised.

    Args:
        function: Takes a float32 array shaped like `start`, and returns one number. It may be
            called twice for the same point. Both sides of a direction get the same seed in
            `random`, NumPy and PyTorch. A point that gives NaN is left out with its mirror image.
            `-inf` ranks last, and so marks a point as out of bounds, though "ars" leaves it out.
        start: The first `x`.
        algorithm: "pgpe", "es" or "ars"; or a subclass of `EvolutionAlgorithm`.
        workers: How many workers to start, or a range such as "0:64" for an elastic pool. By
            default, there is one for each CPU. The result does not depend on it.
        seed: Decides every random number of the search.
        iterations: The iterations to search for.
        seconds: The time to search for.
        until: The fitness at which to end.
        out: A run folder, from which the same call resumes. By default, nothing is written.
        fresh: Replace the run in the folder, and do not resume it.
        callback: Gets each iteration's metrics as a dict. It may return True to end the search.
        **settings: The settings of the search, as in `directions=64`, and those for checkpoints.
            `weight_decay` is 0 by default.

    Returns:
        The best point, its fitness, and the metrics.

    Raises:
        UsageError: If an argument or a setting is wrong, the function does not return one number,
            or the folder holds the run of another function.
        RovingError: If the function gives NaN for a whole iteration, or an update overflows.

    Example:
        ::

            best = rl.maximize(lambda x: -((x - 3) ** 2).sum(), numpy.zeros(10), iterations=200)
            print(best.x, best.fitness)
    """
    for name, given in (("function", function), ("callback", callback or print)):
        if not callable(given):
            raise UsageError(f"{name} cannot be {given!r}. Give a function.")
    x = _as_point(start)
    algorithm, algorithm_class = _find_search(algorithm)
    search = _search_settings(algorithm, algorithm_class, settings, x.size)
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
    least, most = split_range(workers)
    count = worker_count(most, 2 * search.directions + 1, "calls", "directions")
    name = getattr(function, "__name__", type(function).__name__)

    with ExitStack() as stack:
        signals = stack.enter_context(DeferredSignals())
        folder = None
        if path:
            names = algorithm_class.search_settings()
            fixed = {k: v for k, v in msgspec.to_builtins(search).items() if k in names}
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
        pool = Workers(
            count, setup, signals.check, subject=subject, sent=subject, min_workers=least
        )
        stack.enter_context(pool)
        stack.enter_context(threadpool_limits(1))
        loop = _SearchLoop(algorithm_class, x.ravel(), search, seed, pool, folder, saving, limits)
        best, fitness, _ = loop.run(callback, signals.check)
        return Maximum(best.reshape(x.shape).copy(), fitness, loop.metrics, path)


def _as_point(start: ArrayLike) -> Vector:
    try:
        with np.errstate(over="ignore"):
            x = np.array(np.asarray(start), np.float32)
    except (TypeError, ValueError, RuntimeError) as error:
        raise UsageError(f"start must be an array of numbers: {error}") from None
    if not x.ndim or not x.size or not np.isfinite(x).all():
        raise UsageError("start must be an array of finite numbers, such as numpy.zeros(10).")
    return x


def _find_search(given: object) -> tuple[str, type[Search]]:
    if isinstance(given, type) or ":" in str(given) or str(given) in ALGORITHMS:
        name, found = find_algorithm(given)
        if issubclass(found, EvolutionAlgorithm):
            return name, found
    searches = [name for name in ALGORITHMS if issubclass(load(name), EvolutionAlgorithm)]
    raise unknown("algorithm", str(given), searches)


def _search_settings(
    name: str, algorithm: type[Search], given: Given, size: int
) -> EvolutionSettings:
    known = {*algorithm.search_settings(), *Saving.__struct_fields__}
    if strange := [key for key in given if key not in known]:
        raise unknown(f"{name} setting", strange[0], {*known, *Limits.__struct_fields__})
    # Decay would move the maximum.
    defaults = {"weight_decay": 0}
    asked = parse_struct(algorithm.Settings, {**defaults, **given})
    settings: EvolutionSettings = algorithm.resolve_settings(asked, size, given, defaults)
    return settings


class Limits(msgspec.Struct, frozen=True, kw_only=True):
    """A search ends at the first iteration that reaches any of these."""

    iterations: Count | None = None
    seconds: Positive | None = None
    until: float | None = None


class Best(NamedTuple):
    """The best point so far, and the seed that it was measured with."""

    x: Vector
    fitness: float
    seed: int

    def or_better(self, x: Vector, fitness: float, point: Perturbation) -> "Best":
        return Best(x, fitness, point.seed) if fitness >= self.fitness else self


class Progress(NamedTuple):
    """A search's progress, which is all that its checkpoint holds."""

    iteration: int
    seconds: float
    search: SearchState
    best: Best


class _SearchLoop(Loop[Progress]):
    """The iterations of `rl.maximize`."""

    def __init__(
        self,
        algorithm: type[Search],
        start: Vector,
        settings: EvolutionSettings,
        seed: int,
        workers: Workers,
        folder: RunFolder | None,
        saving: Saving,
        limits: Limits,
    ) -> None:
        self._algorithm = algorithm
        self._settings, self._seed, self._workers = settings, seed, workers
        self._folder, self._saving, self._limits = folder, saving, limits
        self._noise = NoiseTable(seed, start.size)
        self._shared_noise = workers.share(self._noise)
        self.metrics: list[Row] = folder.metrics() if folder else []
        self._now = Progress(
            0, 0.0, algorithm.start_search(settings, start), Best(start, -math.inf, 0)
        )
        self._fingerprint = self._identify(folder, start) if folder else None
        if folder and folder.resumed:
            self._now = self._restore(folder.resumed)
            if self._fingerprint == Fingerprint.stored_in(folder.resumed.facts):
                self._saved = self._now

    def run(self, callback: Callback | None, check_stop: Callable[[], None]) -> Best:
        self._run_loop(self._now.seconds, self._saving.checkpoint_seconds, callback, check_stop)
        # The last point gets its chance now, as the next iteration would have given it.
        iteration, _, search, best = self._now
        (fitness,) = self._measure(search, [last := self._unperturbed(iteration + 1)])
        best = best.or_better(search.parameters, float(fitness), last)
        best = self._measured_again(best.x, *seeds(self._seed, Stream.REPORT, 0, 1))
        if self._folder:
            self._folder.update(result={"iteration": iteration, "fitness": _finite(best.fitness)})
        return best

    def _identify(self, folder: RunFolder, start: Vector) -> Fingerprint:
        """Take the function's fingerprint, and refuse another function than the folder's."""
        stored = Fingerprint.stored_in(folder.resumed.facts) if folder.resumed else None
        take = partial(fingerprints, start)
        now, changes = compare(stored, lambda rounds: self._workers.map(take, [rounds])[0])
        if changes and not self._saving.resume_anyway and self.metrics:
            raise refuse_to_resume(folder, "function", changes)
        return now

    def _advance(self, clock: Callable[[], float]) -> Row:
        _, _, search, best = self._now
        iteration, count = self._now.iteration + 1, self._settings.directions
        directions = seeds(self._seed, Stream.DIRECTIONS, iteration, count)
        starts = seeds(self._seed, Stream.TRAINING, iteration, count)
        distance = perturbation_scale(self._settings, search)
        points = [
            Perturbation(start, direction, sign * distance)
            for start, direction in zip(starts, directions, strict=True)
            for sign in (1, -1)
        ]
        values = self._measure(search, [here := self._unperturbed(iteration), *points])
        fitness, pairs = float(values[0]), values[1:].reshape(count, 2)
        whole = self._usable(pairs, iteration)
        vectors = [self._noise[directions[index]] for index in np.flatnonzero(whole)]
        moved, _ = self._algorithm.update(self._settings, search, vectors, pairs[whole])
        best = best.or_better(search.parameters, fitness, here)
        finite = pairs[np.isfinite(pairs)]
        row = {
            "iteration": iteration,
            "steps": iteration * len(values),
            "seconds": (seconds := clock()),
            "fitness": _finite(fitness),
            "fitness_mean": _finite(finite.mean()) if finite.size else None,
            "fitness_max": float(finite.max()) if finite.size else None,
            "workers": self._workers.count,
            **search_metrics(moved, search),
        }
        if self._folder:
            self._folder.append_metrics(row)
        self._now = Progress(iteration, seconds, moved, best)
        self.metrics.append(row)
        return row

    def _add_metrics(self, line: Row) -> None:
        assert self._folder
        self._folder.append_metrics(line)
        self.metrics[-1] = self.metrics[-1] | line

    def _usable(self, pairs: Scalars, iteration: int) -> Any:
        """Mark the pairs that the algorithm can learn from, and warn of the others."""
        ranked = self._algorithm.takes_infinity
        whole = (~np.isnan(pairs) if ranked else np.isfinite(pairs)).all(axis=1)
        fault = "NaN" if ranked else "NaN or infinity"
        if not whole.any():
            raise RovingError(
                f"The function gave {fault} in every pair of points in iteration {iteration}. "
                "To mark a point as out of bounds, return -inf, with es or pgpe."
            )
        if not np.isfinite(pairs).any():
            notice("The function gave no finite value in a whole iteration. Try a lower noise_std.")
        if not whole.all():
            notice(
                f"The function gave {fault}. Such points are left out, with their mirror images."
            )
        return whole

    def _unperturbed(self, iteration: int) -> Perturbation:
        return Perturbation(*seeds(self._seed, Stream.EVALUATION, iteration, 1))

    def _measure(self, search: SearchState, points: list[Perturbation]) -> Scalars:
        shared = self._workers.share((search.parameters, search.sigma))
        return np.array(self._workers.map(partial(measure, shared, self._shared_noise), points))

    def _is_done(self) -> bool:
        limits, (iteration, seconds, _, best) = self._limits, self._now
        return (
            (limits.iterations is not None and iteration >= limits.iterations)
            or (limits.seconds is not None and seconds >= limits.seconds)
            or (limits.until is not None and best.fitness >= limits.until)
        )

    def _write_checkpoint(self) -> None:
        if self._folder is None:
            return
        iteration, seconds, search, best = self._now
        learnt = save_search(search)
        tensors = {"x": search.parameters, "best.x": best.x, **learnt.tensors}
        facts = {**learnt.facts, "seconds": seconds, "best_seed": best.seed}
        facts["fingerprint"] = msgspec.to_builtins(self._fingerprint)
        checkpoint = Checkpoint(tensors, facts)
        self._folder.save_checkpoint(iteration, checkpoint, keep=self._saving.keep_checkpoints)

    def _restore(self, checkpoint: Checkpoint) -> Progress:
        tensors, facts = checkpoint.tensors, checkpoint.facts
        search = restore_search(checkpoint, tensors["x"])
        # The function may have been edited.
        best = self._measured_again(tensors["best.x"], facts["best_seed"])
        return Progress(facts["iteration"], facts["seconds"], search, best)

    def _measured_again(self, x: Vector, seed: int) -> Best:
        (fitness,) = self._measure(SearchState(x, {}, 0), [point := Perturbation(seed)])
        return Best(x, -math.inf, seed).or_better(x, float(fitness), point)


def _finite(value: float) -> float | None:
    """Replace NaN and infinity, which JSON lacks, by None."""
    return float(value) if math.isfinite(value) else None
