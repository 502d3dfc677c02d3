"""One line in place of an ImportError when an extra is missing."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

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


def require_extra(extra: str, *packages: str) -> None:
    """Refuses before any work is done, and without the wait for an import."""
    for package in packages:
        if find_spec(package) is None:
            raise MissingExtra(package, extra)
