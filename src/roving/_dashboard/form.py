"""The form that submits a run.

Each field is put to Roving's own checks alone, so that one mistake does not hide the next.
"""

import re
import shlex
from collections.abc import Callable, Collection
from typing import Any

import msgspec

from roving import backends
from roving._errors import RovingError, Unreachable, UsageError
from roving._groups.spec import MOST_REPLICAS
from roving._runner.job_runner import problem_with
from roving._runs import lookup
from roving._runs.run import Run
from roving._runs.submission import Submission
from roving._submit import submit

_OPTIONS = "name", "cpu", "gpu", "memory", "time"
# The messages are worded for the command line.
_REWORDINGS = {
    " in the launch options": "",
    "Try --name ": "Try ",
    " To give a path, use --out.": "",
    "another --name or --out": "another name",
    "env has ": "A line has ",
}
# Beside its field, an error need not repeat the field's name and value.
_RESTATEMENT = re.compile(r"^\w+ is .*, but must be")
_QUOTED = re.compile(r"""\\.|'[^']*'|"(?:\\.|[^"\\])*\"""", re.DOTALL)
_SHELL_SYNTAX = re.compile(r"[|&;<>]+|[$\n]|(?<!\S)~")
_FIELD_OF_A_LATE_ERROR = {
    "command": r"^Cannot run|UTF-8 text",
    "name": r"--name|--out",
    "gpu": r"(?i)\bgpus?\b|\bgres\b",
    "memory": r"(?i)\bmemory\b",
    "cpu": r"(?i)\bcpus?\b",
    "time": r"(?i)time limit",
    "replicas": r"\breplicas\b",
}


class Form(msgspec.Struct, forbid_unknown_fields=True):
    """The form's fields, as typed. One that is empty is left to the target's settings."""

    command: str = ""
    target: str = ""
    name: str = ""
    cpu: str = ""
    gpu: str = ""
    memory: str = ""
    time: str = ""
    variables: str = ""
    replicas: str = ""


class Rejected(UsageError):
    """The form has mistakes. `errors` has a message for each field that is wrong."""

    def __init__(self, errors: dict[str, str]) -> None:
        super().__init__("Nothing was submitted.")
        self.errors = {field: _reworded(error) for field, error in errors.items()}


def targets() -> dict[str, Any]:
    """List the targets that the form offers, and name the default."""
    settings, named = lookup.settings_of(None)
    names = dict.fromkeys([settings.target, *named, *backends.names()])
    return {"default": settings.target, "targets": list(names)}


def send(form: Form, is_going: Callable[[str, str], bool]) -> Run:
    """Check the form and submit it. `is_going(target, name)` says whether a name is taken."""
    target, errors = form.target.strip() or None, {}
    options: dict[str, Any] = {key: getattr(form, key).strip() for key in _OPTIONS}
    options["env"] = [line.strip() for line in form.variables.splitlines() if line.strip()]
    options = {key: value for key, value in options.items() if value}
    try:
        plain = Submission(target, {}, "run")
    except RovingError as error:
        errors["target"], plain = str(error), None
    for key, value in options.items():
        try:
            Submission(target if plain else "local", {key: value}, "run")
        except RovingError as error:
            if plain or str(error) != errors["target"]:
                errors["variables" if key == "env" else key] = str(error)
    if plain and (name := options.get("name")) and is_going(plain.settings.target, name):
        errors["name"] = f"{name} is still going. Stop it, or choose another name."
    if replicas := form.replicas.strip():
        if re.fullmatch("[0-9]{1,9}", replicas) and 0 < int(replicas) <= MOST_REPLICAS:
            options["replicas"] = int(replicas)
        else:
            errors["replicas"] = f"This must be a whole number from 1 to {MOST_REPLICAS:,}."
    variables = dict(item.split("=", 1) for item in options.get("env", ()) if "=" in item)
    is_here = bool(plain and plain.backend.is_here)
    if problem := _problem_with(form.command, is_here, variables.get("PATH")):
        errors["command"] = problem
    if errors:
        raise Rejected(errors)
    try:
        return submit(_words(form.command), on=target, **options)
    except RovingError as error:
        raise Rejected({_field_of(error, options): str(error)}) from None


def _words(command: str) -> list[str]:
    """Split a command. One that was pasted may go on over several lines."""
    return shlex.split(command.replace("\\\n", " "))


def _problem_with(command: str, is_here: bool, search_path: str | None) -> str:
    try:
        words = _words(command)
    except ValueError as error:
        return f"This is not a whole command: {str(error).lower()}."
    if not words:
        return "Give a command, such as python train.py."
    if "\0" in command:
        return "A command cannot have a null in it."
    if re.match(r"\w+=", words[0]):
        return f"Put {words[0]} under Variables."
    if found := _SHELL_SYNTAX.search(_QUOTED.sub("_", command.strip())):
        syntax = "a second line" if found[0] == "\n" else found[0]
        return f"No shell reads this command, so {syntax} would not work. Use sh -c '...'."
    return problem_with(words[0], search_path) if is_here else ""


def _field_of(error: RovingError, options: Collection[str]) -> str:
    """Guess which field an engine's refusal is about, since the engine does not say."""
    if isinstance(error, Unreachable):
        return "target"
    for field, pattern in _FIELD_OF_A_LATE_ERROR.items():
        if field in ("command", "name", *options) and re.search(pattern, str(error)):
            return field
    return "target"


def _reworded(message: str) -> str:
    for old, new in _REWORDINGS.items():
        message = message.replace(old, new)
    return _RESTATEMENT.sub("This must be", message, count=1)
