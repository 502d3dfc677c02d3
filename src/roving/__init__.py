"""Roving: `multiprocessing` whose processes can run anywhere."""

from roving._errors import RovingError, WorkerLost

__version__ = "0.1.0"
__all__ = ["RovingError", "WorkerLost"]
