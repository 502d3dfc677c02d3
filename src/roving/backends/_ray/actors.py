"""What runs in Ray's own workers. It is sent by value, so it imports nothing of Roving's."""

import contextlib
import os
import select
import socket
import subprocess
import sys
import tempfile
import threading
import time

_SECONDS_TO_END = 3
_SECONDS_BETWEEN_COPIES = 60
_READ_BYTES = 1 << 20


class RovingJob:
    """Holds a job's resources, and runs its program."""

    def __init__(self) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._process: subprocess.Popen[bytes] | None = None

    def start(self, program: bytes, variables: dict[str, str]) -> str:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-"],
            stdin=subprocess.PIPE,
            stdout=self._log,
            stderr=self._log,
            env={**os.environ, **variables, "ROVING_NODE_NAME": socket.gethostname()},
        )
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError), self._process.stdin:
            self._process.stdin.write(program)
        return socket.gethostname()

    def wait(self) -> tuple[int, str]:
        assert self._process
        code = self._process.wait()
        self._log.seek(0)
        return code, self._log.read().decode(errors="replace")

    def stop(self) -> None:
        """Stop the program gently, so that it removes its copy of the code."""
        if self._process:
            self._process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(_SECONDS_TO_END)


class RovingCommand:
    """Runs a program on its node, for a caller that brings its input and takes its output."""

    def __init__(self, source: str) -> None:
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        self._process = subprocess.Popen([sys.executable, "-Ic", source], **pipes)  # type: ignore[call-overload]
        self._outputs = {self._process.stdout: 1, self._process.stderr: 2}

    def write(self, data: bytes) -> None:
        """Write to the program's input. Empty bytes close it."""
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.write(data)
            self._process.stdin.flush() if data else self._process.stdin.close()

    def stop(self) -> None:
        self._process.terminate()
        self._process.wait()

    def read(self) -> tuple[int, bytes] | int:
        """Return a descriptor and what came on it, or at last the exit status."""
        while self._outputs:
            pipe = select.select(list(self._outputs), [], [])[0][0]
            if data := os.read(pipe.fileno(), _READ_BYTES):
                return self._outputs[pipe], data
            del self._outputs[pipe]
        return int(self._process.wait())


class RovingGuard:
    """Keeps a driver's node in use until the job's files have been copied off it, or removed."""

    def __init__(self, backup: str, saved: str, runner: int, address: str) -> None:
        """Run the script `backup` once the process `runner` has gone, until `saved` exists."""
        self._backup, self._saved, self._runner, self._address = backup, saved, runner, address
        self._actor = sys.modules["ray"].get_runtime_context().current_actor
        threading.Thread(target=self._watch, daemon=True).start()

    def has_started(self) -> bool:
        return True

    def _watch(self) -> None:
        next_try = 0.0
        while os.path.exists(self._backup) and not os.path.exists(self._saved):
            time.sleep(1)
            with contextlib.suppress(OSError):
                os.kill(self._runner, 0)
                continue
            if time.monotonic() > next_try and not os.path.exists(self._saved):
                variables = {**os.environ, "RAY_ADDRESS": self._address}
                subprocess.run([sys.executable, self._backup], env=variables, cwd="/")
                next_try = time.monotonic() + _SECONDS_BETWEEN_COPIES
        sys.modules["ray"].kill(self._actor)


class RovingSecrets:
    """Keeps a run's secrets until its job starts. A runtime environment would show them."""

    def __init__(self, secrets: dict[str, str]) -> None:
        self._secrets = secrets

    def take(self) -> dict[str, str]:
        return self._secrets
