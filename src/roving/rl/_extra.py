"""Tell which extra a training needs, and name it in place of an ImportError."""

from collections.abc import Iterator
from contextlib import contextmanager

from roving._errors import MissingExtra as MissingExtra
from roving._errors import require_extra as require_extra

GYMNAX = "gymnax:"
PETTINGZOO = "pettingzoo:"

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
def needs_rl_extra(*others: str) -> Iterator[None]:
    """Turn the failed import of one of the `rl` extra's packages into `MissingExtra`.

    The message also names the extras `others`, which will be needed next, so that one install is
    enough.
    """
    try:
        yield
    except ModuleNotFoundError as error:
        package = (error.name or "").partition(".")[0]
        if package not in _PACKAGES:
            raise
        raise MissingExtra(package, "rl", *others) from None


def is_atari(source: object) -> bool:
    return isinstance(source, str) and source.rpartition(":")[2].startswith("ALE/")


def is_gymnax(source: object) -> bool:
    return isinstance(source, str) and source.startswith(GYMNAX)


def is_pettingzoo(source: object) -> bool:
    return isinstance(source, str) and source.startswith(PETTINGZOO)


def is_hdf5(path: str) -> bool:
    return path.lower().endswith((".h5", ".hdf5"))
