"""One line in place of an ImportError when the `rl` extra is missing."""

from collections.abc import Iterator
from contextlib import contextmanager

from roving._errors import MissingExtra

_PACKAGES = {
    "PIL",
    "gymnasium",
    "imageio",
    "matplotlib",
    "mujoco",
    "numpy",
    "safetensors",
    "threadpoolctl",
}


@contextmanager
def needs_rl_extra() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        package = (error.name or "").partition(".")[0]
        if package not in _PACKAGES:
            raise
        raise MissingExtra(package, "rl") from None
