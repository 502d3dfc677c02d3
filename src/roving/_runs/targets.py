"""A run's two backends, its driver's and its workers', and what the one is told of the other."""

import contextlib
import copy
from collections.abc import Collection, Iterator, Mapping
from typing import Any, Self

from roving import _init, backends
from roving._config.fields import fields_of, values_of
from roving._config.schema import DRIVER_KEYS
from roving._errors import RovingError
from roving._messages import notice
from roving.backends import Backend, Settings


def load(given: Mapping[str, Any]) -> tuple[Settings, list[str]]:
    """Return the settings that these launch options give, and the names of the targets."""
    return _init.load(dict(given), "the launch options")


class Targets:
    """The driver's backend and the workers'; usually the same object."""

    def __init__(self, given: Mapping[str, Any], **fixed: Any) -> None:
        """Make both backends. The `fixed` settings win over a target's or a variable's."""

        def create(options: Mapping[str, Any]) -> Backend:
            settings, targets = load(options)
            return backends.create(settings._replace(**fixed), targets)

        self._given = given
        self._provisioned: list[Backend] = []
        self.driver = create(given)
        workers_on = self.driver.settings.workers_on
        self._other = create({**given, "backend": workers_on}) if workers_on else None
        self.driver.check_resources(self.driver.settings.driver_resources)
        self.workers.check_resources(self.workers.settings.worker_resources)

    @property
    def workers(self) -> Backend:
        return self._other or self.driver

    @property
    def distinct(self) -> list[Backend]:
        """The driver's backend, and the workers' if that is another."""
        return [self.driver, self._other] if self._other else [self.driver]

    def with_only(self, backend: Backend) -> Self:
        """Return targets like these, but with one backend for the driver and its workers."""
        targets = copy.copy(self)
        targets.driver, targets._other, targets._provisioned = backend, None, []
        return targets

    def up(self, backend: Backend) -> None:
        """Provision one of the targets."""
        backend.drivers.up()
        if backend.drivers.installs and self.driver.settings.down:
            self._provisioned.append(backend)

    @contextlib.contextmanager
    def down_on_error(self) -> Iterator[None]:
        """Undo `up` if `down` is set and the block fails, since no run will start and see to it."""
        try:
            yield
        except BaseException:
            while self._provisioned:
                try:
                    self._provisioned.pop().drivers.down()
                except RovingError as error:
                    notice(f"--down is not complete. {error}")
            raise

    def prepare(self, extras: Collection[str]) -> None:
        """Provision the targets if `up` is set, and replace each backend by its prepared one."""
        settings = self.driver.settings
        if settings.up and not settings.dry_run:
            self.driver.drivers.capacity(settings.driver_resources)  # A refusal should come first.
            for backend in self.distinct:
                self.up(backend)
        self.driver = driver = self.driver.prepare(extras)
        if not (workers := self._other) or workers.is_here:
            return
        if workers.settings.backend == settings.backend and not workers.settings.image:
            workers = workers.replace(image=driver.settings.image)
        if not driver.is_here or settings.down:  # Otherwise the driver sees to it.
            workers = workers.prepare(extras)
        self._other = workers

    def settings_for_driver(self) -> dict[str, Any]:
        """Return the settings that tell the driver where its workers go."""
        settings = self.driver.settings
        if self.driver.is_here:
            target = settings.workers_on or settings.target
            values = _init.translate({**self._given, "backend": target})
        else:  # It may not have the settings file.
            values = self.as_seen_by_driver(self.workers)
        if "env" in values:  # The driver has the values, and passes them on.
            values["env"] = list(settings.variables())
        return {key: value for key, value in values.items() if key not in DRIVER_KEYS}

    def released_by_runner(self) -> dict[str, Any]:
        """Return the settings of a target that the job runner takes `down` as the run ends."""
        for backend in self.distinct if self.driver.settings.down else ():
            if backend.drivers.installs:
                wanted = "backend", *fields_of(backend.Options)
                return {k: v for k, v in self.as_seen_by_driver(backend).items() if k in wanted}
        return {}

    def as_seen_by_driver(self, backend: Backend) -> dict[str, Any]:
        """Return a backend's settings as the driver's job must be given them."""
        settings = backend.settings
        values = settings.changed() | {"backend": settings.backend}
        if settings.backend != self.driver.settings.backend or settings.options is None:
            return values
        # One that is cleared is named too, or a settings file that was shipped would bring it back.
        adapted = self.driver.drivers.settings_in_job(settings)
        cleared = {k: v for k, v in values_of(adapted.options).items() if k in values}
        return values | cleared | adapted.changed()
