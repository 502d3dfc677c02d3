"""Trace the user's PyTorch module into the steps that traced.py runs, or refuse it by name.

The steps are then tried against the module itself, in their outputs and their gradients. So a
module that they would not carry faithfully is refused, whatever the cause.
"""

import copy
import inspect
import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import gymnasium
import jax
import numpy as np
import torch
from torch import nn
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node

from roving import UsageError
from roving.rl._policy.spaces import Composite, Discrete, Image, MultiDiscrete, Observations, spans
from roving.rl._policy.traced import (
    CONSTANT,
    FROZEN,
    INPUT,
    OF_PYTHON,
    WEIGHT,
    JaxOperations,
    Operations,
    Step,
)

PREFIX = "network."
"""The start of the names of the module's weights. The rest is their name in its `state_dict`."""

# These say where a tensor is kept, and do not change its numbers.
_OF_PLACEMENT = "device", "layout", "pin_memory", "memory_format", "non_blocking"
_ADVICE = {
    ("dropout", "bernoulli", "rand"): "A policy's noise is Roving's to draw. Remove it, as with "
    "dropout=0, or put that layer in eval mode.",
    ("batch_norm",): "An action must not depend on the rest of its batch. Use nn.GroupNorm or "
    "nn.LayerNorm, or put that layer in eval mode to freeze its statistics.",
    ("lstm", "gru", "rnn"): "For memory, use the setting lstm.",
}
_OTHERWISE = "Write it with other operations, or train it with your own loop on rl.Collector."
_TOLERANCE = 1e-3
_MOST_WHOLE_NUMBERS = 100_000


class TracedModule:
    """The user's module, traced. It stays in the driver: a copy that is sent elsewhere is None."""

    def __init__(self, name: str, given: Any, space: Observations, is_image: bool) -> None:
        self._name, self._given, self._space, self._is_image = name, given, space, is_image
        takes = space.shape or (1,) if _is_box(space) else (space.size,)
        self._example = torch.randn(5, *takes, generator=torch.Generator().manual_seed(0))
        self._values: dict[str, np.ndarray[Any, Any]] = {}
        self._learnt: dict[str, torch.Tensor] = {}
        self.steps: list[Step] = []
        module = self._make(seed=0)
        with self._refusing("could not be traced", "It must not branch on its input's values."):
            batch = ({0: torch.export.Dim.DYNAMIC},)
            program = torch.export.export(module, (self._example,), dynamic_shapes=batch)
            program = program.run_decompositions()
        self._read(program, module)
        self.shapes = {key: values.shape for key, values in self._values.items()}
        self.features = self._try_against(module)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()

    def initial_weights(self, seed: int) -> dict[str, Any]:
        """The weights of a new module, or those that it has if it was given as an object."""
        own = _tensors(self._make(seed))
        return {k: own[k].detach().numpy() if k in own else v for k, v in self._values.items()}

    def _make(self, seed: int) -> nn.Module:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            with self._refusing("could not be built"):
                made = self._build()
            if not isinstance(made, nn.Module):
                raise UsageError(
                    f"Network {self._name} gave a {type(made).__name__}. Return a torch.nn.Module."
                )
            module = _OnRows(made.cpu(), self._space)
            for key, tensor in _tensors(module).items():
                if tensor.is_floating_point() and tensor.dtype != torch.float32:
                    raise UsageError(
                        f"Network {self._name} has {key} of {tensor.dtype}. Make it float32."
                    )
            # This also gives lazy layers their weights.
            with self._refusing(
                f"failed on a batch of shape {_shapes(self._space, self._example)}"
            ):
                features = module(self._example)
        if not isinstance(features, torch.Tensor) or features.shape[:1] != self._example.shape[:1]:
            gave = tuple(features.shape) if torch.is_tensor(features) else type(features).__name__
            raise UsageError(
                f"Network {self._name} gave {gave} for a batch of {len(self._example)}. Return one "
                "tensor with a row of features for each. Roving adds the policy's and the value's "
                "heads."
            )
        return module

    def _build(self) -> object:
        if isinstance(self._given, nn.Module):
            return copy.deepcopy(self._given)
        if not inspect.signature(self._given).parameters:
            return self._given()
        return self._given(_for_gymnasium(self._space, self._is_image))

    @contextmanager
    def _refusing(self, problem: str, advice: str = "") -> Iterator[None]:
        try:
            with warnings.catch_warnings(action="ignore", category=FutureWarning):
                yield
        except UsageError:
            raise
        except Exception as error:
            cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
            message = f"Network {self._name} {problem}: {cause.rstrip('.')}. {advice}"
            raise UsageError(message.strip()) from error

    def _read(self, program: torch.export.ExportedProgram, module: nn.Module) -> None:
        """Turn the graph into steps, leaving out its assertions and all that only they need."""
        sources = {spec.arg.name: spec for spec in program.graph_signature.input_specs}
        *changed, result = program.graph.output_node().args[0]
        needed, waiting = set[Node](), [result, *changed]
        while waiting:
            if (node := waiting.pop()) not in needed:
                needed.add(node)
                waiting += node.all_input_nodes
        tensors = {**program.constants, **_tensors(module)}
        names = {id(tensor): name for name, tensor in reversed(tensors.items())}
        numbers: dict[Node, int] = {}
        for node in program.graph.nodes:
            if (spec := sources.get(node.name)) and spec.kind is not InputKind.USER_INPUT:
                tensor = tensors[str(spec.target)]
                # Layers that share a weight have one name for it.
                step = self._source(names[id(tensor)], tensor, spec.kind is InputKind.PARAMETER)
            elif node in needed:
                step = Step(INPUT, [], {}) if spec else self._operation(node, numbers)
            if node in needed:
                numbers[node] = len(self.steps)
                self.steps.append(step)
        for output in program.graph_signature.output_specs:
            if output.kind is OutputKind.BUFFER_MUTATION:
                raise UsageError(
                    f"Network {self._name} changes {str(output.target).removeprefix(PREFIX)} as it "
                    "runs, and each actor has a copy of its own. For memory, use the setting lstm."
                )
        self.steps.append(Step("alias.default", [{"step": numbers[result]}], {}))

    def _source(self, name: str, tensor: torch.Tensor, is_parameter: bool) -> Step:
        name = name if name.startswith(PREFIX) else f"{PREFIX}constants.{name.replace('.', '_')}"
        if tensor.is_floating_point() and tensor.isfinite().all():
            self._values[name] = tensor.detach().float().numpy()
            if not (is_parameter and tensor.requires_grad):
                return Step(FROZEN, [name], {})
            self._learnt[name] = tensor
            return Step(WEIGHT, [name], {})
        if tensor.numel() > _MOST_WHOLE_NUMBERS:
            raise UsageError(
                f"Network {self._name} has {name} of {tensor.numel():,} numbers that are not "
                f"finite floats, and a checkpoint holds {_MOST_WHOLE_NUMBERS:,} at most."
            )
        return Step(CONSTANT, [_as_json(tensor.tolist(), {}), _as_json(tensor.dtype, {})], {})

    def _operation(self, node: Node, numbers: dict[Node, int]) -> Step:
        name = str(node.target).removeprefix("aten.")
        if inspect.isbuiltin(node.target):
            name = f"operator.{node.target.__name__}"
        try:
            if name not in OF_PYTHON:
                Operations().find(name)
        except UsageError:
            path, kind = [("", ""), *node.meta.get("nn_module_stack", {}).values()][-1]
            layer = f" in {path.removeprefix(PREFIX)} ({kind.rpartition('.')[2]})"
            hints = [text for words, text in _ADVICE.items() if any(w in name for w in words)]
            raise UsageError(
                f"Network {self._name} uses {name}{layer if path.startswith(PREFIX) else ''}, "
                f"which Roving cannot carry. {hints[0] if hints else _OTHERWISE}"
            ) from None
        keywords = {
            k: _as_json(v, numbers) for k, v in node.kwargs.items() if k not in _OF_PLACEMENT
        }
        return Step(name, _as_json(node.args, numbers), keywords)

    def _try_against(self, module: nn.Module) -> int:
        """Refuse the steps unless they do what the module does. Returns the features' width."""
        x, theirs = self._example.numpy(), module(self._example.clone())
        with self._refusing("has a form of an operation that Roving cannot carry", _OTHERWISE):
            run = Operations().program(self.steps)
            with np.errstate(all="ignore"):
                ours, alone = run(self._values, x), run(self._values, x[:1])
        if not _agree(ours, theirs.detach().numpy()):
            raise UsageError(
                f"Network {self._name} gives other numbers once it is traced, or numbers that are "
                f"not finite. {_OTHERWISE}"
            )
        if not _agree(alone, ours[:1]):
            raise UsageError(
                f"Network {self._name} gives a row features that depend on the rest of its batch. "
                "Make each row's depend on that row alone."
            )
        if self._learnt:
            self._try_gradients(theirs)
        return math.prod(theirs.shape[1:])

    def _try_gradients(self, theirs: torch.Tensor) -> None:
        direction = torch.randn(theirs.shape, generator=torch.Generator().manual_seed(1))
        run, x = JaxOperations().program(self.steps), self._example.numpy()

        def loss(weights: dict[str, Any]) -> Any:
            return (run(weights, x) * direction.numpy()).sum()

        with (
            self._refusing("cannot be differentiated", _OTHERWISE),
            jax.default_matmul_precision("highest"),
        ):
            ours = jax.jit(jax.grad(loss))(self._values)
            tensors = list(self._learnt.values())
            wanted = torch.autograd.grad(theirs, tensors, direction, materialize_grads=True)
        largest = max(float(gradient.abs().max()) for gradient in wanted)
        for name, gradient in zip(self._learnt, wanted, strict=True):
            if not _agree(np.asarray(ours[name]), gradient.numpy(), largest):
                raise UsageError(
                    f"Network {self._name} has a gradient for {name.removeprefix(PREFIX)} that "
                    "tracing loses, as with detach(), torch.no_grad() or a backward() of your own. "
                    "To freeze a layer, use requires_grad_(False)."
                )


class _OnRows(nn.Module):  # type: ignore[misc]
    """Gives the user's module the parts of flat rows, in a dict or a tuple as in the space."""

    def __init__(self, network: nn.Module, space: Observations) -> None:
        super().__init__()
        self.network, self._space = network, space

    def forward(self, x: torch.Tensor) -> Any:
        return self.network(_parts(self._space, x) if isinstance(self._space, Composite) else x)


def _parts(space: Observations, rows: torch.Tensor) -> Any:
    if isinstance(space, Composite):
        return space.member([_parts(part, rows[:, span]) for part, span in spans(space)])
    return rows.reshape(-1, *space.shape or [1]) if _is_box(space) else rows


def _shapes(space: Observations, rows: torch.Tensor) -> Any:
    """The shape of what the module is given, in a dict or a tuple as `_parts` has it."""
    if isinstance(space, Composite):
        return space.member([_shapes(part, rows[:, span]) for part, span in spans(space)])
    return tuple(_parts(space, rows).shape)


def _is_box(space: Observations) -> bool:
    return not isinstance(space, Composite | Discrete | MultiDiscrete)


def _for_gymnasium(space: Observations, is_image: bool) -> gymnasium.Space[Any]:
    """Describe what the module is given. An image keeps its type, by which libraries know it."""
    spaces = gymnasium.spaces
    if isinstance(space, Composite):
        parts = space.member([_for_gymnasium(part, False) for part in space.parts])
        return spaces.Tuple(parts) if isinstance(parts, tuple) else spaces.Dict([*parts.items()])
    if isinstance(space, Discrete):
        return spaces.Discrete(space.size)
    if isinstance(space, MultiDiscrete):
        return spaces.MultiDiscrete([part.size for part in space.parts])
    if is_image or (isinstance(space, Image) and space.is_rescaled):
        return spaces.Box(0, 255, space.shape, np.uint8)
    return spaces.Box(-np.inf, np.inf, space.shape or (1,))


def _tensors(module: nn.Module) -> dict[str, torch.Tensor]:
    parameters = module.named_parameters(remove_duplicate=False)
    return dict([*parameters, *module.named_buffers(remove_duplicate=False)])


def _as_json(value: Any, numbers: dict[Node, int]) -> Any:
    if isinstance(value, Node):
        return {"step": numbers[value]}
    if isinstance(value, list | tuple):
        return [_as_json(each, numbers) for each in value]
    if isinstance(value, torch.dtype):
        return {"dtype": str(value).removeprefix("torch.")}
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    return value


def _agree(ours: Any, theirs: Any, scale: float | None = None) -> bool:
    scale = float(np.abs(theirs).max(initial=0)) if scale is None else scale
    error = _TOLERANCE * scale + 1e-6
    return np.shape(ours) == theirs.shape and bool((np.abs(ours - theirs) <= error).all())
