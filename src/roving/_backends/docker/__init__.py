"""Containers on one Docker engine."""

import os

from roving._backends.base import Backend
from roving._backends.docker import steward
from roving._backends.docker.workers import DockerBackend
from roving._settings import Settings


def create(settings: Settings) -> Backend:
    if steward.VARIABLE in os.environ:
        return steward.StewardedBackend(settings)
    return DockerBackend(settings)
