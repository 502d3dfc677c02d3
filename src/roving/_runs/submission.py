"""Turning launch options into a driver's job: its name, its folder, its code and its spec.

`Submission` checks the options, `prepare` packs the code and prepares the backends, `spec`
describes the job, and `launching` submits it and records it in the index.
"""

import contextlib
import copy
import json
import os
import signal
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import msgspec
from msgspec.structs import replace

from roving import _variables
from roving._bundle import credentials
from roving._bundle.bundle import Bundle
from roving._bundle.library import as_zip
from roving._config import Settings
from roving._config.sources import as_variables
from roving._cpus import arithmetic_variables
from roving._errors import RovingError, UsageError
from roving._messages import counted, describe_exit, notice
from roving._runner.job_runner import EARLIER_RUN
from roving._runs import chains, index, lookup, mirror, outputs, provision, validation
from roving._runs.files import RUNS, refuse_as_name, safe_name
from roving._runs.index import Entry
from roving._runs.record import Record, read_record
from roving._runs.targets import Targets
from roving._runs.tracker import Tracker
from roving._version import __version__
from roving.backends import Backend, DriverJobs, DriverSpec, Place, RunnerSpec, Storage
from roving.backends._local.drivers import LocalDrivers

# Each costs a request, and a loop may submit hundreds of runs.
_LATEST_ASKED_ABOUT = 8


def _choose_name(settings: Settings, drivers: DriverJobs, default: str) -> str:
    """Return the run's name: the one that was given, or a valid one made from `default`."""
    if not (name := settings.name):
        wanted = Path(settings.out).absolute().name if settings.out else default
        return drivers.valid_name(safe_name(wanted))
    if (valid := drivers.valid_name(name)) != name:
        raise UsageError(
            f"{name!r} cannot name a run on {settings.target}: {drivers.name_rule}. "
            f"Try --name {safe_name(valid)}."
        )
    refuse_as_name(name)
    return name


def in_words(seconds: float) -> str:
    """Spell out a time limit, since a bare 60 is a minute to Roving and an hour to `sbatch`."""
    parts = []
    for unit, size in (("day", 86400), ("hour", 3600), ("minute", 60)):
        count, seconds = divmod(seconds, size)
        if count:
            parts.append(counted(int(count), unit))
    if seconds:
        parts.append("1 second" if seconds == 1 else f"{seconds:g} seconds")
    return " ".join(parts)


def stem_of(command: Sequence[str]) -> str:
    """Return the word of a command that a run is named after."""
    words = [word for word in command if word.endswith((".py", ".sh"))] or command or ["run"]
    return Path(words[0]).stem[:30]


class Submission:
    """One run, from its launch options until its job is submitted.

    Whatever can be refused is refused before anything is built or sent. Until it is launched, a
    caller may add to its variables, secrets, extras and search path.
    """

    _own_options: tuple[str, ...] = ()
    """The options that it honours even where the backend refuses them."""

    def __init__(
        self, on: str | None, options: Mapping[str, Any], stem: str, resumes: bool = False
    ) -> None:
        """A run that `resumes` has the same name each time, and is started again if it is lost."""
        self.targets = self._choose_targets(lookup.arguments(on, options))
        settings = self.settings
        of_backend = {k: v for k, v in options.items() if k not in self._own_options}
        validation.refuse_what_cannot_be(of_backend, self.targets)
        validation.refuse_what_would_do_nothing(options, self.backend)
        if resumes and settings.requeue < 0 and (settings.volume or self.storage.is_shared):
            self.change_settings(requeue=self.drivers.default_requeue or -1)
        run_id = os.urandom(4).hex()
        default = stem if resumes else self._default_name(stem, run_id)
        name = _choose_name(settings, self.drivers, default)
        self.out = Path(os.path.expanduser(settings.out or RUNS / name))
        """Its folder, as the setting `out` would name it."""
        self.entry = replace(self._place(name, run_id, self.out), is_training=resumes)
        validation.refuse_odd_path(self.entry.local, self.entry.folder)
        self._refuse_taken_name()
        self.predecessors = [
            each for name in settings.after for each in chains.find(name, fallback=settings.target)
        ]
        """The runs and sweeps that it is to follow."""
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
        self._goes_on = False
        self._bundle: Bundle | None = None
        self._files: dict[str, bytes] = {}

    def _choose_targets(self, given: dict[str, Any]) -> Targets:
        return Targets(given)

    def _default_name(self, stem: str, run_id: str) -> str:
        return f"{stem}-{run_id[:4]}"

    def _refuse_taken_name(self) -> None:
        if self.settings.name or self.settings.out or self.entry.is_training:
            validation.refuse_name_of_sweep(self.entry)

    @property
    def backend(self) -> Backend:
        """The driver's backend. `prepare` and `change_settings` put another in its place."""
        return self.targets.driver

    @property
    def drivers(self) -> DriverJobs:
        return self.backend.drivers

    @property
    def storage(self) -> Storage:
        return self.backend.storage

    @property
    def settings(self) -> Settings:
        return self.backend.settings

    def change_settings(self, **changes: Any) -> None:
        """Change the driver's settings. This must come before `prepare`."""
        self.targets.driver = self.backend.replace(**changes)

    @property
    def _local_drivers(self) -> LocalDrivers:
        assert isinstance(self.drivers, LocalDrivers)
        return self.drivers

    @property
    def name(self) -> str:
        return self.entry.name

    def python(self, module: str, *arguments: str) -> list[str]:
        """Return the command that runs a module in the job."""
        return [self.drivers.python, "-m", module, *arguments]

    def _copy_for(self, name: str, subfolder: str, **facts: Any) -> Self:
        """Return the submission of one of its many runs, which shares its code and its image."""
        member = copy.copy(self)
        entry = self._place(name, os.urandom(4).hex(), self.out / subfolder)
        local = os.path.join(self.entry.local, subfolder)
        member.entry = replace(entry, local=local, packed=time.time(), **facts)
        return member

    def is_given(self, path: str) -> bool:
        """Whether a path is in a predecessor's run folder, which the job gets in any case."""
        folders = (run.entry.local for run in chains.runs_of(self.predecessors))
        return any(map(Path(os.path.abspath(path)).is_relative_to, folders))

    def can_run_here(self) -> bool:
        """Whether it is for this machine, and has nothing to wait for."""
        return self.backend.is_here and not any(chains.survey(self.predecessors))

    def run_here(self, command: list[str], files: Mapping[str, bytes] = {}) -> int:
        """Run the job in this process, on the local backend, and return its exit status."""
        chains.with_results(b"", self.predecessors, self.backend)
        with contextlib.ExitStack() as reservation:

            def register(job: str) -> None:
                self.register(job)
                reservation.close()

            spec = reservation.enter_context(self.reserved(command, files))
            return self._local_drivers.run_here(spec, on_start=register)

    def adopt(self, name: str, folder: Path) -> None:
        """Make this very process the run's driver, with no job runner."""
        place = os.path.abspath(folder)
        command = ["roving", *sys.argv[1:]]
        self.entry = replace(self.entry, name=name, folder=place, local=place, command=command)
        # Any job runner above this process is another run's.
        os.environ.pop(_variables.START, None)
        os.environ.update(self._for_driver() | self.variables)
        self.register(self._local_drivers.this_process())

    @contextlib.contextmanager
    def reserved(self, command: list[str], files: Mapping[str, bytes]) -> Iterator[DriverSpec]:
        """Give the driver's spec. Within the block, the run's name and folder stay free."""
        with contextlib.ExitStack() as reservation:
            self._refuse_before_up()
            with self.targets.down_on_error():
                validation.refuse_odd_text(*command, *self.variables.values())
                earlier_folder = self._take_over() if command and not self.settings.dry_run else {}
                self.prepare(command, {**files, **earlier_folder})
                if not self.settings.dry_run:
                    reservation.enter_context(index.reserving(self.entry))
                spec = self._checked_spec(command)
            yield spec

    def _refuse_before_up(self) -> None:
        """Refuse a live run's name now, since the `down` after a refusal would take its hosts."""
        if self.settings.up and self.settings.down and not self.settings.dry_run:
            validation.refuse_if_running(self.entry)

    def _checked_spec(self, command: list[str]) -> DriverSpec:
        if not (self.entry.has_folder_here or self._goes_on):
            placed = replace(self.entry, settings=self._settings_to_record())
            self.entry = with_folder_here(placed)
        spec = self.spec(command)
        if not self.settings.dry_run:
            validation.refuse_folder_of_training(self.entry)
            validation.refuse_if_running(self.entry)
            if not self.entry.is_on_remote_volume:
                validation.refuse_unwritable(Path(self.entry.local))
            if self.entry.has_folder_here:
                validation.refuse_folder_of_another(Path(self.entry.local))
        return spec

    def _take_over(self) -> dict[str, bytes]:
        """Fetch what earlier runs have left. Returns the run folder for the bundle, if any."""
        fetch_ended_runs(self.entry, os.getcwd())
        self._goes_on = goes_on_here(self.entry)
        if not (self._goes_on and os.path.isdir(self.entry.local)):
            return {}
        validation.refuse_folder_of_another(Path(self.entry.local))
        return {EARLIER_RUN: outputs.pack_folder(self.entry, self.settings.ship_limit)}

    def prepare(self, command: list[str], files: Mapping[str, bytes] = {}) -> None:
        """Pack the code, and prepare the backends."""
        self._pack(command, files)
        self.targets.prepare(self.extras)

    def _pack(self, command: list[str], files: Mapping[str, bytes]) -> None:
        if not command:
            validation.refuse_without_a_command(self.backend)
            self.change_settings(ship=False)
        else:
            self.storage.check(self.settings)
        self.entry = replace(self.entry, packed=time.time())
        words = [*command, *self._shown_command]
        if self.backend.is_here:
            self._files = dict(files)
            if self._may_wait and self.settings.ship:  # Edits must not reach it meanwhile.
                folders = (volume.local_path for volume in self.settings.volumes)
                self._bundle = Bundle.of_code(self.settings, folders, command=words)
        elif command:
            volumes, settings = self.backend.host_folders(), self.settings
            if self.predecessors:  # They may be the ones to write it.
                settings = settings._replace(include=(*filter(os.path.exists, settings.include),))
            if self.storage.is_shared:
                files = {"lib": as_zip(), **files}
                self._bundle = Bundle.of_code(settings, volumes, files, words)
                self._bundle.announce_freezing()
            else:
                self._bundle = Bundle.make(settings, as_zip(), volumes, files, words)

    @property
    def _may_wait(self) -> bool:
        """Whether it may start much later than it is submitted, even on this machine."""
        return bool(self.predecessors)

    def spec(self, command: list[str], slot: int | None = None) -> DriverSpec:
        """Describe the driver's job, and complete the run's entry to match."""
        validation.refuse_odd_text(*command, *self.variables.values())
        has_folder = self.entry.has_folder_here or self._goes_on
        self.entry = replace(
            self.entry,
            command=self._shown_command or command,
            settings=self._settings_to_record(),
            slot=slot,
            images_of_roles=sorted({role.image for role in self._roles.values()}),
            earlier_logs=outputs.count_logs(self.entry.local) if has_folder else 0,
        )
        if not command:  # The image's own has no run folder.
            self.entry = self.entry.with_place(Place(""), self.entry.local)
        workers, own = self.targets.workers, self._for_driver() if command else {}
        starts_jobs = bool(command) and not (self.backend.is_here or workers.is_here)
        # An engine shows a job's variables to anyone who may list jobs.
        is_shown = bool(command) and not self.storage.is_shared
        private = {
            k: v for k, v in self.variables.items() if is_shown and credentials.has_password(v)
        }
        plain = {key: value for key, value in self.variables.items() if key not in private}
        return DriverSpec(
            name=self.name,
            id=self.entry.id,
            command=command,
            runner=self._runner_spec(command),
            bundle=self._bundle.data if self._bundle else b"",
            files=self._files,
            variables={**own, "PYTHONUNBUFFERED": "1", **plain},
            secrets=private | self.secrets,
            resources=self.settings.driver_resources,
            workers=workers.settings if starts_jobs else None,
            annotation=msgspec.json.encode(self.entry).decode(),
            slot=slot,
            roles=self._roles,
        )

    def _settings_to_record(self) -> dict[str, Any]:
        unneeded = {"env", "secret", "include", "mirror", "after"}
        if not self._bundle:
            unneeded.add("volume")
        return {key: value for key, value in self.settings.changed().items() if key not in unneeded}

    def register(self, job: str, replaced: Sequence[Entry] | None = None) -> Tracker:
        """Record the job in the index, in place of the runs that had its folder."""
        self.entry = replace(self.entry, job=job)
        index.retire(index.sharing_folder_with(self.entry) if replaced is None else replaced)
        index.save(self.entry)
        return Tracker(self.entry, self.backend)

    def _place(self, name: str, run_id: str, wanted: Path) -> Entry:
        """Make a run's entry, with the place of its files and the folder that a fetch would use."""
        target = self.settings.target
        entry = Entry(name=name, id=run_id, created=time.time(), command=[], target=target)
        # Where only the workers are elsewhere, the volumes are theirs.
        are_ours = self.backend.isolated or not self.targets.workers.isolated
        place = self.storage.place(name, run_id, wanted, self.settings.volumes if are_ours else [])
        entry = entry.with_place(place, os.path.abspath(RUNS / name if place.volume else wanted))
        return entry.without_changes_away() if self.settings.discard else entry

    def _for_driver(self) -> dict[str, str]:
        """Return the variables that tell a driver what it is, and where its workers go."""
        variables = as_variables(self.targets.settings_for_driver())
        size = self.settings.driver_resources
        cpus = size.cpu or (0 if self.backend.is_here else 1)
        return variables | {
            _variables.RUN_ID: self.entry.id,
            _variables.RUN_NAME: self.entry.name,
            _variables.DRIVER_SIZE: f"{cpus:g} {size.gpu or 0}",
            _variables.CONTROL: self.entry.control,
            _variables.RUN_DIR: self.entry.folder,
        }

    def _runner_spec(self, command: list[str]) -> RunnerSpec:
        settings, bundle, drivers = self.settings, self._bundle, self.drivers
        record = Record(
            name=self.name,
            submission=self.entry.id,
            command=self.entry.command,
            code_hash=bundle.digest if bundle else "",
            packages={"roving": __version__},
        )
        python = [sys.executable if self.storage.is_shared else drivers.python, "-m"]
        store = f"{settings.mirror.rstrip('/')}/{self.name}"
        released = {} if self.entry.sweep else self.targets.released_by_runner()
        return {
            "command": command,
            "users_commands": self._users_commands(command),
            "folder": self.entry.folder,
            "record": msgspec.to_builtins(record),
            "is_training": self.entry.is_training,
            "search_paths": self._search_paths(),
            "manifest": bundle.manifest if bundle else {},
            "is_apart": bool(self.entry.sweep),
            "time": settings.time,
            "signal": settings.signal,
            "requeue": max(settings.requeue, 0) if settings.time else 0,
            "mirror": [*python, mirror.__name__, store] if settings.mirror else [],
            "afterwards": [*python, provision.__name__, json.dumps(released)] if released else [],
            "stash": self.entry.place.stash,
            "known_submissions": known_submissions(self.entry),
            "signals": {str(n.value): describe_exit(-n.value) for n in signal.Signals},
        }

    def _users_commands(self, command: list[str]) -> list[list[str]]:
        """List the commands that run in the user's folder, given the driver's."""
        return [command]

    def _search_paths(self) -> dict[str, list[str]]:
        if not (bundle := self._bundle) or self.backend.is_here:
            return {"PYTHONPATH": self.search_path} if self.search_path else {}
        own = filter(None, map(bundle.locate, self.search_path))
        # A project that keeps its packages in src/ is installed here, but not in its image.
        is_package = os.path.exists("pyproject.toml") or os.path.exists("setup.py")
        sources = ["code/src"] if is_package and bundle.root and os.path.isdir("src") else []
        if self.backend.isolated:
            sources = [*dict.fromkeys([*bundle.search_path, *sources])]
        if bundle.manifest:  # They are imported by their own paths.
            sources = [*filter(None, map(bundle.origin_of, sources))]
        return {"PYTHONPATH": [*own, "lib", *sources], "PATH": ["bin"]}


# What a new run takes over from earlier ones whose jobs worked in copies of the folder. On one
# machine, a run finds the files that the last one wrote, and a run of the same name goes on in the
# same run folder. Here those files are first brought home, and then sent with the new job.


def fetch_ended_runs(new: Entry, folder: str) -> None:
    """Bring home the files of the runs from this working folder that ended with no one attached."""
    waiting = [entry for entry in index.entries() if entry.needs_fetch and not entry.sweep]
    latest = [entry for entry in waiting if entry.home == folder][-_LATEST_ASKED_ABOUT:]
    unreachable = set()
    for earlier in waiting:
        if (earlier in latest or earlier.local == new.local) and earlier.target not in unreachable:
            try:
                if not (run := Tracker(earlier)).is_live():
                    run.conclude()
            except RovingError as error:
                unreachable.add(earlier.target)
                notice(f"This run will not see the files that {earlier.name} has written. {error}")


def goes_on_here(new: Entry) -> bool:
    """Whether a job with no volume is to be given the run folder that is here under its name."""
    if not new.is_only_in_job:
        return False
    for earlier in (sharing := index.sharing_folder_with(new)):
        if earlier.is_only_in_job and earlier.needs_fetch and not Tracker(earlier).is_live():
            raise UsageError(
                f"The files of the last {earlier.name} are not here yet. Get them with `roving "
                f"fetch {earlier.id}`, or give them up with `roving clean --discard {earlier.id}`."
            )
    return read_record(Path(new.local)) is not None or bool(sharing)


def with_folder_here(new: Entry) -> Entry:
    """Choose where a new run's folder is fetched to: where the last one's was, or a free one."""
    earlier = [entry for entry in index.sharing_folder_with(new) if entry.is_on_volume]
    if earlier and not lookup.is_used_here(earlier[-1]):
        return replace(new, local=earlier[-1].local)
    return replace(new, local=lookup.free_folder(Path(new.local), new.id))


def known_submissions(new: Entry) -> list[str]:
    """List this machine's runs that may have a folder on a volume. The job runner checks it."""
    if new.sweep or not new.is_on_remote_volume:
        return []
    return [new.id, *(entry.id for entry in index.sharing_folder_with(new))]
