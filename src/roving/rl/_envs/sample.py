"""A sample of an environment's first observations, and the space that suits them."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from roving.rl._math.moments import Moments
from roving.rl._policy.flat import encode
from roving.rl._policy.spaces import BoxObservations, Composite, Observations, shifted, with_images

# This many deviations from 0, float32 has only some 40 values to a deviation.
_FAR = 2**18
# Bytes that all stay below this are labels or counts, and would be next to nothing over 255.
_DARKEST_IMAGE = 32


class Sample:
    """The statistics of the observations so far, as flat rows."""

    def __init__(self, size: int) -> None:
        self.moments = Moments.empty(size)
        self.first = np.zeros(size)
        self.is_wide = np.zeros(size, bool)
        """Whether each number came in a type with more digits than float32."""
        self.largest = np.zeros(size)

    def add(self, space: Observations, observation: Any) -> NDArray[np.float64]:
        row: Any = np.empty(space.size)
        encode(space, observation, row)
        if np.isfinite(row).all():
            if not self.moments.samples:
                self.first = row
            self.is_wide |= _is_wide(space, observation)
            self.moments = self.moments.merge(Moments.of(row[None]))
            self.largest = np.maximum(self.largest, row)
        return np.asarray(row)

    def fit(self, space: Observations, is_image: bool, min_std: float) -> tuple[Observations, bool]:
        """The space that suits observations like these, and whether they still count as images."""
        std = np.sqrt(self.moments.squared_deviations / max(self.moments.samples, 1))
        is_far = self.is_wide & (np.abs(self.first) > _FAR * np.maximum(std, min_std))
        space = shifted(space, np.where(is_far, self.first, 0))
        space = with_images(
            space, lambda image, span: image.is_rescaled and not self._is_dark(span)
        )
        return space, is_image and not self._is_dark(slice(None))

    def _is_dark(self, span: slice) -> bool:
        return bool(0 < self.largest[span].max() < _DARKEST_IMAGE)


def _is_wide(space: Observations, observation: Any) -> NDArray[np.bool_]:
    if isinstance(space, Composite):
        parts = zip(space.parts, space.keys, strict=True)
        return np.concatenate([np.zeros(0, bool), *(_is_wide(p, observation[k]) for p, k in parts)])
    is_box = isinstance(space, BoxObservations)
    return np.full(
        space.size, is_box and not np.can_cast(np.asarray(observation).dtype, np.float32)
    )
