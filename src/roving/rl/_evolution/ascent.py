"""The iterations of `rl.maximize`."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import msgspec
import numpy as np

from roving._errors import RovingError
from roving._messages import notice
from roving._runs.checkpoints import Checkpoint
from roving._runs.folder import RunFolder
from roving.rl._collect.workers import Workers
from roving.rl._envs.fingerprint import Fingerprint, compare, refuse_to_resume
from roving.rl._evolution.objective import Point, fingerprints, measure
from roving.rl._evolution.settings import ArsSettings, SearchSettings
from roving.rl._math.randomness import NoiseTable, Stream, seeds
from roving.rl._math.search import Scalars, Search, advance
from roving.rl._policy.spaces import Vector
from roving.rl._settings import Count, Positive, Saving
from roving.rl._training.loop import Callback, Loop, Row


class Limits(msgspec.Struct, frozen=True, kw_only=True):
    iterations: Count | None = None
    seconds: Positive | None = None
    until: float | None = None


class Best(NamedTuple):
    x: Vector
    fitness: float
    seed: int

    def or_better(self, x: Vector, fitness: float, point: Point) -> "Best":
        return Best(x, fitness, point.seed) if fitness >= self.fitness else self


class Progress(NamedTuple):
    iteration: int
    seconds: float
    search: Search
    best: Best


class Ascent(Loop[Progress]):
    def __init__(
        self,
        start: Vector,
        settings: SearchSettings,
        seed: int,
        workers: Workers,
        folder: RunFolder | None,
        saving: Saving,
        limits: Limits,
    ) -> None:
        self._settings, self._seed, self._workers = settings, seed, workers
        self._folder, self._saving, self._limits = folder, saving, limits
        self._noise = NoiseTable(seed, start.size)
        self._shared_noise = workers.share(self._noise)
        self.metrics: list[Row] = folder.metrics() if folder else []
        self._now = Progress(0, 0.0, Search.start(start, settings), Best(start, -math.inf, 0))
        self._fingerprint = self._identify(folder, start) if folder else None
        if folder and folder.resumed:
            self._now = self._restore(folder.resumed)
            if self._fingerprint == Fingerprint.stored_in(folder.resumed):
                self._saved = self._now

    def run(self, callback: Callback | None, check_stop: Callable[[], None]) -> Best:
        self._go_round(self._now.seconds, self._saving.checkpoint_seconds, callback, check_stop)
        # The last point gets its chance now, as the next iteration would have given it.
        iteration, _, search, best = self._now
        (fitness,) = self._measure(search, [last := self._centre(iteration + 1)])
        best = best.or_better(search.parameters, float(fitness), last)
        if self._folder:
            self._folder.update(result={"iteration": iteration, "fitness": _finite(best.fitness)})
        return best

    def _identify(self, folder: RunFolder, start: Vector) -> Fingerprint:
        """The function's fingerprint. Another function than the folder's is refused."""
        stored = Fingerprint.stored_in(folder.resumed) if folder.resumed else None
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
        distance = search.distance(self._settings)
        points = [
            Point(start, direction, sign * distance)
            for start, direction in zip(starts, directions, strict=True)
            for sign in (1, -1)
        ]
        values = self._measure(search, [here := self._centre(iteration), *points])
        centre, pairs = float(values[0]), values[1:].reshape(count, 2)
        whole = self._usable(pairs, iteration)
        vectors = [self._noise[directions[index]] for index in np.flatnonzero(whole)]
        moved, _ = advance(search, self._settings, vectors, pairs[whole])
        best = best.or_better(search.parameters, centre, here)
        finite = pairs[np.isfinite(pairs)]
        row = {
            "iteration": iteration,
            "steps": iteration * len(values),
            "seconds": (seconds := clock()),
            "fitness": _finite(centre),
            "fitness_mean": _finite(finite.mean()) if finite.size else None,
            "fitness_max": float(finite.max()) if finite.size else None,
            "workers": self._workers.count,
            **moved.metrics(search),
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
        """Ranks can take an infinity, so it may mark a point as out of bounds. `ars` cannot."""
        ranked = not isinstance(self._settings, ArsSettings)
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

    def _centre(self, iteration: int) -> Point:
        return Point(*seeds(self._seed, Stream.EVALUATION, iteration, 1))

    def _measure(self, search: Search, points: list[Point]) -> Scalars:
        centre = self._workers.share((search.parameters, search.spread))
        return np.array(self._workers.map(partial(measure, centre, self._shared_noise), points))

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
        learnt = search.to_checkpoint()
        tensors = {"x": search.parameters, "best.x": best.x, **learnt.tensors}
        facts = {**learnt.facts, "seconds": seconds, "best_seed": best.seed}
        facts["fingerprint"] = msgspec.to_builtins(self._fingerprint)
        checkpoint = Checkpoint(tensors, facts)
        self._folder.save_checkpoint(iteration, checkpoint, keep=self._saving.keep_checkpoints)

    def _restore(self, checkpoint: Checkpoint) -> Progress:
        tensors, facts = checkpoint.tensors, checkpoint.facts
        search = Search.from_checkpoint(checkpoint, tensors["x"])
        # The best point is measured again, in case the function has been edited.
        x, point = tensors["best.x"], Point(facts["best_seed"])
        (fitness,) = self._measure(search._replace(parameters=x), [point])
        best = Best(x, -math.inf, point.seed).or_better(x, float(fitness), point)
        return Progress(facts["iteration"], facts["seconds"], search, best)


def _finite(value: float) -> float | None:
    """JSON has no infinity."""
    return float(value) if math.isfinite(value) else None
