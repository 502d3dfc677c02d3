"""Where the classes and functions that stored pickles name are to be found today.

A pickle names each class by its module. Roving 0.1.0 put private modules into two kinds of pickle
that people keep: a `Policy`, and the value or error of a submitted function. After `install`, plain
`pickle.loads` reads both. Add a row to `_MOVED` whenever something that they can name is moved.
"""

import importlib
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_KINDS = "BinnedActions BoxActions BoxObservations Composite Discrete MultiBinary MultiDiscrete"
_SPACES = {name: f"roving.rl._policy.spaces:{name}" for name in _KINDS.split()}

# The old module, below `roving` -> the old name -> today's "module:name".
_MOVED = {
    "_backends.base": {"Refusal": "roving.backends._base:EngineError"},
    "_settings.keys": {"Confidential": "roving._config.schema:Confidential"},
    "_wire.exceptions": {"_rebuild": "roving._core.wire.pickling:_rebuild"},
    "_wire.frames": {"FrameError": "roving._core.wire.frames:FrameError"},
    "rl._deep": {
        "Convolution": "roving.rl._policy.layers:Convolution",
        "DeepArchitecture": "roving.rl._policy.layers:Architecture",
    },
    "rl._network": {"Architecture": "roving.rl._policy.layers:Architecture", **_SPACES},
    "rl._own_network": {"OwnNetwork": "roving.rl._policy.own_network:OwnNetwork"},
    "rl._parsing": {"SettingError": "roving._config.parsing:SettingError"},
    "rl._policy": {"Policy": "roving.rl._policy.policy:Policy"},
    "rl._spaces": _SPACES,
}


def install() -> None:
    """Let the old modules be imported. Nothing is loaded until a pickle asks for it."""
    if _Importer not in sys.meta_path:
        sys.meta_path.append(_Importer)


def getter(old_module: str) -> Callable[[str], Any]:
    """The `__getattr__` of an old module. One whose name is still in use sets this itself."""

    def get(name: str) -> Any:
        if name not in _MOVED.get(old_module, ()):
            raise AttributeError(f"module 'roving.{old_module}' has no attribute {name!r}")
        module, _, new_name = _MOVED[old_module][name].partition(":")
        return getattr(importlib.import_module(module), new_name)

    return get


class _Importer:
    """Finds and loads a stand-in for each old module, and for the packages that held them."""

    @classmethod
    def find_spec(cls, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if any(f"roving.{old}.".startswith(f"{name}.") for old in _MOVED):
            loader: Any = cls
            return ModuleSpec(name, loader, is_package=True)
        return None

    @staticmethod
    def create_module(spec: ModuleSpec) -> ModuleType:
        return ModuleType(spec.name)

    @staticmethod
    def exec_module(module: ModuleType) -> None:
        vars(module)["__getattr__"] = getter(module.__name__.removeprefix("roving."))
