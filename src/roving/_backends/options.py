"""Each backend's own settings. They are apart from the backends, which are slow to import."""

import re
from typing import Annotated, Any, Literal, NamedTuple

from roving._settings.keys import Rule, Seconds, Text


def _user(given: object) -> str:
    if not all(part.isdecimal() and int(part) < 2**31 for part in str(given).split(":", 1)):
        raise ValueError(given)
    return str(given)


def _name(given: str) -> str:
    if given and not re.fullmatch(r"[a-z0-9]([a-z0-9.-]*[a-z0-9])?", given):
        raise ValueError(given)
    return given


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
    ttl: Seconds = 3600.0
