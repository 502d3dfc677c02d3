"""An in-job program that brings home what the user's own Ray tasks write on other nodes.

It is both ends of a transfer like that of a workers' job. The *receiver* runs beside the driver, as
the job runner's `gatherer`, and merges into the driver's folders. A *sender* runs on each node that
has a copy of the project, from its first worker's start until the receiver ends. Neither is
connected to Ray, whose workers and actors may be killed as soon as the user's program has ended.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import json
import os
import signal
import socket
import stat
import sys
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any
from urllib.parse import urlsplit

from roving._bundle.merging import Authors, LiveMerge, listed
from roving._runner import changes, packets, transfer
from roving._runner.bootstrap import tls_context, tune
from roving._runner.file_sync import FileSync
from roving._runner.packets import Kind
from roving._runner.transfer import CODE, RUN, packet
from roving.backends._ray.entry import JOB_CONFIG
from roving.backends._ray.task_setup import RECEIVER, SENDERS_SOCKET

# Ray gives a worker a minute to start, and the first on a node waits for its sender.
_SECONDS_TO_CONNECT = 20
_SECONDS_OF_SILENCE = 60
_SECONDS_BETWEEN_REPORTS = 0.5
_READ_BYTES = 1 << 20


def main(receivers: dict[str, str], senders: dict[str, str], folder: str, call: str = "") -> None:
    """Receive, with `folder` as the run folder; or send the changes in `folder` to `call`.

    The first two arguments are the credentials of each end.
    """
    if not call:
        for number in (signal.SIGINT, signal.SIGTERM):  # Ray stops a job by signalling all of it.
            signal.signal(number, signal.SIG_IGN)
        asyncio.run(_Receiver(folder).run(receivers))
    elif not os.fork():  # Ray kills an ended worker's children.
        asyncio.run(_send(senders, folder, *json.loads(call)))


async def _packets(reader: asyncio.StreamReader) -> AsyncIterator[tuple[Kind, bytes]]:
    parser = packets.Parser()
    with contextlib.suppress(OSError):
        while data := await reader.read(_READ_BYTES):
            for kind, _, payload in parser.feed(data):
                yield kind, payload


def _write(writer: asyncio.StreamWriter, kind: Kind, payload: bytes = b"") -> None:
    writer.write(packets.encode(kind, 0, payload))


async def _send(credentials: dict[str, str], folder: str, host: str, port: int) -> None:
    """Keep the receiver up to date. Standard output is closed once tasks may start."""
    connecting = asyncio.open_connection(host, port, ssl=tls_context(server=False, **credentials))
    try:
        reader, writer = await asyncio.wait_for(connecting, _SECONDS_TO_CONNECT)
    except OSError as error:
        sys.exit(f"it cannot call the driver's node at {host}:{port} ({str(error) or 'no answer'})")
    tune(writer.get_extra_info("socket"))
    loop = asyncio.get_running_loop()

    def write(kind: Kind, payload: bytes = b"") -> None:
        loop.call_soon_threadsafe(_write, writer, kind, payload)

    files = FileSync(folder, functools.partial(write, Kind.FILES))
    os.chdir(folder)  # A socket's path must be short.
    workers = socket.socket(socket.AF_UNIX)
    workers.bind(SENDERS_SOCKET)
    workers.listen(socket.SOMAXCONN)
    threading.Thread(target=_answer, args=(workers, files, write), daemon=True).start()
    write(Kind.MESSAGE, json.dumps([socket.gethostname(), folder]).encode())
    async for kind, payload in _packets(reader):
        if kind == Kind.FILES:
            files.take(payload)
        elif payload == b"begin":
            os.close(sys.stdout.fileno())
        else:
            files.send_changes(functools.partial(write, Kind.MESSAGE), is_last=True)
    files.stop()


def _answer(workers: socket.socket, files: FileSync, write: Callable[[Kind, bytes], None]) -> None:
    """Send each worker that calls a byte, once the driver has all that was written before.

    Meanwhile, keep the receiver told of the files that would be lost with this node.
    """
    told: list[str] = []

    def report() -> None:
        nonlocal told
        if (unsent := files.unsent()) != told:
            write(Kind.MESSAGE, json.dumps(told := unsent).encode())

    def release(worker: socket.socket) -> None:
        report()
        with worker, contextlib.suppress(OSError):
            worker.send(b".")

    workers.settimeout(_SECONDS_BETWEEN_REPORTS)
    while True:
        try:
            worker = workers.accept()[0]
        except TimeoutError:
            report()
            continue
        if files.is_behind():
            files.send_changes(functools.partial(release, worker))
        else:
            release(worker)


class _Receiver:
    """Takes the files of all nodes. It works in the driver's working folder."""

    def __init__(self, run_folder: str) -> None:
        self._folders, self._began = {CODE: os.getcwd(), RUN: run_folder}, time.time()
        self._authors: Authors = {}
        self._nodes: list[_Node] = []

    async def run(self, credentials: dict[str, str]) -> None:
        """Serve the senders, and the job runner until it ends."""
        context = tls_context(server=True, **credentials)
        server = await asyncio.start_server(self._serve, _own_address(), 0, ssl=context)
        config = json.loads(os.environ[JOB_CONFIG])
        config["runtime_env"]["env_vars"][RECEIVER] = json.dumps(
            server.sockets[0].getsockname()[:2]
        )
        print(json.dumps({JOB_CONFIG: json.dumps(config)}), flush=True)
        while await asyncio.to_thread(sys.stdin.readline):
            nodes = list(self._nodes)
            problems = filter(None, await asyncio.gather(*(node.finish() for node in nodes)))
            warnings = [warning for node in nodes for warning in node.new_warnings()]
            print(json.dumps([warnings, "\n".join(problems)]), flush=True)
        os._exit(0)  # asyncio would report each connection that it cancels.

    @functools.cached_property
    def _shipped(self) -> dict[str, str]:
        with open(os.path.join(os.path.dirname(sys.argv[0]), "bundle"), "rb") as bundle:
            return {name: given.digest for name, given in transfer.contents(bundle)}

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        tune(writer.get_extra_info("socket"))
        incoming = _packets(reader)
        if hello := await anext(incoming, None):
            merges = {
                root: LiveMerge(folder, self._began, lambda: self._folders[RUN], self._authors)
                for root, folder in self._folders.items()
            }
            host, folder = json.loads(hello[1])
            self._nodes.append(node := _Node(writer, host, folder, merges, dict(self._shipped)))
            await node.serve(incoming)


class _Node(transfer.Peer):
    """One node's files. `given` has the digest of each that it was shipped."""

    def __init__(
        self,
        writer: asyncio.StreamWriter,
        host: str,
        folder: str,
        merges: dict[str, LiveMerge],
        given: dict[str, str],
    ) -> None:
        super().__init__(functools.partial(_write, writer, Kind.FILES))
        self._writer, self._host, self._folder = writer, host, folder
        self._merges, self._given = merges, given
        self._problems: set[str] = set()
        self._unsent: dict[str, int] = {}
        """The files that it has yet to send, each with the time that its copy here had then."""
        self._arriving: dict[str, int] = {}
        self._warnings: list[str] = []
        self._heard = asyncio.Event()
        self._is_connected = self._is_up_to_date = True

    async def serve(self, incoming: AsyncIterator[tuple[Kind, bytes]]) -> None:
        """Give the node the driver's folders, and store its files until its sender has gone."""
        self._send_round(self._folders(), lambda _: _write(self._writer, Kind.MESSAGE, b"begin"))
        try:
            async for kind, payload in incoming:
                if kind == Kind.FILES:
                    self._receive(payload)
                elif payload:
                    self._unsent = {name: self._time_here(name) for name in json.loads(payload)}
                else:
                    self._is_up_to_date = True
                self._heard.set()
        finally:
            self._is_connected = False
            self._heard.set()
            self._unsent |= self._arriving if self._partial else {}
            self._discard_partial()
            self._writer.close()
        # An autoscaler removes nodes as a matter of course, and Ray runs a lost task again.
        self._warnings.append(f"{self._host} was lost. The files of its finished tasks have come.")

    def _time_here(self, name: str) -> int:
        root, _, path = name.partition("/")
        with contextlib.suppress(OSError):
            return os.stat(os.path.join(self._merges[root].folder, path)).st_mtime_ns
        return 0

    async def finish(self) -> str:
        """Fetch all that is left. Return what could not be brought, and where it is."""
        advice = "Copy what you need soon, since Ray clears that folder when it needs room."
        if self._is_connected:
            self._problems.clear()  # The last round tries each of them again.
            self._is_up_to_date = False
            _write(self._writer, Kind.MESSAGE, b"finish")
            with contextlib.suppress(TimeoutError):
                while self._is_connected and not self._is_up_to_date:
                    self._heard.clear()
                    await asyncio.wait_for(self._heard.wait(), _SECONDS_OF_SILENCE)
            if not self._is_up_to_date:
                return (
                    f"{self._host} does not answer, so whatever its tasks wrote after their last "
                    f"results is only in {self._folder} there. {advice}"
                )
        # A task that Ray has run again has written the file anew.
        lost = [name for name, when in self._unsent.items() if self._time_here(name) == when]
        if lost and not self._is_connected:
            names = listed([name.partition("/")[2] for name in lost])
            return f"{self._host} was lost before it had sent {names}, from {self._folder} there."
        if self._problems:
            return (
                f"{listed(sorted(self._problems))} could not be brought from {self._host}, and is "
                f"under {self._folder} there. {advice}"
            )
        return ""

    def new_warnings(self) -> list[str]:
        """Return the warnings that have arisen since the last call."""
        warnings, self._warnings = self._warnings, []
        return [*dict.fromkeys(warnings)]

    def _folders(self) -> Iterator[bytes]:
        """Yield the folders that the driver has made. One with files must not pass for empty."""
        for root, merge in self._merges.items():
            entries = dict(changes.walk(merge.folder))
            full = set(map(os.path.dirname, entries))
            for path, facts in entries.items():
                if stat.S_ISDIR(facts.st_mode) and f"{root}/{path}" not in self._given:
                    yield packet("left out" if path in full else "folder", f"{root}/{path}")

    def _folder_for_partial(self, name: str) -> str:
        self._arriving = {name: self._time_here(name)}
        return self._merges[name.partition("/")[0]].folder

    def _store(self, operation: str, name: str, source: str) -> None:
        root, _, path = name.partition("/")
        try:
            self._merges[root].apply(operation, source, path, self._given.get(name, ""))
        except ValueError as error:  # A link to one of the node's own files, which holds no data.
            self._warnings.append(f"{path} was left on {self._host}: {error}.")
        if operation == "remove":
            self._given.pop(name, None)

    def _report(self, problems: list[str]) -> None:
        self._problems.update(problems)
        for merge in self._merges.values():
            self._warnings += (text for text in merge.new_warnings() if text not in self._warnings)


def _own_address() -> Any:
    """Return the address by which this node reaches Ray's head. Nothing is sent to find it."""
    head = urlsplit(f"//{os.environ['RAY_ADDRESS']}")
    family, kind, _, _, address = socket.getaddrinfo(
        head.hostname, head.port, type=socket.SOCK_DGRAM
    )[0]
    with socket.socket(family, kind) as sock:
        sock.connect(address)
        return sock.getsockname()[0]
