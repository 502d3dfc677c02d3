"""`roving train`"""

import os
import shlex
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from roving._cli import training
from roving._cli.launch import Launch, with_launch_options
from roving._cli.output import JsonFlag, show_result, show_return, stray_output_to_stderr
from roving._messages import counted, say
from roving._variables import BUNDLE

if TYPE_CHECKING:
    from roving.rl._training.plan import Plan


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
    seed: training.Seed = None,
    steps: training.Steps = None,
    seconds: training.Seconds = None,
    until: training.Until = None,
    assignments: training.Assignments = None,
    log_to: training.LogTo = None,
    fresh: training.Fresh = False,
    as_json: JsonFlag = False,
    *,
    launch: Launch,
) -> None:
    """Train a policy. The same command resumes.

    Unless you give a name, it is ALGO-ENV-seedS, or the file's name and -seedS.
    """
    from roving.rl._experiments import from_file, from_words

    flags = training.flags_given(
        log_to, workers=workers, seed=seed, steps=steps, seconds=seconds, until=until
    )
    changes = training.changes_in(assignments)
    if env is None:
        experiment = from_file(algorithm_or_file, flags, changes)
    else:
        experiment = from_words(algorithm_or_file, env, flags, changes)

    stem = experiment.name or f"{experiment.algorithm}-{env}-seed{seed or 0}"
    where = training.place(launch, stem)
    if isinstance(where, training.Here):
        plan = training.plan_of(experiment, fresh, where.name, where.out)
        return _train_here(plan, as_json, lambda: where.register(plan))
    training.refuse_before_sending(experiment, fresh, where)
    training.provide_for(experiment, where)
    return training.run_elsewhere(where, "train", experiment.words(), fresh, as_json)


def _train_here(plan: "Plan", as_json: bool, register: Callable[[], object]) -> None:
    from roving._cli.progress import progress
    from roving.rl._train import carry_out

    with stray_output_to_stderr(), progress(plan.budget) as show:
        result = carry_out(plan, show, on_start=register)
    summary = training.summary_of(
        str(result.path), result.metrics, result.return_mean, result.return_std
    )
    say(f"Trained for {summary['steps']:,} steps in {summary['seconds']:,.1f} s.")
    episodes = counted(plan.settings.eval_episodes, "episode")
    lines = [
        f"Evaluation return: {show_return(result.return_mean)} "
        f"(std {show_return(result.return_std)}, {episodes})",
    ]
    if BUNDLE not in os.environ:  # A job's paths mean nothing to the reader.
        lines += (
            f"Files: {result.path}",
            f"Evaluate again: roving eval {shlex.quote(summary['path'])}",
        )
    show_result(summary, "\n".join(lines), as_json=as_json)
