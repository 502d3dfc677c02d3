"""A client's requests: on connections that are kept open, and sent again until time runs out."""

import http.client
import logging
import math
import os
import random
import ssl
import time
from collections import deque
from contextlib import suppress
from urllib.parse import urlsplit

from roving._errors import RovingError, Unreachable, UsageError

notices = logging.getLogger("roving.rl")

# The server is full, or a proxy cannot reach it.
_PASSING_STATUSES = {408, 429, 502, 503, 504}
_SECONDS_FOR_A_REPLY = 30.0
_FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 1.0
_QUIET_ATTEMPTS = 6
# Apart from the global one, which a simulator may have seeded.
_jitter = random.SystemRandom()


class Connections:
    """Each is used by one thread at a time."""

    def __init__(
        self, url: str, token: str | None, ca_file: str | None, retry_seconds: float
    ) -> None:
        self._idle: deque[http.client.HTTPConnection] = deque()
        self._owner = os.getpid()
        self._url, self._retry_seconds = url, retry_seconds
        try:
            parts = urlsplit(url)
            if parts.scheme not in ("http", "https") or not parts.hostname or " " in url:
                raise ValueError(url)
            self._host, self._prefix = parts.hostname, parts.path.rstrip("/")
            self._port = parts.port or (443 if parts.scheme == "https" else 80)
        except (ValueError, AttributeError, TypeError):
            message = f"url cannot be {url!r}. Give the server's, such as http://127.0.0.1:9900."
            raise UsageError(message) from None
        if ca_file and parts.scheme == "http":
            raise UsageError(f"ca_file has no effect on {url}. Use https://, or drop ca_file.")
        try:
            is_tls = parts.scheme == "https"
            self._tls = ssl.create_default_context(cafile=ca_file) if is_tls else None
        except OSError as error:
            message = f"Cannot use {ca_file} as ca_file: {error.strerror}. Give a PEM certificate."
            raise UsageError(message) from None
        self._headers = {"Content-Type": "application/json"}
        if token:
            self._headers["Authorization"] = f"Bearer {token}"

    def post(self, path: str, body: bytes) -> tuple[int, bytes]:
        """Time counts from the first failure, or one that is a long silence would use it all."""
        deadline, attempts, pause = math.inf, 0, _FIRST_PAUSE
        while True:
            was_idle, refusal = bool(self._idle), None
            try:
                status, reply = self._post_once(path, body)
                if status not in _PASSING_STATUSES:
                    return status, reply
                refusal, cause = (status, reply), f"status {status}"
            except ssl.SSLCertVerificationError as error:
                raise RovingError(
                    f"The certificate of {self._url} is not trusted: {error.verify_message}. Use "
                    "a host name that it is for, and if it is self-signed give it as ca_file."
                ) from None
            except (OSError, http.client.HTTPException) as error:
                self.close()  # The others are likely to be dead too.
                if was_idle and not attempts and not isinstance(error, TimeoutError):
                    attempts += 1
                    continue  # Servers close connections that have been idle for long.
                cause = str(error).strip()[:200] or type(error).__name__
            deadline = min(deadline, time.monotonic() + self._retry_seconds)
            if (left := deadline - time.monotonic()) <= 0:
                if refusal:
                    return refusal
                raise Unreachable(
                    f"No answer from {self._url} in {self._retry_seconds:g} s: {cause}. Check "
                    "that `roving serve` is running there, and whether it is http or https."
                )
            if (attempts := attempts + 1) == _QUIET_ATTEMPTS:
                notices.warning(f"Waiting up to {left:.0f} s more for {self._url}: {cause}.")
            time.sleep(min(pause * _jitter.uniform(0.5, 1), left))
            pause = min(2 * pause, _LONGEST_PAUSE)

    def close(self) -> None:
        try:  # `suppress` may be gone already, if the interpreter is shutting down.
            while True:
                self._idle.pop().close()
        except IndexError:
            pass

    __del__ = close

    def _post_once(self, path: str, body: bytes) -> tuple[int, bytes]:
        connection = self._take()
        try:
            connection.request("POST", self._prefix + path, body, self._headers)
            response = connection.getresponse()
            reply = response.read()
        except BaseException:
            connection.close()
            raise
        self._idle.append(connection)
        return response.status, reply

    def _take(self) -> http.client.HTTPConnection:
        if self._owner != os.getpid():  # After a fork, the parent would get this one's replies.
            self._owner = os.getpid()
            self.close()
        with suppress(IndexError):
            return self._idle.pop()
        if self._tls:
            return http.client.HTTPSConnection(
                self._host, self._port, timeout=_SECONDS_FOR_A_REPLY, context=self._tls
            )
        return http.client.HTTPConnection(self._host, self._port, timeout=_SECONDS_FOR_A_REPLY)
