"""Drivers' jobs on a batch scheduler.

A job is known as "ID FOLDER": the scheduler's id, and the job's folder on the shared disk, which
holds the job runner's configuration, its log and its exit status. The runs of one submission share
a snapshot of the code, so that later edits do not reach them. They work in the user's own folder.

There is no connection between a driver's job and its submitter, which it must outlive. They
communicate only through the scheduler's commands and the shared disk.
"""

import contextlib
import glob
import hashlib
import json
import math
import os
import shlex
import shutil
import sys
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import ClassVar

from roving._bundle import credentials, freezing
from roving._config import Settings
from roving._config.resources import Resources
from roving._cpus import cap_threads
from roving._errors import RovingError, UsageError
from roving._interpreter import python_command
from roving._runner import frozen, job_runner, workspace
from roving._runner.common import RunnerSpec
from roving._variables import BUNDLE
from roving.backends._base import DriverJobs, DriverSpec, JobStatus, Streams, WorkersJob
from roving.backends._batch.scheduler import (
    CANNOT_SEE,
    ENVIRONMENT_FILE,
    BatchRequest,
    BatchScheduler,
    folders_around,
    with_options,
)
from roving.backends._processes import call

_LOG_LINES = 10
_SHORTEST_PAUSE, _LONGEST_PAUSE = 1.0, 30.0
# The script's process becomes the job runner. Opening the folder makes NFS look at it afresh.
_WATCH_FOR_STOP = """\
(while kill -0 $$ && : <"$folder" && [ ! -e "$folder/stop" ]; do sleep 1; done
[ ! -e "$folder/stop" ] || kill -TERM $$) >/dev/null 2>&1 &"""


class QueueCache:
    """The scheduler's last answer. It is kept the longer, the longer nothing has happened."""

    def __init__(self) -> None:
        self._listed: Mapping[str, JobStatus] = {}
        self._asked_at = -math.inf
        self._changed_at = time.monotonic()
        self._signs: dict[str, object] = {}

    def get(self, query: Callable[[], Mapping[str, JobStatus]]) -> Mapping[str, JobStatus]:
        """Return the last answer, or a new one if that is too old."""
        pause = min((self._asked_at - self._changed_at) / 2, _LONGEST_PAUSE)
        if time.monotonic() - self._asked_at >= max(pause, _SHORTEST_PAUSE):
            self._listed, self._asked_at = query(), time.monotonic()
        return self._listed

    def notice(self, job: str, sign: object) -> None:
        """Shorten the pause if a job's files show a change, which costs the controller nothing."""
        if self._signs.get(job) != sign:
            self._signs[job], self._changed_at = sign, time.monotonic()

    def expire(self) -> None:
        """Have the next `get` ask the scheduler."""
        self._asked_at, self._changed_at = -math.inf, time.monotonic()


# Each run has a backend of its own, and one answer serves all the runs on a cluster.
_caches: dict[str, QueueCache] = {}


class BatchDriverJobs(DriverJobs):
    """The drivers' jobs of a `BatchBackend`.

    Subclass it to use what only some schedulers can do: signal a job, requeue it or enter it.
    By default, `--requeue` and `--nodes` are refused.

    Args:
        scheduler: The backend, whose commands it runs.
    """

    refuses: ClassVar[Mapping[str, str]] = {
        **DriverJobs.refuses,
        **dict.fromkeys(("up", "down"), "a batch cluster needs no provisioning"),
        **dict.fromkeys(("registry", "base_image"), "no image is built for a batch cluster"),
        "requeue": "its backend cannot requeue a job",
    }
    queues = True
    keeps_output = False

    stop_command: tuple[str, ...] = ()
    """The command that sends SIGTERM to the script alone of the job whose id follows it.

    Without one, each job looks once a second for a file that asks it to stop.
    """

    _seconds_to_stop: float = job_runner.SECONDS_TO_STOP

    def __init__(self, scheduler: BatchScheduler) -> None:
        super().__init__(scheduler.settings)
        self.scheduler, self.python = scheduler, scheduler.python
        cluster = repr([self.settings.backend, *map(scheduler.option, scheduler.cluster_options)])
        self._cache = _caches.setdefault(cluster, QueueCache())

    # What a subclass may change.

    def requeue_command(self) -> list[str] | None:
        """Return the command by which a job requeues itself, or None if it is not to.

        The job runner adds "time" or "signal", for why it stopped. It exits 0 if it has requeued.
        """
        return None

    def adapt_runner(self, runner: RunnerSpec) -> None:
        """Add to the job runner's configuration what only this scheduler knows."""

    def refuse_if_held(self, status: JobStatus) -> None:
        """Raise if the status of a job that was just submitted shows that it will never start."""
        if status.never_ran:
            raise RovingError(f"Its job {status.reason}.")

    def exec_command(self, job_id: str, host: str, command: list[str], terminal: bool) -> list[str]:
        """Return the command that runs `command` on a running job's host. By default it is SSH."""
        options = "-tt" if terminal else "-T", "-oLogLevel=ERROR"
        return ["ssh", *options, "--", host, shlex.join(command)]

    def job_folders(self) -> Collection[str]:
        """List the folders in which to look for runs. By default it is only `job_folder`."""
        return [self.scheduler.folder]

    # The life of a job.

    def render(self, spec: DriverSpec) -> str:
        """Show the submit command, the script and the job runner's configuration."""
        return self.render_all([spec], 1)

    def render_all(self, specs: Sequence[DriverSpec], at_once: int) -> str:
        """Show the same for a sweep, as one array."""
        return _Submission(self, specs[0]).render(specs, at_once)

    def submit(self, spec: DriverSpec) -> str:
        """Write the job's files, and submit it."""
        return self.submit_all([spec], 1)[0]

    def submit_all(
        self, specs: Sequence[DriverSpec], at_once: int, going: Sequence[str] = ()
    ) -> list[str]:
        """Submit those that fit, as arrays. To keep to `at_once`, each waits for the one before."""
        specs = self._without_forgotten(specs)
        scheduler, submission, ids = self.scheduler, _Submission(self, specs[0]), list[str]()
        before = [job.partition(" ")[0] for job in going]
        is_capped = at_once < len(specs) + len(going)

        def submit_part(part: range) -> None:
            submission.write(some := specs[part.start : part.stop])
            command = submission.command(some, at_once, after=before if is_capped else [])
            job = scheduler.submit(command, submission.script(some), specs[0].secrets)
            ids.extend(scheduler.task_ids(job, len(some)))
            before[:] = [job]

        try:
            scheduler.submit_what_fits(submit_part, len(specs))
            self._cache.expire()
            self.refuse_if_held(self._listed().get(ids[0]) or JobStatus("pending"))
            for spec, job in zip(specs, ids, strict=False):
                submission.confirm(spec, job)
        except BaseException:
            sent, ids = ids, []
            scheduler.cancel(sent)
            raise
        finally:
            submission.remove(specs[len(ids) :], with_snapshot=not ids)
        return [
            f"{job} {submission.folder_of(spec)}" for spec, job in zip(specs, ids, strict=False)
        ]

    def _without_forgotten(self, specs: Sequence[DriverSpec]) -> Sequence[DriverSpec]:
        """Drop predecessors that have left the queue, since a request cannot name them."""
        if not specs[0].after:
            return specs
        listed = self.scheduler.query()
        after = [job for job in specs[0].after if job.partition(" ")[0] in listed]
        return [spec._replace(after=after) for spec in specs]

    def status(self, job: str) -> JobStatus | None:
        """Ask the queue, then the job's own files, and then the site's accounts."""
        job_id, _, folder = job.partition(" ")
        if not os.path.isdir(folder):
            return None
        self._cache.notice(job, [os.path.exists(f"{folder}/{name}") for name in ("log", "status")])
        status = self._listed().get(job_id)
        if not status:
            status = self.scheduler.status_of_unlisted(f"{folder}/status")
            if status.exit_status is None:
                status = self.scheduler.status_from_accounts(job_id) or status
        if status.exit_status and (lines := _read(f"{folder}/log").splitlines()[-_LOG_LINES:]):
            status = status._replace(reason="\n".join([f"{status.reason} after this:", "", *lines]))
        return self.scheduler.explain(status)

    def execute(
        self, job: str, command: list[str], streams: Streams, worker: WorkersJob | None = None
    ) -> int:
        """Run a command on the job's host, with the job's `setup`, image and working folder."""
        job_id, _, folder = job.partition(" ")
        if worker and worker.id not in self._listed():
            self._cache.expire()
        listed = self._listed()
        if worker and worker.id in listed:  # Those in their driver's own allocation are not.
            job_id = worker.id
        if not (status := listed.get(job_id)):
            raise RovingError(f"The job {job_id} is no longer in {self.scheduler.name}'s queue.")
        host = worker.host if worker else status.host
        words = ["bash", f"{folder}/enter", *command]
        words = self.exec_command(job_id, host, words, streams.terminal)
        try:
            return call(words, streams, env=self.scheduler.environment())
        except FileNotFoundError:
            raise self.scheduler.missing_program(words[0]) from None

    def stop(self, job: str) -> None:
        """Ask the job runner first, since a cancelled job has only seconds to save its work."""
        job_id, _, folder = job.partition(" ")
        if (status := self.status(job)) and status.state == "running":
            with contextlib.suppress(RovingError, OSError):
                if self.stop_command:
                    self.scheduler.run([*self.stop_command, job_id])
                else:
                    Path(folder, "stop").touch()
            deadline = time.monotonic() + self._seconds_to_stop
            while time.monotonic() < deadline and not os.path.exists(f"{folder}/status"):
                if not (status := self.status(job)) or status.state != "running":
                    break
                time.sleep(0.1)
        self.cancel_pending([job])

    def cancel_pending(self, jobs: Sequence[str]) -> None:
        """Cancel the jobs with one command."""
        self.scheduler.cancel(job.partition(" ")[0] for job in jobs)
        self._cache.expire()
        for job in jobs:
            Path(job.partition(" ")[2], ENVIRONMENT_FILE).unlink(missing_ok=True)

    def remove(self, job: str) -> None:
        """Remove the job's folder, and cancel the job if it is still in the queue."""
        job_id, _, folder = job.partition(" ")
        if (status := self.status(job)) and (status.state != "ended" or status.never_ran):
            self.scheduler.cancel([job_id])
        shutil.rmtree(folder, ignore_errors=True)

    def annotations(self) -> dict[str, str]:
        """Read the annotation in each job's folder."""
        found = {}
        for place in self.job_folders():
            for folder in map(os.path.dirname, glob.glob(f"{glob.escape(place)}/*/id")):
                found[f"{_read(f'{folder}/id')} {folder}"] = _read(f"{folder}/note")
        return found

    # The target as a whole.

    def capacity(self, needs: Resources) -> int:
        """Set no limit, since the scheduler holds back what does not fit."""
        return sys.maxsize

    def settings_in_job(self, workers: Settings) -> Settings:
        """Keep the workers' time limit, since a driver does not inherit the setting `time`."""
        seconds = getattr(workers.options, "worker_time", 0) or workers.time
        return with_options(workers, worker_time=seconds)

    def check(self) -> None:
        """Raise if the scheduler does not answer."""
        self.scheduler.query()

    def remove_leftovers(self) -> list[str]:
        """Remove the workers' folders of drivers that were killed along with their watchdogs."""
        removed = []
        for folder in glob.glob(f"{glob.escape(self.scheduler.folder)}/workers-*"):
            with contextlib.suppress(OSError):
                if time.time() - os.path.getmtime(folder) > self.settings.start_timeout:
                    shutil.rmtree(folder)
                    removed.append(folder)
        return removed

    def _listed(self) -> Mapping[str, JobStatus]:
        return self._cache.get(self.scheduler.query)


class _Submission:
    """The files and the requests of one run, or of runs of a sweep that are submitted together."""

    def __init__(self, drivers: BatchDriverJobs, first: DriverSpec) -> None:
        self._drivers, self._scheduler = drivers, drivers.scheduler
        self._bundle, self._manifest = first.bundle, first.runner["manifest"]
        self._name, self._outputs = first.name, first.runner["folder"]
        code = first.id
        if first.slot is not None:
            self._name = self._name.rpartition("-")[0]
            self._outputs = os.path.dirname(self._outputs)
            # A sweep that is submitted in many parts has one snapshot for all of them.
            digest = hashlib.sha256(self._bundle + json.dumps(self._manifest).encode())
            code = digest.hexdigest()[:8]
        self._snapshot = os.path.join(self._outputs, f"code-{code}")
        self._is_snapshot_new = not os.path.exists(self._snapshot)
        self._written: set[str] = set()
        self._working_folder = os.getcwd()
        mounts = [*folders_around(self._manifest.get("origins", {})), self._outputs]
        self._image_prefix = self._scheduler.image_prefix(mounts, bool(drivers.settings.gpu))

    def folder_of(self, spec: DriverSpec) -> str:
        return os.path.join(self._scheduler.folder, spec.job_name)

    def command(self, specs: Sequence[DriverSpec], at_once: int, after: Sequence[str]) -> list[str]:
        settings = self._scheduler.settings
        predecessors = [job.partition(" ")[0] for job in specs[0].after]
        request = BatchRequest(
            self._name,
            settings.driver_resources,
            settings.time,
            tasks=len(specs),
            at_once=at_once if at_once < len(specs) else 0,
            after=[*after, *predecessors],
            is_driver=True,
            after_success=predecessors,
        )
        return self._scheduler.submit_command(request)

    def script(self, specs: Sequence[DriverSpec]) -> str:
        """Return the jobs' script. Its log is for what goes wrong before there is a run folder."""
        scheduler = self._scheduler
        # The job runner stays outside an image, where the scheduler's commands are.
        python = sys.executable if scheduler.isolated else os.path.expanduser(scheduler.python)
        runner = python_command(python, [], job_runner.__name__, f"{self._snapshot}/lib")
        lines = [
            f"folders=({' '.join(shlex.quote(self.folder_of(spec)) for spec in specs)})",
            f"folder=${{folders[{scheduler.task_number(len(specs))}]}}",
            f'exec >"$folder/log" 2>&1 || exit {CANNOT_SEE}',
            'rm -f "$folder/status"',
        ]
        if not scheduler.reports_exits:  # Once the job runner has started, it records its own.
            lines.append("""trap 'echo $? >"$folder/status"' EXIT""")
        if not scheduler.passes_environment:  # The file holds the secrets.
            path = f'"$folder/{ENVIRONMENT_FILE}"'
            lines += f". {path} || exit 2", f"rm {path}"
        lines += *scheduler.setup_lines(), f"cd {shlex.quote(self._working_folder)} || exit 2"
        if not self._drivers.stop_command:
            lines.append(_WATCH_FOR_STOP)
        run = f'exec {shlex.join(runner)} "$folder/orders.json" $SECONDS >/dev/null'
        return scheduler.script(*lines, run)

    def render(self, specs: Sequence[DriverSpec], at_once: int) -> str:
        parts = [f"{shlex.join(self.command(specs, at_once, []))} <<'END'\n{self.script(specs)}END"]
        for spec in specs:
            runner = self._runner_spec(spec)
            shown = {
                "command": runner["command"],
                "variables": runner["variables"],
                "folder": runner["folder"],
                "secrets": spec.hidden_secrets,
            }
            text = json.dumps(shown, indent=2, ensure_ascii=False)
            parts.append(f"{self.folder_of(spec)}/orders.json: {text}")
        return credentials.hidden("\n\n".join(parts))

    def write(self, specs: Sequence[DriverSpec]) -> None:
        """Write the snapshot and each job's folder, unless that has been done."""
        try:
            if not os.path.exists(self._snapshot):
                freezing.lay_out(self._bundle, self._manifest, self._snapshot)
            for spec in [spec for spec in specs if spec.id not in self._written]:
                self._written.add(spec.id)
                os.makedirs(folder := self.folder_of(spec), 0o700)
                files = {
                    "orders.json": json.dumps(self._runner_spec(spec)),
                    "note": spec.annotation,
                    "enter": self._exec_script(spec),
                }
                for name, text in files.items():
                    Path(folder, name).write_bytes(os.fsencode(text))
                self._scheduler.save_environment(folder, spec.secrets)
        except OSError as error:
            raise UsageError(f"Cannot write {error.filename}: {error.strerror}.") from None

    def confirm(self, spec: DriverSpec, job_id: str) -> None:
        """Write what only a run that has been submitted has."""
        Path(self.folder_of(spec), "id").write_text(job_id)
        # NFS remembers for a minute that a name was missing. So a reader of the logs must not look
        # for their folder before a node has made it.
        with contextlib.suppress(OSError):  # The job runner says what is wrong.
            os.makedirs(os.path.join(spec.runner["folder"], "logs"), exist_ok=True)

    def remove(self, specs: Sequence[DriverSpec], with_snapshot: bool) -> None:
        """Undo `write`."""
        for spec in specs:
            if spec.id in self._written:
                shutil.rmtree(self.folder_of(spec), ignore_errors=True)
        if with_snapshot and self._is_snapshot_new:
            shutil.rmtree(self._snapshot, ignore_errors=True)
            with contextlib.suppress(OSError):
                os.rmdir(self._outputs)

    def _runner_spec(self, spec: DriverSpec) -> RunnerSpec:
        capped = cap_threads(os.environ, math.ceil(spec.resources.cpu or 1))
        threads = {key: value for key, value in capped.items() if os.environ.get(key) != value}
        variables = {**threads, **spec.variables, BUNDLE: self._snapshot}
        work = None
        if self._image_prefix:
            # An image has a PATH of its own, and may not see the node's temporary folder.
            variables["APPTAINERENV_APPEND_PATH"] = os.path.join(self._snapshot, "bin")
            work = os.path.join(self._snapshot, f"work-{spec.id}")
        runner: RunnerSpec = {
            **spec.runner,
            "command": [*self._image_prefix, *spec.command],
            "variables": variables,
            "snapshot": self._snapshot if self._manifest else None,
            "requeue": 0,
            "start_again": self._drivers.requeue_command(),
            "leaves_status": True,
            "work": work,
        }
        self._drivers.adapt_runner(runner)
        if len(spec.after) < len(runner.get("after", ())):
            runner["follows_success"] = False
        return runner

    def _exec_script(self, spec: DriverSpec) -> str:
        """Return a script that runs its arguments as the run's command was run."""
        scheduler, variables, folder = self._scheduler, {}, self._working_folder
        search_path = [os.path.join(self._snapshot, "lib")]
        if self._manifest:
            variables[frozen.SNAPSHOT_VARIABLE] = self._snapshot
            search_path.insert(0, os.path.join(self._snapshot, frozen.HOOKS))
            if spec.runner["is_apart"]:
                folder = workspace.path_of(spec.runner["folder"], self._manifest["origins"])
                variables[frozen.WORKSPACE_VARIABLE] = folder
        path = f"export PATH={shlex.quote(os.environ.get('PATH', os.defpath))}"
        return scheduler.script(
            *("{", ":" if scheduler.passes_environment else path),
            *scheduler.setup_lines(),
            "} >/dev/null",
            f"export PYTHONPATH={shlex.quote(':'.join(search_path))}${{PYTHONPATH:+:$PYTHONPATH}}",
            *(f"export {key}={shlex.quote(value)}" for key, value in variables.items()),
            f"cd {shlex.quote(folder)}",
            f'exec {shlex.join(self._image_prefix)} "$@"',
        )


def _read(path: str) -> str:
    """Return the last megabyte of a file, or "" if it cannot be read."""
    with contextlib.suppress(OSError), open(path, "rb") as file:
        file.seek(max(0, os.fstat(file.fileno()).st_size - (1 << 20)))
        return file.read().decode(errors="replace").strip()
    return ""
