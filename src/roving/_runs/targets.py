"""A run's two targets, its driver's and its workers', and what the one is told of the other."""

from collections.abc import Collection, Mapping
from typing import Any

from roving import _init
from roving import backends as _backends
from roving._config import Settings
from roving.backends._base import Backend, Launcher

OF_THE_DRIVER = Settings._fields[Settings._fields.index("workers_on") :]


def load(given: Mapping[str, Any]) -> tuple[Settings, list[str]]:
    return _init.load(dict(given), "the launch options")


class Targets:
    """They are often one."""

    def __init__(self, given: Mapping[str, Any], cleared: Collection[str] = ()) -> None:
        """The `cleared` settings are empty here, whatever a target or a variable gives."""
        self._given = given
        given = {**given, **dict.fromkeys(cleared, " ")}
        self.driver = self.workers = _backends.create(*load(given))
        self.launcher = self.driver.launcher()
        if workers_on := self.driver.settings.workers_on:
            self.workers = _backends.create(*load({**given, "backend": workers_on}))

    def launchers(self) -> list[Launcher]:
        others = [] if self.workers is self.driver else [self.workers.launcher()]
        return [self.launcher, *others]

    def ready(self, extras: Collection[str]) -> None:
        driver, workers = self.driver, self.workers
        if driver.settings.up and not driver.settings.dry_run:
            self.launcher.places(driver.settings.driver_resources)  # A refusal should come first.
            for launcher in self.launchers():
                launcher.up()
        driver.prepare(extras)
        if workers.is_here or workers is driver:
            return
        if workers.settings.backend == driver.settings.backend:
            image = workers.settings.image or driver.settings.image
            workers.settings = workers.settings._replace(image=image)
        if not driver.is_here or driver.settings.down:  # Otherwise the driver sees to it.
            workers.prepare(extras)

    def settings_for_driver(self) -> dict[str, Any]:
        """Those that tell it where its workers go."""
        settings = self.driver.settings
        if self.driver.is_here:
            target = settings.workers_on or settings.target
            values = _init.translate({**self._given, "backend": target})
        else:  # It may not have the settings file.
            values = self.as_seen_by_driver(self.workers)
        if "env" in values:  # The driver has the values, and passes them on.
            values["env"] = list(settings.variables())
        return {key: value for key, value in values.items() if key not in OF_THE_DRIVER}

    def left_to_keeper(self) -> dict[str, Any]:
        """The settings of a target that is to be released as the run ends, terminal or not."""
        for backend in (self.driver, self.workers) if self.driver.settings.down else ():
            if backend.launcher().leaves_things:
                wanted = "backend", *backend.Options._fields
                return {k: v for k, v in self.as_seen_by_driver(backend).items() if k in wanted}
        return {}

    def as_seen_by_driver(self, backend: Backend) -> dict[str, Any]:
        settings = backend.settings
        values = settings.changed() | {"backend": settings.backend}
        if settings.backend != self.driver.settings.backend or not settings.options:
            return values
        # One that is cleared is named too, or a settings file that was shipped would bring it back.
        adapted = self.launcher.for_drivers(settings)
        cleared = {k: v for k, v in adapted.options._asdict().items() if k in values}
        return values | cleared | adapted.changed()
