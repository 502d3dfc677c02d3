"""`submit`, and the choice between a command's submission and a group's."""

import contextlib
import os
import shlex
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Unpack

from roving._config.keywords import LaunchOptions
from roving._errors import RovingError, UsageError
from roving._messages import notice
from roving._runs import call
from roving._runs.run import Run
from roving._runs.submission import Submission, stem_of

_Roles = str | os.PathLike[str] | Mapping[str, Any]
_OF_GROUPS = {"replicas", "roles", "restarts"}
_FILES_OF_ROLES = ".yaml", ".yml", ".toml", ".json"


def submit(
    what: Callable[[], object] | Sequence[str] | _Roles,
    /,
    *,
    on: str | None = None,
    **options: Unpack[LaunchOptions],
) -> Run:
    """Start a function, a command or a group of roles as a run, and return at once.

    Args:
        what: A function that takes no arguments (see `functools.partial`); a command, as a list
            or as text; or a group, as the path or the table of a roles file or Kubeflow manifest.
        on: The backend or target. By default, the one that the settings choose.
        **options: The launch options of `roving run`. `replicas` or `roles` makes a group.

    Returns:
        The run. Its `result` waits for the end.

    Raises:
        UsageError: An option is wrong, or cannot be honoured on that target.
        RovingError: The engine refused the job, or could not be reached.

    Example:
        run = roving.submit(["python", "train.py"], on="slurm", gpu=1, time="2h")
        run.result()
    """
    given: dict[str, Any] = {
        key: value for key, value in options.items() if value is not None or key not in _OF_GROUPS
    }
    if callable(what):
        if keys := given.keys() & _OF_GROUPS:
            raise UsageError(
                f"{min(keys)} needs a command. For a function, submit `Ring(...).run`."
            )
        submission = Submission(on, given, getattr(what, "__name__", "function"))
        if submission.settings.discard and submission.entry.is_only_in_job:
            raise UsageError("discard would lose the function's value, which is one of its files.")
        command, files = submission.python(call.__name__), {call.FILE: call.pack(what)}
    else:
        given |= {"on": on} if on else {}
        words, source = ([], what) if _describes_roles(what) else (_command(what), None)
        submission, command, files = arrange(words, source, given)
    run = submission.launch(command, files)
    entry = run._tracker.entry
    if entry.job and entry.needs_fetch and not options.get("detach"):
        threading.Thread(target=_attend, args=(run,), name="roving-run", daemon=True).start()
    return run


def arrange(
    command: list[str], source: Any, options: Mapping[str, Any]
) -> tuple[Submission, list[str], dict[str, bytes]]:
    """Return the submission, its driver's command, and that command's files.

    `source` describes a group's roles, or is None.
    """
    given = dict(options)
    sources = [] if source is None else [source]
    if "replicas" in given:
        sources.append({"roles": {"worker": {"replicas": given.pop("replicas")}}})
    if "roles" in given:
        sources.append({"roles": given.pop("roles")})
    if len(sources) > 1:
        raise UsageError("Roles say how many replicas each has. Give a file or replicas, not both.")
    if not sources:
        if "restarts" in given:
            raise UsageError("restarts is for a group. Add --replicas N, or use --requeue.")
        return Submission(given.pop("on", None), given, stem_of(command)), command, {}
    from roving._groups.reading import read
    from roving._groups.submission import GroupSubmission

    described = read(sources[0], given | ({"command": command} if command else {}))
    for text in described.notices:
        notice(text)
    submission = GroupSubmission.ready(described.group, described.options)
    return submission, *submission.command_and_files()


def _describes_roles(what: object) -> bool:
    if not isinstance(what, str | os.PathLike):
        return isinstance(what, Mapping)
    path = os.fspath(what)
    # With a space in it, it may be a command whose last word is a file.
    return path.lower().endswith(_FILES_OF_ROLES) and (" " not in path or os.path.isfile(path))


def _command(what: Any) -> list[str]:
    try:
        return shlex.split(what) if isinstance(what, str) else [*map(os.fspath, what)]
    except (TypeError, ValueError) as error:
        raise UsageError(f"{what!r} is neither a function nor a command: {error}.") from None


def _attend(run: Run) -> None:
    """Bring a run's files home as it ends, even if no one asks for its result."""
    with contextlib.suppress(RovingError):
        run._tracker.wait()
