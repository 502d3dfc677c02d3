"""The exec helper: a program that runs inside a job for a caller outside it.

The engine's own `exec` starts it, so it opens no port, and the engine's access control is enough.

Its first argument names one of the functions here, which talks over standard input and output.
`backends._remote_commands` is the caller's side, and uses `pack` and `unpack` too.
"""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import re
import shutil
import socket
import struct
import sys
import tarfile
import tempfile
import time
from collections.abc import Iterable
from typing import IO, Any

from roving._runner import disk, usage
from roving._runner.paths import is_plain_name, is_within

NOT_THERE = 3
"""The exit status when there is no such file, or no driver listening."""

STASH_PREFIX = ".roving-stash-"
"""The start of the name of a stash within a run folder, which is fetched separately."""

_STASH = re.compile(re.escape(STASH_PREFIX) + "[0-9a-f]{8}")
_BUSY = "/tmp/roving-busy"
_IDLE_SECONDS = 30


def address_of(name: str) -> str:
    """Return a named socket's address. On Linux it is no file, and so is not left behind."""
    return f"\0{name}" if sys.platform == "linux" else os.path.join(tempfile.gettempdir(), name)


def is_trusted(peer: socket.socket) -> bool:
    """Whether a named socket's peer is this user or root.

    On Linux anyone can use such a name. Elsewhere, the temporary folder is the user's own.
    """
    if sys.platform != "linux":
        return True
    _, user, _ = struct.unpack("3i", peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return user in (0, os.geteuid())


def call(name: str, request: str, timeout: float | None) -> bytes:
    """Send one line to a named socket, and return the line that answers it."""
    with socket.socket(socket.AF_UNIX) as sock:
        sock.settimeout(timeout)
        sock.connect(address_of(name))
        if not is_trusted(sock):
            raise ConnectionRefusedError("another user holds the socket")
        sock.sendall(request.encode() + b"\n")
        with sock.makefile("rb") as file:
            return file.readline()


def ask(name: str, request: str) -> None:
    """Print the answer of the driver's control socket to one request."""
    try:
        sys.stdout.buffer.write(call(name, request, timeout=30))
    except (ConnectionError, FileNotFoundError):
        sys.exit(NOT_THERE)


def status(name: str, folder: str, submission: str) -> None:
    """Print a run's `hours`, with what its driver says of its workers if it has started any."""
    answer = {}
    with contextlib.suppress(OSError, ValueError):
        answer = json.loads(call(name, '["status"]', timeout=30))
    print(json.dumps({**answer, "hours": usage.hours_in(folder, submission)}))


def relay_requests(name: str) -> None:
    """Listen on a named socket. Print each caller's line, and answer from standard input."""
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(address_of(name))
        server.listen()
        while True:
            caller, _ = server.accept()
            with caller, caller.makefile("rb") as file, contextlib.suppress(ConnectionError):
                if is_trusted(caller) and (line := file.readline()).endswith(b"\n"):
                    sys.stdout.buffer.write(line)
                    sys.stdout.flush()
                    caller.sendall(sys.stdin.buffer.readline() or sys.exit())


def relay(port: str) -> None:
    """Join standard input and output to a port on this job's loopback."""
    import select

    sock = socket.create_connection(("127.0.0.1", int(port)))
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    while True:
        for source in select.select([0, sock.fileno()], [], [])[0]:
            data = os.read(source, 1 << 18) or sys.exit()
            disk.write_all(1 if source else sock.fileno(), data)


def hold() -> None:
    """Keep a helper job alive while other commands use it, and no longer."""
    with open(_BUSY, "w") as busy:
        idle = 0
        while idle < _IDLE_SECONDS:
            time.sleep(1)
            try:
                fcntl.flock(busy, fcntl.LOCK_EX | fcntl.LOCK_NB)
                fcntl.flock(busy, fcntl.LOCK_UN)
                idle += 1
            except BlockingIOError:
                idle = 0


def starts_of(logs: str, submission: str) -> list[int]:
    """Return the numbers of the logs that one submission has written, from its mark."""
    with contextlib.suppress(FileNotFoundError), open(f"{logs}/.submission-{submission}") as mark:
        return [*map(int, mark.read().split())]
    return []


def follow(folder: str, submission: str, offsets: str) -> None:
    """Send a run's output as it comes, each piece after a line with its log's name and its size.

    It ends after a while, since an engine does not tell a job that its caller has gone.
    """
    logs, sent = os.path.join(folder, "logs"), json.loads(offsets)
    deadline = time.monotonic() + _IDLE_SECONDS
    while time.monotonic() < deadline:
        for name in map("output-{:06d}.log".format, starts_of(logs, submission)):
            with open(os.path.join(logs, name), "rb") as log:
                log.seek(sent.get(name, 0))
                while data := log.read(1 << 18):
                    sent[name] = log.tell()
                    sys.stdout.buffer.write(f"{name} {len(data)}\n".encode() + data)
        sys.stdout.flush()
        time.sleep(0.05)


def exists(path: str) -> None:
    """Print "yes" if the path exists."""
    print(end="yes" if os.path.exists(os.path.expanduser(path)) else "")


def delete(folder: str) -> None:
    """Remove a folder and all that it holds."""
    shutil.rmtree(os.path.expanduser(folder), ignore_errors=True)


def send(path: str, leaves_out: str = "") -> None:
    """Write a file or a folder to standard output, as an archive.

    With `leaves_out`, standard input has a line of JSON that lists the paths in it not to send.
    """
    without = json.loads(sys.stdin.buffer.readline()) if leaves_out else ()
    if not os.path.exists(path := os.path.expanduser(path)):
        sys.exit(NOT_THERE)
    pack(path, sys.stdout.buffer, without=without)


def receive(destination: str, exactly: str) -> None:
    """Unpack the archive on standard input, and print what was left out."""
    for skipped in unpack(sys.stdin.buffer, os.path.expanduser(destination), bool(exactly)):
        print(skipped)


def pack(
    path: str, stream: Any, only: list[str] | None = None, without: Iterable[str] = ()
) -> None:
    """Write a file or a folder as an archive, in which it has its own name.

    `only` chooses among what a folder holds, and `without` has relative paths to leave out.
    """
    name = os.path.basename(os.path.abspath(path)) or "root"
    with tarfile.open(fileobj=stream, mode="w|", copybufsize=1 << 20) as archive:  # type: ignore[call-overload]
        _add(archive, os.path.realpath(path), name, {f"{name}/{each}" for each in without}, only)
    stream.flush()


def _add(
    archive: tarfile.TarFile, path: str, name: str, without: set[str], only: list[str] | None = None
) -> None:
    """Add a file or a tree. A live run replaces its files, so each is measured once it is open."""
    with contextlib.suppress(FileNotFoundError):
        if os.path.isfile(path) and not os.path.islink(path):
            with open(path, "rb") as file:
                archive.inodes.clear()  # type: ignore[attr-defined]  # Hard links go as copies.
                archive.addfile(archive.gettarinfo(arcname=name, fileobj=file), file)
        elif os.path.islink(path) or os.path.isdir(path):
            archive.add(path, name, recursive=False)
            for entry in () if os.path.islink(path) else only or sorted(os.listdir(path)):
                if not (_STASH.fullmatch(entry) or f"{name}/{entry}" in without):
                    _add(archive, os.path.join(path, entry), f"{name}/{entry}", without)


def unpack(stream: IO[bytes], destination: str, exactly: bool = False) -> list[str]:
    """Copy an archive's one file or folder as `cp -r` would, and say what was left out.

    If `exactly`, a folder that exists is filled, where `cp` would make a new one inside it.
    Nothing is written outside the destination, and no file has its name until it is whole.
    """
    skipped = []
    root = ""
    written: dict[str, str] = {}
    with tarfile.open(fileobj=stream, mode="r|", bufsize=1 << 20) as archive:
        for member in archive:
            top, *below = member.name.split("/")
            if not is_plain_name(member.name):
                skipped.append(f"{member.name!r} was left out: it is not a plain path.")
                continue
            if not root:
                inside = not exactly and (destination.endswith("/") or os.path.isdir(destination))
                root = os.path.realpath(destination)
                if inside:
                    root = os.path.join(root, top)
                os.makedirs(os.path.dirname(root), exist_ok=True)
            path = os.path.join(root, *below)
            reached = [path if member.isdir() else os.path.dirname(path)] if below else []
            if member.issym():
                reached.append(os.path.join(os.path.dirname(path), member.linkname))
            if not all(is_within(root, os.path.realpath(each)) for each in reached):
                skipped.append(f"{member.name!r} was left out: it leads out of the destination.")
            elif member.isdir():
                os.makedirs(path, exist_ok=True)
            elif member.isfile() or member.issym():
                _write(archive.extractfile(member) if member.isfile() else None, member, path)
                written[member.name] = path
            elif member.islnk() and os.path.isfile(written.get(member.linkname, "")):
                with open(written[member.linkname], "rb") as original:
                    _write(original, member, path)
            else:
                skipped.append(f"{member.name!r} was left out: it is not a file or a folder.")
    return skipped


def _write(source: Any, member: tarfile.TarInfo, path: str) -> None:
    try:
        with disk.replacing(path, "copy") as partial:
            if member.issym():
                return os.symlink(member.linkname, partial)
            mode = 0o600 | member.mode & 0o177
            with open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
                shutil.copyfileobj(source, file, 1 << 20)
            with contextlib.suppress(OSError):  # Programs choose their latest checkpoint by it.
                os.utime(partial, (member.mtime, member.mtime))
    except disk.RenameFailed as failure:
        if failure.errno in disk.TRANSIENT_ERRORS:  # The share may have deleted the older file.
            raise
        os.unlink(partial)
        raise (failure.__cause__ or failure) from None


def main(action: str, *arguments: str) -> None:
    """Call the function named `action`, and keep `hold` waiting meanwhile."""
    with contextlib.suppress(OSError):
        fcntl.flock(os.open(_BUSY, os.O_RDONLY), fcntl.LOCK_SH)
    try:
        globals()[action](*arguments)
    except (OSError, tarfile.TarError) as error:
        sys.exit(str(error))
