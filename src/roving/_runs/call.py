"""A function as a run's command: how it gets there, and how its value comes back."""

import os
import pickle
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cloudpickle

from roving import _old_names
from roving._core.reporting import run_dir, submitted_file
from roving._core.wire.pickling import pack_error, unpack_error
from roving._errors import RovingError, UsageError
from roving._runner.frozen import FrozenCode
from roving._runs.files import write_whole
from roving._variables import BUNDLE, ITEM, RUN_ID

FILE = "call.pickle"
ITEM_FILE = "item-{}.pickle"
RESULT = "result-{}.pickle"


def pack(function: Callable[..., object]) -> bytes:
    """Pickle a function, with what its job needs in order to import its modules."""
    return pickle.dumps((sys.version_info[:2], os.getcwd(), sys.path, pack_value(function)))


def pack_value(value: object) -> bytes:
    """Pickle a function, or its argument."""
    try:
        return bytes(cloudpickle.dumps(value))
    except Exception as error:
        raise UsageError(f"{value!r} cannot be pickled, and so not submitted: {error}") from error


def load_result(path: Path, name: str) -> Any:
    """Return the value that a function's run has stored, or raise its exception."""
    _old_names.install()
    failure, value = pickle.loads(path.read_bytes())
    if failure:
        raise unpack_error(failure, f"the run {name}")
    return value


def main() -> None:
    """Call the submitted function, in its job, and store the outcome in the run folder."""
    version, root, search_path, packed = pickle.loads(submitted_file(FILE).read_bytes())
    if BUNDLE not in os.environ:
        sys.path[:] = search_path
    elif code := FrozenCode.current():
        entries = (os.path.join(root, each) for each in search_path)
        sys.path[:0] = filter(code.copy_of, map(os.path.normpath, entries))
    else:
        shipped = (os.path.relpath(each, root) for each in search_path if each.startswith(root))
        sys.path[:0] = map(os.path.abspath, filter(os.path.isdir, shipped))
    try:
        if version != sys.version_info[:2]:
            ours, theirs = ("{}.{}".format(*v) for v in (sys.version_info, version))
            raise RovingError(f"This job has Python {ours}, but its submitter has {theirs}.")
        function, arguments = pickle.loads(packed), []
        if number := os.environ.pop(ITEM, ""):  # A run that this one submits has none.
            arguments.append(pickle.loads(submitted_file(ITEM_FILE.format(number)).read_bytes()))
        outcome, status = cloudpickle.dumps((None, function(*arguments))), 0
    except Exception as error:
        traceback.print_exc()
        outcome, status = pickle.dumps((pack_error(error), None), 5), 1
    write_whole(run_dir() / RESULT.format(os.environ[RUN_ID]), outcome)
    sys.exit(status)


if __name__ == "__main__":
    main()
