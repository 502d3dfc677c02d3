"""Workers' jobs as the tasks of Slurm's job arrays, sized for the site's nodes and limits."""

import math
import re
from collections.abc import Collection, Mapping

from roving._errors import QueueFull, RovingError
from roving.backends import BatchWorkerJobs, JobSpec, JobStatus, Resources
from roving.backends._slurm.limits import Limits, names_a_limit
from roving.backends._slurm.scheduler import Machine, SlurmScheduler
from roving.backends._slurm.states import Row


class Arrays(BatchWorkerJobs):
    """Workers' jobs as the tasks of job arrays."""

    scheduler: SlurmScheduler

    def __init__(self, scheduler: SlurmScheduler, limits: Limits) -> None:
        super().__init__(scheduler)
        self._limits = limits
        self._needs: dict[str, Resources] = {}
        self._grants: dict[Resources, tuple[int, Machine | None]] = {}

    def workers_per_job(self, resources: Resources) -> int:
        """Fill a node, if a job for one worker would be given all of it."""
        users = self.scheduler.users_options
        # The user's own amounts are each job's, so more workers would have to share them.
        is_memory_fixed = users.values.get("mem", "0") != "0"
        if users.replaces("gres") or users.replaces("cpus-per-task") or is_memory_fixed:
            return 1
        needs = resources._replace(cpu=resources.cpu or 1)
        cpus, node = self._grant(needs)
        if not node or cpus != node.size.cpu:
            return 1
        # With `--hint=nomultithread` and its like, a CPU is a whole core.
        for usable in (cpus, cpus // node.threads_per_core):
            count = needs.fits_in(node.size._replace(cpu=usable))
            if count > 1 and self._grant(needs.times(count))[0]:
                return count
        return 1

    def _grant(self, needs: Resources) -> tuple[int, Machine | None]:
        """Return the CPUs that such a job would be given, or 0, and the node that would take it."""
        if needs not in self._grants:
            try:
                trial = self.scheduler.trial(self.request(JobSpec("trial", b"", needs), 1))
                self._grants[needs] = trial.cpus, self.scheduler.node(trial.node)
            except QueueFull:
                self._grants[needs] = self._grant_by_partition()
            except RovingError:  # The real request will say why.
                self._grants[needs] = 0, None
        return self._grants[needs]

    def _grant_by_partition(self) -> tuple[int, Machine | None]:
        """Go by the partition's description, since Slurm tries no job while the queue is full."""
        name = self.scheduler.chosen("partition").partition(",")[0]
        mark = f"PartitionName={name} " if name else " Default=YES "
        record = next(
            (each for each in self.scheduler.show("partition").splitlines() if mark in each), ""
        )
        is_asked = self.scheduler.users_options.values.get("exclusive") == ""
        if not (is_asked or re.search(r" (OverSubscribe=EXCLUSIVE|Exclusive=NODE) ", record)):
            return 0, None
        node = self.scheduler.node("".join(re.findall(r" Nodes=(\S+)", record)))
        return (int(node.size.cpu or 0), node) if node else (0, None)

    def submit(self, spec: JobSpec, count: int) -> list[str]:
        ids = super().submit(spec, count)
        self._needs |= dict.fromkeys(ids, spec.needs)
        return ids

    def forget(self, ids: Collection[str]) -> None:
        super().forget(ids)
        for job in ids:
            self._needs.pop(job, None)

    def query(self) -> Mapping[str, JobStatus]:
        """List the jobs, and give up on those that the site's limits will never let start."""
        rows = self.scheduler.squeue()
        statuses = self.scheduler.statuses_of(rows)
        number = self.scheduler.enclosing_job
        driver = next((row for row in rows.values() if row.number == number), None)
        deadlock = self._limits.why_give_way(driver, rows.values()) if driver else ""
        for job in self._needs.keys() & rows.keys():
            row = rows[job]
            if row.state == "PENDING" and names_a_limit(row.reason):
                row = row._replace(amounts=self._added_by(job, row, driver))
                if (
                    why := self._limits.why_never(row.reason, row, [driver] if driver else [])
                    or deadlock
                ):
                    statuses[job] = JobStatus("ended", f"can never start: {why}", permanent=True)
        return statuses

    def _added_by(self, job: str, row: Row, driver: Row | None) -> dict[str, float]:
        """Return what a pending job would add to the driver's, which may be more than it asks."""
        cpus, node = self._grant(self._needs[job])
        amounts = {**row.amounts, "cpu": max(cpus, row.amounts.get("cpu", 0))}
        if driver:  # A node that the two share counts once.
            taken = driver.amounts.get("cpu", 0) / driver.amounts.get("node", 1)
            room = ((node and node.size.cpu) or math.inf) - taken
            amounts["node"] = amounts["cpu"] > room
        return amounts
