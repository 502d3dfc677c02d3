"""What Roving tells the user while all goes on: warnings, progress and traces.

Phrases that many messages share.
"""

import functools
import sys
from collections.abc import Callable

chroniclers: list[Callable[[str, str], object]] = []
"""Each is given the level and the text of every event."""


def say(line: str) -> None:
    # sys.stderr is looked up each time, since a live display replaces it to print above itself.
    # One write, or standard output could come between the line and its end.
    print(f"{line}\n", end="", file=sys.stderr, flush=True)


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
            say(prefix + record.getMessage())

    logger = logging.getLogger("roving")
    logger.addHandler(Notices())
    logger.setLevel(logging.INFO)
    logger.propagate = False


def trace(message: str) -> None:
    """For the `roving` logger's own debug level: a program's log at that level is the program's."""
    if (logging := sys.modules.get("logging")) and logging.getLogger("roving").level:
        logging.getLogger("roving").debug(message)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def describe_size(count: int) -> str:
    """A number of bytes, in KB or MB."""
    return f"{count / 2**20:,.1f} MB" if count >= 2**20 else f"{count / 2**10:,.0f} KB"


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
