"""Notes whether a job's Python programs append to a file or write it anew.

The file itself cannot tell, and two jobs' appends must be joined where their rewrites must not.
Each note is `SIZE PATH` and a zero byte: the size at which appending began, or -1 for a rewrite.

It also makes the folder of a new file, if the driver has that folder but it was not shipped. Made
any sooner, the folder would pass for an empty one.
"""

from __future__ import annotations

import importlib
import os
import sys

TYPE_CHECKING = False  # Importing `typing` would slow every Python that the job starts.
if TYPE_CHECKING:
    from typing import Any

# The tasks of a Ray program have a bundle, though they are not Roving's and lack its variables.
_FOLDER = os.environ.get("ROVING_PARCEL") or __file__.rpartition("/lib/roving/")[0]
_BUNDLE = os.path.realpath(_FOLDER or os.devnull) + os.sep
_NOTES, _LEFT_OUT = _BUNDLE + "opened", _BUNDLE + "left-out/"
_appending: set[str] = set()


def _hook(event: str, arguments: tuple[Any, ...]) -> None:
    # This runs for every audited call, so it must be quick.
    if event in {"open", "os.rename", "os.mkdir"}:
        try:
            if event == "os.mkdir":
                _prepare(arguments[0])
            elif event == "os.rename":
                _note(_prepare(arguments[1]), os.O_WRONLY)
            elif arguments[2] & (os.O_WRONLY | os.O_RDWR) and arguments[0] != _NOTES:
                _note(_prepare(arguments[0]), arguments[2])
        except Exception:  # It would be raised from the program's own call.
            pass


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
    if not path:
        return
    if flags & os.O_TRUNC or not flags & os.O_APPEND:
        _appending.discard(path)
        size = -1
    elif path in _appending:
        return
    else:
        _appending.add(path)
        size = os.path.getsize(path) if os.path.exists(path) else 0
    notes = os.open(_NOTES, os.O_WRONLY | os.O_APPEND)
    try:
        os.write(notes, b"%d %s\0" % (size, os.fsencode(path[len(_BUNDLE) :])))
    finally:
        os.close(notes)


def _start() -> None:
    if hasattr(sys, "addaudithook"):  # A program may start an older Python.
        sys.addaudithook(_hook)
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
