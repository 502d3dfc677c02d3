"""The replica agent: the first process of a replica's job, in an image that may lack Roving.

It takes the supervisor's place, and holds one worker that lasts for all of the group's attempts. In
each attempt the group controller has it `prepare` its ports, `reach` some peers and `run` the
command, and may then `halt` it.
"""

from __future__ import annotations

import contextlib
import json
import os
import queue
import re
import select
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from typing import Any

from roving import _variables
from roving._runner import bootstrap, frozen, job_runner, packets, shared_disk, sysinfo
from roving._runner.common import HOOK, put_first
from roving._runner.file_sync import FileSync
from roving._runner.ports import PortReservation, calls_of, reach
from roving._runner.processes import ProcessTree, Watchdog, clear_messages, reap_orphans
from roving._runner.transfer import PIECE_BYTES, RUN

_SECONDS_TO_DIE = 120.0
_SECONDS_BETWEEN_METRICS = 0.5

_TICK = 0.02
_LAST_READS = 32
_MOST_CALLS = 1000


class Command:
    """One start of a replica's command, and all the processes that it starts."""

    def __init__(self, words: list[str], environment: dict[str, str]) -> None:
        self.oom_kills = sysinfo.oom_kills()
        self._frozen_scripts = contextlib.ExitStack()
        if code := frozen.FrozenCode.current(environment):
            environment = {**environment, **frozen.hooks_for(environment, words)}
            if edits := environment.get(frozen.EDITS_VARIABLE):  # It has waited since then.
                environment[frozen.EDITS_VARIABLE] = own = f"{edits}.replicas"
                shared_disk.list_edits(code, own)
            words = self._frozen_scripts.enter_context(
                frozen.frozen_scripts(code, words, os.getcwd())
            )
        self.process = subprocess.Popen(
            words,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=environment,
            start_new_session=True,
        )
        self._watchdog = None
        with contextlib.suppress(FileNotFoundError):  # An image with no shell ends whole anyway.
            self._watchdog = Watchdog(self.process.pid)
        streams = enumerate((self.process.stdout, self.process.stderr), 1)
        self.pipes = {stream: fd for fd, stream in streams if stream}
        self.tree = ProcessTree(self.process, environment[_variables.WORK_DIR])
        self.is_halted = False
        self.kill_at = float("inf")
        self.poll_at = time.monotonic()
        """When to see next whether it listens on its ports; 0 once it has."""

    def read(self) -> list[tuple[int, bytes]]:
        """Return the output that is ready, as pairs of a descriptor's number and bytes."""
        found = []
        for pipe in select.select(list(self.pipes), [], [], 0)[0]:
            if data := os.read(pipe.fileno(), PIECE_BYTES):
                found.append((self.pipes[pipe], data))
            else:
                del self.pipes[pipe]
                pipe.close()
        return found

    def has_ended(self) -> bool:
        """Whether the command is over. A halted one is over when its children are too."""
        if time.monotonic() > self.kill_at + _SECONDS_TO_DIE:
            sys.exit("The command does not end even on SIGKILL, as when a disk or a GPU hangs.")
        if time.monotonic() > self.kill_at:
            self.tree.send_signal(signal.SIGKILL)
        self.tree.end_unwarned()
        reap_orphans([self.process, self._watchdog.process] if self._watchdog else [self.process])
        return self.process.poll() is not None and not (self.is_halted and self.tree.living())

    def close(self) -> None:
        """Kill whatever is left of the command."""
        self.tree.send_signal(signal.SIGKILL)
        if self._watchdog:
            self._watchdog.fire()
            self._watchdog = None
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(1)
        for pipe in self.pipes:
            pipe.close()
        self._frozen_scripts.close()


class Outputs:
    """What a replica writes for the run folder.

    Metrics always go by the link, since appends from two machines to one file can collide. If this
    job cannot see the run folder, files go in a folder of its own, which `FileSync` sends on.
    """

    def __init__(self, work: str, folder: str) -> None:
        self._metrics, self._folder = os.path.join(work, "metrics.jsonl"), os.path.join(folder, RUN)
        self._metrics_sent, self._metrics_at = 0, 0.0
        open(self._metrics, "w").close()
        os.mkdir(self._folder)
        os.symlink(self._metrics, os.path.join(self._folder, "metrics.jsonl"))

    def choose_folder(self, marker: str) -> str:
        """Return the real run folder if its `marker` is visible, or else the job's own."""
        shared = os.path.dirname(marker)
        return shared if os.path.exists(marker) and os.access(shared, os.W_OK) else self._folder

    def new_metrics(self, now: bool) -> bytes:
        """Return the metrics that are not yet sent. Unless `now`, do so only now and then."""
        if not now and time.monotonic() < self._metrics_at:
            return b""
        with open(self._metrics, "rb") as file:
            file.seek(self._metrics_sent)
            data = file.read(PIECE_BYTES)
        self._metrics_sent += len(data)
        pause = _SECONDS_BETWEEN_METRICS if len(data) < PIECE_BYTES else 0
        self._metrics_at = time.monotonic() + pause
        return data


class ReplicaAgent:
    """Carries out the group controller's messages. Kind `x` goes to the method `_on_x`."""

    def __init__(self, link: socket.socket, work: str, folder: str) -> None:
        """Serve `link`. `folder` holds the job's own run folder, and any copy of the code."""
        self._link, self._parser, self._work = link, packets.Parser(), work
        self._launch: dict[str, Any] = {}
        self._name = self._warning = ""
        self._reservation: PortReservation | None = None
        self._command: Command | None = None
        self._reached: list[list[list[str]]] = []
        self._ports_of_group: set[int] = set()
        self._calls: set[tuple[int, int]] = set()
        self._outputs = Outputs(work, folder)
        self._from_files: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._files = FileSync(folder, self._send_from_files)
        self._is_finishing = False
        self.is_evicted = False

    def send(self, kind: str, **fields: object) -> None:
        message = json.dumps({"kind": kind, **fields}).encode()
        self._link.sendall(packets.encode(packets.Kind.MESSAGE, 0, message))

    def _send_from_files(self, payload: bytes) -> None:
        """Queue a packet for the main thread, which alone may use the link."""
        packet = packets.encode(packets.Kind.FILES, 0, payload)
        self._from_files.put(lambda: self._link.sendall(packet))

    def serve(self) -> None:
        """Handle messages and watch the command, until the link closes or the job is evicted."""
        try:
            while self._command or self._is_finishing or not self.is_evicted:
                pipes: list[Any] = list(self._command.pipes) if self._command else []
                if self._link in select.select([self._link, *pipes], [], [], _TICK)[0]:
                    if not (data := self._link.recv(PIECE_BYTES)):  # More than a TLS record.
                        return
                    for kind, _, payload in self._parser.feed(data):
                        if kind is packets.Kind.FILES:
                            self._files.take(payload)
                        else:
                            message = json.loads(payload)
                            getattr(self, f"_on_{message.pop('kind')}")(**message)
                while not self._from_files.empty():
                    self._from_files.get()()
                while self._reached:
                    self._tell("reached", addresses=self._reached.pop())
                if self._command:
                    self._watch(self._command)
        finally:
            if self._command:
                self._command.close()

    def _tell(self, kind: str, **fields: object) -> None:
        self.send("news", worker=self._name, news=kind, fields=fields)

    def _on_ping(self) -> None:
        self.send("pong")

    def _on_start(self, worker: str, launch: dict[str, Any]) -> None:
        """Note the command and its environment. `launch` has the fields of `_core.spawn.Launch`."""
        command, folder, variables = launch["arguments"], launch["folder"], launch["environment"]
        search_path, gpus = launch["search_path"], launch["gpus"]
        misleading = sysinfo.misleading_variables()
        environment = {k: v for k, v in {**os.environ, **variables}.items() if k not in misleading}
        if bundle := os.environ.get(_variables.BUNDLE):
            folder = os.path.join(bundle, folder) if folder else os.getcwd()
            commands = ["bin", *self._folders_of_python(environment.get("PATH"))]
            put_first(environment, {"PYTHONPATH": [HOOK, *search_path], "PATH": commands}, bundle)
        if gpus:
            environment["CUDA_VISIBLE_DEVICES"] = sysinfo.gpus_of(0, gpus)
        self._name = worker
        self._launch = {"command": command, "folder": folder, "environment": environment}
        self.send("started", worker=worker, pid=os.getpid())

    def _folders_of_python(self, search_path: str | None) -> list[str]:
        """Return the folders to add to PATH so that `python` is this Python.

        A host's venv is not activated, and many systems have only `python3`.
        """
        folders = []
        if shutil.which("python3", path=search_path) != sys.executable:
            folders.append(os.path.dirname(sys.executable))
        if not shutil.which("python", path=os.pathsep.join([*folders, search_path or ""])):
            os.mkdir(shims := os.path.join(self._work, "bin"))
            os.symlink(sys.executable, os.path.join(shims, "python"))
            folders.append(shims)
        return folders

    def _on_signal(self, worker: str, number: int) -> None:
        """Clean up, since the controller is done and may kill the job on the answer."""
        self._files.stop()
        shutil.rmtree(self._work, ignore_errors=True)
        self.send("ended", worker=worker, ending=[0, "was let go"])

    def _on_prepare(self, count: int, ports: str, interface: str, workdir: str) -> None:
        """Check the command and reserve ports for it, or refuse with the reason."""
        folder = os.path.join(self._launch["folder"], os.path.expanduser(workdir))
        if self._reservation:
            self._reservation.close()
        try:
            if not os.path.isdir(folder):
                raise OSError(f"its working folder, {folder}, is not there")
            os.chdir(folder)
            program, path = self._launch["command"][0], self._launch["environment"].get("PATH")
            if "$(" not in program and (problem := job_runner.problem_with(program, path)):
                raise OSError(problem)
            self._reservation = PortReservation(count, ports, interface)
        except OSError as error:
            return self._tell("refused", reason=str(error))
        return self._tell(
            "prepared", endpoint={**self._reservation.endpoint, "cpu": sysinfo.cpu_model()}
        )

    def _on_reach(self, endpoints: list[dict[str, Any]], seconds: float) -> None:
        """Probe the peers, on a thread, since pings must be answered meanwhile."""
        threading.Thread(
            target=lambda: self._reached.append(reach(endpoints, seconds)), daemon=True
        ).start()

    def _on_run(
        self,
        variables: dict[str, str],
        defaults: dict[str, str],
        ports: list[int],
        marker: str,
        expands: bool,
        templates: dict[str, str],
        warning: str,
    ) -> None:
        """Start the command. `variables` override the job's own, and `defaults` do not."""
        assert self._reservation
        given = self._launch["environment"]
        if given.get("OMP_NUM_THREADS"):  # Each library's own cap would override that choice.
            defaults = {k: v for k, v in defaults.items() if not k.endswith("_THREADS")}
        environment = {**defaults, **given, **variables, _variables.WORK_DIR: self._work}
        environment[_variables.RUN_DIR] = self._outputs.choose_folder(marker)
        for name, template in templates.items():
            environment[name] = _expand(template, environment)
        words = [_expand(w, environment) if expands else w for w in self._launch["command"]]
        clear_messages(self._work)
        self._reservation.hand_over()
        self._ports_of_group, self._warning = set(ports), warning
        try:
            self._command = Command(words, environment)
        except OSError as error:
            self._tell("refused", reason=f"Cannot run {words[0]!r}: {error.strerror}.")

    def _on_halt(self, seconds: float, number: int, politely: bool) -> None:
        """Signal the command, and kill it after `seconds`.

        If it is asked `politely`, a program that handles the setting `signal` gets that instead,
        and one that calls `should_stop` is spared.
        """
        if not (command := self._command):
            return
        command.kill_at = min(command.kill_at, time.monotonic() + seconds)
        if command.is_halted or command.process.poll() is not None:
            return
        command.is_halted = True
        # Slurm's SIGTERM has reached the program too, which might answer a warning with a requeue.
        is_too_late = self.is_evicted and "SLURM_JOB_ID" in os.environ
        if politely:
            command.tree.ask_to_stop("" if is_too_late else self._warning, number)
        else:
            open(os.path.join(self._work, "stop"), "w").close()
            command.tree.send_signal(number)

    def _watch(self, command: Command) -> None:
        if self.is_evicted:
            self._on_halt(job_runner.GRACE_SECONDS, signal.SIGTERM, politely=True)
        has_ended = command.has_ended()
        for _ in range(_LAST_READS if has_ended else 1):
            for fd, data in command.read():
                self._tell("printed", fd=fd, text=data.decode("latin-1"))
        if command.poll_at and (has_ended or time.monotonic() > command.poll_at):
            self._poll_connections(command)
        if lines := self._outputs.new_metrics(has_ended):
            self._tell("logged", text=lines.decode("latin-1"))
        if has_ended:
            self._finish(command)

    def _poll_connections(self, command: Command) -> None:
        """Tell the controller whether the command talks to its peers.

        A program may choose ports of its own, so the controller matches up both ends' connections.
        """
        assert self._reservation
        began = time.monotonic()
        if self._reservation.is_used(self._ports_of_group):
            command.poll_at = 0
            return self._tell("listened")
        calls = calls_of(command.tree.living()) - self._calls
        if calls and len(self._calls) < _MOST_CALLS:
            self._calls |= calls
            self._tell("called", calls=list(calls))
        # A busy machine's table of connections is slow to read.
        command.poll_at = began + max(0.05, 100 * (time.monotonic() - began))
        return None

    def _finish(self, command: Command) -> None:
        """Send the ended command's last metrics and files, and then report its exit."""
        if not command.is_halted:
            self._tell("ending")  # Its files may take a while, and the order of failures matters.
        command.close()
        self._command = None
        while lines := self._outputs.new_metrics(True):
            self._tell("logged", text=lines.decode("latin-1"))

        def report() -> None:
            self._is_finishing = False
            if not self.is_evicted:  # Otherwise the engine has the better account.
                self._tell(
                    "exited",
                    code=command.process.returncode,
                    was_halted=command.is_halted,
                    out_of_memory=sysinfo.oom_kills() > command.oom_kills,
                )

        self._is_finishing = True
        self._files.send_changes(lambda: self._from_files.put(report), is_last=True)


def _expand(word: str, environment: dict[str, str]) -> str:
    """Expand variables as Kubernetes does: `$(NAME)` where that is set, and `$$` for `$`."""
    return re.sub(r"\$\$|\$\((\w+)\)", lambda m: environment.get(m[1], m[0]) if m[1] else "$", word)


def supervise(join: dict[str, Any], sock: socket.socket) -> object:
    """Serve the group controller at the other end of `sock`, and return the job's exit status."""
    with tempfile.TemporaryDirectory(prefix="roving-") as scratch:
        os.mkdir(work := os.path.join(scratch, "work"))
        try:
            sock.sendall(bytes.fromhex(join["preamble"]))
            link = bootstrap.tls_context(**join["credentials"]).wrap_socket(sock)
        except OSError as error:
            return f"The driver did not accept this job: {error!r}"
        link.settimeout(None)
        agent = ReplicaAgent(link, work, os.environ[_variables.BUNDLE] if join["bundle"] else work)
        signal.signal(signal.SIGTERM, lambda number, frame: setattr(agent, "is_evicted", True))
        signal.signal(signal.SIGINT, lambda number, frame: sys.exit(128 + number))
        signal.signal(signal.SIGUSR1, lambda number, frame: None)  # Slurm's warning is for pools.
        job = f"{join['jobs_name']}-{os.environ[bootstrap.INDEX_VARIABLE]}"
        host = os.environ.get(_variables.HOST) or socket.gethostname()
        with contextlib.suppress(ConnectionError, TimeoutError):  # The group controller is gone.
            agent.send("hello", job=job, host=host, age=bootstrap.process_age())
            agent.serve()
        return 128 + signal.SIGTERM if agent.is_evicted else 0
