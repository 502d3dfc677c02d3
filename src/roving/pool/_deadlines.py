"""When each of a pool's workers is to be killed. All of this is under the scheduler's lock."""

import math
import time

from roving._notices import notice
from roving.pool._member import Member


class Deadlines(dict[Member, float]):
    earliest = math.inf
    """No deadline is before this, so most of the scheduler's steps need look at none."""

    def set(self, member: Member, seconds: float) -> None:
        """It is killed in `seconds`, or sooner if that was settled already."""
        deadline = self[member] = min(time.monotonic() + seconds, self.get(member, math.inf))
        self.earliest = min(self.earliest, deadline)

    def enforce(self) -> None:
        now = time.monotonic()
        if now < self.earliest:
            return
        for member in [member for member, deadline in self.items() if deadline <= now]:
            del self[member]
            member.timed_out = member.stream is not None
            if member.timed_out and member.is_stale:
                notice(
                    f"{member.worker} is being replaced: it has spent "
                    f"{time.perf_counter() - member.worker.busy_since:.0f} s on a batch that is no "
                    "longer needed. If this recurs, look for a call that hangs in your function."
                )
            member.kill()
        self.earliest = min(self.values(), default=math.inf)
