"""JAX and Optax under their usual names, but imported only when an attribute is first used.

An algorithm's file holds both its settings and its loss. The command line and some workers read
the first, and must not pay the second's time and memory, or even have JAX installed.
"""

import importlib
from typing import TYPE_CHECKING, Any

__all__ = ["Array", "jax", "jnp", "optax"]

Array = Any
"""An array of NumPy's or of JAX's."""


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
