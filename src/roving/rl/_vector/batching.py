"""Every environment's observation as one."""

from collections.abc import Sequence
from typing import Any

from gymnasium import Space
from gymnasium.vector.utils import concatenate, create_empty_array

from roving import RovingError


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
