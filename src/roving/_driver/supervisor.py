"""The first process of a job. It holds the link, starts and reaps workers, and runs no user code.

Since nothing here holds the GIL for long, its silence means that the job is really gone. It does
not judge the driver that way: only the end of the connection ends the job, and the workers with it.
"""

import asyncio
import os
import socket
import sys
import threading
from subprocess import PIPE
from typing import IO

from roving._backends.base import INDEX_VARIABLE
from roving._driver import loop, shares
from roving._driver.children import Child, Ending, Launch
from roving._driver.invitation import Invitation
from roving._driver.link import Link, Message
from roving._driver.node import here

_DIAL_ATTEMPTS = 3
_DIAL_SECONDS = 10.0
# The driver may be busy, or in a debugger.
_HANDSHAKE_SECONDS = 3600.0
_OUTPUT_BYTES = 256 << 10  # more than a pipe holds, so one read empties it


class Supervisor:
    def __init__(self, invitation: Invitation, index: str) -> None:
        self._invitation = invitation
        self._job = f"{invitation.jobs_name}-{index}"
        self._children: dict[str, Child] = {}
        self._outputs: dict[str, list[_Output]] = {}
        self.finished = threading.Event()
        self.failure: str | None = None
        here.address = f"{invitation.driver}/j{self._job}"

    async def dial(self) -> None:
        for attempt in range(_DIAL_ATTEMPTS):
            await asyncio.sleep(0.1 * attempt)
            try:
                link = await self._connect()
            except OSError as error:
                host, port = self._invitation.host_and_port
                self.failure = f"Cannot reach the driver at {host}:{port}: {error!r}"
                continue
            self.failure, here.uplink = None, link
            link.send(
                "hello", job=self._job, host=socket.gethostname(), python=sys.version_info[:2]
            )
            return
        self.finished.set()

    async def _connect(self) -> Link:
        credentials = self._invitation.credentials
        sock = socket.create_connection(self._invitation.host_and_port, _DIAL_SECONDS)
        sock.sendall(credentials.knock)
        _, link = await loop.get().create_connection(
            lambda: Link(self, dialled=True),
            sock=sock,
            ssl=credentials.context(server=False),
            server_hostname="",
            ssl_handshake_timeout=_HANDSHAKE_SECONDS,
        )
        return link

    def on_message(self, link: Link, message: Message) -> None:
        match message:
            case {"kind": "ping"}:
                link.send("pong")
            case {"kind": "start", "worker": name, "launch": launch}:
                self._start(link, name, Launch(*launch))
            case {"kind": "signal", "worker": name, "number": number} if name in self._children:
                self._children[name].send_signal(number)

    def on_link_closed(self, link: Link) -> None:
        for child in self._children.values():
            child.process.kill()
        self.finished.set()

    def _start(self, link: Link, name: str, launch: Launch) -> None:
        def on_end(ending: Ending) -> None:
            del self._children[name]
            # By the time the driver hears of the end, it has all that the worker sent and printed.
            for output in self._outputs.pop(name):
                output.close()
            link.flush_closed_streams()
            link.send("ended", worker=name, ending=ending)

        try:
            child = Child(name, launch, self._invitation.lost_after, on_end, output=PIPE)
        except OSError as error:
            link.send("ended", worker=name, ending=Ending(1, f"could not be started: {error}"))
            return
        self._children[name] = child
        pipes = {1: child.process.stdout, 2: child.process.stderr}
        self._outputs[name] = [_Output(link, fd, pipe) for fd, pipe in pipes.items() if pipe]
        link.send("started", worker=name, pid=child.process.pid)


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


def main() -> None:
    supervisor = Supervisor(Invitation.decode(sys.stdin.buffer.read()), os.environ[INDEX_VARIABLE])
    shares.serve_cache()
    loop.call(loop.spawn, supervisor.dial())
    supervisor.finished.wait()
    sys.exit(supervisor.failure)
