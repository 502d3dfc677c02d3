"""Reading how far a sweep's run has come, and what it scored on the way."""

import shutil
import tempfile
from pathlib import Path
from typing import NamedTuple

from roving._runner import trainings
from roving._runs.files import writing
from roving._runs.record import read_metrics, read_record
from roving._runs.tracker import Tracker
from roving._sweeps import results
from roving.backends import storage_session

STEP_KEYS = "steps", "step", "epoch", "iteration"


class Curve(NamedTuple):
    """One metric of one run."""

    reports: list[tuple[float, float | None]]
    """Each step at which it was logged, with its value. That is None if it was not a number."""
    length: float = 0
    """The step at which the run is to end, if it is a training that says so."""
    outer_key: str = ""
    """A key that has risen as its steps fell, as `epoch` does where `step` counts within one."""

    @property
    def reached(self) -> float:
        return self.reports[-1][0] if self.reports else 0

    def at(self, step: float) -> float | None:
        """Return the first value from `step` on, or the last of a run that ended before it."""
        return next((value for at, value in self.reports if at >= step), self.reports[-1][1])


def read(folder: Path, metric: str, step_key: str | None = None) -> Curve:
    """Read a run's curve, or else that of the one training that its script has started."""
    own = _in(folder, metric, step_key)
    if not own.reports and (training := results.training_within(folder)):
        return _in(training, metric, step_key)
    return own


def of_live_run(run: Tracker, metric: str, step_key: str | None) -> Curve:
    """Read the curve of a run that is going, wherever its folder is."""
    with tempfile.TemporaryDirectory(prefix="roving-") as scratch:
        folder = Path(run.entry.local if run.entry.has_folder_here else scratch)
        if not run.entry.has_folder_here:
            copy_results(run, folder)
        is_own = run.owns_metrics(read_record(folder))
        return read(folder, metric, step_key) if is_own else Curve([])


def _in(folder: Path, metric: str, step_key: str | None) -> Curve:
    key, steps, reports = step_key, dict[str, float](), list[tuple[float, float | None]]()
    outer_key, before = "", dict[str, float]()
    for line in read_metrics(folder / "metrics.jsonl"):
        for name in (step_key,) if step_key else STEP_KEYS:
            if (step := results.as_number(line.get(name))) is not None:
                steps[name] = step
        if metric not in line or (step_key and not steps):
            continue
        if not reports:
            key = step_key or next((name for name in STEP_KEYS if name in steps), None)
        elif key and steps[key] < before[key] and not outer_key:
            outer_key = next((k for k in STEP_KEYS if k in before and steps[k] > before[k]), "")
        before = dict(steps)
        reports.append((steps[key] if key else len(reports) + 1, results.as_number(line[metric])))
    record = read_record(folder)
    return Curve(reports, (record and key and record.budget.get(key)) or 0, outer_key)


def copy_results(run: Tracker, folder: Path) -> None:
    """Copy the metrics and records, its own and its training's, of a run that is not here."""
    with storage_session():
        with run.reading(trainings.list_of("", run.entry.id)) as path:
            listed = {str(line.get("path", "")) for line in read_metrics(path)}
        inner = {name for name in listed if name == Path(name).name != ".."}
        for part in {"", *inner} if len(inner) == 1 else {""}:
            for name in (Path(part, "metrics.jsonl"), Path(part, "run.json")):
                with run.reading(str(name)) as path, writing(folder):
                    if path.exists():
                        (folder / part).mkdir(parents=True, exist_ok=True)
                        shutil.copyfile(path, folder / name)
