"""The verbs that look after runs, from `ls` to `clean`, and those that add workers to one."""

import contextlib
import dataclasses
import os
import re
import shlex
import sys
import tempfile
import termios
import time
import tty
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import quote

from typer import Argument, Option

from roving._bundle.credentials import JOIN_SCRIPT
from roving._cli.launch import On, is_inside_a_run
from roving._cli.output import JobOption, JsonFlag, RunArgument, show_result, table
from roving._cli.run import show_output
from roving._cli.sweep_status import rows_of_points, show_sweep
from roving._config import read_text
from roving._core.wire.frames import new_file
from roving._errors import RovingError, Stopped, UsageError, require_extra, unknown
from roving._messages import counted, describe_hours, notice, say
from roving._runs import chains, index, lookup, provision
from roving._runs.index import Ending, Entry
from roving._runs.record import read_record
from roving._runs.run import Run, jobs_with_output
from roving._runs.status import LIVE, RunStatus
from roving._runs.tracker import Tracker, stop_all
from roving._sweeps import manage as sweeps
from roving._sweeps.manage import find_run
from roving._variables import home
from roving.backends import Streams, WorkersJob, storage_session

_COMMAND_WIDTH = 48


def ls(on: On = None, as_json: JsonFlag = False) -> None:
    """List the runs that were started from this machine, and the points of sweeps.

    A run is pending, running, finished, failed, stopped or cancelled. It is "ended" if its engine
    has forgotten it, and only its files know more. "To fetch" means that some of its files are not
    here yet. --json also gives each run's id.
    """

    entries = {entry.id: entry for entry in (lookup.on_engine(on) if on else ())}
    entries |= {entry.id: entry for entry in index.entries() if on in (None, entry.target)}
    in_order = sorted(entries.values(), key=lambda entry: entry.created)
    points = rows_of_points(in_order)
    listed = {point["id"] for point in points}
    runs = _rows_of_runs([entry for entry in in_order if entry.id not in listed]) + points
    runs.sort(key=lambda run: run["created"])
    rows = [
        (run["name"], run["target"], _state(run), _age(run["created"]), _brief(run["command"]))
        for run in runs
    ]
    text = table(("NAME", "TARGET", "STATE", "AGE", "COMMAND"), rows) if rows else "No runs."
    show_result(runs, text, as_json=as_json)


def _rows_of_runs(entries: list[Entry]) -> list[dict[str, Any]]:
    """Say how each run stands. A target that does not answer is asked only once."""
    rows, unreachable = [], set()
    for entry in entries:
        ending: Ending | RunStatus = entry.ending or Ending("unknown")
        if not entry.ending and entry.target not in unreachable:
            try:
                ending, entry = (run := Tracker(entry)).summary(), run.entry
            except RovingError as error:
                unreachable.add(entry.target)
                notice(str(error))
        facts = {key: getattr(entry, key) for key in ("name", "id", "target", "created", "command")}
        facts |= {"state": ending.state, "reason": ending.reason, "after": [*entry.after.values()]}
        has_ended = ending.state not in (*LIVE, "unknown")
        rows.append({**facts, "needs_fetch": has_ended and entry.needs_fetch})
    return rows


def _state(run: dict[str, Any]) -> str:
    if run["state"] == "cancelled" or (run["state"] == "pending" and run["after"]):
        reason = run["reason"].rstrip(".")
        return f"{run['state']} ({reason[0].lower()}{reason[1:]})" if reason else str(run["state"])
    return f"{run['state']}, to fetch" if run["needs_fetch"] else str(run["state"])


def _age(created: float) -> str:
    seconds = max(0, time.time() - created)
    for unit, length in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds >= 2 * length:
            return f"{seconds // length:.0f}{unit}"
    return f"{seconds:.0f}s"


def _brief(command: list[str]) -> str:
    words = [*map(os.path.basename, command[:1]), *command[1:]]
    text = " ".join(shlex.join(words).split())
    return text if len(text) <= _COMMAND_WIDTH else text[: _COMMAND_WIDTH - 3] + "..."


def status(run: RunArgument, on: On = None, as_json: JsonFlag = False) -> None:
    """Show a run's state and workers, or the runs of an array or a sweep.

    It gives the reason for a wait or a failure, and the core-hours used. BUSY is the part of a
    worker's life in which it had a task.
    """

    if folder := _sweep_named(run, on):
        return show_sweep(folder, as_json)
    if array := lookup.array(run, on):
        return _show_array(array, as_json)
    found = find_run(run, on).status()
    where = f"{found.target}, on {found.host}" if found.host else found.target
    code = "" if found.exit_status is None else f" with status {found.exit_status}"
    mark = ":" if found.state == "pending" and found.reason else "."  # That reason is no sentence.
    lines = [f"{found.name} ({where}): {found.state}{code}{mark} {found.reason}".strip()]
    if found.folder:
        lines.append(f"Folder: {found.folder}")
    if found.core_hours is not None:
        lines.append(f"Used: {describe_hours(found.core_hours, found.gpu_hours)}")
    if (pool := found.pool) and pool["paused"]:
        lines.append(f"Its pool is paused. {_how_to_resume(found.name)}")
    elif pool and pool["min_workers"] < pool["max_workers"]:
        most = counted(pool["max_workers"], "worker")
        now = "" if found.workers else " It holds none just now."
        lines.append(f"Its pool has between {pool['min_workers']:,} and {most}, as needed.{now}")
    if workers := found.workers:
        pending = Counter(w["reason"] or "starting" for w in workers if w["state"] == "pending")
        summary = f"{len(workers) - pending.total()} of {counted(len(workers), 'worker')} running"
        lines.append(summary + "".join(f", {n} pending: {why}" for why, n in pending.items()))
        heads = "WORKER", "JOB", "HOST", "STATE", "TASKS", "BUSY"
        lines += "", table(heads, list(map(_row, workers)))
    return show_result(dataclasses.asdict(found), "\n".join(lines), as_json=as_json)


def _show_array(entries: list[Entry], as_json: bool) -> None:
    runs, name = _rows_of_runs(entries), entries[0].array
    folder = os.path.dirname(entries[0].local)
    counts = ", ".join(f"{n:,} {state}" for state, n in Counter(r["state"] for r in runs).items())
    rows = [(run["name"], run["state"], " ".join(run["reason"].split())) for run in runs]
    text = f"{name} has {counted(len(runs), 'run')}: {counts}.\nFolder: {folder}\n\n"
    text += table(("RUN", "STATE", "REASON"), rows)
    show_result({"name": name, "folder": folder, "runs": runs}, text, as_json=as_json)


def _sweep_named(name: str, on: str | None) -> Path | None:

    # The first release let a run into a sweep's folder.
    return next(
        (folder for folder in reversed(sweeps.find(name, on)) if not read_record(folder)), None
    )


def _row(worker: dict[str, Any]) -> list[str]:
    in_pool = worker["tasks_done"] is not None
    figures = [f"{worker['tasks_done']:,}", f"{worker['busy_share']:.0%}"] if in_pool else ["", ""]
    return [*(worker[key] for key in ("name", "job", "host", "state")), *figures]


def wait(
    names: Annotated[list[str], Argument(metavar="RUN...", help="Runs, arrays or sweeps.")],
    on: On = None,
    as_json: JsonFlag = False,
) -> None:
    """Wait until runs have ended, and fetch their files.

    The exit status is 0 if all have finished, and otherwise 1.
    """

    found = [each for name in names for each in chains.find(name, on)]
    endings = [(each.name, each.wait()) for each in found]
    rows = [{"name": name, "state": end.state, "reason": end.reason} for name, end in endings]
    text = "\n".join("{name}: {state}. {reason}".format(**row).strip() for row in rows)
    show_result(rows, text, as_json=as_json)
    sys.exit(int(any(end.state != "finished" for _, end in endings)))


def logs(
    run: RunArgument,
    follow: Annotated[bool, Option("--follow", "-f", help="Go on until the run ends.")] = False,
    job: JobOption = None,
    on: On = None,
) -> None:
    """Print a run's output, or that of one job's workers or one replica.

    Only Docker keeps standard error apart, and only until the job is removed.
    """

    found = find_run(run, on)
    if job and follow and job not in {worker["job"] for worker in found.status().workers}:
        follow = False  # It has ended, or never was.
    with contextlib.suppress(Stopped), storage_session():
        if not show_output(found, follow, job):
            whose = f"a job {job} of {found.name}" if job else found.name
            others = ", ".join(jobs_with_output(found._tracker)) if job else ""
            advice = f"These have some: {others}." if others else found._tracker.summary().reason
            say(f"There is no output of {whose}. {advice}".strip())
        if follow:
            found._tracker.conclude()


def execute(
    run: RunArgument,
    command: Annotated[list[str], Argument(metavar="-- COMMAND...", help="The program to run.")],
    job: JobOption = None,
    on: On = None,
) -> None:
    """Run a command inside a live run's job.

    It runs in the driver's job unless you give --job, and has a terminal if you have one. Roving
    exits with its status.
    """

    found = find_run(run, on)
    status = found.status() if job else found._tracker.summary()
    if status.state != "running":
        raise RovingError(f"{found.name} is {status.state}, so it has no job to enter.")
    jobs = {
        worker["job"]: WorkersJob(worker["job_id"] or worker["job"], worker["host"])
        for worker in status.workers
        if worker["job"] and worker["host"]
    }
    if job and job not in jobs:
        raise unknown("job", job, jobs) if jobs else RovingError(f"{run} has no workers' jobs.")
    drivers, worker = found._tracker.drivers, jobs.get(job or "")
    terminal = os.isatty(0) and os.isatty(1) and drivers.has_terminals
    with _raw_keys() if terminal else contextlib.nullcontext():
        code = drivers.execute(
            found._tracker.entry.job, command, Streams(0, 1, 2, terminal), worker
        )
    sys.exit(code if code >= 0 else 128 - code)


@contextlib.contextmanager
def _raw_keys() -> Iterator[None]:
    """Pass every key through, so that the job's own terminal echoes and acts on Ctrl-C."""

    before = termios.tcgetattr(0)
    tty.setraw(0)
    try:
        yield
    finally:
        termios.tcsetattr(0, termios.TCSADRAIN, before)


def scale(
    run: RunArgument,
    workers: Annotated[str, Argument(metavar="N|MIN:MAX", help="A size, or an elastic range.")],
    on: On = None,
    as_json: JsonFlag = False,
) -> None:
    """Change the number of workers in a live run's pool.

    If the run has several pools, this changes the largest. With 0 the pool is paused: it holds no
    job, and its tasks wait for the next `scale`. A driver that restarts keeps the new size.
    """

    if not (match := re.fullmatch(r"(?:(\d+):)?(\d+)", workers)):
        raise UsageError(f"Give a number such as 8, or a range such as 0:64, not {workers!r}.")
    least, most = None if match[1] is None else int(match[1]), int(match[2])
    found = find_run(run, on)
    found.scale(most, min_workers=least)
    if not most:
        text = f"{found.name} is pausing. {_how_to_resume(found.name)}"
    elif least is None:
        text = f"{found.name} is going to {counted(most, 'worker')}."
    else:
        text = f"{found.name} will have between {least:,} and {counted(most, 'worker')}."
    show_result({"name": found.name, "workers": most, "min_workers": least}, text, as_json=as_json)


def _how_to_resume(name: str) -> str:
    return f"Resume it with `roving scale {shlex.quote(name)} N`."


def stop(run: RunArgument, on: On = None, as_json: JsonFlag = False) -> None:
    """Stop a run, an array or a sweep.

    Each run is asked to save its work, and is killed if it has not ended after 45 seconds. Its
    files are then fetched and its job is removed. Its followers are cancelled, and its
    predecessors go on.
    """

    count = sweeps.stop_by_name(run, on)
    if count is None and (array := lookup.array(run, on)):
        count = stop_all([*map(Tracker, array)])
    if count is not None:
        text = f"{run} has stopped. {count} of its runs had not ended."
        return show_result({"name": run, "state": "stopped"}, text, as_json=as_json)
    found = find_run(run, on)
    found.stop()
    ended = found._tracker.summary()
    code = f" with status {ended.exit_status}" if ended.exit_status else ""
    facts = {key: getattr(ended, key) for key in ("name", "state", "reason", "exit_status")}
    return show_result(facts, f"{found.name} has {ended.state}{code}.", as_json=as_json)


def fetch(
    run: RunArgument,
    folder: Annotated[
        str | None,
        Argument(
            metavar="[DIR]",
            help="The run folder. By default runs/NAME, or runs/NAME-ID if that is taken.",
        ),
    ] = None,
    on: On = None,
    as_json: JsonFlag = False,
) -> None:
    """Bring a run's files to this machine, while it runs or afterwards.

    An ended run's job is then removed. For an array or a sweep, this brings the runs that have
    ended. If another machine submitted the run, its job stays, and what it wrote in its working
    folder goes to files/ in the run folder.
    """

    sweep, array = _sweep_named(run, on), lookup.array(run, on)
    if folder and (sweep or array):
        raise UsageError(f"{run} has many runs, each with a folder of its own. Leave DIR out.")
    if sweep:
        sweeps.fetch(path := sweep)
    elif array:
        path = Path(array[0].local).parent
        for each in map(Tracker, array):
            if not (each.entry.has_everything_here or each.is_live() or each.entry.has_no_files):
                Run._of(each).fetch()
    else:
        path = find_run(run, on, to_fetch=True).fetch(folder)
    show_result({"path": str(path)}, str(path), as_json=as_json)


def clean(
    runs: Annotated[
        list[str] | None, Argument(metavar="[RUN]...", help="Runs or arrays. By default, all.")
    ] = None,
    on: On = None,
    forget: Annotated[bool, Option("--forget", help="Drop ended runs from `ls` too.")] = False,
    discard: Annotated[
        bool, Option("--discard", help="Give up files that have not been fetched.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Fetch ended runs' files, and remove their jobs.

    A run that another machine submitted is removed only if you name it and give --discard.
    """

    if not discard:
        sweeps.take_back_ended(on, runs or ())
    done = list(provision.clean(on, forget, discard, runs or ()))
    show_result({"done": done}, "\n".join(done) or "There was nothing to remove.", as_json=as_json)


def cp(
    source: Annotated[str, Argument(metavar="SRC", help="The file or folder to copy.")],
    destination: Annotated[str, Argument(metavar="DST", help="Where it goes.")],
    on: Annotated[
        str | None, Option(metavar="TARGET", help="The target that has the claim or the host.")
    ] = None,
    image: Annotated[
        str | None,
        Option(
            "--image",
            metavar="IMAGE",
            help="An image with Python, for the pod that mounts the claim.",
        ),
    ] = None,
) -> None:
    """Copy files to or from a claim or a host, as `cp -r` does.

    One side is CLAIM:/persistent/path, or on SSH and Ray, HOST:PATH. Nothing is written outside the
    destination, and links that lead out of it are left out. A file keeps its time, and gets its
    name only when it is whole.
    """

    provision.copy(source, destination, on, image)


def invite(
    run: RunArgument,
    to: Annotated[str, Option(metavar="FILE", help="The file to write. Only you can read it.")],
    on: On = None,
) -> None:
    """Write a file with which any machine or pod can join a live run's pool.

    For a Kubernetes Deployment, put the file in a Secret, and run `python3 FILE N` in each pod. A
    machine that leaves is dropped from the pool.
    """

    join_script = Run(run, on)._tracker.ask("invite")["invitation"]
    if os.path.isdir(to):
        raise UsageError(f"Cannot write {to}: it is a folder.")
    try:
        # A new file, since others may have the old one open.
        fd, partial = tempfile.mkstemp(prefix=".invitation-", dir=os.path.dirname(to) or ".")
        with open(fd, "w") as file:
            file.write(join_script)
        os.replace(partial, to)
    except OSError as error:
        raise UsageError(f"Cannot write {to}: {error.strerror}.") from None
    say(
        f"Join with `roving worker --join {to}`, or where Roving is not installed, `python {to}`. "
        "Whoever holds the file can run code in this run."
    )


def worker(
    join: Annotated[str, Option(metavar="FILE", help="The file that `roving invite` wrote.")],
    workers: Annotated[int, Option(metavar="N", min=1, help="How many workers to add.")] = 1,
) -> None:
    """Add workers on this machine to a live run, until it ends."""

    program = read_text(join).strip()
    if not (program.startswith(JOIN_SCRIPT) and program.endswith("main(fields)")):
        raise UsageError(f"{join} is not a whole invitation. Make one with `roving invite`.")
    # In a new interpreter, since the run's own copy of Roving is to be used, and not this one.
    os.dup2(new_file([program.encode()]), 0)
    os.lseek(0, 0, os.SEEK_SET)
    os.execv(sys.executable, [sys.executable, "-P", "-", str(workers)])


def dashboard(
    host: Annotated[str, Option(metavar="H", help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[
        int, Option(metavar="P", min=0, max=65535, help="The port; 0 takes any.")
    ] = 9800,
) -> None:
    """Watch, compare, stop and submit runs in a browser.

    It prints a URL with its token, which is ROVING_DASHBOARD_TOKEN, or else one that is made.
    """
    from roving._web.listener import Address, HttpListener
    from roving._web.tokens import DASHBOARD_VARIABLE, token_for

    require_extra("web", "fastapi", "uvicorn", "httptools")
    from roving._dashboard import app

    token = token_for(Path(home(), "dashboard"), DASHBOARD_VARIABLE)
    with (
        HttpListener(Address(host, port), offers_tls=False) as listener,
        app.dashboard(token.value, host, listener.ip) as served,
    ):
        listener.serve(served)
        url = f"{listener.url}/"
        if is_inside_a_run():  # Its output is kept in the run folder.
            say(f"The page asks for the token that is in {token.file or DASHBOARD_VARIABLE}.")
        else:
            say("Whoever has this URL can start programs as you. Ctrl-C ends only the dashboard.")
            url += f"#token={quote(token.value, safe='')}"
        try:
            show_result(url, url, as_json=False)
            while True:
                listener.check(wait_seconds=0.5)
        except Stopped:
            return
