"""A Ray cluster that is already running."""

from roving._backends.ray.workers import RayBackend

create = RayBackend
