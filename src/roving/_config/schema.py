"""`Settings`: every setting that all backends share, with its type, default and help.

Files, variables, flags and keywords are all read by this one class. After a change to it, run
`tools/generate.py` to renew the reference page and the keywords that editors complete.
"""

import os
import posixpath
import re
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, NamedTuple

from roving._config.fields import (
    Confidential,
    DriverOnly,
    Flag,
    PerRole,
    Rule,
    fields_of,
    marker_of,
    values_of,
)
from roving._config.resources import GPUS_WANTED, Resources, gpus, megabytes, seconds
from roving._errors import UsageError

PERSISTENT = "/persistent"


class Volume(NamedTuple):
    """A claim or a folder that jobs mount, written as SRC[:DEST][:ro]."""

    source: str
    destination: str = PERSISTENT
    read_only: bool = False

    @classmethod
    def parse(cls, text: str) -> "Volume":
        """Read SRC[:DEST][:ro].

        Raises:
            UsageError: The text is not of that form, or DEST is not an absolute path.
        """
        source, *rest = text.split(":")
        read_only = rest[-1:] == ["ro"]
        destination, *extra = (rest[:-1] if read_only else rest) or [PERSISTENT]
        if not source or extra or not destination.startswith("/") or not destination.strip("/"):
            raise UsageError(text)
        return cls(source, "/" + posixpath.normpath(destination).lstrip("/"), read_only)

    def __str__(self) -> str:
        mount = f"{self.source}:{self.destination}"
        return f"{mount}:ro" if self.read_only else mount

    @property
    def local_path(self) -> str:
        """The absolute path of a volume that is a folder of this machine."""
        return os.path.abspath(os.path.expanduser(self.source))

    def holds(self, path: str) -> bool:
        """Whether a path in a job is on this volume."""
        return f"{path}/".startswith(f"{self.destination}/")


def _volumes(given: Iterable[str]) -> list[str]:
    volumes = [Volume.parse(str(text)) for text in given]
    # Roving's own files are at the last two.
    destinations = [*(volume.destination for volume in volumes), "/roving", "/tmp/roving"]
    if len(set(destinations)) < len(destinations):
        raise UsageError(given)
    return list(map(str, volumes))


def _assignments(given: Any) -> list[str]:
    if isinstance(given, Mapping):
        words = {k: str(v).lower() if isinstance(v, bool) else v for k, v in given.items()}
        given = [key if value is None else f"{key}={value}" for key, value in words.items()]
    for item in map(str, given):
        if not re.match(r"[A-Za-z_][A-Za-z0-9_]*(=[^\0]*)?\Z", item):
            key = item.partition("=")[0]
            raise Confidential(f"env has {key!r}, which cannot name a variable. Write KEY=VALUE.")
    return list(given)


def _names(given: Any) -> list[str]:
    if isinstance(given, Mapping) or not all(str(name).isidentifier() for name in given):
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


def _signal(given: object) -> str:
    name = str(given).upper().removeprefix("SIG")
    if name not in ("TERM", "INT", "HUP", "QUIT", "USR1", "USR2", "URG", "XCPU", "ALRM"):
        raise ValueError(given)
    return name


def _gpus(given: Any) -> float:
    if isinstance(given, bool):
        raise ValueError(given)
    return gpus(float(given))


def _paths(given: Iterable[str]) -> list[str]:
    return list(map(os.fspath, given))


def _runs(given: Any) -> list[str]:
    listed = given if isinstance(given, Iterable) else [given]
    # A `Run` stands for one submission, and its name may pass to a later one.
    names = [getattr(each, "_reference", None) or os.fspath(each) for each in listed]
    if not all(names):
        raise ValueError(given)
    return names


_PATH = "str | os.PathLike[str]"
_SPAN = "float | str"

Text = Annotated[str, Rule("text")]
Switch = Annotated[bool, Rule("true or false")]
Count = Annotated[int, Rule("a whole number above 0", above=0)]
Seconds = Annotated[
    float,
    Rule('a number of seconds above 0, or a span such as "90m" or "1:30:00"', 0, seconds, _SPAN),
]
"""The type of a setting that is a span of time. It reads "90m" or "1:30:00" as seconds."""
Size = Annotated[int, Rule('a number of MB, or a size such as "4G"', 0, megabytes, "float | str")]
"""The type of a setting that is an amount of memory or disk. It reads "4G" as MB."""
FilePath = Annotated[str, Rule("a path", read=os.fspath, accepts=_PATH)]
_Cpus = Annotated[float, Rule("a number above 0", above=0)]
_Gpus = Annotated[int | float, Rule(GPUS_WANTED, read=_gpus, accepts="float")]
_ZeroOrMore = Annotated[int, Rule("a whole number, 0 or more", above=-1)]
_SecondsOrNever = Annotated[float, Rule('a span such as "5m", or 0 for never', -1, seconds, _SPAN)]
_Target = Annotated[str, Rule("a backend's or a target's name")]
_Ports = Annotated[str, Rule('a port or a range, as "50000-50100"', None, _ports, "int | str")]
_Signal = Annotated[str, Rule("a signal's name, such as USR1", read=_signal)]
_Texts = tuple[str, ...]
_Paths = Annotated[_Texts, Rule("paths", None, _paths, f"{_PATH} | Sequence[{_PATH}]")]
_Volumes = Annotated[
    _Texts, Rule("SRC[:DEST][:ro], each with an absolute DEST of its own", read=_volumes)
]
_Variables = Annotated[
    _Texts, Rule("KEY or KEY=VALUE", None, _assignments, "Sequence[str] | Mapping[str, object]")
]
_Names = Annotated[_Texts, Rule("names of variables", read=_names)]
_Runs = Annotated[_Texts, Rule("runs, or names of runs or sweeps", None, _runs, "Any")]
_DRIVER = DriverOnly()


class Settings(NamedTuple):
    """The settings in force. A number that is 0, or a text that is empty, has not been set."""

    backend: Annotated[_Target, Flag("TARGET", ("--on",))] = "local"
    """Where the program runs: `local`, `docker`, `kubernetes`, `slurm`, `ssh`, `ray`, a plug-in's
    name, or a target in `roving.toml`."""
    supervised: Switch = False
    """Rehearse for a cluster: run local workers as if on other hosts, over TLS."""
    workers_per_job: Count = 0
    """How many of a pool's workers share one job. By default the backend chooses."""
    worker_cpu: Annotated[_Cpus, Flag("N")] = 0
    """Each worker's CPUs, unless `roving.meta` or the pool gives them."""
    worker_gpu: Annotated[_Gpus, Flag("N")] = 0
    """Each worker's GPUs, unless `roving.meta` or the pool gives them. On Ray and on this machine
    it may be a fraction of one."""
    worker_memory: Annotated[Size, Flag("SIZE")] = 0
    """Each worker's memory, such as `4G`, unless `roving.meta` or the pool gives it."""
    lost_after: Seconds = 15.0
    """How long a worker may be stopped, or a job silent, before it counts as lost. Pods leave a
    node this long after Kubernetes has noticed its loss."""
    start_timeout: Seconds = 0
    """How long a job may take to call the driver, or an attached driver to start. By default it
    is 10 minutes, and a week on Slurm."""
    interface: Text = ""
    """The driver's network interface, by name or IPv4 address, at which Slurm's and Ray's jobs and
    invited machines call it. By default it listens on all."""
    ports: _Ports = ""
    """The port or range in which the driver listens, such as `50000-50100`. It needs one port for
    each target that it uses, and one for invitations. By default any port is used."""
    replica_ports: _Ports = "20000-29999"
    """The range from which replicas and a ring's members get their ports."""
    warn_after: _SecondsOrNever = 120.0
    """How long machines may stand idle before Roving warns of the waste. With 0 it never warns."""

    # What a job is given.
    image: Annotated[Text, Flag("IMAGE")] = ""
    """Run jobs in this image. By default Roving builds one for the project."""
    base_image: Text = ""
    """The image on which the project's packages are installed. By default it is
    `python:X.Y-slim` for your Python."""
    registry: Text = ""
    """Where built images are pushed."""
    ship: Annotated[Switch, Flag(spellings=("--ship/--no-ship",))] = True
    """Send the working folder to jobs, which is the default. Otherwise they run the image's own
    code."""
    ship_limit: Size = 200
    """The size of the largest working folder that is sent to jobs."""
    include: Annotated[_Paths, Flag("PATH")] = ()
    """Send this file or folder to jobs, even though Git or `.rovingignore` ignores it."""
    volume: Annotated[_Volumes, Flag("SRC[:DEST][:ro]", ("--volume", "-v")), PerRole()] = ()
    """Mount a claim (Kubernetes) or a folder (Docker, Apptainer) in the driver and its workers, at
    `/persistent` by default, and keep the run folder on it. Other backends mount nothing, but keep
    the run folder in the folder that you name. On SSH and Ray, give its absolute path there."""
    env: Annotated[_Variables, Flag("KEY[=VALUE]", ("--env", "-e"))] = ()
    """Set a variable in the driver and its workers. With no value, pass on this shell's. An
    address with a password in it is sent as a secret."""
    secret: Annotated[_Names, Flag("KEY")] = ()
    """Pass on this shell's variable, and never print its value or write it to a record."""

    # How a driver is launched.
    workers_on: Annotated[_Target, _DRIVER, Flag("TARGET")] = ""
    """Where the workers run. By default they run where the driver does. A driver that is neither
    local nor on Slurm can use only its own cluster, or `local`."""
    cpu: Annotated[_Cpus, _DRIVER, Flag("N")] = 0
    """The CPUs of the driver, which is the command itself. No amount is enforced locally."""
    gpu: Annotated[_Gpus, _DRIVER, Flag("N")] = 0
    """The driver's GPUs. On Ray it may be a fraction of one."""
    memory: Annotated[Size, _DRIVER, Flag("SIZE")] = 0
    """The driver's memory, such as `4G`. A bare number is MB."""
    time: Annotated[Seconds, _DRIVER, Flag("SPAN")] = 0
    """The driver's time limit, such as `90m` or `1:30:00`. A bare number is seconds. The command is
    asked to stop 45 s before, or at three quarters of a short limit, and the status is then 124."""
    nodes: Annotated[Count, _DRIVER, Flag("N")] = 1
    """On Slurm, the nodes of the driver's allocation, over which its workers are spread."""
    name: Annotated[Text, _DRIVER, Flag("NAME")] = ""
    """The run's name. By default it is made from the command."""
    out: Annotated[FilePath, _DRIVER, Flag("DIR")] = ""
    """The run folder, which is `runs/NAME` by default. With a volume, a relative path is on it."""
    after: Annotated[_Runs, _DRIVER, Flag("RUN_OR_SWEEP")] = ()
    """Start when this run, array or sweep has finished with status 0. If it ends in any other way,
    the new run is cancelled."""
    mirror: Annotated[Text, _DRIVER, Flag("URL")] = ""
    """Copy checkpoints, the best policy, snapshots, metrics and `run.json` to `URL/NAME` in an
    fsspec store, every 30 s and at the end."""
    requeue: Annotated[_ZeroOrMore, _DRIVER, Flag("N")] = -1
    """Start the command again up to this many times after its time limit, and on Kubernetes and
    Slurm as often after its job is lost. Training has 100 by default on Slurm, and 10 on
    Kubernetes with a volume."""
    signal: Annotated[_Signal, _DRIVER, Flag("NAME")] = ""
    """The signal, such as `USR1`, that warns the command of a time limit, a preemption or
    `roving stop`. By default it is `TERM`."""
    fetch_limit: Annotated[Size, _DRIVER] = 2048
    """If a job has written more than this in its working folder, those files wait for
    `roving fetch`."""
    discard: Annotated[Switch, _DRIVER, Flag()] = False
    """Fetch none of the run's files, and let its job be removed without them. A sweep and a
    function refuse this, unless their run folders are on a volume or on this machine's disk."""
    detach: Annotated[Switch, _DRIVER, Flag(spellings=("--detach/--attach", " /-a"))] = False
    """Print the run's name and return. By default the command stays and shows the output."""
    dry_run: Annotated[Switch, _DRIVER, Flag()] = False
    """Print what would be sent to the engine. Nothing is built or sent."""
    up: Annotated[Switch, _DRIVER, Flag()] = False
    """Prepare the target first: create the namespace (Kubernetes), pull the image afresh (Docker)
    or make the virtual environments (SSH)."""
    down: Annotated[Switch, _DRIVER, Flag()] = False
    """Have the engine forget the job as soon as its files are safe. On SSH, also remove the virtual
    environments."""

    # These two are results of reading the others, and cannot be set.
    target: str = "local"
    """The name by which the backend was chosen."""
    options: Any = None
    """The backend's own settings, as an instance of its `Options` class."""

    @property
    def worker_resources(self) -> Resources:
        """What each worker needs, where neither `meta` nor its pool says."""
        return Resources(
            self.worker_cpu or None, self.worker_gpu or None, self.worker_memory or None
        )

    @property
    def driver_resources(self) -> Resources:
        """What the driver's job needs."""
        return Resources(self.cpu or None, self.gpu or None, self.memory or None)

    @property
    def volumes(self) -> list[Volume]:
        """The setting `volume`, with each item parsed."""
        return list(map(Volume.parse, self.volume))

    def variables(self) -> dict[str, str]:
        """Return the variables that `env` gives a job."""
        pairs = (item.partition("=") for item in self.env)
        return {key: value if equals else _inherit(key) for key, equals, value in pairs}

    def secrets(self) -> dict[str, str]:
        """Return the variables that `secret` names, with this process's values."""
        return {key: _inherit(key) for key in self.secret}

    def changed(self) -> dict[str, Any]:
        """Return the settings that are not at their default, the backend's own among them."""
        fields, values = dict(SHARED), {key: getattr(self, key) for key in SHARED}
        if self.options is not None:
            fields |= fields_of(type(self.options))
            values |= values_of(self.options)
        return {
            key: os.fspath(value) if isinstance(value, os.PathLike) else value
            for key, value in values.items()
            if value != fields[key].default
        }


SHARED = {key: field for key, field in fields_of(Settings).items() if marker_of(field.type, Rule)}
"""The settings that users can give to any backend."""
DRIVER_KEYS = frozenset(key for key, field in SHARED.items() if marker_of(field.type, DriverOnly))
"""The settings that say how a driver is launched. The driver does not inherit them."""


def _inherit(key: str) -> str:
    if key not in os.environ:
        raise UsageError(f"Jobs are to get {key} from this environment, but it is not set here.")
    return os.environ[key]
