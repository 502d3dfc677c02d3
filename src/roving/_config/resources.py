"""What each worker needs, and `meta`, which says it on a function."""

import math
import re
from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple, TypeVar

from roving._errors import UsageError

ATTRIBUTE = "__roving_meta__"
_MEGABYTES = {"k": 1 / 1024, "m": 1, "": 1, "g": 1024, "t": 1024**2}
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_SPAN = r"(\d+(?:\.\d+)?) ?([smhd]) ?"
# Slurm's. With one colon it is hours to some and minutes to others.
_CLOCK = r"(?:(\d+)-)?(\d+):([0-5]\d):([0-5]\d)"

_F = TypeVar("_F", bound=Callable[..., object])


class Resources(NamedTuple):
    cpu: float | None = None
    gpu: int | None = None
    memory: int | None = None
    """In MB."""

    def __str__(self) -> str:
        asked = [f"{key}={value}" for key, value in self._asdict().items() if value is not None]
        return ", ".join(asked) or "no request"

    def or_else(self, defaults: "Resources") -> "Resources":
        return defaults._replace(**{k: v for k, v in self._asdict().items() if v is not None})

    def times(self, workers: int) -> "Resources":
        return Resources(*(None if each is None else each * workers for each in self))  # type: ignore[arg-type]

    def exceed(self, other: "Resources") -> bool:
        given = other._replace(cpu=other.cpu or 1)
        return any((own or 0) > (theirs or 0) for own, theirs in zip(self, given, strict=True))

    def fits_in(self, machine: "Resources") -> int:
        """How many times. What the machine does not state is no limit, but for its CPUs."""
        pairs = zip(self._replace(cpu=self.cpu or 1), machine, strict=True)
        return min(int(has / own) for own, has in pairs if own and has is not None)


def parse(cpu: float | None, gpu: int | None, memory: float | str | None) -> Resources:
    if cpu is not None and not (isinstance(cpu, int | float) and 0 < cpu < math.inf):
        raise UsageError(f"cpu must be a number above 0, not {cpu!r}.")
    if gpu is not None and not (isinstance(gpu, int) and gpu >= 0):
        raise UsageError(f"gpu must be a whole number, 0 or more, not {gpu!r}.")
    return Resources(cpu, gpu, None if memory is None else megabytes(memory))


def megabytes(size: float | str) -> int:
    match = re.fullmatch(r"(\d*\.?\d+) *(?:([kmgt])i?b?)?", str(size).strip().lower())
    if not match or not float(match[1]):
        raise UsageError(f'memory must be a number of MB, or a size such as "4G", not {size!r}.')
    return math.ceil(float(match[1]) * _MEGABYTES[match[2] or ""])


def seconds(span: float | str) -> float | str:
    """A span such as "1h30m" or "1:30:00" in seconds. Anything else is for the caller to judge."""
    if clock := re.fullmatch(_CLOCK, str(span)):
        span = "{}d{}h{}m{}s".format(*clock.groups("0"))
    if not isinstance(span, str) or not re.fullmatch(f"(?:{_SPAN})+", span.lower()):
        return span
    return sum(float(count) * _SECONDS[unit] for count, unit in re.findall(_SPAN, span.lower()))


def meta(
    *, cpu: float | None = None, gpu: int | None = None, memory: float | str | None = None
) -> Callable[[_F], _F]:
    """Say what each worker that runs the decorated function needs. `memory` is MB, or "4G"."""
    resources = parse(cpu, gpu, memory)

    def decorate(function: _F) -> _F:
        setattr(function, ATTRIBUTE, resources)
        return function

    return decorate


def of(function: object) -> Resources | None:
    while type(function) is partial and not hasattr(function, ATTRIBUTE):
        function = function.func
    found = getattr(function, ATTRIBUTE, None)
    return found if type(found) is Resources else None


def largest(requests: Iterable[Resources]) -> Resources | None:
    """What satisfies all of `requests`, if there are any."""
    columns = list(zip(*requests, strict=True))
    if not columns:
        return None
    return Resources(*(max(filter(None, column), default=None) for column in columns))
