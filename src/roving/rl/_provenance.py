"""What a run was made with, so that a resumed one can say what has changed."""

import hashlib
import inspect
import platform
import sys
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import roving
from roving._runs.record import Record


def record_of(users_code: str, *further_packages: str, **facts: Any) -> Record:
    """Describe a run: `facts`, the command, a hash of the code, and the packages' versions."""
    code = hashlib.sha256(users_code.encode())
    for file in sorted(Path(__file__).parent.rglob("*.py")):
        code.update(file.read_bytes())
    packages = {"python": platform.python_version(), "roving": roving.__version__}
    for package in ("gymnasium", "mujoco", "numpy", *further_packages):
        with suppress(metadata.PackageNotFoundError):
            packages[package] = metadata.version(package)
    return Record(command=sys.orig_argv, code_hash=code.hexdigest(), packages=packages, **facts)


def source_code(definition: Any) -> str:
    """Read the module around a definition, or in a script only the definition itself.

    A script holds the budget too, which may change when the run resumes.
    """
    module = getattr(definition, "__module__", "__main__")
    try:
        return inspect.getsource(definition if module == "__main__" else sys.modules[module])
    except (KeyError, OSError, TypeError):
        return ""
