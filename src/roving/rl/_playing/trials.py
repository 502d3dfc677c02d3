"""What a worker is asked to play: a policy, and variations on it that are named by seeds."""

from typing import NamedTuple

from roving.rl._network import Network
from roving.rl._policy import AnyNetwork, Policy, load_into
from roving.rl._randomness import NoiseTable
from roving.rl._spaces import Vector


class Trial(NamedTuple):
    """One episode of the policy, with its parameters moved by `distance * noise[direction]`."""

    seed: int
    direction: int = 0
    distance: float = 0.0
    observe: bool = False
    cutoff: int | None = None
    action_std: float = 0.0


class Population(NamedTuple):
    policy: Policy
    spread: Vector | None = None
    """A factor on the noise for each parameter."""
    noise: NoiseTable | None = None

    def load(self, network: AnyNetwork, trial: Trial) -> None:
        if not trial.distance:
            return load_into(network, self.policy)
        assert self.noise
        assert isinstance(network, Network)
        policy, direction = self.policy, self.noise.scaled(trial.direction, self.spread)
        return network.load(
            policy._parameters, policy._mean, policy._scale, direction, trial.distance
        )
