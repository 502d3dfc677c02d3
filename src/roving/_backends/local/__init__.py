"""This machine."""

from roving._backends.local.workers import LocalBackend

create = LocalBackend

__all__ = ["LocalBackend", "create"]
