"""`Resources`, which is what a process needs, and `meta`, which declares it on a function."""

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
    """A request for CPUs, GPUs and memory. None means that no amount was asked for."""

    cpu: float | None = None
    gpu: int | None = None
    memory: int | None = None
    """The memory in MB."""

    def __str__(self) -> str:
        asked = [f"{key}={value}" for key, value in self._asdict().items() if value is not None]
        return ", ".join(asked) or "no request"

    def or_else(self, defaults: "Resources") -> "Resources":
        """Fill in from `defaults` what this request leaves out."""
        return defaults._replace(**{k: v for k, v in self._asdict().items() if v is not None})

    def times(self, workers: int) -> "Resources":
        """Return what this many workers need together."""
        return Resources(*(None if each is None else each * workers for each in self))  # type: ignore[arg-type]

    def exceed(self, other: "Resources") -> bool:
        """Whether this asks for more of anything than `other`, which has at least one CPU."""
        given = other._replace(cpu=other.cpu or 1)
        return any((own or 0) > (theirs or 0) for own, theirs in zip(self, given, strict=True))

    def fits_in(self, machine: "Resources") -> int:
        """Count how many times this fits in a machine. An amount that it lacks is no limit."""
        pairs = zip(self._replace(cpu=self.cpu or 1), machine, strict=True)
        return min(int(has / own) for own, has in pairs if own and has is not None)


def parse(cpu: float | None, gpu: int | None, memory: float | str | None) -> Resources:
    """Check a request as the user gave it."""
    if cpu is not None and not (isinstance(cpu, int | float) and 0 < cpu < math.inf):
        raise UsageError(f"cpu must be a number above 0, not {cpu!r}.")
    if gpu is not None and not (isinstance(gpu, int) and gpu >= 0):
        raise UsageError(f"gpu must be a whole number, 0 or more, not {gpu!r}.")
    return Resources(cpu, gpu, None if memory is None else megabytes(memory))


def megabytes(size: float | str) -> int:
    """Read a number of MB, or a size such as "4G"."""
    match = re.fullmatch(r"(\d*\.?\d+) *(?:([kmgt])i?b?)?", str(size).strip().lower())
    if not match or not float(match[1]):
        raise UsageError(f'memory must be a number of MB, or a size such as "4G", not {size!r}.')
    return math.ceil(float(match[1]) * _MEGABYTES[match[2] or ""])


def seconds(span: float | str) -> float | str:
    """Read a span such as "1h30m" or "1:30:00". Any other value is returned as it is."""
    if clock := re.fullmatch(_CLOCK, str(span)):
        span = "{}d{}h{}m{}s".format(*clock.groups("0"))
    if not isinstance(span, str) or not re.fullmatch(f"(?:{_SPAN})+", span.lower()):
        return span
    return sum(float(count) * _SECONDS[unit] for count, unit in re.findall(_SPAN, span.lower()))


def meta(
    *, cpu: float | None = None, gpu: int | None = None, memory: float | str | None = None
) -> Callable[[_F], _F]:
    """Declare what each worker that runs the decorated function needs.

    What is left out comes from the settings `worker_cpu`, `worker_gpu` and `worker_memory`.

    Args:
        cpu: The number of CPUs, which may be a fraction.
        gpu: The number of GPUs.
        memory: A number of MB, or a size such as "4G".

    Raises:
        UsageError: A value is out of range, or is not a number or a size.

    Example:
        >>> @roving.meta(cpu=4, memory="8G")
        ... def simulate(seed): ...
        >>> roving.Process(target=simulate, args=(0,)).start()
    """
    resources = parse(cpu, gpu, memory)

    def decorate(function: _F) -> _F:
        setattr(function, ATTRIBUTE, resources)
        return function

    return decorate


def of(function: object) -> Resources | None:
    """Return what `meta` declared for a function, looking through `functools.partial`."""
    while type(function) is partial and not hasattr(function, ATTRIBUTE):
        function = function.func
    found = getattr(function, ATTRIBUTE, None)
    return found if type(found) is Resources else None


def largest(requests: Iterable[Resources]) -> Resources | None:
    """Return the smallest request that satisfies all of `requests`, or None if there are none."""
    columns = list(zip(*requests, strict=True))
    if not columns:
        return None
    return Resources(*(max(filter(None, column), default=None) for column in columns))
