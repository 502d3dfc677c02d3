"""Module attributes that are imported on first use."""

import importlib
import sys
from collections.abc import Callable, Mapping
from typing import Any


def attributes(
    package: str, sources: dict[str, str], modules: Mapping[str, str] | None = None
) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """Make a module's `__getattr__` and `__dir__`.

    `sources` maps a module to the names that it defines, between spaces. `modules` maps a name to
    the module that it stands for. Hide the `__getattr__` from type checkers, which would otherwise
    accept any misspelt name.
    """
    homes = {name: module for module, names in sources.items() for name in names.split()}
    children = modules or {}
    namespace = vars(sys.modules[package])

    def get(name: str) -> Any:
        if name in children:
            return importlib.import_module(children[name])
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        namespace[name] = getattr(importlib.import_module(homes[name]), name)
        return namespace[name]

    return get, lambda: sorted({*namespace, *homes, *children})
