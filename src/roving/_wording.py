"""Phrases that many messages share."""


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
