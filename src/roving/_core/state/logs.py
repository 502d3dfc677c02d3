"""Forward a worker's log records to the handlers that its parent had when the worker started."""

from __future__ import annotations

import functools
import logging
import os
import selectors
import socket
import threading
import traceback
from collections import deque
from typing import Any

from roving._core import loop
from roving._core.routing import Endpoint, here
from roving._core.state import project
from roving._core.wire import frames, pickling
from roving._core.wire.by_value import SCALARS, Reduced
from roving._core.wire.frames import FrameReader
from roving._messages import notice_logger

_SERVICE = "log records"

_handlers: dict[int, logging.Handler] = {}
"""The handlers that workers were sent, by id. They are kept even if the parent removes them."""

notice_logger("roving.rl")  # A `Collector` or `VectorEnv` has workers, but need not have a run.


def loggers() -> dict[str, logging.Logger]:
    every = {"": logging.root, **logging.root.manager.loggerDict}
    return {name: each for name, each in every.items() if isinstance(each, logging.Logger)}


def configuration() -> tuple[Any, ...]:
    """The arguments with which `configure` makes a worker's loggers like this process's."""
    states = {}
    for name, logger in loggers().items():
        handlers = [each for each in logger.handlers if type(each) is not logging.NullHandler]
        # A library adds its own filters again when it is imported.
        filters = [each for each in logger.filters if _is_users(each)]
        state = logger.level, logger.propagate, logger.disabled, handlers, filters
        if state != (logging.NOTSET, True, False, [], []) or logger is logging.root:
            states[name] = state
    factory = logging.getLogRecordFactory()
    return states, logging.root.manager.disable, logging.getLevelNamesMapping(), factory


def _is_users(value: Any) -> bool:
    return project.is_own(getattr(value, "__module__", "")) or type(value) is logging.Filter


def configure(states: dict[str, Any], disabled: int, levels: dict[str, int], factory: Any) -> None:
    logging.disable(disabled)
    logging.setLogRecordFactory(factory)
    for name, number in levels.items():
        if name not in logging.getLevelNamesMapping():
            logging.addLevelName(number, name)
    for name, (level, propagate, is_disabled, handlers, filters) in states.items():
        logger = logging.getLogger(name)
        logger.setLevel(level)
        logger.propagate, logger.disabled, logger.filters = propagate, is_disabled, filters
        for handler in handlers:
            handler.logger = logger
            logger.addHandler(handler)


def reduce_handler(value: logging.Handler) -> Reduced:
    """Reduce a handler to one that forwards records from the worker to it."""
    if type(value) is _ForwardingHandler:
        arguments = value.arguments
    else:
        _handlers[id(value)] = value
        endpoint = here.serve(_receiver(os.getpid()).accept, _SERVICE)
        arguments = endpoint, id(value), value.level, _stream_of(value)
    # The user's own run in the worker, since they may read its variables.
    formatter = value.formatter if _is_users(value.formatter) else None
    filters = [*filter(_is_users, value.filters)]
    # By this a worker knows that its notices would be seen only in a file.
    file = {"baseFilename": value.baseFilename} if hasattr(value, "baseFilename") else {}
    return _forwarder, arguments, {"formatter": formatter, "filters": filters, **file}


def _stream_of(handler: logging.Handler) -> str | None:
    is_console = isinstance(handler, logging.StreamHandler) and not hasattr(handler, "baseFilename")
    return type(handler).__qualname__ if is_console else None


@functools.cache
def _forwarder(
    endpoint: Endpoint, number: int, level: int, console: str | None
) -> _ForwardingHandler:
    return _ForwardingHandler(endpoint, number, level, console)


class _ForwardingHandler(logging.Handler):
    """Stands for one of the parent's handlers. `emit` returns once that has taken the record."""

    def __init__(self, endpoint: Endpoint, number: int, level: int, console: str | None) -> None:
        super().__init__(level)
        self.arguments = endpoint, number, level, console
        self.logger: logging.Logger | None = None

    def emit(self, record: logging.LogRecord) -> None:
        endpoint, number, _, console = self.arguments
        # A library that is imported here puts its own handler on its logger once more.
        if console and self.logger and console in map(_stream_of, self.logger.handlers):
            return
        try:
            if loop.is_current():
                loop.get().run_in_executor(None, self.emit, record)
                return
            text = self.format(record) if self.formatter else None
            parts = pickling.pack((number, _fields(record), text))
            reader, lock = _connect(endpoint, os.getpid())
            with lock:
                frames.send(reader.sock, parts, False)
                reader.read()
        except Exception:
            self.handleError(record)


@functools.cache
def _connect(endpoint: Endpoint, pid: int) -> tuple[FrameReader, threading.RLock]:
    return FrameReader(endpoint.connect()), threading.RLock()


def _fields(record: logging.LogRecord) -> dict[str, Any]:
    is_structured = isinstance(record.msg, dict) and not record.args
    message = record.msg if is_structured else record.getMessage()
    fields = vars(record) | {"msg": message, "args": None, "exc_info": None}
    if record.exc_info and not record.exc_text:
        fields["exc_text"] = logging.Formatter().formatException(record.exc_info)
    return {name: _portable(value) for name, value in fields.items()}


def _portable(value: Any) -> Any:
    if type(value) not in SCALARS:
        try:
            pickling.unpack(pickling.pack(value))
        except Exception:
            return str(value)
    return value


class _LogReceiver:
    """The thread that passes workers' records to handlers, which could block the I/O thread.

    It starts before any worker does, since Python 3.12 starts no thread once the script has ended.
    """

    def __init__(self) -> None:
        self._arrivals: deque[socket.socket] = deque()
        self._woken, self._wake = map(loop.private, socket.socketpair())
        threading.Thread(target=self._serve, name="roving-logs", daemon=True).start()

    def accept(self, stream: socket.socket, origin: str) -> None:
        self._arrivals.append(stream)
        self._wake.send(b".")

    def _serve(self) -> None:
        selector = selectors.PollSelector()
        selector.register(self._woken, selectors.EVENT_READ)
        while True:
            for key, _ in selector.select():
                if key.data is None:
                    self._woken.recv(1)
                    stream = self._arrivals.popleft()
                    selector.register(stream, selectors.EVENT_READ, FrameReader(stream))
                elif not _take_record(key.data):
                    selector.unregister(key.fileobj)
                    key.data.sock.close()


@functools.cache
def _receiver(pid: int) -> _LogReceiver:
    return _LogReceiver()


def _take_record(reader: FrameReader) -> bool:
    """Handle a worker's next record, and say whether its stream can still be used."""
    try:
        number, fields, text = pickling.unpack(reader.read())
        _emit(_handlers[number], logging.makeLogRecord(fields), text)
        frames.send(reader.sock, [b""], False)
    except (EOFError, OSError):
        return False
    except Exception:  # One worker's record must not silence the others.
        traceback.print_exc()
        return False
    return True


class _FixedFormatter(logging.Formatter):
    """A formatter that returns the text that the worker has already formatted."""

    def __init__(self, text: str) -> None:
        super().__init__()
        self._text = text

    def format(self, record: logging.LogRecord) -> str:
        return self._text


def _emit(handler: logging.Handler, record: logging.LogRecord, text: str | None) -> None:
    """Do as `Handler.handle` does, less the filters and formatter that the worker has applied."""
    others = logging.Filterer()
    others.filters = [each for each in handler.filters if not _is_users(each)]
    if not others.filter(record):
        return
    handler.acquire()
    formatter = handler.formatter
    try:
        handler.formatter = formatter if text is None else _FixedFormatter(text)
        handler.emit(record)
    finally:
        handler.formatter = formatter
        handler.release()
