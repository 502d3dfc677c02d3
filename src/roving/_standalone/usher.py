"""The first process of a replica's job. It stands in for a supervisor, in an image without Roving.

It holds one worker, which lasts for all of the group's attempts. In each, the conductor has it
`prepare` its ports, `reach` some peers, and `run` the command; and may `halt` that.
"""

from __future__ import annotations

import base64
import contextlib
import json
import os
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
from typing import Any

from roving._standalone import berth, inventory, keeper, packets, starter
from roving._standalone.family import Family, reap_orphans

_TICK = 0.02
_PIECE_BYTES = 256 << 10
_LAST_READS = 32
_SECONDS_BETWEEN_METRICS = 0.5
_SECONDS_TO_DIE = 120.0
# Frameworks that see these take their ranks from Slurm, where each replica is a task 0 of 1.
_MISLEADING = "SLURM_PROCID", "SLURM_LOCALID", "SLURM_NTASKS", "SLURM_NPROCS", "SLURM_NODEID"
_KILL_THE_GROUP = 'trap "" TERM; read _; kill -KILL -"$1"'


class Usher:
    def __init__(self, link: socket.socket, work: str) -> None:
        self._link, self._parser, self._work = link, packets.Parser(), work
        self._launch: dict[str, Any] = {}
        self._name = ""
        self._berth: berth.Berth | None = None
        self._command: _Command | None = None
        self._reached: list[list[list[str]]] = []
        self._ports_of_group: list[int] = []
        self._outputs = _Outputs(work)
        self.is_evicted = False

    def send(self, kind: str, **fields: object) -> None:
        message = json.dumps({"kind": kind, **fields}).encode()
        self._link.sendall(packets.encode(packets.Kind.MESSAGE, 0, message))

    def serve(self) -> None:
        try:
            while self._command or not self.is_evicted:
                pipes: list[Any] = list(self._command.pipes) if self._command else []
                if self._link in select.select([self._link, *pipes], [], [], _TICK)[0]:
                    if not (data := self._link.recv(_PIECE_BYTES)):  # More than a TLS record.
                        return
                    for _, _, payload in self._parser.feed(data):
                        message = json.loads(payload)
                        getattr(self, f"_on_{message.pop('kind')}")(**message)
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

    def _on_start(self, worker: str, launch: list[Any]) -> None:
        _, command, _, _, folder, variables, _, search_path, gpus = launch
        environment = {k: v for k, v in os.environ.items() if k not in _MISLEADING}
        environment.update({k: v for k, v in variables.items() if k not in _MISLEADING})
        if parcel := os.environ.get(starter.PARCEL_VARIABLE):
            folder = os.path.join(parcel, folder) if folder else os.getcwd()
            commands = ["bin", *self._folders_of_python(environment.get("PATH"))]
            for key, first in (("PYTHONPATH", search_path), ("PATH", commands)):
                paths = [*(os.path.join(parcel, path) for path in first), environment.get(key)]
                environment[key] = os.pathsep.join(filter(None, paths))
        if gpus:
            environment["CUDA_VISIBLE_DEVICES"] = inventory.gpus_of(0, gpus)
        self._name = worker
        self._launch = {"command": command, "folder": folder, "environment": environment}
        self.send("started", worker=worker, pid=os.getpid())

    def _folders_of_python(self, search_path: str | None) -> list[str]:
        """A host's venv is not activated, and many systems have only `python3`."""
        folders = []
        if shutil.which("python3", path=search_path) != sys.executable:
            folders.append(os.path.dirname(sys.executable))
        if not shutil.which("python", path=os.pathsep.join([*folders, search_path or ""])):
            os.mkdir(shims := os.path.join(self._work, "bin"))
            os.symlink(sys.executable, os.path.join(shims, "python"))
            folders.append(shims)
        return folders

    def _on_signal(self, worker: str, number: int) -> None:
        """The conductor is done with this replica, and its job may be killed on that word."""
        shutil.rmtree(self._work, ignore_errors=True)
        self.send("ended", worker=worker, ending=[0, "was let go"])

    def _on_prepare(self, count: int, ports: str, interface: str, workdir: str) -> None:
        self._launch["cwd"] = folder = os.path.join(self._launch["folder"], workdir)
        if self._berth:
            self._berth.close()
        try:
            if not os.path.isdir(folder):
                raise OSError(f"its working folder, {folder}, is not there")
            os.chdir(folder)
            program, path = self._launch["command"][0], self._launch["environment"].get("PATH")
            if "$(" not in program and (problem := keeper.problem_with(program, path)):
                raise OSError(problem)
            self._berth = berth.Berth(count, ports, interface)
        except OSError as error:
            return self._tell("refused", reason=str(error))
        return self._tell("prepared", card={**self._berth.card, "cpu": inventory.cpu_model()})

    def _on_reach(self, cards: list[dict[str, Any]], seconds: float) -> None:
        """On a thread, since pings must be answered meanwhile."""
        threading.Thread(
            target=lambda: self._reached.append(berth.reach(cards, seconds)), daemon=True
        ).start()

    def _on_run(
        self,
        variables: dict[str, str],
        defaults: dict[str, str],
        ports: list[int],
        marker: str,
        expands: bool,
    ) -> None:
        assert self._berth
        given = self._launch["environment"]
        if given.get("OMP_NUM_THREADS"):  # Each library's own cap would override that choice.
            defaults = {k: v for k, v in defaults.items() if not k.endswith("_THREADS")}
        own = {"ROVING_RUN_DIR": self._outputs.choose_folder(marker)}
        environment = {**defaults, **given, **variables, **own, keeper.WORK_VARIABLE: self._work}
        words = [_expand(w, environment) if expands else w for w in self._launch["command"]]
        for message in ("listening", "stop"):
            with contextlib.suppress(FileNotFoundError):
                os.unlink(os.path.join(self._work, message))
        self._berth.hand_over()
        self._ports_of_group = ports
        try:
            self._command = _Command(words, environment)
        except OSError as error:
            self._tell("refused", reason=f"Cannot run {words[0]!r}: {error.strerror}.")

    def _on_halt(self, seconds: float, politely: bool) -> None:
        """A program that calls `should_stop` is spared SIGTERM if it is asked `politely`."""
        command = self._command
        if not command or command.is_halted or command.process.poll() is not None:
            return
        command.is_halted, command.kill_at = True, time.monotonic() + seconds
        open(os.path.join(self._work, "stop"), "w").close()
        command.family.living()
        if not (politely and os.path.exists(os.path.join(self._work, "listening"))):
            command.family.send_signal(signal.SIGTERM)

    def _watch(self, command: _Command) -> None:
        if self.is_evicted:
            self._on_halt(keeper.GRACE_SECONDS, politely=True)
        has_ended = command.has_ended()
        for _ in range(_LAST_READS if has_ended else 1):
            for fd, data in command.read():
                self._tell("printed", fd=fd, text=data.decode("latin-1"))
        now = time.monotonic()
        if self._berth and command.look_at and (has_ended or now > command.look_at):
            is_used = self._berth.is_used(self._ports_of_group)
            # A busy machine's table of connections is slow to read.
            command.look_at = 0 if is_used else now + max(0.05, 100 * (time.monotonic() - now))
            if is_used:
                self._tell("listened")
        if lines := self._outputs.new_metrics(has_ended):
            self._tell("logged", text=lines.decode("latin-1"))
        if has_ended:
            self._finish(command)

    def _finish(self, command: _Command) -> None:
        if not command.is_halted:
            self._tell("ending")  # Its files may take a while, and the order of failures matters.
        command.close()
        self._command = None
        while lines := self._outputs.new_metrics(True):
            self._tell("logged", text=lines.decode("latin-1"))
        for name, path in self._outputs.new_files():
            try:
                with open(path, "rb") as file:
                    while data := file.read(_PIECE_BYTES):
                        self._tell("wrote", name=name, data=base64.b64encode(data).decode())
            except (FileNotFoundError, PermissionError):
                continue
            self._tell("wrote", name=name, data="")
        if not self.is_evicted:  # Otherwise the engine has the better account.
            self._tell(
                "exited",
                code=command.process.returncode,
                was_halted=command.is_halted,
                out_of_memory=inventory.oom_kills() > command.oom_kills,
            )


class _Command:
    def __init__(self, words: list[str], environment: dict[str, str]) -> None:
        self.oom_kills = inventory.oom_kills()
        self.process = subprocess.Popen(
            words,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=environment,
            start_new_session=True,
        )
        self._undertaker = None
        # On a plain host, nothing else ends the command if this process is killed.
        with contextlib.suppress(FileNotFoundError):  # An image with no shell ends whole anyway.
            self._undertaker = subprocess.Popen(
                ["/bin/sh", "-c", _KILL_THE_GROUP, "roving", str(self.process.pid)],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
        streams = enumerate((self.process.stdout, self.process.stderr), 1)
        self.pipes = {stream: fd for fd, stream in streams if stream}
        self.family = Family(self.process.pid)
        self.is_halted = False
        self.kill_at = float("inf")
        self.look_at = time.monotonic()
        """When to see next whether it listens on its ports; 0 once it has."""

    def read(self) -> list[tuple[int, bytes]]:
        found = []
        for pipe in select.select(list(self.pipes), [], [], 0)[0]:
            if data := os.read(pipe.fileno(), _PIECE_BYTES):
                found.append((self.pipes[pipe], data))
            else:
                del self.pipes[pipe]
                pipe.close()
        return found

    def has_ended(self) -> bool:
        """One that is halted is waited for with its children, which do a script's real work."""
        if time.monotonic() > self.kill_at + _SECONDS_TO_DIE:
            sys.exit("The command does not end even on SIGKILL, as when a disk or a GPU hangs.")
        if time.monotonic() > self.kill_at:
            self.family.send_signal(signal.SIGKILL)
        reap_orphans([*filter(None, (self.process, self._undertaker))])
        return self.process.poll() is not None and not (self.is_halted and self.family.living())

    def close(self) -> None:
        self.family.send_signal(signal.SIGKILL)
        if self._undertaker:
            self._undertaker.communicate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(1)
        for pipe in self.pipes:
            pipe.close()


class _Outputs:
    """Metrics always go by the link, since appends from two machines to one file can collide.

    Files do too, if the run folder is on no disk that this job has.
    """

    def __init__(self, work: str) -> None:
        self._metrics, self._folder = os.path.join(work, "metrics.jsonl"), os.path.join(work, "run")
        self._metrics_sent, self._metrics_at = 0, 0.0
        self._sent: dict[str, tuple[int, int]] = {}
        open(self._metrics, "w").close()
        os.mkdir(self._folder)
        os.symlink(self._metrics, os.path.join(self._folder, "metrics.jsonl"))

    def choose_folder(self, marker: str) -> str:
        shared = os.path.dirname(marker)
        return shared if os.path.exists(marker) and os.access(shared, os.W_OK) else self._folder

    def new_metrics(self, now: bool) -> bytes:
        if not now and time.monotonic() < self._metrics_at:
            return b""
        with open(self._metrics, "rb") as file:
            file.seek(self._metrics_sent)
            data = file.read(_PIECE_BYTES)
        self._metrics_sent += len(data)
        self._metrics_at = time.monotonic() + _SECONDS_BETWEEN_METRICS * (len(data) < _PIECE_BYTES)
        return data

    def new_files(self) -> list[tuple[str, str]]:
        found = []
        for folder, _, names in os.walk(self._folder):
            for path in (os.path.join(folder, name) for name in names):
                if os.path.isfile(path) and not os.path.samefile(path, self._metrics):
                    status = os.stat(path)
                    if self._sent.get(path) != (status.st_mtime_ns, status.st_size):
                        self._sent[path] = status.st_mtime_ns, status.st_size
                        found.append((os.path.relpath(path, self._folder), path))
        return found


def _expand(word: str, environment: dict[str, str]) -> str:
    """As Kubernetes does: `$(NAME)` where that is set, and `$$` for `$`."""
    return re.sub(r"\$\$|\$\((\w+)\)", lambda m: environment.get(m[1], m[0]) if m[1] else "$", word)


def supervise(invitation: dict[str, Any], sock: socket.socket) -> object:
    """Serve the conductor at the other end of `sock`, and give the job's exit status."""
    with tempfile.TemporaryDirectory(prefix="roving-") as scratch:
        os.mkdir(work := os.path.join(scratch, "work"))
        try:
            sock.sendall(bytes.fromhex(invitation["knock"]))
            link = starter.tls_context(**invitation["credentials"]).wrap_socket(sock)
        except OSError as error:
            return f"The driver did not accept this job: {error!r}"
        link.settimeout(None)
        usher = Usher(link, work)
        signal.signal(signal.SIGTERM, lambda number, frame: setattr(usher, "is_evicted", True))
        signal.signal(signal.SIGINT, lambda number, frame: sys.exit(128 + number))
        signal.signal(signal.SIGUSR1, lambda number, frame: None)  # Slurm's warning is for pools.
        job = f"{invitation['jobs_name']}-{os.environ[starter.INDEX_VARIABLE]}"
        host = os.environ.get(starter.HOST_VARIABLE) or socket.gethostname()
        with contextlib.suppress(ConnectionError, TimeoutError):  # The conductor is gone.
            usher.send("hello", job=job, host=host)
            usher.serve()
        return (128 + signal.SIGTERM) * usher.is_evicted
