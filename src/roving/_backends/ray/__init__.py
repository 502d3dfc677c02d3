"""A Ray cluster that is already running."""

from roving._backends.ray.workers import RayBackend as create

__all__ = ["create"]
