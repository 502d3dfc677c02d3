"""The interface between Roving and an engine, such as Slurm or Kubernetes.

This is not `roving.backend`, which only keeps the few calls of Fiber's `fiber.backend` working.
Import this module to add an engine. The built-in backends are written against the same names.

A `Backend` holds the settings and the engine's client, and has three parts:

- `workers`, a `WorkerJobs`, runs jobs that end with the driver that submitted them.
- `drivers`, a `DriverJobs`, runs jobs that outlive their submitter and can be found again.
- `storage`, a `Storage`, says where a run's files are, and reaches them.

Only the first is required. For a scheduler with a shared disk, `BatchBackend` has all three, and
`roving.backends.testing` has the tests that any backend must pass. A package names its class in an
entry point:

    [project.entry-points."roving.backends"]
    pbs = "roving_pbs:PbsBackend"

The interface is provisional: a minor release may change it, and the changelog will say how.
"""

from __future__ import annotations

import importlib
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from roving import _lazy
from roving._config import Settings, Volume
from roving._config.fields import PerRole, fields_of
from roving._config.resources import Resources
from roving._config.schema import Seconds, Size
from roving._errors import QueueFull, UsageError, unknown
from roving.backends import _options as options
from roving.backends._backend import Backend
from roving.backends._base import (
    EVERY_ADDRESS,
    HIDDEN,
    DriverJobs,
    DriverSpec,
    EngineError,
    JobSpec,
    JobStatus,
    SharedDiskWorkerJobs,
    Streams,
    WorkerJobs,
    WorkersJob,
)

if TYPE_CHECKING:
    from roving._bundle.images import Entrypoint
    from roving._runner.bootstrap import INDEX_VARIABLE
    from roving._runner.common import RunnerSpec
    from roving.backends._batch import BatchBackend
    from roving.backends._batch.drivers import BatchDriverJobs
    from roving.backends._batch.scheduler import BatchRequest
    from roving.backends._batch.workers import BatchWorkerJobs
    from roving.backends._remote_commands import NotThere, job_runner_files
    from roving.backends._storage import (
        Files,
        Gone,
        InPlace,
        OpenVolume,
        Place,
        RemoteStorage,
        Storage,
        once_per_session,
        storage_session,
    )
else:  # A pool on this machine needs none of these.
    __getattr__, __dir__ = _lazy.attributes(
        __name__,
        {
            "roving._bundle.images": "Entrypoint",
            "roving._runner.bootstrap": "INDEX_VARIABLE",
            "roving._runner.common": "RunnerSpec",
            "roving.backends._batch": "BatchBackend",
            "roving.backends._batch.drivers": "BatchDriverJobs",
            "roving.backends._batch.scheduler": "BatchRequest",
            "roving.backends._batch.workers": "BatchWorkerJobs",
            "roving.backends._remote_commands": "NotThere job_runner_files",
            "roving.backends._storage": "Files Gone InPlace OpenVolume Place RemoteStorage Storage "
            "once_per_session storage_session",
        },
    )

__all__ = [
    "EVERY_ADDRESS",
    "HIDDEN",
    "INDEX_VARIABLE",
    "Backend",
    "BatchBackend",
    "BatchDriverJobs",
    "BatchRequest",
    "BatchWorkerJobs",
    "DriverJobs",
    "DriverSpec",
    "EngineError",
    "Entrypoint",
    "Files",
    "Gone",
    "InPlace",
    "JobSpec",
    "JobStatus",
    "NotThere",
    "OpenVolume",
    "PerRole",
    "Place",
    "QueueFull",
    "RemoteStorage",
    "Resources",
    "RunnerSpec",
    "Seconds",
    "Settings",
    "SharedDiskWorkerJobs",
    "Size",
    "Storage",
    "Streams",
    "Volume",
    "WorkerJobs",
    "WorkersJob",
    "job_runner_files",
    "once_per_session",
    "storage_session",
]

_ENTRY_POINTS = "roving.backends"
_BUILT_IN = {
    "local": options.NoOptions,
    "docker": options.DockerOptions,
    "kubernetes": options.KubernetesOptions,
    "slurm": options.SlurmOptions,
    "ssh": options.SshOptions,
    "ray": options.RayOptions,
}


def create(settings: Settings, targets: Iterable[str] = ()) -> Backend:
    """Make the backend that the settings choose. This does not contact its engine."""
    return find(settings.backend, targets)(settings)


def find(name: str, targets: Iterable[str] = ()) -> type[Backend]:
    """Import a backend's class by its name. `targets` are also suggested for an unknown one."""
    if name in _BUILT_IN:
        module = importlib.import_module(f"{__name__}._{name}")
        built_in: type[Backend] = getattr(module, f"{name.capitalize()}Backend")
        return built_in
    if plug_in := _plug_in(name):
        return plug_in
    error = unknown("backend or target", name, {*names(), *targets})
    raise UsageError(f"{error} Your own clusters and hosts are named in roving.toml.")


def names() -> list[str]:
    """List the built-in backends, and then those of other packages."""
    from importlib.metadata import entry_points

    return list(dict.fromkeys([*_BUILT_IN, *sorted(entry_points(group=_ENTRY_POINTS).names)]))


def option_types(backend: str, keys: Iterable[str] = ()) -> dict[str, Any]:
    """Map each built-in backend, and this one, to its `Options` class.

    If some of `keys` are none of theirs, the other plug-ins are loaded too: a run's driver and
    its workers may be on different backends, and are given the same options.
    """
    known = {**_BUILT_IN, **_options_of_plug_ins([backend])}
    if set(keys).difference(Settings._fields, *map(fields_of, known.values())):
        known |= _options_of_plug_ins(names())
    return known


def _options_of_plug_ins(backends: Iterable[str]) -> dict[str, Any]:
    found = {name: _plug_in(name) for name in backends if name not in _BUILT_IN}
    return {name: plug_in.Options for name, plug_in in found.items() if plug_in}


def _plug_in(name: str) -> type[Backend] | None:
    from importlib.metadata import entry_points

    found = (entry.load() for entry in entry_points(group=_ENTRY_POINTS, name=name))
    plug_in: type[Backend] | None = next(found, None)
    if plug_in and not _is_frozen(plug_in.Options):
        raise UsageError(
            f"The Options of the backend {name} must be a NamedTuple, or a msgspec.Struct with "
            f"frozen=True. Change that class in {plug_in.__module__}."
        )
    return plug_in


def _is_frozen(table: type) -> bool:
    config = getattr(table, "__struct_config__", None)
    return config.frozen if config else hasattr(table, "_fields")
