"""The types of arrays, and JAX and Optax, which are imported only when they are first used.

An algorithm's file holds both its settings and its loss. The command line and some workers read
the first, and must not pay the second's time and memory, or even have JAX installed.
"""

import importlib
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

__all__ = ["FORBIDDEN", "Array", "Vector", "jax", "jnp", "optax", "within"]

Array = Any
"""An array of NumPy's or of JAX's."""
Vector = NDArray[np.float32]

FORBIDDEN = -1e30
"""A policy's output for an action that its mask forbids. Unlike infinity, zero times it is zero."""


def within(arrays: Mapping[str, Array], group: str) -> dict[str, Array]:
    """The arrays that are named `group.NAME`, by `NAME`."""
    start = f"{group}."
    return {key.removeprefix(start): each for key, each in arrays.items() if key.startswith(start)}


class _LazyModule:
    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> Any:
        if attribute.startswith("_"):  # Tools that inspect a module's globals ask for these.
            raise AttributeError(attribute)
        return getattr(importlib.import_module(self._name), attribute)


if TYPE_CHECKING:
    import jax
    import jax.numpy as jnp
    import optax
else:
    jax, jnp, optax = map(_LazyModule, ("jax", "jax.numpy", "optax"))
