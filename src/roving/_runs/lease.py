"""The lease that admits one driver at a time to a run folder, even where locks do not work.

Attempt N holds the folder from creating `attempts/N.json`, which only one process can do, until
somebody creates N+1. Nobody does that while N's lease is live. A driver that was cut off for
longer than its lease finds N+1 at its next write, and stops. The files are never deleted, so
no number is used twice. If the whole folder is deleted and made anew, the numbers start again, so
a driver also checks that its own file still has its token.
"""

import os
import re
import socket
import threading
import time
from contextlib import suppress
from pathlib import Path

import msgspec
import psutil

from roving._errors import RovingError, UsageError
from roving._runs.files import matching, unreadable, write_whole, writing
from roving._variables import RUN_ID, START

LEASE_SECONDS = 60.0
# How long an attempt may take between creating its file and filling it.
_FILLING_SECONDS = 5.0
_ATTEMPT = re.compile(r"\d{6}\.json")


class LeaseHolder(msgspec.Struct, frozen=True):
    """The contents of an attempt's file: the driver that holds the lease, and until when."""

    host: str
    pid: int
    pid_namespace: str
    process_started: float
    expires: float
    submission: str = ""
    start: str = ""
    """In a launched run, which start of the submission's command this driver is."""
    token: str = ""

    def is_here(self) -> bool:
        return (self.host, self.pid_namespace) == (socket.gethostname(), _pid_namespace())

    def is_live(self) -> bool:
        if self.expires <= time.time():
            return False
        if not self.is_here():
            return True
        try:
            process = psutil.Process(self.pid)
            # Pids are reused. The slack allows for corrections of the clock.
            same_process = abs(process.create_time() - self.process_started) < 2
            return same_process and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False
        except psutil.AccessDenied:
            return True


class Lease:
    """A driver's hold on a run folder, which a thread renews until `release`.

    Making one takes the folder, or raises a `UsageError` that says who has it.
    """

    def __init__(self, folder: Path, seconds: float = LEASE_SECONDS) -> None:
        self._folder = folder
        self._seconds = seconds
        self._released = threading.Event()
        self._token = os.urandom(8).hex()
        self._own_file = threading.RLock()  # On SMB, a file that is being read cannot be replaced.
        self.is_restart = False
        """Whether the last holder was this same submission."""
        self.attempt = self._claim()
        self._renewer = threading.Thread(target=self._renew, name="roving-lease", daemon=True)
        self._renewer.start()

    def check(self) -> None:
        """Raise `RovingError` if the folder has been deleted, or taken over by another driver."""
        if self._is_deleted():
            raise RovingError(
                f"{self._folder} was deleted or moved while this driver was using it. The driver "
                "has stopped, and left alone whatever is there now."
            )
        if self._file(self.attempt + 1).exists():
            raise RovingError(
                f"Another driver took over {self._folder} as attempt {self.attempt + 1}, while "
                "this one was out of touch. This one has stopped; the run goes on in the other."
            )

    def release(self) -> None:
        self._released.set()
        self._renewer.join()
        if self._is_deleted():
            return
        try:
            self._write(expires=0)
        except RovingError:
            # A full disk still lets a file be emptied, and an old empty file holds nothing.
            with suppress(OSError):
                os.truncate(self._file(self.attempt), 0)
                os.utime(self._file(self.attempt), (0, 0))

    def _is_deleted(self) -> bool:
        try:
            with self._own_file:
                return self._token.encode() not in self._file(self.attempt).read_bytes()
        except (FileNotFoundError, NotADirectoryError):
            return True
        except OSError:
            return False  # The driver's own next write reports a disk that stays broken.

    def _write(self, expires: float) -> None:
        with self._own_file:
            write_whole(self._file(self.attempt), _this_process(self._token, expires))

    def _claim(self) -> int:
        with writing(self._folder):
            self._file(1).parent.mkdir(parents=True, exist_ok=True)
            while True:
                attempt = 1
                if earlier := attempts(self._folder):
                    self._refuse_if_live(earlier[-1])
                    attempt += int(earlier[-1].stem)
                try:
                    with self._file(attempt).open("xb") as file:
                        file.write(_this_process(self._token, time.time() + self._seconds))
                except FileExistsError:
                    continue
                except OSError:
                    self._file(attempt).unlink(missing_ok=True)
                    raise
                return attempt

    def _refuse_if_live(self, file: Path) -> None:
        try:
            content, age = file.read_bytes(), time.time() - file.stat().st_mtime
        except OSError as error:
            raise unreadable(file, error) from error
        try:
            holder = msgspec.json.decode(content, type=LeaseHolder)
        except (msgspec.DecodeError, UnicodeDecodeError):
            if abs(age) < _FILLING_SECONDS:
                raise UsageError(
                    f"{self._folder} is in use by a driver that is just starting. "
                    "Choose another folder with --out or --name."
                ) from None
            return
        # An earlier start of this submission has been given up. If that driver is only cut off,
        # its next write stops it.
        is_ours = holder.submission == os.environ.get(RUN_ID)
        self.is_restart = is_ours and holder.start != os.environ.get(START, "")
        if holder.is_live() and not self.is_restart:
            raise UsageError(
                f"{self._folder} is in use by process {holder.pid} on {holder.host}. Stop that "
                "driver, or choose another folder with --out or --name. If its host is gone, "
                f"the lease runs out in {holder.expires - time.time():.0f} s."
            )

    def _renew(self) -> None:
        while not self._released.wait(self._seconds / 6):
            with suppress(RovingError):  # The driver learns of it at its own next write.
                self.check()
                self._write(expires=time.time() + self._seconds)

    def _file(self, attempt: int) -> Path:
        return self._folder / "attempts" / f"{attempt:06d}.json"


def attempts(folder: Path) -> list[Path]:
    return matching(folder / "attempts", _ATTEMPT)


def live_holder(folder: Path) -> LeaseHolder | None:
    """Return the driver that holds a folder now, if there is one."""
    if files := attempts(folder):
        with suppress(OSError, msgspec.DecodeError):
            holder = msgspec.json.decode(files[-1].read_bytes(), type=LeaseHolder)
            return holder if holder.is_live() else None
    return None


def _this_process(token: str, expires: float) -> bytes:
    holder = LeaseHolder(
        host=socket.gethostname(),
        pid=os.getpid(),
        pid_namespace=_pid_namespace(),
        process_started=psutil.Process().create_time(),
        expires=expires,
        submission=os.environ.get(RUN_ID, ""),
        start=os.environ.get(START, ""),
        token=token,
    )
    return msgspec.json.encode(holder) + b"\n"


def _pid_namespace() -> str:
    """Identify this pid namespace, since containers can share a host's name but not its pids."""
    try:
        return os.readlink("/proc/self/ns/pid")
    except OSError:
        return ""
