"""The launch options, which are one group for every verb that starts a run."""

import functools
import inspect
import os
from collections.abc import Callable
from typing import Annotated, Any

from typer import Argument, Option

from roving._errors import UsageError
from roving._variables import RUN_ID

Launch = dict[str, Any]
"""The options that were given, by their settings' keys. They stay text, for settings to judge."""

On = Annotated[str | None, Option(metavar="TARGET", help="A backend, or a target of roving.toml.")]
Target = Annotated[str, Argument(metavar="TARGET", show_default=False)]
Options = Annotated[
    list[str] | None,
    Option("--option", metavar="KEY=VALUE", help="A setting, such as hosts=a,b. Repeatable."),
]
registry_for_all: dict[str, str] = {}


def _text(metavar: str, meaning: str) -> Any:
    return Annotated[str | None, Option(metavar=metavar, help=meaning, show_default=False)]


def _texts(metavar: str, meaning: str, *flags: str) -> Any:
    return Annotated[list[str] | None, Option(*flags, metavar=metavar, help=meaning)]


def _switch(meaning: str, *flags: str) -> Any:
    return Annotated[bool | None, Option(*flags, help=meaning, show_default=False)]


_OPTIONS = {
    "on": _text("TARGET", "Where the driver runs."),
    "workers_on": _text("TARGET", "Where its workers run. By default, the same."),
    "cpu": _text("N", "The driver's CPUs."),
    "gpu": _text("N", "The driver's GPUs."),
    "memory": _text("SIZE", "The driver's memory, as 4G; a bare number is MB."),
    "time": _text("SPAN", "The driver's time limit, as 90m; a bare number is seconds."),
    "nodes": _text("N", "The driver's machines, where the engine has allocations."),
    "worker_cpu": _text("N", "Each worker's CPUs, where `meta` does not say."),
    "worker_gpu": _text("N", "Each worker's GPUs."),
    "worker_memory": _text("SIZE", "Each worker's memory."),
    "name": _text("N", "The run's name."),
    "out": _text("DIR", "The run folder. By default runs/NAME, on the volume if there is one."),
    "mirror": _text("URL", "Copy checkpoints and metrics to this fsspec store."),
    "image": _text("I", "Use this image, and build none."),
    "include": _texts("PATH", "Ship this path, though it is ignored. Repeatable."),
    "ship": _switch("Ship the working folder, or run the image's own code.", "--ship/--no-ship"),
    "volume": _texts(
        "SRC[:DEST][:ro]", "A claim or a folder, which keeps the run folder.", "--volume", "-v"
    ),
    "env": _texts("KEY[=VALUE]", "Set a variable, or pass one on. Repeatable.", "--env", "-e"),
    "secret": _texts("KEY", "Pass a variable on, and never print or store it. Repeatable."),
    "option": _texts("KEY=VALUE", "Any other setting, such as namespace=team-a. Repeatable."),
    "requeue": _text("N", "Start again after a time limit, an eviction or a lost node."),
    "discard": _switch("Its files need not be kept, so fetch none.", "--discard"),
    "detach": _switch("Return at once, or stay and show the output.", "--detach/--attach", " /-a"),
    "dry_run": _switch("Print what would be sent, and send nothing.", "--dry-run"),
    "up": _switch("Ready the target first.", "--up"),
    "down": _switch("Release the target afterwards.", "--down"),
}


def with_launch_options(verb: Callable[..., None]) -> Callable[..., None]:
    """Give Typer each option in place of the verb's one parameter `launch`."""

    @functools.wraps(verb)
    def gather(**arguments: Any) -> None:
        given = {key: arguments.pop(f"launch_{key}") for key in _OPTIONS}
        launch = {key: value for key, value in given.items() if value not in (None, [])}
        for key in [key for key, value in launch.items() if value == ""]:
            # Usually a shell variable that was never set.
            raise UsageError(f"{key} cannot be ''. Give a value, or leave the option out.")
        others = settings_in(launch.pop("option", None))
        verb(**arguments, launch=registry_for_all | others | launch)

    own = [p for p in inspect.signature(verb).parameters.values() if p.name != "launch"]
    added = [
        inspect.Parameter(
            f"launch_{key}", inspect.Parameter.KEYWORD_ONLY, default=None, annotation=_flagged(key)
        )
        for key in _OPTIONS
    ]
    gather.__signature__ = inspect.Signature([*own, *added])  # type: ignore[attr-defined]
    gather.__annotations__ = {p.name: p.annotation for p in (*own, *added)}
    return gather


def _flagged(key: str) -> Any:
    """Its parameter has a prefix, to keep clear of the verb's own, and its flag has none."""
    (option,) = _OPTIONS[key].__metadata__
    if option.default is ...:
        option.default = flag_of(key)
    return _OPTIONS[key]


def flag_of(key: str) -> str:
    return f"--{key.replace('_', '-')}"


def settings_in(options: list[str] | None) -> dict[str, str]:
    return dict(key_and_value("--option", text) for text in options or ())


def key_and_value(flag: str, assignment: str) -> tuple[str, str]:
    key, equals, value = assignment.partition("=")
    if not equals:
        raise UsageError(f"{flag} {assignment} has no value. Write {flag} {assignment}=VALUE.")
    return key.strip(), value


def is_inside_a_run() -> bool:
    return RUN_ID in os.environ
