"""The policy as it acts while it is being trained: on batches, in NumPy, and exploring."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from roving.rl._deep import BY_ROWS, NUMPY, Array, Layers
from roving.rl._learning import distributions, replay
from roving.rl._learning.model import LOG_STD, VALUE, Model
from roving.rl._learning.rollout import Parameters, Steps
from roving.rl._learning.settings import ApexSettings, LearnerSettings, PpoSettings
from roving.rl._spaces import Actions, BoxActions, Discrete, decoder


class Behaviour:
    def __init__(self, model: Model, settings: LearnerSettings, parameters: Parameters) -> None:
        self.version = parameters.version
        self._settings = settings
        self._space = model.architecture.actions
        self._head = model.architecture.head
        # PPO's result must not depend on how its environments are divided among workers.
        arithmetic = BY_ROWS if isinstance(settings, PpoSettings) else NUMPY
        self._layers = Layers(model.architecture, arithmetic)
        self._weights = model.weights(parameters.vector)
        self._normaliser = parameters.mean, parameters.scale

    def outputs(self, observations: Array, memory: Array) -> tuple[Array, Array]:
        """For flat, raw rows: the outputs, and the LSTM's next memory."""
        x = self._layers.normalise(observations, *self._normaliser)
        return self._layers.outputs(self._weights, x, memory)

    def noise(self, rng: np.random.Generator, rows: int, epsilon: Array) -> Array:
        """To add to outputs. Ape-X explores by `epsilon`, and the others by their distribution."""
        if isinstance(self._settings, ApexSettings):
            return distributions.epsilon_noise(self._space.size, epsilon, rng, rows)
        return distributions.noise(self._space, self._weights.get(LOG_STD), rng, rows)

    def log_probs(self, outputs: Array, actions: Array) -> Array:
        return distributions.log_probs(self._space, outputs, self._weights.get(LOG_STD), actions)

    def errors(self, steps: Steps) -> Array | None:
        """For Ape-X, the first priorities of `steps`, which spare the learner a pass over them."""
        if not isinstance(settings := self._settings, ApexSettings):
            return None
        layers, grid = self._layers, steps.observations.shape[:2]
        rows = steps.observations.reshape(-1, steps.observations.shape[-1])
        x = layers.features(self._weights, layers.normalise(rows, *self._normaliser))
        advantages, values = (layers.dense(self._weights, name, x) for name in (self._head, VALUE))
        q = replay.duelling(values, advantages).reshape(*grid, -1)
        return replay.n_step_errors(q, steps, settings.gamma, settings.n_step)


def batch_decoder(space: Actions) -> Callable[[Array], Sequence[Any]]:
    """From rows of outputs to their best actions, as environments take them."""
    decode = decoder(space)
    if isinstance(space, Discrete):
        return lambda rows: (rows.argmax(axis=1) + space.start).tolist()
    if isinstance(space, BoxActions) and space.shape:
        return decode
    return lambda rows: [decode(row) for row in rows]
