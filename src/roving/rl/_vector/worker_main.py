"""A worker's life: it says where it is, then gives one answer to each request.

Staying awake for a request that is about to come.

Waking a core takes longer than stepping a small simulator. So while requests follow answers
closely, a worker looks for the next one instead of sleeping, and gives way to any other process.
"""

import ctypes
import faulthandler
import os
import pickle
import signal
import socket
import time
import traceback
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple, Self

import roving
from roving.connection import Connection
from roving.rl._vector import columns, encoding
from roving.rl._vector.slot import Env, Slot

_MOST_SECONDS = 0.001
_REST_AFTER_A_MISS = 16


class Lookout:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._misses = self._rests = 0

    def linger(self) -> None:
        if self._rests:
            self._rests -= 1
            return
        deadline = time.perf_counter() + _MOST_SECONDS
        while not self._connection.poll():
            if time.perf_counter() > deadline:
                # A driver that is slow to ask needs the core more. Once may be chance.
                self._rests, self._misses = _REST_AFTER_A_MISS * bool(self._misses), 1
                return
            os.sched_yield()
        self._misses = 0


NO_ENVIRONMENT = -1


class Raised(NamedTuple):
    """An exception, in a form that can always be sent and received."""

    what: str
    traceback: str
    pickled: bytes | None

    @classmethod
    def of(cls, error: BaseException, what: str) -> Self:
        pickled = None
        with suppress(Exception):
            pickled = pickle.dumps(error)
        return cls(what, "".join(traceback.format_exception(error)).rstrip(), pickled)


def serve(
    makers: Mapping[int, Callable[[], Env]], driver: Connection, witness: Connection, running: Any
) -> None:
    # The driver decides what Ctrl-C means. SIG_IGN would pass to programs that environments start.
    signal.signal(signal.SIGINT, lambda number, frame: None)
    faulthandler.enable()  # The only traceback that a crash in native code leaves.
    witness.close()
    try:
        running = running.get_obj()
    except roving.RovingError:
        running = ctypes.c_int()  # From another host, each write would be a round trip.
    slots = {index: Slot(make) for index, make in makers.items()}
    with ExitStack() as closing, suppress(EOFError, ConnectionError):
        for slot in slots.values():
            closing.callback(slot.close)
        driver.send(f"pid {os.getpid()} on {socket.gethostname()}")
        lookout = Lookout(driver)
        while _answer(driver, slots, running):
            lookout.linger()


def _answer(driver: Connection, slots: Mapping[int, Slot], running: ctypes.c_int) -> bool:
    """False when it is time to leave. Errors are keyed by index, or are about the whole request."""
    try:
        request = driver.recv()
    except (EOFError, ConnectionError):
        raise
    except Exception as error:
        _refuse(driver, Raised.of(error, "could not unpickle what was sent"))
        return True
    if request is None:
        return False
    operation, indices, arguments = request
    perform = getattr(Slot, operation)
    results, errors = {}, {}
    for index, own in zip(indices, columns.unpack(arguments), strict=True):
        running.value = index
        try:
            results[index] = perform(slots[index], *own)
        except BaseException as error:  # With `sys.exit` too, which should not take the others.
            errors[index] = Raised.of(error, "raised an exception")
    running.value = NO_ENVIRONMENT
    try:
        usual = encoding.pack(list(results.values())) if operation == "step" else None
        _send(driver, results, errors, usual)
    except ConnectionError:
        raise
    except Exception as error:
        raised = Raised.of(error, "gave something that cannot be pickled")
        if culprits := [index for index, result in results.items() if not _can_pickle(result)]:
            errors |= dict.fromkeys(culprits, raised)
            _send(driver, {i: result for i, result in results.items() if i not in errors}, errors)
        else:
            _refuse(driver, raised)
    return True


def _send(
    driver: Connection,
    results: dict[int, Any],
    errors: dict[int, Raised],
    usual: encoding.Packed | None = None,
) -> None:
    driver.send(
        (list(results), usual, None if usual else columns.pack([*results.values()]), errors)
    )


def _refuse(driver: Connection, raised: Raised) -> None:
    _send(driver, {}, {NO_ENVIRONMENT: raised})


def _can_pickle(value: object) -> bool:
    import cloudpickle

    try:
        cloudpickle.dumps(value)
    except Exception:
        return False
    return True
