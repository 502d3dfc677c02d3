"""The launch options: the flags of every verb that starts a run, made from `Settings`."""

import functools
import inspect
import os
from collections.abc import Callable
from typing import Annotated, Any, get_origin

from typer import Argument, Option

from roving._config.fields import Flag, fields_of, help_of, marker_of
from roving._config.schema import SHARED, Settings
from roving._errors import UsageError
from roving._variables import RUN_ID
from roving.backends._options import KubernetesOptions

Launch = dict[str, Any]
"""The options that were given, by their settings' keys. They stay text for the parser to read."""

On = Annotated[
    str | None,
    Option(
        metavar="TARGET", help="Look on this backend or target, where other machines' runs are too."
    ),
]
Target = Annotated[str, Argument(metavar="TARGET", help="A backend, or a target in roving.toml.")]
Options = Annotated[
    list[str] | None,
    Option(
        "--option",
        metavar="KEY=VALUE",
        help="Any other setting, such as namespace=team-a. Repeatable.",
    ),
]
registry_for_all: dict[str, str] = {}
"""Holds the setting `registry` if Fiber's `roving -d REGISTRY` came before the verb."""


def with_launch_options(verb: Callable[..., None]) -> Callable[..., None]:
    """Give Typer each launch option in place of the verb's one parameter `launch`."""

    @functools.wraps(verb)
    def gather(**arguments: Any) -> None:
        given = {key: arguments.pop(f"launch_{key}") for key in _annotations()}
        launch = {key: value for key, value in given.items() if value not in (None, [])}
        # An empty value is usually a shell variable that was never set.
        if empty := [key for key, value in launch.items() if value == ""]:
            raise UsageError(f"{empty[0]} cannot be ''. Give a value, or leave the option out.")
        others = settings_in(launch.pop("option", None))
        verb(**arguments, launch=registry_for_all | others | launch)

    own = [p for p in inspect.signature(verb).parameters.values() if p.name != "launch"]
    # The prefix keeps these clear of the verb's own parameters.
    added = [
        inspect.Parameter(
            f"launch_{key}", inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
        )
        for key, annotation in _annotations().items()
    ]
    gather.__signature__ = inspect.Signature([*own, *added])  # type: ignore[attr-defined]
    gather.__annotations__ = {p.name: p.annotation for p in (*own, *added)}
    return gather


@functools.cache
def _annotations() -> dict[str, Any]:
    """Describe to Typer each setting that has a `Flag`, and `--option` for all the others."""
    meanings, found = help_of(KubernetesOptions) | help_of(Settings), {}
    meanings["queue"] = "The partition on Slurm, or the Kueue queue on Kubernetes."
    for key, field in (SHARED | dict(fields_of(KubernetesOptions))).items():
        if not (flag := marker_of(field.type, Flag)):
            continue
        kind: Any = bool if field.type.__origin__ is bool else str
        meaning = meanings.get(key, "").replace("`", "")
        if get_origin(field.type.__origin__) is tuple:
            kind, meaning = list[str], f"{meaning} Repeatable."
        names = ("--queue", "--partition") if key == "queue" else flag.spellings or [flag_of(key)]
        option = Option(*names, metavar=flag.metavar or None, help=meaning, show_default=False)
        found["on" if key == "backend" else key] = Annotated[kind | None, option]
    return found | {"option": Options}


def flag_of(key: str) -> str:
    return f"--{key.replace('_', '-')}"


def settings_in(options: list[str] | None) -> dict[str, str]:
    """Turn each `--option KEY=VALUE` into an item of a table."""
    return dict(key_and_value("--option", text) for text in options or ())


def key_and_value(flag: str, assignment: str) -> tuple[str, str]:
    key, equals, value = assignment.partition("=")
    if not equals:
        raise UsageError(f"{flag} {assignment} has no value. Write {flag} {assignment}=VALUE.")
    return key.strip(), value


def is_inside_a_run() -> bool:
    """Whether this process is, or was started by, the command of a run."""
    return RUN_ID in os.environ
