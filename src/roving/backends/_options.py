"""Each backend's own settings. They are apart from the backends, which are slow to import."""

import os
import re
import shlex
from collections.abc import Iterable
from typing import Annotated, Any, Literal, NamedTuple

from roving._config.schema import Rule, Seconds, Size, Switch, Text


def _user(given: object) -> str:
    if not all(part.isdecimal() and int(part) < 2**31 for part in str(given).split(":", 1)):
        raise ValueError(given)
    return str(given)


def _name(given: str) -> str:
    if given and not re.fullmatch(r"[a-z0-9]([a-z0-9.-]*[a-z0-9])?", given):
        raise ValueError(given)
    return given


def _list(given: Any) -> list[str]:
    return [given] if isinstance(given, str) else list(given)


def _hosts(given: Any) -> list[str]:
    hosts = [host for item in _list(given) for host in str(item).replace(",", " ").split()]
    if any(host.startswith("-") for host in hosts):
        raise ValueError(given)
    return list(dict.fromkeys(hosts))


def _flags(given: Any) -> list[str]:
    """Each item is read as a shell would, so it is kept in a form that reads the same again."""
    items = [shlex.split(str(item)) for item in _list(given)]
    if not all(words and words[0].startswith("-") for words in items):
        raise ValueError(given)
    return list(map(shlex.join, items))


def words_of(flags: Iterable[str]) -> list[str]:
    """A setting that is a list of options, as a command's arguments."""
    return [word for item in flags for word in shlex.split(item)]


def _word(given: object) -> str:
    """An account or a QOS is often a number."""
    return str(given) if type(given) is int else given  # type: ignore[return-value]


def _from_home(given: Any) -> str:
    path: str = os.fspath(given)
    return path if path.startswith(("/", "~")) else f"~/{path}"


_OnHosts = Annotated[str, Rule("a path", read=_from_home)]
_Word = Annotated[str, Rule("text", read=_word)]
_Path = Annotated[str, Rule("a path", read=os.fspath)]
_Flags = Annotated[tuple[str, ...], Rule('a list of options, as ["--exclusive"]', read=_flags)]
_Name = Annotated[str, Rule("lower-case letters, digits and '-'", read=_name)]
_User = Annotated[str, Rule('numbers, as "1000" or "1000:100"', read=_user)]
_Connect = Annotated[Literal["auto", "dial", "forward"], Rule('"auto", "dial" or "forward"')]
_Table = Annotated[dict[str, str], Rule("a table of text, or KEY=VALUE,KEY=VALUE")]


class NoOptions(NamedTuple):
    pass


class DockerOptions(NamedTuple):
    user: _User = ""
    connect: _Connect = "auto"
    network: Text = "bridge"
    docker_host: Text = ""


class KubernetesOptions(NamedTuple):
    user: _User = ""
    connect: _Connect = "auto"
    context: Text = ""
    namespace: _Name = ""
    service_account: _Name = ""
    pull_secrets: Annotated[tuple[str, ...], Rule("a list of names")] = ()
    node_selector: _Table = {}  # noqa: RUF012
    tolerations: Annotated[
        tuple[str | dict[str, Any], ...], Rule("a list of KEY[=VALUE][:EFFECT], or of tables")
    ] = ()
    pod_template: Annotated[str | dict[str, Any], Rule("a YAML file's path, or a table")] = ""
    platform: Text = ""
    ttl: Seconds = 0
    storage_class: _Name = ""
    claim_size: Size = 10_240


class SlurmOptions(NamedTuple):
    partition: _Word = ""
    account: _Word = ""
    qos: _Word = ""
    constraint: Text = ""
    gpu_type: _Word = ""
    worker_time: Seconds = 0
    setup: Annotated[tuple[str, ...], Rule("a list of shell lines", read=_list)] = ()
    sbatch: _Flags = ()
    srun: _Flags = ()
    apptainer: _Flags = ()
    workers_as: Annotated[Literal["auto", "array", "steps"], Rule('"auto", "array" or "steps"')] = (
        "auto"
    )
    python: _Path = ""
    job_folder: _Path = ""


class SshOptions(NamedTuple):
    hosts: Annotated[tuple[str, ...], Rule("a list of hosts", read=_hosts)] = ()
    ssh_options: _Flags = ()
    python: _Path = ""
    environment: _Name = ""
    job_folder: _OnHosts = "~/.roving"


class RayOptions(NamedTuple):
    address: Text = ""
    dashboard: Text = ""
    token_file: _Path = ""
    autoscale: Switch = False
    pip: Switch = False
    runtime_env: Annotated[dict[str, Any], Rule("a table")] = {}  # noqa: RUF012
    job_folder: _OnHosts = "~/.roving"
