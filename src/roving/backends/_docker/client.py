"""Talking to Docker: the official client, its raw streams, and what all containers have alike."""

import contextlib
import functools
import os
import select
import socket
import struct
import threading
from collections.abc import Iterator
from typing import IO, Any

from roving._errors import MissingExtra
from roving._messages import inform
from roving._runner.disk import write_all
from roving.backends import EngineError, Resources, Settings, Streams
from roving.backends import _containers as containers
from roving.backends._docker.tunnel import Tunnel

ROLE, OWNER, ANNOTATION = "roving.role", "roving.owner", "roving.note"
RUN = "roving.run"
_FRAME = struct.Struct(">B3xI")
_READ_BYTES = 1 << 18


def _docker() -> Any:
    try:
        import docker
    except ModuleNotFoundError:
        raise MissingExtra("docker", "docker") from None
    return docker


class Client:
    """A connection to one Docker engine, made at its first use."""

    def __init__(self, host: str) -> None:
        self._environment = {**os.environ, **({"DOCKER_HOST": host} if host else {})}
        self.host = self._environment.get("DOCKER_HOST", "")
        self._tunnel: Tunnel | None = None

    @functools.cached_property
    def api(self) -> Any:
        with self.asking("answer"):
            environment = self._environment
            if self._address.startswith("ssh://"):
                self._tunnel = Tunnel(self._address)
                environment = {"DOCKER_HOST": self._tunnel.address}
            return _docker().from_env(max_pool_size=16, environment=environment).api

    @functools.cached_property
    def _address(self) -> str:
        if self.host:
            return self.host
        context = _docker().ContextAPI.kwargs_from_context(environment=self._environment)
        return str(context.get("base_url", ""))

    @property
    def is_by_socket(self) -> bool:
        """Whether the engine is reached by its own socket, and so is on this machine or its VM."""
        return self.api.base_url.startswith("http+docker://localhost") and not self._tunnel

    def connect(self) -> None:
        """Raise now if the engine does not answer."""
        _ = self.api

    @contextlib.contextmanager
    def asking(self, what: str) -> Iterator[None]:
        """Turn the client's errors into an `EngineError`: "Docker could not {what}"."""
        errors = _docker().errors
        import requests

        try:
            yield
        except errors.APIError as error:
            reason = str(error.explanation or error).rstrip(".")
            raise EngineError(f"Docker could not {what}: {reason}.", error.status_code) from None
        except (errors.DockerException, requests.RequestException) as error:
            if self._tunnel:
                said = self._tunnel.last_failure or error
                raise EngineError(
                    f"Docker does not answer at {self._address}: {said}. `ssh` must reach that "
                    "host with no prompt, and `docker` must work there."
                ) from None
            where = self.host or "its usual socket"
            raise EngineError(
                f"Docker does not answer at {where}: {error}. Start it, or set DOCKER_HOST."
            ) from None

    def has_image(self, image: str) -> bool:
        with contextlib.suppress(EngineError), self.asking("find the image"):
            return bool(image and self.api.inspect_image(image))
        return False

    def ensure_image(self, image: str, afresh: bool = False) -> None:
        """Pull an image if the engine lacks it, or in any case if `afresh`."""
        self.connect()
        if not afresh and self.has_image(image):
            return
        inform(f"Pulling {image}.")
        with self.asking(f"pull the image {image}"):
            for step in self.api.pull(image, stream=True, decode=True):
                if "error" in step:
                    raise EngineError(f"Docker could not pull the image {image}: {step['error']}.")

    def create(self, name: str, config: dict[str, Any]) -> None:
        with self.asking(f"create the container {name}"):
            self.api.create_container_from_config(config, name)

    def start(self, name: str) -> None:
        with self.asking(f"start the container {name}"):
            self.api.start(name)

    def remove(self, name: str) -> None:
        """Remove a container, unless it is gone or going."""
        with EngineError.ignoring(404, 409), self.asking(f"remove the container {name}"):
            self.api.remove_container(name, v=True, force=True)

    def inspect(self, name: str) -> Any:
        """Describe a container, or return None if there is none of that name."""
        with EngineError.ignoring(404), self.asking(f"inspect {name}"):
            return self.api.inspect_container(name)
        return None

    def info(self) -> Any:
        """Describe the engine and its machine."""
        with self.asking("describe itself"):
            return self.api.info()

    def labelled(self, label: str) -> Any:
        """List the containers, in any state, that have a label: KEY, or KEY=VALUE."""
        with self.asking("list containers"):
            return self.api.containers(all=True, filters={"label": label})

    def logs(self, name: str, follow: bool) -> Iterator[tuple[int, bytes]]:
        """Yield a container's output by descriptor. The client's own `logs` mixes the two."""
        url = f"{self.api.base_url}/v{self.api.api_version}/containers/{name}/logs"
        query = {"stdout": 1, "stderr": 1, "follow": int(follow)}
        with self.asking("give the log"), self.api.get(url, params=query, stream=True) as response:
            yield from frames(response.raw) if response.ok else ()

    def execute(self, name: str, command: list[str], streams: Streams) -> int:
        with self.asking(f"run a command in {name}"):
            has_input = streams.stdin is not None
            made = self.api.exec_create(name, command, stdin=has_input, tty=streams.terminal)
            connection = Attachment(self.api.exec_start(made, tty=streams.terminal, socket=True))
            if streams.terminal:
                columns, rows = os.get_terminal_size(streams.stdout)
                with contextlib.suppress(_docker().errors.APIError):  # It has ended already.
                    self.api.exec_resize(made, rows, columns)
        with contextlib.closing(connection), connection.fed_from(streams.stdin):
            for fd, data in connection.output(streams.terminal):
                write_all(streams.stdout if fd == 1 else streams.stderr, data)
        with self.asking("say how the command ended"):
            status = self.api.exec_inspect(made)["ExitCode"]
        return 1 if status is None else int(status)


class Attachment:
    """A container's or a command's standard streams."""

    def __init__(self, raw: Any) -> None:
        self._response = raw._response
        self._sock = getattr(raw, "_sock", raw)
        self._sock.settimeout(None)
        # Not the socket itself: the first output may have come in with the HTTP headers.
        self._reader = self._response.raw._fp.fp

    def send(self, data: bytes) -> None:
        self._sock.sendall(data)

    def output(self, terminal: bool = False) -> Iterator[tuple[int, bytes]]:
        with contextlib.suppress(ConnectionResetError):
            if not terminal:
                yield from frames(self._reader)
            while terminal and (data := self._reader.read1(_READ_BYTES)):
                yield 1, data

    @contextlib.contextmanager
    def fed_from(self, fd: int | None) -> Iterator[None]:
        if fd is None:
            yield
            return
        done, finish = os.pipe()
        feeder = threading.Thread(target=self._feed, args=(fd, done), daemon=True)
        feeder.start()
        try:
            yield
        finally:
            os.close(finish)
            with contextlib.suppress(OSError):
                self._sock.shutdown(socket.SHUT_RDWR)
            feeder.join()
            os.close(done)

    def _feed(self, fd: int, done: int) -> None:
        poll = select.poll()
        poll.register(fd, select.POLLIN)
        poll.register(done, select.POLLIN)
        with contextlib.suppress(OSError):
            while done not in dict(poll.poll()) and (data := os.read(fd, _READ_BYTES)):
                self.send(data)
        with contextlib.suppress(OSError):
            self._sock.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        self._response.close()
        self._sock.close()


def frames(stream: IO[bytes]) -> Iterator[tuple[int, bytes]]:
    """Split Docker's multiplexed stream into descriptors and their bytes."""
    while len(header := stream.read(_FRAME.size)) == _FRAME.size:
        fd, size = _FRAME.unpack(header)
        yield fd, stream.read(size)


def name_of(listed: Any) -> str:
    """Return the name of a container that `Client.labelled` has listed."""
    return str(listed["Names"][0].removeprefix("/"))


def container_of(job: str) -> str:
    return f"roving-{job}"


def container_config(
    settings: Settings, needs: Resources, variables: dict[str, str]
) -> dict[str, Any]:
    """Describe what every container has: its image, user, limits and mounts."""
    user, group = containers.user_and_group(settings.options.user)
    host: dict[str, Any] = {
        "CapDrop": ["ALL"],
        "SecurityOpt": ["no-new-privileges"],
        "NetworkMode": settings.options.network,
        # PyTorch's loaders need more than Docker's 64 MB. What is unused costs nothing.
        "ShmSize": (needs.memory or 2048) << 20,
        "Mounts": [
            {
                "Type": "bind",
                "Source": v.local_path,
                "Target": v.destination,
                "ReadOnly": v.read_only,
            }
            for v in settings.volumes
        ],
    }
    if needs.cpu:
        host["NanoCpus"] = round(needs.cpu * 1e9)
    if needs.memory:
        host["Memory"] = host["MemorySwap"] = needs.memory << 20
    if needs.gpu:
        host["DeviceRequests"] = [{"Count": needs.gpu, "Capabilities": [["gpu"]]}]
    return {
        "Image": settings.image,
        "User": f"{user}:{group}",
        "Env": [f"{key}={value}" for key, value in (containers.identity(user) | variables).items()],
        "HostConfig": host,
    }
