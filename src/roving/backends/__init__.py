"""One adapter for each engine, imported only when it is chosen."""

from __future__ import annotations

import importlib
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from roving._errors import unknown
from roving.backends import _options as options
from roving.backends._base import Backend

if TYPE_CHECKING:
    from roving._config import Settings

ENTRY_POINTS = "roving.backends"
WITH_FILES = "kubernetes", "ssh", "ray"
"""Where `roving cp` has work to do. It takes the first, if nothing else says."""

_BUILT_IN = {
    "local": options.NoOptions,
    "docker": options.DockerOptions,
    "kubernetes": options.KubernetesOptions,
    "slurm": options.SlurmOptions,
    "ssh": options.SshOptions,
    "ray": options.RayOptions,
}


def create(settings: Settings, targets: Iterable[str] = ()) -> Backend:
    """Cheap: a backend reaches for its engine only when it is used."""
    if settings.backend in _BUILT_IN:
        make = importlib.import_module(f"{__name__}._{settings.backend}").create
    elif not (make := _plug_in(settings.backend)):
        from importlib.metadata import entry_points

        others = entry_points(group=ENTRY_POINTS).names
        raise unknown("backend or target", settings.backend, {*_BUILT_IN, *others, *targets})
    backend: Backend = make(settings)
    return backend


def option_types(backend: str) -> dict[str, Any]:
    plug_in = backend not in _BUILT_IN and _plug_in(backend)
    return {**_BUILT_IN, backend: plug_in.Options} if plug_in else _BUILT_IN


def _plug_in(name: str) -> Any:
    from importlib.metadata import entry_points

    return next((found.load() for found in entry_points(group=ENTRY_POINTS, name=name)), None)
