"""When, on what and against which versions a suite was measured."""

import datetime
import json
import os
import platform
import re
import subprocess
from contextlib import suppress
from pathlib import Path

from benchmarks.harness import python_of

_SIMULATION = "numpy", "gymnasium", "mujoco"
_PARTICLES = "numpy", "pettingzoo", "mpe2", "jax", "ray", "torch"
PACKAGES = {
    "pool": ("numpy", "ray"),
    "messages": ("numpy",),
    "training": (*_SIMULATION, "evotorch", "torch"),
    "scale": ("numpy",),
    "learning": _SIMULATION,
    "paper": _SIMULATION,
    "vector": _SIMULATION,
    "collector": (*_SIMULATION, "torch"),
    "gradients": (
        *_SIMULATION,
        "ale-py",
        "jax",
        "torch",
        "stable-baselines3",
        "sbx-rl",
        "ray",
        "rltools",
        "gymnax",
        "sample-factory",
    ),
    "serving": ("gymnasium", "jax", "fastapi", "uvicorn"),
    "returns": (*_SIMULATION, "jax"),
    "locomotion": (*_SIMULATION, "jax", "torch"),
    "humanoid": (*_SIMULATION, "jax"),
    "dashboard": ("fastapi", "uvicorn"),
    "distance": ("gymnasium", "jax"),
    "search": (*_SIMULATION, "jax", "optuna"),
    "games": ("pettingzoo", "jax"),
    "particles": _PARTICLES,
    "particles_speed": _PARTICLES,
    "hosts": ("ray",),
}
VENVS = {"gymnax": "simulators", "sample-factory": "sample-factory"}


def describe(suite: str) -> str:
    versions = [f"Python {platform.python_version()}"]
    for name in PACKAGES.get(suite, ()):
        if version := version_of(name):
            versions.append(f"{name} {version}")
    with suppress(OSError):  # The suite says what is missing.
        versions += programs(suite)
    return f"*{datetime.date.today()}; {hardware()}; {', '.join(versions)}.*"


def version_of(package: str) -> str:
    """A package's version in the venv that has it, or nothing if it is not installed."""
    code = f"import importlib.metadata as m; print(m.version({package!r}))"
    with suppress(OSError):
        command = python_of(VENVS.get(package)), "-c", code
        return subprocess.run(command, capture_output=True, text=True).stdout.strip()
    return ""


def programs(suite: str) -> list[str]:
    def output(*command: str) -> str:
        return subprocess.run(command, capture_output=True, text=True).stdout

    if suite == "clusters":
        versions = json.loads(output("kubectl", "version", "--output=json"))
        return [f"Kubernetes {versions['serverVersion']['gitVersion']}"]
    program = {"hosts": "srun", "dashboard": "chromium"}.get(suite)
    return [" ".join(output(program, "--version").split()[:2])] if program else []


def hardware() -> str:
    processor = platform.machine()
    with suppress(OSError):
        if model := re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()):
            processor = model[1]
    gigabytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    return f"{os.cpu_count()} cores of {processor}, {gigabytes:.0f} GB"
