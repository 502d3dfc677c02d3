"""Module attributes that are imported on first use.

A module lists them once, as imports under `if TYPE_CHECKING:`. Type checkers and editors read that
block, and so does `attributes`.
"""

import importlib
import re
import sys
from collections.abc import Callable
from typing import Any

# Every worker comes through here, and `ast` is slow to import.
_BLOCK = re.compile(r"^if TYPE_CHECKING:(.*?)^\S", re.MULTILINE | re.DOTALL)
_IMPORT = re.compile(r"from ([\w.]+) import (\([^)]*\)|.*)")


def attributes(name: str) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """Make the `__getattr__` and `__dir__` of the module `name`.

    Hide the `__getattr__` from type checkers, which would otherwise accept any misspelt name.
    """
    namespace = vars(sys.modules[name])
    # In a job the module is bytecode in a zip, with its source beside it.
    source = namespace["__loader__"].get_data(namespace["__file__"].removesuffix("c")).decode()
    block = re.sub("#.*", "", _BLOCK.findall(source)[0])
    homes = {
        each: home for home, names in _IMPORT.findall(block) for each in re.findall(r"\w+", names)
    }
    homes.pop("as", None)

    def get(wanted: str) -> Any:
        if wanted not in homes:
            raise AttributeError(f"module {name!r} has no attribute {wanted!r}")
        home = importlib.import_module(homes[wanted])
        if homes[wanted] != name and hasattr(home, wanted):
            namespace[wanted] = getattr(home, wanted)
            return namespace[wanted]
        return importlib.import_module(f"{homes[wanted]}.{wanted}")

    return get, lambda: sorted({*namespace, *homes})
