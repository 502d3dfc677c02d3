"""`BatchBackend`: all that batch schedulers with a shared disk have in common.

`scheduler` has what a subclass says about its scheduler, and the lines that every job's script
shares. `workers` and `drivers` run the two kinds of job through it.
"""

import functools

from roving.backends._base import DriverJobs, WorkerJobs
from roving.backends._batch.drivers import BatchDriverJobs
from roving.backends._batch.scheduler import BatchScheduler
from roving.backends._batch.workers import BatchWorkerJobs


class BatchBackend(BatchScheduler):
    """A backend for a scheduler that runs shell scripts on nodes that share the user's disk.

    A subclass gives `submit_command`, `job_id`, `query`, `cancel_command` and `index_variable`.
    Roving writes the scripts, and uses the shared disk for the rest: the code's snapshot, the
    environment, logs, exit statuses and the request to stop. So the backend has pools, runs,
    chains, sweeps as arrays, frozen code and Apptainer images, and a driver's workers are
    cancelled even if it is killed.

    The defaults ask as little of the scheduler as they can. Where yours can do better, override
    `task_id`, `largest_array` or `environment`, or set `passes_environment`, `reports_exits`,
    `unreachable_pattern` or `queue_full_pattern`. To signal, requeue or enter a job in the
    scheduler's own way, have `drivers` return a subclass of `BatchDriverJobs`.

    These fields of a subclass's `Options` are honoured if it has them:

    - `setup`: Bash lines that run first in every job.
    - `python`: the jobs' Python. By default it is the submitter's.
    - `job_folder`: where jobs' files go. By default it is in Roving's home folder.
    - `worker_time`: the time limit of a workers' job. By default it is the setting `time`.
    - `apptainer`: options for `apptainer exec`, which runs the setting `image`.

    Example:
        class Lsf(BatchBackend):
            name = "LSF"
            index_variable, first_index = "LSB_JOBINDEX", 1
            cancel_command = ("bkill",)

            def submit_command(self, request): ...
            def job_id(self, output): ...
            def query(self): ...
    """

    @functools.cached_property
    def workers(self) -> WorkerJobs:
        """Workers' jobs, as the tasks of job arrays."""
        return BatchWorkerJobs(self)

    @functools.cached_property
    def drivers(self) -> DriverJobs:
        """Drivers' jobs. Those of a sweep are the tasks of job arrays."""
        return BatchDriverJobs(self)
