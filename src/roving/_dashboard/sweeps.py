"""A sweep's row in the list, and its page.

Ranking is left to `results.table`, which the terminal uses too. This gives it each run's state from
the catalog, and each run's metrics from a cache that is filled over several requests.
"""

import contextlib
import math
import os
import shlex
import threading
import time
import zlib
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from roving._dashboard import bands, curves
from roving._dashboard.background import BackgroundReader
from roving._dashboard.catalog import COMMAND_IN_A_LIST, Catalog, FoundRun, FoundSweep
from roving._dashboard.discovery import signature_of
from roving._dashboard.results import Result, latest_in, without_path
from roving._dashboard.storage import MAY_CHANGE, Folder, Missing
from roving._errors import RovingError
from roving._messages import counted
from roving._runs import sweep_record
from roving._runs.lease import live_holder
from roving._runs.record import read_record
from roving._runs.status import LIVE
from roving._runs.sweep_controllers import has_sweep
from roving._runs.tracker import Tracker
from roving._sweeps import manage, points, results
from roving._sweeps.progress import NOT_STARTED, WAITING, PointStatus
from roving._sweeps.results import Outcome, Ranking, Table

_SECONDS_FOR_THE_LIST, _SECONDS_FOR_A_PAGE = 0.2, 0.8
# A script's training writes in a folder of its own, so a live run may change with no sign of it.
_SECONDS_BETWEEN_READS = 5.0
_FILES = "run.json", curves.FILE

# A sweep is in the first of these states that any of its runs is in.
_STATES: tuple[str, ...] = "running", "pending", "checking", "unknown", WAITING
_STATES += "failed", "stopped", "cancelled", "ended", NOT_STARTED

# In the table these are a training's evaluations, and in its metrics they are not.
_LABELS = {
    "return_mean": "Evaluation return",
    "return_std": "Evaluation return, standard deviation",
    "return_stderr": "Evaluation return, standard error",
    "return_min": "Evaluation return, lowest",
    "return_max": "Evaluation return, highest",
    "length_mean": "Evaluation episode length",
    "eval_return_mean": "Latest evaluation return",
    "eval_return_stderr": "Latest evaluation return, standard error",
}


class _Reading(NamedTuple):
    """What a run's folder held when it was last read."""

    signature: object = None
    time: float = -math.inf
    metrics: dict[str, Any] = {}  # noqa: RUF012
    is_training: bool = False
    curves_folder: Path | None = None


class SweepReader:
    """Ranks one sweep, and reads again only the runs that have changed."""

    def __init__(self, sweep: FoundSweep) -> None:
        self.folder = Path(sweep.folder)
        self.lock = threading.Lock()
        self.record: dict[str, Any] = {}
        self.keys: dict[str, str] = {}
        """The key of each run that has begun, by the name of its folder."""
        self.readings: dict[str, _Reading] = {}
        self.controller: FoundRun | None = None
        """The job that has the sweep, if it is detached."""
        self.controller_key, self.problem = "", ""
        self.points: dict[str, PointStatus] = {}
        """How the controller says that its points stand, by the names of their folders."""
        self._background = BackgroundReader[list[PointStatus] | None]()
        self._runs: dict[str, FoundRun] = {}
        self._is_being_started = False

    def advance(self, sweep: FoundSweep, deadline: float) -> None:
        """Read what has changed until `deadline`, beginning with what was read longest ago."""
        self.record = sweep_record.read(self.folder)
        self._follow_controller(sweep)
        self._is_being_started = bool(live_holder(self.folder)) or any(
            run.status.state in MAY_CHANGE for run in sweep.runs.values()
        )
        self.keys = {
            os.path.basename(run.entry.local): key
            for key, run in sweep.runs.items()
            if not run.entry.is_controller
        }
        self._runs = {name: sweep.runs[key] for name, key in self.keys.items()}
        self.readings = {name: self.readings.get(name, _Reading()) for name in self._runs}
        for name in sorted(self.readings, key=lambda name: self.readings[name].time):
            (entry, status), known = self._runs[name], self.readings[name]
            paths = (os.path.join(entry.local, file) for file in (*_FILES, ""))
            signature = entry.id, status.state, *map(signature_of, paths)
            is_old = status.state in LIVE and time.monotonic() > known.time + _SECONDS_BETWEEN_READS
            if signature != known.signature or is_old:
                self.readings[name] = _read(self._runs[name])._replace(
                    signature=signature, time=time.monotonic()
                )
                if time.monotonic() > deadline:
                    return

    def _follow_controller(self, sweep: FoundSweep) -> None:
        found = [(key, run) for key, run in sweep.runs.items() if has_sweep(run.entry)]
        self.controller_key, self.controller = found[-1] if found else ("", None)
        self.points, self.problem = {}, ""
        if self.controller and self.controller.status.state not in ("checking", "pending"):
            entry, status = self.controller
            ask = partial(manage.points_under, Tracker(entry))
            answer = self._background.latest(entry.id, ask, status.state not in MAY_CHANGE)
            self.points = {point.folder: point for point in answer.value or ()}
            if answer.problem:
                self.problem = f"Its controller cannot be asked about its runs. {answer.problem}"

    def is_away(self, row: results.SweepResult) -> bool:
        """Whether a run has finished, and its files are yet to be fetched."""
        if row.state != "finished" or row.metrics:
            return False
        run = self._own_run(os.path.basename(row.folder))
        if not run:
            return True
        return not (run.entry.has_folder_here or os.path.exists(f"{row.folder}/run.json"))

    @property
    def share_read(self) -> float:
        unread = sum(reading.signature is None for reading in self.readings.values())
        return 1 - unread / max(1, len(self.readings))

    def table(self, changes: Mapping[str, Any]) -> Table:
        """Rank the runs as the sweep's command asked, but for `changes` to its `Ranking`."""
        ranking = Ranking(**{**self.record.get("ranking", {}), **changes})
        return results.table(self.folder, self._outcome_of, ranking=ranking)

    def _outcome_of(self, folder: Path) -> Outcome:
        if run := self._own_run(folder.name):
            metrics, name = self.readings[folder.name].metrics, run.entry.id and run.entry.name
            return Outcome(run.status.state, run.status.reason, metrics, name)
        if point := self.points.get(folder.name):
            return Outcome(point.state, point.reason, {}, point.name)
        return Outcome(WAITING if self._is_being_started else NOT_STARTED, "", {})

    def _own_run(self, name: str) -> FoundRun | None:
        """Return the run that is known here for a point, unless the controller has redone it."""
        run, point = self._runs.get(name), self.points.get(name)
        is_redone = run and point and point.id not in ("", run.entry.id)
        return None if is_redone and run and run.status.state not in LIVE else run

    def label_of(self, metric: str) -> str:
        kinds = {each.is_training for each in self.readings.values() if metric in each.metrics}
        return _LABELS.get(metric) or curves.label_of(metric, True) if kinds == {True} else metric

    def keys_of(self, rows: Sequence[results.SweepResult]) -> list[str]:
        return [key for row in rows if (key := self.keys.get(os.path.basename(row.folder)))]


def _read(run: FoundRun) -> _Reading:
    folder = Path(run.entry.local)
    with contextlib.suppress(RovingError):
        _refuse_links_out(folder, folder)
        if run.status.state == "finished" or Tracker(run.entry).owns_metrics(read_record(folder)):
            if training := results.training_within(folder):
                _refuse_links_out(folder, training)
            metrics = results.last_metrics(folder)
            record = read_record(training or folder)
            is_scripts = training and "return_mean" in latest_in(Folder(str(folder)))
            is_training = bool(record and record.algorithm) and not is_scripts
            with_curves = training if training and is_training else folder
            return _Reading(metrics=metrics, is_training=is_training, curves_folder=with_curves)
    return _Reading()


def _refuse_links_out(root: Path, folder: Path) -> None:
    """Raise unless the files that the table reads in `folder` are absent, or inside `root`."""
    for path in (folder / name for name in _FILES):
        if os.path.lexists(path):
            Folder(str(root)).read(str(path.relative_to(root)), 0, 0)


class Sweeps:
    """What the page can ask about sweeps. It is safe to call from any thread."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._readers: dict[str, SweepReader] = {}
        self._rows: dict[str, tuple[float, dict[str, Any]]] = {}

    def rows(self) -> list[dict[str, Any]]:
        """Return each sweep's row in the list."""
        sweeps, deadline = self._catalog.sweeps(), time.monotonic() + _SECONDS_FOR_THE_LIST
        self._readers = {k: self._readers.get(k) or SweepReader(v) for k, v in sweeps.items()}
        rows = {}
        for key, sweep in sweeps.items():
            rows[key] = self._rows.get(key, (-math.inf, {}))
            if (began := time.monotonic()) > rows[key][0]:
                row = self._row(key, sweep, deadline)
                # Many large sweeps must not keep the server busy.
                pause = 10 * (time.monotonic() - began) if row["share_read"] == 1 else 0
                rows[key] = began + pause * len(sweeps), row
        self._rows = rows
        return [row for _, row in rows.values()]

    def page(
        self, key: str, changes: Mapping[str, Any], columns: Sequence[str], known: str
    ) -> dict[str, Any]:
        """Return a sweep's table, or only its version if that is `known`."""
        sweep, reader = self._find(key)
        with reader.lock:
            reader.advance(sweep, time.monotonic() + _SECONDS_FOR_A_PAGE)
            table = reader.table(changes)
            metrics = (k for row in table.rows for k, v in row.metrics.items() if _is_number(v))
            names = list(dict.fromkeys(metrics))[: curves.MOST_KEYS]
            content = _summary(key, sweep, reader, table) | {
                "ranking": table.ranking._asdict(),
                "metrics": [(k, reader.label_of(k)) for k in curves.by_interest(names, names)],
                "curve": _curve_behind(table.ranking.metric, reader),
                "runs": [_line(row, reader, columns) for row in table.rows],
                "groups": [group._asdict() for group in table.groups],
            }
        version = str(zlib.crc32(repr(content).encode(errors="replace")))
        return {"version": version} | ({} if version == known else content)

    def bands(
        self, key: str, metric: str, over: Sequence[str], wanted: Sequence[str]
    ) -> dict[str, Any]:
        """Return a band for each of the `wanted` runs, with those that differ only in `over`."""
        _, reader = self._find(key)
        with reader.lock:
            rows, readings = reader.table({}).rows, reader.readings
        settings = {row.run: points.without(row.parameters, over) for row in rows}
        groups = {}
        for name in wanted:
            alike = [row for row in rows if settings[row.run] == settings.get(name)]
            # As in the table's mean. A seed that was cut short would also cut the band short.
            alike = [row for row in alike if row.state == "finished"] or alike
            found = (readings.get(os.path.basename(row.folder), _Reading()) for row in alike)
            groups[name] = [each.curves_folder for each in found if each.curves_folder]
        return bands.bands(groups, metric)

    def fetch(self, key: str) -> dict[str, Any]:
        """Bring home the runs that have ended, as `roving fetch` does."""
        manage.fetch(self._find(key)[1].folder)
        self._catalog.expire()
        return {}

    def target_of(self, key: str) -> str:
        """Return the target that a fetch would wait for. This never waits itself."""
        return self._rows[key][1]["target"] if key in self._rows else ""

    def _find(self, key: str) -> tuple[FoundSweep, SweepReader]:
        if not (sweep := self._catalog.sweeps().get(key)):
            raise Missing("This sweep is neither in the index nor under ./runs any more.")
        return sweep, self._readers.setdefault(key, SweepReader(sweep))

    def _row(self, key: str, sweep: FoundSweep, deadline: float) -> dict[str, Any]:
        with (reader := self._readers.setdefault(key, SweepReader(sweep))).lock:
            try:
                reader.advance(sweep, deadline)
                row = _summary(key, sweep, reader, reader.table({}))
            except RovingError as error:  # One damaged sweep must not hide the list.
                row = _summary(key, sweep, reader, Table(Ranking(), [], []))
                row |= {"state": "unknown", "reason": str(error)}
        return row | {"command": row["command"][:COMMAND_IN_A_LIST]}


def _summary(key: str, sweep: FoundSweep, reader: SweepReader, table: Table) -> dict[str, Any]:
    entries = [run.entry for run in sweep.runs.values()]
    counts = Counter(row.state for row in table.rows)
    created = min((entry.created for entry in entries), default=0.0)
    state, reason = _standing(reader, counts)
    if away := sum(map(reader.is_away, table.rows)):
        reason = (
            reason or f"It is ranked without {counted(away, 'finished run')} yet to be fetched."
        )
    result, best = _best(reader, table) if reader.share_read == 1 else (None, [])
    return {
        "key": key,
        "name": sweep.name,
        "target": next((entry.target for entry in reversed(entries) if entry.target), ""),
        "created": created or (signature_of(sweep.folder) or (0, 0, 0))[2] / 1e9,
        "command": shlex.join(without_path(reader.record.get("command", []))),
        "state": state,
        "reason": reason,
        "size": len(table.rows),
        "counts": counts,
        "is_fetchable": bool(away),
        "controller": reader.controller_key,
        "share_read": reader.share_read,
        "result": result,
        "best": reader.keys_of(best),
    }


def _standing(reader: SweepReader, counts: Counter[str]) -> tuple[str, str]:
    """Return a sweep's state, and the reason for it if that is its controller's."""
    state = next((state for state in _STATES if counts[state]), "finished")
    status = reader.controller.status if reader.controller else None
    if status and (status.state in MAY_CHANGE or not reader.points):
        return status.state, status.reason or reader.problem
    return {WAITING: "running", NOT_STARTED: "stopped"}.get(state, state), ""


def _best(reader: SweepReader, table: Table) -> tuple[Result | None, list[results.SweepResult]]:
    """Return the result of the table's first line, and the runs that it is of."""
    if not (table.ranking.metric and table.rows):
        return None, []
    run, group = table.rows[0], table.groups[0] if table.groups else None
    if group and group.mean is not None:
        value, spread, is_final = group.mean, group.std, group.state == "finished"
        best = [row for row in table.rows if row.run in group.runs]
        parameters = group.parameters
        rivals = [other.mean for other in table.groups[1:] if other.is_whole == group.is_whole]
        remarks = [f"mean and std of {group.results:,} runs" if group.results > 1 else "1 run"]
    elif run.result is not None:
        value, spread, is_final = run.result, None, run.state == "finished"
        best, parameters, remarks = [run], run.parameters, []
        rivals = [other.result for other in table.rows[1:] if other.state == run.state]
    else:
        return None, []
    if ties := rivals.count(value):
        remarks.append(f"tied with {counted(ties, 'other')}")
    detail = points.describe(parameters) + (f" ({', '.join(remarks)})" if remarks else "")
    label = reader.label_of(table.ranking.metric) + ("" if is_final else " so far")
    error = "" if spread is None else f"{spread:.4g}" if spread < 1000 else f"{spread:,.0f}"
    facts = label, value, f"{value:,.6g}", error, detail.strip(), is_final, table.ranking.lowest
    return Result(*facts), best


def _line(row: results.SweepResult, reader: SweepReader, columns: Sequence[str]) -> dict[str, Any]:
    return {
        "name": row.run,
        "keys": reader.keys_of([row]),
        "state": row.state,
        "reason": row.reason,
        "parameters": row.parameters,
        "value": row.result,
        "values": {key: row.metrics[key] for key in columns if _is_number(row.metrics.get(key))},
        "parent": row.parent and (row.parent, row.first_steps),
    }


def _curve_behind(metric: str | None, reader: SweepReader) -> str | None:
    """Name the logged metric that leads up to the table's `metric`."""
    if metric == "return_mean" and reader.label_of(metric) != metric:
        has_evaluations = any("eval_return_mean" in r.metrics for r in reader.readings.values())
        return "eval_return_mean" if has_evaluations else metric
    return metric


def _is_number(value: object) -> bool:
    return results.as_number(value) is not None
