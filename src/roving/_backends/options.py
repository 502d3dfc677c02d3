"""Each backend's own settings. They are apart from the backends, which are slow to import."""

from typing import Annotated, Any, Literal, NamedTuple

from roving._settings.keys import Rule, Seconds, Text


def _user(given: object) -> str:
    if not all(part.isdecimal() for part in str(given).split(":", 1)):
        raise ValueError(given)
    return str(given)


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
    namespace: Text = ""
    service_account: Text = ""
    pull_secrets: Annotated[tuple[str, ...], Rule("a list of names")] = ()
    node_selector: _Table = {}  # noqa: RUF012
    tolerations: Annotated[
        tuple[str | dict[str, Any], ...], Rule("a list of KEY[=VALUE][:EFFECT], or of tables")
    ] = ()
    pod_template: Annotated[str | dict[str, Any], Rule("a YAML file's path, or a table")] = ""
    platform: Text = ""
    ttl: Seconds = 3600.0
