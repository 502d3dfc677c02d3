"""The group controller: the driver that starts a group's replicas together and restarts them.

It is an ordinary driver whose workers are commands, so a group needs no Service, DNS name or
operator. Each replica is a job, in which a replica agent runs the role's command. One attempt has
four steps:

1. Prepare: every agent reserves its ports and reports its addresses.
2. Rendezvous: every agent tries its peers' addresses, and one that works is chosen for each.
3. Run: the commands start together, with variables such as `MASTER_ADDR` and `TF_CONFIG`.
4. End: the group succeeds with its deciding replicas, or stops as a whole when one fails.

The first failure to be reported is often a victim of another. So the controller waits briefly for
the rest, and names the likeliest cause.
"""

import contextlib
import itertools
import math
import os
import shlex
import signal
import sys
import textwrap
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import msgspec

from roving import backends
from roving._config.resources import Resources
from roving._config.sources import restore
from roving._core import rendezvous, reporting
from roving._core.worker_group import WorkerGroup
from roving._errors import RovingError
from roving._groups.replica import SECONDS_OF_DYING, Replica, ReplicaExit, write_metrics
from roving._groups.spec import FILE, SERVERS, GroupPlan
from roving._messages import first_few, inform, notice, record_event, say, show_notices
from roving._runner.job_runner import GRACE, GRACE_SECONDS, REASON, TOO_SLOW, is_clean_stop
from roving._runner.run_record import AFTER_STOP
from roving._runner.sysinfo import visible_gpus
from roving._variables import WORK_DIR

_SECONDS_FOR_OTHER_FAILURES = 2.0
_SECONDS_FOR_SUSPECTS = 10.0
_SECONDS_TO_FOLLOW_THE_CHIEF = 15.0
_SECONDS_TO_STOP = 15.0
_SECONDS_FOR_JOBS_TO_END = 5.0
# A killed process's peers know of it a little before its agent does.
_SECONDS_OF_HEAD_START = 0.5
_KILLED = 128 + signal.SIGKILL
# Such a queue admits the group again, so that is a wait and no failure.
_PREEMPTED = "was preempted in the queue"
_MOST_NAMED = 4
_FEWEST_CROWDED = 4


class _StopRequested(Exception):
    """The run has been asked to stop."""


def _seconds_to_save() -> float:
    """Return how long replicas may take to stop, within the time that the job runner allows."""
    try:
        grace = float(Path(os.environ[WORK_DIR], GRACE).read_text())
    except OSError:
        grace = GRACE_SECONDS
    return max(grace - _SECONDS_FOR_JOBS_TO_END, grace / 2)


class GroupController:
    """Runs one group to its end, through as many attempts as its restart rules allow."""

    def __init__(self, plan: GroupPlan, marker: Path) -> None:
        """Make the replicas. One that can see the file `marker` has the run folder on its disk."""
        self._name, self._group, self._marker = plan.name, plan.group, marker
        self._signal = plan.signal
        self._wakeup = threading.Event()
        self._replicas: list[Replica] = []
        self._restarts = self._preemptions = 0
        for role in plan.group.roles:
            settings = restore(plan.settings[role.name], backends.option_types)
            worker_group = WorkerGroup(
                Resources(role.cpu, role.gpu, role.memory), 1, role.name, settings
            )
            self._replicas += (
                Replica(n, role, worker_group, self._wakeup.set) for n in role.replica_names
            )
        self._backend, self._settings = worker_group.backend, worker_group.backend.settings
        self._may_warn = len(self._replicas) > 1 and bool(self._settings.warn_after)

    def run(self) -> int:
        """Run the group, and return the run's exit status."""
        try:
            while (failed := self._attempt()) and self._report(failed):
                self._restarts += 1
            return failed[0].exit.status if failed and failed[0].exit else 0
        except _StopRequested:
            self._halt(self._replicas, _seconds_to_save(), politely=True)
            return 0 if self._has_succeeded() else self._report_stop()
        except KeyboardInterrupt:
            self._pass_on_ctrl_c()
            raise
        finally:
            self._halt(self._replicas, _SECONDS_TO_STOP)
            for replica in self._replicas:
                replica.release()
            self._wait(
                lambda: not any(r.has_job for r in self._replicas),
                _SECONDS_FOR_JOBS_TO_END,
                interruptible=False,
            )

    def _attempt(self) -> list[Replica]:
        """Run the group once. Returns the replicas that failed, with the likeliest cause first."""
        if addresses := self._prepare():
            self._start(addresses)
            self._watch()
        if not self._has_succeeded():
            self._wait_for_other_failures()
            self._halt(self._replicas, _SECONDS_TO_STOP)
            if not self._had_succeeded_already():
                return _by_likely_cause(self._failed())
        self._wind_down()
        return []

    def _wait_for_other_failures(self) -> None:
        self._wait(lambda: not self._running(), _SECONDS_FOR_OTHER_FAILURES)
        self._wait(
            lambda: not _find_suspects(self._running(), self._failed()), _SECONDS_FOR_SUSPECTS
        )

    def _had_succeeded_already(self) -> bool:
        """Whether the deciding replicas had succeeded before the first failure.

        A chief's success is reported only after its files, and a worker may fail meanwhile.
        """
        first_failure = min(replica.ended_at for replica in self._failed())
        return self._has_succeeded() and all(
            r.ended_at < first_failure for r in self._deciding_replicas()
        )

    def _report_stop(self) -> int:
        """Say whether a replica failed as it was saving its work, and return the run's status."""
        for replica in self._replicas:
            if not (ending := replica.exit) or not ending.was_halted:
                continue
            if ending.status == _KILLED and "OOMKilled" not in ending.cause:
                _write_reason(TOO_SLOW)
            elif not is_clean_stop(ending.status, self._signal):
                say(text := f"{replica.name} failed {AFTER_STOP}: it {ending.cause}.")
                record_event("error", text)
                _write_reason(text)
                return ending.status
        return 128 + signal.SIGTERM

    def _pass_on_ctrl_c(self) -> None:
        try:
            if self._running():
                inform("Stopping the replicas. Ctrl-C again kills them.")
            self._halt(self._replicas, _seconds_to_save(), signal.SIGINT)
        except KeyboardInterrupt:
            self._halt(self._replicas, 0)

    def _prepare(self) -> rendezvous.Rendezvous | None:
        """Wait until every replica has a machine, ports and a way to its peers, or one fails."""
        replicas, settings, began = self._replicas, self._settings, time.time()
        for worker_group, alike in itertools.groupby(replicas, lambda each: each.worker_group):
            worker_group.expect(len(list(alike)))
        for replica in replicas:
            replica.begin_attempt()
        self._wait(lambda: self._failed() or any(replica.host for replica in replicas))
        seconds = rendezvous.seconds_to_gather(self._backend)
        unprepared = dict(enumerate(replicas))

        def prepare_started_replicas() -> bool:
            for rank, replica in [pair for pair in unprepared.items() if pair[1].host]:
                unprepared.pop(rank).prepare(
                    began,
                    count=rendezvous.ports_for(rank),
                    ports=settings.replica_ports,
                    interface=settings.interface,
                    workdir=replica.role.workdir,
                )
            return all(replica.endpoint for replica in replicas)

        if not self._wait(lambda: prepare_started_replicas() or self._failed(), seconds):
            raise RovingError(_describe_start_timeout(replicas, seconds))
        return None if self._failed() else self._rendezvous()

    def _rendezvous(self) -> rendezvous.Rendezvous | None:
        members = [
            rendezvous.Participant(
                replica.name,
                replica.role.name,
                replica.host,
                replica.endpoint or {},
                math.ceil(replica.worker_group.resources.gpu or 0),
                math.ceil(replica.worker_group.resources.cpu or 0),
                replica.role.is_side,
            )
            for replica in self._replicas
        ]
        settings = self._settings
        addresses = rendezvous.Rendezvous(members, settings.start_timeout, settings.interface)
        for rank, replica in enumerate(self._replicas):
            replica.send(
                "reach", endpoints=addresses.endpoints_for(rank), seconds=addresses.seconds
            )
        self._wait(lambda: all(r.reached is not None or r.exit for r in self._replicas))
        if self._failed():
            return None
        addresses.settle([replica.reached or [] for replica in self._replicas])
        return addresses

    def _start(self, addresses: rendezvous.Rendezvous) -> None:
        inform(_describe_placement(self._replicas))
        for warning in _placement_warnings(self._replicas, self._backend.is_here):
            notice(warning)
        uses_gpus = any(replica.worker_group.resources.gpu for replica in self._replicas)
        for rank, replica in enumerate(self._replicas):
            variables = addresses.variables(rank, self._restarts)
            # A replica that asked for no GPU would otherwise take memory on the others' GPUs.
            if uses_gpus and not replica.worker_group.resources.gpu:
                variables["CUDA_VISIBLE_DEVICES"] = replica.role.env.get("CUDA_VISIBLE_DEVICES", "")
            replica.run(
                variables=variables,
                defaults=addresses.defaults(rank),
                ports=addresses.ports,
                marker=str(self._marker),
                expands=replica.role.expands,
                templates=replica.role.templates,
                warning=self._signal,
            )

    def _watch(self) -> None:
        """Wait until the group succeeds or a replica fails, and warn if they never connect."""

        def is_over() -> bool:
            # No finished replica will run again, short of a preemption.
            if self._restarts - self._preemptions == self._group.restarts:
                for replica in self._replicas:
                    if replica.exit and not replica.exit.status:
                        replica.release()
            return bool(self._has_succeeded() or self._failed())

        if self._wait(is_over, self._settings.warn_after or math.inf):
            return
        if self._warn_if_alone():
            self._wait(lambda: is_over() or self._have_connected())
            if self._have_connected():
                inform("The replicas have now met, so they are not working alone after all.")
        self._wait(is_over)

    def _wind_down(self) -> None:
        """Give the other replicas time to finish after a success, and then stop them."""
        others = [r for r in self._replicas if r.role.name != SERVERS]
        self._wait(
            lambda: not self._running(others), _SECONDS_TO_FOLLOW_THE_CHIEF, interruptible=False
        )
        if running := self._running():
            inform(f"The group has succeeded. Stopping {_list_names(running)}.")
        self._halt(running, _SECONDS_TO_STOP)
        for replica in self._failed():
            notice(f"The group has succeeded, though {_describe_exit(replica)}.")
        self._warn_if_alone()

    def _warn_if_alone(self) -> bool:
        if not self._may_warn or self._have_connected():
            return False
        self._may_warn = False
        notice(_describe_isolation(len(self._replicas)))
        return True

    def _have_connected(self) -> bool:
        """Whether any replica has listened on its own port, or has connected to another on any."""
        callers = {call: replica for replica in self._replicas for call in replica.calls}
        return any(replica.has_listened for replica in self._replicas) or any(
            callers.get((far, near), caller) is not caller
            for (near, far), caller in callers.items()
        )

    def _report(self, failed: list[Replica]) -> bool:
        """Say what failed, and return whether the group is to start again."""
        first, limit = failed[0], self._group.restarts
        ending = first.exit or ReplicaExit(1, "")
        if ending.was_lost and _PREEMPTED in ending.cause:
            self._preemptions += 1
            say(text := f"{first.name} {ending.cause}. The group starts again.")
            record_event("warning", text)
            return True
        used = self._restarts - self._preemptions
        rule = first.role.restart
        may = rule == "on-failure" or (rule == "if-killed" and ending.was_killed)
        restarts = may and not ending.is_permanent and used < limit
        summary = _summarise_failure(failed, len(self._replicas))
        if restarts:
            next_step = f"The group starts again ({used + 1} of {limit})."
        elif may and used:
            next_step = f"The group has used all of its restarts ({limit})."
        elif limit and not may:
            next_step = f"The group does not start again, since that role has `restart: {rule}`."
        else:
            next_step = ""
        others = _find_suspects((r for r in self._replicas if r not in failed), failed)
        say(_describe_failure(summary, failed, others, next_step, self._name))
        record_event("error", f"{summary} {next_step}".strip())
        if not restarts:
            _write_reason(summary)
        return restarts

    def _halt(
        self,
        replicas: list[Replica],
        seconds: float,
        number: int = signal.SIGTERM,
        politely: bool = False,
    ) -> None:
        """Signal the commands that still run, and wait. Each is killed after `seconds`."""
        for replica in (running := self._running(replicas)):
            replica.send("halt", seconds=seconds, number=number, politely=politely)
        # This needs no timeout: an agent kills its command after `seconds`, or its job is lost.
        self._wait(lambda: not self._running(replicas), interruptible=False)
        killed = [r for r in running if r.exit and r.exit.was_halted and r.exit.status == _KILLED]
        if killed and seconds:
            notice(
                f"{_list_names(killed)} did not stop within {seconds:g} s, and had to be killed."
            )

    def _running(self, among: Iterable[Replica] | None = None) -> list[Replica]:
        return [r for r in (self._replicas if among is None else among) if r.is_running]

    def _failed(self) -> list[Replica]:
        return [replica for replica in self._replicas if replica.exit and replica.exit.is_failure]

    def _deciding_replicas(self) -> list[Replica]:
        names = set(self._group.succeeds_with)
        return [replica for replica in self._replicas if replica.name in names]

    def _has_succeeded(self) -> bool:
        return all(
            replica.exit and not replica.exit.status for replica in self._deciding_replicas()
        )

    def _wait(
        self, is_done: Callable[[], object], seconds: float = math.inf, interruptible: bool = True
    ) -> bool:
        """Wait until `is_done`, or return False after `seconds`.

        If `interruptible`, a request to stop the run raises `_StopRequested`.
        """
        deadline = time.monotonic() + seconds
        while not (interruptible and reporting.should_stop()):
            self._wakeup.clear()
            if is_done():
                return True
            if time.monotonic() > deadline:
                return False
            self._wakeup.wait(0.05)
        raise _StopRequested


# Which replica failed first.


def _by_likely_cause(failed: Iterable[Replica]) -> list[Replica]:
    return sorted(failed, key=lambda replica: (_adjusted_failure_time(replica), replica.failed_at))


def _adjusted_failure_time(replica: Replica) -> float:
    """Return when a replica failed, moved earlier if its peers cannot have caused it."""
    assert replica.exit
    if replica.exit.was_lost:  # A lost job is noticed late, and is never a peer's doing.
        return -math.inf
    # SIGABRT is how libraries often take a peer's death.
    was_killed = replica.exit.was_killed and replica.exit.status != 128 + signal.SIGABRT
    return replica.failed_at - (_SECONDS_OF_HEAD_START if was_killed else 0)


def _find_suspects(others: Iterable[Replica], failed: Sequence[Replica]) -> list[Replica]:
    """Return the replicas that began a traceback before any failure, and may be slow to exit."""
    first = min(map(_adjusted_failure_time, failed), default=-math.inf)
    return [replica for replica in others if 0 <= first - replica.traceback_at < SECONDS_OF_DYING]


# Messages.


def _list_names(replicas: Sequence[Replica]) -> str:
    return first_few([replica.name for replica in replicas], _MOST_NAMED)


def _describe_exit(replica: Replica) -> str:
    assert replica.exit
    return f"{replica} {replica.exit.cause}"


def _summarise_failure(failed: Sequence[Replica], size: int) -> str:
    first = failed[0]
    assert first.exit
    if first.exit.is_permanent:
        return f"The group cannot start: {_describe_exit(first)}."
    failed_first = "failed first" if size > 1 else "failed"
    return f"{first} {failed_first}: it {first.exit.cause}."


def _describe_failure(
    summary: str, failed: Sequence[Replica], suspects: Sequence[Replica], next_step: str, run: str
) -> str:
    first, *others = failed
    assert first.exit
    lines = ["", summary]
    if first.last_lines:
        lines += "", textwrap.indent("\n".join(first.last_lines), "    "), ""
    if first.exit.status == 128 + signal.SIGILL:
        lines.append(
            "Install a build of the library for older CPUs, or keep the role to newer machines. "
            "`roving doctor` lists the features that they lack."
        )
    if others and not first.exit.is_permanent:
        lines.append(f"Then {_list_names(others)} failed too.")
    if suspects:
        lines.append(
            f"The cause may be in {_list_names(suspects)}, which printed a traceback before "
            "that but did not exit."
        )
    if first.last_lines and not first.exit.is_permanent:
        lines.append(f"All of its output: roving logs {shlex.quote(run)} --job {first.name}")
    return "\n".join([*lines, next_step]).rstrip()


def _describe_start_timeout(replicas: Sequence[Replica], seconds: float) -> str:
    missing = [replica for replica in replicas if not replica.endpoint]
    reason = next(filter(None, (replica.why_pending for replica in missing)), "still starting")
    return (
        f"The group cannot start: {len(replicas) - len(missing)} of {len(replicas)} replicas have "
        f"waited {seconds:g} s (`start_timeout`) for {_list_names(missing)}: "
        f"{reason.rstrip('.')}. No command was run. "
        "Ask for less, or on Slurm for one allocation: --nodes 2 or more."
    )


def _describe_placement(replicas: Sequence[Replica]) -> str:
    hosts = Counter(replica.host for replica in replicas)
    shares = [f"{count} on {host}" for host, count in sorted(hosts.items())]
    where = f": {', '.join(shares)}" if len(hosts) <= 8 else f" on {len(hosts)} hosts"
    return f"{len(replicas)} {'replicas are' if replicas[1:] else 'replica is'} running{where}."


def _placement_warnings(replicas: Sequence[Replica], is_here: bool) -> Iterator[str]:
    if is_here:
        wanted = sum(replica.worker_group.resources.gpu or 0 for replica in replicas)
        there = len(visible_gpus())
        if 0 < there < wanted:
            yield f"The replicas ask for {wanted} GPUs, and share the {there} of this machine."
        return
    ((host, count),) = Counter(replica.host for replica in replicas).most_common(1)
    crowd = [r for r in replicas if r.host == host and not r.worker_group.resources.cpu]
    cpus = max((replica.endpoint["cpus"] for replica in crowd if replica.endpoint), default=0)
    is_lopsided = count >= _FEWEST_CROWDED and count > 3 / 4 * len(replicas)
    if (
        is_lopsided
        and len(crowd) > cpus
        and not any(r.worker_group.backend.counts_cpus for r in crowd)
    ):
        yield (
            f"{count} of {len(replicas)} replicas are on {host}, and share its {cpus} CPUs. They "
            "ask for no `cpu`, so that machine seemed to have room. Give each role the `cpu` that "
            "it needs, and check that nothing keeps them off the other machines."
        )


def _describe_isolation(size: int) -> str:
    return (
        f"No replica has yet listened on the address that it was given, so each of the {size} may "
        "be doing the whole job alone: TF_CONFIG and RANK divide no work by themselves. Use a "
        "tf.distribute strategy, torch.distributed.init_process_group() or "
        "jax.distributed.initialize(). If they need not talk, set `warn_after` to 0."
    )


# The program.


def _write_reason(text: str) -> None:
    """Leave the reason for a failure to the job runner, which puts it in `run.json`."""
    with contextlib.suppress(OSError):
        Path(os.environ[WORK_DIR], REASON).write_text(text, "utf-8")


def main() -> None:
    show_notices()
    reporting.should_stop()  # From now on the job runner leaves the stopping to this process.
    plan = msgspec.json.decode(reporting.submitted_file(FILE).read_bytes(), type=GroupPlan)
    marker = reporting.run_dir() / f".group-{os.urandom(4).hex()}"
    try:
        marker.touch()
        sys.exit(GroupController(plan, marker).run())
    except RovingError as error:
        say(str(error))
        record_event("error", str(error))
        _write_reason(str(error))
        sys.exit(1)
    except KeyboardInterrupt:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        marker.unlink(missing_ok=True)
        signal.raise_signal(signal.SIGINT)
    finally:
        write_metrics()
        marker.unlink(missing_ok=True)


if __name__ == "__main__":
    main()
