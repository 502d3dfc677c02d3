"""`roving run --swap`: `import multiprocessing` gives Roving, in chosen modules alone.

`ProcessPoolExecutor` is `roving.Executor` there too. The choice is made by who imports, so that the
standard library, PyTorch's loaders and other installed packages keep the real ones.
"""

import builtins
import concurrent.futures
import json
import os
import re
import sys
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any

from roving._errors import UsageError
from roving._variables import BUNDLE, SNAPSHOT, SWAP

HOOK_FOLDER = os.path.join(os.path.dirname(os.path.abspath(__file__)), "_swap_hook")
_EXECUTOR = "ProcessPoolExecutor"
_FLAGS = "-[bBdiOPqRsuvx]*"
_SKIPS_THE_HOOK = rf"(\S*/)?python[\d.]*( -[WX] ?\S+| {_FLAGS})* {_FLAGS}(?P<option>[EIS])"


def variables(packages: Sequence[str], command: Sequence[str]) -> dict[str, str]:
    """Return the variables that make any Python with `HOOK_FOLDER` on its path call `install`."""
    if found := re.match(_SKIPS_THE_HOOK, " ".join(command)):
        raise UsageError(
            f"--swap cannot work with `python -{found['option']}`, which skips the hook that makes "
            "the swap. Leave that option out, or change the script's import to Roving."
        )
    for package in packages:
        if not all(part.isidentifier() for part in package.split(".")):
            advice = package.replace("-", "_")
            raise UsageError(f"--swap-in takes the name that is imported, such as {advice!r}.")
    return {SWAP: json.dumps([os.getcwd(), packages])}


def install() -> None:
    """Replace `__import__`, so that the chosen modules get Roving for `multiprocessing`."""
    roving = sys.modules["roving"]
    project, packages = json.loads(os.environ[SWAP])
    if os.environ.get(SNAPSHOT):
        project = os.environ.get("ROVING_WORKSPACE") or project
    elif BUNDLE in os.environ and os.path.isdir(code := os.path.join(os.environ[BUNDLE], "code")):
        project = code
    real_import, real_attribute = builtins.__import__, vars(concurrent.futures)["__getattr__"]

    def swapping_attribute(name: str) -> Any:
        if name != _EXECUTOR:
            return real_attribute(name)
        if _is_chosen(sys._getframe(1).f_globals, project, packages):
            return roving.Executor
        from concurrent.futures.process import ProcessPoolExecutor

        return ProcessPoolExecutor  # The real function would keep it, and not be asked again.

    def swapping_import(
        name: str,
        globals: Mapping[str, Any] | None = None,
        locals: Mapping[str, Any] | None = None,
        fromlist: Sequence[str] | None = (),
        level: int = 0,
    ) -> ModuleType:
        top, dot, below = name.partition(".")
        is_executor = name == "concurrent.futures.process" and _EXECUTOR in (fromlist or ())
        is_swapped = not level and (top == "multiprocessing" or is_executor)
        if not (is_swapped and _is_chosen(globals or {}, project, packages)):
            return real_import(name, globals, locals, fromlist, level)
        if is_executor:
            names = vars(real_import(name, globals, locals, fromlist))
            vars(module := ModuleType(name)).update(names, ProcessPoolExecutor=roving.Executor)
            return module
        if not below or below in roving._MIRRORED:
            return real_import(f"roving{dot}{below}", globals, locals, fromlist)
        # An internal module, such as `util`, stays the standard library's.
        module = real_import(name, globals, locals, fromlist)
        return module if fromlist else roving

    builtins.__import__ = swapping_import
    vars(concurrent.futures).pop(_EXECUTOR, None)
    vars(concurrent.futures)["__getattr__"] = swapping_attribute


def _is_chosen(importer: Mapping[str, Any], project: str, packages: list[str]) -> bool:
    name, path = importer.get("__name__", ""), importer.get("__file__")
    if any(f"{name}.".startswith(f"{package}.") for package in packages):
        return True
    if name.partition(".")[0] == "roving":
        return False
    if not path:
        return name in ("__main__", "__mp_main__")
    path = os.path.realpath(path)
    installed = {"site-packages", "dist-packages"} & set(path.split(os.sep))
    if installed or _is_in(path, os.path.dirname(os.__file__)):
        return False
    return _is_in(path, project) or _is_in(path, sys.path[0])  # the script's own folder


def _is_in(path: str, folder: str) -> bool:
    return path.startswith(os.path.join(os.path.realpath(folder), ""))
