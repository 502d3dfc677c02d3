"""What `Network` is for an MLP, for a policy of any other kind: one observation at a time."""

from collections.abc import Callable
from typing import Any

import numpy as np

from roving.rl._deep import BY_ROWS, DeepArchitecture, Layers, Weights
from roving.rl._spaces import Decoder, Vector, decoder, encode, sampler


class DeepNetwork:
    def __init__(self, architecture: DeepArchitecture, slots: int = 1) -> None:
        self._architecture = architecture
        self._layers = Layers(architecture, BY_ROWS)
        self._to_action = decoder(architecture.actions)
        self._weights: Weights = {}
        self.seen = np.zeros((slots, architecture.observations.size), np.float32)
        self.forget()

    def load(self, parameters: Vector, mean: Vector, scale: Vector) -> None:
        self._weights, self._normaliser = self._architecture.tensors(parameters), (mean, scale)

    def forget(self) -> None:
        self._memory = np.zeros((1, self._architecture.memory_size), np.float32)

    def see(self, observation: Any, slot: int = 0) -> None:
        encode(self._architecture.observations, observation, self.seen[slot])

    def act(self) -> Any:
        return self._act(0, self._to_action)

    def see_and_act(self, rng: np.random.Generator | None, std: Any) -> Callable[[Any, int], Any]:
        """Both as one function of an observation and a slot, for one episode."""
        self.forget()
        to_action = sampler(self._architecture.actions, rng, std) if rng else self._to_action

        def see_and_act(observation: Any, slot: int) -> Any:
            self.see(observation, slot)
            return self._act(slot, to_action)

        return see_and_act

    @np.errstate(all="ignore")  # A bad observation is reported by whoever gave it.
    def _act(self, slot: int, to_action: Decoder) -> Any:
        x = self._layers.normalise(self.seen[slot : slot + 1], *self._normaliser)
        outputs, self._memory = self._layers.outputs(self._weights, x, self._memory)
        return to_action(outputs[0])
