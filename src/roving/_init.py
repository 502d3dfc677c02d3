"""Settings given in the program itself. Workers inherit them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from roving import _fiber

if TYPE_CHECKING:
    from roving._config import Settings

arguments: dict[str, Any] = {}


def init(backend: str | None = None, **settings: Any) -> None:
    """Choose a backend or target, and other settings, for the workers started from now on.

    Each call replaces the last. What it leaves out comes from `ROVING_<KEY>`, then `roving.toml`.
    """
    from roving import backends as _backends

    if backend is not None:
        settings["backend"] = backend
    _backends.create(*load(settings))
    arguments.clear()
    arguments.update(settings)


def reset() -> None:
    """Forget the settings that `init` and `config` were given."""
    init()


class _Config:
    """`fiber.config`: assigning to a key sets it."""

    def __getattr__(self, key: str) -> Any:
        return _fiber.value_of(key, arguments)

    def __setattr__(self, key: str, value: Any) -> None:
        init(**{**arguments, key: value})


config = _Config()


def load(given: dict[str, Any], source: str = "roving.init()") -> tuple[Settings, list[str]]:
    """The settings in force with these arguments, and the names of the targets."""
    from roving import _config
    from roving import backends as _backends

    ours, older = _fiber.translate(given), _fiber.fallbacks(given)
    return _config.load(ours, _backends.option_types, *older, source)


def translate(given: Mapping[str, Any]) -> dict[str, Any]:
    """These arguments under Roving's own keys."""
    plain = _fiber.translate(given)
    return {**plain.pop("option", {}), **plain}
