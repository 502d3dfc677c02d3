"""Writing files so that a crash, or a full disk, leaves the old content or the new."""

import errno
import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from roving._errors import RovingError, UsageError
from roving._standalone import disk

FORMAT = 1
PARTIAL = re.compile(r"\.(.+)\.[0-9a-f]{8}\.roving-partial")

notices = logging.getLogger("roving.runs")

_OUT_OF_ROOM = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG}


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn the system's refusal to write `path` into an error with a next step."""
    try:
        yield
    except OSError as error:
        failure = f"Could not write {path}: {error.strerror or error}."
        if isinstance(error, disk.RenameFailed):
            raise RovingError(
                f"{failure} Close whatever has the file open, then run the same command again."
            ) from error
        if error.errno in _OUT_OF_ROOM:
            raise RovingError(
                f"{failure} Make room, then run the same command to resume from the last "
                "checkpoint."
            ) from error
        raise UsageError(f"{failure} Choose a folder that you can write with --out.") from error


def write_whole(path: Path, content: bytes) -> None:
    """Replace `path` in one step, and return once the disk has it."""
    with writing(path):
        disk.write_whole(str(path), content)
    _sync_folder(path.parent)


def matching(folder: Path, pattern: re.Pattern[str]) -> list[Path]:
    """The entries of `folder` whose whole name matches, in order of name."""
    try:
        names = os.listdir(folder)
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise unreadable(folder, error) from error
    return [folder / name for name in sorted(names) if pattern.fullmatch(name)]


def unreadable(path: Path, error: OSError) -> UsageError:
    return UsageError(f"Could not read {path}: {error.strerror}. Check the path and who owns it.")


def refuse_newer_format(path: Path, version: object) -> None:
    if isinstance(version, int) and version > FORMAT:
        raise UsageError(
            f"{path} has format {version}, and this release of Roving reads up to {FORMAT}. "
            "Open it with the newer release that wrote it."
        )


def _sync_folder(folder: Path) -> None:
    # This makes a rename survive a power cut. Some network file systems refuse it.
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
