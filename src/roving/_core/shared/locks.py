"""The state behind locks and semaphores, and their maker's part in it.

Each is a POSIX semaphore in shared memory, which the processes on the maker's machine use directly.
They also record there who has the permits, so that the maker can tell what a death means. Any other
process calls the maker, which does both for it.

No one can take a permit and record it in one step. So a process marks itself BUSY or WAITING around
the two, and if it dies so marked, the maker *audits*: at a moment when no one else is marked, a
permit that is neither free nor recorded was in the dead one's hands, unused, and is put back.

While calls wait in the maker's queue it sets QUEUED. A process that would have blocked then joins
the queue, and one that releases tells the maker, so that neither kind of holder starves the other.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import mmap
import os
from collections import Counter
from typing import TYPE_CHECKING, Any

from roving import _stdlib
from roving._core import loop
from roving._core.shared import memory, server
from roving._core.shared.server import WAIT, Holder, Invocation, OperationError, SharedObject
from roving._variables import BUNDLE

if TYPE_CHECKING:
    import asyncio

# The cells of an object's slot. The semaphore itself fills the first four.
OWNER = 4
"""The number of a lock's holder, or its negative if it holds the lock for one access."""
RELEASED = 5
"""Set by every release, so that an audit can tell that one has overlapped it."""
QUEUED = 6
"""1 while calls wait at the maker, and ENDING once it exits. Every release reads this."""
SUSPECT = 7
"""A holder has died, so a process that gets no permit should ask the maker why."""

# The cells of a holder's slot. A permit that is BORROWED is meant to be RETURNED by the same
# process, unless it is HANDED_OVER for another to release. One that is TAKEN or GIVEN is a signal.
BUSY, WAITING, BORROWED, RETURNED, HANDED_OVER, TAKEN, GIVEN = range(7)
PID = 7
"""Set by a process in another job, whose link may be lost while it still runs."""

ONE_ACCESS = -1
"""In place of BORROWED, for a lock that guards nothing that its holder could half change."""

ENDING = 2

POLL_SECONDS = 0.1
_LAST_AT_EXIT = -100


@functools.cache
def semaphore_format() -> str:
    """What processes must agree on to share a semaphore, or "" if this one cannot share any.

    macOS has none that can lie in shared memory, and musl crashes when Python closes one. A job
    that has its own copy of the folder shares none with others, even on their machine, since a
    release must wait in the link for the files that were written under the lock.
    """
    folder = os.environ.get(BUNDLE, "")
    has_copy = folder and all(os.path.exists(f"{folder}/{name}") for name in ("code", "opened"))
    with contextlib.suppress(ValueError, OSError):
        if (library := os.confstr("CS_GNU_LIBC_VERSION")) and _stdlib.has_semaphores():
            return f"{library} {ctypes.sizeof(ctypes.c_void_p)} {folder if has_copy else ''}"
    return ""


def semaphore_at(mapping: mmap.mmap, offset: int, limit: int) -> Any:
    """The semaphore at the start of a slot. The caller must keep `mapping` alive."""
    return _stdlib.semaphore_at(_address(mapping, offset), limit)


def _address(mapping: mmap.mmap, offset: int) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(mapping, offset))


@functools.cache
def _libc() -> ctypes.PyDLL:
    return ctypes.PyDLL(None)


@functools.cache
def _announce_exit(pid: int) -> None:
    """Mark this process's locks at its exit, so that they fail on this machine as on others."""

    def announce() -> None:
        for target in server.all_objects():
            if isinstance(target, _SemLockState):
                target._shared[QUEUED] = ENDING

    _stdlib.finalize(None, announce, _LAST_AT_EXIT)


class _PrivateSemaphore:
    """Stands in for a semaphore where none can be shared, so every holder calls the maker."""

    def __init__(self, value: int, limit: int) -> None:
        self._value, self._limit = value, limit

    def acquire(self, block: bool) -> bool:
        taken = self._value > 0
        self._value -= taken
        return taken

    def release(self) -> None:
        if self._value >= self._limit:
            raise ValueError("semaphore or lock released too many times")
        self._value += 1

    def _get_value(self) -> int:
        return self._value


class _Account:
    """A holder's record: the cells that it writes, and those that the maker writes for it."""

    def __init__(self, number: int, offset: int | None, own: memoryview) -> None:
        self.number, self.offset, self.own = number, offset, own
        self.by_call = [0] * len(own)

    def __getitem__(self, column: int) -> int:
        return self.own[column] + self.by_call[column]

    @property
    def is_marked(self) -> bool:
        return bool(self.own[BUSY] or self.own[WAITING])

    @property
    def debt(self) -> int:
        return self[BORROWED] - self[RETURNED] - self[HANDED_OVER]

    @property
    def balance(self) -> int:
        return self[BORROWED] - self[RETURNED] + self[TAKEN] - self[GIVEN]


class _SemLockState(SharedObject):
    """What locks and semaphores have in common. They differ in how they record their holders."""

    def __init__(self, kind: str, value: int, limit: int) -> None:
        self._kind, self._initial, self._limit = kind, value, limit
        self._arena = self._offset = None
        if semaphore_format():
            with contextlib.suppress(OSError):  # Under a tight `ulimit`, calls still work.
                self._arena = memory.arena()
                self._offset = self._arena.allocate()
        self._shared = self._cells(self._offset)
        if self._arena and self._offset is not None:
            _libc().sem_init(ctypes.c_void_p(_address(self._arena.bytes, self._offset)), 1, value)
            self._semaphore = semaphore_at(self._arena.bytes, self._offset, limit)
        else:
            self._semaphore = _PrivateSemaphore(value, limit)
        self._accounts: dict[Holder, _Account] = {}
        self._accounts_opened = 0
        self._needs_audit = self._is_wanted = False
        self._timer: asyncio.TimerHandle | None = None
        super().__init__()
        _announce_exit(os.getpid())

    def add_holder(self, call: Invocation) -> Any:
        account = self._account(call.holder)
        account.by_call[HANDED_OVER] += account.debt  # that of a reference that it has just dropped
        if not self._arena or account.offset is None:
            return None
        location = self._arena.offer(call)
        return semaphore_format(), location, self._offset, account.offset, account.number

    def remove_holder(self, holder: Holder) -> None:
        account = self._accounts[holder]
        if holder.gone and account.own[PID] and os.path.exists(f"/proc/{account.own[PID]}/exe"):
            loop.get().call_later(POLL_SECONDS, self.remove_holder, holder)
            return
        self._close_account(holder, account)
        del self._accounts[holder]
        self._needs_audit |= account.is_marked
        self._free_slot(account.offset)
        self.retry()

    def close(self) -> None:
        self._needs_audit = False
        if not self._accounts:
            self._free_slot(self._offset)

    def retry(self) -> None:
        if not self._holders:
            return
        if self._needs_audit:
            self._audit()
        self._is_wanted = False
        super().retry()
        self._shared[SUSPECT] = self._needs_audit or bool(self._dead_holder())
        self._set_queued(self._is_wanted or self._needs_audit)

    def do_acquire(self, call: Invocation, how: int, may_wait: bool, is_direct: bool) -> Any:
        """Take a permit for the caller. False sends one with direct access back to its own wait."""
        if may_wait and not is_direct:
            self._set_queued(True)  # First, so that no release falls between the try and this.
        if self._needs_audit and not call.has_waited:
            self._audit()
        if self._semaphore.acquire(False):
            self._record(self._account(call.holder), how)
            call.undo = lambda: self._undo(call, how)
            return True
        if self._is_abandoned():
            raise OperationError(
                "LockAbandoned",
                f"{self._dead_holder()} ended while it held this {self._kind}, so what that guards "
                "may be half changed. To go on regardless, call `release()`.",
            )
        self._is_wanted |= may_wait and not is_direct
        return WAIT if may_wait and (self._shared[QUEUED] == 1 or not is_direct) else False

    def do_release(self, call: Invocation, how: int) -> None:
        raise NotImplementedError

    def do_serve_queue(self, call: Invocation) -> Any:
        """Answer once the calls before this have had their try at what was just released."""
        if call.has_waited:
            return True
        loop.get().call_soon(self.retry)
        return WAIT

    def do_value(self, call: Invocation) -> int:
        if self._needs_audit:
            self._audit()
        return self._free_permits()

    def _free_permits(self) -> int:
        return int(self._semaphore._get_value())

    def _account(self, holder: Holder) -> _Account:
        if holder not in self._accounts:
            self._accounts_opened += 1
            offset = self._arena.allocate() if self._arena and self._offset is not None else None
            self._accounts[holder] = _Account(self._accounts_opened, offset, self._cells(offset))
        return self._accounts[holder]

    def _undo(self, call: Invocation, how: int) -> None:
        if call.holder in self._accounts:
            with contextlib.suppress(OperationError):  # Another process has released it.
                self.do_release(call, GIVEN if how == TAKEN else RETURNED)

    def _post(self) -> None:
        try:
            self._semaphore.release()
        except ValueError as error:
            raise OperationError("ValueError", str(error)) from None

    def _set_queued(self, queued: bool) -> None:
        if (was_queued := self._shared[QUEUED]) != ENDING:
            self._shared[QUEUED] = queued
        if queued and not self._timer:  # A process may die between releasing and saying so.
            self._timer = loop.get().call_later(POLL_SECONDS, self._poll)
        if was_queued == 1 and not queued:
            super().retry()

    def _poll(self) -> None:
        self._timer = None
        self.retry()

    def _audit(self) -> None:
        """Put back any permit that is neither free nor recorded, if that can be told just now."""
        self._shared[RELEASED] = 0
        first, second = self._count(), self._count()
        if first is None or first != second or self._shared[RELEASED]:
            return
        self._needs_audit = False
        with contextlib.suppress(ValueError):  # It died in a release that was one too many.
            for _ in range(self._initial - sum(first)):
                self._semaphore.release()

    def _count(self) -> tuple[int, int] | None:
        """Count the free permits and the recorded ones, or return None if some may be neither."""
        free = self._free_permits()
        if any(account.is_marked for account in self._accounts.values()):
            return None
        return free, self._recorded()

    def _cells(self, offset: int | None) -> memoryview:
        return memory.cells(self._arena.bytes if self._arena else None, offset)

    def _free_slot(self, offset: int | None) -> None:
        if self._arena and offset is not None:
            self._arena.free(offset)

    def _record(self, account: _Account, how: int) -> None:
        raise NotImplementedError

    def _recorded(self) -> int:
        raise NotImplementedError

    def _close_account(self, holder: Holder, account: _Account) -> None:
        raise NotImplementedError

    def _dead_holder(self) -> str | None:
        """The title of a process that ended with a permit that no one has released since."""
        raise NotImplementedError

    def _is_abandoned(self) -> bool:
        """Whether a wait could never end, given that no permit is free."""
        return self._dead_holder() is not None


class LockState(_SemLockState):
    """The state of a lock. Whichever process releases it, OWNER says who has it."""

    def __init__(self, kind: str) -> None:
        self._last_dead: tuple[int, str] | None = None
        super().__init__(kind, 1, 1)

    def do_release(self, call: Invocation | None, how: int = RETURNED) -> None:
        self._shared[OWNER] = 0
        self._post()

    def do_recover(self, call: Invocation) -> bool:
        if abandoned := self._is_abandoned():
            self.do_release(call)
        return abandoned

    def _record(self, account: _Account, how: int) -> None:
        self._shared[OWNER] = -account.number if how == ONE_ACCESS else account.number

    def _recorded(self) -> int:
        return int(self._shared[OWNER] != 0)

    def _close_account(self, holder: Holder, account: _Account) -> None:
        if self._shared[OWNER] == account.number:
            self._last_dead = account.number, holder.title
        elif self._shared[OWNER] == -account.number:
            self.do_release(None)

    def _dead_holder(self) -> str | None:
        if self._last_dead and self._last_dead[0] == self._shared[OWNER]:
            return self._last_dead[1]
        return None


class SemaphoreState(_SemLockState):
    """The state of a semaphore. A release by one that borrowed nothing pays a dead one's debt."""

    def __init__(self, kind: str, value: int, limit: int, is_bounded: bool) -> None:
        self._is_bounded = is_bounded
        self._departed_balance = 0
        self._given_so_far = 0
        self._debts: Counter[str] = Counter()
        super().__init__(kind, value, limit)

    def do_release(self, call: Invocation, how: int) -> None:
        self._post()
        self._record(self._account(call.holder), how)

    def do_hand_over(self, call: Invocation, count: int) -> None:
        self._account(call.holder).by_call[HANDED_OVER] += count

    def _record(self, account: _Account, how: int) -> None:
        account.by_call[how] += 1

    def _recorded(self) -> int:
        return self._departed_balance + sum(each.balance for each in self._accounts.values())

    def _close_account(self, holder: Holder, account: _Account) -> None:
        self._pay_debts()
        self._given_so_far -= account[GIVEN]
        self._departed_balance += account.balance
        debt = account.debt
        if self._is_bounded:  # Others may have released most of what it ever acquired.
            debt = min(debt, self._limit - self._free_permits() - self._debts.total())
        if holder.gone and not holder.exited_cleanly and debt > 0:
            self._debts[holder.title] += debt

    def _pay_debts(self) -> None:
        given = sum(account[GIVEN] for account in self._accounts.values())
        payment, self._given_so_far = max(0, given - self._given_so_far), given
        for title, debt in list(self._debts.items()):
            self._debts -= Counter({title: min(debt, payment)})
            payment -= min(debt, payment)

    def _dead_holder(self) -> str | None:
        if self._debts:
            self._pay_debts()
        return next(iter(self._debts), None)

    def _is_abandoned(self) -> bool:
        if not self._debts:
            return False
        self._shared[RELEASED] = 0
        if not self._dead_holder() or (self._is_bounded and self._debts.total() < self._limit):
            return False
        # A marked process may have just taken a permit. An audit has them all join the queue.
        is_unsure = any(account.is_marked for account in self._accounts.values())
        if any(account.debt > 0 for account in self._accounts.values()):
            return False
        self._needs_audit |= is_unsure
        return not (is_unsure or self._free_permits() or self._shared[RELEASED])
