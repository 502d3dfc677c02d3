"""Which replica failed first. The first to be heard of is often its victim."""

import math
import signal
from collections.abc import Iterable, Sequence

from roving._runs.roles.replica import SECONDS_OF_DYING, Replica

# A killed process's peers know of it a little before its usher does.
_SECONDS_OF_HEAD_START = 0.5


def in_order(failed: Iterable[Replica]) -> list[Replica]:
    return sorted(failed, key=lambda replica: (_struck_at(replica), replica.failed_at))


def _struck_at(replica: Replica) -> float:
    assert replica.exit
    if replica.exit.was_lost:  # That is noticed late, and is never a peer's doing.
        return -math.inf
    # SIGABRT is how libraries often take a peer's death.
    is_struck = replica.exit.was_killed and replica.exit.status != 128 + signal.SIGABRT
    return replica.failed_at - _SECONDS_OF_HEAD_START * is_struck


def suspects(others: Iterable[Replica], failed: Sequence[Replica]) -> list[Replica]:
    """Those that began a traceback before any of the failures, and may be slow to exit."""
    first = min(map(_struck_at, failed), default=-math.inf)
    return [replica for replica in others if 0 <= first - replica.traceback_at < SECONDS_OF_DYING]
