"""Slurm, through the site's own commands."""

import os

from roving._config import Settings
from roving.backends._base import Backend
from roving.backends._slurm.arrays import Arrays
from roving.backends._slurm.steps import Steps


def create(settings: Settings) -> Backend:
    wanted = settings.options.workers_as
    if wanted == "steps" or (wanted == "auto" and "SLURM_JOB_ID" in os.environ):
        return Steps(settings)
    return Arrays(settings)
