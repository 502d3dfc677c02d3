"""A trained policy, as users hold it."""

import threading
from typing import Any

import numpy as np

from roving._errors import UsageError
from roving.rl._network import Architecture, Network
from roving.rl._spaces import Composite, Vector


class Policy:
    """Maps observations to actions. It can be pickled, and shared between threads."""

    def __init__(
        self, architecture: Architecture, parameters: Vector, mean: Vector, scale: Vector
    ) -> None:
        self._architecture = architecture
        self._parameters = parameters
        self._mean = mean
        self._scale = scale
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
        shape = getattr(space, "shape", ())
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

    def _network(self) -> Network:
        if not hasattr(self._of_thread, "network"):
            self._of_thread.network = Network(self._architecture)
            load_into(self._of_thread.network, self)
        network: Network = self._of_thread.network
        return network

    def __reduce__(self) -> tuple[Any, ...]:
        return Policy, (self._architecture, self._parameters, self._mean, self._scale)

    def __repr__(self) -> str:
        return f"<Policy {'x'.join(map(str, self._architecture.widths))}>"


def load_into(
    network: Network, policy: Policy, direction: Vector | None = None, distance: float = 0.0
) -> None:
    network.load(policy._parameters, policy._mean, policy._scale, direction, distance)
