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
from roving._runner import ports, sysinfo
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
    """One process of a `Ring`, as `ring.members` lists it."""

    rank: int
    """The member's number, from 0."""
    connected: bool = False
    """Whether the members have found each other, and so `ip` and `port` are set."""
    ip: str | None = None
    """The address at which the other members can reach it."""
    port: int | None = None
    """A port that is free for the member's own use. The first member's is `MASTER_PORT`."""
    exitcode: int | None = None
    """Its `Process.exitcode`, which is set in the process that called `run` when that ends."""


class Ring:
    """Runs a function in several processes that start together and know each other's addresses.

    torchrun's variables are set in each member, so `torch.distributed.init_process_group()` needs
    no arguments. In a member, `ring.rank` is its own number, and `ring.members` lists them all.

    Args:
        processes: How many members to start.
        func: Each member calls `func(rank, size)`. Its `meta` says what a member needs.
        initializer: Each member first calls `initializer(ring)`.
        initargs: Any value, which is kept as `ring.initargs`.

    Raises:
        UsageError: `processes` is not a whole number of at least 1.
        TypeError: `func` or `initializer` is not callable.

    Example:
        >>> ranks = roving.Queue()
        >>> roving.Ring(2, lambda rank, size: ranks.put(rank)).run()
        >>> sorted([ranks.get(), ranks.get()])
        [0, 1]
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
        """Start the members, and wait until they have all ended.

        Raises:
            WorkerLost: A member failed. The others are ended, and the error is about the first.
            RovingError: Not all of the members started in time, or they cannot reach each other.
        """
        from roving._core.worker_group import WorkerGroup

        self.members = [RingMember(rank) for rank in range(self.size)]
        worker_group = WorkerGroup(_resources.of(self.func) or _resources.Resources())
        worker_group.expect(self.size)
        group = _ProcessGroup(worker_group)
        try:
            for rank in range(self.size):
                group.start(self, rank)
            self._rendezvous(group, worker_group)
            group.join()
        finally:
            worker_group.close()
            group.end()
            for member, process in zip(self.members, group.processes, strict=False):
                member.exitcode = process.exitcode

    def _rendezvous(self, group: _ProcessGroup, worker_group: WorkerGroup) -> None:
        """Have the members find addresses that work, and tell each one of all the others."""
        needs, patience = worker_group.resources, rendezvous.seconds_to_gather(worker_group.backend)
        facts = math.ceil(needs.gpu or 0), math.ceil(needs.cpu or 0)
        endpoints = group.receive_all(patience)
        members = [
            rendezvous.Participant(process.name, "worker", process._worker.host, endpoint, *facts)
            for process, endpoint in zip(group.processes, endpoints, strict=True)
        ]
        exchange = rendezvous.Rendezvous(members, patience, worker_group.backend.settings.interface)
        group.send_each(lambda rank: (exchange.endpoints_for(rank), exchange.seconds))
        exchange.settle(group.receive_all(math.inf))
        for member, address, endpoint in zip(
            self.members, exchange.addresses, endpoints, strict=True
        ):
            member.connected, member.ip, member.port = True, address, endpoint["ports"][-1]
        group.send_each(
            lambda n: (self.members, exchange.variables(n), exchange.network_defaults(n))
        )


class _ProcessGroup:
    """A ring's processes, and a pipe to each. Every wait ends when one of them fails."""

    def __init__(self, worker_group: WorkerGroup) -> None:
        self._worker_group = worker_group
        self.processes: list[Process] = []
        self._pipes: list[Connection] = []
        self._failing: set[int] = set()
        self._last_heard: dict[int, float] = {}
        """When each told of its error, or fell silent."""

    def start(self, ring: Ring, rank: int) -> None:
        settings = self._worker_group.backend.settings
        near, far = Pipe()
        self._pipes.append(near)
        member = functools.partial(_member_main, ring, rank, far)
        arguments = settings.replica_ports, settings.interface
        with far:
            process = Process(name=f"Rank {rank}", target=member, args=arguments)
            process._start_in(self._worker_group)
        self.processes.append(process)

    def send_each(self, message_for: Callable[[int], object]) -> None:
        for rank, pipe in enumerate(self._pipes):
            try:
                pipe.send(message_for(rank))
            except (OSError, WorkerLost):
                continue  # The next wait finds out why.

    def receive_all(self, patience: float) -> list[Any]:
        """Return one message from each process.

        `patience` is in seconds from the first of them, since until then no machine is held.
        """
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
        for pipe in self._pipes:
            pipe.close()

    def _living(self) -> list[Process]:
        return [process for process in self.processes if process.exitcode is None]

    def _listen(self, seconds: float) -> dict[int, Any]:
        pipes = {pipe: rank for rank, pipe in enumerate(self._pipes) if not pipe.closed}
        sources = [*pipes, *(process.sentinel for process in self._living())]
        answers = {}
        for pipe in pipes.keys() & wait(sources, max(0, min(seconds, 1))):
            try:
                answer = pipe.recv()
            except (EOFError, OSError, WorkerLost):
                self._last_heard.setdefault(pipes[pipe], time.monotonic())
                pipe.close()
                continue
            if answer is None:
                self._last_heard[pipes[pipe]] = time.monotonic()
                self._failing.add(pipes[pipe])
            else:
                answers[pipes[pipe]] = answer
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
        """Estimate when a process failed, so that the cause is told from its effects."""
        code = self.processes[rank].exitcode
        if rank not in self._failing and code == -signal.SIGKILL:  # A lost job is noticed late.
            return -math.inf
        # SIGABRT is how libraries often take a peer's death.
        is_struck = rank not in self._failing and code != -signal.SIGABRT
        return self._last_heard.get(rank, time.monotonic()) - _SECONDS_OF_HEAD_START * is_struck


def _member_main(ring: Ring, rank: int, pipe: Connection, port_range: str, interface: str) -> None:
    """In a member: take part in the rendezvous, and then run the ring's functions."""
    try:
        reservation = ports.PortReservation(rendezvous.ports_for(rank), port_range, interface)
        pipe.send(reservation.endpoint)
        pipe.send(ports.reach(*pipe.recv()))
        ring.rank, (ring.members, variables, defaults) = rank, pipe.recv()
        reservation.hand_over()
        os.environ.update({**defaults, **os.environ, **variables})
        for name in sysinfo.misleading_variables():
            os.environ.pop(name, None)
        own = ring.members[rank]
        rendezvous.own_address = own.ip or "", own.port or 0, defaults["GLOO_SOCKET_IFNAME"]
        if ring.initializer:
            ring.initializer(ring)
        ring.func(rank, ring.size)
    except BaseException as error:
        if not isinstance(error, SystemExit) or error.code:
            pipe.send(None)  # Now, since its peers may fail too, and be quicker to exit.
        raise
