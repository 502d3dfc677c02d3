"""Finding a Ray cluster, getting in, and sending requests to it through a client process."""

import contextlib
import json
import math
import os
import select
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Mapping, Sequence
from importlib import util
from typing import Any
from urllib.parse import urlsplit

from roving._errors import MissingExtra, RovingError, Unreachable, UsageError
from roving._interpreter import python_command
from roving.backends import Resources
from roving.backends._options import RayOptions
from roving.backends._processes import reap_later, text_in

TOKEN_ADVICE = "Give the cluster's token by `token_file`, RAY_AUTH_TOKEN or RAY_AUTH_TOKEN_PATH."
_SECONDS_TO_CONNECT = 90
_RETRIES_OF_RAY_CLIENT = 3
_LOG_LINES = 10


def require_ray() -> None:
    if not util.find_spec("ray"):
        raise MissingExtra("ray", "ray")


def address_of(options: RayOptions) -> str:
    """Return the address by which actors are started."""
    address = options.address or os.environ.get("RAY_ADDRESS") or options.dashboard or "auto"
    return _ray_client_beside(address) if address.startswith("http") else address


def _ray_client_beside(address: str) -> str:
    return f"ray://{_host_and_port(address)[0]}:10001"


def check_reachable(address: str) -> None:
    """Raise if nothing listens at an address. Ray itself takes minutes to give up."""
    if address != "auto":
        try:
            socket.create_connection(_host_and_port(address), 10).close()
        except OSError as error:
            advice = "Check the setting `address`."
            raise Unreachable(f"Cannot reach Ray at {address}: {error}. {advice}") from None


def connect(options: RayOptions, runtime_env: object = None) -> "ClientProcess":
    """Start a client process. Only Ray's user on a node joins directly; others need Ray Client."""
    require_ray()
    address, variables = address_of(options), credentials(options)
    try:
        return _open(address, variables, runtime_env)
    except RovingError as error:
        is_direct = "://" not in address and address != "auto"
        if not is_direct or isinstance(error, Unreachable) or TOKEN_ADVICE in str(error):
            raise
        try:
            return _open(_ray_client_beside(address), variables, runtime_env)
        except RovingError as second:
            raise RovingError(f"{error}\n{second}") from None


def _open(address: str, variables: dict[str, str], runtime_env: object) -> "ClientProcess":
    """Connect, with retries: a race in gRPC now and then kills the server that Ray Client forks."""
    for _ in range(_RETRIES_OF_RAY_CLIENT):
        try:
            return ClientProcess(address, variables, runtime_env)
        except RovingError as error:
            if "Starting Ray client server failed" not in str(error):
                raise
    return ClientProcess(address, variables, runtime_env)


def dashboard_of(options: RayOptions) -> str:
    """Return the address of the Jobs API."""
    given = options.dashboard or (not options.address and os.environ.get("RAY_API_SERVER_ADDRESS"))
    if given:
        return given if "://" in given else f"http://{given}"
    address = options.address or os.environ.get("RAY_ADDRESS", "auto")
    if address.startswith("http"):
        return address
    return f"http://{'127.0.0.1' if address == 'auto' else _host_and_port(address)[0]}:8265"


def credentials(options: RayOptions) -> dict[str, str]:
    """Return the cluster's token as Ray's own variables."""
    if not options.token_file:
        return {}
    from roving._config import read_text

    token = read_text(os.path.expanduser(options.token_file)).strip()
    return {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": token}


def in_rays_terms(needs: Resources) -> dict[str, float]:
    amounts = {"CPU": needs.cpu or 1, "GPU": needs.gpu, "memory": (needs.memory or 0) << 20}
    return {key: amount for key, amount in amounts.items() if amount}


def times(amount: float, workers: int) -> float:
    """Return what some workers need of a custom resource. Above 1, Ray takes only whole amounts."""
    total = round(amount * workers, 4)
    return total if total < 1 else math.ceil(total)


def room_for(
    needs: Resources,
    nodes: Mapping[str, Mapping[str, float]],
    may_grow: bool,
    custom: Mapping[str, float] = {},
) -> dict[str, int]:
    """Count how many jobs each node can hold. Ray would leave one that fits nowhere pending."""
    sizes = {
        host: Resources(has.get("CPU", 0), int(has.get("GPU", 0)), int(has.get("memory", 0)) >> 20)
        for host, has in nodes.items()
    }
    counts = {
        host: min(
            [needs.fits_in(size), *(int(nodes[host].get(k, 0) / v) for k, v in custom.items())]
        )
        for host, size in sizes.items()
    }
    room = {host: count for host, count in counts.items() if count}
    if not (room or may_grow):

        def describe(plain: Resources, amounts: Mapping[str, float]) -> str:
            return ", ".join([str(plain), *(f"{key}={amounts.get(key, 0):g}" for key in custom)])

        said = "; ".join(f"{h} has {describe(sizes[h], nodes[h])}" for h in sorted(sizes)[:6])
        raise UsageError(
            f"No node of Ray's is large enough for {describe(needs, custom)}: {said}. "
            "If the cluster can add one, set `autoscale = true`."
        )
    return room


class ClientProcess:
    """Runs `client_process`, and sends it requests, one at a time."""

    def __init__(self, address: str, variables: dict[str, str], runtime_env: object) -> None:
        self._address, self._lock = address, threading.Lock()
        check_reachable(address)
        self._said = tempfile.TemporaryFile()  # noqa: SIM115
        command = python_command(sys.executable, [], f"{__package__}.client_process")
        self._descriptors, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [*command, self._address, json.dumps(runtime_env), str(theirs.fileno())],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._said,
                pass_fds=[theirs.fileno()],
                env={**os.environ, **variables, "RAY_ADDRESS": self._address},
                start_new_session=True,
            )
        assert self._process.stdout
        try:
            if not select.select([self._process.stdout], [], [], _SECONDS_TO_CONNECT)[0]:
                raise self._failure(f"it did not answer in {_SECONDS_TO_CONNECT} s")
            self._answer()
        except BaseException:
            self._process.kill()
            self.close()
            raise

    def ask(self, *request: object, descriptors: Sequence[int] = ()) -> Any:
        """Make a request, and lend it these descriptors until it is answered."""
        assert self._process.stdin
        with self._lock:
            with contextlib.suppress(BrokenPipeError):
                if descriptors:
                    socket.send_fds(self._descriptors, [b"."], descriptors)
                self._process.stdin.write(json.dumps(request).encode() + b"\n")
                self._process.stdin.flush()
            return self._answer()

    def _answer(self) -> Any:
        assert self._process.stdout
        reply = json.loads(self._process.stdout.readline() or '{"error": ""}')
        if "error" in reply:
            raise self._failure(reply["error"])
        return reply["value"]

    def _failure(self, reason: str) -> RovingError:
        # Ray's reason for ending a process comes before a long stack.
        log = "\n".join(text_in(self._said).partition("*** ")[0].strip().splitlines()[-_LOG_LINES:])
        evidence = (reason or log or "the connection was lost").strip().rstrip(".")
        advice = f" {TOKEN_ADVICE}" if "token" in (evidence + log).lower() else ""
        return RovingError(f"Ray at {self._address}: {evidence}.{advice}")

    def close(self) -> None:
        """Close the pipes. The process then leaves by itself, and no one need wait for it."""
        assert self._process.stdin and self._process.stdout  # noqa: PT018
        for file in (self._process.stdin, self._process.stdout, self._said, self._descriptors):
            with contextlib.suppress(OSError):
                file.close()
        reap_later(self._process)


def _host_and_port(address: str) -> tuple[str, int]:
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        return parts.hostname or "", parts.port or (10001 if parts.scheme else 6379)
    except ValueError:
        raise UsageError(f"{address!r} is not a Ray address, such as ray://head:10001.") from None
