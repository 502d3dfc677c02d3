"""A run's folder, read a piece at a time, whether it is here or in a driver's job."""

import errno
import json
import tempfile
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from roving._backends.launcher import Launcher, Streams
from roving._dashboard import reader
from roving._dashboard.columns import as_object
from roving._errors import RovingError
from roving._runs.record import Record, as_record

_NOT_THERE = errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG
_LARGEST_RECORD = 1 << 20


class Missing(RovingError):
    """There is no such run, or no such file inside its folder."""


class Piece(NamedTuple):
    size: int
    """Of the whole file."""
    data: bytes


class File(msgspec.Struct, array_like=True):
    name: str
    size: int
    modified: float


class Folder:
    """One on this machine."""

    def __init__(self, root: str, note: str = "") -> None:
        self.root = root
        self.note = note
        """What a reader should know, if this is not the run's own, whole folder."""

    def read(self, name: str, offset: int, length: int) -> Piece:
        return self._call("read", name, offset, length)

    def read_or_nothing(self, name: str, offset: int, length: int) -> Piece:
        try:
            return self.read(name, offset, length)
        except Missing:
            return Piece(0, b"")

    def sample(self, name: str, count: int) -> list[bytes]:
        return self._call("sample", name, count).data.split(b"\n")

    def files(self, below: str = "") -> tuple[list[File], bool]:
        """And whether there are more than these."""
        has_more, data = self._call("listing", below)
        return msgspec.json.decode(data, type=list[File]), bool(has_more)

    def record(self) -> Record | None:
        try:
            content = as_object(self.read("run.json", 0, _LARGEST_RECORD).data)
        except Missing:
            return None
        return as_record(content, Path("run.json"))

    def _call(self, function: str, name: str, *arguments: int) -> Piece:
        try:
            return Piece(*self._have_reader_do(function, self.root, name, *arguments))
        except OSError as error:
            if error.errno in _NOT_THERE:
                raise Missing(f"The run's folder has no file {name}.") from None
            raise RovingError(f"Cannot read {name} in {self.root}: {error.strerror}.") from None

    def _have_reader_do(self, function: str, *arguments: Any) -> tuple[int, bytes]:
        answer: tuple[int, bytes] = getattr(reader, function)(*arguments)
        return answer


class FolderInJob(Folder):
    """Each call is one `exec` of the engine's, and only the bytes that were asked for travel."""

    def __init__(self, root: str, launcher: Launcher, job: str) -> None:
        super().__init__(root)
        self._launcher, self._job = launcher, job

    def _have_reader_do(self, function: str, *arguments: Any) -> tuple[int, bytes]:
        source = resources.files(__package__).joinpath("reader.py").read_text()
        command = [self._launcher.python, "-I", "-c", source, json.dumps([function, *arguments])]
        with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as said:
            streams = Streams(None, output.fileno(), said.fileno())
            status = self._launcher.execute(self._job, command, streams)
            output.seek(0)
            said.seek(0)
            if status or not (head := output.readline()):
                evidence = said.read(2000).decode(errors="replace").strip() or f"status {status}"
                raise RovingError(f"Cannot read the run's folder in its job: {evidence}")
            if isinstance(number := json.loads(head), list):
                raise OSError(*number)
            return number, output.read()
