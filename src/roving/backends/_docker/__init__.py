"""Containers on one Docker engine."""

import os

from roving._config import Settings
from roving.backends._base import Backend
from roving.backends._docker import proxy
from roving.backends._docker.workers import DockerBackend


def create(settings: Settings) -> Backend:
    if proxy.VARIABLE in os.environ:
        return proxy.StewardedBackend(settings)
    return DockerBackend(settings)
