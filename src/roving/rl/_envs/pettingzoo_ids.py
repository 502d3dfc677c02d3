"""Find an environment by its `pettingzoo:` id, in PettingZoo's registry."""

import importlib
import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from gymnasium.error import DependencyNotInstalled

from roving.rl._envs.errors import import_for
from roving.rl._extra import PETTINGZOO, require_extra
from roving.settings import SettingError, unknown


def pettingzoo_maker(source: str, args: Mapping[str, Any]) -> tuple[str, Callable[[], Any]]:
    """The whole id that `pettingzoo:ID` or `pettingzoo:module:ID` stands for, and its maker.

    The id may lack its namespace or its version. Of a task that has both forms, the parallel one is
    taken, since all its agents then act in one call of a network.
    """
    require_extra("pettingzoo", "pettingzoo")
    module, _, given = source.removeprefix(PETTINGZOO).rpartition(":")
    wanted = re.sub(r"_v(?=\d+$)", "-v", given)
    if not (found := _matching(wanted, _registry(module))) and not module:
        require_extra("pettingzoo", "mpe2")
        found = _matching(wanted, _registry("mpe2"))
    if not found:
        ids = _registry(module)
        names = ids if "/" in wanted else [each.rpartition("/")[2] for each in ids]
        raise SettingError("env", str(unknown("PettingZoo environment", given, names)))
    spec = max(found, key=lambda each: each.version or 0)
    return f"{PETTINGZOO}{module}{module and ':'}{spec.id}", partial(_make, spec, args)


def _registry(module: str) -> dict[str, Any]:
    """The specs by id, once `module` has registered its own."""
    pettingzoo = importlib.import_module("pettingzoo")
    import_for("env", module or "pettingzoo", "a PettingZoo environment")
    return {**pettingzoo.aec_registry, **pettingzoo.parallel_registry}


def _matching(wanted: str, registry: Mapping[str, Any]) -> list[Any]:
    return [
        spec
        for spec in registry.values()
        if wanted
        in (spec.id, spec.id.rpartition("/")[2], spec.name, f"{spec.namespace}/{spec.name}")
    ]


def _make(spec: Any, args: Mapping[str, Any]) -> Any:
    try:
        return spec.make(**args)
    except ModuleNotFoundError as error:
        raise DependencyNotInstalled(
            f"{error}. If it is PettingZoo's, run `pip install 'pettingzoo[{spec.namespace}]'`."
        ) from error
