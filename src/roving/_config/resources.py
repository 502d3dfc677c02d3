"""`Resources`, which is what a process needs, and `meta`, which declares it on a function."""

import math
import re
from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple, TypeVar

from roving._errors import UsageError

ATTRIBUTE = "__roving_meta__"
GPUS_WANTED = "a whole number, 0 or more, or a fraction below 1"
_GPU_DIGITS = 4  # Ray counts no finer.
_MEGABYTES = {"k": 1 / 1024, "m": 1, "": 1, "g": 1024, "t": 1024**2}
_KUBERNETES_UNITS: dict[str, float] = {
    **{unit: 1000.0**power for power, unit in enumerate([*"num", "", *"kMGTPE"], -3)},
    **{f"{unit}i": 1024.0**power for power, unit in enumerate("KMGTPE", 1)},
}
_QUANTITY = rf"\+?((?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)({'|'.join(_KUBERNETES_UNITS)})"
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_SPAN = r"(\d+(?:\.\d+)?) ?([smhd]) ?"
# Slurm's. With one colon it is hours to some and minutes to others.
_CLOCK = r"(?:(\d+)-)?(\d+):([0-5]\d):([0-5]\d)"

_F = TypeVar("_F", bound=Callable[..., object])


class Resources(NamedTuple):
    """A request for CPUs, GPUs and memory. None means that no amount was asked for."""

    cpu: float | None = None
    gpu: float | None = None
    """A whole number of GPUs, which is an `int`, or a fraction of one."""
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
        cpu, gpu, memory = self
        if gpu and gpu < 1 and workers > _shares_in_one(gpu):
            gpu = math.ceil(workers / _shares_in_one(gpu))  # A share cannot span two GPUs.
        elif gpu:
            gpu = gpus(round(gpu * workers, _GPU_DIGITS))
        return Resources(cpu and cpu * workers, gpu, memory and memory * workers)

    def exceed(self, other: "Resources") -> bool:
        """Whether this asks for more of anything than `other`, which has at least one CPU."""
        given = other._replace(cpu=other.cpu or 1)
        return any((own or 0) > (theirs or 0) for own, theirs in zip(self, given, strict=True))

    def fits_in(self, machine: "Resources") -> int:
        """Count how many times this fits in a machine. An amount that it lacks is no limit."""
        needs = self._replace(cpu=self.cpu or 1)
        if self.gpu and self.gpu < 1 and machine.gpu:
            needs = needs._replace(gpu=1)
            machine = machine._replace(gpu=machine.gpu * _shares_in_one(self.gpu))
        pairs = zip(needs, machine, strict=True)
        return min(int(has / own) for own, has in pairs if own and has is not None)


def _shares_in_one(fraction: float) -> int:
    return int(round(1 / fraction, _GPU_DIGITS))


def parse(cpu: float | None, gpu: float | None, memory: float | str | None) -> Resources:
    """Check a request as the user gave it."""
    if cpu is not None and not (isinstance(cpu, int | float) and 0 < cpu < math.inf):
        raise UsageError(f"cpu must be a number above 0, not {cpu!r}.")
    if gpu is not None:
        gpu = gpus(gpu)
    return Resources(cpu, gpu, None if memory is None else megabytes(memory))


def gpus(amount: float) -> float:
    """Check an amount of GPUs. A whole number comes back as an `int`, as commands need it."""
    if isinstance(amount, int | float) and 0 <= amount < math.inf:
        if amount == int(amount):
            return int(amount)
        if 10**-_GPU_DIGITS <= amount < 1:
            return amount
    raise UsageError(f"gpu must be {GPUS_WANTED}, not {amount!r}.")


def megabytes(size: float | str) -> int:
    """Read a number of MB, or a size such as "4G"."""
    match = re.fullmatch(r"(\d*\.?\d+) *(?:([kmgt])i?b?)?", str(size).strip().lower())
    if not match or not float(match[1]):
        raise UsageError(f'memory must be a number of MB, or a size such as "4G", not {size!r}.')
    return math.ceil(float(match[1]) * _MEGABYTES[match[2] or ""])


def quantity(text: str) -> float | None:
    """Read a quantity of Kubernetes', such as "500m", "2Gi" or "1e3". Anything else is None."""
    found = re.fullmatch(_QUANTITY, text.strip())
    return float(found[1]) * _KUBERNETES_UNITS[found[2]] if found else None


def seconds(span: float | str) -> float | str:
    """Read a span such as "1h30m" or "1:30:00". Any other value is returned as it is."""
    if clock := re.fullmatch(_CLOCK, str(span)):
        span = "{}d{}h{}m{}s".format(*clock.groups("0"))
    if not isinstance(span, str) or not re.fullmatch(f"(?:{_SPAN})+", span.lower()):
        return span
    return sum(float(count) * _SECONDS[unit] for count, unit in re.findall(_SPAN, span.lower()))


def meta(
    *, cpu: float | None = None, gpu: float | None = None, memory: float | str | None = None
) -> Callable[[_F], _F]:
    """Declare what each worker that runs the decorated function needs.

    What is left out comes from the settings `worker_cpu`, `worker_gpu` and `worker_memory`.

    Args:
        cpu: The number of CPUs, which may be a fraction.
        gpu: The number of GPUs. On Ray and on this machine it may be a fraction of one.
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
