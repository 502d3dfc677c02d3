"""Settings given in the program itself. Workers inherit them."""

from typing import Any

arguments: dict[str, Any] = {}


def init(backend: str | None = None, **settings: Any) -> None:
    """Choose a backend or target, and other settings, for the workers started from now on.

    Each call replaces the last. What it leaves out comes from `ROVING_<KEY>`, then `roving.toml`.
    """
    from roving import _backends, _settings

    if backend is not None:
        settings["backend"] = backend
    _backends.create(*_settings.load(settings))
    arguments.clear()
    arguments.update(settings)
