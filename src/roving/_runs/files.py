"""The files of runs: writing them safely, and finding them by a run's name.

A file is written so that a crash, or a full disk, leaves either the old content or the new.
"""

import errno
import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from roving._errors import RovingError, UsageError, unknown
from roving._runner import disk
from roving._variables import BUNDLE, POINT, RUN_DIR

FORMAT = 1
PARTIAL = re.compile(r"\.(.+)\.[0-9a-f]{8}\.roving-partial")

notices = logging.getLogger("roving.runs")

RUNS = Path("runs")
_RUN_NAME = re.compile(r"\w[\w.-]{0,199}")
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
    """List the entries of `folder` whose whole name matches, in order of name."""
    try:
        names = os.listdir(folder)
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise unreadable(folder, error) from error
    return [folder / name for name in sorted(names) if pattern.fullmatch(name)]


def content_of(path: Path, if_missing: bytes = b"") -> bytes:
    """Read a file that may not be there. Raises `UsageError` if it is there and cannot be read."""
    try:
        return path.read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        return if_missing
    except OSError as error:
        raise unreadable(path, error) from error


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


# Runs' names, and the paths that they stand for.


def refuse_as_name(name: str) -> None:
    """Raise `UsageError` unless `name` can name a run."""
    if not isinstance(name, str) or not _RUN_NAME.fullmatch(name):
        raise UsageError(
            f"{name!r} cannot name a run: use letters, digits, '.', '_' and '-', "
            f"as in {safe_name(str(name))!r}. To give a path, use --out."
        )


def folder_for(name: str, out: str | os.PathLike[str] | None) -> Path:
    """Return a run's folder: `out` if that is given, or else `runs/NAME`.

    Raises:
        UsageError: `name` cannot name a run, or `out` is not a path.
    """
    refuse_as_name(name)
    return _runs_folder() / name if out is None else as_path("out", out)


def _runs_folder() -> Path:
    """Return the folder that holds named runs: `runs`, or in some jobs the job's own run folder.

    A job's copy of the working folder ends with the job, and a sweep's runs may share theirs.
    """
    has_own = RUN_DIR in os.environ and (BUNDLE in os.environ or POINT in os.environ)
    return Path(os.environ[RUN_DIR]) if has_own else RUNS


def as_path(what: str, given: object) -> Path:
    """Read the argument named `what` as a path, with `~` expanded, or raise `UsageError`."""
    # An empty path is usually a shell variable that was never set.
    if not isinstance(given, str | os.PathLike) or given == "":
        raise UsageError(f"{what} cannot be {given!r}. Give a path.")
    return Path(os.path.expanduser(given))


def safe_name(text: str) -> str:
    """Turn any text into a name that a run can have."""
    return re.sub(r"[^\w.-]+", "-", text).strip(".-")[:200] or "run"


def find(run: str | os.PathLike[str]) -> Path:
    """Return the path that the user means by a run's name, a folder or a file."""
    given = as_path("run", run)
    places = given, _runs_folder() / given, RUNS / given
    if found := [path for path in places if os.path.exists(path)]:
        # A run often shares its name with the package that holds its environment.
        return next(filter(_can_be_read, found), found[0])
    nearby = [str(path) for path in matching(given.parent, _RUN_NAME) if _can_be_read(path)]
    nearby += [path.name for path in matching(RUNS, _RUN_NAME) if _can_be_read(path)]
    if nearby:
        raise unknown("run or checkpoint", str(run), nearby)
    raise UsageError(f"There is no run or checkpoint at {run}. Make one with `roving train`.")


def _can_be_read(path: Path) -> bool:
    return path.suffix == ".safetensors" or os.path.exists(path / "run.json")
