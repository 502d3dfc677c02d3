"""The pool's units of work.

A *call* is one `apply`, `map`, `imap` or `map_batches`. Its tasks are cut into *chunks*, whose
items are pickled together; a *batch* is the chunks that go to a worker in one message.
"""

from __future__ import annotations

import abc
import reprlib
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from roving._driver import loans
from roving._wire.frames import Parts

if TYPE_CHECKING:
    from roving.pool._functions import PackedFunction

# How an item becomes arguments: f(item), f(*item), f(*item[0], **item[1]), or f([item, ...]).
ONE, STAR, KEYWORDS, TOGETHER = range(4)

# Values that cannot fail to pickle, change, or be large. They need no pickle of their own.
are_plain = frozenset({type(None), bool, int, float}).issuperset
PLAIN: Parts = ()
# In place of a function's token: each chunk is to have a new copy, and is not to be split.
FOR_EACH_CHUNK = -1


class Call(abc.ABC):
    """It is told of each task's outcome once. The underscores hide this from a result's users."""

    __slots__ = ("_function", "_packed_function", "_pool", "_style", "_timeout")

    _function: Callable[..., Any]
    _style: int
    _timeout: float | None
    _pool: object
    """Keeps the pool alive while there is something to wait for."""
    _packed_function: PackedFunction | None
    _stops_at_error = False
    _may_split = True
    _can_be_cancelled = False

    def _begin(self) -> bool:
        """Asked, if it can be cancelled, as it goes to a worker: should it still go?"""
        return True

    @abc.abstractmethod
    def _succeed(self, start: int, values: list[Any], size: int) -> None:
        """Tasks from `start` on returned `values`, which took `size` bytes."""

    @abc.abstractmethod
    def _fail(self, start: int, count: int, error: BaseException) -> None: ...

    @abc.abstractmethod
    def _abandon(self, error: BaseException) -> None:
        """The pool was terminated: end every wait, and call no callback."""

    def _drop_function(self) -> None:
        """The call has ended, and whoever keeps its result does not mean to keep its function."""
        self._function, self._packed_function = _ended, None

    def _describe(self, item: Any) -> str:
        args, keywords = (item, {}) if self._style == STAR else ((item,), {})
        if self._style == KEYWORDS:
            args, keywords = item
        args = args if isinstance(args, Sequence) else [args]
        words = [*map(reprlib.repr, args), *(f"{k}={reprlib.repr(v)}" for k, v in keywords.items())]
        name = getattr(self._function, "__qualname__", None) or reprlib.repr(self._function)
        return f"{name}({', '.join(words)})"


def _ended(*args: object, **keywords: object) -> None:
    """The function of a call that has ended."""


class Chunk:
    __slots__ = (
        "affinity", "alone", "call", "deaths", "hosts_lost", "items", "loans", "packed", "start",
    )  # fmt: skip

    def __init__(self, call: Call, start: int, items: list[Any]) -> None:
        self.call = call
        self.start = start
        self.items = items
        self.packed: Parts | None = None
        self.loans: Sequence[loans.Loan] = ()
        self.affinity: int | None = None
        self.alone = False
        self.deaths = self.hosts_lost = 0

    def __str__(self) -> str:
        return self.call._describe(self.items if self.call._style == TOGETHER else self.items[0])

    @property
    def shares_state(self) -> bool:
        """Whether its tasks could give other results if they were run apart."""
        function = self.call._packed_function
        return function is not None and function.has_state

    def pack(self) -> Parts:
        self.packed, lent = loans.pack(self.items, True)  # reusable: the tasks may run again
        if lent:
            self.loans = [*self.loans, *lent]
        return self.packed

    def end_loans(self) -> None:
        loans.end(self.loans)
        self.loans = ()

    def take(self, count: int) -> Chunk:
        """Split off the first `count` tasks. The rest keep the loans, since they end last."""
        head = Chunk(self.call, self.start, self.items[:count])
        head.hosts_lost = self.hosts_lost
        self.start += count
        self.items = self.items[count:]
        self.packed = None
        return head

    def singles(self) -> list[Chunk]:
        if len(self.items) == 1:
            return [self]
        self.end_loans()
        return [
            Chunk(self.call, index, [item]) for index, item in enumerate(self.items, self.start)
        ]
