"""From launch options to a driver's job."""

import json
import os
import signal
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

import roving
from roving import _variables
from roving._backends.launcher import DriverSpec
from roving._cpus import arithmetic_variables
from roving._notices import inform
from roving._runs import index, lookup, mirror, outputs, placement, readying, refusals
from roving._runs.index import Entry
from roving._runs.paths import RUNS
from roving._runs.record import Record
from roving._runs.run import Run
from roving._runs.signals import DeferredSignals
from roving._runs.targets import Targets
from roving._runs.tracker import Tracker
from roving._settings import Settings
from roving._settings.sources import as_variables
from roving._shipping.library import as_zip
from roving._shipping.parcel import Parcel
from roving._wording import describe_exit


def stem_of(command: Sequence[str]) -> str:
    words = [word for word in command if word.endswith((".py", ".sh"))] or command or ["run"]
    return Path(words[0]).stem[:30]


class Submission:
    """All that can be refused is refused before anything is built or sent.

    Until it is launched, a caller may add to its variables, secrets, extras and search path.
    """

    def __init__(
        self, on: str | None, options: Mapping[str, Any], stem: str, resumes: bool = False
    ) -> None:
        """A run that `resumes` has the same name each time, and is started again if it is lost."""
        self.targets = self._choose_targets(lookup.arguments(on, options))
        self.backend, self.launcher = self.targets.driver, self.targets.launcher
        settings = self.settings
        refusals.refuse_what_cannot_be(options, self.targets)
        refusals.refuse_what_would_do_nothing(options, settings, self.launcher)
        if resumes and settings.requeue < 0 and (settings.volume or self.launcher.shares_files):
            requeue = self.launcher.restarts_of_training or -1
            self.backend.settings = settings._replace(requeue=requeue)
        run_id = os.urandom(4).hex()
        default = stem if resumes else self._default_name(stem, run_id)
        name = placement.choose_name(settings, self.launcher, default)
        self._wanted = Path(os.path.expanduser(settings.out or RUNS / name))
        self.entry = replace(self._place(name, run_id, self._wanted), is_training=resumes)
        self.variables = {} if self.backend.is_here else arithmetic_variables()
        self.variables |= settings.variables()
        self.secrets = settings.secrets()
        self.extras = mirror.extras(settings.mirror) if settings.mirror else set()
        if settings.mirror and self.backend.is_here:
            mirror.refuse_missing_package(settings.mirror)
        self.search_path: list[str] = []
        """Folders of Roving's own, for the front of `PYTHONPATH`."""
        self._shown_command: list[str] = []
        """For the records, where the driver's own is only a means to it."""
        self._roles: dict[str, Settings] = {}
        self._parcel: Parcel | None = None
        self._files: dict[str, bytes] = {}

    def _choose_targets(self, given: dict[str, Any]) -> Targets:
        return Targets(given)

    def _default_name(self, stem: str, run_id: str) -> str:
        return f"{stem}-{run_id[:4]}"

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
            return Run._of(Tracker(replace(self.entry, is_local=True), self.launcher))
        with DeferredSignals():  # A job that the engine has taken must get into the index.
            run = self.register(self.launcher.launch(spec))
            survives = placement.what_survives(self.entry, self.launcher, self.settings.detach)
            inform(f"Submitted {self.name} to {self.entry.target}. {survives}")
        run.gives_up = not self.settings.detach
        return Run._of(run)

    def run_here(self, command: list[str], files: Mapping[str, bytes] = {}) -> int:
        """For a backend that `is_here`: this process is the job."""
        return self.launcher.run_here(self._lone_spec(command, files), on_start=self.register)

    def adopt(self, name: str, folder: Path) -> None:
        """Make this very process the run's driver, with no keeper."""
        place = os.path.abspath(folder)
        self.entry = replace(self.entry, name=name, folder=place, local=place, command=sys.argv)
        os.environ.update(self._for_driver() | self.variables)
        self.register(self.launcher.this_process())

    def _lone_spec(self, command: list[str], files: Mapping[str, bytes]) -> DriverSpec:
        refusals.refuse_odd_text(*command, *self.variables.values())
        if not self.entry.is_local:
            free = lookup.free_folder(Path(self.entry.local), self.entry.id)
            self.entry = replace(self.entry, local=free)
        self.prepare(command, files)
        spec = self.spec(command)
        if not self.settings.dry_run:
            refusals.refuse_folder_of_training(self.entry)
            refusals.refuse_if_running(self.entry)
            if self.entry.is_local or not self.entry.volume:
                refusals.refuse_unwritable(Path(self.entry.local))
        return spec

    def prepare(self, command: list[str], files: Mapping[str, bytes] = {}) -> None:
        self._pack(command, files)
        self.targets.ready(self.extras)

    def _pack(self, command: list[str], files: Mapping[str, bytes]) -> None:
        if not command:
            refusals.refuse_without_a_command(self.settings, self.launcher)
            self.backend.settings = self.settings._replace(ship=False)
        if self.backend.is_here:
            self._files = dict(files)
        elif command:
            self._parcel = Parcel.make(self.settings, as_zip(), self.backend.host_folders(), files)

    def spec(self, command: list[str], slot: int | None = None) -> DriverSpec:
        refusals.refuse_odd_text(*command, *self.variables.values())
        unneeded = {"env", "secret", "include", "mirror", *(() if self._parcel else ("volume",))}
        self.entry = replace(
            self.entry,
            command=self._shown_command or command,
            settings={k: v for k, v in self.settings.changed().items() if k not in unneeded},
            slot=slot,
            images_of_roles=sorted({role.image for role in self._roles.values()}),
            earlier_logs=outputs.count_logs(self.entry.local) if self.entry.is_local else 0,
            **({} if command else {"folder": "", "volume": "", "is_local": False}),
        )
        workers, own = self.targets.workers, self._for_driver() if command else {}
        starts_jobs = bool(command) and not (self.backend.is_here or workers.is_here)
        return DriverSpec(
            name=self.name,
            id=self.entry.id,
            command=command,
            orders=self._orders(command),
            parcel=self._parcel.data if self._parcel else b"",
            files=self._files,
            variables={**own, "PYTHONUNBUFFERED": "1", **self.variables},
            secrets=self.secrets,
            resources=self.settings.driver_resources,
            workers=workers.settings if starts_jobs else None,
            note=msgspec.json.encode(self.entry).decode(),
            slot=slot,
            roles=self._roles,
        )

    def register(self, job: str, predecessors: Sequence[Entry] | None = None) -> Tracker:
        """In the index it takes the place of the runs that had its folder."""
        self.entry = replace(self.entry, job=job)
        if predecessors is None:
            predecessors = index.sharing_folder_with(self.entry)
        for earlier in predecessors:
            index.forget(earlier)
        index.save(self.entry)
        return Tracker(self.entry, self.launcher)

    def _place(self, name: str, run_id: str, wanted: Path) -> Entry:
        target = self.settings.target
        entry = Entry(name=name, id=run_id, created=time.time(), command=[], target=target)
        # Where only the workers are elsewhere, the volumes are theirs.
        are_ours = self.backend.isolated or not self.targets.workers.isolated
        return placement.place(entry, self.launcher, wanted, self.settings.volumes * are_ours)

    def _for_driver(self) -> dict[str, str]:
        """The variables that tell a driver what it is, and where its workers go."""
        return as_variables(self.targets.settings_for_driver()) | {
            _variables.RUN_ID: self.entry.id,
            _variables.CONTROL: self.entry.control,
            _variables.RUN_DIR: self.entry.folder,
        }

    def _orders(self, command: list[str]) -> dict[str, Any]:
        settings, parcel, launcher = self.settings, self._parcel, self.launcher
        record = Record(
            name=self.name,
            command=self.entry.command,
            code_hash=parcel.digest if parcel else "",
            packages={"roving": roving.__version__},
        )
        python = [sys.executable if launcher.shares_files else launcher.python, "-m"]
        store = f"{settings.mirror.rstrip('/')}/{self.name}"
        readied = {} if self.entry.sweep else self.targets.left_to_keeper()
        return {
            "command": command,
            "folder": self.entry.folder,
            "record": msgspec.to_builtins(record),
            "search_paths": self._search_paths(),
            "time": settings.time,
            "requeue": max(settings.requeue, 0) if settings.time else 0,
            "mirror": [*python, mirror.__name__, store] if settings.mirror else [],
            "afterwards": [*python, readying.__name__, json.dumps(readied)] if readied else [],
            "is_awaited": not (self.entry.volume or launcher.keeps_files or settings.detach),
            "signals": {str(n.value): describe_exit(-n.value) for n in signal.Signals},
        }

    def _search_paths(self) -> dict[str, list[str]]:
        if not (parcel := self._parcel):
            return {"PYTHONPATH": self.search_path} if self.search_path else {}
        own = filter(None, map(parcel.locate, self.search_path))
        # A project that keeps its packages in src/ is installed here, but not in its image.
        is_package = os.path.exists("pyproject.toml") or os.path.exists("setup.py")
        sources = ["code/src"] if is_package and parcel.root and os.path.isdir("src") else []
        return {"PYTHONPATH": [*own, "lib", *sources], "PATH": ["bin"]}
