"""Drivers by Ray's Jobs API, and their files. Code travels as the job's runtime environment."""

import asyncio
import contextlib
import dataclasses
import functools
import json
import logging
import os
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

from roving import _tls
from roving._bundle import credentials, programs
from roving._errors import RovingError, Unreachable, UsageError
from roving._messages import notice
from roving._runner.job_runner import SECONDS_TO_STOP
from roving.backends import (
    DriverJobs,
    DriverSpec,
    Files,
    JobStatus,
    NotThere,
    Place,
    Resources,
    Settings,
    Streams,
    once_per_session,
    storage_session,
)
from roving.backends import _hosts as hosts
from roving.backends._hosts import HostDrivers, OnHost, name_of
from roving.backends._processes import text_in
from roving.backends._ray import cluster, entry
from roving.backends._ray.backup import HEAD
from roving.backends._ray.task_setup import TASK_FILES_FILE

_ANNOTATION, _HAS_SECRETS = "roving.note", "roving.secrets"
_CHATTY_LOGGERS = (
    "dashboard.modules.dashboard_sdk",
    "dashboard.modules.job.sdk",
    "_private.runtime_env.packaging",
)
_ENTRYPOINT = "exec python start.py"
# Ray has stored this line in the logs of earlier jobs, so its words cannot change.
_FIRST_LINE = "Roving's keeper starts here.\n"
_SECONDS_TO_START = 10


class RayDrivers(HostDrivers):
    """Drivers as Ray's jobs. A job is its submission id."""

    refuses: ClassVar[Mapping[str, str]] = {
        **HostDrivers.refuses,
        "up": "Roving uses a Ray cluster as it is. For the project's requirements, set `pip`",
    }
    has_terminals = False

    @functools.cached_property
    def _client(self) -> Any:
        cluster.require_ray()
        os.environ.update(cluster.credentials(self._options))
        from ray.job_submission import JobSubmissionClient

        for name in _CHATTY_LOGGERS:
            logging.getLogger(f"ray.{name}").setLevel(logging.ERROR)
        return _connect(JobSubmissionClient, self._dashboard)

    @functools.cached_property
    def _dashboard(self) -> str:
        options = self._options
        if entry.JOB_CONFIG in os.environ and not (options.address or options.dashboard):
            from ray.dashboard.utils import ray_address_to_api_server_url

            # In a job, Ray knows the address that its dashboard listens on.
            return str(ray_address_to_api_server_url(os.environ.get("RAY_ADDRESS")))
        return cluster.dashboard_of(options)

    @contextlib.contextmanager
    def _asking(self) -> Iterator[Any]:
        place = f"Ray's Jobs API at {self._dashboard}"
        try:
            yield self._client
        except RovingError:
            raise
        except Exception as error:
            said = str(error).strip().split("\n\n")[0].rstrip(".")
            if "token" in said.lower():
                raise RovingError(f"{place}: {said}. {cluster.TOKEN_ADVICE}") from None
            if isinstance(error, OSError):
                advice = "Check the setting `dashboard`."
                raise Unreachable(f"Cannot reach {place}: {said}. {advice}") from None
            raise RovingError(f"{place}: {said}.") from None

    def settings_in_job(self, workers: Settings) -> Settings:
        """Drop what Ray gives a job anyway: its address, its token and its runtime environment."""
        unneeded = {"address": "", "dashboard": "", "token_file": "", "runtime_env": {}}
        return workers._replace(options=workers.options._replace(**unneeded))

    def settings_in_controller(self) -> Settings:
        """Drop the way to the cluster, but keep the runtime environment for the runs."""
        options = self._options._replace(address="", dashboard="", token_file="")
        return self.settings._replace(options=options)

    def check_controller(self) -> None:
        """Raise unless the Jobs API answers. Ray itself gives a job the cluster's token."""
        self._room_for(Resources())

    def capacity(self, needs: Resources) -> int:
        """Count what the nodes can hold, since Ray fails a job that has waited 15 minutes."""
        room = sum(self._room_for(needs).values())
        return max(room, super().capacity(needs)) if self._options.autoscale else room

    def _room_for(self, needs: Resources) -> dict[str, int]:
        return cluster.room_for(needs, self._nodes, self._options.autoscale)

    @functools.cached_property
    def _nodes(self) -> dict[str, dict[str, float]]:
        with self._asking():
            from ray.util.state import StateApiClient
            from ray.util.state.common import ListApiOptions, StateResource

            # With a filter, Ray would take the dead nodes for ones that it had failed to list.
            nodes = _connect(StateApiClient, self._dashboard).list(
                StateResource.NODES, ListApiOptions(limit=10_000), raise_on_missing_output=False
            )
        return {node.node_name: node.resources_total for node in nodes if node.state == "ALIVE"}

    def _request(self, spec: DriverSpec, folder: str) -> dict[str, Any]:
        given = self.settings.options.runtime_env
        if "working_dir" in given:
            raise UsageError(
                "runtime_env cannot have a working_dir: the working folder is shipped."
            )
        if self.settings.down and self.settings.detach:
            raise UsageError("Only an attached run can be taken out of Ray's list as it ends.")
        grace = {"RAY_JOB_STOP_WAIT_TIME_S": str(SECONDS_TO_STOP)}
        own = {"working_dir": folder, "env_vars": {**given.get("env_vars", {}), **grace}}
        needs = cluster.in_rays_terms(spec.resources)
        return {
            "submission_id": spec.job_name,
            "entrypoint": _ENTRYPOINT,
            "runtime_env": {**given, **own},
            "metadata": {
                _ANNOTATION: spec.annotation,
                **({_HAS_SECRETS: "yes"} if spec.secrets else {}),
            },
            # With no request at all, Ray puts it on the head node, which no autoscaler removes.
            "entrypoint_num_cpus": None if spec.is_controller else needs["CPU"],
            "entrypoint_num_gpus": needs.get("GPU"),
            "entrypoint_memory": needs.get("memory"),
        }

    def render(self, spec: DriverSpec) -> str:
        sent = self._request(spec, f"({len(spec.bundle):,} bytes of code)")
        del sent["metadata"]
        sent.update(command=spec.command, variables=spec.variables, secrets=spec.hidden_secrets)
        return credentials.hidden(json.dumps(sent, indent=2, ensure_ascii=False))

    def submit(self, spec: DriverSpec) -> str:
        self._room_for(spec.resources)
        try:
            cluster.check_reachable(cluster.address_of(self._options))
        except Unreachable as error:
            notice(f"{error} Until it can be reached, a run's files cannot be fetched.")
        name = spec.job_name
        secrets = f"secrets-{name}" if spec.secrets else ""
        start = programs.script(entry.__name__, self._place, name, secrets, _FIRST_LINE)
        setup = programs.definition("roving.backends._ray.task_setup")
        setup += "import os\nmain(os.path.dirname(__file__))\n"
        files = self._inbox(spec) | {"start.py": start.encode(), "sitecustomize.py": setup.encode()}
        if spec.secrets:
            self._tell("deposit", secrets, spec.secrets)
        try:
            with tempfile.TemporaryDirectory(prefix="roving-") as folder, self._asking() as client:
                for file, content in files.items():
                    Path(folder, file).write_bytes(content)
                return str(client.submit_job(**self._request(spec, folder)))
        except RovingError:
            if spec.secrets:
                self._tell("discard", secrets)
            raise

    def _inbox(self, spec: DriverSpec) -> dict[str, bytes]:
        """Return the job's files, with a backup program unless its output is safe or not wanted."""
        keys = map(dataclasses.asdict, _tls.issue())
        gatherer = programs.script("roving.backends._ray.task_files", *keys)
        files = {TASK_FILES_FILE: gatherer.encode()}
        inbox = functools.partial(hosts.inbox, spec, gatherer=TASK_FILES_FILE)
        if self.settings.volumes or self.settings.discard:
            return inbox() | files
        place = _backup_folder(self._options.job_folder, spec.job_name)
        receiver = programs.script("roving._runner.exec_helper", "receive", place, "exactly")
        backup = programs.script("roving.backends._ray.backup", receiver)
        return inbox(backup=entry.BACKUP_FILE) | files | {entry.BACKUP_FILE: backup.encode()}

    @property
    def _place(self) -> list[Any]:
        return [self._options.job_folder, "", []]

    def _tell(self, *request: object, descriptors: Sequence[int] = ()) -> Any:
        with storage_session():
            process = once_per_session(self, self._connect_client)
            return process.ask(*request, descriptors=descriptors)

    def _connect_client(self) -> contextlib.closing[cluster.ClientProcess]:
        return contextlib.closing(cluster.connect(self._options))

    def _info(self, job: str) -> Any:
        with self._asking() as client:
            try:
                return client.get_job_info(job)
            except RuntimeError as error:
                if "status code 404" not in str(error):
                    raise
        return None

    def _host_of(self, job: str) -> str:
        """Return a job's node. For one that Ray has forgotten, any node has its volume."""
        return super()._host_of(job) or getattr(self._info(job), "driver_node_id", None) or ""

    def status(self, job: str) -> JobStatus | None:
        if not (info := self._info(job)):
            return None
        message, code = (info.message or "").strip(), info.driver_exit_code
        if info.status == "PENDING":
            reason = message.removeprefix("Job has not started yet. ")
            is_late = time.time() - (info.start_time or 0) / 1000 > _SECONDS_TO_START
            return JobStatus("pending", reason if is_late else "")
        host = (info.driver_agent_http_address or "").removeprefix("http://").rpartition(":")[0]
        if info.status == "RUNNING":
            return JobStatus("running", host=host)
        if code is None or info.status == "STOPPED":
            return JobStatus(
                "ended", f"has {str(info.status).lower()} on Ray: {message}", host=host
            )
        return JobStatus.exited(code, host)

    def output(self, job: str, follow: bool, cursor: dict[str, Any]) -> Iterator[tuple[int, bytes]]:
        """Yield the job's log without Ray's own lines, all but one of which come first."""
        announcement = f"Running entrypoint for job {job}: {_ENTRYPOINT}\n"
        head, seen = "", -1
        for lines in self._follow(job) if follow else self._logs(job):
            text = lines.replace(announcement, "")
            if seen < 0:
                head += text
                if _FIRST_LINE not in head:
                    continue
                text, seen = head.partition(_FIRST_LINE)[2], 0
            news = text[max(0, cursor.get("characters", 0) - seen) :]
            seen += len(text)
            if news:
                cursor["characters"] = seen
                yield 1, news.encode(errors="replace")
        if seen < 0 and not follow and (info := self._info(job)) and info.status == "FAILED":
            yield 2, head.encode(errors="replace")

    def _logs(self, job: str) -> list[str]:
        with contextlib.suppress(RovingError), self._asking() as client:  # Its node may be gone.
            return [client.get_job_logs(job)]
        return []

    def _follow(self, job: str) -> Iterator[str]:
        with asyncio.Runner() as runner, contextlib.suppress(RovingError), self._asking() as client:
            lines = client.tail_job_logs(job)

            async def more() -> Any:
                return await anext(lines, None)

            while (text := runner.run(more())) is not None:
                yield text

    def _do(self, host: str, streams: Streams, operation: str, *arguments: object) -> int:
        with open(os.devnull) as nothing:
            stdin = nothing.fileno() if streams.stdin is None else streams.stdin
            request = "execute", host, hosts.program(self._place, operation, *arguments)
            return int(self._tell(*request, descriptors=[stdin, streams.stdout, streams.stderr]))

    def _ask_host(self, host: str, operation: str, *arguments: object) -> None:
        """Have the host helper do something on a node, and raise what it said if it fails."""
        with tempfile.TemporaryFile() as said:
            if self._do(host, Streams(None, said.fileno(), said.fileno()), operation, *arguments):
                raise RovingError(f"On a node of Ray's: {text_in(said).strip()}")

    def stop(self, job: str) -> None:
        if self.settings.signal and (status := self.status(job)) and status.state == "running":
            # Ray's own stop sends SIGTERM to every process, before the job runner can warn them.
            with contextlib.suppress(RovingError):
                self._ask_host(self._host_of(job), "stop", job, SECONDS_TO_STOP, "runner")
        with self._asking() as client:
            client.stop_job(job)
        deadline = time.monotonic() + SECONDS_TO_STOP + 15
        while (status := self.status(job)) and status.state != "ended":
            if time.monotonic() > deadline:
                raise RovingError(f"Ray was asked to stop {job}, but it is still {status.state}.")
            if status.state == "pending":
                self.cancel_pending([job])
            time.sleep(0.2)

    def cancel_pending(self, jobs: Sequence[str]) -> None:
        self._tell("cancel_pending", list(jobs))
        deadline = time.monotonic() + _SECONDS_TO_START
        while time.monotonic() < deadline and any(map(self._is_pending, jobs)):
            time.sleep(0.2)

    def _is_pending(self, job: str) -> bool:
        return getattr(self._info(job), "status", None) == "PENDING"

    def check(self) -> None:
        super().check()
        self._ask_host("", "check")

    def remove(self, job: str) -> None:
        """Remove a job's folders. Its record and its log stay, for Ray's own tools."""
        if not (info := self._info(job)):
            return
        if info.status == "PENDING":
            self.stop(job)
        if _HAS_SECRETS in (info.metadata or {}) and info.driver_exit_code is None:
            self._tell("discard", f"secrets-{job}")
        if info.driver_node_id:
            # The job's own folder goes first, or it might be copied again.
            folders = (info.driver_node_id, name_of(job)), (HEAD, _backup_name(job))
            with storage_session():
                for node, folder in folders:
                    with contextlib.suppress(RovingError):  # Its node may be gone.
                        self._ask_host(node, "remove", folder)

    def erase(self, job: str) -> None:
        self.remove(job)
        if self._info(job):
            with self._asking() as client:
                client.delete_job(job)

    def annotations(self) -> dict[str, str]:
        with self._asking() as client:
            jobs = client.list_jobs()
        return {
            j.submission_id: j.metadata[_ANNOTATION]
            for j in jobs
            if _ANNOTATION in (j.metadata or {})
        }


def _connect(kind: Any, address: str) -> Any:
    """Make a client without its constructor, which would prefer RAY_ADDRESS to `address`.

    To unset that variable meanwhile would hide it from other threads too.
    """
    from ray.dashboard.modules.dashboard_sdk import SubmissionClient

    client = kind.__new__(kind)
    SubmissionClient.__init__(client, address)
    client._check_connection_and_version(min_version="2.0")
    return client


def _backup_name(job: str) -> str:
    """Name a job's backup. It differs from the job's name, since nodes may share a home folder."""
    return f"{job}.backup"


def _backup_folder(job_folder: str, job: str) -> str:
    """Return the folder on the head node that stands for a job's own."""
    return f"{job_folder}/jobs/{_backup_name(job)}"


class OnNode(OnHost):
    """Ray's storage: a job's node, and once the job has ended, the head node too.

    An autoscaler removes an idle node with its disk, but never the head.
    """

    def waits_for_fetch(self) -> str:
        return "on the cluster"

    @contextlib.contextmanager
    def open(self, job: str, place: Place) -> Iterator[Files]:
        with super().open(job, place) as files:
            own = f"{self.job_folder}/jobs/{job}"
            backup = _backup_folder(self.job_folder, job)
            yield files if place.volume else _WithBackup(self.drivers, job, own, backup)


class _WithBackup(Files):
    """A job's files, read from the head node's backup if the job's own node has gone."""

    def __init__(self, drivers: DriverJobs, job: str, own: str, backup: str) -> None:
        super().__init__(drivers, job)
        self._own, self._backup = own, backup

    def download(self, path: str, destination: str, exactly: bool = True) -> None:
        try:
            super().download(path, destination, exactly)
        except Unreachable:
            raise
        except RovingError as error:
            head = Files(self.drivers, f"@{HEAD}")
            try:
                head.download(path.replace(self._own, self._backup, 1), destination, exactly)
            except NotThere:
                # Only a backup that is whole can say that the job had no such file.
                if not head.exists(f"{self._backup}/complete"):
                    raise error from None
                raise
