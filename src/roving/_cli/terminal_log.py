"""The log of a training that runs in this process, and so has no job runner to keep its output.

What Python prints here is written to the terminal and to the log, in that order. What workers and
native code print passes through `tee`, which outlives a crash and so loses no last words. A live
display draws on the terminal alone.
"""

import contextlib
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO, cast

from roving._messages import notice
from roving._runner import run_record
from roving._runner.disk import write_all
from roving._runner.processes import stand_in_for

# A program that an environment has left running may hold the output open for ever.
_SECONDS_TO_DRAIN = 1.0


class TerminalLog:
    """Copies all output to a log, from now until the process ends. `secret` is left out of it."""

    def __init__(self, secret: str = "") -> None:
        self.terminal = open(  # noqa: SIM115
            os.dup(2), "w", buffering=1, encoding=sys.stderr.encoding, errors="backslashreplace"
        )
        """Standard error as it was."""
        self._secret = secret
        self._unwritten = b""
        self._log: int | None = None
        self._tee: subprocess.Popen[bytes] | None = None
        sys.stderr = self.copying(self.terminal)

    def copying(self, stream: TextIO) -> TextIO:
        """Return a stream that writes to `stream` and to the log."""
        return cast(TextIO, _Copying(stream, self))

    def write(self, text: str) -> None:
        """Add text to the log alone. A full disk must not end the run."""
        shown = text.replace(self._secret, "[hidden]") if self._secret else text
        self._unwritten += shown.encode(errors="replace")
        if self._log is not None:
            data, self._unwritten = self._unwritten, b""
            with contextlib.suppress(OSError):
                write_all(self._log, data)

    @contextlib.contextmanager
    def in_folder(self, folder: Path, submission: str) -> Iterator[None]:
        """Make the log. Within the block, standard output goes where standard error does."""
        try:
            self._start(folder, submission)
        except OSError as error:
            notice(f"The log in {folder} will not have all that is printed: {error}.")
        try:
            yield
        finally:
            sys.stdout.flush()
            for fd in (1, 2):
                os.dup2(self.terminal.fileno(), fd)
            with contextlib.suppress(subprocess.TimeoutExpired):
                if self._tee:
                    self._tee.wait(_SECONDS_TO_DRAIN)
            sys.stdout = self.copying(sys.stdout)

    def _start(self, folder: Path, submission: str) -> None:
        (folder / "logs").mkdir(exist_ok=True)
        start, self._log = run_record.open_log(str(folder), submission)
        self.write("")
        reader, writer = stand_in_for(2)
        try:
            # In a session of its own, it is spared the Ctrl-C that is meant for the training.
            self._tee = subprocess.Popen(
                ["tee", "-a", run_record.LOG_NAME.format(start)],
                cwd=folder / "logs",
                stdin=reader,
                stdout=self.terminal,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
                restore_signals=False,  # A limit on the size of files would end it.
            )
            for fd in (1, 2):
                os.dup2(writer, fd)
        finally:
            os.close(reader)
            os.close(writer)


class _Copying:
    def __init__(self, stream: TextIO, log: TerminalLog) -> None:
        self._stream, self._log = stream, log

    def write(self, text: str) -> int:
        count = self._stream.write(text)
        self._log.write(text)
        return count

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)
