"""Find an environment by its id in Gymnasium's registry or PettingZoo's, or by its class."""

import importlib
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec, find_highest_version, get_env_id, parse_env_id
from gymnasium.error import DependencyNotInstalled

from roving.rl._envs.errors import import_for
from roving.rl._envs.wrappers import has_agents
from roving.rl._extra import PETTINGZOO, is_atari, require_extra
from roving.settings import SettingError, unknown

_PETTINGZOO_FUNCTIONS = "env", "parallel_env", "raw_env"


def _own_maker(given: str, args: Mapping[str, Any], refusal: Exception) -> Callable[[], Any]:
    """The maker of `module:Class`, or of a function with a name that PettingZoo's modules use.

    A checkpoint names it, and must not be able to call just anything.
    """
    module, _, name = given.removeprefix(PETTINGZOO).rpartition(":")
    found = vars(importlib.import_module(module)).get(name) if module else None
    is_class = isinstance(found, type) and (issubclass(found, gymnasium.Env) or has_agents(found))
    if callable(found) and (is_class or name in _PETTINGZOO_FUNCTIONS):
        return partial(found, **args)
    raise SettingError(
        "env",
        f"{refusal} Name one of your own as module:Id or module:Class, or as module:env if a "
        "function called env returns it.",
    )


def gymnasium_maker(given: str, args: Mapping[str, Any]) -> tuple[str, Callable[[], Any]]:
    """The whole id that `ID` or `module:ID` stands for, and its maker."""
    module, _, env_id = given.rpartition(":")
    if not module and is_atari(env_id):
        require_extra("atari", module := "ale_py")
    if module:
        import_for("env", module, f"environment {given}")
    with suppress(gymnasium.error.Error):
        namespace, task, version = parse_env_id(env_id)
        if version is None and env_id not in gymnasium.registry:
            env_id = get_env_id(namespace, task, find_highest_version(namespace, task))
    if env_id not in gymnasium.registry:
        choices = map(newest_id, gymnasium.registry.values())
        return given, _own_maker(given, args, unknown("environment", env_id, choices))
    spec = gymnasium.registry[env_id]
    # Workers get the whole spec, since the id may be registered in this process only.
    make = partial(_make_from_spec, module, spec, args)
    return f"{module}:{spec.id}" if ":" in given else spec.id, make


def newest_id(spec: EnvSpec) -> str:
    """The id of the newest version. Older ones are often registered only to raise an error."""
    return get_env_id(spec.namespace, spec.name, find_highest_version(spec.namespace, spec.name))


def _make_from_spec(module: str, spec: EnvSpec, args: Mapping[str, Any]) -> Any:
    if module:
        importlib.import_module(module)
    stock_model = str(spec.entry_point).startswith("gymnasium.envs.mujoco.")
    own_model = "xml_file" in {*spec.kwargs, *args}
    with _quiet_mujoco() if stock_model and not own_model else nullcontext():
        return gymnasium.make(spec, **{"disable_env_checker": True, **args})


@contextmanager
def _quiet_mujoco() -> Iterator[None]:
    """Hide remarks on Gymnasium's own model files, which a user can do nothing about.

    Every worker would print them over the progress display, and into a MUJOCO_LOG.TXT.
    """
    mujoco = importlib.import_module("mujoco")
    before = mujoco.get_mju_user_warning()
    mujoco.set_mju_user_warning(lambda remark: None)
    try:
        yield
    finally:
        mujoco.set_mju_user_warning(before)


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
        return source, _own_maker(source, args, unknown("PettingZoo environment", given, names))
    spec = max(found, key=lambda each: each.version or 0)
    return f"{PETTINGZOO}{module}{module and ':'}{spec.id}", partial(_make_pettingzoo, spec, args)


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


def _make_pettingzoo(spec: Any, args: Mapping[str, Any]) -> Any:
    try:
        return spec.make(**args)
    except ModuleNotFoundError as error:
        raise DependencyNotInstalled(
            f"{error}. If it is PettingZoo's, run `pip install 'pettingzoo[{spec.namespace}]'`."
        ) from error
