"""The supervisor: the first process of a workers' job, once the bootstrap has connected it.

It holds the link, starts and reaps workers, and runs no user code. Since nothing here holds the GIL
for long, its silence means that the job is really gone. It does not judge the driver that way: only
the end of the connection ends the job, and the workers with it.
"""

import functools
import itertools
import os
import signal
import socket
import sys
import threading
from subprocess import PIPE
from typing import IO, Any

from roving._core import large_values, loop, path_mapping
from roving._core.link import Link, Message
from roving._core.routing import here
from roving._core.spawn import Child, Launch, WorkerExit
from roving._messages import describe_container_exit
from roving._runner import bootstrap, sysinfo
from roving._runner.common import HOOK
from roving._runner.file_sync import FileSync
from roving._runner.packets import Kind
from roving._runner.transfer import RUN
from roving._variables import BUNDLE, HOST, RUN_DIR

_OUTPUT_BYTES = 256 << 10  # more than a pipe holds, so one read empties it
_SECONDS_TO_SAVE = 20.0
_SECONDS_FOR_OWN_SIGTERM = 2.0
_TERMINATED = -signal.SIGTERM, 128 + signal.SIGTERM


class _Supervisor:
    """Starts, signals and reports on the job's workers, as the driver's messages say."""

    def __init__(self, join: dict[str, Any]) -> None:
        self._join = join
        if join["jobs_name"]:
            self._job = f"{join['jobs_name']}-{os.environ[bootstrap.INDEX_VARIABLE]}"
        else:
            self._job = f"joined-{os.urandom(3).hex()}"
        self._children: dict[str, Child] = {}
        self._outputs: dict[str, list[_Output]] = {}
        self._slots: dict[str, int] = {}
        self._signalled: set[str] = set()
        self._is_evicted = False
        self._oom_kills = sysinfo.oom_kills()
        self.finished = threading.Event()
        self.failure: str | None = None
        here.address = f"{join['driver']}/j{self._job}"
        self._link = link = Link(self, dialled=True)
        self._files: FileSync | None = None
        if join["bundle"]:
            write = functools.partial(loop.call, link.write, Kind.FILES, 0)
            self._files = link.files = FileSync(os.environ[BUNDLE], write)
            link.on_files = self._files.take

    async def connect(self, sock: socket.socket, places: int) -> None:
        """Open the link, and tell the driver how many workers this job has room for."""
        try:
            sock.sendall(bytes.fromhex(self._join["preamble"]))
            _, link = await loop.get().create_connection(
                lambda: self._link,
                sock=sock,
                ssl=bootstrap.tls_context(**self._join["credentials"]),
                server_hostname="",
                ssl_handshake_timeout=bootstrap.HANDSHAKE_SECONDS,
            )
        except OSError as error:
            self.failure = f"The driver did not accept this job: {error!r}"
            self.finished.set()
            return
        here.uplink = link
        host = os.environ.get(HOST) or socket.gethostname()
        link.send("hello", job=self._job, host=host, places=places, age=bootstrap.process_age())

    def drain(self) -> None:
        """Tell the driver that this job's time is nearly up."""
        if isinstance(here.uplink, Link):
            here.uplink.send("draining")

    def wait(self) -> None:
        """Return when the link closes. If the job is evicted first, send its last files."""
        files = self._files
        try:
            self.finished.wait()
        except SystemExit:
            self._is_evicted = True
            if files and here.uplink:
                files.send_changes(self.finished.set, is_last=True)
                self.finished.wait(_SECONDS_TO_SAVE)
            raise
        finally:
            if files:
                files.stop()

    def on_message(self, link: Link, message: Message) -> None:
        match message:
            case {"kind": "ping"}:
                link.send("pong")
            case {"kind": "start", "worker": name, "launch": launch}:
                self._start(link, name, Launch(**launch))
            case {"kind": "signal", "worker": name, "number": number} if name in self._children:
                self._signalled.add(name)
                self._children[name].send_signal(number)
            case {"kind": "dismissed", "reason": reason}:
                self.failure = reason
                link.abort()

    def on_link_closed(self, link: Link) -> None:
        for child in self._children.values():
            child.process.kill()
        self.finished.set()

    def _start(self, link: Link, name: str, launch: Launch) -> None:
        def on_end(ending: WorkerExit) -> None:
            del self._children[name], self._slots[name]
            # By the time the driver hears of the end, it has all that the worker sent and printed.
            for output in self._outputs.pop(name):
                output.close()
            link.flush_closed_streams()
            if ending.exitcode in _TERMINATED and name not in self._signalled:
                # Slurm ends a job by signalling each of its processes, and this one may be last.
                loop.get().call_later(_SECONDS_FOR_OWN_SIGTERM, report_unless_evicted, ending)
            else:
                report(self._blame_memory(ending))
            self._signalled.discard(name)

        def report_unless_evicted(ending: WorkerExit) -> None:
            if not self._is_evicted:  # Otherwise the job is lost, for which no task is to blame.
                report(ending)

        def report(ending: WorkerExit) -> None:
            tell = functools.partial(link.send, "ended", worker=name, ending=ending)
            if self._files:
                self._files.send_changes(link.hold(tell), is_last=not self._children)
            else:
                tell()

        slot = next(n for n in itertools.count() if n not in self._slots.values())
        try:
            if self._join["bundle"]:
                launch = launch._replace(search_path=[HOOK, *launch.search_path])
                launch = path_mapping.complete_launch(launch)
                if launch.environment.get(RUN_DIR) == "":
                    launch.environment[RUN_DIR] = os.path.join(os.environ[BUNDLE], RUN)
            if launch.gpus:
                launch.environment["CUDA_VISIBLE_DEVICES"] = sysinfo.gpus_of(slot, launch.gpus)
            child = Child(name, launch, self._join["lost_after"], on_end, output=PIPE)
        except OSError as error:
            link.send("ended", worker=name, ending=WorkerExit(1, f"could not be started: {error}"))
            return
        self._children[name], self._slots[name] = child, slot
        pipes = {1: child.process.stdout, 2: child.process.stderr}
        self._outputs[name] = [_Output(link, fd, pipe) for fd, pipe in pipes.items() if pipe]
        link.send("started", worker=name, pid=child.process.pid)

    def _blame_memory(self, ending: WorkerExit) -> WorkerExit:
        """Give lack of memory as the cause, if the kernel has just killed for that."""
        if ending.exitcode != -signal.SIGKILL or sysinfo.oom_kills() <= self._oom_kills:
            return ending
        self._oom_kills += 1
        return ending._replace(cause=describe_container_exit(1, out_of_memory=True))


class _Output:
    """Relays what a worker prints, no faster than the driver takes it."""

    def __init__(self, link: Link, fd: int, pipe: IO[bytes]) -> None:
        self._link, self._fd, self._pipe = link, fd, pipe
        os.set_blocking(pipe.fileno(), False)
        loop.get().add_reader(pipe, self._on_readable)

    def _on_readable(self) -> None:
        more_may_come = self._relay()
        if not more_may_come or not self._link.writable.is_set():
            loop.get().remove_reader(self._pipe)
            if more_may_come:
                loop.spawn(self._resume())

    async def _resume(self) -> None:
        await self._link.writable.wait()
        if not self._pipe.closed:
            loop.get().add_reader(self._pipe, self._on_readable)

    def _relay(self) -> bool:
        try:
            data = os.read(self._pipe.fileno(), _OUTPUT_BYTES)
        except BlockingIOError:
            return True
        if data:
            self._link.send("output", fd=self._fd, text=data.decode("latin-1"))
        return bool(data)

    def close(self) -> None:
        self._relay()
        loop.get().remove_reader(self._pipe)
        self._pipe.close()


def supervise(join: dict[str, Any], sock: socket.socket) -> str | None:
    """Serve the driver at the other end of `sock`, and say what went wrong, if anything."""
    places = sys.argv[1] if len(sys.argv) > 1 else "1"
    if not places.isdecimal() or not int(places):
        return f"The number of workers must be a whole number above 0, not {places!r}."
    supervisor = _Supervisor(join)
    large_values.serve_cache()
    # A container's first process ignores the signals that it does not handle.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda number, frame: sys.exit(128 + number))
    signal.signal(signal.SIGUSR1, lambda number, frame: loop.call(supervisor.drain))
    loop.call(loop.spawn, supervisor.connect(sock, int(places)))
    supervisor.wait()
    return supervisor.failure
