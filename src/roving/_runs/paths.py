"""What a run may be called, and the path that a name stands for."""

import os
import re
from pathlib import Path

from roving._errors import UsageError, unknown
from roving._runs.files import matching
from roving._variables import PARCEL, POINT, RUN_DIR

RUNS = Path("runs")

_RUN_NAME = re.compile(r"\w[\w.-]{0,199}")


def refuse_as_name(name: str) -> None:
    if not isinstance(name, str) or not _RUN_NAME.fullmatch(name):
        raise UsageError(
            f"{name!r} cannot name a run: use letters, digits, '.', '_' and '-', "
            f"as in {safe_name(str(name))!r}. To give a path, use --out."
        )


def folder_for(name: str, out: str | os.PathLike[str] | None) -> Path:
    refuse_as_name(name)
    return _home_of_names() / name if out is None else as_path("out", out)


def _home_of_names() -> Path:
    """A job's copy of the working folder ends with the job, and a sweep's runs may share theirs."""
    has_own = RUN_DIR in os.environ and (PARCEL in os.environ or POINT in os.environ)
    return Path(os.environ[RUN_DIR]) if has_own else RUNS


def as_path(what: str, given: object) -> Path:
    # An empty path is usually a shell variable that was never set.
    if not isinstance(given, str | os.PathLike) or given == "":
        raise UsageError(f"{what} cannot be {given!r}. Give a path.")
    return Path(os.path.expanduser(given))


def safe_name(text: str) -> str:
    return re.sub(r"[^\w.-]+", "-", text).strip(".-")[:200] or "run"


def find(run: str | os.PathLike[str]) -> Path:
    """The path that the user means by a run's name, a folder or a file."""
    given = as_path("run", run)
    places = given, _home_of_names() / given, RUNS / given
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
