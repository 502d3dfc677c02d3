"""The policy as it acts in training: on batches, in NumPy, and exploring.

A synchronous rollout must not depend on how workers share its columns. So the columns fall into
fixed *blocks*. Each block has its own random generator and its own matrix products, and an actor
that has only part of a block computes all of it.
"""

from collections.abc import Callable
from functools import partial
from typing import Protocol

import numpy as np

from roving.rl._collect.rollout import Parameters, RolloutArrays, RolloutSpec
from roving.rl._math.arrays import Array
from roving.rl._math.randomness import Stream, generator
from roving.rl._policy import distributions
from roving.rl._policy.flat import batch_decoder, packed
from roving.rl._policy.layers import BY_ROWS, NUMPY, Architecture, ArrayBackend, Layers, Weights
from roving.rl._policy.model import LOG_STD, VALUE, Model
from roving.rl._policy.spaces import images_in, is_plain_box

_BLOCK = 16
# Up to this many environments, each is a block of its own, since an actor has only a few.
_MOST_UNBLOCKED = 32
# A larger array costs more to copy for each rollout than a better layout saves.
_MOST_COPIED = 1 << 16


class Draws:
    """The random numbers of one rollout, for the columns `indices` of the run.

    Unless it `is_exact`, they are all one block.
    """

    def __init__(
        self, seed: int, key: tuple[int, ...], spec: RolloutSpec, indices: range, *, is_exact: bool
    ) -> None:
        self.seed, self.key, self.indices, self.is_exact = seed, key, indices, is_exact
        self.rows = spec.steps
        self.block, self.offset = len(indices), 0
        """The width of a block, and how far into one the first column is."""
        if is_exact:
            self.block = _BLOCK if spec.envs > _MOST_UNBLOCKED else 1
            self.offset = indices.start % self.block
        starts = range(indices.start - self.offset, indices.stop, self.block)
        self.rngs = [generator(seed, Stream.ROLLOUTS, *key, start) for start in starts]

    def grid(self, draw: Callable[[np.random.Generator, int], Array], rows: int) -> Array:
        """Fill a grid of shape (rows, columns, size), from a function that draws so many cells."""
        blocks = [draw(rng, rows * self.block).reshape(rows, self.block, -1) for rng in self.rngs]
        return np.concatenate(blocks, axis=1)[:, self.offset : self.offset + len(self.indices)]

    def seeds(self, rows: int) -> Array:
        """Draw so many seeds for each column."""
        return self.grid(lambda rng, cells: rng.integers(2**31, size=cells), rows)[..., 0]


class Acting(Protocol):
    """What an actor needs of a policy. One object acts in one rollout."""

    version: int
    state_size: int
    """The width of each environment's recurrent state."""

    def begin(self, draws: Draws, epsilon: float) -> None:
        """Make ready for a rollout."""

    def act(self, observations: Array, state: Array) -> tuple[Array, Array]:
        """Return the environments' actions for the next row, and the next recurrent state.

        `observations` are flat rows, in an array that the next step writes over.
        """

    def stored(self, observations: Array) -> Array:
        """Flat rows of observations, as a rollout keeps them."""

    def taken(self) -> tuple[Array, Array, dict[str, Array]]:
        """The rollout's grids of actions, of log-probabilities and of anything further."""

    def decode(self, actions: Array) -> Array:
        """The environments' actions for a row of those in `taken`."""

    def errors(self, steps: RolloutArrays) -> Array | None:
        """The value of `Rollout.errors`."""


class Behaviour:
    """Roving's own policy as it acts in training, with one version of the parameters."""

    def __init__(self, model: Model, spec: RolloutSpec, parameters: Parameters) -> None:
        self.version, self.state_size = parameters.version, model.architecture.state_size
        space = model.architecture.observations
        self._packed = space if images_in(space) else None
        self._architecture, self._spec = model.architecture, spec
        self._exploration = spec.exploration
        self._space = model.architecture.actions
        self._decode = batch_decoder(self._space)
        self._layers = Layers(model.architecture, BY_ROWS if spec.is_synchronous else NUMPY)
        self._weights = model.weights(parameters.vector)
        self._normaliser = parameters.mean, parameters.scale

    def outputs(self, observations: Array, state: Array) -> tuple[Array, Array]:
        """Map flat observations and the recurrent state to the outputs and the next state."""
        x = self._layers.normalise(observations, *self._normaliser)
        return self._layers.outputs(self._weights, x, state)

    def noise(self, rng: np.random.Generator, rows: int, epsilon: Array) -> Array:
        """Draw the exploration noise for `rows` outputs."""
        return self._exploration.noise(self._space, self._weights.get(LOG_STD), rng, rows, epsilon)

    def log_probs(self, outputs: Array, actions: Array) -> Array:
        return distributions.log_probs(self._space, outputs, self._weights.get(LOG_STD), actions)

    def errors(self, steps: RolloutArrays) -> Array | None:
        return self._exploration.errors(steps, self._heads)

    def begin(self, draws: Draws, epsilon: float) -> None:
        count, is_by_rows = len(draws.indices), self._spec.is_synchronous and draws.block == 1
        backend = BY_ROWS if is_by_rows else NUMPY
        if self._spec.is_synchronous and not is_by_rows:
            backend = NUMPY._replace(dot=partial(_dot_in_blocks, draws.block, draws.offset))
        weights = dict(self._weights)
        for name in [name for name in weights if name.startswith("layers.")]:
            if weights[name].ndim == 1:
                weights[name] = _tiled(weights[name], count)
            elif weights[name].size <= _MOST_COPIED and not is_by_rows:
                weights[name] = np.asfortranarray(weights[name])  # Products with it are quicker.
        mean, scale = (_tiled(each, count) for each in self._normaliser)
        self._forward = _forward_pass(self._architecture, backend, weights, mean, scale)
        self._noise = iter(draws.grid(partial(self.noise, epsilon=epsilon), draws.rows))
        self._outputs, self._noisy = list[Array](), list[Array]()

    def act(self, observations: Array, state: Array) -> tuple[Array, Array]:
        outputs, state = self._forward(observations, state)
        noisy = distributions.noisy(self._space, outputs, next(self._noise))
        self._outputs.append(outputs)
        self._noisy.append(noisy)
        return self.decode(noisy), state

    def stored(self, observations: Array) -> Array:
        return packed(self._packed, observations) if self._packed else observations

    def taken(self) -> tuple[Array, Array, dict[str, Array]]:
        actions = distributions.chosen(self._space, np.array(self._noisy))
        return actions, self.log_probs(np.array(self._outputs), actions), {}

    def decode(self, actions: Array) -> Array:
        return self._decode(actions)

    def _heads(self, observations: Array) -> tuple[Array, Array]:
        layers, weights = self._layers, self._weights
        x = layers.normalise(observations, *self._normaliser)
        features = layers.features(weights, x)
        return layers.head(weights, features, x), layers.dense(weights, VALUE, features)


def _forward_pass(
    architecture: Architecture, backend: ArrayBackend, weights: Weights, mean: Array, scale: Array
) -> Callable[[Array, Array], tuple[Array, Array]]:
    """A function from observations and the recurrent state to the outputs and the next state.

    For the usual MLP it gives the numbers of `Layers` with less Python, and works in place.
    """
    is_usual = architecture.is_mlp and architecture.bias and architecture.activation == "tanh"
    if not (is_usual and is_plain_box(architecture.observations) and architecture.observation_clip):
        layers = Layers(architecture, backend)
        return lambda rows, state: layers.outputs(
            weights, layers.normalise(rows, mean, scale), state
        )
    high = np.full_like(mean, architecture.observation_clip)
    low, dot = -high, backend.dot
    *hidden, (last_weight, last_bias) = (
        (weights[f"layers.{index}.weight"], weights[f"layers.{index}.bias"])
        for index in range(len(architecture.hidden) + 1)
    )

    def forward(rows: Array, state: Array) -> tuple[Array, Array]:
        x = rows - mean
        x *= scale
        np.minimum(np.maximum(x, low, out=x), high, out=x)
        for weight, bias in hidden:
            x = dot(x, weight)
            x += bias
            np.tanh(x, x)
        return dot(x, last_weight) + last_bias, state

    return forward


def _tiled(vector: Array, rows: int) -> Array:
    """Repeat a vector for each row, since NumPy is slow to broadcast a short one."""
    return vector[None].repeat(rows, axis=0) if rows * vector.size <= _MOST_COPIED else vector


def _dot_in_blocks(block: int, offset: int, x: Array, weight: Array) -> Array:
    """Multiply rows by a weight, with each at its own place in a product of a fixed shape."""
    count = len(x)
    if offset or count % block:
        padded = np.zeros((offset + count + -(offset + count) % block, x.shape[1]), x.dtype)
        padded[offset : offset + count], x = x, padded
    products = np.matmul(x.reshape(-1, block, x.shape[1]), weight.T)
    return products.reshape(len(x), -1)[offset : offset + count]
