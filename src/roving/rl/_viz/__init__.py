"""Plots, videos, a window and ONNX models, which are made from a run."""

import os
from collections.abc import Sequence
from pathlib import Path

from roving import UsageError
from roving.runs import as_path


def out_path(option: str, given: object, suffixes: Sequence[str]) -> Path:
    """Return the path that an option names, which must end in one of `suffixes`."""
    path = as_path(option, given)
    if path.suffix.lower() not in suffixes or os.path.isdir(path):
        raise UsageError(
            f"{option} cannot be {str(given)!r}. Name a file that ends in {' or '.join(suffixes)}."
        )
    return path
