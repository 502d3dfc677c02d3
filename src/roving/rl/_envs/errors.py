"""How the failures of the user's environments and modules are put into words."""

import importlib
import traceback
from types import ModuleType
from typing import Any

import numpy as np

from roving.settings import SettingError


class BadEnvOutput(Exception):
    """Describe the environment's output, as the rest of a sentence that begins "It gave"."""

    @classmethod
    def reward(cls, reward: Any) -> "BadEnvOutput":
        return cls(f"a reward of {'NaN' if np.isnan(reward) else reward}")

    @classmethod
    def observation(cls) -> "BadEnvOutput":
        return cls("an observation with NaN or infinity")


def import_for(setting: str, module: str, purpose: str) -> ModuleType:
    """Import a module that a setting names, or raise `SettingError`."""
    try:
        return importlib.import_module(module)
    except (Exception, SystemExit) as error:
        cause = error if isinstance(error, ModuleNotFoundError) else summarise(error)
        raise SettingError(
            setting,
            f"Could not import {module!r} for {purpose}: {cause}. "
            "Check that Python can import it from this folder.",
        ) from error


def summarise(error: BaseException) -> str:
    """An exception on one line, with the place that raised it."""
    place = traceback.extract_tb(error.__traceback__)[-1]
    message = " ".join(str(error).split()).rstrip(".")
    return f"{type(error).__name__}: {message} ({place.filename}, line {place.lineno})"
