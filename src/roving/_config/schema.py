"""Every setting that all backends share. Files, variables and flags are all read by this table."""

import os
import posixpath
import re
from collections.abc import Callable, Iterable
from typing import Annotated, Any, NamedTuple

from roving._config.resources import Resources, megabytes, seconds
from roving._errors import UsageError

PERSISTENT = "/persistent"


class Rule(NamedTuple):
    """What a value must be, in words; the number that it must be above; and what reads it first."""

    wanted: str
    above: int | None = None
    read: Callable[[Any], Any] | None = None


class Volume(NamedTuple):
    source: str
    destination: str = PERSISTENT
    read_only: bool = False

    @classmethod
    def parse(cls, text: str) -> "Volume":
        source, *rest = text.split(":")
        read_only = rest[-1:] == ["ro"]
        destination, *extra = (rest[:-1] if read_only else rest) or [PERSISTENT]
        if not source or extra or not destination.startswith("/") or not destination.strip("/"):
            raise UsageError(text)
        return cls(source, "/" + posixpath.normpath(destination).lstrip("/"), read_only)

    def __str__(self) -> str:
        return f"{self.source}:{self.destination}{':ro' * self.read_only}"

    def holds(self, path: str) -> bool:
        return f"{path}/".startswith(f"{self.destination}/")


def _volumes(given: Iterable[str]) -> list[str]:
    volumes = [Volume.parse(str(text)) for text in given]
    # Roving's own files are at the last two.
    destinations = [*(volume.destination for volume in volumes), "/roving", "/tmp/roving"]
    if len(set(destinations)) < len(destinations):
        raise UsageError(given)
    return list(map(str, volumes))


def _assignments(given: Any) -> list[str]:
    if isinstance(given, dict):
        words = {k: str(v).lower() if isinstance(v, bool) else v for k, v in given.items()}
        given = [key if value is None else f"{key}={value}" for key, value in words.items()]
    for item in map(str, given):
        if not re.match(r"[A-Za-z_][A-Za-z0-9_]*(=[^\0]*)?\Z", item):
            key = item.partition("=")[0]
            raise Confidential(f"env has {key!r}, which cannot name a variable. Write KEY=VALUE.")
    return list(given)


def _names(given: Any) -> list[str]:
    if isinstance(given, dict) or not all(str(name).isidentifier() for name in given):
        raise Confidential(
            "A secret is given by its name alone, and read from the environment: "
            "export KEY=..., then --secret KEY."
        )
    return list(given)


def _ports(given: object) -> str:
    first, dash, last = str(given).partition("-")
    if not 0 < int(first) <= int(last if dash else first) < 1 << 16:
        raise ValueError(given)
    return f"{int(first)}-{int(last or first)}"


class Confidential(UsageError):
    """In place of the usual message, which would show the value."""


Text = Annotated[str, Rule("text")]
Switch = Annotated[bool, Rule("true or false")]
Count = Annotated[int, Rule("a whole number above 0", above=0)]
Seconds = Annotated[float, Rule('a number of seconds above 0, or a span such as "90m"', 0, seconds)]
_Cpus = Annotated[float, Rule("a number above 0", above=0)]
_Some = Annotated[int, Rule("a whole number, 0 or more", above=-1)]
Size = Annotated[int, Rule('a number of MB, or a size such as "4G"', 0, megabytes)]
_Target = Annotated[str, Rule("a backend's or a target's name")]
_Path = Annotated[str, Rule("a path", read=os.fspath)]
_Ports = Annotated[str, Rule('a port or a range, as "50000-50100"', read=_ports)]
_VOLUMES = Rule("SRC[:DEST][:ro], each with an absolute DEST of its own", read=_volumes)


class Settings(NamedTuple):
    backend: _Target = "local"
    supervised: Switch = False
    workers_per_job: Count = 1
    worker_cpu: _Cpus = 0
    worker_gpu: _Some = 0
    worker_memory: Size = 0
    lost_after: Seconds = 15.0
    start_timeout: Seconds = 0
    interface: Text = ""
    ports: _Ports = ""
    replica_ports: _Ports = "20000-29999"
    warn_after: Annotated[float, Rule('a span such as "5m", or 0 for never', -1, seconds)] = 120.0

    # What a job is given.
    image: Text = ""
    base_image: Text = ""
    registry: Text = ""
    ship: Switch = True
    ship_limit: Size = 200
    include: Annotated[tuple[str, ...], Rule("paths", read=lambda v: [*map(os.fspath, v)])] = ()
    volume: Annotated[tuple[str, ...], _VOLUMES] = ()
    env: Annotated[tuple[str, ...], Rule("KEY or KEY=VALUE", read=_assignments)] = ()
    secret: Annotated[tuple[str, ...], Rule("names of variables", read=_names)] = ()

    # How a driver is launched.
    workers_on: _Target = ""
    cpu: _Cpus = 0
    gpu: _Some = 0
    memory: Size = 0
    time: Seconds = 0
    nodes: Count = 1
    name: Text = ""
    out: _Path = ""
    mirror: Text = ""
    requeue: _Some = -1
    fetch_limit: Size = 2048
    discard: Switch = False
    detach: Switch = False
    dry_run: Switch = False
    up: Switch = False
    down: Switch = False

    target: str = "local"
    """The name by which the backend was chosen."""
    options: Any = None
    """The backend's own settings, in a `NamedTuple` of its own that is annotated as this one is."""

    @property
    def worker_resources(self) -> Resources:
        return Resources(
            self.worker_cpu or None, self.worker_gpu or None, self.worker_memory or None
        )

    @property
    def driver_resources(self) -> Resources:
        return Resources(self.cpu or None, self.gpu or None, self.memory or None)

    @property
    def volumes(self) -> list[Volume]:
        return list(map(Volume.parse, self.volume))

    def variables(self) -> dict[str, str]:
        """What `env` gives a job."""
        pairs = (item.partition("=") for item in self.env)
        return {key: value if equals else _inherit(key) for key, equals, value in pairs}

    def secrets(self) -> dict[str, str]:
        return {key: _inherit(key) for key in self.secret}

    def changed(self) -> dict[str, Any]:
        """The keys that are not at their default, the backend's own among them."""
        tables = [
            self._replace(target="local", options=None),
            *([self.options] if self.options else []),
        ]
        return {
            key: value
            for table in tables
            for key, value in table._asdict().items()
            if value != table._field_defaults[key]
        }


def _inherit(key: str) -> str:
    if key not in os.environ:
        raise UsageError(f"Jobs are to get {key} from this environment, but it is not set here.")
    return os.environ[key]
