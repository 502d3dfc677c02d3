"""Claims on a machine's GPUs, by which programs that know nothing of each other keep apart.

A claim is a socket that is bound to the GPU's name in Linux's abstract namespace. Only one process
can bind a name, whoever its user is, and the kernel frees it once the last holder has ended, even
by SIGKILL. There is no file, so hosts that share a disk do not share claims. On other systems,
which have no CUDA, a claim excludes no one.
"""

from __future__ import annotations

import hashlib
import os
import re
import socket
import sys
from collections.abc import Iterable


def claim(gpus: Iterable[str], count: int, scope: str = "") -> dict[str, socket.socket]:
    """Claim the first `count` of these GPUs that are free, or as many as are.

    Close a socket to give its GPU back. Claims of different scopes do not see each other.
    """
    claims: dict[str, socket.socket] = {}
    for gpu in gpus:
        if len(claims) == count:
            break
        holder = socket.socket(socket.AF_UNIX)
        name = hashlib.sha256(ascii([scope, gpu]).encode()).hexdigest()[:16]
        try:
            if sys.platform == "linux":
                holder.bind(f"\0roving-gpu-{name}")
        except OSError:
            holder.close()
        else:
            claims[gpu] = holder
    return claims


def claim_all(gpus: Iterable[str], count: int) -> dict[str, socket.socket] | None:
    """Claim `count` GPUs or none, so that two claimants never each wait for the other's."""
    claims = claim(gpus, count)
    if len(claims) == count:
        return claims
    for holder in claims.values():
        holder.close()
    return None


def mark_waiting(held: int, wanted: int) -> socket.socket:
    """Show, until the socket is closed, that this process holds GPUs and waits for more."""
    mark = socket.socket(socket.AF_UNIX)
    if sys.platform == "linux":
        mark.bind(f"\0roving-waiting-{os.getpid()}-{held}-{wanted}-{os.urandom(4).hex()}")
    return mark


def waiting() -> list[list[int]]:
    """List the process id, the GPUs held and the GPUs wanted of each such mark on this machine."""
    try:
        with open("/proc/net/unix", "rb") as sockets:
            marks = re.findall(rb"@roving-waiting-(\d+)-(\d+)-(\d+)-", sockets.read())
    except OSError:
        return []
    return [list(map(int, mark)) for mark in sorted(set(marks))]
