"""Roving's errors. Each says what failed, shows the evidence and gives the next step."""

from collections.abc import Iterable


class RovingError(Exception):
    """The base of every error that Roving itself raises."""

    __module__ = "roving"


class UsageError(RovingError, ValueError):
    """A wrong call, setting or file. The command line ends with status 2."""

    __module__ = "roving"


class Unreachable(RovingError):
    """An engine or a host does not answer just now. Its jobs may well be going on."""


class QueueFull(RovingError):
    """An engine takes no more of this user's jobs until some have ended."""


class WorkerLost(RovingError):
    """A worker died: a task ran out of retries, or something was left waiting for it."""

    __module__ = "roving"


class LockAbandoned(RovingError):
    """The process that holds a lock has ended, so waiting for it would never end."""

    __module__ = "roving.synchronize"


class Stopped(BaseException):
    """A signal to the command line. Typer would make a silent exit of KeyboardInterrupt."""


class MissingExtra(RovingError, ImportError):
    def __init__(self, package: str, extra: str, *others: str) -> None:
        super().__init__(
            f"{package} is not installed. It comes with Roving's {extra} extra: "
            f"run `pip install '.[{','.join((extra, *others))}]'` in Roving's source folder."
        )
        self._names = package, extra, *others

    def __reduce__(self) -> tuple[type, tuple[str, ...]]:
        return MissingExtra, self._names


def require_extra(extra: str, *packages: str) -> None:
    """Refuses before any work is done, and without the wait for an import."""
    from importlib.util import find_spec

    for package in packages:
        if find_spec(package) is None:
            raise MissingExtra(package, extra)


def unknown(kind: str, name: str, choices: Iterable[str]) -> UsageError:
    """The error for a name that is not among `choices`, with the nearest one that is."""
    from difflib import get_close_matches

    by_lower_case = {choice.lower(): choice for choice in sorted(choices)}
    nearest = get_close_matches(name.lower(), by_lower_case, n=1)
    if nearest:
        advice = f"Did you mean {by_lower_case[nearest[0]]!r}?"
    else:
        advice = f"Choose from: {', '.join(by_lower_case.values())}."
    return UsageError(f"Unknown {kind} {name!r}. {advice}")
