"""The user's script, as its workers see it.

As with `spawn`, a worker runs a script that has a main guard, under the name `__mp_main__`, and
what that defines is sent by name. Everything else in `__main__` is sent by value: what is defined
under the guard, all of a script that has none, and all of a notebook.
"""

import ast
import linecache
import sys
import types
from collections.abc import Iterator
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
    path = getattr(main, "__file__", None)
    # A package's `__main__.py` is not meant to be imported; `spawn` leaves it alone too.
    if not path or getattr(main.__spec__, "name", "").endswith("__main__"):
        return None
    source = "".join(linecache.getlines(path))
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):
        return None
    guards = [node for node in _outside_functions(tree) if _is_guard(node)]
    if not guards:
        return None
    names = frozenset(name for guard in guards for name in _bound_names(guard))
    return Script(source, path, main.__package__, names)


def _outside_functions(node: ast.AST) -> Iterator[ast.AST]:
    for child in ast.iter_child_nodes(node):
        yield child
        if not isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield from _outside_functions(child)


def _is_guard(node: ast.AST) -> bool:
    return isinstance(node, ast.If) and any(
        isinstance(part, ast.Name) and part.id == "__name__" for part in ast.walk(node.test)
    )


def _bound_names(guard: ast.AST) -> Iterator[str]:
    for node in _outside_functions(guard):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
