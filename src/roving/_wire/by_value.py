"""Functions and classes sent by value, which still have one home in each process.

cloudpickle gives each function that it rebuilds a private copy of its globals, and resets a class's
attributes each time that the class arrives. A task would never see what an initializer had set.

Here a function's globals are its module's, and a class is set up once. One rule covers both a
function's globals and a class's attributes: a value that they bring is taken if the process has
none by that name, or if an ancestor has changed it since it was last taken. So what a worker has
made for itself stays, and nothing that comes back from a worker overwrites the driver's.
"""

import importlib
import opcode
import sys
import types
import weakref
from typing import Any

from roving._wire import script
from roving._wire.fingerprints import fingerprint
from roving._wire.handles import Handle

SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes})

Brought = dict[str, tuple[bytes, Any]]  # by name: a fingerprint, and the value

depth = 0
"""How many ancestors this process has."""
_taken_globals: dict[str, bytes] = {}
_taken_attributes: weakref.WeakKeyDictionary[type, dict[str, bytes]] = weakref.WeakKeyDictionary()
_as_the_script_left_them: dict[str, object] = {}


def start_worker(own_depth: int, main_globals: dict[str, Any]) -> None:
    global depth
    depth = own_depth
    _as_the_script_left_them.update(main_globals)


def inherited_globals() -> dict[str, object]:
    """The locks, queues and shared values that the script makes before its guard."""
    if (main := script.current()) is None:
        return {}
    return {
        name: value
        for name, value in list(vars(sys.modules["__main__"]).items())
        if issubclass(type(value), Handle)
        and name not in main.guarded_names
        and value._can_be_inherited()
    }


def is_needed(code: type | types.FunctionType) -> bool:
    """Whether another process would fail to find this function or class by its name."""
    name = code.__module__
    found: Any = sys.modules.get(name)
    for part in code.__qualname__.split("."):
        found = getattr(found, part, None)
    if found is not code:
        return True
    if name in script.MAIN_NAMES:
        return not script.defines(code.__qualname__)
    return not _can_import(name)


def _can_import(name: str) -> bool:
    cloudpickle = sys.modules.get("cloudpickle")
    registry = cloudpickle.list_registry_pickle_by_value() if cloudpickle else ()
    return not (registry and any(f"{name}.".startswith(f"{entry}.") for entry in registry))


def _bring(values: dict[str, Any]) -> Brought:
    return {name: (fingerprint(value), value) for name, value in values.items()}


def _take(brought: Brought, own: Any, taken: dict[str, bytes], sender_depth: int) -> dict[str, Any]:
    """Those of `brought` that the rule lets in, beside the names in `own`."""
    new = {}
    for name, (mark, value) in brought.items():
        if name not in own or (sender_depth < depth and taken.get(name, mark) != mark):
            new[name], taken[name] = value, mark
    return new


def rehome_function(function: types.FunctionType, recipe: tuple[Any, ...]) -> tuple[Any, ...]:
    """Change cloudpickle's recipe for `function`, so that it is rebuilt in its module."""
    make, (code, _, *arguments), state, _, _, fill = recipe
    module = function.__globals__.get("__name__", "")
    if getattr(sys.modules.get(module), "__dict__", None) is not function.__globals__:
        return recipe
    if module in script.MAIN_NAMES:
        module, used = "__main__", state[1]["__globals__"]
    elif sys.modules[module].__spec__ and _can_import(module):
        used = {}  # A worker imports those for itself.
    else:
        return recipe
    state[1]["__globals__"] = {}
    scalars = {name: value if type(value) in SCALARS else ... for name, value in used.items()}
    making = make, code, module, depth, scalars, *arguments
    return _make_function, making, (fill, state, _bring(used), depth), None, None, _fill_function


def _make_function(
    make: Any, code: Any, module: str, sender_depth: int, scalars: dict[str, Any], *arguments: Any
) -> Any:
    home = vars(importlib.import_module(module))
    # With `SCALE = 1` before the guard and `SCALE = 10` under it, a lambda means the second. It
    # gets a copy of the globals to have that in, since the script's own functions mean the first.
    rebound = {name for name, value in scalars.items() if _is_rebound(name, value, home)}
    if rebound and sender_depth < depth and opcode.opmap["STORE_GLOBAL"] not in code.co_code[::2]:
        home = {name: value for name, value in home.items() if name not in rebound}
    return make(code, home, *arguments)


def _is_rebound(name: str, scalar: object, home: dict[str, Any]) -> bool:
    """Whether the driver has replaced a value of the script's, which this worker has left alone."""
    own, main = home.get(name, ...), script.current()
    if main is None or _as_the_script_left_them.get(name, NotImplemented) is not own:
        return False
    return name in main.guarded_names or (type(own) in SCALARS and own != scalar)


def _fill_function(function: types.FunctionType, filling: tuple[Any, Any, Brought, int]) -> None:
    fill, state, brought, sender_depth = filling
    home, main = function.__globals__, vars(sys.modules["__main__"])
    rebound = {
        name: brought.pop(name)[1] for name in list(brought) if name in main and name not in home
    }
    main.update(_take(brought, main, _taken_globals, sender_depth))
    if home is not main:
        home.update({name: main[name] for name in brought}, **rebound)
    fill(function, state)


def rehome_class(kind: type, recipe: tuple[Any, ...]) -> tuple[Any, ...]:
    """Change cloudpickle's recipe for a class, which finds it again wherever it has been."""
    if len(recipe) < 6:
        return recipe
    make, arguments, (attributes, slots), _, _, fill = recipe
    _taken_attributes.setdefault(kind, {})
    return make, arguments, (fill, slots, _bring(attributes), depth), None, None, _fill_class


def _fill_class(kind: type, filling: tuple[Any, Any, Brought, int]) -> None:
    fill, slots, brought, sender_depth = filling
    own = vars(kind) if kind in _taken_attributes else ()
    fill(kind, (_take(brought, own, _taken_attributes.setdefault(kind, {}), sender_depth), slots))
