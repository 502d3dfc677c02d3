"""The pool's units of work, and how their function is pickled.

A *call* is one `apply`, `map`, `imap` or `map_batches`. Its tasks are cut into *chunks*, whose
items are pickled together; a *batch* is the chunks that go to a worker in one message.

The standard library pickles the function with each chunk, so what a task does to a bound method's
object, or to the arguments of a `partial`, lasts for that chunk alone. Here a function that has
such state is unpickled for each chunk, and one that has none is unpickled once.
"""

from __future__ import annotations

import abc
import enum
import functools
import itertools
import math
import opcode
import operator
import reprlib
import types
from collections import deque
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from roving._core import flush, in_flight
from roving._core.wire import by_value
from roving._core.wire.frames import LARGE, Parts, size_of
from roving._core.wire.pickling import CallOnLoad, Handle, class_names, pack
from roving.pool._share import OnDrop, Shared, load_copy
from roving.pool._worker_main import FOR_EACH_CHUNK, KEYWORDS, STAR, TOGETHER, Outcome, WireChunk

if TYPE_CHECKING:
    from rich.progress import Progress


class PoolCall(abc.ABC):
    """One call of a pool's method, which is told of each of its tasks' outcomes once.

    Result objects are calls too, so underscores hide these methods from their users.
    """

    __slots__ = ("_function", "_packed_function", "_pool", "_style", "_timeout")

    _function: Callable[..., Any]
    _style: int
    _timeout: float | None
    _pool: Any
    """Keeps the pool alive while there is something to wait for."""
    _packed_function: PackedFunction | None
    _stops_at_error = False
    _may_split = True
    _can_be_cancelled = False

    def _begin(self) -> bool:
        """Return whether a task that can be cancelled should still go to its worker."""
        return not self._is_cancelled()

    def _is_cancelled(self) -> bool:
        return False

    def _put_off(self) -> None:  # noqa: B027
        """Note that a task has come back from its worker without running."""

    @abc.abstractmethod
    def _succeed(self, start: int, values: list[Any], size: int) -> None:
        """Record that the tasks from `start` on returned `values`, which took `size` bytes."""

    @abc.abstractmethod
    def _fail(self, start: int, count: int, error: BaseException) -> None:
        """Record that `count` tasks from `start` on ended in `error`."""

    @abc.abstractmethod
    def _abandon(self, error: BaseException) -> None:
        """End every wait with `error` and call no callback, since the pool was terminated."""

    def _drop_function(self) -> None:
        """Let go of the function, which would otherwise live for as long as the result is kept."""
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
    """Consecutive tasks of one call, from index `start` on, whose items are pickled together."""

    __slots__ = (
        "affinity", "alone", "call", "deaths", "hosts_lost", "items", "jobs_filled", "packed",
        "references", "seconds_run", "start",
    )  # fmt: skip

    def __init__(self, call: PoolCall, start: int, items: list[Any], is_new: bool = True) -> None:
        if is_new:  # The program may have written files for these tasks.
            flush.has_new_tasks = True
        self.call = call
        self.start = start
        self.items = items
        self.packed: Parts | None = None
        self.references: Sequence[in_flight.InFlightReference] = ()
        self.affinity: int | None = None
        self.alone = False
        """Whether it needs a batch to itself, because it may be what killed a worker."""
        self.jobs_filled = 0
        """How many shared jobs ran out of memory as it ran. After one, it needs a job to itself."""
        self.seconds_run = 0.0
        """How long it had run in the last of those."""
        self.deaths = self.hosts_lost = 0

    def __str__(self) -> str:
        return self.call._describe(self.items if self.call._style == TOGETHER else self.items[0])

    @property
    def shares_state(self) -> bool:
        """Whether its tasks could give other results if they were run apart."""
        function = self.call._packed_function
        return function is not None and function.has_state

    def pack(self) -> Parts:
        self.packed, added = in_flight.pack(self.items, True)  # reusable: the tasks may run again
        if added:
            self.references = [*self.references, *added]
        return self.packed

    def release_references(self) -> None:
        in_flight.end(self.references)
        self.references = ()

    def take(self, count: int) -> Chunk:
        """Split off the first `count` tasks. The rest keep the references, since they end last."""
        head = Chunk(self.call, self.start, self.items[:count], is_new=False)
        head.hosts_lost = self.hosts_lost
        self.start += count
        self.items = self.items[count:]
        self.packed = None
        return head

    def singles(self) -> list[Chunk]:
        """Split the chunk into one for each task."""
        if len(self.items) == 1:
            return [self]
        self.release_references()
        return [
            Chunk(self.call, index, [item]) for index, item in enumerate(self.items, self.start)
        ]


class Batch:
    """The chunks that go to a worker in one message, and that message's contents."""

    # `Pace.plan` sets these, where they differ.
    patience = 0.0
    """After how many seconds its worker hands back what it has not begun. With 0, it never does."""
    limit = math.inf
    """After how many seconds from its start its worker is killed."""
    task_timeout: float | None = None
    """The timeout of each task, if it has several that run in turn."""
    may_be_followed = False
    """Whether another batch may wait behind it."""
    expected_seconds = expected_bytes = 0.0
    kind: object = None

    was_queued = False
    """Whether it went to a worker that was busy."""
    is_held = False
    """Whether it has a worker, but is not sent until that has its job to itself."""
    has_job = False
    """Whether its job's other workers are being kept from work."""
    tasks_done = 0

    def __init__(self) -> None:
        self.chunks: deque[Chunk] = deque()
        self.functions: list[tuple[int, Parts]] = []
        self.on_wire: list[WireChunk] = []
        self.size = 0
        self._indices: dict[PackedFunction, int] = {}

    @property
    def is_stale(self) -> bool:
        """Whether its answer is no longer wanted. Only a speculative batch can go stale."""
        return False

    def try_to_add(self, chunk: Chunk, on_unpicklable: Callable[[Chunk, Exception], None]) -> bool:
        """Add a chunk and return True, unless it was cancelled or cannot be pickled."""
        try:
            self.add(chunk)
        except Exception as error:
            on_unpicklable(chunk, error)
        return bool(self.chunks)

    def add(self, chunk: Chunk) -> None:
        """Add a chunk, unless it was cancelled. Raises if it or its function cannot be pickled."""
        call = chunk.call
        if call._can_be_cancelled and not call._begin():
            chunk.release_references()
            return
        function = call._packed_function
        if function is None:
            function = PackedFunction(*in_flight.pack(call._function, True), keep=False)
            chunk.references = [*chunk.references, *function.references]
        index = self._indices.get(function)
        if index is None:
            index = self._indices[function] = len(self.functions)
            self.functions.append(function.on_wire)
            self.size += function.size
        parts, items = chunk.packed, chunk.items
        if parts is None:
            parts = chunk.pack()
        if parts:
            self.size += size_of(parts)
        self.on_wire.append(
            (index, call._style, call._stops_at_error, len(items), parts, None if parts else items)
        )
        self.chunks.append(chunk)

    def take_answered(self, outcomes: list[Outcome]) -> list[Chunk]:
        """Remove and return the chunk of each outcome, splitting one that was answered in part."""
        chunks = self.chunks
        return [
            chunks.popleft() if outcome[0] == len(chunks[0].items) else chunks[0].take(outcome[0])
            for outcome in outcomes
        ]

    def take_unstarted(self, count: int) -> deque[Chunk]:
        """Remove and return the last `count` tasks, which the worker has handed back."""
        taken: deque[Chunk] = deque()
        while count:
            chunk = self.chunks.pop()
            if len(chunk.items) > count:
                self.chunks.append(chunk.take(len(chunk.items) - count))
            taken.appendleft(chunk)
            count -= len(chunk.items)
        return taken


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
    """A task's function, pickled as it was when the call was made.

    A worker keeps the last function that it loaded, for as long as it is sent the same token.
    """

    __slots__ = ("has_state", "on_wire", "references", "size")

    def __init__(
        self,
        parts: Parts,
        references: Sequence[in_flight.InFlightReference],
        keep: bool,
        has_state: bool = False,
    ) -> None:
        token = FOR_EACH_CHUNK if has_state else next(_tokens) if keep and not references else 0
        self.on_wire = token, parts
        self.has_state = has_state
        self.size = size_of(parts)
        self.references = references


class FunctionCache:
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


def kind_of(function: Callable[..., Any]) -> object:
    """What calls must have in common to share a speed: the code, whatever is bound to it."""
    while isinstance(function, functools.partial):
        function = function.func
    return getattr(function, "__code__", None) or getattr(function, "__qualname__", type(function))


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
    """Return all that a function's pickle depends on, besides its code."""
    return [*map(function.__globals__.get, _names(function.__code__)), *_held_by(function)]


def _held_by(function: types.FunctionType) -> list[Any]:
    """Return a function's default arguments and the contents of its closure."""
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


class MapState:
    """What the many tasks of a `map` or `imap` have in common: one function, and a progress bar."""

    def __init__(
        self,
        function: Callable[..., Any],
        total: int | None,
        progress: bool,
        on_drop: OnDrop,
        has_state: bool = False,
        keep: bool = False,
    ) -> None:
        """Wrap a function. Workers unpickle it for each chunk if `has_state`; once if `keep`."""
        self.function: PackedFunction | None = None
        self._references: list[in_flight.InFlightReference] = []
        self._shared: Shared | None = None
        try:
            parts, self._references = in_flight.pack(function, True)
        except Exception:
            pass  # Its tasks will fail with this error, in the same way as for `apply`.
        else:
            if is_large := size_of(parts) >= LARGE:
                # The pickle is shared, not the function, since loading it sets its globals.
                self._shared = Shared(parts, [], on_drop)
                parts = pack(CallOnLoad(load_copy, self._shared.endpoint))
            self.function = PackedFunction(parts, self._references, keep or is_large, has_state)
        self._bar = _start_bar(getattr(function, "__name__", "tasks"), total) if progress else None

    def advance(self, count: int) -> None:
        if bar := self._bar:
            bar.advance(bar.task_ids[0], count)

    def close(self) -> None:
        in_flight.end(self._references)
        self.function = None
        bar, self._bar, self._shared, self._references = self._bar, None, None, []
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
