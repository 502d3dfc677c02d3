"""A policy as a PyTorch module. It runs the one forward pass of layers.py, on tensors."""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from roving import UsageError
from roving.rl._policy import traced
from roving.rl._policy.flat import batch_decoder
from roving.rl._policy.layers import Architecture, ArrayBackend, Layers, Weights
from roving.rl._policy.own_network import OwnNetwork
from roving.rl._policy.spaces import (
    MASK_KEY,
    Composite,
    Discrete,
    Masked,
    MultiDiscrete,
    Observations,
    ShiftedObservations,
    seen,
)


class TorchPolicy(nn.Module):  # type: ignore[misc]
    """A copy of a policy, whose weights are parameters under their names in a checkpoint.

    Those of your own network are under `network`, as its `state_dict` has them.
    """

    observation_mean: Tensor
    observation_scale: Tensor

    def __init__(
        self, architecture: Architecture, weights: Weights, mean: Any, scale: Any, action_std: Any
    ) -> None:
        super().__init__()
        own = architecture.network
        if own and not own.steps:
            raise UsageError(f"The network {own.name} is written in JAX, which PyTorch cannot run.")
        self.architecture = architecture.with_network(None)
        frozen = own.frozen if own else ()
        for name, values in weights.items():
            self._add(name, nn.Parameter(torch.tensor(values), requires_grad=name not in frozen))
        self.register_buffer("observation_mean", torch.tensor(mean))
        self.register_buffer("observation_scale", torch.tensor(scale))
        self.register_buffer("action_std", None if action_std is None else torch.tensor(action_std))

    def _add(self, name: str, parameter: nn.Parameter) -> None:
        *path, last = name.split(".")
        holder: nn.Module = self
        for part in path:
            if not hasattr(holder, part):
                holder.add_module(part, nn.Module())
            holder = holder.get_submodule(part)
        holder.register_parameter(last, parameter)

    def forward(
        self, observations: Any, mask: Tensor | None = None, state: Tensor | None = None
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Map a batch of raw observations to the logits or means that `act_batch` computes.

        Args:
            observations: Tensors, in the form of a Gymnasium vector environment's batch.
            mask: A flat row of allowed actions for each, if the policy was trained with masks that
                are not among its observations.
            state: With an LSTM, what the last call returned, or None as episodes begin.

        Returns:
            The outputs, or with an LSTM the outputs and the next state.
        """
        architecture, device = self.architecture, self.observation_mean.device
        space = architecture.observations
        rows = _encode(seen(space), observations, device)
        if isinstance(space, Masked):
            if mask is None and space.source != "observation":
                raise UsageError("The policy was trained with action masks. Pass mask=.")
            given = torch.as_tensor(observations[MASK_KEY] if mask is None else mask)
            rows = torch.cat([rows, given.to(rows).reshape(-1, space.mask_size)], dim=1)
        elif mask is not None:
            raise UsageError("The policy was trained without action masks. Drop mask.")
        if state is None:
            state = rows.new_zeros(rows.shape[0], architecture.state_size)
        layers = Layers(architecture, _TORCH)
        x = layers.normalise(rows, self.observation_mean, self.observation_scale)
        outputs, state = layers.outputs(dict(self.named_parameters()), x, state)
        return (outputs, state) if architecture.lstm else outputs

    def actions(self, outputs: Tensor) -> Tensor:
        """Return the best action for each row of outputs, as the environment takes it."""
        decode = batch_decoder(self.architecture.actions)
        return torch.as_tensor(np.asarray(decode(outputs.detach().cpu().numpy())))


def _encode(space: Observations, batch: Any, device: torch.device) -> Tensor:
    """Do what `encode_batch` does, so that gradients reach the observations."""
    if isinstance(space, Composite):
        pairs = zip(space.keys, space.parts, strict=True)
        return torch.cat([_encode(part, batch[key], device) for key, part in pairs], dim=1)
    x = torch.as_tensor(batch, device=device)
    if isinstance(space, Discrete | MultiDiscrete):
        choices = x.long().reshape(-1, len(space.parts)).unbind(dim=1)
        each = zip(space.parts, choices, strict=True)
        hot = [nn.functional.one_hot(chosen - part.start, part.size) for part, chosen in each]
        return torch.cat(hot, dim=1).float()
    x = x.reshape(-1, space.size)
    if isinstance(space, ShiftedObservations):
        x = x.double() - torch.tensor(space.origin, dtype=torch.float64, device=device)
    return x.float()


def _convolve(images: Tensor, weight: Tensor, stride: int) -> Tensor:
    x = nn.functional.conv2d(images.movedim(3, 1), weight.movedim(3, 1), None, stride)
    return x.movedim(1, 3)


def _apply(network: OwnNetwork, weights: Weights, x: Tensor) -> Any:
    find = partial(_operation, device=x.device)
    return traced.Program(network.steps, find, partial(getattr, torch))(weights, x)


def _operation(operation: str, device: torch.device) -> Callable[..., Any]:
    traced.Operations().find(operation)  # A checkpoint must not be able to call just anything.
    if operation == traced.FROZEN:
        return lambda weight: weight
    if operation == traced.CONSTANT:
        return lambda values, dtype: torch.tensor(values, dtype=dtype, device=device)
    name, _, overload = operation.partition(".")
    function: Callable[..., Any] = getattr(getattr(torch.ops.aten, name), overload)
    if name == "view":  # The layout in memory may not be what it was in the trace.
        function = torch.reshape
    makes_tensor = name in ("full", "arange", "scalar_tensor")
    return partial(function, device=device) if makes_tensor else function


_TORCH = ArrayBackend(
    SimpleNamespace(
        minimum=lambda x, bound: torch.clamp(x, max=bound),
        maximum=lambda x, bound: torch.clamp(x, min=bound),
        **{k: getattr(torch, k) for k in ("concatenate", "expm1", "moveaxis", "tanh", "where")},
    ),
    nn.functional.linear,
    _convolve,
    _apply,
)
