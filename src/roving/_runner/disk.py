"""Writes that lose nothing to a crash, a full disk, a failed rename or a short write."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import json
import os
import time
from collections.abc import Iterator

from roving._runner.paths import discard, partial_in

RENAME_SECONDS = 10.0
# What SMB answers while another process has the target open. It may delete the target as well.
TRANSIENT_ERRORS = errno.ENOENT, errno.EACCES, errno.EBUSY
_TRIES_TO_APPEND = 3


class RenameFailed(OSError):
    """A rename failed. The new content is whole, under the name that the message gives."""


@contextlib.contextmanager
def replacing(path: str, label: str = "") -> Iterator[str]:
    """Yield a path to write at, which replaces `path` in one step if the block succeeds."""
    partial = partial_in(os.path.dirname(path), label)
    try:
        yield partial
    except BaseException:
        discard(partial)
        raise
    rename(partial, path)


def write_whole(path: str, content: bytes) -> None:
    """Replace `path` in one step, and return once the disk has its content."""
    # By its label, a run that resumes can restore a file whose rename has failed.
    with replacing(path, os.path.basename(path)) as partial, open(partial, "xb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def write_json(path: str, value: object) -> None:
    """Replace a JSON file in one step, and make its folder if need be."""
    os.makedirs(os.path.dirname(path), exist_ok=True)
    write_whole(path, json.dumps(value).encode())


def rename(source: str, target: str) -> None:
    """Replace `target`, trying for some seconds. `source` may be the only copy, so it is kept."""
    deadline = time.monotonic() + RENAME_SECONDS
    while True:
        try:
            return os.replace(source, target)
        except OSError as error:
            if not os.path.lexists(source):
                raise
            if error.errno not in TRANSIENT_ERRORS or time.monotonic() >= deadline:
                kept = f"{error.strerror}. Its content is kept in {source}"
                raise RenameFailed(error.errno, kept) from error
        time.sleep(0.05)


def append_lines(fd: int, lines: bytearray) -> None:
    """Add JSON lines to a file that is open for appending, or raise and leave no torn line.

    What has been written is removed from `lines`. Each try is one write, so that the lines of
    several writers do not interleave.
    """
    for _ in range(_TRIES_TO_APPEND):
        written = os.write(fd, lines)
        if written == len(lines):
            return lines.clear()
        whole = lines.rfind(b"\n", 0, written) + 1
        _blank_out(fd, written - whole)
        del lines[:whole]
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def _blank_out(fd: int, count: int) -> None:
    """Turn the last bytes written into spaces, which JSON allows before the next line.

    Truncating instead could cut off a line that another process has added since.
    """
    end, flags = os.lseek(fd, 0, os.SEEK_CUR), fcntl.fcntl(fd, fcntl.F_GETFL)
    fcntl.fcntl(fd, fcntl.F_SETFL, flags & ~os.O_APPEND)
    try:
        os.pwrite(fd, b" " * count, end - count)
    except OSError:  # A copy-on-write disk needs room even to overwrite.
        if os.fstat(fd).st_size == end:
            os.ftruncate(fd, end - count)
    finally:
        fcntl.fcntl(fd, fcntl.F_SETFL, flags)


def write_all(fd: int, data: bytes) -> None:
    """Write all of `data` to a descriptor, which may take it in parts."""
    view = memoryview(data)
    while view:
        view = view[os.write(fd, view) :]
