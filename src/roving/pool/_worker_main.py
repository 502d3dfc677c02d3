"""What a pool's worker runs, and the format of the messages that it exchanges with its pool.

A worker runs one batch at a time, and more may wait in its stream. If a slow task is holding up the
rest, a watcher thread hands them back, for other workers to run. That covers every batch which the
pool sent before it heard of this: each says how many hand-backs the pool knew of, and the worker
skips those that are out of date.
"""

from __future__ import annotations

import faulthandler
import reprlib
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Set, Sized
from operator import itemgetter, length_hint
from typing import TYPE_CHECKING, Any, NamedTuple

from roving._core import flush, in_flight
from roving._core.routing import Channel, Endpoint, here
from roving._core.state import spawn_data
from roving._core.wire.frames import FrameReader, Parts, send, snapshot
from roving._core.wire.pickling import PackedError, pack, pack_error, unpack
from roving._errors import UsageError
from roving.pool import _share
from roving.process import Process

if TYPE_CHECKING:
    from roving._core.state.capture import Inheritance

# How an item becomes arguments: f(item), f(*item), f(*item[0], **item[1]), or f([item, ...]).
ONE, STAR, KEYWORDS, TOGETHER = range(4)

# Values that cannot fail to pickle, change, or be large. They need no pickle of their own.
are_plain = frozenset({type(None), bool, int, float}).issuperset
PLAIN: Parts = ()
# In place of a function's token: each chunk is to have a new copy, and is not to be split.
FOR_EACH_CHUNK = -1


WATCH_SECONDS = 0.05
"""How often the watcher looks at a batch."""

# Its function's index, style, whether it stops at an error, count, and items (packed, or plain).
WireChunk = tuple[int, int, bool, int, Parts, Any]
_count_of = itemgetter(3)
# How many tasks, and the first that is there of: their error, packed values, plain values.
Outcome = tuple[int, PackedError | None, Parts, Any]
# The seconds since a batch began; those of them that went on settling what its tasks had sent; and
# the age of the task that is still running, or None if the batch is finished.
Times = tuple[float, float, float | None]


class WorkerSetup(NamedTuple):
    """What all of a pool's workers are started with."""

    initializer: tuple[Callable[..., object] | None, tuple[Any, ...]] | None
    """The initializer and its arguments, or None if they are the root of the `inheritance`."""
    inheritance: Inheritance | None
    most_batches: int | None
    """The pool's `maxtasksperchild`. With it a batch is one chunk, never handed back in part."""


class PoolWorker(Process):
    """The process of a pool's worker. Users see this class's name in the process's name."""

    _ignores_ctrl_c = _is_replaced = True

    def __init__(self, pool: Endpoint, setup: WorkerSetup) -> None:
        arguments = pool, setup.initializer
        super().__init__(target=_serve, args=arguments, daemon=True)
        self._method = "fork" if setup.inheritance else "spawn"


def _serve(pool: Endpoint, preparation: Any) -> None:
    """Run the initializer, and then batches until the pool closes the stream."""
    faulthandler.enable(sys.__stderr__ or 2)
    try:
        initializer, arguments = preparation or spawn_data.inherited_root.pop()
        if initializer is not None:
            initializer(*arguments)
    except Exception:
        assert isinstance(here.uplink, Channel)
        here.uplink.report_traceback(traceback.format_exc())
        sys.exit(1)  # The pool reports it, once, for all its workers.
    with pool.connect() as stream:
        runner = _BatchRunner(stream, here.shares_host_with(pool.address))
        reader = FrameReader(stream)
        while True:
            try:
                runner.run(reader)
            except (EOFError, ConnectionError):
                return


class _BatchRunner:
    """Runs the batches that arrive on a stream, and replies to each.

    The main thread holds the lock except while tasks run, which is when the watcher may act.
    """

    def __init__(self, stream: socket.socket, same_host: bool) -> None:
        self._stream, self._same_host = stream, same_host
        self._function: Any = None
        self._token = 0
        self._lock = threading.Lock()
        self._chunks: Iterator[WireChunk] = iter(())
        self._items: Iterator[Any] = iter(())
        self._values: list[Any] = []
        self._outcomes: list[Outcome] = []
        self._began = self._task_began = self._patience = 0.0
        self._is_timed = self._is_together = False
        self._hand_backs = 0
        self._watching = threading.Event()
        self._watcher: threading.Thread | None = None

    def run(self, reader: FrameReader) -> None:
        """Wait for a batch, run it and reply."""
        dropped_shares, work = unpack(reader.read())
        with self._lock:
            for share in dropped_shares:
                _share.forget(share)
                self._function, self._token = None, 0
            if not work:
                return
            functions, chunks, hand_backs, patience, is_timed = work
            if hand_backs != self._hand_backs:
                return
            self._is_timed = is_timed
            if patience:
                self._watch(patience)
            self._run_batch(functions, chunks)
            # Let go of the arguments first, so that their memory file can carry the next ones.
            del work, functions, chunks
            self._chunks = self._items = iter(())
            self._reply(0, finished=True)

    def _run_batch(self, functions: list[tuple[int, Parts]], chunks: list[WireChunk]) -> None:
        loaded = None
        self._began = time.perf_counter()
        self._chunks = iter(chunks)
        for index, style, stops_at_error, count, parts, items in self._chunks:
            try:
                if index != loaded:
                    self._load(*functions[index])
                    loaded = None if self._token == FOR_EACH_CHUNK else index
                self._items = iter(unpack(parts) if parts else items)
            except Exception as error:
                error.add_note("The worker could not unpickle the task's function or arguments.")
                self._outcomes.append((count, pack_error(error), PLAIN, None))
            else:
                self._run_items(self._function, style, stops_at_error)
        if self._token <= 0:
            self._function = None  # It may hold a pipe open.

    def _load(self, token: int, parts: Parts) -> None:
        if token == FOR_EACH_CHUNK:  # Arrays are views of their parts.
            parts = [parts[0], *map(bytearray, parts[1:])]
        if token <= 0 or token != self._token:
            self._function, self._token = unpack(parts), token

    def _run_items(self, function: Callable[..., Any], style: int, stops_at_error: bool) -> None:
        keep, failing = self._keep_timed if self._is_timed else self._values.append, 1
        self._is_together = style == TOGETHER
        while True:
            if self._is_timed:
                self._task_began = time.perf_counter()
            self._lock.release()
            try:
                if style == STAR:
                    for args in self._items:
                        keep(function(*args))
                elif style == ONE:
                    for item in self._items:
                        keep(function(item))
                elif style == KEYWORDS:
                    for args, keywords in self._items:
                        keep(function(*args, **keywords))
                elif items := list(self._items):
                    failing = len(items)
                    self._values += _one_each(function(items), failing)
                failure = None
            except SystemExit:
                raise
            except BaseException as error:
                own_frame = error.__traceback__
                failure = pack_error(error.with_traceback(own_frame and own_frame.tb_next))
            finally:
                self._lock.acquire()
            self._pack_values()
            if failure is None:
                return
            skipped = len(list(self._items)) if stops_at_error else 0
            self._outcomes.append((failing + skipped, failure, PLAIN, None))

    def _keep_timed(self, value: object) -> None:
        self._task_began = time.perf_counter()
        self._values.append(value)

    def _pack_values(self) -> None:
        values = self._values[:]  # The main thread may still be adding to it.
        if not values:
            return
        del self._values[: len(values)]
        if are_plain(map(type, values)):
            self._outcomes.append((len(values), None, PLAIN, values))
            return
        try:
            parts = in_flight.pack(values)[0]
        except Exception:
            self._outcomes += map(_pack_singly, values)
            return
        # A later task may write to the buffer that this one returned.
        more_to_run = len(parts) > 1 and length_hint(self._chunks)
        self._outcomes.append((len(values), None, snapshot(parts) if more_to_run else parts, None))

    def _reply(self, handed_back: int, finished: bool) -> None:
        # The pool may be terminated as soon as it has this reply.
        now = ran_until = time.perf_counter()
        if flush.pending or flush.unsettled.pipes:
            flush.finish()
            now = time.perf_counter()
        outcomes, self._outcomes = self._outcomes, []
        self._patience = 0.0
        task_seconds = None if finished else ran_until - self._task_began
        reply = pack((outcomes, handed_back, (now - self._began, now - ran_until, task_seconds)))
        send(self._stream, reply, self._same_host)

    def _watch(self, patience: float) -> None:
        self._patience = patience
        if self._watcher is None:
            self._watcher = threading.Thread(
                target=self._hand_back, name="roving-batch", daemon=True
            )
            self._watcher.start()
        if not self._watching.is_set():
            self._watching.set()

    def _hand_back(self) -> None:
        """In the watcher: once a batch is overdue, send its results and unstarted tasks."""
        while self._watching.wait():
            time.sleep(WATCH_SECONDS)
            with self._lock:
                if not self._patience:
                    self._watching.clear()
                elif time.perf_counter() - self._began > self._patience:
                    # `list` drains an iterator in one step, so each task is run or handed back.
                    unstarted = sum(map(_count_of, self._chunks))
                    if self._token != FOR_EACH_CHUNK and not self._is_together:
                        unstarted += len(list(self._items))
                        self._pack_values()
                    self._hand_backs += 1
                    self._reply(unstarted, finished=False)


def _one_each(values: Any, count: int) -> list[Any]:
    """Check that the function of `map_batches` returned one result for each item."""
    is_sequence = isinstance(values, Sized) and not isinstance(values, str | Mapping | Set)
    if is_sequence and len(values) == count:
        return list(values)
    returned = f"a list of {len(values)}" if is_sequence else reprlib.repr(values)
    raise UsageError(
        f"The function given to `map_batches` was called with a list of {count} and returned "
        f"{returned}. Return a list with one result for each item, in their order."
    )


def _pack_singly(value: object) -> Outcome:
    """Pack one result, so that one which cannot be pickled fails only its own task."""
    from multiprocessing.pool import MaybeEncodingError  # type: ignore[attr-defined]

    try:
        return 1, None, snapshot(in_flight.pack([value])[0]), None
    except Exception as error:
        return 1, pack_error(MaybeEncodingError(error, value)), PLAIN, None
