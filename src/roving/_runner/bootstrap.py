"""The bootstrap: the first program of a workers' job.

It connects to the driver or waits for its call, fetches the code bundle, and passes the connection
to the supervisor or the replica agent. `_core.listener` gives it its arguments.
"""

from __future__ import annotations

import contextlib
import importlib
import io
import os
import queue
import shutil
import socket
import ssl
import sys
import tempfile
import threading
import time
import types
from collections.abc import Iterator
from typing import Any

from roving._runner.common import STREAM_VARIABLE, enter_bundle

INDEX_VARIABLE = "ROVING_JOB_INDEX"
"""The variable in which a workers' job must be given its number in its request, from 0."""
SIZE_BYTES = 8

_DIAL_SECONDS = 20.0
_SECONDS_OF_HEAD_START = 0.3
_SECONDS_TO_BE_CALLED = 90.0
# The driver may be busy, or in a debugger.
HANDSHAKE_SECONDS = 3600.0
_KEEPALIVE = {"TCP_KEEPIDLE": 20, "TCP_KEEPALIVE": 20, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 4}


def main(join: dict[str, Any]) -> None:
    """Join the driver that `join` describes, and exit when the job is over."""
    ours, theirs = "{}.{}".format(*sys.version_info), join["python"]
    if theirs and ours != theirs:
        sys.exit(f"This job has Python {ours}, but the driver has {theirs}. Make them the same.")
    with contextlib.ExitStack() as stack:
        try:
            sock = _dial(join["addresses"]) if join["addresses"] else _accept(join)
            tune(sock)
            sock.settimeout(HANDSHAKE_SECONDS)
            home = join["home"]
            if join["bundle"]:
                sock, bundle = _fetch(sock, join)
                name = f"{join['jobs_name']}-{os.environ.get(INDEX_VARIABLE, '')}"
                folder = tempfile.mkdtemp(prefix=f"roving-{name}-")
                stack.callback(shutil.rmtree, folder, ignore_errors=True)
                enter_bundle(io.BytesIO(bundle), folder)
                home = os.path.join(folder, "lib")
        except OSError as error:
            sys.exit(f"Could not get the code from the driver, whose run may have ended: {error}")
        sys.path.insert(0, home)
        if not theirs:  # What follows is standalone too, and the package itself may not load here.
            sys.modules["roving"] = package = types.ModuleType("roving")
            package.__path__ = [os.path.join(home, "roving")]
        sys.exit(importlib.import_module(join["then"]).supervise(join, sock))


def process_age() -> float:
    """Return the seconds since this process began, as the job's script perhaps, or 0 if unknown."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError), open("/proc/self/stat", "rb") as file:
            ticks = int(file.read().rpartition(b") ")[2].split()[19])
            return time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK")
    return 0.0


def tune(sock: socket.socket) -> None:
    """Make a TCP connection send at once, and notice a dead peer within a minute."""
    if sock.family != socket.AF_UNIX:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option in filter(vars(socket).__contains__, _KEEPALIVE):
            sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), _KEEPALIVE[option])


def tls_context(key: str, certificate: str, trusted: str, server: bool = False) -> ssl.SSLContext:
    """Return a TLS 1.3 context that shows `certificate` and accepts only `trusted`."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if server else ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.check_hostname = False  # The one trusted certificate is the identity.
    context.verify_mode = ssl.CERT_REQUIRED
    context.load_verify_locations(cadata=trusted)
    with _as_path(certificate) as certificate_path, _as_path(key) as key_path:
        context.load_cert_chain(certificate_path, key_path)
    if server:
        context.num_tickets = 0
    return context


@contextlib.contextmanager
def _as_path(text: str) -> Iterator[str]:
    """Yield a path that reads as `text`. `ssl` needs a path, and a pipe never touches a disk."""
    reader, writer = os.pipe()
    try:
        with open(writer, "w") as file:
            file.write(text)
        yield f"/dev/fd/{reader}"
    finally:
        os.close(reader)


def _dial(addresses: list[tuple[str, int]]) -> socket.socket:
    """Connect to the first of the driver's addresses that answers, or exit.

    Each has a head start on the next, so that a silent one holds nothing up.
    """
    outcomes: queue.SimpleQueue[socket.socket | str] = queue.SimpleQueue()

    def attempt(host: str, port: int) -> None:
        try:
            outcomes.put(socket.create_connection((host, port), _DIAL_SECONDS))
        except OSError as error:
            outcomes.put(f"Cannot reach the driver at {host}:{port}: {error}.")

    untried = list(addresses)
    failures: list[str] = []
    while len(failures) < len(addresses):
        if untried:
            threading.Thread(target=attempt, args=untried.pop(0), daemon=True).start()
        with contextlib.suppress(queue.Empty):
            outcome = outcomes.get(timeout=_SECONDS_OF_HEAD_START)
            if not isinstance(outcome, str):
                return outcome
            failures.append(outcome)
    advice = (
        "Its run has ended, or a firewall is in the way: see the settings `interface` and `ports`."
    )
    sys.exit("\n".join([*failures, advice]))


def _accept(join: dict[str, Any]) -> socket.socket:
    """Wait for the driver's call, which comes to this job's loopback or as a descriptor."""
    if STREAM_VARIABLE in os.environ:
        return socket.socket(fileno=int(os.environ.pop(STREAM_VARIABLE)))
    port = join["first_port"] + int(os.environ[INDEX_VARIABLE])
    with socket.create_server(("127.0.0.1", port)) as server:
        server.settimeout(_SECONDS_TO_BE_CALLED)
        return server.accept()[0]


def _fetch(sock: socket.socket, join: dict[str, Any]) -> tuple[socket.socket, bytes]:
    """Download the code bundle, and return the socket and the bundle.

    The download has a TLS session of its own, after which the connection is free for the link.
    """
    sock.sendall(bytes.fromhex(join["preamble"])[::-1])
    secure = tls_context(**join["credentials"]).wrap_socket(sock)
    secure.sendall(join["bundle"].encode())
    with secure.makefile("rb", 0) as raw:
        bundle = _read(raw, int.from_bytes(_read(raw, SIZE_BYTES), "big"))
    return socket.socket(fileno=secure.unwrap().detach()), bundle


def _read(file: Any, size: int) -> bytes:
    data = io.BytesIO()
    while data.tell() < size:
        if not data.write(file.read(min(size - data.tell(), 1 << 20))):
            raise ConnectionError("it closed the connection")
    return data.getvalue()
