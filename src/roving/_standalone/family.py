"""A command and all that it has started, since a script's real work is often its child's."""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
from collections.abc import Iterator


class Family:
    """It is not a process group, since a command keeps its terminal only in the keeper's own."""

    def __init__(self, root: int) -> None:
        self._members = {root}

    def living(self) -> set[int]:
        """One that has been seen stays a member when its parent ends."""
        parents = dict(_processes())
        self._members &= parents.keys()
        while children := {p for p in parents if parents[p] in self._members} - self._members:
            self._members |= children
        return self._members

    def send_signal(self, number: int) -> None:
        for pid in self.living():
            with contextlib.suppress(OSError):
                os.kill(pid, number)


def _processes() -> Iterator[tuple[int, int]]:
    """Each live one, with its parent."""
    rows = []
    if sys.platform == "linux":  # An image need not have `ps`.
        for pid in filter(str.isdecimal, os.listdir("/proc")):
            with contextlib.suppress(OSError), open(f"/proc/{pid}/stat", "rb") as file:
                rows.append([pid.encode(), *file.read().rpartition(b") ")[2].split()[:2]])
    else:
        listing = subprocess.check_output(["ps", "-A", "-o", "pid=", "-o", "state=", "-o", "ppid="])
        rows = [line.split() for line in listing.splitlines()]
    return ((int(row[0]), int(row[2])) for row in rows if len(row) == 3 and row[1][:1] != b"Z")


def reap_orphans(own: list[subprocess.Popen[bytes]]) -> None:
    """A container's first process inherits them."""
    while os.getpid() == 1:
        try:
            ended = os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        except ChildProcessError:
            return
        if not ended:
            return
        known = [child for child in own if child.pid == ended.si_pid]
        if known:
            known[0].poll()
        else:
            os.waitpid(ended.si_pid, 0)
