"""The normaliser of a gradient learner, which treats the images in a Dict apart from the rest."""

from collections.abc import Callable

import numpy as np

from roving.rl._math.arrays import Array, Vector
from roving.rl._math.moments import Moments
from roving.rl._policy.flat import unpacked
from roving.rl._policy.spaces import Observations, images_in

PIXEL_SCALE = np.float32(1) / np.float32(255)

# A wild number is this many spreads away from the others, and so far beyond `observation_clip`.
_WILD_SPREADS = 100


def moments_of(
    space: Observations, rows: Array, of: Callable[[Array], Moments] = Moments.of
) -> Moments:
    """The moments of flat observations, packed or not. Pixels that are only rescaled get zeros."""
    pixels = pixels_of(space)
    if not pixels.any():
        return of(unpacked(space, rows))
    moments = Moments.empty(space.size)._replace(samples=len(rows))
    # In blocks, since pixels as floats take four times the memory.
    blocks = np.array_split(rows, -(-len(rows) // 64))
    rest = of(np.concatenate([unpacked(space, block)[:, ~pixels] for block in blocks]))
    moments.mean[~pixels], moments.squared_deviations[~pixels] = rest[1:]
    return moments


def tame_moments_of(space: Observations, rows: Array, known: Moments) -> Moments:
    """`moments_of`, in which a wild number counts as the nearest usual one.

    In each column, all but the highest and lowest hundredth are usual. Their spread is their range,
    or the `known` deviation if that is more. With no spread there is nothing to judge by.
    """
    deviations = np.sqrt(known.squared_deviations / max(known.samples, 1))[~pixels_of(space)]
    ends = max(len(rows) // 100, 1) if len(rows) > 3 else 0

    def of(numbers: Array) -> Moments:
        low, high = np.sort(numbers, axis=0)[[ends, -1 - ends]].astype(np.float64)
        spread, usual = np.maximum(high - low, deviations), numbers.clip(low, high)
        is_wild = (abs(numbers - usual) > _WILD_SPREADS * spread) & (spread > 0)
        return Moments.of(np.where(is_wild, usual, numbers))

    return moments_of(space, rows, of)


def normaliser(space: Observations, moments: Moments, min_std: float) -> tuple[Vector, Vector]:
    """`Moments.normaliser`, but for images, which are divided by 255."""
    (mean, scale), pixels = moments.normaliser(min_std), pixels_of(space)
    mean[pixels], scale[pixels] = 0, PIXEL_SCALE
    return mean, scale


def pixels_of(space: Observations) -> Array:
    """Mark the numbers of a flat row that are only rescaled, and so need no statistics."""
    pixels = np.zeros(space.size, bool)
    for image, span in images_in(space):
        pixels[span] = image.is_rescaled
    return pixels
