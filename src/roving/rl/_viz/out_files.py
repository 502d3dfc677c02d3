"""The plots, videos and models that a user asks for: each is whole, or is not there."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from roving._errors import RovingError, UsageError
from roving._runner import disk
from roving._runs.files import as_path


def out_path(option: str, given: object, suffixes: Sequence[str]) -> Path:
    """The path that an option names, which must end in one of `suffixes`."""
    path = as_path(option, given)
    if path.suffix.lower() not in suffixes or os.path.isdir(path):
        raise UsageError(
            f"{option} cannot be {str(given)!r}. Name a file that ends in {' or '.join(suffixes)}."
        )
    return path


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Give a hidden file to write, which takes the place of `path` if all goes well."""
    partial = path.absolute().with_name(f".{os.urandom(4).hex()}.roving-partial{path.suffix}")
    target = path.absolute()  # An environment may change the working folder.
    is_only_copy = False
    try:
        try:
            partial.parent.mkdir(parents=True, exist_ok=True)
            partial.touch()
        except OSError as error:
            raise UsageError(_refusal(path, error, "Choose another place.")) from error
        try:
            yield partial
            disk.rename(str(partial), str(target))
        except disk.RenameFailed as error:
            is_only_copy = True
            raise RovingError(_refusal(path, error, "Close whatever has it open.")) from error
        except OSError as error:
            advice = "Make room, or choose another place."
            raise RovingError(_refusal(path, error, advice)) from error
    finally:
        if not is_only_copy:
            with suppress(OSError):
                partial.unlink()


def _refusal(path: Path, error: OSError, advice: str) -> str:
    return f"Could not write {path}: {error.strerror or error}. {advice}"
