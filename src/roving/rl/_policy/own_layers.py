"""Run the user's own network with JAX. Its tree of parameters is kept as arrays by name."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax.tree_util import keystr, tree_leaves_with_path

from roving import UsageError

_FORM = "an object with the methods init(key, x) and apply(parameters, x)"


class OwnLayers:
    """The user's own network, which has been checked and can be applied."""

    def __init__(self, name: str, given: Any, takes: tuple[int, ...]) -> None:
        """Try the network on shapes alone."""
        self._source = given
        self._example = np.zeros((2, *takes), np.float32)
        if not all(callable(getattr(self._source, method, None)) for method in ("init", "apply")):
            raise UsageError(f"network cannot be {name}. Give a PyTorch module, or {_FORM}.")
        try:
            tree = jax.eval_shape(self._source.init, jax.random.key(0), self._example)
            features = jax.eval_shape(self._source.apply, tree, self._example)
        except Exception as error:
            raise UsageError(
                f"Network {name} failed on a batch of shape {self._example.shape}: {error!r}. It "
                f"must be {_FORM}, written with jax.numpy."
            ) from error
        if getattr(features, "shape", ())[:1] != (2,):
            raise UsageError(f"Network {name} gave {features} for a batch of 2. Give a row each.")
        for key, leaf in _named(tree).items():
            if leaf.dtype != np.float32:
                raise UsageError(f"Network {name} has {key} of {leaf.dtype}. Make it float32.")
        self.features = math.prod(features.shape[1:])
        self.shapes = {key: leaf.shape for key, leaf in _named(tree).items()}
        self._structure: Any = jax.tree.structure(tree)
        self._by_rows = jax.jit(
            lambda weights, x: jax.lax.map(lambda row: self.apply(weights, row[None])[0], x)
        )

    def initial_weights(self, seed: int) -> dict[str, Any]:
        return _named(self._source.init(jax.random.key(seed), self._example))

    def apply(self, weights: Mapping[str, Any], x: Any) -> Any:
        return self._source.apply(self._structure.unflatten(map(weights.get, self.shapes)), x)

    def apply_by_rows(self, weights: Mapping[str, Any], x: Any) -> Any:
        """Apply it to NumPy's arrays, so that a row's features do not depend on the other rows."""
        return np.asarray(self._by_rows({name: weights[name] for name in self.shapes}, x))


def _named(tree: Any) -> dict[str, Any]:
    return {
        f"network.{keystr(path, simple=True, separator='.')}": leaf
        for path, leaf in tree_leaves_with_path(tree)
    }
