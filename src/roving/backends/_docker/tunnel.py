"""Reaching an engine at `ssh://HOST` with the user's own OpenSSH, as the `docker` command does.

The official client would use paramiko, which follows little of `~/.ssh/config`.
"""

import contextlib
import shlex
import shutil
import socket
import subprocess
import tempfile
import threading
from urllib.parse import unquote, urlsplit

from roving import _stdlib
from roving._errors import UsageError
from roving.backends._processes import text_in

_AFTER_JOBS_ARE_CANCELLED = -100


class Tunnel:
    """A socket in a private folder. Each connection to it is an `ssh` to the engine."""

    def __init__(self, url: str) -> None:
        self._command = _command(url)
        self.last_failure = ""
        """What `ssh` said when it last failed."""
        folder = tempfile.mkdtemp(prefix="roving-")
        _stdlib.finalize(None, lambda: shutil.rmtree(folder, True), _AFTER_JOBS_ARE_CANCELLED)
        self.address = f"unix://{folder}/docker"
        server = socket.socket(socket.AF_UNIX)
        server.bind(f"{folder}/docker")
        server.listen()
        threading.Thread(target=self._accept, args=[server], name="roving-ssh", daemon=True).start()

    def _accept(self, server: socket.socket) -> None:
        while True:
            arguments = server.accept()[:1]
            threading.Thread(target=self._carry, args=arguments, daemon=True).start()

    def _carry(self, connection: socket.socket) -> None:
        # The connection stays open here, so that the client sees its end only after the reason.
        with connection, tempfile.TemporaryFile() as said:
            fd = connection.fileno()
            try:
                if subprocess.call(
                    self._command, stdin=fd, stdout=fd, stderr=said, start_new_session=True
                ):
                    self.last_failure = text_in(said).strip().rstrip(".")
            except OSError as error:
                self.last_failure = str(error)


def _command(url: str) -> list[str]:
    with contextlib.suppress(ValueError):
        if (parts := urlsplit(url)).hostname and not parts.password:
            return [
                *("ssh", "-T", "-oBatchMode=yes", "-oConnectTimeout=30"),
                *(["-l", unquote(parts.username)] if parts.username else []),
                *(["-p", str(parts.port)] if parts.port else []),
                *("--", _as_written(parts.hostname, url), "docker"),
                *([shlex.quote(f"--host=unix://{parts.path}")] if parts.path.strip("/") else []),
                *("system", "dial-stdio"),
            ]
    raise UsageError("Write Docker's address as ssh://[USER@]HOST[:PORT], with no password.")


def _as_written(host: str, url: str) -> str:
    """Undo the lower case of `urlsplit`, since `ssh` tells its hosts' aliases apart by case."""
    start = url.lower().index(host.lower(), url.rfind("@") + 1 or len("ssh://"))
    return url[start : start + len(host)]
