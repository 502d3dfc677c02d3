"""`submit` and `submit_all`, and the choice between a command's submission and a group's."""

import contextlib
import os
import re
import shlex
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar, Unpack

from roving._config.keywords import LaunchOptions
from roving._config.parsing import parse
from roving._config.schema import Count
from roving._errors import RovingError, UsageError
from roving._messages import notice
from roving._runs import call
from roving._runs.launching import ArraySubmission, launch
from roving._runs.run import Run
from roving._runs.submission import Submission, stem_of

_Item = TypeVar("_Item")
_S = TypeVar("_S", bound=Submission)
_Roles = str | os.PathLike[str] | Mapping[str, Any]
_OF_GROUPS = {"replicas", "roles", "restarts"}
_FILES_OF_ROLES = ".yaml", ".yml", ".toml", ".json"
_AWAITS_PEERS = re.compile(r"(uv run |poetry run |\S*/)?torchrun .*--nnodes[= ](?!1\b)")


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
            `after` is a run, the name of a run, array or sweep, or a list of those.

    Returns:
        The run. Its `result` waits for the end. A function's value comes back as a pickle in the
        run folder.

    Raises:
        UsageError: An option is wrong, or cannot be honoured on that target.
        RovingError: The engine refused the job, or could not be reached.

    Example:
        run = roving.submit(["python", "train.py"], on="slurm", gpu=1, time="2h")
        run.result()
    """
    given = _given(options)
    if callable(what):
        submission = _for_function(Submission, what, on, given)
        command, files = submission.python(call.__name__), {call.FILE: call.pack(what)}
    else:
        given |= {"on": on} if on else {}
        words, source = ([], what) if _describes_roles(what) else (_command(what), None)
        submission, command, files = arrange(words, source, given)
    run = launch(submission, command, files)
    _attend([run], options)
    return run


def submit_all(
    function: Callable[[_Item], object],
    items: Iterable[_Item],
    /,
    *,
    on: str | None = None,
    parallel: int | None = None,
    **options: Unpack[LaunchOptions],
) -> list[Run]:
    """Start a run of `function(item)` for each item, and return at once.

    The runs share one snapshot of the code. On a batch scheduler they are one job array, or several
    if the site limits its size. The run for item N is `NAME-N`, in the folder `runs/NAME/N`.

    Args:
        function: A function of one argument.
        items: Its arguments.
        on: The backend or target. By default, the one that the settings choose.
        parallel: The most runs at once. By default, as many as fit, and 32 on Kubernetes.
        **options: The launch options of `roving run`, which apply to each run. Each has one CPU
            unless you give `cpu`.

    Returns:
        The runs, in the order of the items.

    Raises:
        UsageError: An option is wrong or cannot be honoured on that target, or the folder
            `runs/NAME` is not empty.
        RovingError: The engine refused the jobs, or could not be reached.

    Example:
        runs = roving.submit_all(train, range(100), on="slurm", gpu=1, parallel=20)
        scores = [run.result() for run in runs]
    """
    if not callable(function):
        raise UsageError(f"{function!r} is not a function. For a command, use `roving sweep`.")
    if parallel is not None:
        parallel = parse("parallel", parallel, Count)
    submission = _for_function(ArraySubmission, function, on, _given(options))
    runs = submission.launch(function, items, parallel)
    _attend(runs, options)
    return runs


def _given(options: Mapping[str, Any]) -> dict[str, Any]:
    """Leave out the options of a group that are None."""
    return {k: value for k, value in options.items() if value is not None or k not in _OF_GROUPS}


def _for_function(kind: type[_S], function: object, on: str | None, given: dict[str, Any]) -> _S:
    """Make a function's submission, and refuse the options that only a command can have."""
    if keys := given.keys() & _OF_GROUPS:
        raise UsageError(f"{min(keys)} needs a command. For a function, submit `Ring(...).run`.")
    submission = kind(on, given, getattr(function, "__name__", "function"))
    if submission.settings.discard and submission.entry.is_only_in_job:
        raise UsageError("discard would lose the function's value, which is one of its files.")
    return submission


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
        single = Submission(given.pop("on", None), given, stem_of(command))
        if (nodes := single.settings.nodes) > 1 and _AWAITS_PEERS.match(" ".join(command)):
            raise UsageError(
                "The command starts on only one of its nodes, so torchrun would wait for the "
                f"others in vain. Add --replicas {nodes}, which starts it on each."
            )
        return single, command, {}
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


def _attend(runs: Sequence[Run], options: Mapping[str, Any]) -> None:
    """Bring runs' files home as they end, even if no one asks for their results."""

    def wait() -> None:
        for run in away:
            with contextlib.suppress(RovingError):
                run._tracker.wait()

    away = [run for run in runs if run._tracker.entry.needs_fetch]
    if away and not options.get("detach"):
        threading.Thread(target=wait, name="roving-run", daemon=True).start()
