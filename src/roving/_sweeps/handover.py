"""Handing a sweep to a controller on its cluster, and what the controller then does.

It is sent the sweep's state and its runs' entries, and does just what an attached command does.
`_runs.sweep_controllers` has the way back. A sweep is extended by taking it back and handing it
over again, so the runs that are going never notice, and a controller needs no port. A fresh clone
finds it by a digest in its job's annotation.
"""

import contextlib
import functools
import getpass
import io
import os
import subprocess
import sys
import tarfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from importlib import util
from pathlib import Path

import msgspec

from roving._errors import RovingError
from roving._messages import describe_size, inform
from roving._runner import exec_helper
from roving._runs import chains, controller, index, lookup, sweep_controllers, sweep_record
from roving._runs.files import write_whole, writing
from roving._runs.index import Entry, SweepRequest
from roving._runs.lease import Lease
from roving._runs.run import output
from roving._runs.sweep_controllers import FOLDER, HOME, SWEEP
from roving._runs.tracker import Tracker
from roving._sweeps import progress
from roving._sweeps.points import Point
from roving._sweeps.progress import PointStatus
from roving._sweeps.sweep import Sweep
from roving._variables import BUNDLE, RUN_DIR, RUN_ID
from roving.backends import Gone, storage_session

_POINTS, _STATE = "points.json", "state.tar"
_OF_THE_TABLE = "run.json", "metrics.jsonl", "*/run.json", "*/metrics.jsonl"


# Finding a sweep's controllers.


def request_of(sweep: Sweep) -> SweepRequest:
    """Describe a command, before it is prepared, so that a later one can be compared with it."""
    backend = sweep.submission.backend
    left_out = "detach", "up", *backend.client_options
    settings = {k: v for k, v in backend.settings.changed().items() if k not in left_out}
    identity, plan = sweep.describe()
    parts = [_owner(), identity], plan, [sweep.plan.parallel, sweep.plan.ranking, repr(settings)]
    key, plan, options = map(sweep_record.digest, parts)
    return SweepRequest(key, plan, options, not sweep.plan.is_adaptive)


def _owner() -> list[str]:
    """Name the project and its user as a fresh clone would, since others share the cluster."""

    def git(*words: str) -> str:
        with contextlib.suppress(OSError):
            return subprocess.run(["git", *words], capture_output=True, text=True).stdout.strip()
        return ""

    # The first commit would not do, since a shallow clone lacks it.
    origin = git("config", "remote.origin.url").removesuffix("/").removesuffix(".git")
    project = "/".join(origin.replace(":", "/").split("/")[-2:])
    place = [project, git("rev-parse", "--show-prefix")] if project else [Path.cwd().name]
    with contextlib.suppress(OSError, KeyError):  # A container's user may have no name.
        return [*place, git("config", "user.email") or getpass.getuser()]
    return place


def take_up(sweep: Sweep, request: SweepRequest) -> Tracker | None:
    """Take the sweep back from the controllers that have ended, and return one that has not."""
    backend = sweep.submission.backend
    sweep.refuse_folder()
    listed = []
    with contextlib.suppress(RovingError):  # What is wrong with the target is said later.
        listed = [] if backend.is_here else lookup.known_to(backend, backend.settings.target)
    controllers = [entry for entry in listed if entry.request and entry.request.key == request.key]
    sweep_controllers.adopt(controllers, sweep.folder)
    # On a shared disk, another home may have started runs in this very folder.
    known = {entry.local for entry in index.of_sweep(sweep.folder)}
    for local, entry in {e.local: e for e in listed if e.sweep and not e.is_controller}.items():
        if backend.storage.is_shared and Path(local).parent == sweep.folder and local not in known:
            index.save(entry)
    return sweep_controllers.settle(sweep.folder)


def follow(run: Tracker) -> None:
    """Show a controller's progress until it ends."""
    with storage_session():
        for _, data in output(run, follow=True):
            sys.stderr.buffer.write(data)
            sys.stderr.flush()


def points_in(run: Tracker) -> list[PointStatus] | None:
    """Read what a controller last wrote of its points, or return None if it has not begun."""
    kept = Path(run.entry.local, f".points-{run.entry.id}.json")
    is_final = not run.is_live()  # Reading an ended job's files may take a pod, so do that once.
    with (
        contextlib.suppress(FileNotFoundError, Gone, msgspec.DecodeError),
        contextlib.nullcontext(kept) if kept.exists() else run.reading(_POINTS) as path,
    ):
        content = path.read_bytes()
        if is_final and kept.parent.is_dir() and path != kept:
            write_whole(kept, content)
        return msgspec.json.decode(content, type=list[PointStatus])
    return None


# Handing over.


def hand_over(sweep: Sweep, request: SweepRequest) -> Tracker:
    """Leave the sweep to a new controller, which takes the place of a live one.

    Raises:
        CannotControl: The target cannot have one. The sweep is then this machine's.
    """
    runs, folder = sweep.submission, sweep.folder
    with index.reserving(runs.entry):
        if earlier := sweep_controllers.settle(folder):
            inform(f"{sweep.name} gets a new controller. The runs that have started go on.")
            earlier.stop()
            sweep.include(_unfinished(earlier))
            sweep_controllers.settle(folder)
        controller.check(runs)
        if going := chains.survey(runs.predecessors)[0]:
            raise controller.CannotControl(f"Only this machine can tell when {going[0].name} ends.")
        is_new = not sweep_record.read(folder)
        with sweep.held():
            entries = _entries_to_send(folder)
            runs.extras |= sweep.extras
            # The runs that are going may need the hosts.
            is_going = not all(entry.ending for entry in entries)
            with contextlib.nullcontext() if is_going else runs.targets.down_on_error():
                runs.prepare_for_controller(sweep.plan.command)
            files = {} if runs.storage.is_shared else {_STATE: _pack_state(sweep)}
        work = functools.partial(_control, sweep, entries, is_new)
        facts = {"sweep": sweep.name, "local": str(folder / FOLDER), "request": request}
        run = controller.submit(
            runs,
            f"{sweep.name}-{FOLDER}",
            runs.out / FOLDER,
            work,
            files,
            sweep.plan.command,
            **facts,
        )
        sweep_controllers.set_mark(run.entry, "submitted")
    controller.await_start(run)
    if not runs.storage.is_shared:
        sweep_controllers.disown(
            [entry for entry in entries if not sweep_controllers.is_concluded(entry)],
            is_foreign=True,
        )
    return run


def _unfinished(stopped: Tracker) -> dict[str, Point]:
    """Return the points that a controller had yet to start or to fetch."""
    if (points := points_in(stopped)) is None:  # It never began, so it was to do them all.
        points = progress.read(Path(stopped.entry.local).parent, None)
    left = progress.WAITING, progress.SUBMITTED
    return {point.folder: point.parameters for point in points if point.state in left}


def _entries_to_send(folder: Path) -> list[Entry]:
    """Fetch the runs that ended with no one attached, and return the entries of all runs."""
    runs = [Tracker(entry) for entry in index.of_sweep(folder) if not entry.is_controller]
    for run in runs:
        if run.entry.needs_fetch and not run.is_live():
            run.conclude()
    return [run.entry for run in runs]


def _pack_state(sweep: Sweep) -> bytes:
    """Archive the sweep's own files, and of each run what the table and the search need."""
    folder, data = sweep.folder, io.BytesIO()
    paths = [path for path in folder.glob("*.json") if path.is_file()]
    whole = sweep.folders_to_resume()
    for name in sweep_record.read(folder)["runs"]:
        patterns = ("**/*",) if name in whole else _OF_THE_TABLE
        paths += (p for each in patterns for p in (folder / name).glob(each) if p.is_file())
    with tarfile.open(fileobj=data, mode="w", dereference=True) as archive:
        names = {path.relative_to(folder) for path in paths}
        for part in sorted(names.union(*(each.parents for each in names))):
            archive.add(folder / part, str(SWEEP / part), recursive=False)
    if data.tell() > (limit := sweep.submission.settings.ship_limit) << 20:
        raise controller.CannotControl(
            f"It would be sent {describe_size(data.tell())} of earlier results, and `ship_limit` "
            f"is {limit:,} MB."
        )
    return data.getvalue()


# Inside the controller.


def _control(
    sweep: Sweep,
    entries: Sequence[Entry],
    is_new: bool,
    report_ready: Callable[[], None],
) -> int:
    """See the sweep through, and return 0 if all of its runs have ended well."""
    own, runs = Path(os.environ[RUN_DIR]), sweep.submission
    if missing := [extra for extra in sweep.extras if not util.find_spec(extra)]:
        raise RovingError(f"It needs {missing[0]}. {runs.backend.remedy_for_packages()}")
    runs.drivers.check_controller()
    if not runs.storage.is_shared:
        os.environ["ROVING_HOME"] = str(own / HOME)
        sweep.move_to(own / SWEEP)
        # On a volume there may be an earlier controller's state, which a fresh clone lacks.
        if not (controller.has_started_before() or (is_new and sweep_record.read(sweep.folder))):
            _unpack_state(
                sweep.folder,
                [sweep_controllers.moved(e, sweep.folder, runs.backend) for e in entries],
            )
    with sweep.taken(_runs_before(own, sweep.folder)), _reporting(sweep, own / _POINTS):
        report_ready()
        sweep.start()
        sweep.see_through()
        ranked = sweep.tabulate()
    runs.release()
    return int(bool(ranked.unfinished))


def _runs_before(own: Path, folder: Path) -> set[str]:
    """Return the ids of the runs that the sweep had when this controller first started.

    Only those are redone. So a controller that is evicted does not retry its own failed runs.
    """
    if not (path := own / f".before-{os.environ[RUN_ID]}.json").exists():
        write_whole(path, msgspec.json.encode([entry.id for entry in index.of_sweep(folder)]))
    return msgspec.json.decode(path.read_bytes(), type=set[str])


def _unpack_state(folder: Path, entries: Sequence[Entry]) -> None:
    with writing(folder):
        for name in sweep_record.read(folder).get("runs", ()):
            # The user may have deleted one, to have it done again.
            for path in (p for pattern in _OF_THE_TABLE for p in (folder / name).glob(pattern)):
                path.unlink()
        with open(Path(os.environ[BUNDLE], _STATE), "rb") as archive:
            exec_helper.unpack(archive, str(folder), exactly=True)
    Lease(folder).release()  # Or the sweep would take these entries for a deleted one's.
    for entry in index.entries():
        index.forget(entry)
    for entry in entries:
        index.save(entry)


@contextlib.contextmanager
def _reporting(sweep: Sweep, path: Path) -> Iterator[None]:
    """Within this block, keep the list of the points up to date."""
    is_over, written = threading.Event(), b""

    def report() -> None:
        nonlocal written
        content = msgspec.json.encode(progress.read(sweep.folder, sweep.folders))
        if content != written:
            write_whole(path, content)
            written = content

    def keep_reporting() -> None:
        pause = 0.5
        while not is_over.wait(pause):
            began = time.monotonic()
            with contextlib.suppress(RovingError):  # The sweep itself reports a full disk.
                report()
            pause = max(0.5, 20 * (time.monotonic() - began))

    report()
    (thread := threading.Thread(target=keep_reporting, name="roving-points")).start()
    try:
        yield
    finally:
        is_over.set()
        thread.join()
        report()
