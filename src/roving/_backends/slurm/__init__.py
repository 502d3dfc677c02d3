"""Slurm, through the site's own commands."""

import os

from roving._backends.base import Backend
from roving._backends.slurm.arrays import Arrays
from roving._backends.slurm.steps import Steps
from roving._settings import Settings


def create(settings: Settings) -> Backend:
    wanted = settings.options.workers_as
    if wanted == "steps" or (wanted == "auto" and "SLURM_JOB_ID" in os.environ):
        return Steps(settings)
    return Arrays(settings)
