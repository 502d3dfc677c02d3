"""`roving sweep`: running a command once for each set of parameters."""

import os
import sys
from typing import Annotated

from typer import Argument, Option

from roving._cli.launch import Launch, with_launch_options
from roving._cli.output import JsonFlag, show_result
from roving._cli.sweep_table import show_table
from roving._cli.training import extras_for
from roving._errors import RovingError, Stopped
from roving._messages import counted, notice, say
from roving._runs.controller import CannotControl
from roving._sweeps import handover, points, progress, results
from roving._sweeps.plan import Plan
from roving._sweeps.population import Population
from roving._sweeps.search import Search
from roving._sweeps.sweep import Sweep

_DETACHED = "_ROVING_IS_THE_DETACHED_SWEEP"


@with_launch_options
def sweep(
    command: Annotated[
        list[str] | None, Argument(metavar="[--] COMMAND...", show_default=False)
    ] = None,
    grid: Annotated[
        list[str] | None,
        Option(
            metavar="KEY=A,B,C",
            help="A parameter's values: a list, in which a value with a comma is quoted; a range "
            "such as 0..9, with both ends; or uniform(A,B), loguniform(A,B) or randint(A,B). "
            "Repeatable.",
        ),
    ] = None,
    file: Annotated[
        str | None,
        Option(
            "--from",
            metavar="FILE",
            help="A list of points, or a grid, in CSV, TSV, JSON, JSON Lines, TOML or YAML.",
        ),
    ] = None,
    samples: Annotated[
        int | None,
        Option(
            metavar="N",
            min=1,
            help="Draw this many points. The draws are the same each time, and a larger N only "
            "adds to them.",
        ),
    ] = None,
    parallel: Annotated[
        int | None,
        Option(
            metavar="N",
            min=1,
            help="The most runs at once. By default it is as many as fit, 32 on Kubernetes, and "
            "all on Slurm. A search has 32 on Slurm, and tpe at most a quarter of its runs.",
        ),
    ] = None,
    metric: Annotated[
        str | None,
        Option(
            metavar="KEY",
            help="Rank by its last value, the highest first. By default it is rating, return_mean "
            "or fitness. A training's are those of its best policy.",
        ),
    ] = None,
    lowest: Annotated[bool, Option("--lowest", help="Rank the lowest first.")] = False,
    over: Annotated[
        list[str] | None,
        Option(
            metavar="KEY",
            help="Rank by the mean over this parameter, and write groups.csv. A mean that lacks "
            "one of its runs comes last. Repeatable.",
        ),
    ] = None,
    search: Annotated[
        str | None,
        Option(
            metavar="tpe",
            help="Choose each point by the results so far. The first third, or at most 10, are "
            "random.",
        ),
    ] = None,
    scheduler: Annotated[
        str | None,
        Option(
            metavar="asha|pbt", help="Prune poor runs, or replace them with copies of good ones."
        ),
    ] = None,
    grace: Annotated[
        float | None,
        Option(
            metavar="STEPS",
            help="When asha first judges a run; by default, a ninth of the way. It judges again "
            "each time the steps triple, until nine tenths of the way.",
        ),
    ] = None,
    step_key: Annotated[
        str | None,
        Option(
            metavar="KEY",
            help="What asha counts. By default it is the first of steps, step, epoch and iteration "
            "that a run logs, or else its reports. If step starts again in each epoch, it is "
            "epoch.",
        ),
    ] = None,
    interval: Annotated[
        float | None,
        Option(metavar="STEPS", help="A round of pbt. By default, a fifth of the training."),
    ] = None,
    as_json: JsonFlag = False,
    *,
    launch: Launch,
) -> None:
    """Run a command once for each set of parameters. The same command resumes.

    {KEY} is filled in within each word of the command and each -e value, exactly as you wrote it.
    ROVING_POINT has a run's parameters as JSON. A sweep can have 10,000 runs. Each has local
    workers, and one CPU unless --cpu says more.

    The runs are NAME-0, NAME-1 and so on, in folders such as runs/NAME/lr=1e-3,seed=0. The table
    has six metrics, and results.csv has them all. Finished runs are ranked before the others. The
    exit status is 1 if a run failed or was stopped, but not if it was pruned or replaced.

    Another command, -e value or way of searching makes another sweep, which needs another name.
    The value of a --secret does not count.
    """

    keys = [key for text in over or [] for key in text.split(",")]
    plan = Plan(
        command or [],
        points.read(grid or [], file),
        samples,
        results.Ranking(metric, lowest, keys),
        search=search,
        scheduler=scheduler,
        grace=grace,
        step_key=step_key,
        interval=interval,
        parallel=parallel,
    )
    if is_detached_one := os.environ.pop(_DETACHED, ""):
        launch["detach"] = False
    kind = Population if scheduler == "pbt" else Search if plan.is_adaptive else Sweep
    found = kind(plan, launch.pop("on", None), launch)
    settings = found.submission.settings
    if not found.submission.backend.is_here:
        commands = (points.fill_all(plan.command, point) for point in plan.points)
        found.submission.extras |= extras_for(commands, bool(settings.gpu))
    if settings.dry_run:
        return print(found.render())
    if is_detached_one:  # The command that started it returns once the folder is taken.
        found.submission.pack(plan.command)
    elif settings.detach:
        return _detach(found, as_json)
    if is_detached_one or not (ranked := _follow_controller(found)):
        with found.taken():
            _see_through(found)
            ranked = found.tabulate()
        found.submission.release()
    show_table(ranked, {"name": found.name, "csv": str(found.folder / results.FILE)}, as_json)
    say(f"All of its metrics are in {found.folder / results.FILE}.")
    if unfinished := ranked.unfinished:
        raise RovingError(
            f"{len(unfinished)} of {counted(len(ranked.rows), 'run')} did not finish, and the same "
            f"command redoes only those. See `roving logs {unfinished[0]}`."
        )
    return None


def _see_through(found: Sweep) -> None:
    try:
        found.start()
        found.see_through()
    except Stopped:
        advice = "The same command takes the sweep up again."
        if found.submission.backend.is_here:
            found.stop()
            raise RovingError(f"The runs of {found.name} have stopped. {advice}") from None
        raise RovingError(
            f"The runs that were submitted go on, until `roving stop {found.name}`. {advice} "
            "With --detach, it goes on without this terminal."
        ) from None


def _follow_controller(found: Sweep) -> results.Table | None:
    """If a controller has the sweep, wait for its end and return the table."""

    request = handover.request_of(found)
    if not (live := handover.take_up(found, request)):
        return None
    assert live.entry.request
    try:
        if live.entry.request.points != request.points:
            handover.hand_over(found, request)
        elif live.entry.request.options != request.options:
            notice(
                f"{live.name} keeps the options that it began with. Add --detach to change them."
            )
        # Another terminal may give it a new controller meanwhile.
        while live := handover.take_up(found, request):
            say(f"Following {live.name} on {live.entry.target}.")
            handover.follow(live)
    except CannotControl as error:
        notice(f"{found.name} cannot have a new controller, so this command takes over. {error}")
        return None
    except Stopped:
        raise RovingError(f"{found.name} goes on, until `roving stop {found.name}`.") from None
    with found.held():
        ranked = progress.table(found.folder, None if found.plan.is_adaptive else found.folders)
        results.write(ranked, found.folder)
    return ranked


def _detach(found: Sweep, as_json: bool) -> None:
    """Leave a sweep to its cluster. If that cannot see it through, a copy of this command does."""

    runs, is_handed_over = found.submission, False
    request = handover.request_of(found)
    if not found.plan.is_adaptive and runs.can_be_queued():
        handover.take_up(found, request)
        with found.taken():
            is_handed_over = found.hand_to_engine()
    elif not runs.backend.is_here:
        try:
            if not ((live := handover.take_up(found, request)) and live.entry.request == request):
                live = handover.hand_over(found, request)
            where = f"{live.name} on {live.entry.target}"
            say(f"{where} starts its runs, so this machine may be turned off.")
            is_handed_over = True
        except CannotControl as error:
            notice(
                f"{runs.settings.target} cannot see {found.name} through by itself, so this "
                f"machine must stay on. {error}"
            )
    if is_handed_over:
        say("The same command without --detach waits for them, and makes the table.")
    else:
        log = found.leave_to([sys.executable, "-m", "roving", *sys.argv[1:]], {_DETACHED: "1"})
        say(f"A process on this machine starts its runs. Its progress goes to {log}.")
    show_result({"name": found.name, "folder": str(found.folder)}, found.name, as_json=as_json)
