"""The user's script, as its workers see it.

As with `spawn`, a worker runs a script that has a main guard, under the name `__mp_main__`, and
what that defines is sent by name. Everything else in `__main__` is sent by value: what is defined
under the guard, all of a script that has none, and all of a notebook.
"""

import linecache
import sys
import types
from typing import Any, NamedTuple

MAIN_NAMES = ("__main__", "__mp_main__")


class Script(NamedTuple):
    """The source travels, so that a worker needs no shared disk and later edits cannot reach it."""

    source: str
    path: str
    package: str | None
    guarded_names: frozenset[str]


_known: tuple[types.ModuleType, Script | None] | None = None


def current() -> Script | None:
    """The script that workers can run safely, if this program is one."""
    global _known
    main = sys.modules["__main__"]
    if _known is None or _known[0] is not main:
        _known = main, _inspect(main)
        sys.modules["__mp_main__"] = main
    return _known[1]


def install(script: Script | None) -> dict[str, Any]:
    """Give this worker its `__main__`, and return that module's globals."""
    global _known
    main = types.ModuleType("__mp_main__")
    sys.modules["__main__"] = sys.modules["__mp_main__"] = main
    _known = main, script
    if script:
        main.__file__, main.__package__ = script.path, script.package
        lines = script.source.splitlines(keepends=True)
        linecache.cache[script.path] = (len(script.source), None, lines, script.path)
        exec(compile(script.source, script.path, "exec", dont_inherit=True), vars(main))
    return vars(main)


def defines(qualified_name: str) -> bool:
    """Whether running the script gives a worker what `__main__` has under this name."""
    script = current()
    return script is not None and qualified_name.partition(".")[0] not in script.guarded_names


def _inspect(main: types.ModuleType) -> Script | None:
    from roving._wire import guards  # Workers are told, and so need not import `ast`.

    path = getattr(main, "__file__", None)
    # A package's `__main__.py` is not meant to be imported; `spawn` leaves it alone too.
    if not path or getattr(main.__spec__, "name", "").endswith("__main__"):
        return None
    source = "".join(linecache.getlines(path))
    names = guards.guarded_names(source)
    return None if names is None else Script(source, path, main.__package__, names)
