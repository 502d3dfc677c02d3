"""Where Fiber keeps `Ring`."""

from roving.experimental import ring

__all__ = ["ring"]
