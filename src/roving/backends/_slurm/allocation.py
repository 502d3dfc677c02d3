"""The allocation that a driver is in, and how its CPUs, GPUs and memory are divided among steps.

Slurm could divide them, but it gives each step whole cores, and hides from it the GPUs of its
neighbours, which NCCL must open. So steps overlap, and their claims are kept in a ledger on the
shared disk. Every driver in the allocation uses that ledger, so no two give away the same GPU.
A CPU is a thread, as in Slurm's own counts, and workers are not pinned to theirs.
"""

from __future__ import annotations

import contextlib
import fcntl
import glob
import itertools
import json
import math
import os
import re
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import NamedTuple

from roving._errors import RovingError, UsageError
from roving._runner.paths import is_open_as
from roving.backends import Resources

_NODES = re.compile(r"\sNodes=(\S+) CPU_IDs=(\S+) Mem=(\d+) GRES=(\S*)")
_GPUS = re.compile(r"(?:^|,)gpu:(?:([^:,(]+):)?(\d+)(?:\(IDX:(\d+))?")
_SECONDS_UNTIL_STALE = 86400
# The roles of a group have a thread each, and not every disk has locks.
_in_this_process = threading.Lock()


class Node(NamedTuple):
    """What an allocation has on one node."""

    cpus: int
    memory: int
    """In MB, or 0 if the site does not count memory."""
    gpus: list[str]
    """The type of each GPU, in the order in which a step sees them. It may be unknown, or ""."""


class Claim(NamedTuple):
    """One step's part of a node."""

    node: str
    cpus: float
    memory: int
    gpus: list[int]
    """Its places in `Node.gpus`."""
    weight: float
    """Its part in the node's load, by which steps are spread even if they claim nothing."""


class Request(NamedTuple):
    """What each of some steps is to claim."""

    needs: Resources
    gpu_type: str
    weight: float = 1
    is_replica: bool = False


class Allocation:
    """The Slurm allocation that this process is in.

    Args:
        run: Runs one of Slurm's commands, and returns what it printed.
        folder: Where the ledger is kept.

    Raises:
        UsageError: It is in none.
    """

    def __init__(self, run: Callable[[list[str]], str], folder: str) -> None:
        if "SLURM_JOB_ID" not in os.environ:
            raise UsageError('workers_as is "steps", but this driver is in no allocation.')
        self.id = os.environ["SLURM_JOB_ID"]
        listing = run(["scontrol", "--details", "show", "job", self.id])
        # The id of an array, or of a heterogeneous job, brings the records of all its parts.
        records = re.split(r"(?m)^(?=JobId=)", listing)
        record = next((each for each in records if each.startswith(f"JobId={self.id} ")), "")
        self.nodes = _read_nodes(record, os.environ.get("SLURM_JOB_CPUS_PER_NODE", ""))
        if not self.nodes:
            raise RovingError(
                f"Slurm lists no nodes for the job {self.id}, which SLURM_JOB_ID names. If it has "
                "ended, unset that variable."
            )
        # Slurm 22.05 refuses --gres in a job that gave a total, and not every site allows --gpus.
        self.gpus_option = "--gpus=" if re.search(r"\sTresPerJob=\S*gpu", record) else "--gres=gpu:"
        """The start of the option by which a step asks for a number of GPUs."""
        # A job that is requeued keeps its id, and may have left its claims behind.
        restarts = "".join(re.findall(r"\sRestarts=(\d+)", record)[:1])
        self._ledger = os.path.join(folder, f"claims-{self.id}-{restarts}")
        for ledger in glob.glob(f"{glob.escape(folder)}/claims-*"):
            with contextlib.suppress(OSError):  # A job that was killed has not removed its own.
                if time.time() - os.path.getmtime(ledger) > _SECONDS_UNTIL_STALE:
                    with _claims_in(ledger):
                        pass

    def room_for(self, request: Request) -> int:
        """Count how many such steps the allocation holds when it has no others."""
        return sum(
            request.needs.fits_in(
                Resources(node.cpus, len(_free_gpus(node, request, [])), node.memory or None)
            )
            for node in self.nodes.values()
        )

    def refuse_if_too_large(self, request: Request) -> None:
        """Raise if no node could ever hold such a step."""
        if not any(_fits(node, request, []) for node in self.nodes.values()):
            sizes = dict.fromkeys(map(_describe, self.nodes.values()))
            kind = f" of the type {request.gpu_type}" if request.gpu_type else ""
            raise UsageError(
                f"No node of the allocation {self.id} is large enough for {request.needs}{kind}: "
                f"each has {' or '.join(sizes)}. Ask for less, or for a larger allocation."
            )

    def claim(
        self, owner: str, requests: Iterable[tuple[str, Request]], avoid: Collection[str]
    ) -> dict[str, Claim]:
        """Find room for these named steps, and return the claims of those that have it.

        Args:
            owner: A folder. Its claims lapse when it is gone, as it is once its driver has ended.
            requests: Each step's name and request.
            avoid: Nodes to leave out, unless they are all that there are.
        """
        granted: dict[str, Claim] = {}
        with _claims_in(self._ledger) as by_owner:
            held: dict[str, list[Claim]] = {node: [] for node in self.nodes}
            for claims in by_owner.values():
                for claim in claims.values():
                    held[claim.node].append(claim)
            usable = {node: on_it for node, on_it in held.items() if node not in avoid} or held
            too_large = None
            for name, request in requests:
                if request != too_large and (new := self._place(request, usable)):
                    held[new.node].append(new)
                    granted[name] = new
                else:
                    too_large = request
            by_owner.setdefault(owner, {}).update(granted)
        return granted

    def release(self, owner: str, names: Collection[str]) -> None:
        with _claims_in(self._ledger) as by_owner:
            for name in names:
                by_owner.get(owner, {}).pop(name, None)

    def _place(self, request: Request, held: dict[str, list[Claim]]) -> Claim | None:
        """Choose the least loaded node that has room."""

        def load(name: str) -> float:
            if request.is_replica:  # A group's nodes are sized for equal numbers of replicas.
                return len(held[name])
            return sum(claim.weight for claim in held[name]) / self.nodes[name].cpus

        for name in sorted(held, key=load):
            if _fits(self.nodes[name], request, held[name]):
                cpus, count, memory = request.needs
                gpus = _free_gpus(self.nodes[name], request, held[name])[: int(count or 0)]
                return Claim(name, cpus or 0, memory or 0, gpus, request.weight)
        return None


@contextlib.contextmanager
def _claims_in(ledger: str) -> Iterator[dict[str, dict[str, Claim]]]:
    """Lock a ledger, and give the claims of living owners to be changed."""
    with _in_this_process, _locked(ledger) as fd:
        stored = json.loads(before := os.pread(fd, os.fstat(fd).st_size, 0) or b"{}")
        by_owner = {
            owner: {name: Claim(*fields) for name, fields in claims.items()}
            for owner, claims in stored.items()
            if os.path.isdir(owner)
        }
        yield by_owner
        if not any(by_owner.values()):
            os.unlink(ledger)
        elif (after := json.dumps(by_owner).encode()) != before:
            os.pwrite(fd, after.ljust(len(before)), 0)  # One write, which leaves no half.


@contextlib.contextmanager
def _locked(path: str) -> Iterator[int]:
    """Open and lock a file that whoever holds the lock may delete."""
    while True:
        fd = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            with contextlib.suppress(OSError):  # Lustre may be mounted without locks.
                fcntl.flock(fd, fcntl.LOCK_EX)
            if is_open_as(fd, path):
                yield fd
                return
        finally:
            os.close(fd)


def _free_gpus(node: Node, request: Request, held: list[Claim]) -> list[int]:
    taken = {place for claim in held for place in claim.gpus}
    return [
        place
        for place, kind in enumerate(node.gpus)
        if place not in taken and (kind == request.gpu_type or not (kind and request.gpu_type))
    ]


def _fits(node: Node, request: Request, held: list[Claim]) -> bool:
    cpus, gpus, memory = request.needs
    free_cpus = round(node.cpus - sum(claim.cpus for claim in held), 6)
    free_memory = (node.memory or math.inf) - sum(claim.memory for claim in held)
    pairs = (cpus, free_cpus), (memory, free_memory), (gpus, len(_free_gpus(node, request, held)))
    return all(wanted <= free for wanted, free in pairs if wanted)


def _describe(node: Node) -> str:
    return str(Resources(node.cpus, len(node.gpus), node.memory or None))


def _read_nodes(record: str, cpus_per_node: str) -> dict[str, Node]:
    """Read a job's nodes from its record, and their CPUs from a text such as "8(x2),4".

    A step may lack that text. The record's own CPUs are second best, since they include the
    threads that `--hint=nomultithread` leaves unused.
    """
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", cpus_per_node)
    cpus = (int(count) for count, times in runs for _ in range(int(times or 1)))
    nodes: dict[str, Node] = {}
    for names, ids, memory, resources in _NODES.findall(record):
        threads = len(list(_numbers(ids)))
        kinds = sorted(_GPUS.findall(resources), key=lambda found: int(found[2] or 0))
        gpus = [kind for kind, count, _ in kinds for _ in range(int(count))]
        nodes |= {name: Node(next(cpus, threads), int(memory), gpus) for name in _expand(names)}
    return nodes


def _expand(hosts: str) -> Iterator[str]:
    """Yield the names in a list such as "gpu[08-10,15],big"."""
    for pattern in re.findall(r"(?:\[.*?\]|[^,])+", hosts):
        parts = enumerate(re.split(r"[][]", pattern))
        choices = (_numbers(part) if n % 2 else [part] for n, part in parts)
        yield from map("".join, itertools.product(*choices))


def _numbers(spans: str) -> Iterator[str]:
    for first, last in re.findall(r"(\d+)(?:-(\d+))?", spans):
        yield from (str(n).zfill(len(first)) for n in range(int(first), int(last or first) + 1))
