"""Claims on a machine's GPUs, by which programs that know nothing of each other keep apart.

A claim is a socket that is bound to the GPU's name in Linux's abstract namespace. Only one process
can bind a name, whoever its user is, and the kernel frees it once the last holder has ended, even
by SIGKILL. There is no file, so hosts that share a disk do not share claims. On other systems,
which have no CUDA, a claim excludes no one.
"""

from __future__ import annotations

import hashlib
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
