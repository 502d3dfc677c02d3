"""The running copy of Roving as one zip, with its cloudpickle: both ends of a pickle must agree.

A job imports from it in place. Unpacking and compiling it would double the job's start-up.
"""

import functools
import importlib.util
import io
import marshal
import os
import sys
import zipfile
from collections.abc import Iterator
from importlib.machinery import SourceFileLoader
from pathlib import Path

from roving._interpreter import HOME

ROVING = os.path.realpath(os.path.join(HOME, "roving"))
# Flags for "do not compare with the source", and a hash that is therefore never read.
_BYTECODE_HEADER = importlib.util.MAGIC_NUMBER + (1).to_bytes(4, "little") + bytes(8)
# Later versions record which objects are shared, which differs from one process to the next. Python
# 3.14's code has slices among its constants, which only its own version can write.
_MARSHAL = 2 if sys.version_info < (3, 14) else marshal.version
_OF_DRIVERS = "backends", "_bundle", "_cli", "_dashboard", "_web"
_OF_TRAINING = "rl", "_runs", "_groups", "_sweeps", "_submit.py"


def for_workers() -> bytes:
    """Return the zip with bytecode only for what workers are likely to import, to keep it small."""
    return as_zip(_OF_DRIVERS if "roving.rl" in sys.modules else _OF_DRIVERS + _OF_TRAINING)


@functools.cache
def as_zip(uncompiled: tuple[str, ...] = ()) -> bytes:
    """Return the zip. The `uncompiled` folders and files have only source, so import slowly."""
    if os.path.isfile(HOME):  # This copy was itself shipped.
        return Path(HOME).read_bytes()
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        for name, path in _sources():
            archive.writestr(zipfile.ZipInfo(name), path.read_bytes())
            if name.split("/")[1] not in uncompiled:
                code = marshal.dumps(SourceFileLoader(name, str(path)).get_code(name), _MARSHAL)
                archive.writestr(zipfile.ZipInfo(f"{name}c"), _BYTECODE_HEADER + code)
    return data.getvalue()


def _sources() -> Iterator[tuple[str, Path]]:
    import cloudpickle

    for package in (Path(ROVING), Path(cloudpickle.__file__).parent):
        for path in sorted(package.rglob("*.py")):
            yield path.relative_to(package.parent).as_posix(), path
