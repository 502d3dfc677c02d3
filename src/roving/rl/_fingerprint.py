"""Telling whether an environment or an objective is the one that a run was made with.

Its name cannot tell, and nor can its source, most edits of which change nothing that matters. So a
run keeps the values that it holds, and what it answers to fixed inputs. Only what is the same each
time counts, and only what both sides have is compared.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import msgspec

from roving._errors import UsageError
from roving._runs.checkpoints import Checkpoint
from roving._runs.folder import RunFolder
from roving.rl._values import Value

ROUNDS = 2
"""How often a fingerprint is taken, to see what repeats."""
PLAY_SECONDS = 1
"""A slow environment or objective is asked less."""

# A coin may come up the same twice, so a difference is believed only after this many rounds.
_ROUNDS_TO_BE_SURE = 8
# Another processor rounds otherwise, and a simulation lets that grow.
_VALUE_TOLERANCE, _ANSWER_TOLERANCE = 1e-6, 1e-4
# Answers with a little noise still count, where they differ by many times as much.
_MOST_NOISE, _NOISE_MARGIN = 0.1, 10
_MOST_SHOWN = 3


class Fingerprint(msgspec.Struct, frozen=True):
    values: dict[str, Value]
    answers: dict[str, list[float]]
    """Series of numbers, such as an episode's rewards. One that is cut short is still good."""
    versions: str = ""
    """For a library's own environment, which stays itself in another version."""
    noise: float = 0.0
    """How far its answers differ from one time to the next, as a share of their size."""

    @classmethod
    def stored_in(cls, checkpoint: Checkpoint) -> "Fingerprint | None":
        return msgspec.convert(checkpoint.facts.get("fingerprint"), cls | None)

    @classmethod
    def of_rounds(cls, rounds: Sequence["Fingerprint"]) -> "Fingerprint":
        """What is the same in all. Where chance shows in one answer, it may be as large in any."""
        first, *others = rounds
        values = {
            name: value
            for name, value in first.values.items()
            if all(name in each.values and _is_same(value, each.values[name]) for each in others)
        }
        noise = max((gap for each in others for gap in first._gaps(each).values()), default=0.0)
        return cls(values, first.answers if noise < _MOST_NOISE else {}, first.versions, noise)

    def changes(self, now: "Fingerprint") -> list[str]:
        if self.versions != now.versions and self.versions and now.versions:
            return []
        found = [
            _in_words(name, was, now.values[name])
            for name, was in self.values.items()
            if name in now.values and not _is_same(was, now.values[name])
        ]
        slack = _ANSWER_TOLERANCE + _NOISE_MARGIN * max(self.noise, now.noise)
        others = [f"it gives other {name}" for name, gap in self._gaps(now).items() if gap > slack]
        return list(dict.fromkeys(found))[:_MOST_SHOWN] or others[:1]

    def _gaps(self, now: "Fingerprint") -> dict[str, float]:
        """For each series, its largest difference as a share of its largest number."""

        def gap(before: list[float], after: list[float]) -> float:
            pairs = list(zip(before, after, strict=False))
            size = max((abs(was) for was, _ in pairs), default=0) + 1e-8
            return max((abs(was - is_now) for was, is_now in pairs), default=0) / size

        return {name: gap(each, now.answers.get(name, [])) for name, each in self.answers.items()}


class Comparison(NamedTuple):
    now: Fingerprint
    changes: list[str]


def compare(stored: Fingerprint | None, take: Callable[[int], Fingerprint]) -> Comparison:
    """`take` makes a fingerprint in so many rounds. Runs of the first release stored none."""
    now = take(ROUNDS)
    if stored and stored.changes(now):
        now = take(_ROUNDS_TO_BE_SURE)
    return Comparison(now, stored.changes(now) if stored else [])


def refuse_to_resume(folder: RunFolder, kind: str, changes: list[str]) -> UsageError:
    """The error to raise. The folder stays as the last attempt left it."""
    folder.withdraw()
    return UsageError(
        f"{folder.path} holds a run on another {kind}: {'; '.join(changes)}. Choose another folder "
        "(--out or --name) to keep it, or add --fresh to replace it. If the change does not "
        "matter, set resume_anyway=true."
    )


def _is_same(was: Value, now: Value) -> bool:
    if (
        isinstance(was, int | float)
        and isinstance(now, int | float)
        and float in map(type, (was, now))
    ):
        return math.isclose(was, now, rel_tol=_VALUE_TOLERANCE)
    return was == now


def _in_words(name: str, was: Value, now: Value) -> str:
    if isinstance(was, str) or isinstance(now, str) or name.endswith(" (checksum)"):
        return f"{name.removesuffix(' (checksum)').removesuffix(' (keys)')} has changed"
    return f"{name.partition('#')[0]} was {was} and is now {now}"
