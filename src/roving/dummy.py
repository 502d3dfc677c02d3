"""The same interface on threads, which is the standard library's own."""

from multiprocessing.dummy import *  # noqa: F403
from multiprocessing.dummy import Array, DummyProcess, Namespace, Value  # noqa: F401
from multiprocessing.dummy import __all__ as __all__
