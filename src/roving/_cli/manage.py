"""The verbs that look after runs: `ls`, `status`, `wait`, `logs`, `exec`, `scale`, `stop`,
`fetch`, `clean`, `cp`, `invite`, `worker` and `dashboard`.
"""

import contextlib
import dataclasses
import os
import re
import shlex
import sys
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import quote

from typer import Argument, Option

from roving._cli.launch import On, is_inside_a_run
from roving._cli.output import JobOption, JsonFlag, RunArgument, show_result, table
from roving._cli.run import show_output
from roving._errors import RovingError, Stopped, UsageError, require_extra, unknown
from roving._messages import counted, describe_hours, notice, say
from roving._variables import home

_COMMAND_WIDTH = 48


def ls(on: On = None, as_json: JsonFlag = False) -> None:
    """List the runs that were started from this machine, and the points of sweeps.

    A run is pending, running, finished, failed, stopped or cancelled. It is "ended" if its engine
    has forgotten it, and only its files know more. "To fetch" means that some of its files are not
    here yet. --json also gives each run's id.
    """
    from roving._cli.sweep_status import rows_of_points
    from roving._runs import index, lookup
    from roving._runs.tracker import Tracker

    entries = {entry.id: entry for entry in (lookup.on_engine(on) if on else ())}
    entries |= {entry.id: entry for entry in index.entries() if on in (None, entry.target)}
    unreachable: set[str] = set()
    in_order = sorted(entries.values(), key=lambda entry: entry.created)
    of_points, runs = rows_of_points(in_order), []
    with_controllers = {point["id"] for point in of_points}
    for entry in (entry for entry in in_order if entry.id not in with_controllers):
        state, reason = "unknown", ""
        if entry.ending:
            state, reason = entry.ending.state, entry.ending.reason
        try:
            if entry.target not in unreachable:
                found = (tracker := Tracker(entry)).summary()
                entry, state, reason = tracker.entry, found.state, found.reason
        except RovingError as error:
            unreachable.add(entry.target)
            notice(str(error))
        facts = {key: getattr(entry, key) for key in ("name", "id", "target", "created", "command")}
        has_ended = state not in ("pending", "running", "unknown")
        facts |= {"state": state, "reason": reason, "after": [*entry.after.values()]}
        runs.append({**facts, "needs_fetch": has_ended and entry.needs_fetch})
    runs = sorted(runs + of_points, key=lambda run: run["created"])
    rows = [
        (run["name"], run["target"], _state(run), _age(run["created"]), _brief(run["command"]))
        for run in runs
    ]
    text = table(("NAME", "TARGET", "STATE", "AGE", "COMMAND"), rows) if rows else "No runs."
    show_result(runs, text, as_json=as_json)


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
    from roving._cli.sweep_status import show_sweep
    from roving._sweeps.manage import find_run

    if folder := _sweep_named(run, on):
        return show_sweep(folder, as_json)
    found = find_run(run, on).status()
    where = f"{found.target}, on {found.host}" if found.host else found.target
    code = "" if found.exit_status is None else f" with status {found.exit_status}"
    lines = [f"{found.name} ({where}): {found.state}{code}. {found.reason}".strip()]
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


def _sweep_named(name: str, on: str | None) -> Path | None:
    from roving._runs.record import read_record
    from roving._sweeps.manage import find

    # The first release let a run into a sweep's folder.
    return next((folder for folder in reversed(find(name, on)) if not read_record(folder)), None)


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
    from roving._runs import chains

    found = [chains.find(name, on=on) for name in names]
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
    from roving._runs.run import jobs_with_output
    from roving._sweeps.manage import find_run
    from roving.backends import storage_session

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
    from roving._sweeps.manage import find_run
    from roving.backends import Streams, WorkersJob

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
    import termios
    import tty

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
    job, and its tasks wait for the next `scale`. A driver that restarts has its first size again.
    """
    from roving._sweeps.manage import find_run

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
    from roving._sweeps.manage import find_run, stop_by_name

    if (count := stop_by_name(run, on)) is not None:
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
        Argument(metavar="[DIR]", help="Where the run folder goes. By default, runs/NAME."),
    ] = None,
    on: On = None,
    as_json: JsonFlag = False,
) -> None:
    """Bring a run's files to this machine, while it runs or afterwards.

    An ended run's job is then removed. For a sweep, this brings the runs that have ended. If
    another machine submitted the run, its job stays, and what it wrote in its working folder goes
    to files/ in the run folder.
    """
    from roving._sweeps import manage

    if sweep := _sweep_named(run, on):
        if folder:
            raise UsageError(f"{run} is a sweep, which is fetched to {sweep}. Leave DIR out.")
        manage.fetch(sweep)
    path = str(sweep or manage.find_run(run, on, to_fetch=True).fetch(folder))
    show_result({"path": path}, path, as_json=as_json)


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
    from roving._runs import provision
    from roving._sweeps.manage import take_back_ended

    if not discard:
        take_back_ended(on, runs or ())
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
    from roving._runs.provision import copy

    copy(source, destination, on, image)


def invite(
    run: RunArgument,
    to: Annotated[str, Option(metavar="FILE", help="The file to write. Only you can read it.")],
    on: On = None,
) -> None:
    """Write a file with which any machine or pod can join a live run's pool.

    For a Kubernetes Deployment, put the file in a Secret, and run `python3 FILE N` in each pod. A
    machine that leaves is dropped from the pool.
    """
    import tempfile

    from roving._runs.run import Run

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
    from roving._bundle.credentials import JOIN_SCRIPT
    from roving._config import read_text
    from roving._core.wire.frames import new_file

    program = read_text(join).strip()
    if not (program.startswith(JOIN_SCRIPT) and program.endswith("main(fields)")):
        raise UsageError(f"{join} is not a whole invitation. Make one with `roving invite`.")
    # In a new interpreter, since the run's own copy of Roving is to be used, and not this one.
    os.dup2(new_file([program.encode()]), 0)
    os.lseek(0, 0, os.SEEK_SET)
    os.execv(sys.executable, [sys.executable, "-P", "-", str(workers)])


def dashboard(
    host: Annotated[str, Option(metavar="H", help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(metavar="P", min=0, max=65535, help="0 for any.")] = 9800,
) -> None:
    """Watch, compare, stop and submit runs in a browser.

    It prints a URL with its token, which is ROVING_TOKEN, or else one that is made.
    """
    from roving._web.listener import Address, HttpListener
    from roving._web.tokens import VARIABLE, token_for

    require_extra("web", "fastapi", "uvicorn", "httptools")
    from roving._dashboard import app

    token = token_for(Path(home(), "dashboard"))
    with (
        HttpListener(Address(host, port), offers_tls=False) as listener,
        app.dashboard(token.value, host, listener.ip) as served,
    ):
        listener.serve(served)
        url = f"{listener.url}/"
        if is_inside_a_run():  # Its output is kept in the run folder.
            say(f"The page asks for the token that is in {token.file or VARIABLE}.")
        else:
            say("Whoever has this URL can start programs as you. Ctrl-C ends only the dashboard.")
            url += f"#token={quote(token.value, safe='')}"
        try:
            show_result(url, url, as_json=False)
            while True:
                listener.check(wait_seconds=0.5)
        except Stopped:
            return
