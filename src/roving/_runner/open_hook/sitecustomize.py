"""Notes how a job's Python programs write files, and fetches those that the job was not sent.

A file cannot tell whether it was appended to, and two jobs' appends must be joined where their
rewrites must not. Each note is `SIZE PATH` and a zero byte: the size at which appending began, or
-1 for a rewrite.

It also makes the folder of a new file, if the driver has that folder but it was not shipped. Made
any sooner, the folder would pass for an empty one.

Once the driver has withheld anything, a path that is missing or marked as outdated is asked for
before it is used, and so are a folder's entries before it is listed. What a child program will use
is unknown, so all that the job lacks is asked for before one starts.
"""

from __future__ import annotations

import _thread
import builtins
import fcntl
import importlib
import io
import os
import sys

TYPE_CHECKING = False  # Importing `typing` would slow every Python that the job starts.
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

# The tasks of a Ray program have a bundle, though they are not Roving's and lack its variables.
_FOLDER = os.environ.get("ROVING_PARCEL") or __file__.rpartition("/lib/roving/")[0]
_BUNDLE = os.path.realpath(_FOLDER or os.devnull) + os.sep
_NOTES, _LEFT_OUT = _BUNDLE + "opened", _BUNDLE + "left-out/"
_WITHHELD, _WANTED = _BUNDLE + "withheld/", _BUNDLE + "wanted"
_HAS_PROGRAMS = _BUNDLE + "has-programs"
_COPIES = _BUNDLE + "code/", _BUNDLE + "run/"
_ALONE, _WITH_ENTRIES, _WHOLE_TREE, _ALL_THAT_IS_LACKING = range(4)
_STARTS = "subprocess.Popen", "os.system", "os.exec", "os.posix_spawn"
_DEPTHS = {
    "open": _ALONE, "os.mkdir": _ALONE, "os.remove": _ALONE, "os.chdir": _ALONE, "stat": _ALONE,
    "os.chmod": _ALONE, "os.utime": _ALONE, "os.truncate": _ALONE, "os.link": _ALONE,
    "os.listdir": _WITH_ENTRIES, "os.scandir": _WITH_ENTRIES, "os.rmdir": _WITH_ENTRIES,
    "os.rename": _WHOLE_TREE, "shutil.rmtree": _WHOLE_TREE, "sqlite3.connect": _ALONE,
    **dict.fromkeys(_STARTS, _ALL_THAT_IS_LACKING),
}  # fmt: skip
_USES_OF_CONTENT = "open", "os.rename", "os.link", "os.truncate"
_IMPORTERS = "importlib", "_frozen_importlib", "pkg", "roving._core", "roving._runner"
"""These list folders only to find code."""
_LARGEST_FETCHED_FOR_ITS_SIZE = 64 << 10
_TRIES = 3
_this_thread, _access, _fsencode = _thread._local(), os.access, os.fsencode


class _Interrupted(Exception):
    """Carries what the program's signal handler raised during a wait for a file."""


def _hook(event: str, arguments: tuple[Any, ...]) -> None:
    # This runs for every audited call, so it must be quick.
    if event not in _DEPTHS or getattr(_this_thread, "is_in_hook", False):
        return
    _this_thread.is_in_hook, is_outdated = True, False
    try:
        if event in _STARTS:
            os.close(os.open(_HAS_PROGRAMS, os.O_CREAT, 0o600))
        if _access(_WITHHELD, os.F_OK):
            is_outdated = not _fetch_for(event, arguments)
        if event == "os.mkdir":
            _prepare(arguments[0])
        elif event == "os.rename":
            _note(_prepare(arguments[1]), os.O_WRONLY)
        elif event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR) and not is_outdated:
            _note(_prepare(arguments[0]), arguments[2])
    except _Interrupted as interruption:
        raise interruption.args[0] from None
    except Exception:  # It would be raised from the program's own call.
        pass
    finally:
        _this_thread.is_in_hook = False
    if is_outdated:  # A program may take an OSError to mean that there is no such file.
        raise RuntimeError(
            f"{arguments[0]} has changed on the driver, and this job's copy cannot be updated. If "
            "the file is ignored, name it in the setting `include`. If this job has it open for "
            "writing, close it first."
        )


class _Retrying:
    """Stands in for a function that uses a path, and calls it again if that was just withheld."""

    def __init__(self, function: Callable[..., Any], module: str) -> None:
        self.__wrapped__, self.__module__, self.__doc__ = function, module, function.__doc__
        self.__name__ = self.__qualname__ = function.__name__

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        tries_left = _TRIES
        while True:
            # Python audits `open`, but not the functions that only look at a path.
            if self.__name__ != "open" and _access(_WITHHELD, os.F_OK):
                _hook("stat", arguments or (options.get("path"),))
            try:
                return self.__wrapped__(*arguments, **options)
            except FileNotFoundError as error:
                if not tries_left or not _was_just_withheld(error.filename):
                    raise
            tries_left -= 1

    def __reduce__(self) -> str:
        return self.__name__


def _was_just_withheld(given: Any) -> bool:
    """Whether a path that was not found went after the hook had looked. It may be back by now."""
    if not given or getattr(_this_thread, "is_in_hook", False) or not _access(_WITHHELD, os.F_OK):
        return False
    _this_thread.is_in_hook = True
    try:
        path = os.path.realpath(os.fsdecode(given))
    finally:
        _this_thread.is_in_hook = False
    # The mark is there before the file goes, and until it is back.
    return path.startswith(_COPIES) and (_access(_mark_of(path), os.F_OK) or _access(path, os.F_OK))


def _mark_of(path: str) -> str:
    return f"{_WITHHELD}{path[len(_BUNDLE) :]}~"


def fsencode(filename: Any) -> bytes:
    """`os.fsencode`, which fetches for h5py. Its C library would begin a withheld file anew."""
    if _caller(2).startswith("h5py"):
        _hook("open", (filename, "r", os.O_RDONLY))
    return _fsencode(filename)


def _caller(depth: int) -> str:
    """The name of the module that is so many frames up, or ""."""
    try:
        return str(sys._getframe(depth).f_globals["__name__"])
    except (KeyError, ValueError):
        return ""


def _fetch_for(event: str, arguments: tuple[Any, ...]) -> bool:
    """Fetch what a call is about to use, and say whether it may go ahead."""
    if event in _STARTS:
        for folder, _, marks in os.walk(_WITHHELD):
            for mark in marks:
                _fetch(f"{_BUNDLE}{folder[len(_WITHHELD) :]}/{mark[:-1]}", _ALONE, True)
        _ask("code", _ALL_THAT_IS_LACKING)
        return True
    given, flags = arguments[0], arguments[2] if event == "open" else 0
    if isinstance(given, int):
        return True
    path = os.fsdecode("." if given is None else given)
    if event == "sqlite3.connect":
        path = path[5:].partition("?")[0] if path.startswith("file:") else path
        if path in ("", ":memory:"):
            return True
        _fetch(f"{path}-wal", _ALONE, True)  # It may differ though every job only reads.
        return _fetch(path, _ALONE, True)
    if event == "os.rename":
        _fetch(os.path.dirname(os.fsdecode(arguments[1])), _ALONE, False)
    elif flags & os.O_TRUNC and not flags & os.O_EXCL:
        mark = _mark_of(real := os.path.realpath(path))
        if real.startswith(_COPIES) and os.path.exists(mark) and not os.path.exists(real):
            os.unlink(mark)  # What is about to be written is not outdated.
        return _fetch(os.path.dirname(path), _ALONE, False)
    elif event == "os.listdir" and _caller(3).startswith(_IMPORTERS):
        return True
    needs_content = event != "stat" and flags & (os.O_APPEND | os.O_RDWR) != os.O_APPEND
    is_current = _fetch(path, _DEPTHS[event], needs_content)
    return is_current or not needs_content or event not in _USES_OF_CONTENT


def _fetch(given: str, depth: int, needs_content: bool) -> bool:
    """Ask for a path if need be, and say whether the copy here is up to date."""
    for _ in range(_TRIES):
        path = os.path.realpath(given)
        if not f"{path}/".startswith(_COPIES) or path.endswith(".py") or "__pycache__" in path:
            return True
        if os.path.exists(path) and not (depth and os.path.isdir(path)):
            if not os.path.exists(mark := _mark_of(path)):
                return True
            # A long log is not fetched again for each line.
            is_long = os.path.getsize(path) > _LARGEST_FETCHED_FOR_ITS_SIZE
            if not needs_content and (is_long or os.path.getsize(mark)):
                return True
        is_current = _ask(path[len(_BUNDLE) :], depth) or not os.path.exists(path)
        if is_current and path == os.path.realpath(given):  # What came may have been a link.
            return True
    return False


def _ask(name: str, depth: int) -> bool:
    import select

    reply, poll = f"reply-{os.urandom(8).hex()}", select.poll()
    os.mkfifo(_BUNDLE + reply, 0o600)
    try:
        with open(_BUNDLE + reply, "r+b", 0) as answers:  # noqa: SIM117
            with open(os.open(_WANTED, os.O_WRONLY | os.O_NONBLOCK), "wb", 0) as requests:
                os.set_blocking(requests.fileno(), True)
                requests.write(f"{reply} {depth} {os.fsencode(name).hex()}\n".encode())
                poll.register(answers, select.POLLIN)
                poll.register(requests, 0)  # It has an error if the supervisor ends.
                try:
                    ready = dict(poll.poll())
                except Exception as error:
                    raise _Interrupted(error) from None
                return answers.fileno() in ready and answers.read(1) == b"+"
    finally:
        os.unlink(_BUNDLE + reply)


def _prepare(given: Any) -> str:
    """The real path of what is about to be written, or "" if it is not in the bundle."""
    path = "" if isinstance(given, int) else os.path.realpath(os.fsdecode(given))
    if not path.startswith(_BUNDLE):
        return ""
    folder = os.path.dirname(path)
    if not os.path.exists(folder) and os.path.isdir(_LEFT_OUT + folder[len(_BUNDLE) :]):
        os.makedirs(folder, exist_ok=True)
    return path


def _note(path: str, flags: int) -> None:
    if not path or (flags & os.O_EXCL and os.path.lexists(path)):
        return
    notes = os.open(_NOTES, os.O_WRONLY | os.O_APPEND)
    try:
        _lock(notes, fcntl.LOCK_SH)  # The file is not replaced or withheld meanwhile.
        size = -1
        if flags & os.O_APPEND and not flags & os.O_TRUNC:
            size = os.path.getsize(path) if os.path.exists(path) else 0
        os.write(notes, b"%d %s\0" % (size, os.fsencode(path[len(_BUNDLE) :])))
    finally:
        _lock(notes, fcntl.LOCK_UN)  # Closing would not do, if another thread has forked.
        os.close(notes)


def _lock(fd: int, operation: int) -> None:
    try:  # noqa: SIM105
        fcntl.flock(fd, operation)
    except OSError:  # The disk has no locks.
        pass


def _start() -> None:
    if hasattr(sys, "addaudithook"):  # A program may start an older Python.
        sys.addaudithook(_hook)
        for function in (os.stat, os.lstat, os.access, os.open):
            setattr(os, function.__name__, retrying := _Retrying(function, "os"))
            for name, able in vars(os).items():
                if name.startswith("supports_") and isinstance(able, set) and function in able:
                    able.add(retrying)
        vars(builtins)["open"] = vars(io)["open"] = _Retrying(open, "io")
        os.fsencode, fsencode.__module__ = fsencode, "os"
    # This file hides the site's own, if there is one.
    folder = os.path.dirname(__file__)
    sys.path[:] = [entry for entry in sys.path if entry != folder]
    this = sys.modules.pop(__name__)
    try:
        importlib.import_module(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, this)


_start()
