"""`rl.train`: takes a folder and a pool, trains, and gives both back."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
from threadpoolctl import threadpool_limits

from roving._errors import UsageError
from roving._runs.folder import RunFolder
from roving._runs.signals import DeferredSignals
from roving.rl._envs.environment import EnvSource
from roving.rl._planning import make_plan
from roving.rl._policy.policy import Policy
from roving.rl._training.loop import Callback
from roving.rl._training.plan import Plan
from roving.rl._training.preparing import prepared
from roving.rl._training.training import Training


@dataclass(frozen=True)
class Result:
    """A finished run."""

    policy: Policy
    """The best policy, which `load_policy(path)` gives too."""
    metrics: list[dict[str, Any]] = field(repr=False)
    """The lines of `metrics.jsonl`, those of earlier attempts included."""
    path: Path
    return_mean: float
    """The policy's mean return on episodes that played no part in choosing it."""
    return_std: float


def train(
    algorithm: str,
    env: EnvSource,
    *,
    workers: int | None = None,
    seed: int = 0,
    steps: float | None = None,
    seconds: float | None = None,
    until: float | None = None,
    name: str | None = None,
    out: str | os.PathLike[str] | None = None,
    fresh: bool = False,
    callback: Callback | None = None,
    **settings: Any,
) -> Result:
    """Train a policy, or resume the run that is in the folder.

    Args:
        algorithm: "es", "ars" or "pgpe"; or, with JAX, "ppo", "impala", "appo" or "apex".
        env: A Gymnasium id (`module:Id` imports first), or a function that returns an environment.
        workers: By default, one a CPU. The result of evolution or PPO does not depend on it.
        steps, seconds, until: End at the first iteration that reaches this many environment
            steps, this much training time, or this evaluation return. By default, the
            preset's steps.
        name, out: The run folder is `out`, or else `runs/NAME`.
        fresh: Replace the run in the folder.
        callback: Gets each iteration's metrics. It may return True to end the run.
        settings: Override the task's preset, as in `hidden=(256, 256)`.
    """
    if callback is not None and not callable(callback):
        raise UsageError(f"callback cannot be {callback!r}. Give a function of the metrics.")
    plan = make_plan(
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
    return carry_out(plan, callback)


def carry_out(
    plan: Plan, callback: Callback | None, on_start: Callable[[], object] = lambda: None
) -> Result:
    """`on_start` is called once the folder is this driver's, before there are workers."""
    with ExitStack() as stack:
        signals = stack.enter_context(DeferredSignals())
        folder = stack.enter_context(open_folder(plan))
        on_start()
        plan, workers, comparison = stack.enter_context(prepared(plan, folder, signals.check))
        algorithm = stack.enter_context(plan.start(workers, signals.check))
        stack.enter_context(threadpool_limits(1))
        training = Training(plan, folder, algorithm, comparison=comparison)
        training.run(callback, signals.check)
        policy, returns = training.conclude()
        return Result(policy, folder.metrics(), plan.path, returns.return_mean, returns.return_std)


def open_folder(plan: Plan) -> RunFolder:
    defaults = msgspec.to_builtins(type(plan.settings)())
    return RunFolder(plan.path, plan.record(), fresh=plan.fresh, defaults=defaults)
