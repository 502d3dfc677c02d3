"""Roving's errors. Each says what failed, shows the evidence and gives the next step."""

from collections.abc import Iterable


class RovingError(Exception):
    """The base class of every error that Roving itself raises.

    An error raised by your own function in a worker keeps its own class. The command line prints a
    `RovingError` without a traceback, and ends with status 1.
    """

    __module__ = "roving"


class UsageError(RovingError, ValueError):
    """A call, a setting or a file is wrong, so trying again will not help.

    The message names the mistake and how to mend it. It is a `ValueError` too. The command line
    ends with status 2.

    Example:
        >>> roving.init(worker_cpus=2)
        Traceback (most recent call last):
        roving.UsageError: Unknown setting 'worker_cpus'. Did you mean 'worker_cpu'? ...
    """

    __module__ = "roving"


class Unreachable(RovingError):
    """A cluster or a host does not answer just now. Its jobs may well be going on."""


class QueueFull(RovingError):
    """A cluster takes no more of this user's jobs until some have ended.

    A backend's `submit` raises it, and Roving tries again later.
    """


class WorkerLost(RovingError):
    """A worker died, and the work that it held cannot be finished.

    A pool runs a lost task again, and raises this only when the task has used up its retries. A
    wait on a queue, event, condition or semaphore raises it if the object's other users have all
    ended, one of them by failing. That holds only in the main thread, for an object that it gave to
    `Process` children. The message says how the worker ended.
    """

    __module__ = "roving"


class LockAbandoned(RovingError):
    """The process that holds a lock has ended, so waiting for the lock would never end.

    The lock works again after `release`. A semaphore raises this if its holders have all died, and
    it is bounded or they used `with`. A holder that ends normally leaves its permits to others.
    """

    __module__ = "roving.synchronize"


class Stopped(BaseException):
    """The command line got SIGINT or SIGTERM.

    It is not a `KeyboardInterrupt`, which Typer would turn into a silent exit.
    """


class MissingExtra(RovingError, ImportError):
    """A package of one of Roving's extras is not installed."""

    def __init__(self, package: str, extra: str, *others: str) -> None:
        extras = f"[{','.join((extra, *others))}]"
        super().__init__(
            f"{package} is not installed. It comes with Roving's {extra} extra: "
            f"run `pip install '.{extras}'` in Roving's source folder. If you installed from a "
            f"wheel or a git URL, repeat that command with {extras} after the wheel or the name."
        )
        self._names = package, extra, *others

    def __reduce__(self) -> tuple[type, tuple[str, ...]]:
        return MissingExtra, self._names


def require_extra(extra: str, *packages: str) -> None:
    """Raise `MissingExtra` unless these packages are installed. They are not imported."""
    from importlib.util import find_spec

    for package in packages:
        if find_spec(package) is None:
            raise MissingExtra(package, extra)


def unknown(kind: str, name: str, choices: Iterable[str]) -> UsageError:
    """Make the error for a name that is not among `choices`, suggesting the nearest one."""
    return UsageError(f"Unknown {kind} {name!r}. {suggestion(name, choices)}")


def suggestion(name: str, choices: Iterable[str]) -> str:
    """Suggest the choice nearest to `name`, or list the choices if none is near."""
    from difflib import get_close_matches

    by_lower_case = {choice.lower(): choice for choice in sorted(choices)}
    if nearest := get_close_matches(name.lower(), by_lower_case, n=1):
        return f"Did you mean {by_lower_case[nearest[0]]!r}?"
    return f"Choose from: {', '.join(by_lower_case.values())}."
