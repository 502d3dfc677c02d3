"""The Slurm backend, which runs the site's own commands.

`BatchBackend` does most of the work. `scheduler` runs the commands, with the options that `sbatch`
builds, and `states` reads their answers. Workers' jobs are `arrays`, within the site's `limits`, or
`steps` of the allocation that their driver is in. `drivers` adds signals and requeueing.
"""

import functools
from collections.abc import Mapping

from roving._errors import QueueFull, RovingError
from roving.backends import DriverJobs, WorkerJobs
from roving.backends._slurm.arrays import Arrays
from roving.backends._slurm.drivers import SlurmDrivers
from roving.backends._slurm.limits import Limits
from roving.backends._slurm.scheduler import SlurmScheduler
from roving.backends._slurm.steps import Steps


class SlurmBackend(SlurmScheduler):
    """Slurm, from a login node or from inside a job."""

    @functools.cached_property
    def workers(self) -> WorkerJobs:
        wanted = self.settings.options.workers_as
        if wanted == "steps" or (wanted == "auto" and self.enclosing_job):
            return Steps(self)
        return Arrays(self, self._limits)

    @functools.cached_property
    def drivers(self) -> DriverJobs:
        return SlurmDrivers(self)

    @functools.cached_property
    def _limits(self) -> Limits:
        return Limits(self)

    def submit(self, command: list[str], script: str, secrets: Mapping[str, str]) -> str:
        try:
            return super().submit(command, script, secrets)
        except QueueFull as error:
            if why := self._limits.why_no_room(str(error)):
                raise RovingError(f"Slurm will never take it: {why}.") from None
            raise
