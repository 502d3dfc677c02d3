"""Handing a run or an array to its engine, or to whatever will do so in their turn.

An engine that queues does the waiting itself. Failing that, a follower is left with a controller on
its predecessors' cluster, and failing that with a waiter on this machine.
"""

import functools
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from roving._errors import QueueFull, UsageError
from roving._messages import counted, first_few, inform, notice
from roving._runs import call, chains, index, remote_waiter, targets, validation, waiter
from roving._runs.index import Ending, Entry
from roving._runs.run import Run
from roving._runs.signals import DeferredSignals
from roving._runs.submission import Submission, fetch_ended_runs, in_words
from roving._runs.tracker import Tracker
from roving._runs.waiter import Unsent
from roving._variables import ITEM
from roving.backends import Place


def launch(submission: Submission, command: list[str], files: Mapping[str, bytes] = {}) -> Run:
    """Submit a run, or with `dry_run` print it, and return it."""
    with submission.reserved(command, files) as spec:
        replaced = index.sharing_folder_with(submission.entry)
        (run,) = _launch_all(submission, [(submission.entry, spec)], 1, submission.name)
        if not submission.settings.dry_run:
            index.retire(replaced)
    run._tracker.gives_up = not submission.settings.detach
    return run


class ArraySubmission(Submission):
    """The runs of `submit_all`, which share one snapshot of the code."""

    _may_wait = True

    def _choose_targets(self, given: dict[str, Any]) -> targets.Targets:
        """Keep each run to one CPU, as a cluster would, unless the options say otherwise."""
        return targets.Targets(given | {"cpu": targets.load(given)[0].cpu or 1})

    def launch(
        self, function: Callable[[Any], object], items: Iterable[object], parallel: int | None
    ) -> list[Run]:
        """Submit a run for each item, or with `dry_run` print them, and return the runs."""
        if self.settings.down:
            raise UsageError("down would release the target as the first of these runs ends.")
        pickled = {call.ITEM_FILE.format(n): call.pack_value(item) for n, item in enumerate(items)}
        if not pickled:
            return []
        command, files = self.python(call.__name__), {call.FILE: call.pack(function)}
        if not self.settings.dry_run:
            fetch_ended_runs(self.entry, os.getcwd())
        self.prepare(command, files | pickled)
        at_once = parallel or self.drivers.capacity(self.settings.driver_resources)
        runs = [self._member(command, number) for number in range(len(pickled))]
        what = f"{counted(len(runs), 'run')} of {self.name}"
        if self.settings.dry_run:
            return _launch_all(self, runs, at_once, what)
        with index.reserving(self.entry):
            index.retire(self._replaced())
            return _launch_all(self, runs, at_once, what)

    def _replaced(self) -> list[Entry]:
        """Refuse a folder that is in use, and list the runs that had it before it was deleted."""
        folder = self.entry.local
        validation.refuse_unwritable(Path(folder))
        earlier = [e for e in index.entries() if folder in (e.local, os.path.dirname(e.local))]
        is_used = any(Path(folder).glob("*"))
        if is_used or any(e.needs_fetch or Tracker(e).is_live() for e in earlier):
            raise UsageError(f"{folder} is taken by earlier runs. Choose another name or out.")
        return earlier

    def _member(self, command: list[str], number: int) -> Unsent:
        name = self.drivers.valid_name(f"{self.name}-{number}")
        member = self._copy_for(name, str(number), array=self.name)
        member.variables = {**self.variables, ITEM: str(number)}
        own = call.FILE, call.ITEM_FILE.format(number)
        member._files = {key: self._files[key] for key in own if key in self._files}
        spec = member.spec(command, slot=number)
        return member.entry, spec


def _launch_all(
    submission: Submission, runs: Sequence[Unsent], at_once: int, what: str
) -> list[Run]:
    """Submit or print the runs of a prepared submission. Messages call them `what`."""
    if submission.settings.dry_run:
        print(_render(submission, runs, at_once))
        entries = [each.with_place(Place(each.folder, here=each.local), "") for each, _ in runs]
    else:
        entries = _send(submission, runs, at_once)
        _announce(submission, what, entries[-1])
    return [Run._of(Tracker(entry, submission.backend)) for entry in entries]


def _render(submission: Submission, runs: Sequence[Unsent], at_once: int) -> str:
    going, drivers = chains.survey(submission.predecessors)[0], submission.drivers
    awaited = chains.for_engine(going, submission.backend) or ()
    specs = [chains.following(awaited, *run)[1] for run in runs]
    return drivers.render_all(specs, at_once) if len(specs) > 1 else drivers.render(specs[0])


def _send(submission: Submission, runs: Sequence[Unsent], at_once: int) -> list[Entry]:
    """Submit these runs or leave them to wait, and record them in the index."""
    backend, predecessors = submission.backend, submission.predecessors
    names = {each.key: each.name for each in predecessors}
    runs = [(replace(entry, after=names), spec) for entry, spec in runs]
    going, why = chains.survey(predecessors)
    if why:
        cancelled = [waiter.never_started(entry, Ending("cancelled", why)) for entry, _ in runs]
        for entry in cancelled:
            index.save(entry)
        return cancelled
    if (awaited := chains.for_engine(going, backend)) is not None:
        finished = [each for each in predecessors if each not in going]
        runs = waiter.for_their_turn(runs, finished, awaited, backend)
    send = functools.partial(_send_from_here, submission, runs, at_once, going, awaited is not None)
    if awaited is None and len(runs) == 1 and remote_waiter.is_on_cluster_of(going, backend):
        return remote_waiter.leave(submission, *runs[0], leave_here=send)
    return send()


def _send_from_here(
    submission: Submission,
    runs: Sequence[Unsent],
    at_once: int,
    going: Sequence[chains.AnyPredecessor],
    can_submit: bool,
) -> list[Entry]:
    """Submit the runs that the engine can take now, and leave the rest with a waiter here."""
    backend, predecessors = submission.backend, submission.predecessors
    index.add_followers(entry for entry, _ in runs)
    sent: list[Entry] = []
    with DeferredSignals():  # A job that the engine has taken must get into the index.
        try:
            if can_submit:
                for entry in waiter.submit(runs, backend, at_once, []):
                    sent.append(entry)  # One by one, since the queue may fill up midway.
        except QueueFull:
            if len(runs) == 1:
                raise
        if rest := [*runs[len(sent) :]]:
            after = [each.reference for each in predecessors] if going else []
            orders = waiter.Orders(backend.settings, submission.extras, after, rest, at_once, sent)
            return [*sent, *waiter.leave(orders, going)]
    return sent


def _announce(submission: Submission, what: str, last: Entry) -> None:
    if last.ending:
        notice(f"{what} will not start. {last.ending.reason}".strip())
        return
    limit = submission.settings.time
    limited = f", with a time limit of {in_words(limit)}" if limit else ""
    after = f", to start after {first_few([*last.after.values()])}" if last.after else ""
    inform(f"Submitted {what} to {last.target}{after}{limited}. {_what_survives(submission, last)}")
    if last.is_waiting and not (last.controller or submission.backend.is_here):
        inform(f"A process on this machine submits {last.name} in its turn, so leave it on.")


def _what_survives(submission: Submission, entry: Entry) -> str:
    """Tell the user where a new run's files will be."""
    if entry.array:
        return f"Their run folders will be in {submission.entry.local}."
    if not entry.folder:
        return "It runs its image's own command, and has no run folder."
    when = f"with `roving fetch {entry.name}`" if submission.settings.detach else "when it ends"
    if entry.is_only_in_job and submission.settings.discard:
        return "Its files will not be kept."
    if entry.is_only_in_job:
        return f"Its files are kept {submission.storage.waits_for_fetch()}, and come here {when}."
    others = f" Other files that it writes come here {when}." if entry.has_changes_away else ""
    return f"Its run folder is {entry.shown_folder}.{others}"
