"""Paths for a worker whose job has a copy of the code, and nothing else of the driver's machine.

In the driver, the `adapt_` functions make paths relative to the code bundle. In the job, the
`complete_` functions make them absolute again.
"""

from __future__ import annotations

import os
import sys
from typing import TYPE_CHECKING, Any

from roving._cpus import arithmetic_variables
from roving._variables import BUNDLE, RUN_DIR, SNAPSHOT, SWAP

if TYPE_CHECKING:
    from roving._bundle.bundle import Bundle
    from roving._config import Settings
    from roving._config.resources import Resources
    from roving._core.spawn import Launch
    from roving._core.wire.by_value import MainScript


def adapt_launch(launch: Launch, bundle: Bundle, settings: Settings, needs: Resources) -> Launch:
    """Fit a launch to a job with a bundle. It gets no settings, so its own workers stay there."""
    passed = arithmetic_variables()
    if swap := os.environ.get(SWAP):
        passed[SWAP] = swap
    folder = os.environ.get(RUN_DIR, "")
    if (folder and bundle.is_in_place) or any(volume.holds(folder) for volume in settings.volumes):
        passed[RUN_DIR] = folder
    search_path = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    return launch._replace(
        executable=None,
        folder=launch.folder if bundle.is_in_place else bundle.locate(launch.folder) or "",
        environment=passed | launch.environment,
        threads=launch.threads if needs.cpu else 1,
        search_path=[*filter(None, map(bundle.locate, search_path)), "lib", *bundle.search_path],
    )


def complete_launch(launch: Launch) -> Launch:
    """In the supervisor: make a launch's folder and search path absolute."""
    bundle, environment = os.environ[BUNDLE], dict(launch.environment)
    search_path = [os.path.join(bundle, entry) for entry in launch.search_path]
    search_path += filter(None, [environment.get("PYTHONPATH") or os.environ.get("PYTHONPATH")])
    environment["PYTHONPATH"] = os.pathsep.join(search_path)
    folder = os.path.join(bundle, launch.folder) if launch.folder else os.getcwd()
    os.makedirs(folder, exist_ok=True)
    return launch._replace(folder=folder, environment=environment)


def adapt_start(
    preparation: dict[str, Any], script: MainScript | None, bundle: Bundle
) -> tuple[dict[str, Any], MainScript | None]:
    """Make the driver's `sys.path` and main script relative to the bundle."""
    found = [*filter(None, map(bundle.locate, preparation.pop("sys_path")))]
    del preparation["orig_dir"]
    moved = script and script._replace(path=bundle.locate(script.path) or script.path)
    return preparation | {"bundle_path": found}, moved


def keep_own_packages(preparation: dict[str, Any]) -> dict[str, Any]:
    """Keep only the program's own additions to `sys.path`, for a job with its own Python."""
    import site

    given = [*os.environ.get("PYTHONPATH", "").split(os.pathsep), site.getusersitepackages()]
    of_python = {*map(os.path.abspath, filter(None, given)), *site.getsitepackages()}
    standard_library = os.path.join(os.path.dirname(os.path.dirname(os.__file__)), "python3")
    added = [
        entry
        for entry in preparation.pop("sys_path")
        if entry not in of_python and not entry.startswith(standard_library)
    ]
    return preparation | {"added_path": added}


def complete_start(preparation: dict[str, Any], script: MainScript | None) -> MainScript | None:
    """In the worker: add the search path from `adapt_start` or `keep_own_packages`, if any."""
    if os.environ.get(SNAPSHOT):
        from roving._runner import frozen

        frozen.install()
    sys.path[:0] = (entry for entry in preparation.get("added_path", ()) if entry not in sys.path)
    if "bundle_path" not in preparation:
        return script
    bundle = os.environ[BUNDLE]
    search_path = (os.path.join(bundle, entry) for entry in preparation["bundle_path"])
    sys.path[:0] = filter(os.path.exists, search_path)
    return script and script._replace(path=os.path.join(bundle, script.path))
