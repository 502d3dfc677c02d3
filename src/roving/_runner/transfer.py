"""How files cross a link, in either direction: in pieces, no faster than they are stored.

Each packet is a line of JSON, `[operation, *arguments]`, and then data. A name is `code/PATH` in
the working folder, or `run/PATH` in the run folder. A *round* is a series of operations that ends
with `done`, which is answered once they have all been carried out. Three remarks belong to no
round: a job says that it has `stored` a change or that it `wants` files, and is `answered`.
"""

from __future__ import annotations

import abc
import hashlib
import itertools
import json
import os
import stat
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import IO, Any, NamedTuple

from roving._runner.changes import digest_of_link
from roving._runner.paths import discard, is_plain_name, partial_in

CODE, RUN = "code", "run"
PIECE_BYTES = 256 << 10
TO_READ = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
"""How to open a file that may just have been replaced by a link or a named pipe."""
_WINDOW = 2 << 20


class Given(NamedTuple):
    """A file or link that a job was given. A folder has no digest."""

    size: int
    digest: str


def contents(bundle: IO[bytes]) -> Iterator[tuple[str, Given]]:
    """Yield each name in a code bundle's copy of the working folder, and what it has there."""
    import tarfile  # Workers' jobs import this module too, and should start quickly.

    with tarfile.open(fileobj=bundle) as archive:
        for member in archive:
            if not member.name.startswith(f"{CODE}/"):
                continue
            if member.issym():
                yield member.name, Given(0, digest_of_link(member.linkname))
            elif file := archive.extractfile(member):
                yield member.name, Given(member.size, hashlib.sha256(file.read()).hexdigest())
            else:
                yield member.name, Given(0, "")


def packet(operation: str, *arguments: object, data: bytes = b"") -> bytes:
    """Encode one operation."""
    return json.dumps([operation, *arguments]).encode() + b"\n" + data


def read_pieces(file: IO[bytes], start: int, end: int) -> Iterator[bytes]:
    """Yield that part of a file, or as much of it as is still there."""
    file.seek(start)
    while data := file.read(min(PIECE_BYTES, end - file.tell())):
        yield data


def oldest_first(found: Mapping[str, os.stat_result]) -> list[str]:
    """Order folders first, and then files by age, so that the newest checkpoint stays so."""
    ages = {
        n: 0 if stat.S_ISDIR(facts.st_mode) else facts.st_mtime_ns for n, facts in found.items()
    }
    return sorted(found, key=lambda name: (ages[name], name))


def open_to_read(path: str) -> IO[bytes]:
    return open(os.open(path, TO_READ), "rb", 0)


class Peer(abc.ABC):
    """One end of a transfer. All its methods run on one thread, and none waits for the link."""

    def __init__(self, write: Callable[[bytes], object]) -> None:
        self._write = write
        self._outgoing: Iterator[bytes] = iter(())
        self._rounds: deque[tuple[Iterator[bytes], Callable[[list[str]], object]]] = deque()
        self._unanswered = self._received = 0
        self._partial = ""
        self._failed: dict[str, str] = {}

    @abc.abstractmethod
    def _folder_for_partial(self, name: str) -> str:
        """Return the folder in which to gather a file's pieces, on the file's own disk."""

    @abc.abstractmethod
    def _store(self, operation: str, name: str, source: str) -> None:
        """Carry out `file`, `append`, `link`, `folder` or `remove`, or one that only a job is sent.

        `source` is the gathered file, or a link's target.
        """

    @abc.abstractmethod
    def _report(self, problems: list[str]) -> None:
        """Tell of what could not be stored, at the end of each round that this end receives."""

    def _hear(self, remark: str, arguments: list[Any]) -> None:  # noqa: B027
        """Act on a remark. An end that sends no files has no use for them."""

    def _send_round(self, packets: Iterator[bytes], then: Callable[[list[str]], object]) -> None:
        """Queue a round. `then` is given the names that the other end could not store."""
        self._rounds.append((packets, then))
        if len(self._rounds) == 1:
            self._begin_next_round()

    def _begin_next_round(self) -> None:
        while self._rounds:
            packets, then = self._rounds[0]
            if first := next(packets, None):
                self._outgoing = itertools.chain([first], packets, [packet("done")])
                self._send_more()
                return
            self._rounds.popleft()
            then([])

    def _send_more(self) -> None:
        while self._unanswered < _WINDOW and (payload := next(self._outgoing, None)):
            self._unanswered += len(payload)
            self._write(payload)

    def _receive(self, payload: bytes) -> None:
        line, _, data = payload.partition(b"\n")
        operation, *arguments = json.loads(line)
        if operation == "credit":
            self._unanswered -= arguments[0]
            return self._send_more()
        if operation in ("stored", "wants", "answered"):
            return self._hear(operation, arguments)
        if operation == "finished":
            self._rounds.popleft()[1](arguments[0])
            return self._begin_next_round()
        if operation == "done":
            failed, self._failed = self._failed, {}
            try:
                self._report([f"{name.partition('/')[2]} ({why})" for name, why in failed.items()])
            finally:
                self._write(packet("finished", list(failed)[:10_000]))
        elif operation == "problem":
            self._failed[arguments[0]] = arguments[1]
        else:
            self._carry_out(operation, data, *arguments)
        self._received += len(payload)
        if self._received >= _WINDOW // 2:
            self._write(packet("credit", self._received))
            self._received = 0
        return None

    def _carry_out(self, operation: str, data: bytes, name: str, detail: Any = "") -> None:
        """Apply one operation. `detail` is a file's mode, or a link's target."""
        try:
            if name in self._failed or operation == "cancel":
                return self._discard_partial()
            if operation == "remove" and self._failed:  # It may be the old name of one of those.
                return None
            root, _, path = name.partition("/")
            if root not in (CODE, RUN) or not is_plain_name(path):
                raise ValueError("it is outside the folder")
            if operation in ("piece", "file", "append"):
                self._gather(name, detail, data)
            if operation != "piece":
                self._store(operation, name, self._partial or detail)
                self._discard_partial()
        except Exception as error:  # The round must go on, since a worker's end waits for it.
            self._failed[name] = getattr(error, "strerror", None) or str(error)
            self._discard_partial()
        return None

    def _gather(self, name: str, mode: int, data: bytes) -> None:
        if not self._partial:
            self._partial = partial_in(self._folder_for_partial(name))
        flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
        with open(os.open(self._partial, flags, mode & 0o777 | 0o600), "ab") as file:
            file.write(data)

    def _discard_partial(self) -> None:
        discard(self._partial)
        self._partial = ""


def file_packets(operation: str, name: str, mode: int, pieces: Iterable[bytes]) -> Iterator[bytes]:
    """Yield the packets of a `file` or an `append`. The last piece travels with the operation."""
    last = b""
    for piece in pieces:
        if last:
            yield packet("piece", name, mode, data=last)
        last = piece
    yield packet(operation, name, mode, data=last)
