"""A Ray cluster that is already running."""

from roving.backends._ray.workers import RayBackend

create = RayBackend
