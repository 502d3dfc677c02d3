"""`roving train`"""

import os
import shlex
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from roving._cli.attach import attach
from roving._cli.launch import Launch, is_inside_a_run, key_and_value, with_launch_options
from roving._cli.output import JsonFlag, say, show_result, show_return, stray_output_to_stderr
from roving._errors import MissingExtra
from roving._variables import PARCEL, POINT, RUN_DIR

if TYPE_CHECKING:
    from roving._runs.submission import Submission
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
    algorithm: Annotated[str, Argument(metavar="ALGO", help="ars or es.")],
    env: Annotated[str, Argument(metavar="ENV", help="A Gymnasium id, or module:Id.")],
    workers: Annotated[str | None, Option(metavar="N", help="By default, one a CPU.")] = None,
    seed: Annotated[str, Option(metavar="S", help="Decides the whole run.")] = "0",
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
    fresh: Annotated[bool, Option("--fresh", help="Replace the run in the folder.")] = False,
    as_json: JsonFlag = False,
    *,
    launch: Launch,
) -> None:
    """Train a policy. The same command resumes. Its name is ALGO-ENV-seedS, unless you give one."""
    from roving._runs.submission import Submission

    given = {"workers": workers, "seed": seed, "steps": steps, "seconds": seconds, "until": until}
    settings = dict(key_and_value("--set", text) for text in assignments or [])

    def plan(name: str | None, out: str | None) -> "Plan":
        from roving.rl._extra import needs_rl_extra

        with needs_rl_extra(), stray_output_to_stderr():
            from roving.rl._plan import make_plan

            return make_plan(algorithm, env, settings, **given, name=name, out=out, fresh=fresh)

    if is_inside_a_run() and launch.keys() <= {"name", "out"}:
        own_folder = os.environ[RUN_DIR] if POINT in os.environ and not launch else None
        return _train_here(plan(launch.get("name"), launch.get("out", own_folder)), as_json)
    stem = f"{algorithm}-{env}-seed{seed}"
    submission = Submission(launch.pop("on", None), launch, stem, resumes=True)
    if submission.backend.is_here and not _NEED_A_KEEPER & submission.settings.changed().keys():
        usual = submission.settings.volume and submission.entry.local
        here = plan(submission.settings.name or None, usual or submission.settings.out or None)
        return _train_here(here, as_json, lambda: submission.adopt(here.name, here.path))
    try:
        if ":" not in env:  # The user's own environment may need what only the image has.
            plan(submission.name, submission.entry.folder)
    except MissingExtra:
        if not submission.backend.isolated:
            raise
    words = [f"--{key}={value}" for key, value in given.items() if value is not None]
    words += [f"--set={text}" for text in assignments or []] + ["--fresh"] * fresh
    words += [f"--name={submission.name}", f"--out={submission.entry.folder}"]
    return _train_elsewhere(submission, [*words, "--", algorithm, env], as_json)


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

    submission.extras.add("rl")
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
