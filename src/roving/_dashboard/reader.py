"""Read files inside one run folder, and nowhere else.

A run can write links in its folder. So a name is resolved, checked against the folder, and then
opened a step at a time with no link allowed: one that is swapped in meanwhile leads nowhere.

This is also sent as a program into a driver's job, so it needs only Python 3.8.
"""

from __future__ import annotations

import collections
import contextlib
import errno
import json
import os
import stat
import sys
from collections.abc import Iterator

from roving._runner import trainings, usage

_MOST_FILES = 5000
_SAMPLE_BYTES = 16384


def read(root: str, name: str, offset: int, length: int) -> tuple[int, bytes]:
    """Return the file's size, and up to `length` bytes. An offset below 0 counts from the end."""
    with _opened(root, name, stat.S_IFREG) as file:
        size = os.fstat(file).st_size
        start = max(0, size + offset) if offset < 0 else min(offset, size)
        return size, os.pread(file, min(length, size - start), start)


def sample(root: str, name: str, count: int) -> tuple[int, bytes]:
    """Return the file's size, and `count` evenly spaced lines. A very long one is left empty."""
    with _opened(root, name, stat.S_IFREG) as file:
        size, lines = os.fstat(file).st_size, []
        for index in range(1, count + 1):
            end = size * index // count
            start = max(0, end - _SAMPLE_BYTES)
            parts = os.pread(file, end - start, start).rsplit(b"\n", 2)
            lines.append(parts[1] if len(parts) == 3 else b"")
        return size, b"\n".join(lines)


def listing(root: str, below: str) -> tuple[int, bytes]:
    """List files, shallow ones first. Returns whether there are more, and their facts as JSON."""
    files: list[tuple[str, int, float]] = []
    folders, seen = collections.deque([below]), 0
    while folders and seen <= _MOST_FILES:
        folder = folders.popleft()
        with contextlib.suppress(OSError), _opened(root, folder, stat.S_IFDIR) as opened:
            for name in sorted(os.listdir(opened), reverse=True):
                # On Slurm, code-ID holds a copy of the whole project.
                if name.startswith(".") or (not folder and name.startswith("code-")):
                    continue
                if (seen := seen + 1) > _MOST_FILES:
                    break
                path = f"{folder}/{name}" if folder else name
                with contextlib.suppress(OSError, UnicodeError):
                    path.encode()  # Otherwise no URL could name it.
                    facts = os.lstat(name, dir_fd=opened)
                    if stat.S_ISLNK(facts.st_mode):
                        with _opened(root, path, stat.S_IFREG) as file:
                            facts = os.fstat(file)
                    if stat.S_ISDIR(facts.st_mode):
                        folders.append(path)
                    elif stat.S_ISREG(facts.st_mode):
                        files.append((path, facts.st_size, facts.st_mtime))
    return seen > _MOST_FILES, json.dumps(sorted(files)).encode()


def survey(root: str, submission: str, whose_hours: str, home: str) -> tuple[int, bytes]:
    """Return 0, and as JSON a run's hours so far and the trainings that it has started."""
    found = trainings.find(root, submission, home)
    names = [[path, str(record.get("name"))] for path, record in found.items()]
    return 0, json.dumps({"trainings": names, **usage.hours_in(root, whose_hours)}).encode()


@contextlib.contextmanager
def _opened(root: str, name: str, kind: int) -> Iterator[int]:
    missing = FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), name)
    if "\0" in name:
        raise missing
    root = os.path.realpath(os.path.expanduser(root))
    steps = os.path.relpath(os.path.realpath(os.path.join(root, name)), root).split(os.sep)
    if steps[0] == os.pardir:
        raise missing
    opened = os.open(root, os.O_RDONLY | os.O_DIRECTORY)
    try:
        for step in steps:
            # Without O_NONBLOCK, opening a named pipe would wait for its writer.
            inner = os.open(step, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=opened)
            os.close(opened)
            opened = inner
        if stat.S_IFMT(os.fstat(opened).st_mode) != kind:
            raise missing
        yield opened
    finally:
        os.close(opened)


def main(request: str) -> None:
    """Run one function, and print a line with its number or its error, and then its bytes."""
    function, *arguments = json.loads(request)
    try:
        number, data = globals()[function](*arguments)
    except OSError as error:
        number, data = [error.errno, error.strerror], b""
    sys.stdout.buffer.write(json.dumps(number).encode() + b"\n" + data)
