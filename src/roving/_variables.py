"""The environment variables by which a run's processes find each other. They are not settings.

This file is shipped with the in-job programs, so it must run on Python 3.8 with the standard
library alone.
"""

from __future__ import annotations

import os

RUN_DIR = "ROVING_RUN_DIR"
"""The path of the run folder."""
RUN_ID = "ROVING_RUN_ID"
"""The id of one submission, which stays the same when its driver is started again."""
RUN_NAME = "ROVING_RUN_NAME"
"""The run's name."""
DRIVER_SIZE = "ROVING_DRIVER_SIZE"
"""The CPUs and GPUs of the driver's job, as two numbers. The first is 0 if none are set aside."""
CONTROL = "ROVING_CONTROL"
"""The name of the driver's control socket."""
SWAP = "ROVING_SWAP"
"""Set when `import multiprocessing` is to give Roving."""
POINT = "ROVING_POINT"
"""The parameters of this run of a sweep, as JSON."""
ITEM = "ROVING_ITEM"
"""The number of the item that this run of `submit_all` is for."""

# The in-job programs set these.
BUNDLE = "ROVING_PARCEL"
"""Set in a job that has a shipped code bundle."""
SNAPSHOT = "ROVING_SNAPSHOT"
"""The folder of the job's frozen code on a shared disk."""
WORK_DIR = "ROVING_WORK_DIR"
START = "ROVING_START"
"""How many times the run's command has been started."""
HOST = "ROVING_NODE_NAME"
"""The cluster's name for the machine that a job is on."""
STEP_OF = "ROVING_STEP_OF"
"""In a workers' job that is a step of its driver's allocation, that allocation's id."""
IS_LEADER = "ROVING_IS_LEADER"
"""In a group, 1 for the member of rank 0 and 0 for the others."""


def home() -> str:
    """Return the folder in which Roving keeps what belongs to no one project."""
    return os.path.expanduser(os.environ.get("ROVING_HOME") or "~/.roving")


def parse_size(text: str) -> tuple[float, float]:
    """Read a job's CPUs and GPUs, as `DRIVER_SIZE` has them. Anything else is none of either."""
    try:
        cpus, gpus = map(float, text.split())
    except ValueError:
        return 0, 0
    return cpus, gpus
