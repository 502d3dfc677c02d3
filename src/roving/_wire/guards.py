"""Finding `if __name__ == "__main__":` in a script's source."""

import ast
from collections.abc import Iterator


def guarded_names(source: str) -> frozenset[str] | None:
    """The names that are bound under the script's guards, or None if it has no guard."""
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):
        return None
    guards = [node for node in _outside_functions(tree) if _is_guard(node)]
    return frozenset(name for guard in guards for name in _bound_names(guard)) if guards else None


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
