"""`init`, `reset` and `config`: the settings that a program gives itself. Workers inherit them."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Unpack

from roving import _fiber

if TYPE_CHECKING:
    from roving._config import Settings
    from roving._config.keywords import InitSettings

arguments: dict[str, Any] = {}
"""The keywords of the last call to `init`, as they were given."""


def init(backend: str | None = None, **settings: Unpack[InitSettings]) -> None:
    """Choose where the workers that start from now on will run, and with which settings.

    Each call replaces the last. A setting that it leaves out comes from the variable
    `ROVING_<KEY>`, or else from `roving.toml`. Pools that have started keep their settings.

    Args:
        backend: "local", "docker", "kubernetes", "slurm", "ssh", "ray", a plug-in's name, or the
            name of a target in `roving.toml`.
        **settings: Any key of `roving.toml`. Editors know the built-in backends' keys; give a
            plug-in's as `option={"key": value}` to satisfy a type checker.

    Raises:
        UsageError: A backend or a key is unknown, or a value is wrong. The settings then stay as
            they were.

    Example:
        >>> roving.init("slurm", partition="gpu", worker_memory="4G")
        >>> with roving.Pool(64) as pool:
        ...     scores = pool.map(evaluate, candidates)
    """
    from roving import backends

    given: dict[str, Any] = {**settings} if backend is None else {**settings, "backend": backend}
    backends.create(*load(given))
    arguments.clear()
    arguments.update(given)


def reset() -> None:
    """Forget the settings that `init` and `config` were given.

    Variables and `roving.toml` still apply.

    Raises:
        UsageError: A variable or the file has a wrong setting.
    """
    init()


class _Config:
    """The settings as attributes, for programs that were written for `fiber.config`.

    Assigning to any key of `init` changes that one setting and keeps the others. Only Fiber's own
    keys can be read back.

    Raises:
        UsageError: An assigned key is unknown, or its value is wrong.
        AttributeError: A key that is read is not one of Fiber's.

    Example:
        >>> roving.config.backend = "docker"
        >>> roving.config.backend
        'docker'
    """

    def __getattr__(self, key: str) -> Any:
        return _fiber.value_of(key, arguments)

    def __setattr__(self, key: str, value: Any) -> None:
        init(**{**arguments, key: value})


config = _Config()
"""The settings as attributes, as in Fiber: `roving.config.backend = "docker"` sets one."""


def load(given: dict[str, Any], source: str = "roving.init()") -> tuple[Settings, list[str]]:
    """Return the settings in force with these arguments, and the names of the targets."""
    from roving import backends
    from roving._config import sources

    older = _fiber.fallbacks(given)
    option_types = functools.partial(backends.option_types, keys=translate(given))
    return sources.load(_in_our_keys(given), option_types, *older, source)


def translate(given: Mapping[str, Any]) -> dict[str, Any]:
    """Return these arguments as one flat table, under Roving's own keys."""
    plain = _in_our_keys(given)
    return {**plain.pop("option", {}), **plain}


def _in_our_keys(given: Mapping[str, Any]) -> dict[str, Any]:
    """Translate any keys of Fiber's. An empty backend or image counts as not given."""
    ours = {
        key: value
        for key, value in given.items()
        if key not in _fiber.OWN_KEYS and (key not in ("backend", "image") or value)
    }
    theirs = {key: given[key] for key in _fiber.OWN_KEYS & given.keys()}
    return _fiber.translate(theirs) | ours if theirs else ours
