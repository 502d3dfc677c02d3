"""The forward pass of several policies at once, one for each lane of the tuned path.

A stacked product makes the same BLAS call for each lane as a lone `Network` makes, so a lane's
actions do not depend on which others are beside it.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from roving.rl._network import Network, aligned
from roving.rl._spaces import Vector


class Networks:
    """Their policies must share the normaliser of `like`, and differ only in parameters."""

    def __init__(self, like: Network, lanes: int) -> None:
        self._like = like
        size = like.seen.shape[1]
        self._rows = aligned(lanes, size + 1)
        self._rows[:, size] = 1
        self.seen = self._rows[:, :size]
        self._normalised = aligned(lanes, size)
        self._weights = [
            aligned(lanes, stage.weight.size).reshape(lanes, *stage.weight.shape)
            for stage in like.stages
        ]
        self._biases = [aligned(lanes, len(stage.weight)) for stage in like.stages]
        self._outputs = [aligned(lanes, len(stage.weight)) for stage in like.stages]
        self.is_folded = like.is_folded

    def take(self, lane: int) -> None:
        """Give `lane` the policy that `like` now has."""
        for stage, weights, biases in zip(
            self._like.stages, self._weights, self._biases, strict=True
        ):
            weights[lane] = stage.weight
            if stage.bias is not None:
                biases[lane] = stage.bias

    def forward(self, lanes: int | slice) -> Callable[[], Vector]:
        """A function that gives the outputs for `seen[lanes]`."""
        seen, normalised = self.seen[lanes], self._normalised[lanes]
        normalise = None if self.is_folded else self._like.normalise
        x = self._rows[lanes] if self.is_folded else normalised
        stages = []
        for index, (_, bias, activate, _) in enumerate(self._like.stages):
            output = self._outputs[index][lanes]
            weights = self._weights[index][lanes]
            product = partial(np.matmul, weights, x[..., None], output[..., None])
            if isinstance(lanes, int):
                product = partial(weights.dot, x, output)
            biases = None if bias is None else self._biases[index][lanes]
            stages.append((product, biases, activate, x := output))

        def run() -> Vector:
            if normalise:
                normalise(seen, normalised)
            for product, biases, activate, output in stages:
                product()
                if biases is not None:
                    np.add(output, biases, output)
                if activate is not None:
                    activate(output, output)
            return x

        return run
