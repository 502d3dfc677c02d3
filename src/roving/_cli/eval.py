"""`roving eval`"""

from typing import Annotated

from typer import Argument, Option

from roving._cli.output import JsonFlag, show_result, show_return, stray_output_to_stderr


def evaluate(
    run: Annotated[
        str,
        Argument(
            metavar="RUN_OR_CHECKPOINT",
            help="A run's name or folder, for its best policy; or one checkpoint file.",
        ),
    ],
    episodes: Annotated[str, Option(metavar="N", help="How many episodes to play.")] = "10",
    stochastic: Annotated[
        bool, Option("--stochastic", help="Sample actions instead of taking the best.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Measure the return of a trained policy."""
    from roving.rl._extra import needs_rl_extra

    with needs_rl_extra():
        from roving.rl import _evaluation

    with stray_output_to_stderr():
        saved, returns = _evaluation.evaluate(run, episodes=episodes, stochastic=stochastic)
    environment = saved.rules.environment
    summary = (
        f"Evaluation return: {show_return(returns.return_mean)} "
        f"(std {show_return(returns.return_std)}, {returns.episodes} episodes)\n"
        f"Range: {show_return(returns.return_min)} to {show_return(returns.return_max)}; "
        f"mean length {returns.length_mean:,.0f} steps\n"
        f"Policy: iteration {saved.iteration:,} on {environment}"
    )
    facts = {"environment": environment, "iteration": saved.iteration, **returns._asdict()}
    show_result(facts, summary, as_json=as_json)
