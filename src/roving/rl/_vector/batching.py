"""Every environment's observation, or info, as one."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.vector.utils import concatenate, create_empty_array

from roving import RovingError
from roving.rl._vector.slot import Info

_NUMBERS = frozenset({bool, int, float, np.int32, np.int64, np.float32, np.float64})


def batch(space: Space[Any], observations: Sequence[Any], out: Any) -> Any:
    try:
        return concatenate(space, observations, out)
    except Exception:
        for index, observation in enumerate(observations):
            room: Any = create_empty_array(space, 1)
            try:
                concatenate(space, [observation], room)
            except Exception as error:
                raise RovingError(
                    f"Environment {index} gave an observation that does not fit {space}: {error}"
                ) from error
        raise


def plain_infos(infos: Sequence[Info]) -> Info | None:
    """What Gymnasium would merge `infos` into, if all have the same keys and hold only numbers.

    That is the usual case, and its way of adding one value at a time slows a step by a tenth.
    """
    if len(set(map(tuple, infos))) > 1:
        return None
    merged: Info = {}
    for key in infos[0]:
        values = [info[key] for info in infos]
        kind, *other_kinds = set(map(type, values))
        is_special = key == "final_obs" or str(key).startswith("_")
        if is_special or other_kinds or kind not in _NUMBERS:
            return None
        merged[key], merged[f"_{key}"] = np.array(values, kind), np.ones(len(infos), bool)
    return merged
