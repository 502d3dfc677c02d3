"""The driver of a group: it starts the replicas together, restarts them, and says how it went."""

import contextlib
import itertools
import math
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable
from pathlib import Path

import msgspec

from roving import _backends, _meeting
from roving._driver import reporting
from roving._driver.team import Team
from roving._errors import RovingError
from roving._notices import inform, notice, record_event, say, show_notices
from roving._resources import Resources
from roving._runs.roles import blame, reports
from roving._runs.roles.group import SERVERS
from roving._runs.roles.plan import FILE, Plan
from roving._runs.roles.replica import Exit, Replica, write_metrics
from roving._settings.sources import restore
from roving._standalone.keeper import GRACE_SECONDS, REASON
from roving._variables import WORK_DIR

_SECONDS_TO_HEAR_OTHERS = 2.0
_SECONDS_FOR_SUSPECTS = 10.0
_SECONDS_TO_FOLLOW_THE_CHIEF = 15.0
_SECONDS_TO_OBEY = 15.0
_SECONDS_TO_LEAVE = 5.0
_SECONDS_TO_SAVE = GRACE_SECONDS - _SECONDS_TO_LEAVE
_KILLED = 128 + signal.SIGKILL


class _Stopped(Exception):
    """The run has been asked to stop."""


class Conductor:
    def __init__(self, plan: Plan, marker: Path) -> None:
        """A replica that can see the file `marker` has the run folder on a disk of its own."""
        self._name, self._group, self._marker = plan.name, plan.group, marker
        self._news = threading.Event()
        self._replicas: list[Replica] = []
        self._restarts = 0
        for role in plan.group.roles:
            settings = restore(plan.settings[role.name], _backends.option_types)
            team = Team(Resources(role.cpu, role.gpu, role.memory), 1, role.name, settings)
            self._replicas += (Replica(n, role, team, self._news.set) for n in role.replica_names)
        self._backend = team.backend
        self._settings = team.backend.settings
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
                return blame.in_order(self._failed())
        self._wind_down()
        return []

    def _hear_the_rest(self) -> None:
        self._wait(lambda: not self._running(), _SECONDS_TO_HEAR_OTHERS)
        self._wait(
            lambda: not blame.suspects(self._running(), self._failed()), _SECONDS_FOR_SUSPECTS
        )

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

    def _gather(self) -> _meeting.Meeting | None:
        """No command runs until every replica has its machine, its ports and a way to its peers."""
        replicas, settings, began = self._replicas, self._settings, time.time()
        for team, alike in itertools.groupby(replicas, lambda replica: replica.team):
            team.expect(len(list(alike)))
        for replica in replicas:
            replica.begin_attempt()
        self._wait(lambda: self._failed() or any(replica.host for replica in replicas))
        seconds = _meeting.seconds_to_gather(self._backend)
        unasked = dict(enumerate(replicas))

        def prepare_those_that_came() -> bool:
            for rank, replica in [pair for pair in unasked.items() if pair[1].host]:
                unasked.pop(rank).prepare(
                    began,
                    count=_meeting.ports_for(rank),
                    ports=settings.replica_ports,
                    interface=settings.interface,
                    workdir=replica.role.workdir,
                )
            return all(replica.card for replica in replicas)

        if not self._wait(lambda: prepare_those_that_came() or self._failed(), seconds):
            raise RovingError(reports.half_started(replicas, seconds))
        return None if self._failed() else self._meet()

    def _meet(self) -> _meeting.Meeting | None:
        members = [
            _meeting.Member(
                replica.name,
                replica.role.name,
                replica.host,
                replica.card or {},
                bool(replica.team.resources.gpu),
                math.ceil(replica.team.resources.cpu or 0),
            )
            for replica in self._replicas
        ]
        meeting = _meeting.Meeting(members, self._settings.start_timeout)
        for rank, replica in enumerate(self._replicas):
            replica.tell("reach", cards=meeting.cards_for(rank), seconds=meeting.seconds)
        self._wait(lambda: all(r.reached is not None or r.exit for r in self._replicas))
        if self._failed():
            return None
        meeting.settle([replica.reached or [] for replica in self._replicas])
        return meeting

    def _start(self, meeting: _meeting.Meeting) -> None:
        inform(reports.placement(self._replicas))
        for warning in reports.of_placement(self._replicas, self._backend.is_here):
            notice(warning)
        uses_gpus = any(replica.team.resources.gpu for replica in self._replicas)
        for rank, replica in enumerate(self._replicas):
            variables = meeting.variables(rank, self._restarts)
            if uses_gpus and not replica.team.resources.gpu:  # It would take memory on the others'.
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
            inform(f"The group has succeeded. Stopping {reports.names(running)}.")
        self._halt(running, _SECONDS_TO_OBEY)
        for replica in self._failed():
            notice(f"The group has succeeded, though {reports.fate(replica)}.")
        self._warn_if_alone()

    def _warn_if_alone(self) -> bool:
        if not self._may_warn or self._have_met():
            return False
        self._may_warn = False
        notice(reports.all_alone(len(self._replicas)))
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
        restarts = may and not ending.is_hopeless and self._restarts < limit
        headline = reports.headline(failed, len(self._replicas))
        if restarts:
            sequel = f"The group starts again ({self._restarts + 1} of {limit})."
        elif may and self._restarts:
            sequel = f"The group has used all of its restarts ({limit})."
        elif limit and not may:
            sequel = f"The group does not start again, since that role has `restart: {rule}`."
        else:
            sequel = ""
        suspects = blame.suspects((r for r in self._replicas if r not in failed), failed)
        say(reports.failure(headline, failed, suspects, sequel, self._name))
        record_event("error", f"{headline} {sequel}".strip())
        if not restarts:
            _leave_reason(headline)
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
            notice(
                f"{reports.names(killed)} did not stop within {seconds:g} s, and had to be killed."
            )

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
        sys.exit(Conductor(plan, marker).run())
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
