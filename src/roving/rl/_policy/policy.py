"""A trained policy, as users hold it."""

import threading
from typing import Any

import numpy as np

from roving._errors import UsageError
from roving.rl._policy.layers import DeepArchitecture, DeepNetwork
from roving.rl._policy.mlp import Architecture, Network
from roving.rl._policy.spaces import Composite, Vector

AnyArchitecture = Architecture | DeepArchitecture
AnyNetwork = Network | DeepNetwork


class Policy:
    """Maps observations to actions. It can be pickled, and shared between threads.

    One with an LSTM remembers what it has seen, for each thread apart, until `reset`.
    """

    def __init__(
        self,
        architecture: AnyArchitecture,
        parameters: Vector,
        mean: Vector,
        scale: Vector,
        action_std: Vector | None = None,
    ) -> None:
        self._architecture = architecture
        self._parameters = parameters
        self._mean = mean
        self._scale = scale
        self._action_std = action_std
        self._of_thread = threading.local()

    @property
    def parameters(self) -> Vector:
        """Every weight and bias, layer by layer, as one read-only vector."""
        view = self._parameters.view()
        view.flags.writeable = False
        return view

    def act(self, observation: Any) -> Any:
        """The action for one raw observation. It is deterministic, and within the action space."""
        space = self._architecture.observations
        shape = space.shape
        form = f"parts {space.keys}" if isinstance(space, Composite) else f"shape {shape}"
        try:
            if not isinstance(space, Composite) and np.shape(observation) != shape:
                raise ValueError(f"it has shape {np.shape(observation)}")
            network = self._network()
            network.see(observation)
            if not np.isfinite(network.seen).all():
                raise ValueError("it holds NaN or infinity")
        except (TypeError, ValueError, OverflowError) as error:
            raise UsageError(
                f"The policy cannot act on this observation: {error}. "
                f"Pass one observation of {form}, as the environment gives it."
            ) from None
        return network.act()

    def reset(self) -> None:
        """Forget the episode so far. Only a policy with an LSTM has anything to forget."""
        if isinstance(network := self._network(), DeepNetwork):
            network.forget()

    def _network(self) -> AnyNetwork:
        if not hasattr(self._of_thread, "network"):
            self._of_thread.network = network_for(self._architecture)
            load_into(self._of_thread.network, self)
        network: AnyNetwork = self._of_thread.network
        return network

    def __reduce__(self) -> tuple[Any, ...]:
        numbers = self._parameters, self._mean, self._scale, self._action_std
        return Policy, (self._architecture, *numbers)

    def __repr__(self) -> str:
        kinds = [k for k in ("network", "convolutions", "lstm") if getattr(self._architecture, k)]
        extras = f" with {' and '.join(kinds)}" if kinds else ""
        return f"<Policy {'x'.join(map(str, self._architecture.widths))}{extras}>"


def network_for(architecture: AnyArchitecture, slots: int = 1) -> AnyNetwork:
    if isinstance(architecture, Architecture):
        return Network(architecture, slots)
    return DeepNetwork(architecture, slots)


def load_into(network: AnyNetwork, policy: Policy) -> None:
    network.load(policy._parameters, policy._mean, policy._scale)
