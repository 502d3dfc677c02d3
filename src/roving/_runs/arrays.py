"""The submission of many runs of one function, which share one snapshot of the code."""

import copy
import os
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from roving._errors import UsageError
from roving._messages import counted
from roving._runs import call, index, launching, targets, validation, waiter
from roving._runs.run import Run
from roving._runs.submission import Submission, fetch_ended_runs
from roving._runs.tracker import Tracker
from roving._variables import ITEM


class ArraySubmission(Submission):
    """The runs of `submit_all`. The run for item N is NAME-N, in the folder `runs/NAME/N`."""

    _may_wait = True

    def _choose_targets(self, given: dict[str, Any]) -> targets.Targets:
        """Keep each run to one CPU, as a cluster would, unless the options say otherwise."""
        return targets.Targets(given | {"cpu": targets.load(given)[0].cpu or 1})

    def launch_all(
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
            return launching.launch_all(self, runs, at_once, what)
        with index.reserving(self.entry):
            index.retire(self._replaced())
            return launching.launch_all(self, runs, at_once, what)

    def _replaced(self) -> list[index.Entry]:
        """Refuse a folder that is in use, and list the runs that had it before it was deleted."""
        folder = Path(self.entry.local)
        validation.refuse_unwritable(folder)
        earlier = [e for e in index.entries() if folder in (Path(e.local), Path(e.local).parent)]
        if any(folder.glob("*")) or any(e.needs_fetch or Tracker(e).is_live() for e in earlier):
            raise UsageError(f"{folder} is taken by earlier runs. Choose another name or out.")
        return earlier

    def _member(self, command: list[str], number: int) -> waiter.Unsent:
        member, name = copy.copy(self), self.drivers.valid_name(f"{self.name}-{number}")
        entry = self._place(name, os.urandom(4).hex(), self._wanted / str(number))
        local = os.path.join(self.entry.local, str(number))
        member.entry = replace(entry, local=local, packed=time.time(), array=self.name)
        member.variables = {**self.variables, ITEM: str(number)}
        own = call.FILE, call.ITEM_FILE.format(number)
        member._files = {key: self._files[key] for key in own if key in self._files}
        spec = member.spec(command, slot=number)
        return member.entry, spec
