"""What this machine gives its workers and drivers: its variables, and GPUs that others lack.

GPUs are claimed, so that simultaneous programs choose different ones. With none free, a program
shares one and says so, since a laptop must be able to rehearse what is written for a cluster.
"""

from __future__ import annotations

import contextlib
import math
import os
import threading
from collections import defaultdict
from collections.abc import Iterator
from typing import TYPE_CHECKING

from roving._messages import notice
from roving._runner import sysinfo

if TYPE_CHECKING:
    import socket

    from roving.backends import DriverSpec, Resources


def environment_for(needs: Resources) -> dict[str, str]:
    """Return a new process's variables, and warn if it asks for more than there is."""
    if needs.memory and needs.memory > sysinfo.memory():
        notice(f"Workers ask for {needs.memory} MB, more than this machine has.")
    if needs.gpu and (count := len(sysinfo.visible_gpus())) < needs.gpu:
        notice(f"Workers ask for gpu={needs.gpu}, and this machine has {count}.")
    return dict(os.environ)


def _claim(gpus: list[str], count: int) -> dict[str, socket.socket]:
    from roving._runner import gpu_claims

    return gpu_claims.claim(gpus, count, scope=os.environ.get("ROVING_HOME", ""))


@contextlib.contextmanager
def drivers_gpus(spec: DriverSpec, environment: dict[str, str]) -> Iterator[list[int]]:
    """Name a driver's GPUs in its `environment`, and hold the descriptors that claim them."""
    wanted, visible = spec.resources.gpu, sysinfo.visible_gpus()
    if not wanted or "CUDA_VISIBLE_DEVICES" in spec.variables:
        yield []
        return
    count = math.ceil(wanted)
    claims = _claim(visible, count)
    taken = [gpu for gpu in visible if gpu not in claims]
    shared = sysinfo.share(taken, count - len(claims), spec.slot or 0)
    if shared and wanted >= 1:
        notice(f"Too few GPUs are free, so {spec.name} shares {','.join(shared)} with another run.")
    environment["CUDA_VISIBLE_DEVICES"] = ",".join([*claims, *shared])
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(each).fileno() for each in claims.values()]


class _WorkersGpus:
    """The GPUs of all of this process's workers, whichever pool they are of."""

    def __init__(self) -> None:
        self._start_afresh()
        os.register_at_fork(after_in_child=self._start_afresh)

    def _start_afresh(self) -> None:
        self._lock = threading.Lock()
        self._shares: defaultdict[str, list[float]] = defaultdict(list)
        self._claims: dict[str, socket.socket] = {}

    def take(self, amount: float) -> list[str]:
        """Choose a worker's GPUs: own ones that have room, then free ones, then the least used."""
        count, share = math.ceil(amount), min(amount, 1)
        with self._lock:
            gpus = sorted(sysinfo.visible_gpus(), key=lambda gpu: sum(self._shares[gpu]))
            roomy = [gpu for gpu in gpus if math.fsum([*self._shares[gpu], share]) < 1.0001]
            chosen = [gpu for gpu in roomy if gpu in self._claims][:count]
            claims = _claim([gpu for gpu in roomy if gpu not in self._claims], count - len(chosen))
            self._claims |= claims
            chosen += claims
            shared = [gpu for gpu in gpus if gpu not in chosen][: count - len(chosen)]
            for gpu in (*chosen, *shared):
                self._shares[gpu].append(share)
        # GPUs that this process was handed may be claimed on its behalf.
        was_handed = "CUDA_VISIBLE_DEVICES" in os.environ
        if any(gpu not in roomy or not was_handed for gpu in shared):
            notice(f"Too few GPUs are free, so workers that ask for gpu={amount} share them.")
        return chosen + shared

    def give_back(self, gpus: list[str], amount: float) -> None:
        with self._lock:
            for gpu in gpus:
                self._shares[gpu].remove(min(amount, 1))
                if not self._shares[gpu] and (claim := self._claims.pop(gpu, None)):
                    claim.close()


workers_gpus = _WorkersGpus()
