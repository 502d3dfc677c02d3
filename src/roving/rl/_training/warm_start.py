"""What `init_from` means for the normaliser, whichever algorithm goes on from the policy."""

from typing import Any

import numpy as np

from roving._messages import notice
from roving.rl._math.moments import Moments

# The statistics count as this many observations, so that the first iteration cannot upset them.
_SAMPLES = 100_000


def as_moments(mean: Any, std: Any) -> Moments:
    return Moments(_SAMPLES, mean.astype(np.float64), np.square(std, dtype=np.float64) * _SAMPLES)


def warn_of_min_std(path: str, moments: Moments, min_std: float) -> None:
    std = np.sqrt(moments.squared_deviations / moments.samples)
    if (least := std[std > 0].min(initial=np.inf)) < 0.999 * min_std:
        _warn_of_change(path, f"observation_min_std={least:.3g}")


def warn_of_clip(path: str, theirs: float | None, ours: float | None) -> None:
    if theirs != ours:
        _warn_of_change(path, f"observation_clip={str(theirs).lower()}")


def _warn_of_change(path: str, remedy: str) -> None:
    notice(
        f"The policy in {path} will act differently here. To keep it as it was trained, set "
        f"{remedy}."
    )
