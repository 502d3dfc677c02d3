"""The verbs that look at what training has produced: `eval`, `plot` and `export`."""

from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from roving._cli.launch import key_and_value
from roving._cli.output import JsonFlag, show_result, stray_output_to_stderr, table
from roving._errors import UsageError, require_extra
from roving._messages import counted, show_return

if TYPE_CHECKING:
    from roving.rl._collect.evaluation import Returns
    from roving.rl._league.matches import Match
    from roving.rl._train import Result

PolicyArgument = Annotated[
    str,
    Argument(
        metavar="RUN_OR_CHECKPOINT",
        help="A run's name or folder, for its best policy; or one checkpoint file.",
    ),
]


def evaluate(
    run: PolicyArgument,
    against: Annotated[
        str | None,
        Option(
            metavar="OPPONENT",
            help="Play a match against random, human, a run or module:function, from each side.",
        ),
    ] = None,
    opening_moves: Annotated[
        str | None,
        Option(
            metavar="N", help="Random moves that open a game. By default 2 against a run, or 0."
        ),
    ] = None,
    episodes: Annotated[
        str | None,
        Option(
            metavar="N",
            help="By default, as many as the run reported on, and at least 10; or 100 games.",
        ),
    ] = None,
    seed: Annotated[
        str, Option(metavar="S", help="Decides the episodes. A training's report uses 0.")
    ] = "0",
    assignments: Annotated[
        list[str] | None,
        Option("--set", metavar="KEY=VALUE", help="Change the environment, as in env_args.g=3.7."),
    ] = None,
    stochastic: Annotated[
        bool, Option("--stochastic", help="Sample actions instead of taking the best.")
    ] = False,
    watch: Annotated[bool, Option("--watch", help="Show the episodes in a window.")] = False,
    video: Annotated[
        str | None, Option(metavar="FILE", help="Film the first episode, as .mp4 or .gif.")
    ] = None,
    video_seconds: Annotated[
        str | None, Option(metavar="S", help="Film this long, over as many episodes as it takes.")
    ] = None,
    video_width: Annotated[
        str | None, Option(metavar="PIXELS", help="By default, the environment's own.")
    ] = None,
    anyway: Annotated[
        bool, Option("--anyway", help="Play an environment that has changed since the training.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Measure the return of a trained policy or play a match, and watch or film it.

    --set takes env, env_args, wrappers, episode_steps and info_keys, but the spaces must stay the
    same. --stochastic gives Box actions the noise that was learnt, or else 0.01 of their scale.
    --json prints the environment, the iteration, and the fields of rl.Returns or rl.Match.

    Returns are measured first, and the same episodes are then drawn in real time, at up to 20
    frames a second in a GIF and 40 in an MP4. Escape closes the window. MuJoCo draws with the
    library that MUJOCO_GL names, or else the first of egl, osmesa and glfw that works.
    """
    for option, value in (("--video-seconds", video_seconds), ("--video-width", video_width)):
        if value is not None and video is None:
            raise UsageError(f"{option} needs a file to write. Add --video policy.mp4.")
    from roving.rl._evaluate import evaluate_run, rival_for
    from roving.rl._league.matches import Match

    changes = dict(key_and_value("--set", text) for text in assignments or [])
    how: dict[str, Any] = {"episodes": episodes, "stochastic": stochastic, "anyway": anyway}
    with stray_output_to_stderr():
        rival, display = rival_for(run, against, opening_moves), None
        if watch or video is not None:
            from roving.rl._viz.showing import Display, Video

            film = None if video is None else Video.parse(video, video_width, video_seconds)
            display = Display(run, rival, film, watch)
        saved, returns = evaluate_run(run, seed=seed, changes=changes, rival=rival, **how)
        if display:
            count = returns.games if isinstance(returns, Match) else returns.episodes
            display.show(saved, count, seed, stochastic)
    environment = saved.env_spec.environment
    facts: dict[str, Any] = {"environment": environment, "iteration": saved.iteration}
    if isinstance(returns, Match):
        assert rival
        summary = show_match(returns, rival.name)
        facts |= {"against": against or rival.name, **returns._asdict()}
        facts["sides"] = {name: each._asdict() for name, each in returns.sides.items()}
        if not returns.games:  # JSON has no NaN.
            facts |= {"points": None, "length_mean": None, "return_mean": None}
    else:
        summary = (
            f"{show_evaluation(returns)}\n"
            f"Range: {show_return(returns.return_min)} to {show_return(returns.return_max)}; "
            f"mean length {returns.length_mean:,.0f} steps"
        )
        facts |= returns._asdict()
    summary += f"\nPolicy: iteration {saved.iteration:,} on {environment}"
    if video is not None:
        summary, facts["video"] = f"{summary}\nVideo: {video}", video
    show_result(facts, summary, as_json=as_json)


def show_evaluation(returns: "Result | Returns") -> str:
    """Format a mean return with its standard error, and below it any means of the info."""
    error = "" if returns.return_stderr is None else f" ± {show_return(returns.return_stderr)}"
    spread = f"std {show_return(returns.return_std)}, {counted(returns.episodes, 'episode')}"
    lines = [f"Evaluation return: {show_return(returns.return_mean)}{error} ({spread})"]
    lines += (f"Mean {key}: {show_return(mean)}" for key, mean in returns.info.items())
    lines += (f"Return of {name}: {show_return(mean)}" for name, mean in returns.policies.items())
    return "\n".join(lines)


def show_match(match: "Match", opponent: str) -> str:
    """Format a policy's points with their standard error, and below them its results by side."""
    if not match.games:
        return "No game was finished."
    error = "" if match.points_stderr is None else f" ± {match.points_stderr:.3f}"
    rows = [
        [name, *(f"{count:,}" for count in each[:4]), f"{each.points:.3f}"]
        for name, each in {**match.sides, "both": match}.items()
    ]
    # Where each game is worth the same, the return says no more than the points.
    has_stakes = abs(match.return_mean - (2 * match.points - 1)) > 1e-9
    stakes = f"; mean return {show_return(match.return_mean)}" if has_stakes else ""
    return (
        f"The policy's points against {opponent}: {match.points:.3f}{error}{stakes}\n"
        f"{table(['As', 'Games', 'Wins', 'Draws', 'Losses', 'Points'], rows)}"
    )


def plot(
    runs: Annotated[
        list[str],
        Argument(metavar="RUN...", help="Runs, sweeps or folders of runs.", show_default=False),
    ],
    metric: Annotated[
        str | None, Option(metavar="KEY", help="By default, the evaluation return or the rating.")
    ] = None,
    x: Annotated[
        str | None, Option("--x", metavar="KEY", help="By default, steps. Try seconds.")
    ] = None,
    title: Annotated[
        str | None, Option(metavar="TEXT", help="By default, the environment.")
    ] = None,
    out: Annotated[
        str, Option("--to", "--out", metavar="FILE", help="A .png, .svg or .pdf file.")
    ] = "plot.png",
    as_json: JsonFlag = False,
) -> None:
    """Draw learning curves, with a band over seeds."""
    from roving.rl._viz import out_path, plot

    path, chart = out_path("--to", out, plot.SUFFIXES), plot.chart(runs, metric, x)
    plot.render(chart, title, path)
    curves = [
        {"environment": curve.environment or None, "label": curve.label, "runs": len(curve.seeds)}
        for curve in chart.curves
    ]
    facts = {"path": str(path), "metric": chart.metric, "x": chart.x, "curves": curves}
    show_result(facts, f"Drew {chart.metric} against {chart.x} in {path}", as_json=as_json)


def export(
    run: PolicyArgument,
    out: Annotated[
        str, Option("--to", "--out", metavar="FILE.onnx", help="The file to write.")
    ] = "policy.onnx",
    as_json: JsonFlag = False,
) -> None:
    """Write a trained policy as an ONNX model.

    The model has opset 17, and is written only if onnxruntime gives the policy's own actions.

    The model maps a batch of `observation` to `action`. A Dict or a Tuple has an input for each
    leaf, such as `observation.arm.0`. A policy with an action mask also takes `action_mask`. One
    with an LSTM takes `memory`, which is zeros at an episode's start, and gives `next_memory`.
    """
    require_extra("onnx", "onnx", "onnxruntime")
    from roving.rl._viz.export import CHECKED_OBSERVATIONS, write_model

    path, saved, inputs, output = write_model(run, out)
    environment = saved.env_spec.environment
    lines = [f"Wrote {path}: the policy of iteration {saved.iteration:,} on {environment}"]
    for kind, port in (*(("Input", port) for port in inputs), ("Output", output)):
        shape = ", ".join(map(str, ("batch", *port.shape)))
        lines.append(f"{kind}: {port.name}, {port.dtype} [{shape}]")
    lines.append(f"Checked with onnxruntime on {CHECKED_OBSERVATIONS} observations.")
    facts = {
        "path": str(path),
        "environment": environment,
        "iteration": saved.iteration,
        "inputs": [port._asdict() for port in inputs],
        "output": output._asdict(),
    }
    show_result(facts, "\n".join(lines), as_json=as_json)
