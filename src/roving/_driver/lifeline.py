"""A worker dies with its parent, which holds the other end of a pipe and never writes to it."""

import fcntl
import os
import select
import signal
import threading

KERNEL_CAN_KILL = hasattr(fcntl, "F_SETSIG")


def hold(fd: int) -> None:
    os.set_inheritable(fd, False)
    if not KERNEL_CAN_KILL:
        threading.Thread(target=_wait, args=(fd,), name="roving-lifeline", daemon=True).start()
        return
    # The kernel sends the signal, so it works even in a long call that holds the GIL.
    fcntl.fcntl(fd, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(fd, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(fd, fcntl.F_SETFL, os.O_ASYNC)
    poll = select.poll()
    poll.register(fd)
    if poll.poll(0):
        _die()


def _wait(fd: int) -> None:
    os.read(fd, 1)
    _die()


def _die() -> None:
    os.kill(os.getpid(), signal.SIGKILL)
