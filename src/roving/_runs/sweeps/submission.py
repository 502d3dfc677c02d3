"""From a sweep's launch options to those of each of its runs."""

import copy
import json
import os
from typing import Any, Self

from msgspec.structs import replace

from roving._runs import targets
from roving._runs.submission import Submission
from roving._runs.sweeps import points
from roving._variables import POINT


class SweepSubmission(Submission):
    """It is never launched itself. Its runs are, and share what `prepare` has made."""

    def _choose_targets(self, given: dict[str, Any]) -> targets.Targets:
        """Each run keeps to one CPU unless told otherwise."""
        settings, _ = targets.load(given)
        own = {"cpu": settings.cpu or 1, "workers_on": settings.workers_on or "local"}
        return targets.Targets(given | own)

    def _default_name(self, stem: str, run_id: str) -> str:
        """The same each time, so that the same command takes it up again."""
        return stem

    def member(self, name: str, point: points.Point) -> Self:
        member, folder = copy.copy(self), points.folder_of(point)
        entry = self._place(name, os.urandom(4).hex(), self._wanted / folder)
        member.entry = replace(entry, local=os.path.join(self.entry.local, folder), sweep=self.name)
        member.variables = {key: points.fill(text, point) for key, text in self.variables.items()}
        member.variables[POINT] = json.dumps(point)
        return member

    def release(self) -> None:
        """Its runs leave `down` to its end."""
        for launcher in self.targets.launchers() if self.settings.down else ():
            launcher.down()
