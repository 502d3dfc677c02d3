"""`roving train`"""

import shlex
from typing import Annotated

from typer import Argument, Option

from roving._cli.output import JsonFlag, say, show_result, show_return, stray_output_to_stderr
from roving._errors import UsageError


# Numbers arrive as text, to be read by the same rules as settings: 1e6 is a count.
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
    name: Annotated[
        str | None, Option(metavar="N", help="The run's name. By default, ALGO-ENV-seedS.")
    ] = None,
    out: Annotated[
        str | None, Option(metavar="DIR", help="The run folder. By default, runs/NAME.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Train a policy. The same command resumes."""
    from roving._cli.progress import progress
    from roving.rl._extra import needs_rl_extra

    with needs_rl_extra():
        from roving.rl._plan import make_plan
        from roving.rl._train import carry_out

    with stray_output_to_stderr():
        plan = make_plan(
            algorithm,
            env,
            dict(map(_key_and_value, assignments or [])),
            workers=workers,
            seed=seed,
            steps=steps,
            seconds=seconds,
            until=until,
            name=name,
            out=out,
            fresh=fresh,
        )
        with progress(plan.budget) as show:
            result = carry_out(plan, show)

    last = result.metrics[-1] if result.metrics else {}
    totals = {key: last.get(key, 0) for key in ("iteration", "steps", "episodes", "seconds")}
    say(f"Trained for {totals['steps']:,} steps in {totals['seconds']:,.1f} s.")
    lines = [
        f"Evaluation return: {show_return(result.return_mean)} "
        f"(std {show_return(result.return_std)}, {plan.settings.eval_episodes} episodes)",
        f"Files: {result.path}",
        f"Evaluate again: roving eval {shlex.quote(str(result.path))}",
    ]
    returns = {"return_mean": result.return_mean, "return_std": result.return_std}
    show_result({"path": str(result.path), **totals, **returns}, "\n".join(lines), as_json=as_json)


def _key_and_value(assignment: str) -> tuple[str, str]:
    key, equals, value = assignment.partition("=")
    if not equals:
        raise UsageError(f"--set {assignment} has no value. Write --set {assignment}=VALUE.")
    return key.strip(), value
