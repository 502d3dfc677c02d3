"""`roving status`"""

import dataclasses
from collections import Counter
from typing import Any

from roving._cli.launch import On
from roving._cli.output import JsonFlag, RunArgument, show_result, table
from roving._messages import counted


def status(run: RunArgument, on: On = None, as_json: JsonFlag = False) -> None:
    """Show how a run stands, and what each worker is doing."""
    from roving._runs.run import Run

    found = Run(run, on).status()
    where = f"{found.target}{f', on {found.host}' * bool(found.host)}"
    code = "" if found.exit_status is None else f" with status {found.exit_status}"
    lines = [f"{found.name} ({where}): {found.state}{code}. {found.reason}".strip()]
    if found.folder:
        lines.append(f"Folder: {found.folder}")
    if workers := found.workers:
        pending = Counter(w["reason"] or "starting" for w in workers if w["state"] == "pending")
        summary = f"{len(workers) - pending.total()} of {counted(len(workers), 'worker')} running"
        lines.append(summary + "".join(f", {n} pending: {why}" for why, n in pending.items()))
        heads = "WORKER", "JOB", "HOST", "STATE", "TASKS", "BUSY"
        lines += "", table(heads, list(map(_row, workers)))
    show_result(dataclasses.asdict(found), "\n".join(lines), as_json=as_json)


def _row(worker: dict[str, Any]) -> list[str]:
    in_pool = worker["tasks_done"] is not None
    figures = [f"{worker['tasks_done']:,}", f"{worker['busy_share']:.0%}"] if in_pool else ["", ""]
    return [*(worker[key] for key in ("name", "job", "host", "state")), *figures]
