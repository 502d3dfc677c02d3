"""Facts about a machine and its Python, which are cheap enough to gather at every start."""

from __future__ import annotations

import contextlib
import os
import re
import sys
from collections.abc import Iterator, Sequence
from typing import TypeVar

_SLURMS_RANKS = "SLURM_PROCID", "SLURM_LOCALID", "SLURM_NTASKS", "SLURM_NPROCS", "SLURM_NODEID"
_POD_TOKEN = "/var/run/secrets/kubernetes.io/serviceaccount/token"

_T = TypeVar("_T")


def installed() -> Iterator[tuple[str, str, str]]:
    """Yield each package's name, version and folder, in the order in which imports find them.

    They are read from the names of folders, since `importlib.metadata` would take a second.
    """
    for folder in dict.fromkeys(sys.path):
        with contextlib.suppress(OSError):
            for entry in sorted(os.listdir(folder or ".")):
                stem, extension = os.path.splitext(entry)
                if extension in (".dist-info", ".egg-info") and "-" in stem:
                    name, version = stem.split("-")[:2]
                    yield name.lower().replace("_", "-").replace(".", "-"), version, folder


def versions() -> dict[str, str]:
    found = {"python": sys.version.split()[0]}
    for name, version, _ in installed():
        found.setdefault(name, version)
    return found


def cpus() -> list[int]:
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def cpu_model() -> str:
    with contextlib.suppress(OSError, IndexError), open("/proc/cpuinfo") as file:
        return str(re.findall(r"model name\s*: (.*)", file.read(4096))[0])
    return ""


def memory() -> int:
    """Return the machine's memory, in MB."""
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") >> 20


def oom_kills() -> int:
    """Count the processes in this container that the kernel has killed for lack of memory.

    It may kill the largest process alone, which no engine reports.
    """
    for name in ("memory.events", "memory/memory.oom_control"):
        with contextlib.suppress(OSError, IndexError), open(f"/sys/fs/cgroup/{name}") as file:
            return int(re.findall(r"oom_kill (\d+)", file.read())[0])
    return 0


def misleading_variables() -> list[str]:
    """Name the variables that make frameworks ask the engine, and not the group, for their ranks.

    To Slurm, each member is task 0 of 1. In a pod JAX calls the API, and fails if it has no token.
    """
    return [*_SLURMS_RANKS, *([] if os.path.exists(_POD_TOKEN) else ["KUBERNETES_SERVICE_HOST"])]


def visible_gpus() -> list[str]:
    if (chosen := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [gpu.strip() for gpu in chosen.split(",") if gpu.strip() not in ("", "-1")]
    count = sum(name.startswith("nvidia") and name[6:].isdecimal() for name in os.listdir("/dev"))
    return [str(index) for index in range(count)]


def gpus_of(slot: int, count: int) -> str:
    """Return CUDA_VISIBLE_DEVICES for one of the workers that divide a job's GPUs.

    In a container, the job's GPUs are numbered from 0.
    """
    given = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpus = given.split(",") if given else [str(n) for n in range((slot + 1) * count)]
    return ",".join(share(gpus, count, slot))


def share(things: Sequence[_T], count: int, slot: int) -> list[_T]:
    """Return a slot's `count` things. Slots have none in common until there are too many."""
    return [things[(slot * count + n) % len(things)] for n in range(min(count, len(things)))]
