"""Former names, until their importers have switched."""

from roving.rl._train import for_folder

__all__ = ["for_folder"]
