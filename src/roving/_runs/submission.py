"""From launch options to a driver's job."""

import copy
import json
import os
import re
import signal
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import msgspec
from msgspec.structs import replace

import roving
from roving import _backends, _init, _variables
from roving._backends.launcher import DriverSpec, Launcher
from roving._cpus import arithmetic_variables
from roving._errors import UsageError, describe_exit, inform
from roving._runs import index, lookup, mirror, outputs, placement, readying, refusals
from roving._runs.folder import RUNS, folder_for, safe_name
from roving._runs.index import Entry
from roving._runs.record import Record
from roving._runs.run import Run
from roving._runs.signals import DeferredSignals
from roving._settings import Settings
from roving._settings.sources import as_variables
from roving._shipping.library import ROVING
from roving._shipping.parcel import Parcel

SOURCE = "the launch options"


def stem_of(command: Sequence[str]) -> str:
    words = [word for word in command if word.endswith((".py", ".sh"))] or command or ["run"]
    return Path(words[0]).stem[:30]


class Submission:
    """All that can be refused is refused before anything is built or sent."""

    def __init__(
        self,
        on: str | None,
        options: Mapping[str, Any],
        stem: str,
        resumes: bool = False,
        is_sweep: bool = False,
    ) -> None:
        """A run that `resumes` has the same name each time, and is started again if it is lost.

        A sweep has the same name too, and its runs keep to one CPU each unless told otherwise.
        """
        self._given = {**_init.arguments, **options, **({"backend": on} if on else {})}
        settings, targets = _init.load(self._given, SOURCE)
        if is_sweep:
            own: dict[str, Any] = {
                "cpu": settings.cpu or 1,
                "workers_on": settings.workers_on or "local",
            }
            self._given |= own
            settings = settings._replace(**own)
        self._target = settings.target
        self.backend = _backends.create(settings, targets)
        self.launcher = self.backend.launcher()
        self._workers = self.backend
        if settings.workers_on:
            theirs = _init.load({**self._given, "backend": settings.workers_on}, SOURCE)
            self._workers = _backends.create(*theirs)
        refusals.refuse_what_cannot_be(options, self.backend, self.launcher, self._workers)
        refusals.refuse_what_would_do_nothing(options, self.settings, self.launcher)
        if resumes and settings.requeue < 0 and (settings.volume or self.launcher.shares_files):
            self.backend.settings = self.settings._replace(
                requeue=self.launcher.restarts_of_training or -1
            )
        run_id = os.urandom(4).hex()
        name = self._choose_name(stem if resumes or is_sweep else f"{stem}-{run_id[:4]}")
        self._wanted = Path(os.path.expanduser(settings.out or RUNS / name))
        self.entry = self._place(name, run_id, self._wanted)
        self.variables = {} if self.backend.is_here else arithmetic_variables()
        self.variables |= settings.variables()
        self._secrets = settings.secrets()
        self._parcel: Parcel | None = None
        self._files: dict[str, bytes] = {}
        self.extras = mirror.extras(settings.mirror) if settings.mirror else set()
        if settings.mirror and self.backend.is_here:
            mirror.refuse_missing_package(settings.mirror)
        self.search_path: list[str] = []
        """Folders of Roving's own, for the front of `PYTHONPATH`."""
        self.shown_command: list[str] = []
        """For the records, where the driver's own is only a means to it."""
        self.roles: dict[str, Settings] = {}

    @property
    def settings(self) -> Settings:
        return self.backend.settings

    @property
    def name(self) -> str:
        return self.entry.name

    def python(self, module: str, *arguments: str) -> list[str]:
        return [self.launcher.python, "-m", module, *arguments]

    def launch(self, command: list[str], files: Mapping[str, bytes] = {}) -> Run:
        spec = self._lone_spec(command, files)
        if self.settings.dry_run:
            print(self.launcher.render(spec))
            return Run._of(replace(self.entry, is_local=True), self.launcher)
        with DeferredSignals():  # A job that the engine has taken must get into the index.
            run = self.register(self.launcher.launch(spec), index.sharing_folder_with(self.entry))
            survives = placement.what_survives(self.entry, self.launcher, self.settings.detach)
            inform(f"Submitted {self.name} to {self._target}. {survives}")
        run._gives_up = not self.settings.detach
        return run

    def run_here(self, command: list[str], files: Mapping[str, bytes] = {}) -> int:
        """For a backend that `is_here`: this process is the job."""
        spec = self._lone_spec(command, files)
        self.register(self.launcher.this_process(), index.sharing_folder_with(self.entry))
        return self.launcher.run_here(spec)

    def adopt(self, name: str, folder: Path) -> None:
        """Make this very process the run's driver, with no keeper."""
        place = os.path.abspath(folder)
        self.entry = replace(self.entry, name=name, folder=place, local=place, command=sys.argv)
        os.environ.update(self._for_driver() | self.variables)
        self.register(self.launcher.this_process(), index.sharing_folder_with(self.entry))

    def member(self, number: int, folder: str) -> Self:
        """One run of the sweep that this is. All of them share what `prepare` has made."""
        member, name = copy.copy(self), self.launcher.valid_name(f"{self.name}-{number}")
        entry = self._place(name, os.urandom(4).hex(), self._wanted / folder)
        member.entry = replace(entry, local=os.path.join(self.entry.local, folder), sweep=self.name)
        return member

    def release(self) -> None:
        """For a sweep, whose runs leave `down` to its end."""
        for launcher in self._launchers() if self.settings.down else ():
            launcher.down()

    def prepare(self, command: list[str], files: Mapping[str, bytes] = {}) -> None:
        self._pack(command, files)
        self._ready_targets()

    def _pack(self, command: list[str], files: Mapping[str, bytes]) -> None:
        if not command:
            refusals.refuse_without_a_command(self.settings, self.launcher)
            self.backend.settings = self.settings._replace(ship=False)
        if self.backend.is_here:
            self._files = dict(files)
        elif command:
            self._parcel = Parcel.make(self.settings, self.backend.host_folders(), files)

    def _ready_targets(self) -> None:
        if self.settings.up and not self.settings.dry_run:
            self.launcher.places(self.settings.driver_resources)  # A refusal should come first.
            for launcher in self._launchers():
                launcher.up()
        self.backend.prepare(self.extras)
        if self._workers.is_here or self._workers is self.backend:
            return
        if self._workers.settings.backend == self.settings.backend:
            image = self._workers.settings.image or self.settings.image
            self._workers.settings = self._workers.settings._replace(image=image)
        if not self.backend.is_here or self.settings.down:  # Otherwise the driver sees to it.
            self._workers.prepare(self.extras)

    def spec(self, command: list[str], slot: int | None = None) -> DriverSpec:
        _refuse_odd_text(*command, *self.variables.values())
        unneeded = {"env", "secret", "include", "mirror", *(() if self._parcel else ("volume",))}
        self.entry = replace(
            self.entry,
            command=self.shown_command or command,
            settings={k: v for k, v in self.settings.changed().items() if k not in unneeded},
            slot=slot,
            images_of_roles=sorted({role.image for role in self.roles.values()}),
            earlier_logs=outputs.count_logs(self.entry.local) if self.entry.is_local else 0,
            **({} if command else {"folder": "", "volume": "", "is_local": False}),
        )
        starts_jobs = bool(command) and not (self.backend.is_here or self._workers.is_here)
        return DriverSpec(
            self.name,
            self.entry.id,
            command,
            self._orders(command),
            self._parcel.data if self._parcel else b"",
            self._files,
            {**(self._for_driver() if command else {}), "PYTHONUNBUFFERED": "1", **self.variables},
            self._secrets,
            self.settings.driver_resources,
            self._workers.settings if starts_jobs else None,
            msgspec.json.encode(self.entry).decode(),
            slot,
            self.roles,
        )

    def register(self, job: str, predecessors: Sequence[Entry]) -> Run:
        self.entry = replace(self.entry, job=job)
        for earlier in predecessors:
            index.forget(earlier)
        index.save(self.entry)
        return Run._of(self.entry, self.launcher)

    def _lone_spec(self, command: list[str], files: Mapping[str, bytes]) -> DriverSpec:
        _refuse_odd_text(*command, *self.variables.values())
        if not self.entry.is_local:
            free = lookup.free_folder(Path(self.entry.local), self.entry.id)
            self.entry = replace(self.entry, local=free)
        self.prepare(command, files)
        spec = self.spec(command)
        if not self.settings.dry_run:
            self._refuse_if_running()
            if self.entry.is_local or not self.entry.volume:
                placement.refuse_unwritable(Path(self.entry.local))
        return spec

    def _launchers(self) -> list[Launcher]:
        others = [] if self._workers is self.backend else [self._workers.launcher()]
        return [self.launcher, *others]

    def _for_driver(self) -> dict[str, str]:
        """The variables that tell a driver what it is, and where its workers go."""
        if self.backend.is_here:
            workers = {**self._given, "backend": self.settings.workers_on or self._target}
            workers = _init.translate(workers)
        else:  # It may not have the settings file.
            workers = self._as_seen_by_driver(self._workers.settings)
        workers = {k: v for k, v in workers.items() if k not in refusals.OF_THE_DRIVER}
        if "env" in workers:  # The driver has the values, and passes them on.
            workers["env"] = list(self.settings.variables())
        own = {_variables.RUN_ID: self.entry.id, _variables.CONTROL: self.entry.control}
        return {**as_variables(workers), **own, _variables.RUN_DIR: self.entry.folder}

    def _as_seen_by_driver(self, settings: Settings) -> dict[str, Any]:
        values = settings.changed() | {"backend": settings.backend}
        if settings.backend != self.settings.backend or not settings.options:
            return values
        # One that is cleared is named too, or a settings file that was shipped would bring it back.
        adapted = self.launcher.for_drivers(settings)
        cleared = {k: v for k, v in adapted.options._asdict().items() if k in values}
        return values | cleared | adapted.changed()

    def _choose_name(self, default: str) -> str:
        if not (name := self.settings.name):
            wanted = Path(self.settings.out).absolute().name if self.settings.out else default
            return self.launcher.valid_name(safe_name(wanted))
        if (valid := self.launcher.valid_name(name)) != name:
            raise UsageError(
                f"{name!r} cannot name a run on {self._target}: {self.launcher.name_rule}. "
                f"Try --name {safe_name(valid)}."
            )
        folder_for(name, None)
        return name

    def _place(self, name: str, run_id: str, wanted: Path) -> Entry:
        entry = Entry(name=name, id=run_id, created=time.time(), command=[], target=self._target)
        # Where only the workers are elsewhere, the volumes are theirs.
        are_ours = self.backend.isolated or not self._workers.isolated
        return placement.place(entry, self.launcher, wanted, self.settings.volumes * are_ours)

    def _refuse_if_running(self) -> None:
        sharing = index.sharing_folder_with(self.entry)
        place = self.name, self._target, Path(self.entry.local).parent
        namesakes = [
            e for e in index.entries() if (e.name, e.target, Path(e.local).parent) == place
        ]
        for earlier in (*sharing, *namesakes):
            if earlier.ending:
                continue
            run = Run._of(earlier)
            if (status := run._look()) and status.state != "ended":
                raise UsageError(
                    f"{earlier.name} is still {status.state} in {earlier.folder}. End it with "
                    f"`roving stop {earlier.name}`, or choose another --name or --out."
                )
            if status and earlier in sharing:
                run._launcher.remove(earlier.job)

    def _orders(self, command: list[str]) -> dict[str, Any]:
        settings, parcel, paths = self.settings, self._parcel, {"PYTHONPATH": self.search_path}
        if parcel:  # The keeper knows where these are.
            inside = [f"lib/roving{os.path.realpath(p)[len(ROVING) :]}" for p in self.search_path]
            # A project that keeps its packages in src/ is installed here, but not in its image.
            sources = ["code/src"] if parcel.root and os.path.isdir("src") else []
            is_package = os.path.exists("pyproject.toml") or os.path.exists("setup.py")
            paths = {"PYTHONPATH": [*inside, "lib", *sources * is_package], "PATH": ["bin"]}
        record = Record(
            name=self.name,
            command=self.shown_command or command,
            code_hash=parcel.digest if parcel else "",
            packages={"roving": roving.__version__},
        )
        python = [sys.executable if self.launcher.shares_files else self.launcher.python, "-m"]
        store = f"{settings.mirror.rstrip('/')}/{self.name}"
        is_fetched_at_end = not (self.entry.volume or self.launcher.keeps_files or settings.detach)
        readied = self._left_to_keeper()
        return {
            "command": command,
            "folder": self.entry.folder,
            "record": msgspec.to_builtins(record),
            "search_paths": {key: value for key, value in paths.items() if value},
            "time": settings.time,
            "requeue": max(settings.requeue, 0) if settings.time else 0,
            "mirror": settings.mirror and [*python, mirror.__name__, store],
            "afterwards": readied and [*python, readying.__name__, json.dumps(readied)],
            "is_awaited": is_fetched_at_end,
            "signals": {str(n.value): describe_exit(-n.value) for n in signal.Signals},
        }

    def _left_to_keeper(self) -> dict[str, Any]:
        """The settings of a target that is to be released as the run ends, terminal or not."""
        for backend in (self.backend, self._workers) if self.settings.down else ():
            if backend.launcher().leaves_things and not self.entry.sweep:
                reach = self._as_seen_by_driver(backend.settings)
                return {
                    k: v for k, v in reach.items() if k == "backend" or k in backend.Options._fields
                }
        return {}


def _refuse_odd_text(*words: str) -> None:
    if any(re.search("[\0\ud800-\udfff]", word) for word in words):
        raise UsageError("Arguments and variables must be UTF-8 text, with no null in it.")
