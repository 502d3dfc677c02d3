"""Fiber's name for `roving.ring`."""

from roving.ring import Ring

__all__ = ["Ring"]
