"""What `roving status` and `roving ls` show of a sweep: every point, those that wait too."""

import shlex
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

from roving._cli.output import show_result, table
from roving._cli.sweep_table import brief
from roving._errors import RovingError
from roving._messages import counted, notice
from roving._runs import sweep_controllers, sweep_record
from roving._runs.index import Entry
from roving._runs.tracker import Tracker
from roving._sweeps import manage, points, progress
from roving._sweeps.progress import NOT_STARTED, WAITING, PointStatus


def show_sweep(folder: Path, as_json: bool) -> None:
    """Print how each of a sweep's points stands."""
    listed, controllers = manage.points_of(folder), sweep_controllers.controllers_of(folder)
    name = sweep_record.read(folder).get("name", folder.name)
    counts = Counter(point.state for point in listed)
    summary = ", ".join(f"{count:,} {state}" for state, count in counts.items())
    lines = [f"{name} has {counted(len(listed), 'point')}{summary and ': '}{summary}."]
    lines.append(f"Folder: {folder}")
    controller = None
    if controllers:
        status = controllers[-1].summary()
        controller = {key: getattr(status, key) for key in ("name", "target", "state", "reason")}
        lines.append(f"Controller: {status.name} ({status.target}), {status.state}.")
        if status.state == "pending" or (status.state == "failed" and counts[NOT_STARTED]):
            lines[-1] += f" {status.reason or f'See `roving logs {status.name}`.'}"
        if status.state not in ("pending", "running") and not controllers[-1].entry.has_folder_here:
            lines.append(f"Get its results with `roving fetch {shlex.quote(name)}`.")
    if why := sweep_record.read(folder).get("reason"):
        lines.append(f"It is cancelled. {why}")
    elif counts[NOT_STARTED]:
        lines.append("Nothing is starting its other runs. The same command takes it up again.")
    keys = list(dict.fromkeys(key for point in listed for key in point.parameters))
    heads = ["RUN", "STATE", *keys, *(["REASON"] if any(p.reason for p in listed) else [])]
    rows = [
        [p.name, p.state, *map(brief, map(p.parameters.get, keys)), " ".join(p.reason.split())]
        for p in listed
    ]
    lines += "", table(heads, [row[: len(heads)] for row in rows])
    content = [{**_facts(point), "folder": str(folder / point.folder)} for point in listed]
    facts = {"name": name, "folder": str(folder), "controller": controller, "points": content}
    show_result(facts, "\n".join(lines), as_json=as_json)


def _facts(point: PointStatus) -> dict[str, Any]:
    return {key: value for key, value in msgspec.to_builtins(point).items() if key != "job"}


def rows_of_points(entries: Sequence[Entry]) -> list[dict[str, Any]]:
    """Return the rows of `ls` for points that wait, are pruned or replaced, or have a controller.

    One with an id stands for any entry of that id. The others have their sweep's latest time.
    """
    sweeps: dict[object, list[Entry]] = {}
    for entry in entries:
        if entry.sweep:
            sweeps.setdefault((entry.sweep, Path(entry.local).parent), []).append(entry)
    rows: list[dict[str, Any]] = []
    for own in sweeps.values():
        try:
            listed, command = _unlisted_points(own)
        except RovingError as error:
            notice(str(error))
            continue
        times = {entry.id: entry.created for entry in own}
        rows += (
            {
                "name": point.name,
                "id": point.id,
                "target": own[-1].target,
                "state": point.state,
                "reason": point.reason,
                "created": times.get(point.id, own[-1].created),
                "command": points.fill_all(command, point.parameters),
                "needs_fetch": False,
                "after": [],
            }
            for point in listed
        )
    return rows


def _unlisted_points(entries: Sequence[Entry]) -> tuple[list[PointStatus], list[str]]:
    folder = Path(entries[0].local).parent
    controllers = [Tracker(entry) for entry in entries if sweep_controllers.has_sweep(entry)]
    if controllers and (listed := manage.points_under(controllers[-1])) is not None:
        return listed, controllers[-1].entry.command
    record, runs = sweep_record.read(folder), {Path(entry.local).name for entry in entries}
    if runs.issuperset(record.get("runs", ())) and not record.get("search"):
        return [], []
    listed = progress.read(folder, None if manage.is_being_started(folder) else ())
    # A run's own entry knows only that it was stopped, or that it has ended a round.
    ids = {"", *(entry.id for entry in entries if sweep_controllers.is_concluded(entry))}
    states = WAITING, NOT_STARTED, "pruned", "replaced"
    return [p for p in listed if p.id in ids and p.state in states], record["command"]
