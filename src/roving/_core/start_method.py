"""The start method in force, which decides whether a new worker inherits the program's state.

`roving.context` publishes these. They live here because processes, pools and locks need them, and
a context in turn hands out all of those.
"""

import sys
from multiprocessing.context import BaseContext

from roving._errors import UsageError, unknown

DEFAULT = "roving"
_METHODS = DEFAULT, "spawn", "fork", "forkserver"

_chosen: str | None = None


class StartMethodContext(BaseContext):
    """The base of Roving's contexts: one of the standard library's, named for a start method."""

    _name = DEFAULT


def get_all_start_methods() -> list[str]:
    """Return the names of the start methods, the default first. All work on every platform."""
    return list(_METHODS)


def get_start_method(allow_none: bool = False) -> str | None:
    """Return the start method that was last set, or else "roving", which behaves as "fork".

    Args:
        allow_none: Return None, in place of the default, if no method has been set.
    """
    return _chosen or (None if allow_none else DEFAULT)


def set_start_method(method: str | None, force: bool = False) -> None:
    """Choose what the workers that start from now on know of the program.

    Args:
        method: With "roving" or "fork", workers inherit the program's state. With "spawn" or
            "forkserver", they run the script again. None restores the default.
        force: Replace a method that has been set already.

    Raises:
        UsageError: There is no such method.
        RuntimeError: A method has been set already, and `force` is false.
    """
    global _chosen
    check_method(method)
    if _chosen and not force:
        raise RuntimeError("context has already been set")
    _chosen = method


def check_method(method: str | None) -> None:
    """Raise `UsageError` unless `method` is None or the name of a start method."""
    if method is not None and method not in _METHODS:
        raise unknown("start method", str(method), _METHODS)


def check_context(ctx: object) -> str | None:
    """Check a `ctx` argument, and return the start method that it fixes, if it fixes one."""
    if isinstance(ctx, StartMethodContext):
        return None if ctx._name == DEFAULT else ctx._name
    if ctx is None or ctx is sys.modules["roving"]:
        return None
    raise UsageError(f"Roving's objects take Roving's context, not {ctx!r}. Leave it out.")


def inherits(method: str | None) -> bool:
    """Whether workers with this start method, or the default one, inherit the program's state."""
    return (method or _chosen) not in ("spawn", "forkserver")
