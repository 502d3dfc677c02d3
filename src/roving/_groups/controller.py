"""The driver of a group: it starts the replicas together, restarts them, and says how it went.

Which replica failed first. The first to be heard of is often its victim.

What the conductor tells people.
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

from roving import backends as _backends
from roving._config.resources import Resources
from roving._config.sources import restore
from roving._core import rendezvous, reporting
from roving._core.worker_group import WorkerGroup
from roving._errors import RovingError
from roving._groups.replica import SECONDS_OF_DYING, Exit, Replica, write_metrics
from roving._groups.spec import FILE, SERVERS, Plan
from roving._messages import inform, notice, record_event, say, show_notices
from roving._runner.job_runner import GRACE_SECONDS, REASON
from roving._runner.sysinfo import visible_gpus
from roving._variables import WORK_DIR

# A killed process's peers know of it a little before its usher does.
_SECONDS_OF_HEAD_START = 0.5


def in_order(failed: Iterable[Replica]) -> list[Replica]:
    return sorted(failed, key=lambda replica: (_struck_at(replica), replica.failed_at))


def _struck_at(replica: Replica) -> float:
    assert replica.exit
    if replica.exit.was_lost:  # That is noticed late, and is never a peer's doing.
        return -math.inf
    # SIGABRT is how libraries often take a peer's death.
    is_struck = replica.exit.was_killed and replica.exit.status != 128 + signal.SIGABRT
    return replica.failed_at - _SECONDS_OF_HEAD_START * is_struck


def suspects(others: Iterable[Replica], failed: Sequence[Replica]) -> list[Replica]:
    """Those that began a traceback before any of the failures, and may be slow to exit."""
    first = min(map(_struck_at, failed), default=-math.inf)
    return [replica for replica in others if 0 <= first - replica.traceback_at < SECONDS_OF_DYING]


_MOST_NAMED = 4
_FEWEST_CROWDED = 4


def names(replicas: Sequence[Replica]) -> str:
    named = ", ".join(replica.name for replica in replicas[:_MOST_NAMED])
    return named + f" and {len(replicas) - _MOST_NAMED} more" * (len(replicas) > _MOST_NAMED)


def fate(replica: Replica) -> str:
    assert replica.exit
    return f"{replica} {replica.exit.cause}"


def headline(failed: Sequence[Replica], size: int) -> str:
    first = failed[0]
    assert first.exit
    if first.exit.is_permanent:
        return f"The group cannot start: {fate(first)}."
    return f"{first} failed{' first' * (size > 1)}: it {first.exit.cause}."


def failure(
    headline: str, failed: Sequence[Replica], suspects: Sequence[Replica], sequel: str, run: str
) -> str:
    first, *others = failed
    assert first.exit
    lines = ["", headline]
    if first.last_lines:
        lines += "", textwrap.indent("\n".join(first.last_lines), "    "), ""
    if first.exit.status == 128 + signal.SIGILL:
        lines.append(
            "Install a build of the library for older CPUs, or keep the role to newer machines. "
            "`roving doctor` lists the features that they lack."
        )
    if others and not first.exit.is_permanent:
        lines.append(f"Then {names(others)} failed too.")
    if suspects:
        lines.append(
            f"The cause may be in {names(suspects)}, which printed a traceback before that but did "
            "not exit."
        )
    if first.last_lines and not first.exit.is_permanent:
        lines.append(f"All of its output: roving logs {shlex.quote(run)} --job {first.name}")
    return "\n".join([*lines, sequel]).rstrip()


def half_started(replicas: Sequence[Replica], seconds: float) -> str:
    missing = [replica for replica in replicas if not replica.card]
    reason = next(filter(None, (replica.why_pending for replica in missing)), "still starting")
    return (
        f"The group cannot start: {len(replicas) - len(missing)} of {len(replicas)} replicas have "
        f"waited {seconds:g} s (`start_timeout`) for {names(missing)}: {reason.rstrip('.')}. "
        "No command was run. Ask for less, or on Slurm for one allocation: --nodes 2 or more."
    )


def placement(replicas: Sequence[Replica]) -> str:
    hosts = Counter(replica.host for replica in replicas)
    shares = [f"{count} on {host}" for host, count in sorted(hosts.items())]
    where = f": {', '.join(shares)}" if len(hosts) <= 8 else f" on {len(hosts)} hosts"
    return f"{len(replicas)} {'replicas are' if replicas[1:] else 'replica is'} running{where}."


def of_placement(replicas: Sequence[Replica], is_here: bool) -> Iterator[str]:
    if is_here:
        wanted, there = (
            sum(r.worker_group.resources.gpu or 0 for r in replicas),
            len(visible_gpus()),
        )
        if 0 < there < wanted:
            yield f"The replicas ask for {wanted} GPUs, and share the {there} of this machine."
        return
    ((host, count),) = Counter(replica.host for replica in replicas).most_common(1)
    crowd = [r for r in replicas if r.host == host and not r.worker_group.resources.cpu]
    cpus = max((replica.card["cpus"] for replica in crowd if replica.card), default=0)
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


def all_alone(size: int) -> str:
    return (
        f"No replica has yet listened on the address that it was given, so each of the {size} may "
        "be doing the whole job alone: TF_CONFIG and RANK divide no work by themselves. Use a "
        "tf.distribute strategy, torch.distributed.init_process_group() or "
        "jax.distributed.initialize(). If they need not talk, set `warn_after` to 0."
    )


_SECONDS_TO_HEAR_OTHERS = 2.0
_SECONDS_FOR_SUSPECTS = 10.0
_SECONDS_TO_FOLLOW_THE_CHIEF = 15.0
_SECONDS_TO_OBEY = 15.0
_SECONDS_TO_LEAVE = 5.0
_SECONDS_TO_SAVE = GRACE_SECONDS - _SECONDS_TO_LEAVE
_KILLED = 128 + signal.SIGKILL


class _Stopped(Exception):
    """The run has been asked to stop."""


class GroupController:
    def __init__(self, plan: Plan, marker: Path) -> None:
        """A replica that can see the file `marker` has the run folder on a disk of its own."""
        self._name, self._group, self._marker = plan.name, plan.group, marker
        self._news = threading.Event()
        self._replicas: list[Replica] = []
        self._restarts = 0
        for role in plan.group.roles:
            settings = restore(plan.settings[role.name], _backends.option_types)
            worker_group = WorkerGroup(
                Resources(role.cpu, role.gpu, role.memory), 1, role.name, settings
            )
            self._replicas += (
                Replica(n, role, worker_group, self._news.set) for n in role.replica_names
            )
        self._backend = worker_group.backend
        self._settings = worker_group.backend.settings
        self._may_warn = len(self._replicas) > 1 and bool(self._settings.warn_after)

    def run(self) -> int:
        try:
            while (failed := self._attempt()) and self._report(failed):
                self._restarts += 1
            return failed[0].exit.status if failed and failed[0].exit else 0
        except _Stopped:
            self._halt(self._replicas, _SECONDS_TO_SAVE, politely=True)
            return 0 if self._has_succeeded() else 128 + signal.SIGTERM
        except KeyboardInterrupt:
            self._pass_on_ctrl_c()
            raise
        finally:
            self._halt(self._replicas, _SECONDS_TO_OBEY)
            for replica in self._replicas:
                replica.release()
            self._wait(lambda: not any(r.has_job for r in self._replicas), _SECONDS_TO_LEAVE, False)

    def _attempt(self) -> list[Replica]:
        """The replicas that failed, with the likeliest cause first."""
        if meeting := self._gather():
            self._start(meeting)
            self._watch()
        if not self._has_succeeded():
            self._hear_the_rest()
            self._halt(self._replicas, _SECONDS_TO_OBEY)
            if not self._had_succeeded_already():
                return in_order(self._failed())
        self._wind_down()
        return []

    def _hear_the_rest(self) -> None:
        self._wait(lambda: not self._running(), _SECONDS_TO_HEAR_OTHERS)
        self._wait(lambda: not suspects(self._running(), self._failed()), _SECONDS_FOR_SUSPECTS)

    def _had_succeeded_already(self) -> bool:
        """A chief's success is heard only after its files, and a worker may fail meanwhile."""
        first_failure = min(replica.ended_at for replica in self._failed())
        return self._has_succeeded() and all(r.ended_at < first_failure for r in self._deciders())

    def _pass_on_ctrl_c(self) -> None:
        try:
            if self._running():
                inform("Stopping the replicas. Ctrl-C again kills them.")
            self._halt(self._replicas, _SECONDS_TO_SAVE, signal.SIGINT)
        except KeyboardInterrupt:
            self._halt(self._replicas, 0)

    def _gather(self) -> rendezvous.Rendezvous | None:
        """No command runs until every replica has its machine, its ports and a way to its peers."""
        replicas, settings, began = self._replicas, self._settings, time.time()
        for worker_group, alike in itertools.groupby(
            replicas, lambda replica: replica.worker_group
        ):
            worker_group.expect(len(list(alike)))
        for replica in replicas:
            replica.begin_attempt()
        self._wait(lambda: self._failed() or any(replica.host for replica in replicas))
        seconds = rendezvous.seconds_to_gather(self._backend)
        unasked = dict(enumerate(replicas))

        def prepare_those_that_came() -> bool:
            for rank, replica in [pair for pair in unasked.items() if pair[1].host]:
                unasked.pop(rank).prepare(
                    began,
                    count=rendezvous.ports_for(rank),
                    ports=settings.replica_ports,
                    interface=settings.interface,
                    workdir=replica.role.workdir,
                )
            return all(replica.card for replica in replicas)

        if not self._wait(lambda: prepare_those_that_came() or self._failed(), seconds):
            raise RovingError(half_started(replicas, seconds))
        return None if self._failed() else self._meet()

    def _meet(self) -> rendezvous.Rendezvous | None:
        members = [
            rendezvous.Member(
                replica.name,
                replica.role.name,
                replica.host,
                replica.card or {},
                bool(replica.worker_group.resources.gpu),
                math.ceil(replica.worker_group.resources.cpu or 0),
            )
            for replica in self._replicas
        ]
        meeting = rendezvous.Rendezvous(members, self._settings.start_timeout)
        for rank, replica in enumerate(self._replicas):
            replica.tell("reach", cards=meeting.cards_for(rank), seconds=meeting.seconds)
        self._wait(lambda: all(r.reached is not None or r.exit for r in self._replicas))
        if self._failed():
            return None
        meeting.settle([replica.reached or [] for replica in self._replicas])
        return meeting

    def _start(self, meeting: rendezvous.Rendezvous) -> None:
        inform(placement(self._replicas))
        for warning in of_placement(self._replicas, self._backend.is_here):
            notice(warning)
        uses_gpus = any(replica.worker_group.resources.gpu for replica in self._replicas)
        for rank, replica in enumerate(self._replicas):
            variables = meeting.variables(rank, self._restarts)
            if (
                uses_gpus and not replica.worker_group.resources.gpu
            ):  # It would take memory on the others'.
                variables["CUDA_VISIBLE_DEVICES"] = replica.role.env.get("CUDA_VISIBLE_DEVICES", "")
            replica.run(
                variables=variables,
                defaults=meeting.defaults(rank),
                ports=meeting.ports,
                marker=str(self._marker),
                expands=replica.role.expands,
                templates=replica.role.templates,
            )

    def _watch(self) -> None:
        def is_over() -> bool:
            if self._restarts == self._group.restarts:  # No one will be needed again.
                for replica in self._replicas:
                    if replica.exit and not replica.exit.status:
                        replica.release()
            return bool(self._has_succeeded() or self._failed())

        if self._wait(is_over, self._settings.warn_after or math.inf):
            return
        if self._warn_if_alone():
            self._wait(lambda: is_over() or self._have_met())
            if self._have_met():
                inform("The replicas have now met, so they are not working alone after all.")
        self._wait(is_over)

    def _wind_down(self) -> None:
        others = [r for r in self._replicas if r.role.name != SERVERS]
        self._wait(lambda: not self._running(others), _SECONDS_TO_FOLLOW_THE_CHIEF, False)
        if running := self._running():
            inform(f"The group has succeeded. Stopping {names(running)}.")
        self._halt(running, _SECONDS_TO_OBEY)
        for replica in self._failed():
            notice(f"The group has succeeded, though {fate(replica)}.")
        self._warn_if_alone()

    def _warn_if_alone(self) -> bool:
        if not self._may_warn or self._have_met():
            return False
        self._may_warn = False
        notice(all_alone(len(self._replicas)))
        return True

    def _have_met(self) -> bool:
        """On their own ports, or on any others."""
        callers = {call: replica for replica in self._replicas for call in replica.calls}
        return any(replica.has_listened for replica in self._replicas) or any(
            callers.get((far, near), caller) is not caller
            for (near, far), caller in callers.items()
        )

    def _report(self, failed: list[Replica]) -> bool:
        """Say what happened, and whether the group is to start again."""
        first, limit = failed[0], self._group.restarts
        ending = first.exit or Exit(1, "")
        rule = first.role.restart
        may = rule == "on-failure" or (rule == "if-killed" and ending.was_killed)
        restarts = may and not ending.is_permanent and self._restarts < limit
        summary = headline(failed, len(self._replicas))
        if restarts:
            sequel = f"The group starts again ({self._restarts + 1} of {limit})."
        elif may and self._restarts:
            sequel = f"The group has used all of its restarts ({limit})."
        elif limit and not may:
            sequel = f"The group does not start again, since that role has `restart: {rule}`."
        else:
            sequel = ""
        others = suspects((r for r in self._replicas if r not in failed), failed)
        say(failure(summary, failed, others, sequel, self._name))
        record_event("error", f"{summary} {sequel}".strip())
        if not restarts:
            _leave_reason(summary)
        return restarts

    def _halt(
        self,
        replicas: list[Replica],
        seconds: float,
        number: int = signal.SIGTERM,
        politely: bool = False,
    ) -> None:
        for replica in (running := self._running(replicas)):
            replica.tell("halt", seconds=seconds, number=number, politely=politely)
        self._wait(lambda: not self._running(replicas), heeds_stop=False)  # Or its job is lost.
        killed = [r for r in running if r.exit and r.exit.was_halted and r.exit.status == _KILLED]
        if killed and seconds:
            notice(f"{names(killed)} did not stop within {seconds:g} s, and had to be killed.")

    def _running(self, among: Iterable[Replica] | None = None) -> list[Replica]:
        return [r for r in (self._replicas if among is None else among) if r.is_running]

    def _failed(self) -> list[Replica]:
        return [replica for replica in self._replicas if replica.exit and replica.exit.is_failure]

    def _deciders(self) -> list[Replica]:
        names = set(self._group.succeeds_with)
        return [replica for replica in self._replicas if replica.name in names]

    def _has_succeeded(self) -> bool:
        return all(replica.exit and not replica.exit.status for replica in self._deciders())

    def _wait(
        self, is_done: Callable[[], object], seconds: float = math.inf, heeds_stop: bool = True
    ) -> bool:
        deadline = time.monotonic() + seconds
        while not (heeds_stop and reporting.should_stop()):
            self._news.clear()
            if is_done():
                return True
            if time.monotonic() > deadline:
                return False
            self._news.wait(0.05)
        raise _Stopped


def _leave_reason(text: str) -> None:
    """For the keeper, which puts it in `run.json`."""
    with contextlib.suppress(OSError):
        Path(os.environ[WORK_DIR], REASON).write_text(text, "utf-8")


def main() -> None:
    show_notices()
    reporting.should_stop()  # From now on the keeper leaves the stopping to this process.
    plan = msgspec.json.decode(reporting.submitted_file(FILE).read_bytes(), type=Plan)
    marker = reporting.run_dir() / f".group-{os.urandom(4).hex()}"
    try:
        marker.touch()
        sys.exit(GroupController(plan, marker).run())
    except RovingError as error:
        say(str(error))
        record_event("error", str(error))
        _leave_reason(str(error))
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
