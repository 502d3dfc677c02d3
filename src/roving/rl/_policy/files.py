"""Policies in checkpoints. docs/run-folder.md lists the tensors and facts."""

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec
import numpy as np
import safetensors  # noqa: F401 (so that its absence is reported as the missing extra)
from msgspec.structs import replace
from numpy.typing import NDArray

from roving._errors import UsageError
from roving._runs import checkpoints
from roving._runs.checkpoints import Checkpoint
from roving._runs.files import find
from roving._runs.folder import read_best
from roving.rl._envs.fingerprint import Fingerprint
from roving.rl._policy.layers import DeepArchitecture
from roving.rl._policy.policy import AnyArchitecture, Policy
from roving.rl._settings import Wrapper

Tensors = Mapping[str, NDArray[Any]]

SPACES_PREFIX = "spaces:"
"""Of the environment's name in a run that knew only its spaces, and was played by clients."""


class Rules(msgspec.Struct, frozen=True, kw_only=True):
    """How a policy's episodes were played, so that they can be played that way again."""

    environment: str
    from_function: bool
    episode_steps: int
    rebuild_env: bool
    env_args: dict[str, Any] = {}
    wrappers: tuple[Wrapper, ...] = ()


class SavedPolicy(NamedTuple):
    policy: Policy
    rules: Rules
    iteration: int
    fingerprint: Fingerprint | None = None
    """Of the environment that it was trained on."""

    def to_checkpoint(self) -> Checkpoint:
        facts = {
            "iteration": self.iteration,
            "policy": _with_network(self.policy._architecture, None),
            "rules": self.rules,
            "fingerprint": self.fingerprint,
        }
        return Checkpoint(policy_tensors(self.policy, "policy"), msgspec.to_builtins(facts))


def load_policy(run: str | os.PathLike[str], *, network: object = None) -> Policy:
    """The best policy of a run, given by name or folder, or the policy in one checkpoint file.

    Give `network` if the run was given its own as an object.
    """
    policy = with_network(load_saved(run).policy, network)
    if own := policy._architecture.network:
        own.check()
    elif network is not None:
        raise UsageError(f"{run} was not trained with a network of your own. Drop network.")
    return policy


def with_network(policy: Policy, network: object) -> Policy:
    architecture = _with_network(policy._architecture, network)
    return Policy(architecture, policy._parameters, policy._mean, policy._scale, policy._action_std)


def _with_network(architecture: AnyArchitecture, source: object) -> AnyArchitecture:
    if isinstance(architecture, DeepArchitecture) and architecture.network:
        return replace(architecture, network=replace(architecture.network, source=source))
    return architecture


def load_saved(run: str | os.PathLike[str]) -> SavedPolicy:
    from roving._runs.run import up_to_date  # It imports the backends, which training does not.

    path = find(up_to_date(run))
    if not path.is_dir():
        return latest_in(checkpoints.read(path))
    if best := read_best(path):
        return latest_in(best)
    if newest := checkpoints.newest_good(path):
        return best_in(newest[1]) or latest_in(newest[1])
    raise UsageError(
        f"{path} holds no policy. Name a folder that `roving train` wrote, or a checkpoint in one."
    )


def latest_in(checkpoint: Checkpoint) -> SavedPolicy:
    return _saved(checkpoint, "policy", checkpoint.facts["iteration"])


def best_in(checkpoint: Checkpoint) -> SavedPolicy | None:
    best = checkpoint.facts.get("best")
    return _saved(checkpoint, "best", best["iteration"]) if best else None


def policy_tensors(policy: Policy, prefix: str) -> Tensors:
    tensors = {
        "observation_mean": policy._mean,
        "observation_scale": policy._scale,
        "action_std": policy._action_std,
        **policy._architecture.tensors(policy._parameters),
    }
    return {f"{prefix}.{name}": tensor for name, tensor in tensors.items() if tensor is not None}


def _saved(checkpoint: Checkpoint, prefix: str, iteration: int) -> SavedPolicy:
    if "policy" not in checkpoint.facts:
        raise UsageError(
            "This run was made by rl.maximize, and holds a vector in place of a policy. "
            "Make the same call again to get its result."
        )
    try:
        architecture: AnyArchitecture = msgspec.convert(checkpoint.facts["policy"], AnyArchitecture)
    except msgspec.ValidationError as error:
        raise UsageError(
            f"This release of Roving does not know the checkpoint's kind of policy: {error}. "
            "Open it with the newer release that wrote it."
        ) from None
    parameters = np.empty(architecture.parameter_count, np.float32)
    for name, view in architecture.tensors(parameters).items():
        view[...] = checkpoint.tensors[f"{prefix}.{name}"]
    mean = checkpoint.tensors[f"{prefix}.observation_mean"]
    scale = checkpoint.tensors[f"{prefix}.observation_scale"]
    rules = msgspec.convert(checkpoint.facts["rules"], Rules)
    action_std = checkpoint.tensors.get(f"{prefix}.action_std")
    policy = Policy(architecture, parameters, mean, scale, action_std)
    return SavedPolicy(policy, rules, iteration, Fingerprint.stored_in(checkpoint))
