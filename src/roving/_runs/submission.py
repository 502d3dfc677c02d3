"""From launch options to a driver's job."""

import contextlib
import os
import posixpath
import re
import shlex
import signal
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec

import roving
from roving import _backends, _init, _variables
from roving._backends.containers import WORK
from roving._backends.launcher import DriverSpec
from roving._cpus import arithmetic_variables
from roving._errors import RovingError, UsageError, describe_exit, inform
from roving._runs import call, index, lookup, mirror
from roving._runs.folder import RUNS, folder_for, safe_name
from roving._runs.index import Entry
from roving._runs.record import Record
from roving._runs.run import Run
from roving._settings import Settings
from roving._settings.sources import as_variables
from roving._shipping.library import ROVING
from roving._shipping.parcel import Parcel

_OF_THE_DRIVER = Settings._fields[Settings._fields.index("workers_on") :]
_SOURCE = "the launch options"


def submit(
    what: Callable[[], object] | Sequence[str] | str, /, *, on: str | None = None, **options: Any
) -> Run:
    """Start a function or a command as a run's driver, and return at once.

    The keywords are the launch options of `roving run`. Give a function its arguments with
    `functools.partial`.
    """
    if callable(what):
        submission = Submission(on, options, getattr(what, "__name__", "function"))
        run = submission.launch(submission.python(call.__name__), {call.FILE: call.pack(what)})
    else:
        try:
            command = shlex.split(what) if isinstance(what, str) else [*map(os.fspath, what)]
        except (TypeError, ValueError) as error:
            raise UsageError(f"{what!r} is neither a function nor a command: {error}.") from None
        run = Submission(on, options, stem_of(command)).launch(command)
    if run._entry.job and not (run._entry.is_local or run._entry.volume or options.get("detach")):
        threading.Thread(target=_attend, args=(run,), name="roving-run", daemon=True).start()
    return run


def _attend(run: Run) -> None:
    """Files that are on no volume must be fetched as the run ends, whenever they are asked for."""
    with contextlib.suppress(RovingError):
        for _ in run._watch():
            pass
        run._conclude()


def stem_of(command: Sequence[str]) -> str:
    words = [word for word in command if word.endswith((".py", ".sh"))] or command or ["run"]
    return Path(words[0]).stem[:30]


class Submission:
    """All that can be refused is refused before anything is built or sent."""

    def __init__(
        self, on: str | None, options: Mapping[str, Any], stem: str, resumes: bool = False
    ) -> None:
        """A run that `resumes` has the same name each time, and is started again if it is lost."""
        self._given = {**_init.arguments, **options, **({"backend": on} if on else {})}
        settings, targets = _init.load(self._given, _SOURCE)
        self._target = settings.target
        self._id = os.urandom(4).hex()
        self.backend = _backends.create(settings, targets)
        self.launcher = self.backend.launcher()
        self._workers = self.backend
        if settings.workers_on:
            theirs = _init.load({**self._given, "backend": settings.workers_on}, _SOURCE)
            self._workers = _backends.create(*theirs)
        self._refuse_what_cannot_be(options)
        if resumes and settings.requeue < 0 and self.backend.isolated and settings.volume:
            self.backend.settings = settings._replace(requeue=self.launcher.restarts_of_training)
        self.name = self._choose_name(stem if resumes else f"{stem}-{self._id[:4]}")
        self.entry = self._place()
        self.variables = arithmetic_variables() if self.backend.isolated else {}
        self.variables |= settings.variables()
        self._secrets = settings.secrets()
        self.extras: set[str] = set()
        self.search_path: list[str] = []
        """Folders of Roving's own, for the front of `PYTHONPATH`."""

    @property
    def settings(self) -> Settings:
        return self.backend.settings

    def python(self, module: str, *arguments: str) -> list[str]:
        return [self.launcher.python, "-m", module, *arguments]

    def launch(self, command: list[str], files: Mapping[str, bytes] = {}) -> Run:
        spec = self._spec(command, dict(files))
        if self.settings.dry_run:
            print(self.launcher.render(spec))
            return Run._of(msgspec.structs.replace(self.entry, is_local=True), self.launcher)
        self._register(self.launcher.launch(spec))
        inform(f"Submitted {self.name} to {self._target}. {self._what_survives()}")
        run = Run._of(self.entry, self.launcher)
        run._gives_up = not self.settings.detach
        return run

    def run_here(self, command: list[str]) -> int:
        """For a backend that is not isolated: this process is the job."""
        spec = self._spec(command, {})
        self._register(self.launcher.this_process())
        return self.launcher.run_here(spec)

    def adopt(self, name: str, folder: Path) -> None:
        """Make this very process the run's driver, with no keeper."""
        place = os.path.abspath(folder)
        facts = {"name": name, "folder": place, "local": place, "command": sys.argv}
        self.entry = msgspec.structs.replace(self.entry, **facts)
        os.environ.update(self._for_driver() | self.variables)
        self._register(self.launcher.this_process())

    def _register(self, job: str) -> None:
        self.entry = msgspec.structs.replace(self.entry, job=job)
        for earlier in index.sharing_folder_with(self.entry):
            index.forget(earlier)
        index.save(self.entry)

    def _for_driver(self) -> dict[str, str]:
        """The variables that tell a driver what it is, and where its workers go."""
        if self.backend.isolated:  # It may not have the settings file.
            workers = self._workers.settings.changed() | {"backend": self._workers.settings.backend}
        else:
            workers = {**self._given, "backend": self.settings.workers_on or self._target}
            workers = _init.translate(workers)
        workers = {key: value for key, value in workers.items() if key not in _OF_THE_DRIVER}
        if "env" in workers:  # The driver has the values, and passes them on.
            workers["env"] = list(self.settings.variables())
        own = {_variables.RUN_ID: self._id, _variables.CONTROL: self.entry.control}
        return {**as_variables(workers), **own, _variables.RUN_DIR: self.entry.folder}

    def _refuse_what_cannot_be(self, options: Mapping[str, Any]) -> None:
        settings, workers = self.settings, self._workers
        changed = settings.changed()
        for key in options.keys() & changed.keys() & self.launcher.refuses.keys():
            if key in _OF_THE_DRIVER or not workers.isolated:
                reason = self.launcher.refuses[key]
                raise UsageError(f"{key} cannot be set on {self._target}: {reason}.")
        own = [*Settings._fields, *self.backend.Options._fields, *workers.Options._fields]
        for key in _init.translate(options).keys() - set(own):
            raise UsageError(f"{key} is another backend's setting, and not one of {self._target}.")
        if self.backend.isolated and workers.isolated:
            places = {(b.settings.backend, *_cluster(b.settings)) for b in (self.backend, workers)}
            if len(places) > 1:
                raise UsageError(
                    f"A driver on {self._target} cannot start workers on {settings.workers_on}. "
                    "Use --on local, or --workers-on local."
                )
        self._refuse_what_would_do_nothing(options)

    def _refuse_what_would_do_nothing(self, options: Mapping[str, Any]) -> None:
        settings = self.settings
        writable = [volume for volume in settings.volumes if not volume.read_only]
        folder = mirror.check(settings.mirror) if settings.mirror else None
        if folder and self.backend.isolated and not any(v.holds(folder) for v in writable):
            raise UsageError(
                f"mirror is {folder}, which would end with the job. Give a store's URL."
            )
        if settings.detach and settings.down and not (writable or settings.mirror):
            raise UsageError("With --detach and --down, only a volume would keep outputs. Add -v.")
        can_come_back = settings.time or self.launcher.restarts_of_training
        if "requeue" in options and settings.requeue > 0 and not can_come_back:
            raise UsageError(f"--requeue needs --time on {self._target}, where no job is evicted.")
        if "include" in options and not settings.ship and not os.path.exists("Dockerfile"):
            raise UsageError("--include adds to what is shipped, and with --no-ship nothing is.")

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

    def _place(self) -> Entry:
        """Where the run folder is for the driver, and for this machine."""
        wanted = Path(os.path.expanduser(self.settings.out or RUNS / self.name))
        entry = Entry(name=self.name, id=self._id, created=time.time(), command=[])
        # Where only the workers are in containers, the volumes are theirs.
        are_ours = self.backend.isolated or not self._workers.isolated
        writable = [v for v in self.settings.volumes if not v.read_only and are_ours]
        facts: dict[str, Any] = {"target": self._target}
        if not self.backend.isolated:
            base = self.launcher.host_path(writable[0]) if writable else ""
            folder = os.path.abspath(os.path.join(base or "", wanted))
            facts |= {"folder": folder, "local": folder, "is_local": True}
        elif not writable:
            local = lookup.free_folder(wanted, self._id)
            facts |= {"folder": f"{WORK}/runs/{self.name}", "local": local}
        else:
            folder = posixpath.normpath(posixpath.join(writable[0].destination, wanted))
            if not (volume := next((v for v in writable if v.holds(folder)), None)):
                raise UsageError(
                    f"out is {folder}, which is on no volume, so it would not survive. "
                    f"Give a path under {writable[0].destination}, or a relative one."
                )
            if base := self.launcher.host_path(volume):
                facts |= {"local": base + folder[len(volume.destination) :], "is_local": True}
            else:
                facts["local"] = lookup.free_folder(RUNS / self.name, self._id)
            facts |= {"folder": folder, "volume": str(volume)}
        return msgspec.structs.replace(entry, **facts)

    def _spec(self, command: list[str], files: dict[str, bytes]) -> DriverSpec:
        for word in (*command, *self.variables.values()):
            if re.search("[\0\ud800-\udfff]", word):
                raise UsageError("Arguments and variables must be UTF-8 text, with no null in it.")
        if not command:
            self._refuse_for_images_own()
        parcel = self._prepare(command, files) if self.backend.isolated else None
        unneeded = {"env", "secret", "include", "mirror", *(() if parcel else ("volume",))}
        self.entry = msgspec.structs.replace(
            self.entry,
            command=command,
            settings={k: v for k, v in self.settings.changed().items() if k not in unneeded},
            **({} if command else {"folder": "", "volume": "", "is_local": False}),
        )
        if not self.settings.dry_run:
            self._refuse_if_running()
            if self.entry.is_local or not self.entry.volume:
                _refuse_unwritable(Path(self.entry.local))
        starts_jobs = bool(command) and self.backend.isolated and self._workers.isolated
        return DriverSpec(
            self.name,
            self._id,
            command,
            self._orders(command, parcel),
            parcel.data if parcel else b"",
            {} if parcel else files,
            {**(self._for_driver() if command else {}), "PYTHONUNBUFFERED": "1", **self.variables},
            self._secrets,
            self.settings.driver_resources,
            self._workers.settings if starts_jobs else None,
            msgspec.json.encode(self.entry).decode(),
        )

    def _refuse_for_images_own(self) -> None:
        if not self.backend.isolated:
            raise UsageError("Give a command, as in `roving run -- python train.py`.")
        for key in self.settings.changed().keys() & {"mirror", "time", "include", "out", "requeue"}:
            raise UsageError(f"{key} needs a command. With none, the image runs as it is.")
        if not self.settings.image and not os.path.exists("Dockerfile"):
            raise UsageError("Give a command, or an --image or a Dockerfile that has its own.")
        self.backend.settings = self.settings._replace(ship=False)

    def _prepare(self, command: list[str], files: dict[str, bytes]) -> Parcel | None:
        parcel = Parcel.make(self.settings, self.backend.host_folders(), files) if command else None
        if self.settings.up and not self.settings.dry_run:
            self.launcher.up()
        self.backend.prepare(self.extras)
        if self._workers is not self.backend and self._workers.isolated:
            image = self._workers.settings.image or self.settings.image
            self._workers.settings = self._workers.settings._replace(image=image)
            self._workers.prepare(self.extras)
        return parcel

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

    def _orders(self, command: list[str], parcel: Parcel | None) -> dict[str, Any]:
        settings, paths = self.settings, {"PYTHONPATH": self.search_path}
        if parcel:
            inside = [
                f"{WORK}/lib/roving{os.path.realpath(path)[len(ROVING) :]}"
                for path in self.search_path
            ]
            # A project that keeps its packages in src/ is installed here, but not in its image.
            sources = [f"{WORK}/code/src"] if parcel.root and os.path.isdir("src") else []
            is_package = os.path.exists("pyproject.toml") or os.path.exists("setup.py")
            paths = {"PYTHONPATH": [*inside, f"{WORK}/lib", *sources * is_package]}
            paths["PATH"] = [f"{WORK}/bin"]
        record = Record(
            name=self.name,
            command=command,
            code_hash=parcel.digest if parcel else "",
            packages={"roving": roving.__version__},
        )
        store = f"{settings.mirror.rstrip('/')}/{self.name}"
        is_fetched_at_end = not (self.entry.volume or self.launcher.keeps_files or settings.detach)
        return {
            "command": command,
            "folder": self.entry.folder,
            "record": msgspec.to_builtins(record),
            "search_paths": {key: value for key, value in paths.items() if value},
            "time": settings.time,
            "requeue": max(settings.requeue, 0) if settings.time else 0,
            "mirror": settings.mirror and self.python(mirror.__name__, store),
            "is_awaited": is_fetched_at_end,
            "no_more_restarts": None,
            "signals": {str(n.value): describe_exit(-n.value) for n in signal.Signals},
        }

    def _what_survives(self) -> str:
        entry = self.entry
        if not entry.folder:
            return "It runs its image's own command, and has no run folder."
        if entry.is_local:
            return f"Its outputs survive in {entry.local}."
        if entry.volume:
            return f"Its outputs survive in {entry.volume.partition(':')[0]}:{entry.folder}."
        lost = "It has no volume (-v), so files outside its run folder will not survive"
        if self.launcher.keeps_files:
            when = "by `roving fetch`" if self.settings.detach else "when it ends"
            return f"{lost}. That folder is copied to {entry.local} {when}."
        if self.settings.detach:
            return f"{lost}, nor will that folder, unless `roving logs -f` is attached at its end."
        return f"{lost}. That folder is copied to {entry.local} if you are attached when it ends."


def _refuse_unwritable(folder: Path) -> None:
    nearest = next(path for path in (folder, *folder.parents) if os.path.exists(path))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise UsageError(
            f"Cannot write the run folder {folder}: {nearest} is not a folder that you can write. "
            "Choose another with --out."
        )


def _cluster(settings: Settings) -> list[object]:
    return [getattr(settings.options, key, None) for key in ("context", "namespace")]
