"""A policy as an ONNX graph, from a batch of raw observations to actions."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

import roving
from roving._errors import UsageError
from roving.rl._network import LRELU_SLOPE, Architecture
from roving.rl._policy import Policy
from roving.rl._spaces import (
    Actions,
    BinnedActions,
    BoxActions,
    BoxObservations,
    Composite,
    Discrete,
    MultiBinary,
    MultiDiscrete,
    Observations,
    spans,
)

OUTPUT = "action"

# Old enough for the runtimes of 2022. Left alone, onnx writes versions that none can read yet.
_OPSET, _IR_VERSION = 17, 8
_ACTIVATIONS: dict[str, tuple[str, dict[str, float]]] = {
    "tanh": ("Tanh", {}),
    "relu": ("Relu", {}),
    "lrelu": ("LeakyRelu", {"alpha": LRELU_SLOPE}),
    "elu": ("Elu", {}),
}

Leaf = BoxObservations | Discrete | MultiDiscrete


class Port(NamedTuple):
    """An input or the output. Its shape is that of one member of the batch."""

    name: str
    dtype: str
    shape: tuple[int, ...]


def inputs_of(space: Observations) -> list[tuple[Port, Leaf]]:
    """In the order of the network's inputs."""
    found: dict[str, tuple[Port, Leaf]] = {}
    for name, leaf in _leaves(space, "observation"):
        while name in found:  # A key may have a dot in it.
            name += "_"
        dtype = "float32" if isinstance(leaf, BoxObservations) else "int64"
        found[name] = Port(name, dtype, getattr(leaf, "shape", ())), leaf
    return list(found.values())


def output_of(space: Actions) -> Port:
    match space:
        case Discrete():
            return Port(OUTPUT, "int64", ())
        case MultiBinary():
            return Port(OUTPUT, "int8", space.shape)
        case BinnedActions():
            return output_of(space.box)
    return Port(OUTPUT, space.dtype, space.shape)


def to_onnx(policy: Policy, facts: dict[str, str]) -> bytes:
    architecture, graph = policy._architecture, _Graph()
    if not isinstance(architecture, Architecture):
        raise UsageError(f"Only an MLP can be exported, and this is {policy}. Use rl.load_policy.")
    inputs, output = inputs_of(architecture.observations), output_of(architecture.actions)

    x = graph.add("Concat", *(_encode(graph, port.name, leaf) for port, leaf in inputs), axis=1)
    x = graph.add("Mul", graph.add("Sub", x, policy._mean), policy._scale)
    if (clip := architecture.observation_clip) is not None:
        x = graph.add("Clip", x, np.float32(-clip), np.float32(clip))
    for depth, (weight, bias) in enumerate(architecture.layers(policy._parameters)):
        if depth:
            operator, attributes = _ACTIVATIONS[architecture.activation]
            x = graph.add(operator, x, **attributes)
        x = graph.add("Gemm", x, weight, *([] if bias is None else [bias]), transB=1)
    x = graph.cast(
        graph.reshape(_decode(graph, x, architecture.actions), output.shape), output.dtype
    )
    graph.nodes.append(helper.make_node("Identity", [x], [OUTPUT]))

    ports = [_describe(port) for port, _ in inputs], [_describe(output)]
    model = helper.make_model(
        helper.make_graph(graph.nodes, "policy", *ports, graph.constants),
        opset_imports=[helper.make_opsetid("", _OPSET)],
        ir_version=_IR_VERSION,
        producer_name="roving",
        producer_version=roving.__version__,
    )
    helper.set_model_props(model, facts)
    onnx.checker.check_model(model, full_check=True)
    return bytes(model.SerializeToString())


class _Graph:
    def __init__(self) -> None:
        self.nodes: list[Any] = []
        self.constants: list[Any] = []

    def add(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        """Each input is the name of a value, or a constant. Returns the name of the result."""
        names = [each if isinstance(each, str) else self._constant(each) for each in inputs]
        result = f"{operator.lower()}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, names, [result], **attributes))
        return result

    def reshape(self, x: str, shape: tuple[int, ...]) -> str:
        return self.add("Reshape", x, _integers([-1, *shape]))

    def cast(self, x: str, dtype: str) -> str:
        return self.add("Cast", x, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def _constant(self, value: Any) -> str:
        name = f"constant_{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.array(value), name))
        return name


def _leaves(space: Observations, name: str) -> Iterator[tuple[str, Leaf]]:
    if isinstance(space, Composite):
        for key, part in zip(space.keys, space.parts, strict=True):
            yield from _leaves(part, f"{name}.{key}")
    else:
        yield name, space


def _encode(graph: _Graph, x: str, space: Leaf) -> str:
    if isinstance(space, BoxObservations):
        return graph.reshape(x, (space.size,))
    # One-hot: repeat each choice once for each of its values, and compare.
    parts = (space,) if isinstance(space, Discrete) else space.parts
    columns = [index for index, part in enumerate(parts) for _ in range(part.size)]
    values = [part.start + offset for part in parts for offset in range(part.size)]
    repeated = graph.add("Gather", graph.reshape(x, (len(parts),)), _integers(columns), axis=1)
    return graph.cast(graph.add("Equal", repeated, _integers(values)), "float32")


def _decode(graph: _Graph, x: str, space: Actions) -> str:
    """As `_spaces.decoder` does, with a row for each member of the batch."""
    match space:
        case Discrete():
            return graph.add("Add", graph.add("ArgMax", x, axis=1), _integers(space.start))
        case MultiDiscrete():
            choices = []
            for part, (_, span) in zip(space.parts, spans(space), strict=True):
                bounds = map(_integers, ([span.start], [span.stop], [1]))
                choices.append(_decode(graph, graph.add("Slice", x, *bounds), part))
            return graph.add("Concat", *choices, axis=1)
        case MultiBinary():
            return graph.add("Greater", x, np.float32(0))
        case BinnedActions():
            values = space.values()
            best = graph.add("ArgMax", graph.reshape(x, values.shape), axis=2, keepdims=0)
            places = graph.add("Add", best, _integers(range(0, values.size, len(space.bins))))
            return _decode(graph, graph.add("Gather", values.ravel(), places), space.box)
        case BoxActions():
            if np.dtype(space.dtype).kind != "f":
                x = graph.add("Round", x)
            dtype = "float32" if space.dtype == "float32" else "float64"
            x = graph.add("Max", graph.cast(x, dtype), np.array(space.low, dtype))
            return graph.add("Min", x, np.array(space.high, dtype))


def _integers(values: Any) -> Any:
    return np.array(values, np.int64)


def _describe(port: Port) -> Any:
    dtype = helper.np_dtype_to_tensor_dtype(np.dtype(port.dtype))
    return helper.make_tensor_value_info(port.name, dtype, ["batch", *port.shape])
