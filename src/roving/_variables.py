"""The variables by which a run's processes find each other. They are not settings."""

import os

RUN_DIR = "ROVING_RUN_DIR"
RUN_ID = "ROVING_RUN_ID"
"""Names one submission, however often its driver is started again."""
CONTROL = "ROVING_CONTROL"
"""The name of the driver's control socket."""
SWAP = "ROVING_SWAP"
POINT = "ROVING_POINT"
"""In a sweep: this run's parameters, as JSON."""

# The standalone programs set these, and cannot import this module.
BUNDLE = "ROVING_PARCEL"
SNAPSHOT = "ROVING_SNAPSHOT"
"""On a shared disk, the folder of the job's frozen code."""
WORK_DIR = "ROVING_WORK_DIR"
START = "ROVING_START"
"""Counts the starts of a run's command."""
HOST = "ROVING_NODE_NAME"
"""The starter's `HOST_VARIABLE`, for workers: importing that would cost each of them `ssl`."""


def home() -> str:
    """Where Roving keeps what belongs to no one project."""
    return os.path.expanduser(os.environ.get("ROVING_HOME") or "~/.roving")
