"""Settings that live in libraries, such as PyTorch's default dtype, and that a fork would copy."""

from __future__ import annotations

import copyreg
import functools
import os
import re
import signal
import sys
import types
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from roving._core.state import resources, restore
from roving._core.state.project import is_users_function

_JAX_OPTIONS = (
    "jax_enable_x64", "jax_default_matmul_precision", "jax_default_prng_impl", "jax_debug_nans",
    "jax_disable_jit", "jax_numpy_dtype_promotion", "jax_numpy_rank_promotion",
    "jax_threefry_partitionable",
)  # fmt: skip
_GPU_VARIABLE = "CUDA_VISIBLE_DEVICES"
_SEARCH_PATH = re.compile(r"(PYTHON|CLASS|MAN|C|PKG_CONFIG_|\w*LIBRARY_)?PATH")


class LibrarySetting(NamedTuple):
    """How to read and write one setting. Both functions are given the library's module."""

    get: Callable[[Any], Any]
    set: Callable[[Any, Any], object]


def _through(getter: str, setter: str) -> LibrarySetting:
    return LibrarySetting(
        lambda m: getattr(m, getter)(), lambda m, value: getattr(m, setter)(value)
    )


def _through_keywords(getter: str, setter: str) -> LibrarySetting:
    return LibrarySetting(
        lambda m: getattr(m, getter)(), lambda m, value: getattr(m, setter)(**value)
    )


def _get_filters(warnings: Any) -> list[Any]:
    """Return the filters for built-in warnings. Others would make a worker import their library."""
    return [each for each in warnings.filters if each[2].__module__ == "builtins"]


def _set_filters(warnings: Any, filters: list[Any]) -> None:
    own = [each for each in warnings.filters if each[2].__module__ != "builtins"]
    warnings.resetwarnings()
    warnings.filters[:] = [*own, *filters]


def _get_streams(module: Any) -> dict[str, Any]:
    streams = {"stdout": sys.stdout, "stderr": sys.stderr}
    return {name: each for name, each in streams.items() if resources.is_redirection(each)}


def _get_handlers(module: Any) -> dict[int, Any]:
    handlers = {int(number): signal.getsignal(number) for number in signal.valid_signals()}
    return {number: each for number, each in handlers.items() if is_users_function(each)}


def _set_handlers(module: Any, handlers: dict[int, Any]) -> None:
    for number, handler in handlers.items():
        signal.signal(number, handler)


def _get_reducers(module: Any) -> dict[type, Any]:
    return {kind: each for kind, each in copyreg.dispatch_table.items() if is_users_function(each)}


def _get_environments(gymnasium: Any) -> dict[str, Any]:
    """Return the environments that the program may have registered, as opposed to Gymnasium."""
    found = {}
    for name, spec in gymnasium.registry.items():
        entry = spec.entry_point
        module = (
            entry.partition(":")[0] if isinstance(entry, str) else getattr(entry, "__module__", "")
        )
        if not module.startswith(f"{gymnasium.__name__}.") or isinstance(entry, str):
            found[name] = spec
    return found


def _set_environments(gymnasium: Any, specs: dict[str, Any]) -> None:
    gymnasium.registry.update(specs)
    # A package that this worker has yet to import, such as ale_py, will register its own again.
    warnings.filterwarnings("ignore", ".*Overriding environment", module="gymnasium")


def _get_jax_options(jax: Any) -> dict[str, Any]:
    return {name: value for name, value in jax.config.values.items() if name in _JAX_OPTIONS}


def _set_jax_options(jax: Any, options: dict[str, Any]) -> None:
    for name, value in options.items():
        if jax.config.values.get(name, value) != value:
            jax.config.update(name, value)


def _get_plot_style(matplotlib: Any) -> dict[str, Any]:
    changed, first = dict.items(matplotlib.rcParams), dict(dict.items(matplotlib.rcParamsOrig))
    # A notebook's backend draws in the notebook.
    return {k: v for k, v in changed if k not in ("backend", "interactive") and v != first.get(k)}


def _get_table_options(pandas: Any) -> dict[str, Any]:
    def flatten(options: dict[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
        for name, value in options.items():
            is_group = isinstance(value, dict)
            yield from flatten(value, f"{prefix}{name}.") if is_group else [(prefix + name, value)]

    return dict(flatten(vars(pandas.options)["d"], ""))


def _set_table_options(pandas: Any, options: dict[str, Any]) -> None:
    own = _get_table_options(pandas)
    for name, value in options.items():
        if own.get(name, value) != value:
            pandas.set_option(name, value)


def _set_determinism(torch: Any, is_wanted: bool) -> None:
    if is_wanted:  # The call imports PyTorch's compiler.
        torch.use_deterministic_algorithms(True)


def _get_resolvers(omegaconf: Any) -> dict[str, Any]:
    """Return the functions behind interpolations such as `${hydra:...}`, less OmegaConf's own."""
    resolvers = omegaconf.BaseContainer._resolvers
    return {name: each for name, each in resolvers.items() if not name.startswith("oc.")}


def _of_singleton(name: str) -> LibrarySetting:
    """The attributes of one of Hydra's singletons."""
    return LibrarySetting(
        lambda m: vars(getattr(m, name).instance()).copy(),
        lambda m, attributes: vars(getattr(m, name).instance()).update(attributes),
    )


def _get_logging(logging: Any) -> Any:
    from roving._core.state import logs

    return logs.configuration()


def _set_logging(logging: Any, configuration: Any) -> None:
    from roving._core.state import logs

    logs.configure(*configuration)


_SETTINGS: dict[str, dict[str, LibrarySetting]] = {
    "sys": {
        "recursion": _through("getrecursionlimit", "setrecursionlimit"),
        "streams": LibrarySetting(_get_streams, lambda m, streams: vars(m).update(streams)),
        "digits": _through("get_int_max_str_digits", "set_int_max_str_digits"),
    },
    "warnings": {"filters": LibrarySetting(_get_filters, _set_filters)},
    "csv": {"limit": _through("field_size_limit", "field_size_limit")},
    "decimal": {"context": _through("getcontext", "setcontext")},
    "logging": {"configuration": LibrarySetting(_get_logging, _set_logging)},
    "signal": {"handlers": LibrarySetting(_get_handlers, _set_handlers)},
    "copyreg": {
        "reducers": LibrarySetting(_get_reducers, lambda m, own: m.dispatch_table.update(own))
    },
    "numpy": {
        "errors": _through_keywords("geterr", "seterr"),
        "printing": _through_keywords("get_printoptions", "set_printoptions"),
    },
    "torch": {
        "dtype": _through("get_default_dtype", "set_default_dtype"),
        "grad mode": _through("is_grad_enabled", "set_grad_enabled"),
        "precision": _through("get_float32_matmul_precision", "set_float32_matmul_precision"),
        "determinism": LibrarySetting(
            lambda m: m.are_deterministic_algorithms_enabled(), _set_determinism
        ),
    },
    "jax": {"options": LibrarySetting(_get_jax_options, _set_jax_options)},
    "pandas": {"options": LibrarySetting(_get_table_options, _set_table_options)},
    "sklearn": {"configuration": _through_keywords("get_config", "set_config")},
    "matplotlib": {"style": LibrarySetting(_get_plot_style, lambda m, own: m.rcParams.update(own))},
    "gymnasium": {"environments": LibrarySetting(_get_environments, _set_environments)},
    "hydra.core.hydra_config": {"configuration": _of_singleton("HydraConfig")},
    "hydra.version": {"base": _of_singleton("VersionBase")},
    "omegaconf.omegaconf": {
        "resolvers": LibrarySetting(
            _get_resolvers, lambda m, own: m.BaseContainer._resolvers.update(own)
        )
    },
    "roving._core.reporting": {"run folder": _through("known_run_dir", "adopt_run_dir")},
}
HOLD_USERS_CODE = {
    "sys", "logging", "signal", "copyreg", "gymnasium", "hydra.core.hydra_config",
    "omegaconf.omegaconf",
}  # fmt: skip
"""Libraries whose settings can be loaded only once the project's modules are whole."""


def settings() -> Iterator[tuple[str, str, Any]]:
    """Yield the library, name and value of each setting of the libraries that are imported."""
    for library, table in _SETTINGS.items():
        if (module := sys.modules.get(library)) is None:
            continue
        for name, setting in table.items():
            try:
                value = setting.get(module)
            except (AttributeError, KeyError, RuntimeError):
                continue  # The library is half imported, or of another version.
            if value != {}:
                yield library, name, value


def apply(module: types.ModuleType, name: str, value: Any) -> None:
    _SETTINGS[module.__name__][name].set(module, value)


def changed_variables() -> dict[str, str | None]:
    """The environment variables that the program itself has set or removed."""
    first = _first_environment()
    changed = {name: os.environ.get(name) for name in {*first, *os.environ}}
    return {
        name: value
        for name, value in changed.items()
        if value != first.get(name) and not _describes_this_machine(name, value or "")
    }


def _describes_this_machine(name: str, value: str) -> bool:
    """Whether a variable is Roving's own, a search path, or a path into an installed package."""
    is_of_package = name.endswith("PATH") and "-packages" in value
    return name.startswith("ROVING_") or is_of_package or bool(_SEARCH_PATH.fullmatch(name))


@functools.cache
def _first_environment() -> dict[str, str]:
    if sys.platform == "linux":  # A job's image need not have psutil.
        with open("/proc/self/environ", "rb") as file:
            pairs = (os.fsdecode(each).partition("=") for each in file.read().split(b"\0") if each)
            return {name: value for name, _, value in pairs}
    import psutil

    return psutil.Process().environ()


def set_variables(variables: dict[str, str | None]) -> None:
    for name, value in variables.items():
        if name == _GPU_VARIABLE and name in os.environ:
            continue  # The worker has been given GPUs of its own.
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = restore.relocate(value)
