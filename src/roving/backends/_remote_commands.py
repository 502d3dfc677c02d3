"""The caller's side of the exec helper: running one of its functions inside a job.

A *request* is the name of a function of `_runner.exec_helper`, and then its arguments. It goes
through the engine's own `exec`, so no port is opened, and the engine decides who may make one.
"""

import contextlib
import contextvars
import io
import json
import os
import tarfile
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import IO

from roving._bundle import programs
from roving._errors import RovingError
from roving._runner import exec_helper
from roving._runner.common import RUNNER_FILE, SPEC_FILE
from roving.backends._base import DriverJobs, Streams
from roving.backends._processes import text_in


class NotThere(FileNotFoundError):
    """A job has no such file. It is told apart from a file that is missing on this machine."""


def job_runner_files(spec: Mapping[str, object]) -> dict[str, bytes]:
    """Return the files that start a driver's job: the job runner, and its `RunnerSpec`.

    Put them in one folder of the job, and run `python job_runner.py orders.json` there. Any
    Python from 3.8 will do, and it needs no packages.

    Args:
        spec: A `DriverSpec.runner`, with the keys that say where the job's other files are.

    Example:
        files = job_runner_files({**spec.runner, "work": "work", "bundle": ["bundle"]})
        files["bundle"] = spec.bundle
    """
    return {
        RUNNER_FILE: programs.script("roving._runner.job_runner").encode(),
        SPEC_FILE: json.dumps(spec).encode(),
    }


def archive_of(files: Mapping[str, bytes], owner: tuple[int, int] = (0, 0)) -> bytes:
    """Return a tar archive of files that are their owner's alone. A folder's name ends in "/"."""
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.uid, member.gid = owner
            member.mode, member.size = 0o700, len(content)
            member.type = tarfile.DIRTYPE if name.endswith("/") else tarfile.REGTYPE
            archive.addfile(member, io.BytesIO(content))
    return data.getvalue()


def command(python: str, *arguments: object) -> list[str]:
    """Return the command by which `python` runs one of the exec helper's functions."""
    return programs.command(python, exec_helper.__name__, *arguments)


def run(
    drivers: DriverJobs, job: str, *request: str, stdin: int | None = None, stdout: int
) -> None:
    """Run a request in a job. Raise `NotThere` if the file or driver that it names is missing."""
    with tempfile.TemporaryFile() as said:
        streams = Streams(stdin, stdout, said.fileno())
        status = drivers.execute(job, command(drivers.python, *request), streams)
        if status == exec_helper.NOT_THERE:
            raise NotThere(request[1])
        if status:
            evidence = text_in(said).strip() or f"status {status}"
            place = f"On {job[1:]}" if job.startswith("@") else f"In the job {job}"
            raise RovingError(f"{place}, `{request[0]}` failed: {evidence}")


def answer(drivers: DriverJobs, job: str, *request: str, stdin: int | None = None) -> bytes:
    """Run a request in a job, and return what it printed."""
    with tempfile.TemporaryFile() as output:
        run(drivers, job, *request, stdin=stdin, stdout=output.fileno())
        output.seek(0)
        return output.read()


def upload(
    drivers: DriverJobs, job: str, path: str, destination: str, exactly: bool = False
) -> list[str]:
    """Copy a file or a folder into a job as `cp -r` would, and return what was left out."""

    def pack(fd: int) -> None:
        with open(fd, "wb", closefd=False) as stream:
            exec_helper.pack(path, stream)

    with piped(pack) as stream:
        mode = "exactly" if exactly else ""
        said = answer(drivers, job, "receive", destination, mode, stdin=stream.fileno())
    return said.decode(errors="replace").splitlines()


@contextlib.contextmanager
def piped(write: Callable[[int], object]) -> Iterator[IO[bytes]]:
    """Yield a stream of what `write` puts in a descriptor, on a thread.

    If both `write` and the reader fail, the failure of `write` is the one that is raised.
    """
    reader, writer = os.pipe()
    failures: list[Exception] = []

    def produce() -> None:
        try:
            write(writer)
        except BrokenPipeError:
            pass  # The reader has its own reason.
        except Exception as error:
            failures.append(error)
        finally:
            os.close(writer)

    thread = threading.Thread(
        target=contextvars.copy_context().run, args=[produce], name="roving-copy", daemon=True
    )
    thread.start()
    with open(reader, "rb") as stream:
        try:
            yield stream
        except Exception:
            if not failures:
                raise
        else:
            while stream.read(1 << 16):
                pass
            thread.join()
    if failures:
        raise failures[0]
