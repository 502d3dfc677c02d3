"""A site's limits on jobs: telling one that is full for now from one that no wait will satisfy.

Slurm names the limit that holds a job back. Its size then shows whether the job would fit if the
only other one were the driver's own. Several drivers can also fill a limit between them while their
workers wait, and then the newest gives way. Where a site hides its limits, each counts as a wait.
"""

import functools
import getpass
import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from roving.backends._slurm.sbatch import WORKERS_OF
from roving.backends._slurm.scheduler import SlurmScheduler
from roving.backends._slurm.states import Row

_REASON = re.compile(
    r"\b(?P<owner>Assoc|QOS|)(?P<scope>Grp|Max)"
    r"(?P<what>SubmitJob|Jobs|Cpu|Node|Mem|GRES|Billing)(?:s|ory)?"
    r"(?P<per>PerUser|PerAccount|)(?:Limit)?\b"
)
# For each word in a reason: the name of that amount, and how to call it.
_AMOUNTS = {
    "SubmitJob": ("jobs", "queued jobs"),
    "Jobs": ("jobs", "running jobs"),
    "Cpu": ("cpu", "CPUs"),
    "Node": ("node", "nodes"),
    "Mem": ("mem", "MB of memory"),
    "GRES": ("gres/gpu", "GPUs"),
    "Billing": ("billing", "billing units"),
}


def names_a_limit(reason: str) -> bool:
    return bool(_REASON.search(reason))


class Limits:
    """The limits of one cluster. Each is looked up once."""

    def __init__(self, scheduler: SlurmScheduler) -> None:
        self._scheduler = scheduler
        self._shown: dict[tuple[str, ...], str] = {}

    def why_never(self, reason: str, job: Row, drivers: Sequence[Row]) -> str:
        """Say why a job can never get past the limit that `reason` names, or return "".

        Args:
            reason: Slurm's words, which need not name a limit.
            job: The job, with the amounts that it would add to the driver's.
            drivers: The jobs that wait for their workers, and so will not end first.
        """
        if not (found := _REASON.search(reason)) or job.has_choices:
            return ""
        name, noun = _AMOUNTS[found["what"]]
        if name == "node" and len(drivers) > 1:  # They may share theirs.
            return ""

        def amount(row: Row) -> float:
            return {"jobs": 1, **row.amounts}.get(name, 0)

        needs, sizes = amount(job), self._sizes(found, job)
        held = {
            owner: sum(amount(row) for row in drivers if owner in self._sizes(found, row))
            for owner in sizes
        }
        verdicts = {owner: held[owner] + needs > size for owner, size in sizes.items()}
        # Of two QOS only one counts, and which is the site's choice. Every account above counts.
        if not verdicts or not (any if found["owner"] == "Assoc" else all)(verdicts.values()):
            return ""
        owner = next(owner for owner, is_over in verdicts.items() if is_over)
        limit = f"the {owner} has a limit of {sizes[owner]} on {noun} ({found[0]})"
        if needs > sizes[owner]:
            return (
                f"{limit}, and one job needs {needs:g}. Ask for less, or for another `qos`, "
                "`account` or `partition`"
            )
        if len(drivers) > 1:
            return (
                f"{limit}, and drivers whose workers all wait have {held[owner]:g}. Run fewer "
                "drivers at once (--parallel), or use --workers-on local"
            )
        return (
            f"{limit}, and the driver's own job has {held[owner]:g}. Keep the workers in that "
            "job, with --workers-on local or --nodes N; or keep the driver out of the queue, with "
            "--on local --workers-on TARGET"
        )

    def why_give_way(self, driver: Row, rows: Collection[Row]) -> str:
        """Say why a driver must give up so that others' workers can start, or return ""."""
        workers: defaultdict[str, list[Row]] = defaultdict(list)
        for row in rows:
            if row.comment.startswith(WORKERS_OF) and row.status.state != "ended":
                workers[row.comment.removeprefix(WORKERS_OF)].append(row)
        waiting = [
            row
            for row in rows
            if row.state == "RUNNING"
            and {each.state for each in workers.get(row.number, ())} == {"PENDING"}
        ]
        if len(waiting) < 2 or max(waiting, key=lambda row: int(row.number)) != driver:
            return ""
        jobs = (job for row in waiting for job in workers[row.number])
        reasons = [self.why_never(job.reason, job, waiting) for job in jobs]
        return reasons[0] if all(reasons) else ""

    def why_no_room(self, refusal: str) -> str:
        """Say why a process in a job can never submit another, after this refusal; or return ""."""
        driver = self._own_job
        if not driver or not (why := self.why_never(refusal, driver, [driver])):
            return ""
        # The refused job has no row. It is taken to be where the driver's is, unless the settings
        # say otherwise, or they leave that to the site and other jobs may be the cause.
        given = {key: self._scheduler.chosen(key) for key in ("qos", "account", "partition")}
        if any(given.values()):
            is_sure = all(value in ("", getattr(driver, key)) for key, value in given.items())
        else:
            rows = self._scheduler.squeue().values()
            is_sure = sum(row.status.state != "ended" for row in rows) == 1
        return why if is_sure else ""

    @functools.cached_property
    def _own_job(self) -> Row | None:
        number = self._scheduler.enclosing_job
        rows = self._scheduler.squeue().values() if number else ()
        return next((row for row in rows if row.number == number), None)

    def _sizes(self, found: re.Match[str], job: Row) -> dict[str, int]:
        """Map each QOS or account of the job's that has this limit to the limit's size."""
        per = {"PerUser": "PU", "PerAccount": "PA", "": ""}[found["per"]]
        if (name := _AMOUNTS[found["what"]][0]) == "jobs":
            field = f"{found['scope']}{found['what'].rstrip('s')}s{per}="
        else:
            field = rf"{found['scope']}TRES{per}=(?:\S*,)?{name}="
        if found["owner"] != "Assoc":
            records = self._qos_of(job)
        elif found["scope"] == "Grp":
            records = self._accounts_of(job)
        else:  # The user's own record has what it inherits.
            records = dict(list(self._accounts_of(job).items())[:1])
        sizes = {owner: re.search(rf"\b{field}(\d+)", text) for owner, text in records.items()}
        return {owner: int(size[1]) for owner, size in sizes.items() if size}

    def _qos_of(self, job: Row) -> Mapping[str, str]:
        of_partition = re.findall(r" QoS=(?!N/A)(\S+)", self._show("partition", job.partition))
        return {
            f"QOS {name}": self._show("assoc_mgr", "flags=qos", f"qos={name}")
            for name in (*of_partition, job.qos)
        }

    def _accounts_of(self, job: Row) -> Mapping[str, str]:
        """Return the user's record in the job's account, and then those of the accounts above."""
        records, account, user = dict[str, str](), job.account, getpass.getuser()
        while account and f"account {account}" not in records:
            shown = self._show("assoc_mgr", "flags=assoc", f"accounts={account}", f"users={user}")
            start = rf"(?m)^.* Account={re.escape(account)} UserName="
            for partition in () if records else ("", job.partition):
                own = rf"{start}{re.escape(user)}\(\d+\) Partition={re.escape(partition)} .*"
                for line in re.findall(own, shown):
                    records[f"account {account} of {user}"] = line
            records[f"account {account}"] = line = "".join(re.findall(rf"{start} .*", shown))
            account = "".join(re.findall(r" ParentAccount=([^\s(]*)", line))
        return records

    def _show(self, *what: str) -> str:
        if what not in self._shown:
            self._shown[what] = self._scheduler.show(*what)
        return self._shown[what]
