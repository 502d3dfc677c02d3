"""Drivers in batch jobs. A job is "ID FOLDER": Slurm's id, and where its orders and log are."""

import contextlib
import glob
import json
import math
import os
import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

from roving._backends.base import JobStatus
from roving._backends.launcher import HIDDEN, DriverSpec, Launcher, Streams, WorkersJob
from roving._backends.slurm import commands, scripts, snapshots, states
from roving._backends.slurm.workers import SlurmBackend
from roving._cpus import cap_threads
from roving._errors import RovingError, UsageError, describe_container_exit
from roving._interpreter import python_command
from roving._resources import Resources
from roving._settings import Settings, Volume
from roving._standalone import keeper
from roving._variables import PARCEL

_FEWEST_SECONDS_BETWEEN_LOOKS = 1.0
_MOST_SECONDS_BETWEEN_LOOKS = 30.0
_LOG_LINES = 10


class _Queue:
    """One answer serves every run, and is kept the longer, the longer nothing has happened."""

    def __init__(self) -> None:
        self._rows: dict[str, states.Row] = {}
        self._asked = -math.inf
        self._news = time.monotonic()
        self._signs: dict[str, object] = {}

    def rows(self) -> dict[str, states.Row]:
        pause = min((self._asked - self._news) / 2, _MOST_SECONDS_BETWEEN_LOOKS)
        if time.monotonic() - self._asked >= max(pause, _FEWEST_SECONDS_BETWEEN_LOOKS):
            self._rows, self._asked = states.queue(), time.monotonic()
        return self._rows

    def heed(self, job: str, sign: object) -> None:
        """A job's own files show its start and end, at no cost to the controller."""
        if self._signs.get(job) != sign:
            self._signs[job], self._news = sign, time.monotonic()

    def expire(self) -> None:
        self._asked, self._news = -math.inf, time.monotonic()


_queue = _Queue()


class SlurmLauncher(Launcher):
    refuses: ClassVar[Mapping[str, str]] = {
        **dict.fromkeys(("up", "down"), "a Slurm cluster needs no readying"),
        **dict.fromkeys(("registry", "base_image"), "no image is built for Slurm"),
    }
    shares_files = queues = True
    keeps_output = False
    restarts_of_training = 100

    def __init__(self, backend: SlurmBackend) -> None:
        self._backend, self.mounts = backend, backend.isolated
        self.python = self._settings.options.python or (
            "python3" if self.mounts else sys.executable
        )

    @property
    def _settings(self) -> Settings:
        return self._backend.settings

    def host_path(self, volume: Volume) -> str:
        return os.path.abspath(os.path.expanduser(volume.source))

    def for_drivers(self, workers: Settings) -> Settings:
        """A driver's own allocation is for its workers only if it has several nodes."""
        options = workers.options._replace(worker_time=workers.options.worker_time or workers.time)
        if options.workers_as == "auto":
            options = options._replace(workers_as="steps" if self._settings.nodes > 1 else "array")
        return workers._replace(options=options)

    def places(self, needs: Resources) -> int:
        return sys.maxsize

    def check(self) -> None:
        options = scripts.options_of_drivers(self._settings, "roving-doctor", self._backend.folder)
        commands.run("sbatch", "--test-only", *options, script="#!/bin/sh\n")

    def render(self, spec: DriverSpec) -> str:
        return self.render_all([spec], 1)

    def render_all(self, specs: Sequence[DriverSpec], at_once: int) -> str:
        options, script = self._request(specs, specs[0], at_once)
        parts = [f"{shlex.join(['sbatch', *options])} <<'END'\n{script}END"]
        for spec in specs:
            orders = self._orders(spec, specs[0])
            shown = {key: orders[key] for key in ("command", "variables", "folder")}
            shown["secrets"] = dict.fromkeys(spec.secrets, HIDDEN)
            text = json.dumps(shown, indent=2, ensure_ascii=False)
            parts.append(f"{self._folder_of(spec)}/orders.json: {text}")
        return "\n\n".join(parts)

    def launch(self, spec: DriverSpec) -> str:
        return self.launch_all([spec], 1)[0]

    def launch_all(self, specs: Sequence[DriverSpec], at_once: int) -> list[str]:
        """To keep the cap across arrays, each waits for the one before."""
        ids: list[str] = []
        after: list[str] = []
        try:
            self._lay_out(specs)
            for part in commands.in_arrays(len(specs)):
                options, script = self._request(specs[part.start : part.stop], specs[0], at_once)
                job = commands.submit([*after, *options], script, specs[0].secrets)
                ids += [f"{job}_{n}" for n in range(len(part))] if len(part) > 1 else [job]
                after = [f"--dependency=afterany:{job}"] * (at_once < len(specs))
            _queue.expire()
            if (row := _queue.rows().get(ids[0])) and row.status.never_ran:
                raise RovingError(
                    f"Its job {row.status.reason}. Ask for less, or for another partition."
                )
            for spec, job in zip(specs, ids, strict=True):
                Path(self._folder_of(spec), "id").write_text(job)
        except BaseException:
            commands.cancel(ids)
            for folder in (_snapshot_of(specs[0]), *map(self._folder_of, specs)):
                shutil.rmtree(folder, ignore_errors=True)
            with contextlib.suppress(OSError):
                os.rmdir(os.path.dirname(_snapshot_of(specs[0])))
            raise
        return [f"{job} {self._folder_of(spec)}" for spec, job in zip(specs, ids, strict=True)]

    def _folder_of(self, spec: DriverSpec) -> str:
        return os.path.join(self._backend.folder, f"{spec.name}-{spec.id}")

    def _code_of(self, first: DriverSpec) -> str:
        return os.path.join(_snapshot_of(first), "code") if self._settings.ship else os.getcwd()

    def _wrapper(self, spec: DriverSpec, first: DriverSpec) -> list[str]:
        folders = os.getcwd(), _snapshot_of(first), spec.orders["folder"]
        return scripts.in_image(self._settings._replace(worker_gpu=0), folders)

    def _request(
        self, specs: Sequence[DriverSpec], first: DriverSpec, at_once: int
    ) -> tuple[list[str], str]:
        name = first.name if first.slot is None else first.name.rpartition("-")[0]
        options = scripts.options_of_drivers(self._settings, name, self._backend.folder)
        if len(specs) > 1:
            options.insert(
                0, f"--array=0-{len(specs) - 1}" + f"%{at_once}" * (at_once < len(specs))
            )
        python = sys.executable if self.mounts else os.path.expanduser(self.python)
        library = os.path.join(_snapshot_of(first), "lib")
        command = python_command(python, [], keeper.__name__, library)
        folders = list(map(self._folder_of, specs))
        return options, scripts.of_drivers(self._settings, folders, command, self._code_of(first))

    def _orders(self, spec: DriverSpec, first: DriverSpec) -> dict[str, Any]:
        requeue = max(self._settings.requeue, 0)
        threads = (
            cap_threads(os.environ, math.ceil(spec.resources.cpu or 1)).items() - os.environ.items()
        )
        return {
            **spec.orders,
            "command": [*self._wrapper(spec, first), *spec.command],
            "variables": {**dict(sorted(threads)), **spec.variables, PARCEL: _snapshot_of(first)},
            "requeue": 0,
            "start_again": requeue and scripts.to_requeue(requeue),
            "leaves_status": True,
            "work": "work" if self.mounts else None,
        }

    def _lay_out(self, specs: Sequence[DriverSpec]) -> None:
        first = specs[0]
        try:
            snapshots.lay_out(first.parcel, _snapshot_of(first), os.getcwd())
            for spec in specs:
                os.makedirs(folder := self._folder_of(spec), 0o700)
                wrapper = self._wrapper(spec, first)
                enter = scripts.to_enter(
                    self._settings, _snapshot_of(first), self._code_of(first), wrapper
                )
                orders = json.dumps(self._orders(spec, first))
                for name, text in (("orders.json", orders), ("note", spec.note), ("enter", enter)):
                    Path(folder, name).write_bytes(os.fsencode(text))
        except OSError as error:
            raise UsageError(f"Cannot write {error.filename}: {error.strerror}.") from None

    def look(self, job: str) -> JobStatus | None:
        job_id, _, folder = job.partition(" ")
        if not os.path.isdir(folder):
            return None
        _queue.heed(job, [os.path.exists(f"{folder}/{name}") for name in ("log", "status")])
        if row := _queue.rows().get(job_id):
            status = row.status
        elif code := _read(f"{folder}/status"):
            status = JobStatus(
                "ended", describe_container_exit(int(code), False), exit_status=int(code)
            )
        else:
            status = states.from_accounts(job_id) or JobStatus("ended", "has left Slurm's queue")
        if status.exit_status and (said := _read(f"{folder}/log").splitlines()[-_LOG_LINES:]):
            status = status._replace(reason="\n".join([f"{status.reason} after this:", "", *said]))
        return self._backend.explained(status)

    def output(self, job: str, follow: bool, cursor: dict[str, Any]) -> Iterator[tuple[int, bytes]]:
        return iter(())  # All of it is in the run folder.

    def execute(
        self, job: str, command: list[str], streams: Streams, worker: WorkersJob | None = None
    ) -> int:
        job_id, _, folder = job.partition(" ")
        if worker and worker.id not in _queue.rows():
            _queue.expire()
        rows = _queue.rows()
        # A step's job is the driver's.
        if not (row := rows.get(worker.id if worker and worker.id in rows else job_id)):
            raise RovingError(f"Slurm no longer has the job {job_id}.")
        srun = ["srun", f"--jobid={row.number}", "--overlap", "--whole", "--mem=0", "--quiet"]
        srun += (
            "--nodes=1",
            "--ntasks=1",
            f"--nodelist={worker.host if worker else row.status.host}",
        )
        return subprocess.call(
            [
                *srun,
                "--mpi=none",
                *["--pty"] * streams.terminal,
                "bash",
                f"{folder}/enter",
                *command,
            ],
            stdin=subprocess.DEVNULL if streams.stdin is None else streams.stdin,
            stdout=streams.stdout,
            stderr=streams.stderr,
            env=commands.environment(),
        )

    def stop(self, job: str) -> None:
        """The keeper is asked first, since `scancel` would give the command only seconds."""
        job_id, _, folder = job.partition(" ")
        if (status := self.look(job)) and status.state == "running":
            with contextlib.suppress(RovingError):
                commands.run("scancel", "--batch", "--signal=TERM", job_id)
            deadline = time.monotonic() + keeper.GRACE_SECONDS + 15
            while time.monotonic() < deadline and not os.path.exists(f"{folder}/status"):
                if not (status := self.look(job)) or status.state != "running":
                    break
                time.sleep(0.1)
        commands.cancel([job_id])

    def remove(self, job: str) -> None:
        job_id, _, folder = job.partition(" ")
        if (status := self.look(job)) and (status.state != "ended" or status.never_ran):
            commands.cancel([job_id])
        shutil.rmtree(folder, ignore_errors=True)

    def notes(self) -> dict[str, str]:
        comments = {row.comment for row in _queue.rows().values()}
        places = {c.removeprefix("roving:") for c in comments if c.startswith("roving:")}
        ids = (
            p
            for place in {*places, self._backend.folder}
            for p in glob.glob(f"{glob.escape(place)}/*/id")
        )
        return {f"{_read(path)} {os.path.dirname(path)}": _read(f"{path[:-2]}note") for path in ids}

    def sweep(self) -> list[str]:
        """A driver whose whole job was killed may leave its workers' folder."""
        removed = []
        for folder in glob.glob(f"{glob.escape(self._backend.folder)}/workers-*"):
            with contextlib.suppress(OSError):
                if time.time() - os.path.getmtime(folder) > self._settings.start_timeout:
                    shutil.rmtree(folder)
                    removed.append(folder)
        return removed


def _snapshot_of(first: DriverSpec) -> str:
    """In the run folder, and so kept with all that the command wrote beside its code."""
    folder = first.orders["folder"]
    return os.path.join(
        folder if first.slot is None else os.path.dirname(folder), f"code-{first.id}"
    )


def _read(path: str) -> str:
    with contextlib.suppress(OSError), open(path, "rb") as file:
        file.seek(max(0, os.fstat(file.fileno()).st_size - (1 << 20)))
        return file.read().decode(errors="replace").strip()
    return ""
