"""Writing a policy as ONNX, once onnxruntime has been seen to act as the policy does."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnxruntime
from numpy.typing import NDArray

from roving._errors import RovingError
from roving.rl._policy.files import SavedPolicy, load_saved
from roving.rl._policy.policy import Policy
from roving.rl._policy.spaces import (
    Actions,
    BinnedActions,
    BoxObservations,
    Composite,
    Discrete,
    Observations,
    ScaledActions,
    Vector,
    origin_of,
)
from roving.rl._viz.onnx import OUTPUT, Leaf, Port, inputs_of, memory_of, output_of, to_onnx
from roving.rl._viz.out_files import out_path, replacing

notices = logging.getLogger("roving.rl")

CHECKED_OBSERVATIONS = 256
_TOLERANCE = 1e-3
# Sums in another order can break a near tie between two choices the other way.
_TIES_ALLOWED = 2


class Export(NamedTuple):
    path: Path
    saved: SavedPolicy
    inputs: list[Port]
    output: Port


def write_model(run: str, out: str) -> Export:
    path = out_path("--to", out, (".onnx",))
    saved = load_saved(run)
    facts = {"environment": saved.rules.environment, "iteration": str(saved.iteration)}
    model = to_onnx(saved.policy, facts)
    check(model, saved.policy)
    with replacing(path) as partial:
        partial.write_bytes(model)
    if saved.rules.wrappers:
        notices.warning("The run's wrappers are not in the model. Put them around its environment.")
    architecture = saved.policy.architecture
    inputs = [port for port, _ in inputs_of(architecture.observations)]
    inputs += filter(None, [memory_of(saved.policy)])
    return Export(path, saved, inputs, output_of(architecture.actions))


def check(model: bytes, policy: Policy) -> None:
    """On made-up observations, so that the environment need not be installed."""
    space, rng = policy.architecture.observations, np.random.default_rng(0)
    feed, start = {}, 0
    for port, leaf in inputs_of(space):
        span = slice(start, start := start + leaf.size)
        values = _sample(leaf, policy.observation_mean[span], policy.observation_scale[span], rng)
        feed[port.name] = values.reshape(-1, *port.shape).astype(port.dtype)
    actions = []
    for row in zip(*feed.values(), strict=True):
        policy.reset()
        actions.append(policy.act(_assemble(space, iter(row))))
    expected = np.array(actions, np.float64)
    if memory := memory_of(policy):
        feed[memory.name] = np.zeros((CHECKED_OBSERVATIONS, *memory.shape), memory.dtype)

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
    """A Box is judged by its outputs, or any action would pass in a narrow or a distant one."""
    box = space.box if isinstance(space, BinnedActions) else space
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
    parts = (leaf,) if isinstance(leaf, Discrete) else leaf.parts
    choices = [part.start + rng.integers(part.size, size=CHECKED_OBSERVATIONS) for part in parts]
    return np.stack(choices, axis=1)


def _assemble(space: Observations, leaves: Iterator[Any]) -> Any:
    if not isinstance(space, Composite):
        return next(leaves)
    return {key: _assemble(part, leaves) for key, part in zip(space.keys, space.parts, strict=True)}
