"""Slurm, through the site's own commands."""

import functools
import os
from collections.abc import Collection
from typing import Self

from roving._errors import UsageError
from roving.backends import Backend, DriverJobs, Entrypoint, InPlace, Settings, Storage, WorkerJobs
from roving.backends._base import local_path
from roving.backends._options import SlurmOptions
from roving.backends._slurm import scripts
from roving.backends._slurm.arrays import Arrays
from roving.backends._slurm.drivers import SlurmDrivers
from roving.backends._slurm.steps import Steps
from roving.backends._slurm.workers import folder_of


class SlurmBackend(Backend):
    Options = SlurmOptions
    counts_cpus = True
    registry_scheme = "docker://"
    start_timeout = 7 * 86400.0

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.isolated = bool(settings.image)

    @functools.cached_property
    def workers(self) -> WorkerJobs:
        wanted = self.settings.options.workers_as
        if wanted == "steps" or (wanted == "auto" and "SLURM_JOB_ID" in os.environ):
            return Steps(self.settings)
        return Arrays(self.settings)

    @functools.cached_property
    def drivers(self) -> DriverJobs:
        return SlurmDrivers(self.settings)

    @functools.cached_property
    def storage(self) -> Storage:
        return InPlace(mounts=self.isolated)

    def prepare(self, extras: Collection[str], for_project: bool = True) -> Self:
        settings = self.settings
        scripts.refuse_rovings_own(settings)
        image = settings.image
        if image and "://" not in image:
            image = os.path.abspath(os.path.expanduser(image))
            if not os.path.exists(image):
                raise UsageError(
                    f"There is no image at {image}. Give an Apptainer image's path, or a URL "
                    f"such as docker://{settings.image}."
                )
        volumes = [volume._replace(source=local_path(volume)) for volume in settings.volumes]
        options = settings.options._replace(job_folder=folder_of(settings))
        return self.replace(image=image, volume=tuple(map(str, volumes)), options=options)

    def host_folders(self) -> list[str]:
        return list(map(local_path, self.settings.volumes))

    def entrypoint_of(self, image: str) -> Entrypoint:
        return Entrypoint(["/.singularity.d/runscript"], [], "")

    def remedy_for_packages(self) -> str:
        if self.isolated:
            return "Add it to the image."
        return "Submit from a venv on the shared disk that has it, or load its module in `setup`."
