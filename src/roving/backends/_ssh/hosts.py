"""A target's hosts: running the host helper on them, and what they are like."""

import functools
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from importlib import util
from typing import Any, NamedTuple, TypeVar

from roving._bundle import programs
from roving._bundle.bundle import project_folder
from roving._bundle.environment import InstallPlan, for_project
from roving._errors import RovingError, Unreachable, UsageError
from roving._messages import notice
from roving._runner.host_helper import HOST_GPUS
from roving._variables import HOST
from roving.backends import Resources, Settings
from roving.backends import _hosts as hosts
from roving.backends._options import SshOptions, words_of
from roving.backends._processes import text_in

SSH_FAILED = 255
NO_MORE_SESSIONS = "Session open refused by peer"
"""What `ssh` says when its ControlMaster's connection has as many sessions as sshd allows."""
_NOT_FOUND = 127
_AT_ONCE = 32
_LOG_LINES = 30
# The first value of an option counts, so `ssh_options` can change any of these.
_OPTIONS = (
    "BatchMode=yes", "ConnectTimeout=10", "ServerAliveInterval=10", "ServerAliveCountMax=6",
    "ClearAllForwardings=yes", "RemoteCommand=none",
)  # fmt: skip
_ADVICE = {
    NO_MORE_SESSIONS: "Its ControlMaster has all the sessions that sshd's MaxSessions allows. "
    "Raise `workers_per_job`, so that workers need fewer.",
    "Host key verification failed": "Run `ssh {host}` once yourself, and check its key.",
    "Permission denied": "Roving cannot type a password: use a key, an agent or a ControlMaster.",
    "Could not resolve": "Check the setting `hosts`.",
}

_T = TypeVar("_T")


class Host(NamedTuple):
    """What the host helper reports of its machine."""

    cpus: list[int]
    gpus: list[str]
    memory: int
    cpus_given: list[int]
    """The CPUs of the drivers that are running there, with repeats."""
    python: str
    is_ready: bool
    has_folder: bool
    waiting: list[list[int]]
    """The process id, the GPUs held and the GPUs wanted of each driver whose workers all wait."""

    @property
    def size(self) -> Resources:
        return Resources(len(self.cpus), len(self.gpus), self.memory)


class HostSet:
    """The backend's client. It reads the project and contacts the hosts only when it is used."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    @functools.cached_property
    def options(self) -> SshOptions:
        """The backend's options, with the name of the hosts' environment filled in."""
        options: SshOptions = self._settings.options
        if not options.hosts:
            raise UsageError(
                'SSH needs hosts. Set hosts = ["node1", "node2"] beside backend = "ssh" in a '
                "target of roving.toml, or give a command --option hosts=node1,node2."
            )
        return options._replace(environment=options.environment or self.usual_environment())

    @functools.cached_property
    def environment(self) -> InstallPlan:
        """What `up` installs. No command is known yet, so it can train if this machine can."""
        can_train = util.find_spec("safetensors") and util.find_spec("gymnasium")
        return for_project(project_folder(), self._settings, (), ["rl"] if can_train else [])

    def usual_environment(self) -> str:
        """Return the name that this project's environment has on the hosts."""
        return self.environment.name_on_hosts(project_folder(), self._settings.options.python)

    def command(
        self, host: str, operation: str, *arguments: object, terminal: bool = False
    ) -> list[str]:
        """Return the command that has a host's helper do an operation."""
        code = self.code(operation, *arguments)
        if host != os.environ.get(HOST):
            return self.through_ssh(host, code, terminal)
        # A driver needs no key to its own host, but must see it as a login would.
        theirs = [key for key in os.environ if key.startswith(("ROVING_", "CUDA_VISIBLE"))]
        afresh = [f"-u{key}" for key in (*theirs, "PYTHONPATH")]
        if HOST_GPUS in os.environ:
            afresh.append(f"CUDA_VISIBLE_DEVICES={os.environ[HOST_GPUS]}")
        return ["env", *afresh, "sh", "-c", 'cd; exec "$@"', "sh", sys.executable, "-Ic", code]

    def code(self, operation: str, *arguments: object) -> str:
        """Return one line of Python that does an operation of the host helper's."""
        pythons = [sys.executable, "python{}.{}".format(*sys.version_info), "python3"]
        chosen = [self.options.python] if self.options.python else pythons
        place = [self.options.job_folder, self.options.environment, chosen]
        return programs.one_line(hosts.program(place, operation, *arguments))

    def through_ssh(self, host: str, code: str, terminal: bool = False) -> list[str]:
        return [*self.ssh(host, terminal), f"exec python3 -Ic '{code}'"]

    def has_master(self, host: str) -> bool:
        """Whether `ssh` is set up to reach a host through a ControlMaster's one connection."""
        if host == os.environ.get(HOST):
            return False
        ssh, *arguments = self.ssh(host)
        with start(
            [ssh, "-G", *arguments], stdout=subprocess.PIPE, stderr=subprocess.PIPE
        ) as asked:
            return b"\ncontrolpath " in asked.communicate()[0]

    def ssh(self, host: str, terminal: bool = False) -> list[str]:
        own = words_of(self.options.ssh_options)
        return ["ssh", *own, "-tt" if terminal else "-T", *(f"-o{o}" for o in _OPTIONS), "--", host]

    def ask(self, host: str, operation: str, *arguments: object, given: bytes = b"") -> Any:
        """Have a host's helper do an operation, and return its answer."""
        # Not a pipe, which a ControlMaster that this call starts would hold open.
        with tempfile.TemporaryFile() as said:
            command = self.command(host, operation, *arguments)
            with start(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=said) as ssh:
                answer = ssh.communicate(given)[0]
            if ssh.returncode:
                raise failure(host, operation, ssh.returncode, text_in(said))
        try:
            return json.loads(answer or "null")
        except ValueError:
            noise = answer.decode(errors="replace").partition("{")[0].strip()[:200]
            raise RovingError(
                f"On {host}, the shell's start-up files print {noise!r}, which would spoil what "
                "is sent, as it does for scp. Print it only in interactive shells."
            ) from None

    def on_each(
        self, names: Iterable[str], do: Callable[[str], _T]
    ) -> tuple[dict[str, _T], dict[str, RovingError]]:
        """Call `do` for each host at once, and return the results and the errors, by host."""
        done, failed = {}, {}
        _ = self.options  # A mistake in them is raised once, and not for each host.
        with ThreadPoolExecutor(_AT_ONCE) as threads:
            for name, future in {name: threads.submit(do, name) for name in names}.items():
                try:
                    done[name] = future.result()
                except RovingError as error:
                    failed[name] = error
        return done, failed

    def on_all(self, names: Iterable[str], do: Callable[[str], object]) -> None:
        """Call `do` for each host at once, and raise all of the errors as one."""
        if failed := self.on_each(names, do)[1]:
            raise together(failed.values())

    def describe(self, name: str, run_folder: str = "") -> Host:
        facts = self.ask(name, "describe", run_folder)
        if not facts["python"]:
            raise UsageError(f"{name} has no {self.options.python}. Check the setting `python`.")
        return Host(**facts)

    @functools.cached_property
    def reachable(self) -> dict[str, Host]:
        """The hosts that answer. One that is down is left out; any other failure is raised."""
        return self._describe_all(self.options.hosts)

    def _describe_all(self, names: Iterable[str]) -> dict[str, Host]:
        found, failed = self.on_each(names, self.describe)
        if not found or not all(isinstance(error, Unreachable) for error in failed.values()):
            raise together(failed.values())
        for error in failed.values():
            notice(f"{error} The other hosts will do its work.")
        return found

    def describe_again(self) -> None:
        """Renew `reachable`. A host that was down is not waited for a second time."""
        self.reachable = self._describe_all(self.reachable)

    def large_enough(self, needs: Resources) -> dict[str, Host]:
        found = {name: host for name, host in self.reachable.items() if needs.fits_in(host.size)}
        if not found:
            sizes = "; ".join(f"{name} has {host.size}" for name, host in self.reachable.items())
            raise UsageError(f"No host is large enough for {needs}: {sizes}.")
        return found


def start(command: list[str], **streams: Any) -> subprocess.Popen[bytes]:
    try:
        return subprocess.Popen(command, **streams)
    except FileNotFoundError:
        raise RovingError("The ssh backend needs OpenSSH's `ssh` command. Install it.") from None


def failure(host: str, operation: str, status: int, said: str) -> RovingError:
    """Make the error for a failed `ssh` command, with advice if its cause is a known one."""
    evidence = "\n".join(said.strip().splitlines()[-_LOG_LINES:]) or f"status {status}"
    if status == _NOT_FOUND:
        return RovingError(f"Roving needs some python3 on the PATH of {host}: {evidence}")
    if status != SSH_FAILED:
        return RovingError(f"On {host}, `{operation}` failed: {evidence}")
    message = f"Cannot reach {host}: {evidence.rstrip('.')}."
    advice = [text.format(host=host) for sign, text in _ADVICE.items() if sign in said]
    return RovingError(f"{message} {advice[0]}") if advice else Unreachable(message)


def together(errors: Iterable[RovingError]) -> RovingError:
    """Join errors into one."""
    (first, *others) = errors
    return RovingError("\n".join(map(str, (first, *others)))) if others else first
