"""What Roving tells the user besides errors: warnings, progress and traces.

The phrases that many messages share are here too.
"""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import logging

event_listeners: list[Callable[[str, str], object]] = []
"""Callbacks that are given the level and the text of every event."""


def say(line: str) -> None:
    """Print a line on standard error."""
    # sys.stderr is looked up each time, since a live display replaces it to print above itself.
    # One write, or standard output could come between the line and its end.
    print(f"{line}\n", end="", file=sys.stderr, flush=True)


def notice_logger(name: str = "roving") -> "logging.Logger":
    """Return one of Roving's loggers, whose warnings a program's log file does not hide."""
    import logging

    logger = logging.getLogger(name)
    logger.addFilter(_show_if_only_in_files)
    return logger


def _show_if_only_in_files(record: "logging.LogRecord") -> bool:
    """Print a warning that only the root logger's files would get.

    A program that has given Roving's own loggers a handler has chosen where their records go.
    """
    import logging

    logger = logging.getLogger(record.name)
    while logger.parent and logger.propagate and not logger.handlers:
        logger = logger.parent
    is_in_files = logger.handlers and all(hasattr(h, "baseFilename") for h in logger.handlers)
    if logger is logging.root and is_in_files and record.levelno >= logging.WARNING:
        say(record.getMessage())
    return True


@functools.cache
def notice(message: str) -> None:
    """Tell the user something once, on standard error or through the program's own logging."""
    notice_logger().warning(message)
    record_event("warning", message)


def inform(message: str) -> None:
    """Report progress that a person is waiting on. The command line prints it with no "Warning"."""
    import logging

    logger = notice_logger()
    logger.log(logging.INFO if logger.isEnabledFor(logging.INFO) else logging.WARNING, message)
    record_event("info", message)


def record_event(level: str, text: str) -> None:
    """Pass an event to the listeners, one of which writes a run's `events.jsonl`."""
    for listener in event_listeners:
        listener(level, text)


def show_notices() -> None:
    """Print notices plainly on standard error. Only Roving's own programs call this."""
    import logging

    class Notices(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            prefix = "Warning: " if record.levelno >= logging.WARNING else ""
            say(prefix + record.getMessage())

    logger = logging.getLogger("roving")
    logger.addHandler(Notices())
    logger.setLevel(logging.INFO)
    logger.propagate = False


def trace(message: str) -> None:
    """Log a debug message, but only if the `roving` logger has a level of its own.

    A program that sets its root logger to debug is asking for its own messages.
    """
    if (logging := sys.modules.get("logging")) and logging.getLogger("roving").level:
        logging.getLogger("roving").debug(message)


# Phrases that many messages share.


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"


def first_few(names: Sequence[str], most: int = 5) -> str:
    """Join the first few names with commas, and count the others."""
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def show_return(value: float | None) -> str:
    """Format an episode's return."""
    if value is None:
        return "-"
    return f"{value:,.1f}" if abs(value) >= 10 else f"{value:.3g}"


def describe_size(count: int) -> str:
    """Format a number of bytes in KB or MB."""
    return f"{count / 2**20:,.1f} MB" if count >= 2**20 else f"{count / 2**10:,.0f} KB"


def describe_exit(exitcode: int) -> str:
    """Say how a process ended, as the rest of a sentence that begins with its name."""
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


def describe_hours(core_hours: float, gpu_hours: float | None) -> str:
    """Say how many core-hours a run has used, and how many GPU-hours if any."""
    cores, gpus = (
        f"{hours:,.{1 if hours >= 10 else 2 if hours >= 0.1 else 4}f}"
        for hours in (core_hours, gpu_hours or 0)
    )
    return f"{cores} core-hours and {gpus} GPU-hours" if gpu_hours else f"{cores} core-hours"


def describe_container_exit(status: int, out_of_memory: bool) -> str:
    """Say how a container ended. Its status gives a signal as 128 plus the signal's number."""
    if out_of_memory and status:
        advice = "Ask for more `memory`, or for a worker more `worker_memory`"
        return f"was OOMKilled: it went past its memory limit. {advice}"
    return describe_exit(128 - status if 128 < status < 160 else status)
