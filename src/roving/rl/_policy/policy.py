"""`rl.Policy`: an architecture and its numbers, which map observations to actions."""

import threading
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from importlib.util import find_spec
from typing import Any, Literal, SupportsIndex, overload

import numpy as np
from msgspec.structs import replace
from numpy.typing import ArrayLike, NDArray

from roving import UsageError
from roving.rl._math.arrays import Vector
from roving.rl._policy import distributions, masks
from roving.rl._policy.flat import (
    Decoder,
    batch_decoder,
    bin_chooser,
    decoder,
    encode,
    encode_batch,
)
from roving.rl._policy.layers import BY_ROWS, Architecture, Layers, Weights
from roving.rl._policy.mlp import FastMlp
from roving.rl._policy.normalising import PIXEL_SCALE
from roving.rl._policy.spaces import (
    MASK_KEY,
    BinnedActions,
    BoxActions,
    Choices,
    Composite,
    Image,
    Masked,
    Observations,
    origin_of,
    seen,
    shifted,
    spans,
    unmasked,
    with_images,
)

DEFAULT_ACTION_STD = 0.01
"""The noise in the sampled outputs of a policy that has not learnt a deviation of its own."""

Tensors = Mapping[str, NDArray[Any]]
Extras = dict[str, NDArray[np.float32]]


class _PerThread(threading.local):
    mlp: FastMlp | None = None
    state: Vector | None = None
    """The recurrent state, with a row for each episode. It is None until the first action."""


class Policy:
    """Maps observations to actions, one at a time or in batches.

    Get one from `rl.train(...).policy` or `rl.load_policy`. It takes observations as the
    environment gives them, normalises them itself, and gives members of the action space. It can
    be pickled, and shared between threads. It needs JAX only if it has a network of your own.

    A policy with an LSTM keeps a recurrent state between calls, for each thread apart and for each
    row of a batch. Call `reset` when an episode begins.

    For a policy of your own, which `rl.Collector` can act with, subclass this with your own
    `__init__` and define `act_batch`. `rl.Collector` says what that is given, and how it keeps a
    recurrent state. Such a policy has none of the attributes below.

    Attributes:
        architecture: Its spaces and layers, as the checkpoint describes them.
        observation_mean: What is subtracted from a flat observation.
        observation_scale: What the difference is then multiplied by.
        action_std: The deviation that it learnt to explore `Box` actions with, or None.

    Example:
        policy = rl.load_policy("runs/cartpole")
        envs = gymnasium.make_vec("CartPole-v1", 8)
        observations, _ = envs.reset(seed=0)
        observations, rewards, *_ = envs.step(policy.act_batch(observations))
    """

    _has_network = False
    """Whether `__init__` has run, which a user's own subclass does not call."""

    # Pickles of Roving 0.1.0 call this with five arguments, by position.
    def __init__(
        self,
        architecture: Architecture,
        parameters: Vector,
        observation_mean: Vector,
        observation_scale: Vector,
        action_std: Vector | None = None,
    ) -> None:
        self.architecture = architecture
        self._parameters = parameters
        self.observation_mean = observation_mean
        self.observation_scale = observation_scale
        self.action_std = action_std
        self._thread = _PerThread()
        self._has_network = True

    @property
    def parameters(self) -> Vector:
        """Every weight and bias, layer by layer, as one read-only vector."""
        view = self._parameters.view()
        view.flags.writeable = False
        return view

    def act(self, observation: Any, mask: Any = None) -> Any:
        """Return the best action for one observation.

        Args:
            observation: As the environment gives it. If the policy was trained with a mask under
                its key `action_mask`, that is honoured.
            mask: The actions that are allowed, as `info["action_mask"]` or `action_masks()` gives
                them. A policy that was trained with one of those needs it, and any other keeps to
                it too.

        Raises:
            UsageError: The observation does not fit the space or is not finite, or the mask is
                missing, does not fit the actions, or allows none.
        """
        if not self._has_network:
            masked = {} if mask is None else {"mask": _batch_of_one(mask)}
            returned: Any = self.act_batch(_batch_of_one(observation), **masked)
            return (returned[0] if isinstance(returned, tuple) else returned)[0]
        whole, mlp = self.architecture.observations, self._fast_mlp()
        rows = mlp.observations if mlp else np.empty((1, whole.size), np.float32)
        space = seen(whole)
        try:
            if not isinstance(space, Composite) and np.shape(observation) != space.shape:
                raise ValueError(f"it has shape {np.shape(observation)}")
            encode(space, observation, row := rows[0, : space.size])
            if not np.isfinite(row).all():
                raise ValueError("it holds NaN or infinity")
        except (TypeError, ValueError, OverflowError) as error:
            raise UsageError(
                f"The policy cannot act on this observation: {error}. "
                f"Pass one observation of {self._observation_form}, as the environment gives it."
            ) from None
        allowed = self._allowed(observation, mask, None)
        if isinstance(whole, Masked):
            rows[0, space.size :] = allowed
        outputs = mlp.forward(0) if mlp else self._advance(rows)[0]
        return self._decode(self._within(allowed, outputs))

    @overload
    def act_batch(
        self,
        observations: Any,
        *,
        deterministic: bool = True,
        rng: np.random.Generator | None = None,
        return_extras: Literal[False] = False,
        mask: Any = None,
    ) -> NDArray[Any]: ...

    @overload
    def act_batch(
        self,
        observations: Any,
        *,
        deterministic: bool = True,
        rng: np.random.Generator | None = None,
        return_extras: Literal[True],
        mask: Any = None,
    ) -> tuple[NDArray[Any], Extras]: ...

    def act_batch(
        self,
        observations: Any,
        *,
        deterministic: bool = True,
        rng: np.random.Generator | None = None,
        return_extras: bool = False,
        mask: Any = None,
    ) -> NDArray[Any] | tuple[NDArray[Any], Extras]:
        """Return an array with an action for each observation.

        The best action for a row does not depend on the other rows, and is the one that `act`
        gives, up to rounding.

        Args:
            observations: A list of observations, or a batch as a Gymnasium vector environment
                gives it: an array with one more dimension, or a dict or tuple of those.
            deterministic: Take the best actions. With False, draw choices from the softmax or
                sigmoid of the outputs, and add Gaussian noise of `action_std` to the outputs for a
                `Box`, or of 0.01 if the policy has none. A policy of `sac` has its deviations
                among its outputs.
            rng: The generator to draw with. By default, a new one that is not seeded.
            return_extras: Return `(actions, extras)`. `extras["outputs"]` has the network's logits
                or means, and `extras["log_probs"]` the log-probability of each action. That of a
                `Box` action is the density of the noisy outputs, before scaling and clipping.
            mask: A mask for each observation, as in `act`: a list of them, or a batch. One that
                allows nothing gets any action, since a vector environment shows an episode's last
                observation too, and ignores the action for it.

        Raises:
            UsageError: An observation or a mask does not fit, a mask is missing, or the policy has
                an LSTM and the size of the batch has changed since `reset()`.
        """
        if not self._has_network:
            raise UsageError(f"{type(self).__name__} is an rl.Policy, and must define act_batch.")
        try:
            rows = encode_batch(seen(self.architecture.observations), observations)
            if not np.isfinite(rows).all():
                raise ValueError("it holds NaN or infinity")
        except (TypeError, ValueError, OverflowError) as error:
            raise UsageError(
                f"The policy cannot act on this batch: {error}. "
                f"Pass one or more observations of {self._observation_form}."
            ) from None
        allowed = self._allowed(observations, mask, len(rows))
        if allowed is not None and isinstance(self.architecture.observations, Masked):
            rows = np.concatenate([rows, allowed], axis=1)
        space, outputs = self.architecture.actions, self._within(allowed, self._advance(rows))
        means = outputs
        if isinstance(space, BinnedActions):
            means = bin_chooser(space)(outputs)
            space = space.box
        log_std = None
        if isinstance(space, BoxActions):
            std = DEFAULT_ACTION_STD if self.action_std is None else self.action_std
            log_std = np.log(std, dtype=np.float32)
        noisy = means[:, : space.size]
        if not deterministic:
            noise = distributions.noise(space, log_std, np.random.default_rng(rng), len(rows))
            noisy = distributions.noisy(space, means, noise)
        actions = np.asarray(batch_decoder(space)(noisy))
        if not return_extras:
            return actions
        log_probs = distributions.log_probs(
            space, means, log_std, distributions.chosen(space, noisy)
        )
        return actions, {"outputs": outputs, "log_probs": log_probs}

    def reset(self, rows: ArrayLike | None = None) -> None:
        """Clear this thread's recurrent state. Only a policy with an LSTM has any.

        Args:
            rows: The rows of the batch whose next observation begins an episode, as indices or as
                a mask. By default all of them, after which the batch may have another size.

        Raises:
            UsageError: `rows` does not fit the last batch.
        """
        if not self._has_network:
            return
        state = self._thread.state
        if rows is None:
            self._thread.state = None
        elif state is not None and np.size(rows):
            try:
                state[np.asarray(rows)] = 0
            except IndexError as error:
                raise UsageError(
                    f"These rows do not fit the last batch, of {len(state)}: {error}. "
                    "Pass their indices, or a boolean for each row."
                ) from None

    @np.errstate(all="ignore")  # A bad observation is reported by whoever gave it.
    def forward(self, rows: Vector, state: Vector) -> tuple[Vector, Vector]:
        """Map flat observations and their recurrent states to the outputs and the next states.

        This is for callers that keep the states themselves. An episode's state begins as zeros.

        Args:
            rows: An array of shape (batch, `architecture.observations.size`), with choices one-hot,
                and at the end the mask, if the policy was trained with one.
            state: An array of shape (batch, `architecture.state_size`).
        """
        x = self._layers.normalise(rows, self.observation_mean, self.observation_scale)
        return self._layers.outputs(self._weights, x, state)

    def to_torch(self) -> Any:
        """Return a copy of the policy as a `torch.nn.Module`, which has the same outputs.

        The module takes a batch of raw observations as tensors, and returns the logits or means.
        Its method `actions` turns those into the best actions. With an LSTM, it takes `state=`
        and returns the next state too. It takes `mask=` if the policy was trained with masks that
        are not among its observations. The weights of your own network are under its `network`.

        Raises:
            UsageError: PyTorch is not installed, or the policy has a network that is in JAX.

        Example:
            module = rl.load_policy("runs/cheetah").to_torch()
            actions = module.actions(module(torch.as_tensor(observations)))
        """
        if not find_spec("torch"):
            raise UsageError("to_torch needs PyTorch. Install it with `pip install torch`.")
        from roving.rl._policy.to_torch import TorchPolicy

        normaliser = self.observation_mean, self.observation_scale
        return TorchPolicy(self.architecture, self._weights, *normaliser, self.action_std)

    def for_observations(self, space: Observations) -> "Policy":
        """The same policy for `space`, if that differs from its own only in having a mask."""
        own, size = self.architecture.observations, seen(space).size
        if own.size == space.size or seen(own).size != size:
            return self
        added = 0, space.size - size
        mean = np.pad(self.observation_mean[:size], added)
        scale = np.pad(self.observation_scale[:size], added, constant_values=1)
        architecture = replace(self.architecture, observations=space)
        return Policy(architecture, self._parameters, mean, scale, self.action_std)

    def _further_tensors(self) -> Tensors:
        """What else a checkpoint stores of it."""
        return {}

    def _allowed(self, observed: Any, mask: Any, count: int | None) -> masks.Allowed | None:
        """The flat mask for one observation, or for `count` of them, if there is any."""
        space, actions = self.architecture.observations, self.architecture.actions
        if mask is None and not isinstance(space, Masked):
            return None
        if not isinstance(actions, Choices):
            raise UsageError("A mask needs actions that are choices, and these are a Box. Drop it.")
        given = [] if mask is None else [mask]
        if isinstance(space, Masked) and space.source == "observation":
            with suppress(KeyError):
                is_list = isinstance(observed, list)
                given.append([o[MASK_KEY] for o in observed] if is_list else observed[MASK_KEY])
        if not given:
            assert isinstance(space, Masked)
            raise UsageError(
                "The policy was trained with an action mask, and could take a forbidden action "
                f"without one. Pass mask={masks.PLACES[space.source]}."
            )
        try:
            read = masks.read if count is None else masks.read_batch
            each = [read(actions, one) for one in given]
            if count is not None and any(one.shape[:-1] != (count,) for one in each):
                raise masks.BadMask(f"masks that are not one for each of {count} observations")
            allowed = each[0] & each[-1]
            if count is None and masks.allow_nothing(actions, allowed):
                raise masks.BadMask.empty()
        except ValueError as error:
            raise UsageError(
                f"The policy cannot act on {error}. Give 1 for each action that is allowed and 0 "
                "for each other, and allow at least one."
            ) from None
        return allowed

    def _within(self, allowed: masks.Allowed | None, outputs: Vector) -> Vector:
        """Apply a mask that the policy was not trained with. The forward pass applies any other."""
        space, actions = self.architecture.observations, self.architecture.actions
        if allowed is not None and isinstance(actions, Choices) and not isinstance(space, Masked):
            outputs = masks.forbid(actions, allowed, outputs)
        return outputs

    def _advance(self, rows: Vector) -> Vector:
        """Run `forward` with this thread's recurrent state."""
        state = self._thread.state
        if state is None:
            state = np.zeros((len(rows), self.architecture.state_size), np.float32)
        elif len(state) != len(rows):
            raise UsageError(
                f"The policy has the recurrent state of {len(state)} episodes, and was given "
                f"{len(rows)}. Keep the size of the batch, or call policy.reset() first."
            )
        outputs, state = self.forward(rows, state)
        if self.architecture.lstm:
            self._thread.state = state
        return outputs

    def _fast_mlp(self) -> FastMlp | None:
        if self._thread.mlp is None and self.architecture.is_mlp:
            mlp = FastMlp(self.architecture)
            mlp.load(self._parameters, self.observation_mean, self.observation_scale)
            self._thread.mlp = mlp
        return self._thread.mlp

    @cached_property
    def _layers(self) -> Layers:
        return Layers(self.architecture, BY_ROWS)

    @cached_property
    def _weights(self) -> Weights:
        return self.architecture.tensors(self._parameters)

    @cached_property
    def _decode(self) -> Decoder:
        return decoder(self.architecture.actions)

    @property
    def _observation_form(self) -> str:
        space = unmasked(self.architecture.observations)
        return f"parts {space.keys}" if isinstance(space, Composite) else f"shape {space.shape}"

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        if not self._has_network:
            return super().__reduce_ex__(protocol)
        own = self.architecture.network
        arguments = self.architecture.to_facts(), policy_tensors(self), own.source if own else None
        return _restore_policy, arguments

    def __repr__(self) -> str:
        if not self._has_network:
            return super().__repr__()
        kinds = [k for k in ("network", "convolutions", "lstm") if getattr(self.architecture, k)]
        extras = f" with {' and '.join(kinds)}" if kinds else ""
        return f"<Policy {'x'.join(map(str, self.architecture.widths))}{extras}>"


def _batch_of_one(member: Any) -> Any:
    """One observation or mask, as a Gymnasium vector environment of one would give it."""
    if isinstance(member, Mapping):
        return {key: _batch_of_one(part) for key, part in member.items()}
    if isinstance(member, tuple):
        return tuple(map(_batch_of_one, member))
    return np.asarray(member)[None]


def observations_like(space: Observations, policy: Policy, *, resumes: bool) -> Observations:
    """An environment's `space`, set to be read as `policy` reads it, so that it acts as it did.

    A run that `resumes` has a mask only if the policy had. Any other keeps the environment's.
    """
    trained = policy.architecture.observations
    if resumes and isinstance(trained, Masked):
        space = replace(trained, whole=unmasked(space))
    elif resumes:
        space = unmasked(space)
    elif isinstance(space, Masked) and MASK_KEY in getattr(seen(trained), "keys", ()):
        space = replace(space, is_input=True)
    # The normaliser has no place for a part that is only a mask.
    hidden = slice(0, 0)
    if isinstance(whole := unmasked(trained), Composite) and seen(trained).size < whole.size:
        hidden = list(spans(whole))[whole.keys.index(MASK_KEY)][1]
    is_divided = (policy.observation_mean == 0) & np.isclose(policy.observation_scale, PIXEL_SCALE)
    is_divided = np.insert(is_divided, hidden.start, [False] * (hidden.stop - hidden.start))

    def is_rescaled(image: Image, span: slice) -> bool:
        return bool(is_divided[span].all())

    return with_images(shifted(space, origin_of(trained)), is_rescaled)


def policy_tensors(policy: Policy, prefix: str = "policy") -> Tensors:
    """A policy's numbers, by their names in a checkpoint."""
    tensors = {
        "observation_mean": policy.observation_mean,
        "observation_scale": policy.observation_scale,
        "action_std": policy.action_std,
        **policy.architecture.tensors(policy.parameters),
        **policy._further_tensors(),
    }
    return {f"{prefix}.{name}": tensor for name, tensor in tensors.items() if tensor is not None}


def policy_from(architecture: Architecture, tensors: Tensors, prefix: str = "policy") -> Policy:
    """The policy whose numbers `policy_tensors` gave."""
    parameters = np.empty(architecture.parameter_count, np.float32)
    for name, view in architecture.tensors(parameters).items():
        view[...] = tensors[f"{prefix}.{name}"]
    mean, scale = tensors[f"{prefix}.observation_mean"], tensors[f"{prefix}.observation_scale"]
    return Policy(architecture, parameters, mean, scale, tensors.get(f"{prefix}.action_std"))


def _restore_policy(facts: Mapping[str, Any], tensors: Tensors, network: object) -> Policy:
    """Unpickle a policy from a checkpoint's form of it, and the user's own network if it has one.

    Pickles name only this function, as `roving.rl._restore_policy`, so keep that name and these
    arguments. Everything else is free to move.
    """
    return policy_from(Architecture.from_facts(facts).with_network(network), tensors)


_restore_policy.__module__ = "roving.rl"
