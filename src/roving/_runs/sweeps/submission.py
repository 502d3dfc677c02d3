"""From a sweep's launch options to those of each of its runs."""

import copy
import json
import os
import time
from collections.abc import Mapping
from typing import Any, Self

from msgspec.structs import replace

from roving._backends.base import local_path
from roving._runs import targets
from roving._runs.submission import Submission
from roving._runs.sweeps import points
from roving._shipping.parcel import Parcel
from roving._variables import POINT


class SweepSubmission(Submission):
    """It is never launched itself. Its runs are, and share what `prepare` has made."""

    _own_options = "ship", "include"
    _is_packed = False

    def _choose_targets(self, given: dict[str, Any]) -> targets.Targets:
        """Each run keeps to one CPU unless told otherwise."""
        settings, _ = targets.load(given)
        own = {"cpu": settings.cpu or 1, "workers_on": settings.workers_on or "local"}
        return targets.Targets(given | own)

    def _default_name(self, stem: str, run_id: str) -> str:
        """The same each time, so that the same command takes it up again."""
        return stem

    def _refuse_taken_name(self) -> None:
        """The sweep that has this name may be this one."""

    def pack(self, command: list[str]) -> None:
        """Take the code that all of its runs have, unless that has been done."""
        self._pack(command, {})

    def _pack(self, command: list[str], files: Mapping[str, bytes]) -> None:
        """Runs wait for their turn on this machine too, so their code is frozen here as well."""
        if self._is_packed:
            return
        super()._pack(command, files)
        if self.backend.is_here and self.settings.ship:
            volumes = map(local_path, self.settings.volumes)
            self._parcel = Parcel.of_code(self.settings, volumes, command=command)
        self._is_packed = True

    def member(self, name: str, point: points.Point) -> Self:
        member, folder = copy.copy(self), points.folder_of(point)
        entry = self._place(name, os.urandom(4).hex(), self._wanted / folder)
        local = os.path.join(self.entry.local, folder)
        home = local if entry.works_in_copy else ""  # Each run keeps its files apart.
        member.entry = replace(entry, local=local, home=home, packed=time.time(), sweep=self.name)
        member.variables = {key: points.fill(text, point) for key, text in self.variables.items()}
        member.variables[POINT] = json.dumps(point)
        return member

    def release(self) -> None:
        """Its runs leave `down` to its end."""
        for launcher in self.targets.launchers() if self.settings.down else ():
            launcher.down()
