"""The facts that `roving doctor` gathers, in a worker and in its driver alike."""

from __future__ import annotations

import contextlib
import os
import platform
import shutil
import site
import socket
import subprocess
import sys
import tempfile
from typing import Any

from roving._runner import sysinfo
from roving._variables import HOST


def answer(connection: Any, folders: list[str]) -> None:
    """Send this worker's facts. Then stay, so that the next job is put on another host."""
    connection.send(facts(folders))
    with contextlib.suppress(EOFError):
        connection.recv()


def facts(folders: list[str]) -> dict[str, Any]:
    """Describe this machine and its Python, and say which of `folders` cannot be written."""
    return {
        "host": os.environ.get(HOST) or socket.gethostname(),
        "executable": sys.executable,
        "versions": sysinfo.versions(),
        "shadowed": _shadowed(),
        "machine": platform.machine(),
        "cpu_flags": _cpu_flags(),
        "gpus_given": sysinfo.visible_gpus(),
        "gpus": _gpus(),
        "unwritable": {folder: _why_unwritable(folder) for folder in folders},
    }


def _shadowed() -> list[list[str]]:
    """List each package that hides another copy: name, version, folder, origin, hidden version."""
    origins = dict.fromkeys(os.environ.get("PYTHONPATH", "").split(os.pathsep), "PYTHONPATH")
    origins[site.getusersitepackages()] = "the user's site"
    origins = {os.path.abspath(folder): origin for folder, origin in origins.items() if folder}
    first: dict[str, tuple[str, str]] = {}
    found = []
    for name, version, folder in sysinfo.installed():
        used, place = first.setdefault(name, (version, os.path.abspath(folder)))
        if used != version and place != os.path.abspath(folder) and place in origins:
            found.append([name, used, place, origins[place], version])
    return found


def _cpu_flags() -> list[str]:
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as file:
        for line in file:
            if line.startswith(("flags", "Features")):
                return line.partition(":")[2].split()
    return []


def _gpus() -> list[str] | str:
    """Return the GPUs' names, or the reason why there are none."""
    if not shutil.which("nvidia-smi"):
        return "there is no nvidia-smi"
    query = "nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"
    try:
        done = subprocess.run(query, capture_output=True, text=True, timeout=30)
    except (OSError, subprocess.TimeoutExpired) as error:
        return str(error)
    said = (done.stdout + done.stderr).strip()
    return f"nvidia-smi says: {said}" if done.returncode else done.stdout.strip().splitlines()


def _why_unwritable(folder: str) -> str:
    try:
        with tempfile.TemporaryFile(dir=folder or None) as file:
            file.write(b".")
            file.flush()
    except OSError as error:
        return f"{error.strerror}, as user {os.getuid()}"
    return ""
