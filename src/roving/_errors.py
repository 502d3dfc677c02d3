"""Roving's errors. Each says what failed, shows the evidence and gives the next step."""

from collections.abc import Iterable


class RovingError(Exception):
    """The base of every error that Roving itself raises."""

    __module__ = "roving"


class UsageError(RovingError, ValueError):
    """A wrong call, setting or file. The command line ends with status 2."""


class WorkerLost(RovingError):
    """A task ran out of retries, because its worker died each time."""

    __module__ = "roving"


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
