"""Leaving a follower with a controller on its predecessors' cluster, so no laptop need stay on.

The controller is a waiter like any other, in a world of its own: a copy of the follower's working
folder, and an index of the runs before it that were still going. Their jobs stay on the engine
until it has read their files, even if those have come home meanwhile.
"""

import contextlib
import functools
import io
import os
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from msgspec.structs import replace

from roving._bundle import merging
from roving._errors import RovingError
from roving._messages import inform, say
from roving._runner.common import unpack
from roving._runs import chains, controller, index, lookup, waiter
from roving._runs.files import RUNS
from roving._runs.index import Entry
from roving._runs.signals import DeferredSignals
from roving._runs.submission import Submission
from roving._runs.tracker import CANCELLED, Tracker, waits_for
from roving.backends import Backend, DriverSpec


def is_on_cluster_of(going: Sequence[chains.AnyPredecessor], backend: Backend) -> bool:
    """Whether all that these are waiting for is in the hands of this backend's engine."""
    settings, entries = backend.settings.changed(), (each.on_engine() for each in going)
    return not backend.storage.is_shared and all(e and e.shares_cluster(settings) for e in entries)


def leave(
    submission: Submission, entry: Entry, spec: DriverSpec, leave_here: Callable[[], list[Entry]]
) -> list[Entry]:
    """Leave a run with a controller, or with `leave_here` if its target can have none."""
    name = os.urandom(4).hex()
    with contextlib.ExitStack() as stack:
        stack.enter_context(index.holding_waiter(name))  # Until another waiter has taken over.
        stack.callback(index.forget_waiter, name)
        try:
            controller.check(submission)
            job = _submit_controller(submission, replace(entry, waiter=name), spec)
            controller.await_start(job)
        except controller.CannotControl as error:
            with index.fetching(entry):  # A stop may be what has ended the controller.
                if not ((latest := index.load(entry.id)) and latest.ending):
                    inform(f"{entry.target} cannot start this run by itself. {error}")
                    return leave_here()
    return [index.load(entry.id) or entry]


def _submit_controller(submission: Submission, entry: Entry, spec: DriverSpec) -> Tracker:
    """Record a run in the index, and submit the controller that will submit it."""
    predecessors = submission.predecessors
    chain = [*predecessors, *chains.before(predecessors)]
    held = sorted(filter(None, (each.on_engine() for each in chain)), key=lambda e: e.created)
    waiting = waits_for([each.name for each in chains.survey(predecessors)[0]])
    entry = replace(entry, waiting=waiting, holds=[e.id for e in held if not e.ending])
    out, shown = submission.out / "logs/waiter", ["waits", "to", "submit", entry.name]
    # A stop must wait until there is a controller to stop.
    with index.fetching(entry), contextlib.ExitStack() as undo:
        index.save(entry)
        index.add_followers([entry])
        undo.callback(index.forget, entry)
        try:
            work = _work(submission, entry, spec, chain)
            with DeferredSignals():
                job = controller.submit(submission, f"{entry.name}-waiter", out, work, {}, shown)
                undo.pop_all()
                index.forget(job.entry)  # It is a part of the run.
                Tracker(entry).update(controller=job.entry.job)
        except controller.CannotControl:
            undo.pop_all()  # It will wait here instead, and a stop must still find it.
            raise
    return job


def _work(
    submission: Submission, entry: Entry, spec: DriverSpec, chain: Sequence[chains.AnyPredecessor]
) -> controller.Work:
    """Pack the files of the runs that have ended, and return the work that sees to the others."""
    for earlier in filter(None, map(index.load, entry.holds)):
        with index.fetching(earlier):  # Whoever began to remove its job has then finished.
            pass
    going = [each for each in chain if chains.survey([each])[0]]
    entries = [_portable(held) for each in going if (held := each.on_engine())]
    if len(entries) < len(going):
        raise controller.CannotControl("A run before it is in the hands of this machine.")
    ids, direct = {each.id for each in entries}, submission.predecessors
    if why := chains.survey([each for each in direct if each not in going])[1]:
        raise controller.CannotControl(why)
    code = chains.with_results(spec.bundle, direct, submission.backend, without=ids)
    # A fetch has brought these from a run that is not done with them.
    stale = merging.delivered(os.path.realpath("."), ids)
    after = [_place_of(each.key, each.name) for each in going if each in direct]
    spec = spec._replace(bundle=code)
    return functools.partial(_control, submission.backend, entry, spec, entries, after, stale)


def _place_of(key: str, name: str) -> str:
    """Return a run's id, or a folder's path in a copy of the working folder."""
    return chains.place_in_copy(key, name) if os.path.isabs(key) else key


def _portable(entry: Entry) -> Entry:
    """Return an entry whose paths are relative to a copy of the working folder."""
    if entry.sweep:
        folder = Path(entry.local)
        local = os.path.join(chains.place_in_copy(str(folder.parent), entry.sweep), folder.name)
    else:
        local = chains.place_in_copy(entry.local, entry.name)
    if entry.home != os.getcwd():  # What it changes belongs in another working folder.
        entry = entry.without_changes_away()
    after = {_place_of(key, name): name for key, name in entry.after.items()}
    return replace(entry, local=local, after=after, is_foreign=True, holds=[])


def _control(
    backend: Backend,
    entry: Entry,
    spec: DriverSpec,
    entries: Sequence[Entry],
    after: Sequence[str],
    stale: Sequence[str],
    report_ready: Callable[[], None],
) -> int:
    """Wait for the predecessors and submit the run, inside the controller."""
    backend.drivers.check_controller()
    is_restarted = controller.has_started_before()
    report_ready()
    if is_restarted and lookup.job_of(entry, backend):
        return 0
    with tempfile.TemporaryDirectory(prefix="roving-") as scratch:
        os.environ["ROVING_HOME"] = os.path.join(scratch, "home")
        shipped = _enter_copy(spec.bundle, Path(scratch), stale)
        for each in entries:
            index.save(_settled(each, backend))
        references = [index.load(key) or os.path.abspath(key) for key in after]
        entry = replace(entry, after={}, holds=[], local=os.path.abspath(RUNS / entry.name))
        index.save(entry)
        orders = waiter.Orders(backend.settings, (), references, [(entry, spec)], 1, [], shipped)
        waiter.Waiter(orders).see_through()
        if not (outcome := index.load(entry.id)):
            raise RovingError("The controller has lost its own files.")
    if not outcome.ending:
        return 0
    say(" ".join(outcome.ending.reason.split()))
    return CANCELLED if outcome.ending.state == "cancelled" else 1


def _enter_copy(bundle: bytes, scratch: Path, stale: Sequence[str]) -> list[str]:
    """Move into a copy of the working folder, and list its files."""
    if bundle:
        unpack(io.BytesIO(bundle), str(scratch))
    (folder := scratch / "code").mkdir(exist_ok=True)
    os.chdir(folder)
    for name in stale:
        Path(name).unlink(missing_ok=True)
    return [str(path) for path in Path().rglob("*") if path.is_file() and not path.is_symlink()]


def _settled(entry: Entry, backend: Backend) -> Entry:
    """Return a portable entry for this process, whose working folder is the copy."""
    local, settings = os.path.abspath(entry.local), lookup.reached_through(backend, entry.settings)
    home = entry.home and (local if entry.sweep else os.getcwd())
    after = {os.path.abspath(key) if "/" in key else key: n for key, n in entry.after.items()}
    return replace(entry, local=local, home=home, settings=settings, after=after)
