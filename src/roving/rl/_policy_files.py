"""Read policies from runs and checkpoints."""

import os
import zipfile
from typing import NamedTuple

import msgspec
import safetensors  # noqa: F401 (so that its absence is reported as the missing extra)

from roving import UsageError
from roving.rl._envs.fingerprint import Fingerprint
from roving.rl._policy.from_sb3 import read_sb3_policy
from roving.rl._policy.layers import Architecture
from roving.rl._policy.policy import Policy, policy_from, policy_tensors
from roving.rl._policy.spaces import Actions, Observations
from roving.rl._policy.team import Team
from roving.rl._settings import EnvSpec, split_name
from roving.runs import Checkpoint, best_checkpoint, find_run, read_checkpoint

SPACES_PREFIX = "spaces:"
"""The start of the environment's name in a run that knew only its spaces."""


class SavedPolicy(NamedTuple):
    """A policy, with what its checkpoint says about its training."""

    policy: Policy
    env_spec: EnvSpec
    iteration: int
    fingerprint: Fingerprint | None = None
    """The fingerprint of the environment that it was trained on."""

    def to_checkpoint(self) -> Checkpoint:
        facts = {
            "iteration": self.iteration,
            "policy": self.policy.architecture.to_facts(),
            "rules": self.env_spec,
            "fingerprint": self.fingerprint,
        }
        if isinstance(self.policy, Team):
            facts["team"] = self.policy.to_facts()
        return Checkpoint(policy_tensors(self.policy), msgspec.to_builtins(facts))


def load_policy(
    run: str | os.PathLike[str], *, name: str | None = None, network: object = None
) -> Policy:
    """Load the best policy of a run, or the policy in one checkpoint file.

    This needs NumPy and safetensors, and not Gymnasium. A checkpoint holds no pickle, but one that
    names a network of your own as `module:name` has that module imported.

    Args:
        run: A run's name, its folder, or a `.safetensors` file in it.
        name: Which of the run's `policies` to load. Without it, a run that has several gives them
            all as one object, which `rl.evaluate` takes, and in which `[name]` finds each.
        network: Your own network, if it is in JAX and the run was given it as an object, which a
            checkpoint cannot hold.

    Raises:
        UsageError: There is no such run, it has no policy, its checkpoints are damaged or from a
            newer release, or `network` is missing or is not the one that it was trained with.

    Example:
        policy = rl.load_policy("runs/cheetah")
        action = policy.act(observation)
    """
    policy = with_network(load_saved(run, name).policy, network)
    if own := policy.architecture.network:
        if own.steps and network is not None:
            raise UsageError(f"The checkpoint holds all of {own.name}. Drop network.")
        own.check()
    elif network is not None:
        raise UsageError(f"{run} was not trained with a network of your own. Drop network.")
    return policy


def with_network(policy: Policy, network: object) -> Policy:
    """A copy of `policy` whose own network, if it has one, is the object `network`."""
    if isinstance(policy, Team):
        return policy.with_members({k: with_network(policy[k], network) for k in policy.learnt})
    numbers = policy.parameters, policy.observation_mean, policy.observation_scale
    return Policy(policy.architecture.with_network(network), *numbers, policy.action_std)


def load_saved(run: str | os.PathLike[str], name: str | None = None) -> SavedPolicy:
    """Read the best policy of a run, or the policy in one checkpoint file.

    Of a run that has several, `name` or `RUN#NAME` chooses one.
    """
    if isinstance(run, str) and name is None:
        run, name = split_name(run)
    saved = _read_saved(run)
    if name is None:
        return saved
    if not isinstance(saved.policy, Team):
        raise UsageError(f"{run} has one policy, and none that is named {name!r}. Drop the name.")
    return saved._replace(policy=saved.policy[name])


def _read_saved(run: str | os.PathLike[str]) -> SavedPolicy:
    path = find_run(run)
    if path.suffix != ".safetensors" and zipfile.is_zipfile(path):
        raise UsageError(
            f"{path} is a zip file, as Stable-Baselines3 and PyTorch save, and not a checkpoint of "
            "Roving's. To go on from a Stable-Baselines3 policy, run `roving train ppo ENV --set "
            f"init_from={path}`."
        )
    if (path / "rllib_checkpoint.json").exists():
        raise UsageError(
            f"{path} is a checkpoint of RLlib's, which Roving cannot read. To train it again "
            "here, give its experiment file to `roving train`, which prints the nearest command."
        )
    if not path.is_dir():
        return latest_in(read_checkpoint(path))
    if checkpoint := best_checkpoint(path):
        return best_in(checkpoint) or latest_in(checkpoint)
    raise UsageError(
        f"{path} holds no policy. Name a folder that `roving train` wrote, or a checkpoint in one."
    )


def load_start(
    path: str,
    observations: Observations,
    actions: Actions,
    agent: str | None = None,
    is_raw: bool = False,
) -> Policy:
    """Read the policy that `init_from` names, for an environment or an agent with these spaces."""
    if path.lower().endswith(".zip"):
        return read_sb3_policy(path, observations, actions, is_raw).for_observations(observations)
    return policy_for(load_saved(path).policy, agent).for_observations(observations)


def policy_for(policy: Policy, agent: str | None) -> Policy:
    """The single policy that plays `agent`, or an environment that has only one."""
    if not isinstance(policy, Team):
        return policy
    return policy[policy.agents[agent]] if agent in policy.agents else policy.only()


def latest_in(checkpoint: Checkpoint) -> SavedPolicy:
    """The policy that training had reached at this checkpoint."""
    return _saved(checkpoint, "policy", checkpoint.facts["iteration"])


def best_in(checkpoint: Checkpoint) -> SavedPolicy | None:
    """The best policy that had been evaluated by this checkpoint, if any had."""
    best = checkpoint.facts.get("best")
    return _saved(checkpoint, "best", best["iteration"]) if best else None


def _saved(checkpoint: Checkpoint, prefix: str, iteration: int) -> SavedPolicy:
    if "policy" not in checkpoint.facts:
        raise UsageError(
            "This run was made by rl.maximize, and holds a vector in place of a policy. "
            "Make the same call again to get its result."
        )
    policy: Policy
    if team := checkpoint.facts.get("team"):
        policy = Team.from_checkpoint(team, checkpoint.tensors, prefix)
    else:
        architecture = Architecture.from_facts(checkpoint.facts["policy"])
        policy = policy_from(architecture, checkpoint.tensors, prefix)
    env_spec = msgspec.convert(checkpoint.facts["rules"], EnvSpec)
    return SavedPolicy(policy, env_spec, iteration, Fingerprint.stored_in(checkpoint.facts))
