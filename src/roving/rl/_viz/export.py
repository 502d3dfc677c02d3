"""`roving export`: a policy as an ONNX graph, from a batch of raw observations to actions.

The graph restates `_policy.layers` and `_policy.spaces` in ONNX's operators. It is written only
once onnxruntime has been seen to act as the policy does.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnxruntime
from numpy.typing import NDArray
from onnx import helper, numpy_helper

import roving
from roving import RovingError, UsageError
from roving.rl._math.arrays import FORBIDDEN, Vector
from roving.rl._policy.flat import decoder, encode
from roving.rl._policy.layers import LRELU_SLOPE, Architecture, ImageLayers, Weights
from roving.rl._policy.policy import Policy
from roving.rl._policy.spaces import (
    MASK_KEY,
    Actions,
    BinnedActions,
    BoxActions,
    BoxObservations,
    Composite,
    Discrete,
    Masked,
    MultiBinary,
    MultiDiscrete,
    Observations,
    ScaledActions,
    ShiftedObservations,
    SquashedActions,
    assembled,
    choice_spans,
    origin_of,
    seen,
    spans,
)
from roving.rl._policy_files import SavedPolicy, load_saved, policy_for
from roving.rl._viz import out_path
from roving.runs import notice, replacing

Leaf = BoxObservations | Discrete | MultiDiscrete

OUTPUT, STATE, NEXT_STATE = "action", "memory", "next_memory"
CHECKED_OBSERVATIONS = 256
_TOLERANCE = 1e-3
# Sums in another order can break a near tie between two choices the other way.
_TIES_ALLOWED = 2
# Old enough for the runtimes of 2022. Left alone, onnx writes versions that none can read yet.
_OPSET, _IR_VERSION = 17, 8
_ACTIVATIONS: dict[str, tuple[str, dict[str, float]]] = {
    "tanh": ("Tanh", {}),
    "relu": ("Relu", {}),
    "lrelu": ("LeakyRelu", {"alpha": LRELU_SLOPE}),
    "elu": ("Elu", {}),
}


class Graph:
    """The nodes and constants of an ONNX graph that is being built."""

    def __init__(self) -> None:
        self.nodes: list[Any] = []
        self.constants: list[Any] = []

    def add(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        """Add a node, and return its result's name. Each input is a value's name or a constant."""
        names = [each if isinstance(each, str) else self._constant(each) for each in inputs]
        result = f"{operator.lower()}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, names, [result], result, **attributes))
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
    """Add the nodes from normalised observations to the outputs."""
    architecture = policy.architecture
    weights = architecture.tensors(policy.parameters)
    if architecture.convolutions:
        x = _with_image_features(graph, x, architecture, weights)
    for index in range(len(architecture.hidden)):
        x = _activate(graph, _dense(graph, x, weights, f"layers.{index}"), architecture.activation)
    if size := architecture.lstm:
        x = _lstm(graph, x, size, weights)
    return _dense(graph, x, weights, f"layers.{len(architecture.hidden)}")


def _dense(graph: Graph, x: str, weights: Weights, name: str) -> str:
    bias = [weights[f"{name}.bias"]] if f"{name}.bias" in weights else []
    return graph.add("Gemm", x, weights[f"{name}.weight"], *bias, transB=1)


def _activate(graph: Graph, x: str, activation: str) -> str:
    operator, attributes = _ACTIVATIONS[activation]
    return graph.add(operator, x, **attributes)


def _with_image_features(graph: Graph, x: str, architecture: Architecture, weights: Weights) -> str:
    parts, start = [], 0
    for image in architecture.images:
        if start < image.span.start:
            parts.append(graph.columns(x, start, image.span.start))
        pixels, start = graph.columns(x, image.span.start, image.span.stop), image.span.stop
        parts.append(_convolutions(graph, pixels, image, weights, architecture.activation))
    if start < (size := seen(architecture.observations).size):
        parts.append(graph.columns(x, start, size))
    return graph.add("Concat", *parts, axis=1)


def _convolutions(
    graph: Graph, x: str, image: ImageLayers, weights: Weights, activation: str
) -> str:
    """Add the convolutions. ONNX has the channels first, and the next layer expects them last."""
    height, width, channels = image.shapes[0]
    if image.channels_first:
        x = graph.reshape(x, (channels, height, width))
    else:
        x = graph.add("Transpose", graph.reshape(x, (height, width, channels)), perm=[0, 3, 1, 2])
    for index, each in enumerate(image.convolutions):
        weight, bias = (weights[f"{image.name(index)}.{part}"] for part in ("weight", "bias"))
        x = graph.add("Conv", x, weight.transpose(0, 3, 1, 2), bias, strides=[each.stride] * 2)
        x = _activate(graph, x, activation)
    return graph.add("Flatten", graph.add("Transpose", x, perm=[0, 2, 3, 1]))


def _lstm(graph: Graph, x: str, size: int, weights: Weights) -> str:
    last, cell = graph.columns(STATE, 0, size), graph.columns(STATE, size, 2 * size)
    gates = _dense(graph, graph.add("Concat", x, last, axis=1), weights, "lstm")
    write, keep, read, new = (
        graph.add(operator, graph.columns(gates, index * size, (index + 1) * size))
        for index, operator in enumerate(["Sigmoid"] * 3 + ["Tanh"])
    )
    cell = graph.add("Add", graph.add("Mul", keep, cell), graph.add("Mul", write, new))
    output = graph.add("Mul", read, graph.add("Tanh", cell))
    graph.name(graph.add("Concat", output, cell, axis=1), NEXT_STATE)
    return output


class Port(NamedTuple):
    """An input or output of the model. Its shape is that of one member of the batch."""

    name: str
    dtype: str
    shape: tuple[int, ...]


def inputs_of(space: Observations) -> list[tuple[Port, Leaf]]:
    """The model's inputs for a space, in the order of the network's inputs."""
    found: dict[str, tuple[Port, Leaf]] = {}
    for name, leaf in _leaves(space, "observation"):
        while name in found:  # A key may have a dot in it.
            name += "_"
        dtype = "float32" if isinstance(leaf, BoxObservations) else "int64"
        dtype = "float64" if isinstance(leaf, ShiftedObservations) else dtype
        found[name] = Port(name, dtype, leaf.shape), leaf
    return list(found.values())


def output_of(space: Actions) -> Port:
    match space:
        case Discrete():
            return Port(OUTPUT, "int64", ())
        case MultiBinary():
            return Port(OUTPUT, "int8", space.shape)
        case BinnedActions() | SquashedActions():
            return output_of(space.box)
    return Port(OUTPUT, space.dtype, space.shape)


def all_inputs(architecture: Architecture) -> list[Port]:
    """The inputs for the observation, and then any for an action mask and an LSTM's state."""
    space = architecture.observations
    ports = [port for port, _ in inputs_of(space)]
    if isinstance(space, Masked):
        ports.append(Port(MASK_KEY, "bool", (space.mask_size,)))
    if architecture.state_size:
        ports.append(Port(STATE, "float32", (architecture.state_size,)))
    return ports


def to_onnx(policy: Policy, facts: dict[str, str]) -> bytes:
    """The serialised model, with `facts` as its metadata."""
    architecture, graph = policy.architecture, Graph()
    if own := architecture.network:
        raise UsageError(
            f"The network {own.name} is Python code, which ONNX cannot hold. Play the policy with "
            "rl.load_policy, or `roving serve --policy`."
        )
    space = architecture.observations
    inputs, output = inputs_of(space), output_of(architecture.actions)

    x = graph.add("Concat", *(_encode(graph, port.name, leaf) for port, leaf in inputs), axis=1)
    size = seen(space).size
    mean, scale = policy.observation_mean[:size], policy.observation_scale[:size]
    x = graph.add("Mul", graph.add("Sub", x, mean), scale)
    if (clip := architecture.observation_clip) is not None:
        x = graph.add("Clip", x, np.float32(-clip), np.float32(clip))
    x = add_layers(graph, x, policy)
    if isinstance(space, Masked):
        x = _forbid(graph, x, space)
    x = _decode(graph, x, architecture.actions)
    graph.name(graph.cast(graph.reshape(x, output.shape), output.dtype), OUTPUT)

    outputs = [output]
    if architecture.state_size:
        outputs.append(Port(NEXT_STATE, "float32", (architecture.state_size,)))
    ports = list(map(_describe, all_inputs(architecture))), list(map(_describe, outputs))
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


def _leaves(space: Observations, name: str) -> Iterator[tuple[str, Leaf]]:
    if isinstance(space, Masked):
        yield from _leaves(space.seen, name)
    elif isinstance(space, Composite):
        for key, part in zip(space.keys, space.parts, strict=True):
            yield from _leaves(part, f"{name}.{key}")
    else:
        yield name, space


def _encode(graph: Graph, x: str, space: Leaf) -> str:
    if isinstance(space, ShiftedObservations):
        x = graph.add("Sub", graph.reshape(x, (space.size,)), np.array(space.origin))
        return graph.cast(x, "float32")
    if isinstance(space, BoxObservations):
        return graph.reshape(x, (space.size,))
    # One-hot: repeat each choice once for each of its values, and compare.
    parts = space.parts
    columns = [index for index, part in enumerate(parts) for _ in range(part.size)]
    values = [part.start + offset for part in parts for offset in range(part.size)]
    repeated = graph.add("Gather", graph.reshape(x, (len(parts),)), integers(columns), axis=1)
    return graph.cast(graph.add("Equal", repeated, integers(values)), "float32")


def _forbid(graph: Graph, x: str, space: Masked) -> str:
    """Add what `masks.forbid` does, for masks that allow something."""
    forbidden = np.float32(FORBIDDEN)
    if not isinstance(space.actions, MultiBinary):
        return graph.add("Where", MASK_KEY, x, forbidden)
    zero, one = (
        graph.add("Gather", MASK_KEY, integers(range(value, space.mask_size, 2)), axis=1)
        for value in (0, 1)
    )
    return graph.add("Where", one, graph.add("Where", zero, x, -forbidden), forbidden)


def _decode(graph: Graph, x: str, space: Actions) -> str:
    """Add what `flat.decoder` does, with a row for each member of the batch."""
    match space:
        case Discrete():
            return graph.add("Add", graph.add("ArgMax", x, axis=1), integers(space.start))
        case MultiDiscrete():
            choices = []
            for part, (_, span) in zip(space.parts, spans(space), strict=True):
                choices.append(_decode(graph, graph.columns(x, span.start, span.stop), part))
            return graph.add("Concat", *choices, axis=1)
        case MultiBinary():
            return graph.add("Greater", x, np.float32(0))
        case BinnedActions():
            values = space.values()
            best = graph.add("ArgMax", graph.reshape(x, values.shape), axis=2, keepdims=0)
            places = graph.add("Add", best, integers(range(0, values.size, len(space.bins))))
            return _decode(graph, graph.add("Gather", values.ravel(), places), space.box)
        case SquashedActions():
            means = graph.columns(x, 0, space.size)
            return _decode(graph, graph.add("Tanh", means), space.unit_box)
        case BoxActions():
            dtype = "float32" if space.dtype == "float32" else "float64"
            if isinstance(space, ScaledActions):
                dtype, (centre, scale) = "float64", space.centre_and_scale()
                x = graph.add("Add", graph.add("Mul", graph.cast(x, dtype), scale), centre)
            if np.dtype(space.dtype).kind != "f":
                x = graph.add("Round", x)
            x = graph.add("Max", graph.cast(x, dtype), np.array(space.low, dtype))
            return graph.add("Min", x, np.array(space.high, dtype))


def _describe(port: Port) -> Any:
    dtype = helper.np_dtype_to_tensor_dtype(np.dtype(port.dtype))
    return helper.make_tensor_value_info(port.name, dtype, ["batch", *port.shape])


class Export(NamedTuple):
    path: Path
    saved: SavedPolicy
    inputs: list[Port]
    output: Port


def write_model(run: str, out: str) -> Export:
    """Export a run's best policy to the file `out`."""
    path = out_path("--to", out, (".onnx",))
    saved = load_saved(run)
    policy = policy_for(saved.policy, agent=None)
    facts = {"environment": saved.env_spec.environment, "iteration": str(saved.iteration)}
    check(model := to_onnx(policy, facts), policy)
    with replacing(path) as partial:
        partial.write_bytes(model)
    if saved.env_spec.wrappers:
        notice("The run's wrappers are not in the model. Put them around its environment.")
    architecture = policy.architecture
    return Export(path, saved, all_inputs(architecture), output_of(architecture.actions))


def check(model: bytes, policy: Policy) -> None:
    """Raise unless onnxruntime acts as the policy does.

    The observations are made up, so that the environment need not be installed.
    """
    space, rng = policy.architecture.observations, np.random.default_rng(0)
    feed, start = {}, 0
    for port, leaf in inputs_of(space):
        span = slice(start, start := start + leaf.size)
        values = _sample(leaf, policy.observation_mean[span], policy.observation_scale[span], rng)
        feed[port.name] = values.reshape(-1, *port.shape).astype(port.dtype)
    rows, inputs = np.empty((CHECKED_OBSERVATIONS, space.size), np.float32), seen(space)
    for row, *parts in zip(rows, *feed.values(), strict=True):
        encode(inputs, assembled(inputs, iter(parts)), row[: inputs.size])
    if isinstance(space, Masked):
        feed[MASK_KEY] = rows[:, inputs.size :] = _sample_masks(space, rng)
    states = np.zeros((CHECKED_OBSERVATIONS, policy.architecture.state_size), np.float32)
    decode = decoder(policy.architecture.actions)
    expected = np.array([decode(row) for row in policy.forward(rows, states)[0]], np.float64)
    if states.size:
        feed[STATE] = states

    options = onnxruntime.SessionOptions()
    # By default it pins a thread to each core, and complains where it may not, as in a job.
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    actual = session.run([OUTPUT], feed)[0].astype(np.float64)

    differs = _differ(actual, expected, policy.architecture.actions)
    if (count := differs.sum(axis=0).max()) > _TIES_ALLOWED:
        raise RovingError(
            f"Nothing was written: onnxruntime {onnxruntime.__version__} acts unlike the policy "
            f"on {count} of {CHECKED_OBSERVATIONS} observations, giving {actual[differs][0]:g} "
            f"for {expected[differs][0]:g}. Try another version of onnxruntime, or play the "
            "policy with rl.load_policy."
        )


def _differ(actual: NDArray[Any], expected: NDArray[Any], space: Actions) -> NDArray[np.bool_]:
    """Mark the actions that differ.

    A scaled box is judged by its outputs, or a narrow one would always pass.
    """
    box = space.box if isinstance(space, BinnedActions) else space
    box = box.unit_box if isinstance(box, SquashedActions) else box
    if not isinstance(box, ScaledActions):
        return np.asarray(~np.isclose(actual, expected, rtol=_TOLERANCE, atol=_TOLERANCE))
    centre, scale = (numbers.reshape(box.shape) for numbers in box.centre_and_scale())
    slack = _TOLERANCE * (scale + np.abs(expected - centre))
    if np.dtype(box.dtype).kind == "f":
        slack = slack + np.abs(np.spacing(expected.astype(box.dtype)))
    return np.asarray(~(np.abs(actual - expected) <= slack))


def _sample(leaf: Leaf, mean: Vector, scale: Vector, rng: np.random.Generator) -> NDArray[Any]:
    if isinstance(leaf, BoxObservations):
        # From near the mean, where actions are not clipped, to far, where observations are.
        reach = np.geomspace(0.01, 10, CHECKED_OBSERVATIONS)[:, None]
        noise = reach * rng.standard_normal((CHECKED_OBSERVATIONS, leaf.size))
        return np.asarray(origin_of(leaf) + mean + noise / np.where(scale > 0, scale, 1))
    choices = [p.start + rng.integers(p.size, size=CHECKED_OBSERVATIONS) for p in leaf.parts]
    return np.stack(choices, axis=1)


def _sample_masks(space: Masked, rng: np.random.Generator) -> NDArray[np.bool_]:
    allowed = rng.random((CHECKED_OBSERVATIONS, space.mask_size)) < 0.5
    for span in choice_spans(space.actions):
        allowed[range(len(allowed)), rng.integers(span.start, span.stop, len(allowed))] = True
    return allowed
