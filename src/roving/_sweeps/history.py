"""`search.json`: all that a sweep's search has chosen and decided.

A decision is written before it is acted on. So a controller that takes over, on any machine, needs
only this file and the runs' own folders.
"""

from pathlib import Path

import msgspec

from roving._errors import UsageError
from roving._runs.files import content_of, write_whole
from roving._runs.index import Ending

FILE = "search.json"


class Trial(msgspec.Struct, omit_defaults=True):
    """One run of a search."""

    point: dict[str, str]
    rungs: list[float | None] = []
    """Its metric at each rung of ASHA that it has been judged at."""
    state: str = ""
    """`pruned` or `replaced`, once it is not to go on."""
    reason: str = ""
    parent: str = ""
    """In PBT, the folder of the run that it began as a copy of."""
    first_steps: int = 0
    """How many steps that run had taken."""
    inherited: dict[str, str] = {}
    """Settings of that run which the copy must be given again."""


class History(msgspec.Struct):
    """The contents of `search.json`."""

    trials: dict[str, Trial] = {}
    """The runs, by the names of their folders."""
    length: float = 0
    """How many steps a whole run takes, once that is known."""
    step_key: str = ""
    """What counts those steps, if the usual key has turned out to start again in each epoch."""
    round_end: int = 0
    """In PBT, the steps at which the present round ends."""

    def verdict_on(self, folder: str) -> Ending | None:
        """Return how the run in a folder of this name is to end, if that has been decided."""
        trial = self.trials.get(folder)
        return Ending(trial.state, trial.reason) if trial and trial.state else None

    def write(self, folder: Path) -> None:
        write_whole(folder / FILE, msgspec.json.format(msgspec.json.encode(self)) + b"\n")


def read(folder: Path) -> History:
    """Read a sweep's history. One that does not search has an empty one."""
    try:
        return msgspec.json.decode(content_of(folder / FILE, b"{}"), type=History)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise UsageError(
            f"{folder / FILE} is damaged: {error}. Restore it, or choose another --name."
        ) from None
