"""`Backend`: the one object that the rest of Roving asks about an engine."""

from __future__ import annotations

import abc
import functools
from collections.abc import Collection
from typing import TYPE_CHECKING, Any, ClassVar, Final, Self

from roving._config import Settings
from roving._config.resources import Resources
from roving._errors import UsageError
from roving.backends._base import DriverJobs, WorkerJobs
from roving.backends._options import NoOptions

if TYPE_CHECKING:
    from roving._bundle.images import Entrypoint
    from roving.backends._storage import Storage


class Backend(abc.ABC):
    """One engine, with the settings that were chosen for it.

    A backend is made whenever settings are checked, so its constructor must not contact the
    engine. Give `workers`, `drivers` and `storage` as cached properties, and pass them the
    settings and the client that they need.

    Args:
        settings: They never change. `replace` and `prepare` return another backend.

    Example:
        class PbsBackend(Backend):
            class Options(NamedTuple):
                queue: str = ""

            @functools.cached_property
            def workers(self) -> WorkerJobs:
                return PbsWorkers(self.settings)
    """

    Options: Any = NoOptions
    """The class of `settings.options`: a `NamedTuple` or a frozen `msgspec.Struct`.

    Each field is a setting, which users give in `roving.toml`, with `--option` or as a `ROVING_*`
    variable. A field with no default is required, and the docstring under a field is its help.
    The types `Seconds` and `Size` also accept "90m" and "4G". A field that is
    `Annotated[str, PerRole()]` can differ between the roles of a group.
    """

    cluster_options: ClassVar[tuple[str, ...]] = ()
    """The options that say which cluster is meant."""

    client_options: ClassVar[tuple[str, ...]] = ()
    """The options that say how this machine reaches it, and mean nothing on another machine."""

    isolated = False
    """Whether jobs see neither the driver's files nor its environment, so that code is shipped."""

    is_here: ClassVar[bool] = False
    """Whether jobs are plain processes of this machine. Only the local backend sets it."""

    counts_cpus = False
    """Whether the engine sets a CPU aside even for a job that asks for none."""

    splits_gpus = False
    """Whether a job may ask for a fraction of a GPU. If not, `Resources.gpu` is always an `int`."""

    registry_scheme = ""
    """What `image` needs before the name of an image in a registry, such as "docker://"."""

    start_timeout = 600.0
    """The default of the setting `start_timeout`, in seconds."""

    def __init__(self, settings: Settings) -> None:
        timeout = settings.start_timeout or self.start_timeout
        self.settings: Final = settings._replace(start_timeout=timeout)

    @functools.cached_property
    @abc.abstractmethod
    def workers(self) -> WorkerJobs:
        """The jobs that hold a driver's workers."""

    @functools.cached_property
    def drivers(self) -> DriverJobs:
        """The jobs that `roving run` submits.

        Raises:
            UsageError: The backend runs only workers, which is the default.
        """
        target = self.settings.target
        raise UsageError(f"{target} runs only workers. Use --on local --workers-on {target}.")

    @functools.cached_property
    def storage(self) -> Storage:
        """Where runs' files are. By default, jobs share this machine's disk."""
        from roving.backends._storage import InPlace

        return InPlace()

    def replace(self, **changes: Any) -> Self:
        """Return a backend like this one, with some of its settings changed."""
        return type(self)(self.settings._replace(**changes))

    def check_resources(self, needs: Resources) -> None:
        """Refuse a request that the engine has no way to express. It does not contact the engine.

        Raises:
            UsageError: It asks for a fraction of a GPU, and `splits_gpus` is false.
        """
        if needs.gpu and needs.gpu < 1 and not self.splits_gpus:
            raise UsageError(
                f"gpu={needs.gpu} is a fraction, and {self.settings.target} gives out only whole "
                "GPUs. Ask for gpu=1, or use Ray."
            )

    def prepare(self, extras: Collection[str], for_project: bool = True) -> Self:
        """Check the settings, build what jobs need, and return the backend that is to run them.

        The result's settings are resolved: they name the image, for example, and mean the same
        on any machine. Make it with `replace`. With `settings.dry_run`, nothing may be built or
        sent.

        Args:
            extras: The extras of Roving's that jobs need, such as "rl".
            for_project: Whether an image needs the project's packages, or only Roving's.

        Raises:
            RovingError: No job could run with these settings.
        """
        return self

    @property
    def has_images(self) -> bool:
        """Whether jobs run in containers, which mount volumes and may have code of their own."""
        return self.isolated and "image" not in self.drivers.refuses

    def entrypoint_of(self, image: str) -> Entrypoint:
        """Look up what an image runs when it is given no command.

        Raises:
            RovingError: The image cannot be found.
        """
        from roving._bundle.images import look_up

        return look_up(image)

    def host_folders(self) -> list[str]:
        """List the folders of this machine that jobs mount, and so need no copy of."""
        return []

    def can_start_workers_on(self, other: Backend) -> bool:
        """Say whether a driver in one of this backend's jobs can submit workers to `other`."""
        if self.storage.is_shared or other.is_here:
            return True
        ours, theirs = self.settings, other.settings
        return ours.backend == theirs.backend and all(
            getattr(ours.options, key) == getattr(theirs.options, key)
            for key in self.cluster_options
        )

    def remedy_for_packages(self) -> str:
        """Tell the user, in a sentence, how to change the packages that jobs have."""
        return "Name it in requirements.txt or pyproject.toml, or add it to the image."
