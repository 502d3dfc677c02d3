"""A worker whose job has a copy of the code, and nothing else of its driver's machine.

The driver gives paths within the parcel, and the job completes them.
"""

from __future__ import annotations

import os
import sys
from typing import TYPE_CHECKING, Any

from roving._cpus import arithmetic_variables
from roving._variables import PARCEL, RUN_DIR, SNAPSHOT, SWAP

if TYPE_CHECKING:
    from roving._driver.children import Launch
    from roving._resources import Resources
    from roving._settings import Settings
    from roving._shipping.parcel import Parcel
    from roving._wire.script import Script


def adapt_launch(launch: Launch, parcel: Parcel, settings: Settings, needs: Resources) -> Launch:
    """It is given no settings, so its own workers stay in its job."""
    passed = arithmetic_variables()
    if swap := os.environ.get(SWAP):
        passed[SWAP] = swap
    folder = os.environ.get(RUN_DIR, "")
    if (folder and parcel.is_in_place) or any(volume.holds(folder) for volume in settings.volumes):
        passed[RUN_DIR] = folder
    search_path = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    return launch._replace(
        executable=None,
        folder=launch.folder if parcel.is_in_place else parcel.locate(launch.folder) or "",
        environment=passed | launch.environment,
        threads=launch.threads if needs.cpu else 1,
        search_path=[*filter(None, map(parcel.locate, search_path)), "lib", *parcel.search_path],
    )


def complete_launch(launch: Launch) -> Launch:
    """In the supervisor."""
    parcel, environment = os.environ[PARCEL], dict(launch.environment)
    search_path = [os.path.join(parcel, entry) for entry in launch.search_path]
    search_path += filter(None, [environment.get("PYTHONPATH") or os.environ.get("PYTHONPATH")])
    environment["PYTHONPATH"] = os.pathsep.join(search_path)
    folder = os.path.join(parcel, launch.folder) if launch.folder else os.getcwd()
    os.makedirs(folder, exist_ok=True)
    return launch._replace(folder=folder, environment=environment)


def adapt_start(
    preparation: dict[str, Any], script: Script | None, parcel: Parcel
) -> tuple[dict[str, Any], Script | None]:
    found = [*filter(None, map(parcel.locate, preparation.pop("sys_path")))]
    del preparation["orig_dir"]
    moved = script and script._replace(path=parcel.locate(script.path) or script.path)
    return preparation | {"parcel_path": found}, moved


def keep_own_packages(preparation: dict[str, Any]) -> dict[str, Any]:
    """For a job that shares the driver's files, but has a Python and modules of its own."""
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


def complete_start(preparation: dict[str, Any], script: Script | None) -> Script | None:
    """In the worker: take the search path that either of those left, if one did."""
    if os.environ.get(SNAPSHOT):
        from roving._standalone import frozen

        frozen.install()
    sys.path[:0] = (entry for entry in preparation.get("added_path", ()) if entry not in sys.path)
    if "parcel_path" not in preparation:
        return script
    parcel = os.environ[PARCEL]
    search_path = (os.path.join(parcel, entry) for entry in preparation["parcel_path"])
    sys.path[:0] = filter(os.path.exists, search_path)
    return script and script._replace(path=os.path.join(parcel, script.path))
