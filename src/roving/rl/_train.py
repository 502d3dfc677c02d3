"""`rl.train`: takes a run folder and a pool, trains, and gives both back."""

import dataclasses
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Any, Unpack, overload

import gymnasium
import msgspec
from threadpoolctl import threadpool_limits

from roving import RovingError, UsageError
from roving.pool import TaskTimeout
from roving.rl._collect.evaluation import refuse_other_spaces
from roving.rl._collect.evaluator_pool import survey_in_worker
from roving.rl._collect.survey import Survey
from roving.rl._collect.workers import Workers
from roving.rl._configure import configure
from roving.rl._envs.environment import EnvSource
from roving.rl._envs.fingerprint import ROUNDS, Comparison, Fingerprint, compare
from roving.rl._keywords import TrainSettings
from roving.rl._policy.policy import Policy
from roving.rl._policy_files import latest_in
from roving.rl._training.algorithm import Algorithm, RunConfig
from roving.rl._training.controls import TrainingCallback
from roving.rl._training.loop import RunKeywords, refuse_to_resume
from roving.rl._training.training import Training
from roving.runs import DeferredSignals, RunFolder

_MOST_STALLS = 3

# A survey builds its own environments and plays a few rounds, which a rollout does not.
_LEAST_SURVEY_SECONDS = 60


@dataclass(frozen=True)
class Result:
    """A finished training run, as `rl.train` returns it."""

    policy: Policy
    """The best policy, which `rl.load_policy(path)` gives too."""
    metrics: list[dict[str, Any]] = field(repr=False)
    """The lines of `metrics.jsonl`, one for each iteration, those of earlier attempts included."""
    path: Path
    """The run folder."""
    return_mean: float
    """The policy's mean return on episodes that played no part in choosing it."""
    return_std: float
    """The standard deviation of those returns."""
    return_stderr: float | None = None
    """The standard error of `return_mean`. One episode has none."""
    episodes: int = 0
    """How many such episodes there were."""
    info: dict[str, float] = field(default_factory=dict)
    """Their mean of `is_success` and of each of `info_keys`."""
    policies: dict[str, float] = field(default_factory=dict)
    """With several policies, the mean return of each one's agents in those episodes."""
    rating: float | None = None
    """After self-play, the policy's rating. Random play has 0."""
    win_rate: float | None = None
    """After self-play, the share of those episodes that it won. They are against random play, and
    their return is 1 for a win, 0 for a draw and -1 for a loss."""


class _Keywords(TrainSettings, RunKeywords, total=False):
    steps: float | None
    name: str | None
    callback: TrainingCallback | None


# An algorithm of the user's own may have any settings.
@overload
def train(algorithm: str, env: EnvSource, **keywords: Unpack[_Keywords]) -> Result: ...
@overload
def train(algorithm: type[Algorithm[Any, Any]], env: EnvSource, **keywords: Any) -> Result: ...
def train(
    algorithm: str | type[Algorithm[Any, Any]],
    env: EnvSource,
    *,
    workers: int | str | None = None,
    seed: int = 0,
    steps: float | None = None,
    seconds: float | None = None,
    until: float | None = None,
    name: str | None = None,
    out: str | os.PathLike[str] | None = None,
    fresh: bool = False,
    callback: TrainingCallback | None = None,
    **settings: Any,
) -> Result:
    """Train a policy, or resume the run that is in the folder.

    The run ends at the first iteration that reaches `steps`, `seconds` or `until`. They count from
    its start, across resumes. With none of them, it takes the steps of the task's preset.
    Warnings go to the `roving` logger.

    Args:
        algorithm: A name such as "ars", "es" or "ppo", which `roving train --help` lists; or a
            subclass of `Algorithm`, as itself or as "module:Class".
        env: A Gymnasium id, `module:Id` to import the module first, `module:Class`,
            `pettingzoo:ID`, or a function that returns an environment.
        workers: How many workers to start, or a range such as "0:64" for an elastic pool. By
            default, there is one for each CPU. The result of evolution or PPO does not depend
            on it.
        seed: Decides every random number of the run.
        steps: The environment steps to train for.
        seconds: The time to train for.
        until: The mean return of an evaluation at which to end. In self-play it is a rating, or
            up to 1 the win rate against random play.
        name: The run's name. By default, it is `ALGORITHM-ENV-seedS`.
        out: The run folder. By default, it is `runs/NAME`, or within a launched run or a sweep's,
            `NAME` in that run's folder.
        fresh: Replace the run in the folder, and do not resume it.
        callback: Gets each iteration's metrics as a dict. It may return True to end the run.
            If it has a second parameter, that gets `Controls`, with which to change the run.
        **settings: Override the task's preset, as in `hidden=(256, 256)`.
            `roving train ALGORITHM --help` lists them. Some numbers, such as `learning_rate`, may
            be a function of the steps so far.

    Returns:
        The best policy, its return, the metrics and the run folder.

    Raises:
        UsageError: If an argument or a setting is wrong, an extra is missing, or the folder holds
            a run with other settings, another environment or another network.
        WorkerLost: If the environment keeps killing its worker.
        RovingError: If most episodes fail, or training diverges. The last good iteration is saved.

    Example:
        ::

            result = rl.train("ppo", "CartPole-v1", steps=100_000, hidden=(32, 32))
            action = result.policy.act(observation)
    """
    if callback is not None and not callable(callback):
        raise UsageError(f"callback cannot be {callback!r}. Give a function of the metrics.")
    config = configure(
        algorithm,
        env,
        settings,
        workers=workers,
        seed=seed,
        steps=steps,
        seconds=seconds,
        until=until,
        name=name,
        out=out,
        fresh=fresh,
    )
    return run_training(config, callback)


def run_training(
    config: RunConfig,
    callback: TrainingCallback | None,
    on_start: Callable[[], object] = lambda: None,
) -> Result:
    """Train as configured. `on_start` is called once the folder is locked, before workers start."""
    with ExitStack() as stack:
        signals = stack.enter_context(DeferredSignals())
        folder = stack.enter_context(open_folder(config))
        on_start()
        algorithm, workers, comparison = stack.enter_context(
            _started(config, folder, signals.check)
        )
        stack.enter_context(algorithm.connect(workers, signals.check))
        stack.enter_context(threadpool_limits(1))
        training = Training(folder, algorithm, comparison=comparison)
        training.run(callback, signals.check)
        policy, returns, rated = training.conclude()
        measured = returns.return_mean, returns.return_std, returns.return_stderr, returns.episodes
        means = returns.info, returns.policies
        return Result(policy, folder.metrics(), config.path, *measured, *means, **rated)


def open_folder(config: RunConfig) -> RunFolder:
    """Open the run folder, which refuses to resume with other settings."""
    defaults = msgspec.to_builtins(type(config.settings)())
    advice = "To go on with other settings, give a new run resume_from with this folder."
    return RunFolder(
        config.path, config.record(), fresh=config.fresh, defaults=defaults, advice=advice
    )


def for_folder(config: RunConfig, folder: RunFolder) -> RunConfig:
    """Fit `config` to the folder's checkpoint. A restarted job has one despite `fresh`."""
    if not folder.resumed:
        return config
    policy = latest_in(folder.resumed).policy
    try:
        refuse_other_spaces(config.environment, policy.architecture)
    except UsageError:
        folder.withdraw()
        raise
    is_edited = config.network and config.network.differs_from(policy.architecture.network)
    if is_edited and not config.options.resume_anyway:
        change = f"{config.settings.network} computes something else with the same weights"
        raise refuse_to_resume(folder, "network", [change])
    return config.continuing(policy)


@contextmanager
def _started(
    config: RunConfig, folder: RunFolder, check_stop: Callable[[], None]
) -> Iterator[tuple[Algorithm[Any, Any], Workers, Comparison]]:
    """Start the workers, and try the environment in one of them.

    A run that resumes is refused if the environment has changed. A new one has its observation
    space fitted to what was seen.
    """
    config, resumed = for_folder(config, folder), folder.resumed
    earlier = resumed or config.continues
    stored = Fingerprint.stored_in(earlier.facts) if earlier else None
    algorithm = config.build()
    with algorithm.start_workers(check_stop) as workers:
        survey = cache(partial(_survey, algorithm, workers))
        comparison = compare(stored, lambda rounds: survey(rounds).fingerprint)
        has_learnt = resumed and resumed.facts["steps"]
        if comparison.changes and has_learnt and not config.options.resume_anyway:
            raise refuse_to_resume(folder, "environment", comparison.changes)
        fitted = config if earlier else config.fitted_to(survey(ROUNDS).sample)
        if fitted is config:
            yield algorithm, workers, comparison
            return
    # Workers are told the spaces when they start, so new spaces need new workers.
    algorithm = fitted.build()
    with algorithm.start_workers(check_stop) as workers:
        yield algorithm, workers, comparison


def _survey(algorithm: Algorithm[Any, Any], workers: Workers, rounds: int) -> Survey:
    limit, environment = algorithm.stall_seconds, algorithm.environment
    seconds = limit and max(limit, _LEAST_SURVEY_SECONDS)
    described = dataclasses.replace(environment, make=gymnasium.Env, source_code="")
    for _ in range(_MOST_STALLS):
        with suppress(TaskTimeout):
            return workers.map(survey_in_worker, [(described, rounds)], timeout=seconds)[0]
    raise RovingError(
        f"Environment {environment.name} took more than {seconds:g} s over its first steps, "
        f"{_MOST_STALLS} times in a row. Look for a call that hangs, or raise stall_seconds."
    )
