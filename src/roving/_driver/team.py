"""Where workers come from: the settings in force choose a backend, and a team starts them on it."""

from __future__ import annotations

import math
import os
from typing import TYPE_CHECKING

from roving import _backends, _init, _settings, _stdlib
from roving._cpus import cpu_count
from roving._driver import loop
from roving._driver.children import Child, Launch
from roving._driver.worker import Worker
from roving._errors import RovingError
from roving._resources import Resources

if TYPE_CHECKING:
    from roving._backends.base import Backend
    from roving._driver.jobs import Jobs

_connected: dict[_settings.Settings, tuple[Backend, Jobs | None]] = {}
os.register_at_fork(after_in_child=_connected.clear)


def _connect() -> tuple[Backend, Jobs | None]:
    """The backend that the settings choose, and its jobs unless it starts workers directly."""
    settings, targets = _init.load(_init.arguments)
    if settings not in _connected:
        backend, jobs = _backends.create(settings, targets), None
        if not backend.direct:
            from roving._driver.jobs import Jobs

            jobs = Jobs(backend)
        _connected.setdefault(settings, (backend, jobs))
    return _connected[settings]


class Team:
    """Workers that are alike: they may share a job, and one may take a dead one's place."""

    def __init__(self, resources: Resources) -> None:
        if _stdlib.is_bootstrapping():
            raise RovingError(
                "A worker that was importing the main script tried to start workers of its own. "
                'Move the code that starts them under `if __name__ == "__main__":`.'
            )
        self._backend, self._jobs = _connect()
        self.resources = resources.or_else(self._backend.settings.worker_resources)
        self._share_of_cpus: int | None = None

    @property
    def is_remote(self) -> bool:
        return self._jobs is not None

    def expect(self, size: int) -> None:
        """Ask for room for `size` workers in one request, and give each its share of the CPUs."""
        self._share_of_cpus = max(1, cpu_count() // size)
        if self._jobs:
            loop.call(self._jobs.reserve, self, size)

    def start(self, title: str, module: str, arguments: list[str]) -> Worker:
        """Start a worker that calls `module.main`. Does not wait for its job."""
        environment, give_back = self._backend.equip(self.resources)
        launch = Launch(
            module,
            arguments,
            _stdlib.chosen_executable(),
            _stdlib.interpreter_flags(),
            os.getcwd(),
            environment,
            math.ceil(self.resources.cpu or 0) or self._share_of_cpus,
        )
        worker = Worker(title, launch, self)
        worker.when_ended(give_back)
        if jobs := self._jobs:
            worker.send_signal = lambda number: loop.call(jobs.send_signal, worker, number)
            loop.call(jobs.place, worker)
            return worker
        try:
            child = Child(worker.name, launch, self._backend.settings.lost_after, worker.end)
        except OSError as error:
            give_back()
            raise RovingError(f"{title} could not be started: {error}") from error
        worker.pid, worker.send_signal = child.process.pid, child.send_signal
        return worker

    def close(self) -> None:
        """No more workers will be started, so each job can go as soon as it is empty."""
        if self._jobs:
            loop.call(self._jobs.release, self)
