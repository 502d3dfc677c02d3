"""One adapter for each engine, imported only when it is chosen."""

from __future__ import annotations

import importlib
from collections.abc import Iterable
from typing import TYPE_CHECKING

from roving._backends.base import Backend
from roving._errors import unknown

if TYPE_CHECKING:
    from roving._settings import Settings

_BACKENDS = {"local": "roving._backends.local:LocalBackend"}


def create(settings: Settings, targets: Iterable[str]) -> Backend:
    if settings.backend not in _BACKENDS:
        raise unknown("backend or target", settings.backend, {*_BACKENDS, *targets})
    module, _, name = _BACKENDS[settings.backend].partition(":")
    backend: Backend = getattr(importlib.import_module(module), name)(settings)
    return backend
