"""`roving train`, and what `serve` shares with it: the options, and running here or as a job."""

import itertools
import os
import re
import shlex
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

from typer import Argument, Option, Typer
from typer.core import TyperCommand
from typer.main import get_command

from roving._cli.launch import Launch, is_inside_a_run, key_and_value, with_launch_options
from roving._cli.output import JsonFlag, show_result, stray_output_to_stderr
from roving._cli.policies import show_evaluation
from roving._cli.run import attach
from roving._config.fields import as_text, fields_of, help_of
from roving._errors import MissingExtra, RovingError, UsageError, require_extra
from roving._messages import counted, say
from roving._variables import BUNDLE, POINT, RUN_DIR
from roving.rl._algorithms import ALGORITHMS, load

if TYPE_CHECKING:
    from roving._runs.submission import Submission
    from roving.rl._experiments import Experiment
    from roving.rl._training.algorithm import RunConfig

# Numbers arrive as text, to be read by the same rules as settings: 1e6 is a count.
Seed = Annotated[str | None, Option(metavar="S", help="The run's random seed. By default, 0.")]
Steps = Annotated[str | None, Option(metavar="N", help="End after this many environment steps.")]
Seconds = Annotated[str | None, Option(metavar="S", help="End after this much training time.")]
Until = Annotated[
    str | None,
    Option(
        metavar="RETURN",
        help="End when an evaluation reaches this return. In self-play, a rating or a win rate.",
    ),
]
Assignments = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="Change a setting, as in hidden=256,256."),
]
LogTo = Annotated[
    list[str] | None,
    Option(metavar="NAME", help="Send metrics to tensorboard or wandb too. Repeatable."),
]
Fresh = Annotated[bool, Option("--fresh", help="Replace the run in the folder.")]

PRESET_HELP = "Start from the settings that are known to learn this environment, if there are any."

_FILES = ".json", ".toml", ".yaml", ".yml"
_TOTALS = "iteration", "steps", "episodes", "seconds"
# What a driver cannot do for itself, so that it must be started as a job.
_NEED_A_JOB_RUNNER = {
    *("cpu", "gpu", "memory", "time"),
    *("requeue", "mirror", "detach", "dry_run", "up", "down", "after"),
}


class Here(NamedTuple):
    """The decision that this process is to be the driver, with the run's name and folder."""

    name: str | None
    out: str | None
    submission: "Submission | None" = None

    @contextmanager
    def showing(
        self, config: "RunConfig", secret: str = ""
    ) -> Iterator[tuple[Callable[[Mapping[str, Any]], None], Callable[[], None]]]:
        """Give a function that shows metrics, and one to call once the folder is the run's.

        The second puts the run in the index and begins its log, which will not have `secret`.
        If this process is a launched run's command, its job runner has done both.
        """
        from roving._cli.progress import progress
        from roving._cli.terminal_log import TerminalLog

        submission, log = self.submission, TerminalLog(secret) if self.submission else None
        with stray_output_to_stderr(), progress(config.budget, log) as show, ExitStack() as stack:

            def register() -> None:
                if submission and log:
                    submission.adopt(config.name, config.path)
                    stack.enter_context(log.in_folder(config.path, submission.entry.id))

            yield show, register


class AlgorithmCommand(TyperCommand):
    """A verb whose `--help` ends with the settings of the algorithm that was named."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        # Help is shown before any argument has its value, so the algorithm is picked out here.
        words, _, _ = self.make_parser(ctx).parse_args(list(args))
        ctx.meta["algorithm"] = words.get("algorithm_or_file")
        return super().parse_args(ctx, args)

    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        name = ctx.meta.get("algorithm")
        if not isinstance(name, str) or os.path.isfile(name) or name.endswith(_FILES):
            return
        from roving.rl._elsewhere import refuse_algorithm

        refuse_algorithm(name)
        algorithm = load(name)
        with formatter.section(f"Settings of {name}, for --set. A preset may change a default"):
            formatter.write_dl([("preset=true", PRESET_HELP), *_help_rows(algorithm.Settings)])
        with formatter.section("Settings that may change when a run resumes"):
            formatter.write_dl(_help_rows(algorithm.Options))
        if algorithm.adjustable:
            with formatter.section("Settings that may be module:name, a function of the steps"):
                formatter.write_text(", ".join(algorithm.adjustable))


def _help_rows(table: type) -> list[tuple[str, str]]:
    """List each field of a class of settings as KEY=DEFAULT, beside its meaning."""
    return [
        (f"{key}={as_text(field.default)}", help_of(table).get(key, "").replace("`", ""))
        for key, field in fields_of(table).items()
    ]


def flags_given(log_to: list[str] | None, **flags: str | None) -> dict[str, str]:
    flags["log_to"] = ",".join(log_to) if log_to else None
    return {key: value for key, value in flags.items() if value is not None}


def changes_in(assignments: list[str] | None) -> dict[str, str]:
    return dict(key_and_value("--set", text) for text in assignments or [])


def place(launch: Launch, stem: str) -> "Here | Submission":
    """Decide whether this process trains, or submits a job that does."""
    from roving._runs.submission import Submission

    if is_inside_a_run() and launch.keys() <= {"name", "out"}:
        own_folder = os.environ[RUN_DIR] if POINT in os.environ and not launch else None
        return Here(launch.get("name"), launch.get("out", own_folder))
    submission = Submission(launch.pop("on", None), launch, stem, resumes=True)
    settings = submission.settings
    if submission.backend.is_here and not _NEED_A_JOB_RUNNER & settings.changed().keys():
        usual = settings.volume and submission.entry.local
        return Here(settings.name or None, usual or settings.out or None, submission)
    return submission


def config_of(
    experiment: "Experiment", fresh: bool, name: str | None, out: str | None
) -> "RunConfig":
    from roving.rl._extra import needs_rl_extra

    with needs_rl_extra(*sorted(experiment.extras() - {"rl"})), stray_output_to_stderr():
        from roving._config.parsing import SettingError
        from roving.rl._configure import configure

        name = name or (None if out else experiment.name)
        options = {**experiment.options, "name": name, "out": out, "fresh": fresh}
        algorithm, env, settings = experiment.algorithm, experiment.env, experiment.settings
        if experiment.is_served:
            from roving.rl._serving.configure import configure_serving

            config = configure_serving(algorithm, env, experiment.spaces, settings, options)
            require_extra("web", "uvicorn", "httptools")
            return config
        try:
            return configure(algorithm, env, settings, **options)
        except SettingError as error:
            if experiment.origins:
                raise experiment.origins.blame(error.key, error) from None
            raise


def refuse_before_sending(
    experiment: "Experiment", fresh: bool, submission: "Submission"
) -> "RunConfig | None":
    """Raise for any mistake that can be found before the job is submitted.

    The user's own code is not tried, since it may need what only the image has. Returns the run's
    configuration, if it could be made here.
    """
    from roving.rl._extra import PETTINGZOO
    from roving.rl._settings import STARTS

    settings, is_isolated = dict(experiment.settings), submission.backend.isolated
    named = str([value for key, value in settings.items() if key not in ("env_args", *STARTS)])
    names = experiment.algorithm + experiment.env.removeprefix(PETTINGZOO)
    if ":" in names or re.search(r"\w:\w", named):
        return None
    may_lack_start = is_isolated and (submission.settings.volume or not submission.settings.ship)
    if may_lack_start or submission.predecessors:
        if settings.get("resume_from"):  # The other settings depend on it.
            return None
        settings.pop("init_from", None)  # It may be on the volume, in the image, or yet to come.
    options = {**experiment.options, "trains_here": submission.backend.is_here}
    judged = replace(experiment, settings=settings, options=options)
    try:
        return config_of(judged, fresh, submission.name, submission.entry.folder)
    except MissingExtra:
        if not is_isolated:
            raise
    except UsageError:
        raise
    except RovingError:
        # The environment could not be built, which may take a package or a device of the job's.
        if submission.backend.is_here:
            raise
    return None


def provide_for(
    experiment: "Experiment", submission: "Submission", config: "RunConfig | None" = None
) -> None:
    """See that the job has the packages and the file that the settings call for."""
    from roving._runs.files import RUNS

    submission.extras |= experiment.extras()
    if submission.settings.gpu and "learn" in experiment.extras():
        submission.extras.add("cuda")
    elif submission.settings.gpu:
        say(f"{experiment.algorithm} itself uses no GPU. Drop --gpu, unless your own code does.")
    if experiment.spaces and os.path.exists(experiment.spaces):
        _send_along(experiment.spaces, "--spaces", submission)
    for key, start in experiment.earlier_runs():
        # A path that is not here may well be on the job's volume.
        path = start if os.path.exists(start) else os.path.join(RUNS, start)
        if os.path.exists(path) and not submission.is_given(path):
            for part in _needed_of(path, key, config):
                _send_along(part, key, submission)


def extras_for(commands: Iterable[list[str]], has_gpu: bool) -> set[str]:
    """Name the extras that a sweep's jobs need, if its commands are `roving train`."""
    from roving.rl._experiments import from_file, from_words

    (app := Typer(add_completion=False)).command()(train)
    verb: Any = get_command(app)
    parser, extras = verb.make_parser(verb.context_class(verb, resilient_parsing=True)), set()
    for command in commands:
        pairs = [*itertools.pairwise(map(os.path.basename, command))]
        if ("roving", "train") not in pairs:
            continue
        given = parser.parse_args(command[pairs.index(("roving", "train")) + 2 :])[0]
        first, env = given.get("algorithm_or_file"), given.get("env")
        with suppress(UsageError):  # The job says what is wrong with it.
            rest = flags_given(given.get("log_to")), changes_in(given.get("assignments"))
            if isinstance(first, str) and isinstance(env, str):
                extras |= from_words(first, env, *rest).extras()
            elif isinstance(first, str):
                extras |= from_file(first, *rest).extras()
    return extras | {"cuda"} if has_gpu and "learn" in extras else extras


def _needed_of(path: str, key: str, config: "RunConfig | None") -> list[str]:
    """The parts of an earlier run that a job reads. Its replay buffer may be gigabytes."""
    from roving._runs import checkpoints
    from roving._runs.folder import BEST

    is_folder = os.path.isdir(path)
    folder = path if is_folder else os.path.dirname(os.path.dirname(path))
    segments, record, best = (
        os.path.join(folder, name) for name in (checkpoints.SEGMENTS, "run.json", BEST)
    )
    if not (os.path.exists(segments) and os.path.exists(record)):
        return [path]
    if key != "resume_from":
        return [best, record] if is_folder and os.path.exists(best) else [path]
    if not config or _takes_replay(config):
        return [path] if is_folder else [path, segments]
    return [*map(str, checkpoints.paths(Path(path))), record] if is_folder else [path]


def _takes_replay(config: "RunConfig") -> bool:
    from roving.rl._training.resuming import why_replay_stays

    return bool(config.continues) and not why_replay_stays(config)


def _send_along(path: str, named_by: str, submission: "Submission") -> None:
    """See that the job has a file that is here."""
    settings = submission.settings
    if submission.storage.is_shared or not settings.ship:
        return
    if not (os.path.isabs(path) or os.path.relpath(path).startswith("..")):
        # Snapshots and runs are often ignored.
        submission.change_settings(include=(*settings.include, path))
    elif not settings.volume:
        raise UsageError(
            f"The job will not have {path}, which {named_by} names. Copy it into the working "
            "folder and give its relative path, or put it on a volume."
        )


def run_elsewhere(
    submission: "Submission", verb: str, words: list[str], fresh: bool, as_json: bool
) -> None:
    """Submit the same verb as a job and, unless it is detached, stay until it ends."""
    from roving._runs.launching import launch
    from roving._runs.record import read_record

    own = [f"--name={submission.name}", f"--out={submission.entry.folder}"]
    if fresh:
        own.append("--fresh")
    run = launch(submission, submission.python("roving", verb, *own, *words))
    if submission.settings.dry_run:
        return
    if submission.settings.detach:
        show_result(
            {"name": run.name, "folder": submission.entry.folder}, run.name, as_json=as_json
        )
        return
    if status := attach(run, results_to=2 if as_json else 1):
        sys.exit(status if status == 2 else 1)
    if not (run._tracker.entry.has_folder_here or submission.settings.discard):
        say(f"Get its files with `roving fetch {run.name}`.")
    if as_json:
        with run._tracker.reading("run.json") as path:
            result = getattr(read_record(path.parent), "result", None) or {}
        summary = summary_of(run._tracker.summary().folder, run.metrics(), result)
        show_result(summary, "", as_json=True)


def summary_of(path: str, metrics: list[dict[str, Any]], result: dict[str, Any]) -> dict[str, Any]:
    totals = {key: metrics[-1].get(key, 0) if metrics else 0 for key in _TOTALS}
    returns = {key: result.get(key) for key in ("return_mean", "return_std", "return_stderr")}
    more = {"return_episodes": result.get("episodes"), "info": result.get("info", {})}
    if result.get("policies"):
        more["policies"] = result["policies"]
    rated = {key: result[key] for key in ("rating", "win_rate") if result.get(key) is not None}
    return {"path": path, **totals, **returns, **more, **rated}


@with_launch_options
def train(
    algorithm_or_file: Annotated[
        str,
        Argument(
            metavar="ALGO|FILE",
            help=f"{', '.join(ALGORITHMS)} or module:Class; or an experiment file.",
        ),
    ],
    env: Annotated[
        str | None,
        Argument(
            metavar="ENV",
            help="A Gymnasium id, module:Id, module:Class or pettingzoo:ID.",
            show_default=False,
        ),
    ] = None,
    workers: Annotated[
        str | None,
        Option(
            metavar="N|MIN:MAX",
            help="By default, one for each CPU that an iteration can use. A range is elastic.",
        ),
    ] = None,
    seed: Seed = None,
    steps: Steps = None,
    seconds: Seconds = None,
    until: Until = None,
    assignments: Assignments = None,
    log_to: LogTo = None,
    fresh: Fresh = False,
    as_json: JsonFlag = False,
    *,
    launch: Launch,
) -> None:
    """Train a policy. The same command resumes.

    It ends at the first iteration that reaches --steps, --seconds or --until, or with none of them
    at the preset's steps. --until looks at the scheduled evaluations, and sets no other limit.
    --json prints the run's path and totals, and the final return with its error and episodes.
    The exit status is 2 for a wrong call or file, and 1 for a failure or a stop by a signal.

    Unless you give a name, it is ALGO-ENV-seedS, or the file's name and -seedS.
    `roving train ALGO --help` lists the settings that --set takes for that algorithm.
    """
    from roving.rl._experiments import from_file, from_words

    flags = flags_given(
        log_to, workers=workers, seed=seed, steps=steps, seconds=seconds, until=until
    )
    changes = changes_in(assignments)
    if env is None:
        experiment = from_file(algorithm_or_file, flags, changes)
    else:
        experiment = from_words(algorithm_or_file, env, flags, changes)

    stem = experiment.name or f"{experiment.algorithm}-{env}-seed{seed or 0}"
    where = place(launch, stem)
    if isinstance(where, Here):
        config = config_of(experiment, fresh, where.name, where.out)
        return _train_here(config, where, as_json)
    provide_for(experiment, where, refuse_before_sending(experiment, fresh, where))
    return run_elsewhere(where, "train", experiment.words(), fresh, as_json)


def _train_here(config: "RunConfig", here: Here, as_json: bool) -> None:
    from roving.rl._train import run_training

    with here.showing(config) as (show, register):
        result = run_training(config, show, on_start=register)
    summary = summary_of(str(result.path), result.metrics, vars(result))
    say(f"Trained for {summary['steps']:,} steps in {summary['seconds']:,.1f} s.")
    lines, again = [show_evaluation(result)], f"roving eval {shlex.quote(summary['path'])}"
    if result.rating is not None:
        lines = [
            f"Rating: {result.rating:,.0f}, where random play has 0",
            f"Against random play: won {result.win_rate:.1%} of {counted(result.episodes, 'game')}",
        ]
    if BUNDLE not in os.environ:  # A job's paths mean nothing to the reader.
        lines += f"Files: {result.path}", f"Evaluate again: {again}"
        if result.rating is not None:
            lines.append(f"Play it: {again} --against human")
    show_result(summary, "\n".join(lines), as_json=as_json)
