"""Waiting for GPUs on Docker and on SSH hosts, where Roving itself gives them out.

A driver keeps its GPUs while its workers wait for theirs, so several drivers could wait for each
other for ever. Each such driver therefore leaves a mark that the others can read. They all reach
the same verdict from those marks, so one of them gives way.
"""

import math
from collections.abc import Collection, Mapping
from typing import NamedTuple

from roving._errors import UsageError
from roving._messages import counted
from roving.backends import JobStatus, Resources, Settings

_SHARE = "use --workers-on local, so that workers share the driver's"
DEADLOCKED = JobStatus(
    "ended",
    "can never start: other drivers hold the GPUs that it needs, and their workers wait for this "
    f"driver's. Run fewer drivers at once (--parallel), or {_SHARE}",
    permanent=True,
)


class WaitingDriver(NamedTuple):
    """A driver that holds GPUs, and has workers that wait for some and none that have any."""

    host: str
    name: str
    held: int
    wanted: int
    """The fewest GPUs that would let one of its workers start."""


def must_give_way(
    own: WaitingDriver, waiting: Collection[WaitingDriver], gpus: Mapping[str, int]
) -> bool:
    """Whether no worker of these drivers can ever start, and `own` is the one that is to fail.

    `gpus` has the number that each host has.
    """
    room = max(n - sum(d.held for d in waiting if d.host == host) for host, n in gpus.items())
    return own == max(waiting, default=None) and all(d.wanted > room for d in waiting)


def drivers_beside_a_worker(count: int, needs: Resources, settings: Settings) -> int:
    """Lower the number of drivers that fill an engine's GPUs, so that a worker has room too."""
    has_workers_here = settings.workers_on in ("", settings.target)
    if not (needs.gpu and settings.worker_gpu and has_workers_here):
        return count
    return max(1, count - math.ceil(settings.worker_gpu / needs.gpu))


def held_by_driver(count: int) -> UsageError:
    """Return the error for a job whose own driver leaves too few GPUs for it."""
    return UsageError(
        f"The driver holds the GPUs that a job of gpu={count} would need. Lower `--gpu`, "
        f"or {_SHARE}."
    )


def none_free(count: int, hosts: Collection[str]) -> str:
    """Say why a job waits."""
    lack = f"{', '.join(hosts)} does not have" if len(hosts) == 1 else "no host has"
    return f"{lack} {counted(count, 'GPU')} free"
