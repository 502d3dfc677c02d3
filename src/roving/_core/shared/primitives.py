"""The state behind conditions, events, barriers and shared values."""

from typing import Any

from roving._core.shared.memory import SharedFile
from roving._core.shared.server import WAIT, Holder, Invocation, OperationError, SharedObject


class ConditionState(SharedObject):
    """A condition's waiters, by ticket. A dead one never uses up a notification."""

    def __init__(self) -> None:
        self._enlisted = 0
        self._asleep: dict[int, Holder] = {}
        self._notified: dict[int, Holder] = {}
        super().__init__()

    def do_enlist(self, call: Invocation) -> int:
        ticket = self._enlisted = self._enlisted + 1
        self._asleep[ticket] = call.holder
        call.undo = lambda: self.do_leave(call, ticket)
        return ticket

    def do_sleep(self, call: Invocation, ticket: int) -> Any:
        return WAIT if ticket in self._asleep else self.do_leave(call, ticket)

    def do_leave(self, call: Invocation, ticket: int) -> bool:
        """Stop waiting, and return whether the ticket had been notified."""
        self._asleep.pop(ticket, None)
        return self._notified.pop(ticket, None) is not None

    def do_notify(self, call: Invocation, count: int | None) -> None:
        for ticket in list(self._asleep)[:count]:
            self._notified[ticket] = self._asleep.pop(ticket)

    def do_count_waiters(self, call: Invocation) -> int:
        return len(self._asleep) + len(self._notified)

    def remove_holder(self, holder: Holder) -> None:
        for tickets in (self._asleep, self._notified):
            for ticket in [ticket for ticket, other in tickets.items() if other is holder]:
                del tickets[ticket]


class SharedBytes(SharedObject):
    """Bytes that this host's processes map, and that others read and write by call."""

    def __init__(self, size: int) -> None:
        self._file = SharedFile(size)
        self._bytes = self._file.bytes
        super().__init__()

    def add_holder(self, call: Invocation) -> Any:
        return self._file.offer(call)

    def close(self) -> None:
        self._file.close()

    def do_read(self, call: Invocation, offset: int, size: int) -> bytes:
        return self._bytes[offset : offset + size]

    def do_write(self, call: Invocation, offset: int, data: bytes) -> None:
        self._bytes[offset : offset + len(data)] = data


class EventState(SharedBytes):
    """An event's state: one byte, so that a loop on this host can check it for next to nothing."""

    def __init__(self) -> None:
        super().__init__(1)

    def do_wait(self, call: Invocation) -> Any:
        return True if self._bytes[0] else WAIT


class BarrierState(SharedObject):
    """A barrier's state. The last to arrive runs the action and opens it, which ends the round."""

    def __init__(self, parties: int) -> None:
        self._parties = parties
        self._round = self._arrived = 0
        self._broken: str | None = None
        self._failed_rounds: dict[int, str] = {}
        self._pending_failure: str | None = None
        """A holder failed while no one was waiting."""
        super().__init__()

    def do_arrive(self, call: Invocation) -> Any:
        self._broken, self._pending_failure = self._broken or self._pending_failure, None
        if self._broken:
            raise OperationError("BrokenBarrierError", self._broken)
        if self._arrived == self._parties:
            return WAIT
        self._arrived += 1
        call.undo = lambda: self.do_break(call, "A party was interrupted.", None)
        return self._round, self._arrived - 1

    def do_pass(self, call: Invocation, round_: int) -> Any:
        if round_ in self._failed_rounds:
            raise OperationError("BrokenBarrierError", self._failed_rounds[round_])
        return WAIT if round_ == self._round else True

    def do_open(self, call: Invocation, round_: int) -> None:
        if round_ == self._round:
            self._round, self._arrived = round_ + 1, 0

    def do_break(self, call: Invocation | None, reason: str, round_: int | None) -> None:
        """Break the barrier, unless `round_` is over already."""
        if round_ in (None, self._round):
            self._fail_round(reason)
            self._broken = self._broken or reason

    def do_reset(self, call: Invocation) -> None:
        self._fail_round("The barrier was reset.")
        self._broken = self._pending_failure = None

    def do_expect_newcomer(self, call: Invocation) -> None:
        """Forget a failure if all earlier holders are gone, as when their pool was terminated."""
        if self._holders == 1:
            self._pending_failure = None

    def do_state(self, call: Invocation) -> tuple[int, bool]:
        return self._arrived % self._parties, self._broken is not None

    def remove_holder(self, holder: Holder) -> None:
        if holder.gone and not holder.exited_cleanly:
            reason = f"{holder.title} failed, and may never arrive. To go on, call `reset()`."
            if self._arrived:
                self.do_break(None, reason, None)
            else:
                self._pending_failure = reason

    def _fail_round(self, reason: str) -> None:
        if self._arrived:
            self._failed_rounds[self._round] = reason
            self._round, self._arrived = self._round + 1, 0
