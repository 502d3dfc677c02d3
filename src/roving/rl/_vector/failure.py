"""What went wrong with some environments, and the error that says so."""

import pickle
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from roving import RovingError, WorkerLost


@dataclass(frozen=True)
class Failure:
    suspects: Sequence[int]
    """The environment that failed, or all those that it may have been."""
    casualties: Sequence[int]
    """Those whose episodes cannot go on."""
    story: str
    worker_ended: bool = False
    pickled: bytes | None = None

    def error(self, advice: str = "") -> RovingError:
        kind = WorkerLost if self.worker_ended else RovingError
        return kind(f"{self.story}\n{advice}".rstrip())

    def original_error(self) -> Exception:
        """Callers tell a missing attribute, say, by the type of the exception."""
        if self.pickled:
            with suppress(Exception):
                if isinstance(original := pickle.loads(self.pickled), Exception):
                    original.add_note(self.story)
                    return original
        return self.error()


def named(indices: Sequence[int]) -> str:
    """The start of a sentence about environments, whose `indices` are in order."""
    if len(indices) == 1:
        return f"Environment {indices[0]}"
    if len(indices) > 2 and indices[-1] - indices[0] == len(indices) - 1:
        return f"Environments {indices[0]} to {indices[-1]}"
    return f"Environments {', '.join(map(str, indices[:-1]))} and {indices[-1]}"
