"""Slurm, through the site's own commands."""

import os

from roving._backends.base import Backend
from roving._settings import Settings


def create(settings: Settings) -> Backend:
    from roving._backends.slurm.workers import Arrays, Steps

    wanted = settings.options.workers_as
    is_in_allocation = "SLURM_JOB_ID" in os.environ
    return (Steps if wanted == "steps" or (wanted == "auto" and is_in_allocation) else Arrays)(
        settings
    )
