"""Roving's errors. Each says what failed, shows the evidence and gives the next step."""

import functools
import sys
from collections.abc import Callable, Iterable

chroniclers: list[Callable[[str, str], object]] = []
"""Each is given the level and the text of every event."""


class RovingError(Exception):
    """The base of every error that Roving itself raises."""

    __module__ = "roving"


class UsageError(RovingError, ValueError):
    """A wrong call, setting or file. The command line ends with status 2."""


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
    def __init__(self, package: str, extra: str) -> None:
        super().__init__(
            f"{package} is not installed. It comes with Roving's {extra} extra: "
            f"run `pip install '.[{extra}]'` in Roving's source folder."
        )
        self._names = package, extra

    def __reduce__(self) -> tuple[type, tuple[str, str]]:
        return MissingExtra, self._names


def require_extra(extra: str, *packages: str) -> None:
    """Refuses before any work is done, and without the wait for an import."""
    from importlib.util import find_spec

    for package in packages:
        if find_spec(package) is None:
            raise MissingExtra(package, extra)


@functools.cache
def notice(message: str) -> None:
    """Tell the user something once, on standard error unless logging is set up otherwise."""
    import logging

    logging.getLogger("roving").warning(message)
    record_event("warning", message)


def inform(message: str) -> None:
    """Progress that a person is waiting on. The command line prints it with no "Warning"."""
    import logging

    logger = logging.getLogger("roving")
    logger.log(logging.INFO if logger.isEnabledFor(logging.INFO) else logging.WARNING, message)
    record_event("info", message)


def record_event(level: str, text: str) -> None:
    for chronicler in chroniclers:
        chronicler(level, text)


def show_notices() -> None:
    """For Roving's own programs, which have standard error to themselves."""
    import logging

    class Notices(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            prefix = "Warning: " if record.levelno >= logging.WARNING else ""
            # sys.stderr is looked up each time, since a live display replaces it.
            print(prefix + record.getMessage(), file=sys.stderr, flush=True)

    logger = logging.getLogger("roving")
    logger.addHandler(Notices())
    logger.setLevel(logging.INFO)
    logger.propagate = False


def trace(message: str) -> None:
    """For the `roving` logger's debug level, which no one can have set without `logging`."""
    if logging := sys.modules.get("logging"):
        logging.getLogger("roving").debug(message)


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


def describe_exit(exitcode: int) -> str:
    """How a process ended, as the rest of a sentence that begins with its name."""
    import signal

    if exitcode >= 0:
        return f"exited with status {exitcode}"
    hints: dict[int, str] = {
        signal.SIGKILL: " (as when memory runs out)",
        signal.SIGSEGV: " (a segmentation fault in native code)",
        signal.SIGILL: " (an illegal instruction: this CPU lacks a feature that a library needs)",
    }
    names = {member.value: member.name for member in signal.Signals}
    return f"was killed by {names.get(-exitcode, f'signal {-exitcode}')}{hints.get(-exitcode, '')}"


def describe_container_exit(status: int, out_of_memory: bool) -> str:
    """Engines give a signal as 128 more than its number."""
    if out_of_memory and status:
        return "was OOMKilled: it went past its memory limit. Ask for more `memory`"
    return describe_exit(128 - status if 128 < status < 160 else status)
