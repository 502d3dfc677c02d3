"""Where workers come from: the settings choose a backend, and a `WorkerGroup` starts them on it."""

from __future__ import annotations

import math
import os
import sys
import threading
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Protocol

from roving import _init, _stdlib, backends
from roving._config.resources import Resources
from roving._core import control, loop, path_mapping
from roving._core.routing import here
from roving._core.spawn import Launch
from roving._core.worker_handle import WorkerHandle
from roving._cpus import cpu_count, warn_of_idle_nodes
from roving._errors import RovingError
from roving._variables import RUN_DIR, SNAPSHOT
from roving.backends import EVERY_ADDRESS, Backend, SharedDiskWorkerJobs

if TYPE_CHECKING:
    from roving._bundle.bundle import Bundle
    from roving._config import Settings
    from roving._core.jobs import Jobs
    from roving._core.link import Link, Message
    from roving._runner.frozen import FrozenCode

# The extra that workers need if the driver has imported each of these.
_EXTRAS = {
    "roving.rl._collect.workers": "rl",
    "roving.rl._policy.own_layers": "learn",
    "roving.rl._envs.pettingzoo_wrappers": "pettingzoo",
    "ale_py": "atari",
}
_connected: dict[str, tuple[Backend, Jobs | None]] = {}
_bundles: dict[Backend, Bundle] = {}
_frozen: dict[Backend, tuple[Bundle, FrozenCode]] = {}
_connecting = threading.RLock()


def _start_afresh() -> None:
    global _connecting
    _connecting = threading.RLock()
    _connected.clear()


os.register_at_fork(after_in_child=_start_afresh)


def _connect(settings: Settings | None) -> tuple[Backend, Jobs | None]:
    """Return the prepared backend, and its `Jobs` unless workers are the driver's own children."""
    settings, targets = (settings, []) if settings else _init.load(_init.arguments)
    with _connecting:
        if (key := repr(settings)) not in _connected:
            loop.raise_descriptor_limit()  # The first worker starts before the I/O thread does.
            backend, jobs = backends.create(settings, targets), None
            if settings.supervised or not backend.is_here:
                from roving._core.jobs import Jobs

                backend = _prepare(backend)
                jobs = Jobs(backend)
            _connected[key] = backend, jobs
        return _connected[key]


def _prepare(backend: Backend) -> Backend:
    """Prepare a backend. The code is packed first, so a refusal need not wait for an image."""
    from roving._bundle.bundle import for_own_workers

    ships_code = backend.isolated and not isinstance(backend.workers, SharedDiskWorkerJobs)
    if ships_code:
        _bundle_for(backend)
    extras = {extra for name, extra in _EXTRAS.items() if name in sys.modules}
    with for_own_workers():
        prepared = backend.prepare(extras)
    if ships_code:
        _bundles[prepared] = _bundles.pop(backend)
    return prepared


def _is_stale(bundle: Bundle) -> bool:
    """A script's code is fixed at first use, but a notebook's follows its edits."""
    return not (hasattr(sys.modules["__main__"], "__file__") or bundle.is_current())


def _bundle_for(backend: Backend) -> Bundle:
    from roving._bundle import library
    from roving._bundle.bundle import Bundle, for_own_workers

    with _connecting, for_own_workers():
        bundle = _bundles.get(backend)
        if not bundle or _is_stale(bundle):
            bundle = Bundle.received() or Bundle.make(
                backend.settings, library.for_workers(), backend.host_folders()
            )
            _bundles[backend] = bundle
        return bundle


def _freeze_for(backend: Backend, jobs: SharedDiskWorkerJobs) -> FrozenCode | None:
    """Return the snapshot for workers on a shared disk: the driver's own, or else a new one."""
    from roving._bundle import freezing
    from roving._bundle.bundle import Bundle, for_own_workers
    from roving._runner.frozen import FrozenCode

    with _connecting, for_own_workers():
        bundle, code = _frozen.get(backend, (None, FrozenCode.current()))
        if backend.settings.ship and (not code or (bundle and _is_stale(bundle))):
            bundle = Bundle.of_code(backend.settings, backend.host_folders())
            folder = os.path.join(jobs.shared_folder(), f"code-{os.urandom(4).hex()}")
            try:
                freezing.lay_out(bundle.data, bundle.manifest, folder)
            except OSError as error:
                raise RovingError(f"Cannot write {folder}: {error.strerror}.") from None
            _frozen[backend] = bundle, (code := FrozenCode(folder))
        seen = [code.folder] if code else []
        jobs.expose(code.origins if code else {}, [*seen, os.environ.get(RUN_DIR, "")])
        return code


def default_size(resources: Resources) -> int:
    """Return how many workers to start when the user has not said. This may block."""
    backend = backends.create(*_init.load(_init.arguments))  # Preparing it could build an image.
    room = backend.workers.room_for(resources.or_else(backend.settings.worker_resources))
    return room or max(1, int(cpu_count() / max(resources.cpu or 1, 1)))


class WorkerGroup:
    """Workers that are alike: they may share a job, and one may take a dead one's place."""

    _code: FrozenCode | None = None
    variables: Mapping[str, str] = {}
    """Environment variables that each worker starts with, unless the settings give others."""

    def __init__(
        self, resources: Resources, most: int = 1, role: str = "", settings: Settings | None = None
    ) -> None:
        """The workers of a `role` are replicas, which run a command and not Roving."""
        if _stdlib.is_bootstrapping():
            raise RovingError(
                "A worker that was importing the main script tried to start workers of its own. "
                'Move the code that starts them under `if __name__ == "__main__":`.'
            )
        self.backend, self._jobs = _connect(settings)
        if self.backend.is_here and not here.uplink:
            warn_of_idle_nodes()
        self.role = role
        self.plan(resources.or_else(self.backend.settings.worker_resources), most)
        if isinstance(self.backend.workers, SharedDiskWorkerJobs):
            self._code = _freeze_for(self.backend, self.backend.workers)
        self.bundle = self._make_bundle() if self.backend.isolated else None
        self._share_of_cpus: int | None = None
        control.open_socket()

    def plan(self, resources: Resources, most: int) -> None:
        """Size the jobs to come for up to `most` workers, each with `resources`. This may block."""
        self.backend.check_resources(resources)
        settings = self.backend.settings
        if most == 1 or "workers_per_job" in settings.changed():
            fitting = settings.workers_per_job or 1
        else:
            fitting = self.backend.workers.workers_per_job(resources)
        self.resources, self.most, self.workers_per_job = resources, most, min(most, fitting)

    def _make_bundle(self) -> Bundle:
        from roving._bundle import library
        from roving._bundle.bundle import LibraryBundle

        if isinstance(self.backend.workers, SharedDiskWorkerJobs):
            return LibraryBundle(library.for_workers(), self._code)
        return _bundle_for(self.backend)

    @property
    def is_remote(self) -> bool:
        return self._jobs is not None

    def expect(self, size: int, most: int = 0) -> None:
        """Ask for room for `size` workers in one request. They and up to `most` share the CPUs."""
        self._share_of_cpus = max(1, cpu_count() // max(size, most)) if self.backend.is_here else 1
        if self._jobs:
            loop.call(self._jobs.reserve, self, size)

    def start(
        self, title: str, module: str, arguments: list[str], variables: Mapping[str, str] = {}
    ) -> WorkerHandle:
        """Start a worker that calls `module.main`. Does not wait for its job."""
        settings = self.backend.settings
        variables = {**self.variables, **settings.variables(), **settings.secrets(), **variables}
        if self._code:
            variables[SNAPSHOT] = self._code.folder
        environment, give_back = (
            ({}, None) if self.bundle else self.backend.workers.equip(self.resources)
        )
        launch = Launch(
            module,
            arguments,
            _stdlib.chosen_executable(),
            _stdlib.interpreter_flags(),
            os.getcwd(),
            environment | variables,
            math.ceil(self.resources.cpu or 0) or self._share_of_cpus,
            gpus=0 if self.backend.is_here else math.ceil(self.resources.gpu or 0),
        )
        if self.bundle:
            launch = path_mapping.adapt_launch(launch, self.bundle, settings, self.resources)
        worker = WorkerHandle(title, launch, self)
        if give_back:
            worker.when_ended(give_back)
        try:
            self._place(worker)
        except OSError as error:
            if give_back:
                give_back()
            raise RovingError(f"{title} could not be started: {error}") from error
        control.enlist(worker)
        return worker

    def _place(self, worker: WorkerHandle) -> None:
        if self._jobs:
            loop.call(self._jobs.place, self, worker)
        else:
            worker.start_as_child()

    def close(self, reason: str = "") -> None:
        """Say that no more workers will be started, so each job can go as soon as it is empty."""
        if self._jobs:
            loop.call(self._jobs.release, self)

    def invite(self, find_pool: Callable[[], Joinable | None]) -> bytes:
        """Accept machines at a port of their own, and return the script by which they join."""
        from roving._core.listener import JobListener

        bundle = _bundle_for(self.backend)

        def on_join(link: Link, hello: Message) -> None:
            if f"j{hello['job']}" in here.edges:
                link.abort()
            elif pool := find_pool():
                group = _ExternalGroup(pool._worker_group, bundle, link, hello)
                pool._welcome(group, group.workers_per_job)
            else:
                link.send("dismissed", reason="The run has no pool to join just now.")

        return JobListener(EVERY_ADDRESS, self.backend.settings, on_join).join_script(bundle)


class Joinable(Protocol):
    """A pool that external workers can join."""

    @property
    def _worker_group(self) -> WorkerGroup: ...
    def _welcome(self, worker_group: WorkerGroup, count: int) -> None: ...


class _ExternalGroup(WorkerGroup):
    """The workers of one machine that has joined. It has brought the only job they will have."""

    def __init__(self, model: WorkerGroup, bundle: Bundle, link: Link, hello: Message) -> None:
        from roving._core.job import Job

        self.backend, self.resources = model.backend, model.resources._replace(gpu=None)
        self.bundle, self.workers_per_job = bundle, hello["places"]
        self.role, self._jobs, self._share_of_cpus = "", None, None
        self.variables = model.variables
        self._job = Job(hello["job"], self)
        self._job.connect(link, hello["host"])

    def _place(self, worker: WorkerHandle) -> None:
        loop.call(self._job.place, worker)

    def close(self, reason: str = "") -> None:
        if reason and self._job.link:
            loop.call(lambda link=self._job.link: link.send("dismissed", reason=reason))
        loop.call(self._job.release)
