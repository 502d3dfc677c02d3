"""The command line: parse, call the Python layer, print. Verbs share a file by subject.

Only the file of the verb that was given is imported, and none for the list of verbs. A verb imports
an extra when it runs, so that its `--help` needs none.
"""

import functools
import importlib
import os
import signal
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, NoReturn

from roving import __version__
from roving._errors import RovingError, Stopped, UsageError
from roving._messages import say, show_notices
from roving._variables import START

if TYPE_CHECKING:
    from typer import Typer

# Each verb's function, in the order of `roving --help`.
_VERBS = {
    "train": "training.train",
    "serve": "serve.serve",
    "eval": "policies.evaluate",
    "plot": "policies.plot",
    "export": "policies.export",
    "run": "run.run",
    "sweep": "sweep.sweep",
    "ls": "manage.ls",
    "status": "manage.status",
    "wait": "manage.wait",
    "logs": "manage.logs",
    "exec": "manage.execute",
    "scale": "manage.scale",
    "stop": "manage.stop",
    "fetch": "manage.fetch",
    "clean": "manage.clean",
    "cp": "manage.cp",
    "invite": "manage.invite",
    "worker": "manage.worker",
    "up": "targets.up",
    "down": "targets.down",
    "doctor": "targets.doctor",
    "dashboard": "manage.dashboard",
}


def main() -> None:
    """Run the `roving` command. Roving's own errors become a message and an exit status."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _stop)
    try:
        _dispatch()
    except RovingError as error:
        say(str(error))
        sys.exit(2 if isinstance(error, UsageError) else 1)
    except Stopped as stopped:
        is_frozen = any(word.startswith("--policy") for word in sys.argv)
        resumes = {"train", "serve"} & set(sys.argv[1:4]) and not is_frozen
        advice = " Run the same command to resume." if resumes else ""
        say(f"Stopped by {stopped}.{advice}")
        # To a job runner, a status of 1 would mean that it failed to save its work.
        sys.exit(128 + signal.Signals[str(stopped)] if START in os.environ else 1)
    finally:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_DFL)  # There is no one left to catch it.


def _dispatch() -> None:
    from roving.rl._extra import needs_rl_extra

    is_verb_given = not _VERBS.keys().isdisjoint(sys.argv[1:])
    app = _application(sys.argv[1:2], only_lists=not is_verb_given)
    # `python -m roving` finds an environment's module in the working folder; `roving` should too.
    try:
        sys.path.append(os.getcwd())
    except FileNotFoundError:
        raise UsageError("The working folder has been deleted. Change to another.") from None
    show_notices()
    with needs_rl_extra():
        app(prog_name="roving")


def _application(wanted: Sequence[str] = (), only_lists: bool = False) -> "Typer":
    """Make the command with the `wanted` verbs, or with all if none of those is a verb.

    If it `only_lists` them, the verbs have their descriptions and cannot be run.
    """
    # Imported here, since every worker imports the `roving` script and so this module.
    import typer

    app = typer.Typer(
        help="Write it for your laptop, run it on any cluster.",
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for verb in _VERBS.keys() & wanted or _VERBS:
        file, function = _VERBS[verb].split(".")
        if only_lists:
            app.command(verb, help=_docstrings(file)[function])(lambda: None)
            continue
        module = importlib.import_module(f"{__name__}.{file}")
        app.command(
            verb,
            cls=module.AlgorithmCommand if verb == "train" else None,
            no_args_is_help=verb in ("train", "serve", "eval", "plot", "export"),
            # Options after a command's first word are that command's own.
            context_settings={"allow_interspersed_args": verb not in ("run", "sweep")},
        )(getattr(module, function))

    @app.callback()
    def _(
        registry: Annotated[
            str | None,
            typer.Option(
                "--docker-registry", "-d", metavar="REGISTRY", help="Push built images here."
            ),
        ] = None,
        version: Annotated[
            bool, typer.Option("--version", callback=_show_version, help="Print the version.")
        ] = False,
    ) -> None:
        from roving._cli import launch

        launch.registry_for_all.update({"registry": registry} if registry else {})

    return app


@functools.cache
def _docstrings(file: str) -> dict[str, str | None]:
    """Read the docstrings of a file's functions, which is much quicker than importing it."""
    import ast
    import pkgutil

    body = ast.parse(pkgutil.get_data(__name__, f"{file}.py") or b"").body
    return {node.name: ast.get_docstring(node) for node in body if type(node) is ast.FunctionDef}


def _show_version(is_asked: bool) -> None:
    if is_asked:
        print("roving", __version__)
        sys.exit()


def _stop(number: int, frame: object) -> NoReturn:
    raise Stopped(signal.Signals(number).name)
