"""Observations into a network's flat inputs, and its flat outputs into actions."""

from collections.abc import Callable
from typing import Any

import numpy as np

from roving.rl._math.arrays import Array, Vector
from roving.rl._policy.spaces import (
    LOG_STD_BOUNDS,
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
    choice_spans,
    images_in,
    is_plain_box,
    spans,
)

Decoder = Callable[[Vector], Any]


def encode(space: Observations, observation: Any, out: Vector) -> None:
    """Write `observation` into `out`: boxes flat, choices one-hot, and parts end to end."""
    match space:
        case ShiftedObservations():
            out[:] = np.asarray(observation, np.float64).reshape(space.size) - space.origin
        case BoxObservations():
            out[:] = np.asarray(observation).reshape(space.size)
        case Discrete():
            index = int(observation) - space.start
            if not 0 <= index < space.size:
                raise ValueError(f"observation {observation} is outside {space}")
            out.fill(0)
            out[index] = 1
        case MultiDiscrete():
            choices = np.asarray(observation).reshape(len(space.parts))
            for (part, span), choice in zip(spans(space), choices, strict=True):
                encode(part, choice, out[span])
        case Composite():
            for (part, span), key in zip(spans(space), space.keys, strict=True):
                encode(part, _part(observation, key), out[span])
        case Masked():
            observation, out[-space.mask_size :] = observation
            encode(space.seen, observation, out[: -space.mask_size])


@np.errstate(over="ignore")  # The caller refuses what is not finite.
def encode_batch(space: Observations, batch: Any) -> Vector:
    """Flat rows for a list of observations, or for a batch in the form that Gymnasium gives."""
    if isinstance(space, Composite):
        columns = []
        for part, key in zip(space.parts, space.keys, strict=True):
            values = (
                [_part(o, key) for o in batch] if isinstance(batch, list) else _part(batch, key)
            )
            if part.size:
                columns.append(encode_batch(part, values))
        return np.concatenate(columns, axis=1)
    batch = np.asarray(batch)
    if not batch.ndim or not len(batch) or batch.shape[1:] != space.shape:
        raise ValueError(f"it has shape {batch.shape}, and each row must have {space.shape}")
    if is_plain_box(space):
        return np.array(batch, np.float32).reshape(len(batch), space.size)
    flat = batch.reshape(len(batch), -1)
    if isinstance(space, ShiftedObservations):
        return np.asarray(flat.astype(np.float64) - space.origin, np.float32)
    assert isinstance(space, Discrete | MultiDiscrete), "A mask is no part of a batch."
    sizes, starts = np.array([(part.size, part.start) for part in space.parts]).T
    indices = flat - starts
    if not (fits := (indices >= 0) & (indices < sizes)).all():
        row, column = np.argwhere(~fits)[0]
        raise ValueError(f"observation {flat[row, column]} is outside {space.parts[column]}")
    rows = np.zeros((len(batch), space.size), np.float32)
    np.put_along_axis(rows, indices.astype(np.intp) + sizes.cumsum() - sizes, 1, axis=1)
    return rows


def _part(observation: Any, key: str | int) -> Any:
    try:
        return observation[key]
    except (LookupError, TypeError):
        raise ValueError(f"the observation has no part {key!r}") from None


def packed(space: Observations, rows: Array) -> Array:
    """Flat rows as rollouts keep them, which is as they are unless some part is an image.

    Then they are bytes: one for each pixel, and four for each other number.
    """
    runs = _runs(space)
    if not runs:
        return rows
    parts = [
        rows[..., span].astype(np.uint8 if is_image else np.float32, order="C").view(np.uint8)
        for is_image, span in runs
    ]
    return np.concatenate(parts, axis=-1)


def unpacked(space: Observations, rows: Array) -> Array:
    """Undo `packed`, for NumPy or JAX. Other rows are returned as they are."""
    if rows.shape[-1] == space.size:
        return rows
    parts, stop = [], 0
    for is_image, span in _runs(space):
        start, stop = stop, stop + (span.stop - span.start) * (1 if is_image else 4)
        part = rows[..., start:stop]
        parts.append(part.astype(np.float32) if is_image else part.view(np.float32))
    return rows.__array_namespace__().concatenate(parts, axis=-1)


def _runs(space: Observations) -> list[tuple[bool, slice]]:
    """Cut a row into its images and what lies between them. With no image, there are no runs."""
    runs, start = [], 0
    for _, span in images_in(space):
        runs += [(False, slice(start, span.start)), (True, span)]
        start = span.stop
    if runs:
        runs.append((False, slice(start, space.size)))
    return [(is_image, span) for is_image, span in runs if span.stop > span.start]


def decoder(space: Actions) -> Decoder:
    """A function from a network's outputs to the best action, as a new member of the space."""
    if isinstance(space, Discrete):
        start = space.start
        return lambda outputs: start + int(outputs.argmax())
    return batch_decoder(space)


def batch_decoder(space: Actions) -> Decoder:
    """A function from rows of outputs to an array of their best actions. It takes one row too."""
    match space:
        case Discrete(start=0):
            return lambda outputs: outputs.argmax(-1)
        case Discrete(start=start):
            return lambda outputs: outputs.argmax(axis=-1) + start
        case MultiDiscrete(shape=shape, dtype=dtype):
            places, starts = choice_spans(space), np.array([part.start for part in space.parts])

            def to_choices(outputs: Vector) -> Any:
                best = np.array([outputs[..., span].argmax(axis=-1) for span in places]).T + starts
                return best.astype(dtype, order="C").reshape(outputs.shape[:-1] + shape)

            return to_choices
        case MultiBinary(shape=shape):
            return lambda outputs: (outputs > 0).astype(np.int8).reshape(outputs.shape[:-1] + shape)
        case BinnedActions():
            choose, to_box = bin_chooser(space), decoder(space.box)
            return lambda outputs: to_box(choose(outputs))
        case SquashedActions(size=size):
            to_box = _box_decoder(space.unit_box)
            return lambda outputs: to_box(np.tanh(outputs[..., :size]))
        case BoxActions():
            return _box_decoder(space)


def sampler(space: Actions, rng: np.random.Generator, std: float | Vector) -> Decoder:
    """Make a `decoder` that adds Gaussian noise of `std`, or draws choices by their odds."""
    if isinstance(space, BinnedActions):
        choose, to_box = bin_chooser(space), sampler(space.box, rng, std)
        return lambda outputs: to_box(choose(outputs))
    decode, size = decoder(space), space.size
    if isinstance(space, SquashedActions):  # It has deviations of its own.
        return lambda outputs: decode(
            rng.normal(outputs[:size], np.exp(outputs[size:].clip(*LOG_STD_BOUNDS))).astype("f4")
        )
    if isinstance(space, BoxActions):
        return lambda outputs: decode(np.add(outputs, rng.normal(0, std, size), outputs))
    # The best of the outputs plus this noise is a sample from their sigmoid or softmax.
    draw = rng.logistic if isinstance(space, MultiBinary) else rng.gumbel
    return lambda outputs: decode(np.add(outputs, draw(size=size), outputs))


def output_std(space: Actions, std: float) -> float | Vector:
    """Convert a deviation from the units of the actions to those of the outputs."""
    box = space.box if isinstance(space, BinnedActions) else space
    return (std / np.array(box.scale)).astype(np.float32) if isinstance(box, ScaledActions) else std


def bin_chooser(space: BinnedActions) -> Callable[[Vector], Vector]:
    """A function from outputs, or rows of them, to the value of each number's best bin."""
    values, numbers = space.values(), np.arange(space.box.size)
    return lambda outputs: values[
        numbers, outputs.reshape(*outputs.shape[:-1], *values.shape).argmax(axis=-1)
    ]


def _box_decoder(space: BoxActions) -> Decoder:
    """The `decoder` of a box, which takes rows of outputs too. fmax maps even NaN into the box."""
    shape, dtype, fmin, fmax = space.shape, np.dtype(space.dtype), np.fmin, np.fmax
    is_scaled, (centre, scale) = isinstance(space, ScaledActions), space.centre_and_scale()
    if dtype == np.float32 and len(shape) == 1 and not is_scaled:
        low, high = np.array(space.low, dtype), np.array(space.high, dtype)
        return lambda outputs: fmin(fmax(outputs, low), high)
    low, high = np.array(space.low), np.array(space.high)

    def to_any_box(outputs: Vector) -> Any:
        values = centre + scale * outputs if is_scaled else outputs
        values = values if dtype.kind == "f" else np.rint(values)
        return fmin(fmax(values, low), high).astype(dtype).reshape((*outputs.shape[:-1], *shape))

    return to_any_box
