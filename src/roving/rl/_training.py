"""The loop around an algorithm: budget, evaluation, the best policy, metrics and checkpoints.

After each iteration the whole run is one immutable `Snapshot`. Whatever interrupts the next
iteration, the last snapshot is saved and is exactly where an unbroken run once stood.
"""

import logging
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec

from roving._errors import RovingError
from roving._runs.checkpoints import Checkpoint
from roving._runs.folder import RunFolder
from roving._runs.signals import Interrupted
from roving.rl import _starter_table
from roving.rl._evaluation import (
    Returns,
    refuse_other_spaces,
    report,
    report_seeds,
    summarise_returns,
)
from roving.rl._evolution import Evolution, State
from roving.rl._failures import FailureWatch
from roving.rl._plan import Plan
from roving.rl._player import Episode
from roving.rl._policy import Policy
from roving.rl._policy_files import SavedPolicy, best_in, latest_in, policy_tensors
from roving.rl._randomness import NoiseTable, Stream, seeds
from roving.rl._rollouts import Rollouts
from roving.rl._sinks import open_sinks
from roving.rl._trials import Trial
from roving.rl._workers import Workers, says_stop

notices = logging.getLogger("roving.rl")

Callback = Callable[[dict[str, Any]], object]

_RETURN_METRICS = ("return_mean", "return_std", "return_min", "return_max", "length_mean")


class Totals(msgspec.Struct, frozen=True):
    iteration: int = 0
    steps: int = 0
    episodes: int = 0
    seconds: float = 0.0


class Best(NamedTuple):
    policy: Policy
    iteration: int
    return_mean: float


class Snapshot(NamedTuple):
    totals: Totals
    state: State
    best: Best | None


class Training:
    def __init__(self, plan: Plan, folder: RunFolder, workers: Workers) -> None:
        self._plan = plan
        self._folder = folder
        self._workers = workers
        noise = NoiseTable(plan.seed, plan.architecture.parameter_count)
        self._rollouts = Rollouts(workers, plan.rules, noise, tuned=plan.housekeeping.tuned)
        self._algorithm = Evolution(plan, noise)
        self._failures = FailureWatch(plan, folder)
        self._saved: Snapshot | None = None
        if folder.resumed:
            self._now = self._saved = self._restore(folder.resumed)
        else:
            self._now = Snapshot(Totals(), self._algorithm.start(), best=None)

    def run(self, callback: Callback | None, check_stop: Callable[[], None]) -> None:
        self._rollouts.probe()
        self._announce()
        names, history = self._plan.housekeeping.log_to, self._folder.metrics()
        self._folder.rewrite_table(_starter_table.as_text(history))
        try:
            with open_sinks(names, self._folder.path, self._folder.record, history) as log:
                self._iterate_to_budget(log, callback, check_stop)
        except Interrupted:
            self._save()
            notices.info(f"Saved iteration {self._now.totals.iteration:,} in {self._plan.path}.")
            raise
        except BaseException:
            # The first error is the one to report.
            with suppress(RovingError):
                self._save()
            raise
        self._save()

    def conclude(self) -> tuple[Policy, Returns]:
        """Keep the best policy, and measure it on new episodes.

        The last policy gets its chance even between scheduled evaluations. That stays out of
        the checkpoint, where it would make a longer run depend on where it had paused.
        """
        totals, state, best = self._now
        if self._plan.settings.eval_alongside or not self._is_evaluated(totals.iteration):
            policy = self._algorithm.policy(state)
            episodes = self._rollouts.play(policy, self._evaluation(totals.iteration))
            best, _ = self._challenge(best, policy, totals.iteration, episodes)
        saved = self._best_or_latest(best)
        self._folder.save_best(saved.to_checkpoint())
        trials = [Trial(seed) for seed in report_seeds(self._plan.settings.eval_episodes)]
        returns = report(self._plan.environment.name, self._rollouts.play(saved.policy, trials))
        self._folder.update(result={"iteration": saved.iteration, **returns._asdict()})
        return saved.policy, returns

    def _announce(self) -> None:
        plan, totals = self._plan, self._now.totals
        notices.info(
            f"{plan.algorithm} on {plan.environment.name}: {plan.architecture.parameter_count:,} "
            f"parameters, seed {plan.seed}, workers {plan.workers}, folder {plan.path}"
        )
        reached = f"iteration {totals.iteration:,}, after {totals.steps:,} steps"
        if self._budget_is_met():
            notices.info(f"The budget was met at {reached}. Raise it to go on, or add --fresh.")
        elif self._saved:
            notices.info(f"Resuming from {reached}.")

    def _iterate_to_budget(
        self, log: Callback, callback: Callback | None, check_stop: Callable[[], None]
    ) -> None:
        self._save()
        last_save = time.monotonic()
        origin = last_save - self._now.totals.seconds
        while not self._budget_is_met():
            check_stop()
            snapshot, row = self._iterate(origin)
            self._folder.append_metrics(row)
            self._now = snapshot
            self._publish(row)
            log(row)
            if time.monotonic() - last_save >= self._plan.housekeeping.checkpoint_seconds:
                self._save()
                last_save = time.monotonic()
            if callback and says_stop(callback(row)):
                return

    def _iterate(self, origin: float) -> tuple[Snapshot, dict[str, Any]]:
        before, state, best = self._now
        iteration = before.iteration + 1
        reissued = self._workers.reissued
        trials = self._evaluation(iteration) if self._is_evaluated(iteration) else []
        alongside = trials if self._plan.settings.eval_alongside else []
        done = self._algorithm.iterate(state, iteration, self._rollouts, alongside)
        self._failures.review(iteration, done.episodes, done.lost_share)
        metrics, evaluated = done.metrics, done.alongside
        if trials:
            policy = self._algorithm.policy(state if alongside else done.state)
            evaluated = evaluated or self._rollouts.play(policy, trials)
            made_in = before.iteration if alongside else iteration
            best, metrics["eval_return_mean"] = self._challenge(best, policy, made_in, evaluated)
        played = [episode for episode in done.episodes if not episode.failure]
        totals = Totals(
            iteration=iteration,
            steps=before.steps + sum(episode.steps for episode in played),
            episodes=before.episodes + len(played),
            seconds=round(time.monotonic() - origin, 6),
        )
        returns = summarise_returns(played)
        row = {
            **msgspec.structs.asdict(totals),
            **{key: getattr(returns, key, None) for key in _RETURN_METRICS},
            "workers": self._workers.count,
            "failed_episodes": len(done.episodes) - len(played),
            **metrics,
        }
        if self._plan.housekeeping.starter_table:
            seconds, reissued = totals.seconds - before.seconds, self._workers.reissued - reissued
            row |= _starter_table.columns(state, done, evaluated, row, seconds, reissued)
        return Snapshot(totals, done.state, best), row

    def _publish(self, row: dict[str, Any]) -> None:
        if self._plan.housekeeping.starter_table:
            self._folder.append_table(_starter_table.as_text([row]))
        if (every := self._plan.housekeeping.snapshot_every) and row["iteration"] % every == 0:
            self._folder.save_snapshot(row["iteration"], self._latest().to_checkpoint())

    def _is_evaluated(self, iteration: int) -> bool:
        every = self._plan.settings.eval_every
        return every is not None and iteration % every == 0

    def _evaluation(self, iteration: int) -> list[Trial]:
        count = self._plan.settings.eval_episodes
        return [Trial(seed) for seed in seeds(self._plan.seed, Stream.EVALUATION, iteration, count)]

    def _challenge(
        self, best: Best | None, policy: Policy, iteration: int, episodes: Sequence[Episode]
    ) -> tuple[Best | None, float | None]:
        """The better of `best` and the policy that played `episodes`, and their mean return."""
        self._failures.review_evaluation(iteration, episodes)
        returns = summarise_returns(episodes)
        if returns is None:
            return best, None
        if best is None or returns.return_mean >= best.return_mean:
            best = Best(policy, iteration, returns.return_mean)
        return best, returns.return_mean

    def _budget_is_met(self) -> bool:
        budget, (totals, _, best) = self._plan.budget, self._now
        return (
            (budget.steps is not None and totals.steps >= budget.steps)
            or (budget.seconds is not None and totals.seconds >= budget.seconds)
            or (budget.until is not None and best is not None and best.return_mean >= budget.until)
        )

    def _latest(self) -> SavedPolicy:
        policy = self._algorithm.policy(self._now.state)
        return SavedPolicy(policy, self._rollouts.rules, self._now.totals.iteration)

    def _best_or_latest(self, best: Best | None) -> SavedPolicy:
        if best is None:
            return self._latest()
        return SavedPolicy(best.policy, self._rollouts.rules, best.iteration)

    def _save(self) -> None:
        if self._saved is self._now:
            return
        totals, state, best = self._now
        policy, learnt = self._latest().to_checkpoint(), self._algorithm.to_checkpoint(state)
        tensors = {**policy.tensors, **learnt.tensors}
        facts = {**policy.facts, **learnt.facts, **msgspec.structs.asdict(totals)}
        if best:
            tensors.update(policy_tensors(best.policy, "best"))
            facts["best"] = {"iteration": best.iteration, "return_mean": best.return_mean}
        keep = self._plan.housekeeping.keep_checkpoints
        self._folder.save_checkpoint(totals.iteration, Checkpoint(tensors, facts), keep=keep)
        self._folder.save_best(self._best_or_latest(best).to_checkpoint())
        self._saved = self._now

    def _restore(self, checkpoint: Checkpoint) -> Snapshot:
        refuse_other_spaces(self._plan.environment, latest_in(checkpoint).policy._architecture)
        best = None
        if saved := best_in(checkpoint):
            best = Best(saved.policy, saved.iteration, checkpoint.facts["best"]["return_mean"])
        totals = msgspec.convert(checkpoint.facts, Totals)
        return Snapshot(totals, self._algorithm.from_checkpoint(checkpoint), best)
