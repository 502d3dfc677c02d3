"""`roving train`"""

import os
import re
import shlex
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from roving._cli.attach import attach
from roving._cli.launch import Launch, is_inside_a_run, key_and_value, with_launch_options
from roving._cli.output import JsonFlag, say, show_result, show_return, stray_output_to_stderr
from roving._errors import MissingExtra, UsageError
from roving._variables import PARCEL, POINT, RUN_DIR

if TYPE_CHECKING:
    from roving._runs.submission import Submission
    from roving.rl._experiments import Experiment
    from roving.rl._plan import Plan

_TOTALS = "iteration", "steps", "episodes", "seconds"
# What a driver cannot do for itself.
_NEED_A_KEEPER = {
    "cpu",
    "gpu",
    "memory",
    "time",
    "requeue",
    "mirror",
    "detach",
    "dry_run",
    "up",
    "down",
}


# Numbers arrive as text, to be read by the same rules as settings: 1e6 is a count.
@with_launch_options
def train(
    algorithm_or_file: Annotated[
        str,
        Argument(
            metavar="ALGO|FILE",
            help="ars, es, pgpe, ppo, impala, appo or apex; or an experiment file.",
        ),
    ],
    env: Annotated[
        str | None,
        Argument(
            metavar="ENV", help="After ALGO: a Gymnasium id, or module:Id.", show_default=False
        ),
    ] = None,
    workers: Annotated[str | None, Option(metavar="N", help="By default, one a CPU.")] = None,
    seed: Annotated[
        str | None, Option(metavar="S", help="Decides the whole run. By default, 0.")
    ] = None,
    steps: Annotated[
        str | None, Option(metavar="N", help="End after this many environment steps.")
    ] = None,
    seconds: Annotated[
        str | None, Option(metavar="S", help="End after this much training time.")
    ] = None,
    until: Annotated[
        str | None, Option(metavar="RETURN", help="End when an evaluation reaches this return.")
    ] = None,
    assignments: Annotated[
        list[str] | None,
        Option("--set", metavar="KEY=VALUE", help="Change a setting, as in hidden=256,256."),
    ] = None,
    log_to: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="Send metrics to tensorboard or wandb too. Repeatable."),
    ] = None,
    fresh: Annotated[bool, Option("--fresh", help="Replace the run in the folder.")] = False,
    as_json: JsonFlag = False,
    *,
    launch: Launch,
) -> None:
    """Train a policy. The same command resumes.

    Unless you give a name, it is ALGO-ENV-seedS, or the file's name and -seedS.
    """
    from roving._runs.submission import Submission
    from roving.rl._experiments import from_file, from_words

    given = {"workers": workers, "seed": seed, "steps": steps, "seconds": seconds, "until": until}
    given["log_to"] = ",".join(log_to) if log_to else None
    flags = {key: value for key, value in given.items() if value is not None}
    changes = dict(key_and_value("--set", text) for text in assignments or [])
    if env is None:
        experiment = from_file(algorithm_or_file, flags, changes)
    else:
        experiment = from_words(algorithm_or_file, env, flags, changes)
    plan = partial(_plan, experiment, fresh)

    if is_inside_a_run() and launch.keys() <= {"name", "out"}:
        own_folder = os.environ[RUN_DIR] if POINT in os.environ and not launch else None
        return _train_here(plan(launch.get("name"), launch.get("out", own_folder)), as_json)
    stem = experiment.name or f"{experiment.algorithm}-{env}-seed{seed or 0}"
    submission = Submission(launch.pop("on", None), launch, stem, resumes=True)
    if submission.backend.is_here and not _NEED_A_KEEPER & submission.settings.changed().keys():
        usual = submission.settings.volume and submission.entry.local
        here = plan(submission.settings.name or None, usual or submission.settings.out or None)
        return _train_here(here, as_json, lambda: submission.adopt(here.name, here.path))
    _refuse_before_sending(experiment, fresh, submission)
    _provide_for(experiment, submission)
    words = [f"--name={submission.name}", f"--out={submission.entry.folder}"] + ["--fresh"] * fresh
    return _train_elsewhere(submission, [*words, *experiment.words()], as_json)


def _plan(experiment: "Experiment", fresh: bool, name: str | None, out: str | None) -> "Plan":
    from roving.rl._extra import needs_rl_extra

    with needs_rl_extra(), stray_output_to_stderr():
        from roving.rl._parsing import SettingError
        from roving.rl._planning import make_plan

        name = name or (None if out else experiment.name)
        what = experiment.algorithm, experiment.env, experiment.settings
        try:
            return make_plan(*what, **experiment.options, name=name, out=out, fresh=fresh)
        except SettingError as error:
            if experiment.origins:
                raise experiment.origins.blame(error.key, error) from None
            raise


def _refuse_before_sending(experiment: "Experiment", fresh: bool, submission: "Submission") -> None:
    """Whatever can be judged here. The user's own code may need what only the image has."""
    settings, is_isolated = dict(experiment.settings), submission.backend.isolated
    if ":" in experiment.env or re.search(r"\w:\w", str(settings.get("wrappers"))):
        return
    if is_isolated and (submission.settings.volume or not submission.settings.ship):
        settings.pop("init_from", None)  # It may be on the volume, or in the image.
    try:
        _plan(
            replace(experiment, settings=settings), fresh, submission.name, submission.entry.folder
        )
    except MissingExtra:
        if not is_isolated:
            raise


def _provide_for(experiment: "Experiment", submission: "Submission") -> None:
    """See that the job has the packages and the file that the settings call for."""
    from roving._runs.folder import RUNS

    sinks = str(experiment.settings.get("log_to")).lower()
    submission.extras |= {"rl", *(name for name in ("tensorboard", "wandb") if name in sinks)}
    if experiment.algorithm in ("ppo", "impala", "appo", "apex"):
        submission.extras.add("learn")
    if experiment.env.rpartition(":")[2].startswith("ALE/"):
        submission.extras.add("atari")
    start = str(experiment.settings.get("init_from") or "")
    if start.lower().endswith((".h5", ".hdf5")):
        submission.extras.add("hdf5")
    settings = submission.settings
    if not start or submission.backend.is_here or not settings.ship:
        return
    # A path that is not here may well be on the job's volume.
    for path in filter(os.path.exists, (start, os.path.join(RUNS, start))):
        if not (os.path.isabs(path) or os.path.relpath(path).startswith("..")):
            # Snapshots and runs are often ignored.
            submission.backend.settings = settings._replace(include=(*settings.include, path))
        elif not submission.backend.isolated:
            experiment.settings["init_from"] = os.path.abspath(path)  # The job starts elsewhere.
        elif not settings.volume:
            raise UsageError(
                f"The job will not have {path}, which init_from names. Copy it into the working "
                "folder and give its relative path, or put it on a volume."
            )
        break


def _train_here(plan: "Plan", as_json: bool, register: Callable[[], object] = lambda: None) -> None:
    from roving._cli.progress import progress
    from roving.rl._train import carry_out

    with stray_output_to_stderr(), progress(plan.budget) as show:
        result = carry_out(plan, show, on_start=register)
    summary = _summary(str(result.path), result.metrics, result.return_mean, result.return_std)
    say(f"Trained for {summary['steps']:,} steps in {summary['seconds']:,.1f} s.")
    lines = [
        f"Evaluation return: {show_return(result.return_mean)} "
        f"(std {show_return(result.return_std)}, {plan.settings.eval_episodes} episodes)",
    ]
    if PARCEL not in os.environ:  # A job's paths mean nothing to the reader.
        lines += (
            f"Files: {result.path}",
            f"Evaluate again: roving eval {shlex.quote(summary['path'])}",
        )
    show_result(summary, "\n".join(lines), as_json=as_json)


def _train_elsewhere(submission: "Submission", arguments: list[str], as_json: bool) -> None:
    from roving._runs import outputs
    from roving._runs.record import read_record

    run = submission.launch(submission.python("roving", "train", *arguments))
    if submission.settings.dry_run:
        return
    if submission.settings.detach:
        show_result(
            {"name": run.name, "folder": submission.entry.folder}, run.name, as_json=as_json
        )
        return
    if status := attach(run, results_to=2 if as_json else 1):
        sys.exit(status if status == 2 else 1)
    if not run._entry.is_local:
        say(f"Get its files with `roving fetch {run.name}`.")
    if as_json:
        with outputs.reading(run._entry, run._launcher, "run.json") as path:
            result = getattr(read_record(path.parent), "result", None) or {}
        returns = result.get("return_mean"), result.get("return_std")
        show_result(_summary(run._summary().folder, run.metrics(), *returns), "", as_json=True)


def _summary(path: str, metrics: list[dict[str, Any]], mean: object, std: object) -> dict[str, Any]:
    totals = {key: metrics[-1].get(key, 0) if metrics else 0 for key in _TOTALS}
    return {"path": path, **totals, "return_mean": mean, "return_std": std}
