"""A policy's layers as the nodes of an ONNX graph, from normalised observations to outputs."""

from typing import Any

import numpy as np
from onnx import helper, numpy_helper

from roving.rl._deep import DeepArchitecture, Weights
from roving.rl._network import LRELU_SLOPE
from roving.rl._policy import Policy

MEMORY, NEXT_MEMORY = "memory", "next_memory"

_ACTIVATIONS: dict[str, tuple[str, dict[str, float]]] = {
    "tanh": ("Tanh", {}),
    "relu": ("Relu", {}),
    "lrelu": ("LeakyRelu", {"alpha": LRELU_SLOPE}),
    "elu": ("Elu", {}),
}


class Graph:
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
        return self.add("Reshape", x, integers([-1, *shape]))

    def cast(self, x: str, dtype: str) -> str:
        return self.add("Cast", x, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def columns(self, x: str, start: int, stop: int) -> str:
        return self.add("Slice", x, *map(integers, ([start], [stop], [1])))

    def name(self, x: str, name: str) -> None:
        self.nodes.append(helper.make_node("Identity", [x], [name]))

    def _constant(self, value: Any) -> str:
        name = f"constant_{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.array(value), name))
        return name


def integers(values: Any) -> Any:
    return np.array(values, np.int64)


def add_layers(graph: Graph, x: str, policy: Policy) -> str:
    architecture = policy._architecture
    weights = architecture.tensors(policy._parameters)
    if isinstance(architecture, DeepArchitecture) and architecture.convolutions:
        x = _look(graph, x, architecture, weights)
    for index in range(len(architecture.hidden)):
        x = _activate(graph, _dense(graph, x, weights, f"layers.{index}"), architecture.activation)
    if size := architecture.lstm:
        x = _remember(graph, x, size, weights)
    return _dense(graph, x, weights, f"layers.{len(architecture.hidden)}")


def _dense(graph: Graph, x: str, weights: Weights, name: str) -> str:
    bias = [weights[f"{name}.bias"]] if f"{name}.bias" in weights else []
    return graph.add("Gemm", x, weights[f"{name}.weight"], *bias, transB=1)


def _activate(graph: Graph, x: str, activation: str) -> str:
    operator, attributes = _ACTIVATIONS[activation]
    return graph.add(operator, x, **attributes)


def _look(graph: Graph, x: str, architecture: DeepArchitecture, weights: Weights) -> str:
    """ONNX has the channels first, and the policy's next layer expects them last."""
    height, width, channels = architecture.pictures[0]
    if architecture.channels_first:
        x = graph.reshape(x, (channels, height, width))
    else:
        x = graph.add("Transpose", graph.reshape(x, (height, width, channels)), perm=[0, 3, 1, 2])
    for index, each in enumerate(architecture.convolutions):
        weight, bias = (weights[f"convolutions.{index}.{part}"] for part in ("weight", "bias"))
        x = graph.add("Conv", x, weight.transpose(0, 3, 1, 2), bias, strides=[each.stride] * 2)
        x = _activate(graph, x, architecture.activation)
    return graph.add("Flatten", graph.add("Transpose", x, perm=[0, 2, 3, 1]))


def _remember(graph: Graph, x: str, size: int, weights: Weights) -> str:
    last, cell = graph.columns(MEMORY, 0, size), graph.columns(MEMORY, size, 2 * size)
    gates = _dense(graph, graph.add("Concat", x, last, axis=1), weights, "lstm")
    write, keep, read, new = (
        graph.add(operator, graph.columns(gates, index * size, (index + 1) * size))
        for index, operator in enumerate(["Sigmoid"] * 3 + ["Tanh"])
    )
    cell = graph.add("Add", graph.add("Mul", keep, cell), graph.add("Mul", write, new))
    output = graph.add("Mul", read, graph.add("Tanh", cell))
    graph.name(graph.add("Concat", output, cell, axis=1), NEXT_MEMORY)
    return output
