"""The user's script, and which of its functions and classes a worker can find by name.

Those are the ones that a script with a main guard defines outside that guard. Everything else in
`__main__` is sent by value: what is defined under the guard, all of a script that has none, and
all of a notebook.
"""

from __future__ import annotations

import builtins
import functools
import linecache
import sys
import types
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    import ast

MAIN_NAMES = ("__main__", "__mp_main__")


class Script(NamedTuple):
    """The source travels, so that a worker needs no shared disk and later edits cannot reach it."""

    source: str
    path: str
    package: str | None
    module: str | None
    """Its name, if it was run with `python -m`."""
    guarded_names: frozenset[str] | None
    """The names that are bound under its guard, or None if it has no guard."""

    @property
    def is_guarded(self) -> bool:
        return self.guarded_names is not None


_known: tuple[types.ModuleType, Script | None] | None = None


def current() -> Script | None:
    """The script, unless this program is a notebook or was given with `python -c`."""
    global _known
    main = sys.modules["__main__"]
    if _known is None or _known[0] is not main:
        _known = main, _inspect(main)
        sys.modules["__mp_main__"] = main
    return _known[1]


def install(script: Script | None, run: bool) -> dict[str, Any]:
    """Give this worker its `__main__`, and return that module's globals.

    With `run`, a script that has a guard is run under the name `__mp_main__`, as `spawn` does.
    """
    global _known
    main = types.ModuleType("__mp_main__" if run else "__main__")
    sys.modules["__main__"] = sys.modules["__mp_main__"] = main
    _known = main, script
    main.__builtins__ = builtins  # type: ignore[attr-defined]
    if script:
        main.__file__, main.__package__ = script.path, script.package
        show_in_tracebacks(script.source, script.path)
        if run and script.is_guarded:
            exec(compile(script.source, script.path, "exec", dont_inherit=True), vars(main))
    return vars(main)


def show_in_tracebacks(source: str, path: str) -> None:
    linecache.cache[path] = (len(source), None, source.splitlines(keepends=True), path)


def defines(qualified_name: str) -> bool:
    """Whether a worker has what `__main__` has under this name."""
    script = current()
    if script is None or script.guarded_names is None:
        return False
    return qualified_name.partition(".")[0] not in script.guarded_names


@functools.lru_cache(32)
def parse(source: str) -> ast.Module:
    """The syntax tree of a module's source. It is shared, so it must not be changed."""
    import ast  # Workers are told about the script, and so need not import it.

    return ast.parse(source)


def is_guard(node: ast.AST) -> bool:
    """Whether a statement is `if __name__ == "__main__":`, in any spelling."""
    import ast

    return isinstance(node, ast.If) and any(
        isinstance(part, ast.Name) and part.id == "__name__" for part in ast.walk(node.test)
    )


def outside_functions(node: ast.AST) -> Iterator[ast.AST]:
    """The nodes below `node`, less the insides of functions and classes."""
    import ast

    definitions = ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef
    pending = [*ast.iter_child_nodes(node)][::-1]
    while pending:
        yield (child := pending.pop())
        if child._fields and not isinstance(child, definitions):
            pending += [*ast.iter_child_nodes(child)][::-1]


def bound_names(statement: ast.AST) -> set[str]:
    """The globals that a statement of a module defines or assigns."""
    import ast

    names = set()
    definitions = ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef
    below = () if isinstance(statement, definitions) else outside_functions(statement)
    for node in (statement, *below):
        if isinstance(node, definitions):
            names.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
    return names


def _inspect(main: types.ModuleType) -> Script | None:
    path, module = getattr(main, "__file__", None), getattr(main.__spec__, "name", None)
    if not path:
        return None
    source = "".join(linecache.getlines(path))
    try:
        guards = [*filter(is_guard, outside_functions(parse(source)))]
    except (SyntaxError, ValueError):
        source, guards = "", []
    guarded = frozenset().union(*map(bound_names, guards)) if guards else None
    return Script(source, path, main.__package__, module, guarded)
