"""`Ring`: a function in several processes that know each other's addresses, as in Fiber."""

from __future__ import annotations

import dataclasses
import functools
import math
import os
import signal
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from roving._config import resources as _resources
from roving._core import rendezvous
from roving._errors import RovingError, UsageError, WorkerLost
from roving._runner import ports as berth
from roving.connection import Connection, Pipe, wait
from roving.process import Process

if TYPE_CHECKING:
    from roving._core.worker_group import WorkerGroup

__all__ = ["Ring", "RingMember"]

_SECONDS_TO_HEAR_OTHERS = 2.0
_SECONDS_TO_OBEY = 5.0
# A killed process's peers know of it a little before its parent does.
_SECONDS_OF_HEAD_START = 0.5


@dataclasses.dataclass
class RingMember:
    rank: int
    connected: bool = False
    ip: str | None = None
    port: int | None = None
    """Free for the member's own use. The first member's is `MASTER_PORT`."""
    exitcode: int | None = None
    """In the process that called `run`, once it has ended: as `Process.exitcode`."""


class Ring:
    """Each of `processes` members calls `initializer(ring)`, and then `func(rank, size)`.

    By then torchrun's variables are set, so `torch.distributed.init_process_group()` needs no
    arguments. `initargs` is kept as `ring.initargs`. Members are sized by the `meta` of `func`.
    """

    def __init__(
        self,
        processes: int,
        func: Callable[[int, int], object],
        initializer: Callable[[Ring], object] | None = None,
        initargs: Any = None,
    ) -> None:
        if not isinstance(processes, int) or processes < 1:
            raise UsageError(f"A ring needs at least 1 process, not {processes!r}.")
        if not callable(func) or not (initializer is None or callable(initializer)):
            raise TypeError("func and initializer must be callables")
        self.size, self.rank = processes, 0
        self.func, self.initializer, self.initargs = func, initializer, initargs
        self.members = [RingMember(rank) for rank in range(processes)]

    def run(self) -> None:
        """Wait for every member. If one fails, end the rest, and raise `WorkerLost` about it."""
        from roving._core.worker_group import WorkerGroup

        self.members = [RingMember(rank) for rank in range(self.size)]
        worker_group = WorkerGroup(_resources.of(self.func) or _resources.Resources())
        worker_group.expect(self.size)
        company = _Company(worker_group)
        try:
            for rank in range(self.size):
                company.start(self, rank)
            self._introduce(company, worker_group)
            company.join()
        finally:
            worker_group.close()
            company.end()
            for member, process in zip(self.members, company.processes, strict=False):
                member.exitcode = process.exitcode

    def _introduce(self, company: _Company, worker_group: WorkerGroup) -> None:
        needs, patience = worker_group.resources, rendezvous.seconds_to_gather(worker_group.backend)
        facts = bool(needs.gpu), math.ceil(needs.cpu or 0)
        cards = company.hear_all(patience)
        members = [
            rendezvous.Member(process.name, "worker", process._worker.host, card, *facts)
            for process, card in zip(company.processes, cards, strict=True)
        ]
        meeting = rendezvous.Rendezvous(members, patience)
        company.tell_each(lambda rank: (meeting.cards_for(rank), meeting.seconds))
        meeting.settle(company.hear_all(math.inf))
        for member, address, card in zip(self.members, meeting.addresses, cards, strict=True):
            member.connected, member.ip, member.port = True, address, card["ports"][-1]
        company.tell_each(lambda n: (self.members, meeting.variables(n), meeting.interface(n)))


class _Company:
    """A ring's processes, and a line to each. Every wait ends when one of them fails."""

    def __init__(self, worker_group: WorkerGroup) -> None:
        self._worker_group = worker_group
        self.processes: list[Process] = []
        self._lines: list[Connection] = []
        self._failing: set[int] = set()
        self._last_heard: dict[int, float] = {}
        """When each told of its error, or fell silent."""

    def start(self, ring: Ring, rank: int) -> None:
        settings = self._worker_group.backend.settings
        near, far = Pipe()
        self._lines.append(near)
        member = functools.partial(_take_part, ring, rank, far)
        arguments = settings.replica_ports, settings.interface
        with far:
            process = Process(name=f"Rank {rank}", target=member, args=arguments)
            process._start_in(self._worker_group)
        self.processes.append(process)

    def tell_each(self, message_for: Callable[[int], object]) -> None:
        for rank, line in enumerate(self._lines):
            try:
                line.send(message_for(rank))
            except (OSError, WorkerLost):
                continue  # The next wait finds out why.

    def hear_all(self, patience: float) -> list[Any]:
        """`patience` counts from the first answer, since until then no machine is held."""
        answers: dict[int, Any] = {}
        deadline = math.inf
        while len(answers) < len(self.processes):
            answers |= self._listen(deadline - time.monotonic())
            self._raise_if_one_failed()
            if answers and deadline == math.inf:
                deadline = time.monotonic() + patience
            if time.monotonic() > deadline:
                late = next(p for n, p in enumerate(self.processes) if n not in answers)
                raise RovingError(
                    f"The ring cannot start: {len(answers)} of {len(self.processes)} members have "
                    f"waited {patience:g} s (`start_timeout`) for {late.name}: "
                    f"{late._worker.report()['reason'] or 'still starting'}."
                )
        return [answers[rank] for rank in range(len(answers))]

    def join(self) -> None:
        while self._living():
            self._listen(math.inf)
            self._raise_if_one_failed()
        self._raise_if_one_failed()

    def end(self) -> None:
        for process in self._living():
            process.terminate()
        deadline = time.monotonic() + _SECONDS_TO_OBEY
        for process in self.processes:
            process.join(max(0, deadline - time.monotonic()))
            if process.is_alive():
                process.kill()
                process.join()
        for line in self._lines:
            line.close()

    def _living(self) -> list[Process]:
        return [process for process in self.processes if process.exitcode is None]

    def _listen(self, seconds: float) -> dict[int, Any]:
        lines = {line: rank for rank, line in enumerate(self._lines) if not line.closed}
        sources = [*lines, *(process.sentinel for process in self._living())]
        answers = {}
        for line in lines.keys() & wait(sources, max(0, min(seconds, 1))):
            try:
                answer = line.recv()
            except (EOFError, OSError, WorkerLost):
                self._last_heard.setdefault(lines[line], time.monotonic())
                line.close()
                continue
            if answer is None:
                self._last_heard[lines[line]] = time.monotonic()
                self._failing.add(lines[line])
            else:
                answers[lines[line]] = answer
        return answers

    def _raise_if_one_failed(self) -> None:
        if not (self._failing or any(process.exitcode for process in self.processes)):
            return
        # The first to be heard of is often not the first to have failed.
        deadline = time.monotonic() + _SECONDS_TO_HEAR_OTHERS
        while self._living() and time.monotonic() < deadline:
            self._listen(deadline - time.monotonic())
        ended = {rank for rank, process in enumerate(self.processes) if process.exitcode}
        first = self.processes[min(sorted(self._failing | ended), key=self._failed_at)]
        first.join(_SECONDS_TO_OBEY)
        self.end()
        raise WorkerLost(f"The ring failed, and this came first: {first._worker.exit_message()}")

    def _failed_at(self, rank: int) -> float:
        code = self.processes[rank].exitcode
        if rank not in self._failing and code == -signal.SIGKILL:  # A lost job is noticed late.
            return -math.inf
        # SIGABRT is how libraries often take a peer's death.
        is_struck = rank not in self._failing and code != -signal.SIGABRT
        return self._last_heard.get(rank, time.monotonic()) - _SECONDS_OF_HEAD_START * is_struck


def _take_part(ring: Ring, rank: int, line: Connection, ports: str, interface: str) -> None:
    try:
        place = berth.PortReservation(rendezvous.ports_for(rank), ports, interface)
        line.send(place.card)
        line.send(berth.reach(*line.recv()))
        ring.rank, (ring.members, variables, own_interface) = rank, line.recv()
        place.hand_over()
        os.environ.update(variables)
        os.environ.setdefault("GLOO_SOCKET_IFNAME", own_interface)
        own = ring.members[rank]
        rendezvous.own_address = own.ip or "", own.port or 0, own_interface
        if ring.initializer:
            ring.initializer(ring)
        ring.func(rank, ring.size)
    except BaseException as error:
        if not isinstance(error, SystemExit) or error.code:
            line.send(None)  # Now, since its peers may fail too, and be quicker to exit.
        raise
