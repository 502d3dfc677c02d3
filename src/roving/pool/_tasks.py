"""The pool's units of work.

A *call* is one `apply`, `map`, `imap` or `map_batches`. Its tasks are cut into *chunks*, whose
items are pickled together; a *batch* is the chunks that go to a worker in one message.

What the many tasks of a map or imap have in common: one function, and a progress bar.

A task's function, pickled as it is when the call is made.

The standard library pickles the function with each chunk, so what a task does to a bound method's
object, or to the arguments of a `partial`, lasts for that chunk alone. Here a function that has
such state is unpickled for each chunk, and one that has none is unpickled once.
"""

from __future__ import annotations

import abc
import enum
import functools
import itertools
import opcode
import operator
import reprlib
import types
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from roving._core import in_flight
from roving._core.large_values import Shared, load_copy
from roving._core.wire import by_value
from roving._core.wire.frames import LARGE, Parts, size_of
from roving._core.wire.handles import Handle
from roving._core.wire.pickling import class_names, pack

if TYPE_CHECKING:
    from rich.progress import Progress

    from roving.pool._scheduler import Scheduler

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
        self.loans: Sequence[in_flight.InFlightReference] = ()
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
        self.packed, lent = in_flight.pack(self.items, True)  # reusable: the tasks may run again
        if lent:
            self.loans = [*self.loans, *lent]
        return self.packed

    def end_loans(self) -> None:
        in_flight.end(self.loans)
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


_IMMUTABLE = {
    "builtins.range",
    "numpy.generic",
    "numpy.ufunc",
    "pathlib.PurePath",
    "pathlib._local.PurePath",
    "re.Pattern",
}

_tokens = itertools.count(1)


class PackedFunction:
    """A worker keeps the last function that it loaded, for as long as it gets the same token."""

    __slots__ = ("has_state", "loans", "on_wire", "size")

    def __init__(
        self,
        parts: Parts,
        lent: Sequence[in_flight.InFlightReference],
        keep: bool,
        has_state: bool = False,
    ) -> None:
        token = FOR_EACH_CHUNK if has_state else next(_tokens) if keep and not lent else 0
        self.on_wire = token, parts
        self.has_state = has_state
        self.size = size_of(parts)
        self.loans = lent


class Functions:
    """Pickles a function anew for each call, unless it is certain to come out the same."""

    def __init__(self) -> None:
        self._by_name: dict[object, PackedFunction] = {}
        self._last: tuple[object, list[Any], PackedFunction] | None = None

    def pack(self, function: Callable[..., Any]) -> PackedFunction:
        if type(function) is not types.FunctionType:
            return self._pack_other(function)
        if packed := self._by_name.get(function):
            return packed
        inputs, last = _inputs(function), self._last
        if last and last[0] is function and all(map(operator.is_, inputs, last[1])):
            return last[2]
        is_by_name = not by_value.is_needed(function)
        packed = PackedFunction(*in_flight.pack(function, True), is_by_name, has_state(function))
        if is_by_name:
            self._by_name[function] = packed
        elif not vars(function) and all(map(_cannot_change, inputs)):
            self._last = function, inputs, packed
        return packed

    def _pack_other(self, function: Callable[..., Any]) -> PackedFunction:
        is_builtin = type(function) is types.BuiltinFunctionType
        if not is_builtin or not isinstance(function.__self__, types.ModuleType):  # type: ignore[attr-defined]
            return PackedFunction(*in_flight.pack(function, True), keep=False)
        if function not in self._by_name:
            self._by_name[function] = PackedFunction(*in_flight.pack(function), keep=True)
        return self._by_name[function]


def has_state(value: Any, levels: int = 4) -> bool:
    """Whether a task could change its copy of this function or argument."""
    kind: Any = type(value)
    if kind in by_value.SCALARS or issubclass(kind, type | types.ModuleType | Handle | enum.Enum):
        return False
    if kind is types.FunctionType or kind is by_value.CACHED_FUNCTION:
        if by_value.is_found_by_name(value):  # A worker has one, however often it is sent.
            return False
        if kind is not types.FunctionType or _assigns_nonlocal(value.__code__):
            return True
        parts = _held_by(value)
    elif kind is functools.partial:
        parts = [value.func, *value.args, *value.keywords.values()]
    elif kind is types.MethodType or kind is types.BuiltinFunctionType:
        parts = [value.__self__]
    elif kind is tuple or kind is frozenset:
        parts = value
    else:
        return not _IMMUTABLE.intersection(class_names(kind))
    return not levels or any(has_state(part, levels - 1) for part in parts)


def _assigns_nonlocal(code: types.CodeType) -> bool:
    return bool(code.co_freevars) and opcode.opmap["STORE_DEREF"] in code.co_code[::2]


def share_state(first: Any, second: Any) -> bool:
    """Whether two items of a map hold the same object, which a task could change."""
    if type(first) is type(second) is dict:
        first, second = [*first.values()], [*second.values()]
    elif first is second or not (type(first) is type(second) and isinstance(first, tuple | list)):
        first, second = [first], [second]
    return any(one is other and has_state(one) for one, other in zip(first, second, strict=False))


def _inputs(function: types.FunctionType) -> list[Any]:
    """All that its pickle depends on, besides its code."""
    return [*map(function.__globals__.get, _names(function.__code__)), *_held_by(function)]


def _held_by(function: types.FunctionType) -> list[Any]:
    inputs = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    for cell in function.__closure__ or ():
        try:
            inputs.append(cell.cell_contents)
        except ValueError:
            inputs.append(cell)
    return inputs


def _names(code: types.CodeType) -> list[str]:
    nested = (inner for inner in code.co_consts if type(inner) is types.CodeType)
    return [*code.co_names, *itertools.chain.from_iterable(map(_names, nested))]


def _cannot_change(value: object) -> bool:
    if isinstance(value, types.FunctionType | type):
        return not by_value.is_needed(value)
    return type(value) in by_value.SCALARS or isinstance(value, types.ModuleType)


def share(parts: Parts, lent: list[in_flight.InFlightReference], scheduler: Scheduler) -> Shared:
    handle = Shared(parts, lent)
    handle.when_dropped(scheduler.drop_share)
    return handle


class _Unpacked:
    """The function's pickle is shared, not the function: loading it is what sets its globals."""

    def __init__(self, parts: Shared) -> None:
        self._parts = parts

    def __reduce__(self) -> tuple[Any, ...]:
        return load_copy, (self._parts.endpoint,)


class Bulk:
    def __init__(
        self,
        function: Callable[..., Any],
        total: int | None,
        progress: bool,
        scheduler: Scheduler,
        has_state: bool = False,
        keep: bool = False,
    ) -> None:
        """With `has_state`, a worker unpickles the function for each chunk; with `keep`, once."""
        self.function: PackedFunction | None = None
        self._loans: list[in_flight.InFlightReference] = []
        self._shared: Shared | None = None
        try:
            parts, self._loans = in_flight.pack(function, True)
        except Exception:
            pass  # Its tasks will fail with this error, in the same way as for `apply`.
        else:
            if is_large := size_of(parts) >= LARGE:
                self._shared = share(parts, [], scheduler)
                parts = pack(_Unpacked(self._shared))
            self.function = PackedFunction(parts, self._loans, keep or is_large, has_state)
        self._bar = _start_bar(getattr(function, "__name__", "tasks"), total) if progress else None

    def advance(self, count: int) -> None:
        if bar := self._bar:
            bar.advance(bar.task_ids[0], count)

    def close(self) -> None:
        in_flight.end(self._loans)
        self.function = None
        bar, self._bar, self._shared, self._loans = self._bar, None, None, []
        if bar:
            bar.stop()


def _start_bar(name: str, total: int | None) -> Progress:
    from rich import progress
    from rich.console import Console

    bar = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
        progress.TimeRemainingColumn(),
        console=Console(stderr=True),
        redirect_stdout=False,
    )
    bar.add_task(name, total=total)
    bar.start()
    return bar
