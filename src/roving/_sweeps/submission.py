"""The submission that all of a sweep's runs are copies of."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from msgspec.structs import replace

from roving._errors import RovingError
from roving._runs import chains, sweep_record, targets
from roving._runs.index import Entry
from roving._runs.submission import Submission, fetch_ended_runs
from roving._sweeps import points
from roving._variables import POINT
from roving.backends import DriverSpec


class SweepSubmission(Submission):
    """The template of a sweep's runs. Each `member` is a copy, and shares its code and image."""

    _own_options = "ship", "include"
    _may_wait = True
    _is_packed = False
    _awaited: Sequence[Entry] = ()
    _settled_paths: dict[str, list[str]] | None = None

    def _choose_targets(self, given: dict[str, Any]) -> targets.Targets:
        """Keep each run to one CPU and to local workers, unless the options say otherwise."""
        settings, _ = targets.load(given)
        own = {"cpu": settings.cpu or 1, "workers_on": settings.workers_on or "local"}
        return targets.Targets(given | own)

    def _default_name(self, stem: str, run_id: str) -> str:
        """Use the same name each time, so that the same command takes the sweep up again."""
        return stem

    def _refuse_taken_name(self) -> None:
        """Refuse nothing, since the sweep that has this name may be this one."""

    def pack(self, command: list[str]) -> None:
        """Take the code that all of its runs have, unless that has been done."""
        self._pack(command, {})

    def _pack(self, command: list[str], files: Mapping[str, bytes]) -> None:
        """Pack the code once."""
        if not self._is_packed:
            super()._pack(command, files)
        self._is_packed = True

    def can_be_queued(self) -> bool:
        """Whether the engine can take all of its runs now, and wait for its predecessors."""
        going = chains.survey(self.predecessors)[0]
        return self.drivers.queues and chains.for_engine(going, self.backend) is not None

    def prepare(self, command: list[str], files: Mapping[str, bytes] = {}) -> None:
        """Prepare as any run does, and then wait for the predecessors that the engine cannot."""
        super().prepare(command, files)
        going, why = chains.survey(self.predecessors)
        awaited = None if why else chains.for_engine(going, self.backend)
        self._awaited = awaited or ()
        if self.settings.dry_run:
            return
        if awaited is None:
            if why := chains.wait_for(self.predecessors):
                sweep_record.cancel(Path(self.entry.local), why)
                raise RovingError(f"{self.name} is cancelled. {why}")
            going = []
        finished = [each for each in self.predecessors if each not in going]
        code = chains.with_results(
            self._bundle.data if self._bundle else b"", finished, self.backend
        )
        if self._bundle:
            self._bundle.data = code

    def spec(self, command: list[str], slot: int | None = None) -> DriverSpec:
        spec = super().spec(command, slot)
        self.entry, spec = chains.following(self._awaited, self.entry, spec)
        return spec

    def member(self, name: str, point: points.Point) -> Self:
        """Return the submission of the run for one point."""
        member = self._copy_for(name, points.folder_of(point), sweep=self.name)
        if member.entry.works_in_copy:  # Each run keeps its files apart.
            member.entry = replace(member.entry, home=member.entry.local)
        member.variables = {key: points.fill(text, point) for key, text in self.variables.items()}
        member.variables[POINT] = json.dumps(point)
        return member

    def prepare_for_controller(self, command: list[str]) -> None:
        """Prepare, and settle what a controller could not, as it lacks the working folder."""
        fetch_ended_runs(self.entry, os.getcwd())
        self.prepare(command)
        self.drivers.capacity(self.settings.driver_resources)  # It may refuse the runs' size.
        self._settled_paths, self.predecessors = self._search_paths(), []

    def _search_paths(self) -> dict[str, list[str]]:
        return self._settled_paths or super()._search_paths()

    def release(self) -> None:
        """Take the targets down if `down` is set. The runs leave that to the sweep's end."""
        if self.settings.down:
            for backend in self.targets.distinct:
                backend.drivers.down()
