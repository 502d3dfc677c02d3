"""The normaliser of a gradient learner, which treats the images in a Dict apart from the rest."""

import numpy as np

from roving.rl._math.arrays import Array, Vector
from roving.rl._math.moments import Moments
from roving.rl._policy.flat import unpacked
from roving.rl._policy.spaces import Observations, images_in

PIXEL_SCALE = np.float32(1) / np.float32(255)


def moments_of(space: Observations, rows: Array) -> Moments:
    """The moments of flat observations, packed or not. Pixels that are only rescaled get zeros."""
    pixels = pixels_of(space)
    if not pixels.any():
        return Moments.of(unpacked(space, rows))
    moments = Moments.empty(space.size)._replace(samples=len(rows))
    # In blocks, since pixels as floats take four times the memory.
    blocks = np.array_split(rows, -(-len(rows) // 64))
    rest = Moments.of(np.concatenate([unpacked(space, block)[:, ~pixels] for block in blocks]))
    moments.mean[~pixels], moments.squared_deviations[~pixels] = rest[1:]
    return moments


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
