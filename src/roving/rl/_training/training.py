"""What surrounds an algorithm: budget, evaluation, the best policy, metrics and checkpoints."""

import logging
from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec

from roving._runs.checkpoints import Checkpoint
from roving._runs.folder import RunFolder
from roving._runs.signals import Interrupted
from roving.rl._collect.episodes import EpisodeSpec
from roving.rl._collect.evaluation import Returns, report, report_seeds, summarise_returns
from roving.rl._envs.fingerprint import Comparison, Fingerprint
from roving.rl._math.randomness import Stream, seeds
from roving.rl._policy.files import SavedPolicy, best_in, policy_tensors, with_network
from roving.rl._policy.policy import Policy
from roving.rl._training import starter_table
from roving.rl._training.algorithm import Algorithm, Evaluation
from roving.rl._training.failures import FailureWatch
from roving.rl._training.loop import Callback, Loop, Row
from roving.rl._training.plan import Plan
from roving.rl._training.sinks import open_sinks

notices = logging.getLogger("roving.rl")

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


class Progress(NamedTuple):
    totals: Totals
    state: Any
    best: Best | None


class Training(Loop[Progress]):
    _folder: RunFolder

    def __init__(
        self,
        plan: Plan,
        folder: RunFolder,
        algorithm: Algorithm[Any],
        further_metrics: Callable[[], Row] = dict,
        comparison: Comparison | None = None,
    ) -> None:
        """`comparison` is of the environment with the run's own, where it could be played."""
        self._plan = plan
        self._folder = folder
        self._algorithm = algorithm
        self._further_metrics = further_metrics
        self._log: Callback
        self._failures = FailureWatch(plan, folder)
        if folder.resumed:
            self._now = self._saved = self._restore(folder.resumed)
        else:
            self._now = Progress(Totals(), self._algorithm.start(), best=None)
        stored = Fingerprint.stored_in(folder.resumed) if folder.resumed else None
        self._fingerprint = comparison.now if comparison else stored
        if comparison and comparison.changes:
            self._now = self._now._replace(best=self._measured_again(self._now.best))

    def run(self, callback: Callback | None, check_stop: Callable[[], None]) -> None:
        self._announce()
        names, history = self._plan.run_options.log_to, self._folder.metrics()
        self._folder.rewrite_table(starter_table.as_text(history))
        with open_sinks(names, self._folder.path, self._folder.record, history) as self._log:
            self._save()
            seconds, every = self._now.totals.seconds, self._plan.run_options.checkpoint_seconds
            try:
                self._go_round(seconds, every, callback, check_stop)
            except Interrupted:
                iteration = self._now.totals.iteration
                notices.info(f"Saved iteration {iteration:,} in {self._plan.path}.")
                raise

    def conclude(self) -> tuple[Policy, Returns]:
        """Keep the best policy, and measure it on new episodes.

        The last policy gets its chance even between scheduled evaluations. That stays out of
        the checkpoint, where it would make a longer run depend on where it had paused.
        """
        totals, state, best = self._now
        if self._plan.evaluates_alongside or not self._is_evaluated(totals.iteration):
            policy = self._algorithm.policy(state)
            episodes = self._algorithm.play(policy, self._evaluation(totals.iteration))
            best, _ = self._challenge(best, Evaluation(policy, totals.iteration, episodes))
        saved = self._best_or_latest(best)
        self._folder.save_best(saved.to_checkpoint())
        trials = [EpisodeSpec(seed) for seed in report_seeds(self._plan.settings.eval_episodes)]
        returns = report(self._plan.environment.name, self._algorithm.play(saved.policy, trials))
        self._folder.update(result={"iteration": saved.iteration, **returns._asdict()})
        return saved.policy, returns

    def _announce(self) -> None:
        plan, totals = self._plan, self._now.totals
        notices.info(
            f"{plan.algorithm} on {plan.environment.name}: {plan.architecture.parameter_count:,} "
            f"parameters, seed {plan.seed}, workers {self._algorithm.workers}, folder {plan.path}"
        )
        reached = f"iteration {totals.iteration:,}, after {totals.steps:,} steps"
        if self._is_done():
            notices.info(f"The budget was met at {reached}. Raise it to go on, or add --fresh.")
        elif self._saved:
            notices.info(f"Resuming from {reached}.")

    def _advance(self, clock: Callable[[], float]) -> Row:
        before, state, best = self._now
        iteration = before.iteration + 1
        trials = self._evaluation(iteration) if self._is_evaluated(iteration) else []
        done = self._algorithm.iterate(state, iteration, trials)
        self._failures.review(iteration, done.episodes, done.lost_share)
        failed = sum(episode.failure is not None for episode in done.episodes)
        totals = Totals(
            iteration=iteration,
            steps=before.steps + done.steps,
            episodes=before.episodes + len(done.episodes) - failed,
            seconds=clock(),
        )
        returns = summarise_returns(done.recent)
        row = {
            **msgspec.structs.asdict(totals),
            **{key: getattr(returns, key, None) for key in _RETURN_METRICS},
            "workers": self._algorithm.workers,
            "failed_episodes": failed,
            **done.metrics,
            **self._further_metrics(),
        }
        if done.evaluation:
            best, row["eval_return_mean"] = self._challenge(best, done.evaluation)
        if done.columns:
            row |= done.columns(row, totals.seconds - before.seconds)
        self._folder.append_metrics(row)
        self._now = Progress(totals, done.state, best)
        self._publish(row)
        return row

    def _publish(self, row: Row) -> None:
        if table := starter_table.as_text([row]):
            self._folder.append_table(table)
        if (every := self._plan.run_options.snapshot_every) and row["iteration"] % every == 0:
            self._folder.save_snapshot(row["iteration"], self._latest().to_checkpoint())
        self._log(row)

    def _add_metrics(self, line: Row) -> None:
        self._folder.append_metrics(line)
        self._log(line)

    def _is_evaluated(self, iteration: int) -> bool:
        every = self._plan.settings.eval_every
        return every is not None and iteration % every == 0

    def _evaluation(self, iteration: int) -> list[EpisodeSpec]:
        count = self._plan.settings.eval_episodes
        return [
            EpisodeSpec(seed)
            for seed in seeds(self._plan.seed, Stream.EVALUATION, iteration, count)
        ]

    def _challenge(
        self, best: Best | None, evaluation: Evaluation
    ) -> tuple[Best | None, float | None]:
        """The better of `best` and the evaluated policy, and the latter's mean return."""
        policy, iteration, episodes = evaluation
        self._failures.review_evaluation(iteration, episodes)
        returns = summarise_returns(episodes)
        if returns is None:
            return best, None
        if best is None or returns.return_mean >= best.return_mean:
            best = Best(policy, iteration, returns.return_mean)
        return best, returns.return_mean

    def _measured_again(self, best: Best | None) -> Best | None:
        """Its return in the environment as it was says nothing of this one."""
        if best is None:
            return None
        episodes = self._algorithm.play(best.policy, self._evaluation(best.iteration))
        return self._challenge(None, Evaluation(best.policy, best.iteration, episodes))[0]

    def _is_done(self) -> bool:
        budget, (totals, _, best) = self._plan.budget, self._now
        return (
            (budget.steps is not None and totals.steps >= budget.steps)
            or (budget.seconds is not None and totals.seconds >= budget.seconds)
            or (budget.until is not None and best is not None and best.return_mean >= budget.until)
        )

    def _latest(self) -> SavedPolicy:
        policy = self._algorithm.policy(self._now.state)
        return SavedPolicy(
            policy, self._algorithm.rules, self._now.totals.iteration, self._fingerprint
        )

    def _best_or_latest(self, best: Best | None) -> SavedPolicy:
        if best is None:
            return self._latest()
        return SavedPolicy(best.policy, self._algorithm.rules, best.iteration, self._fingerprint)

    def _write_checkpoint(self) -> None:
        totals, state, best = self._now
        policy, learnt = self._latest().to_checkpoint(), self._algorithm.to_checkpoint(state)
        tensors = {**policy.tensors, **learnt.tensors}
        facts = {**policy.facts, **learnt.facts, **msgspec.structs.asdict(totals)}
        if best:
            tensors.update(policy_tensors(best.policy, "best"))
            facts["best"] = {"iteration": best.iteration, "return_mean": best.return_mean}
        keep = self._plan.run_options.keep_checkpoints
        self._folder.save_checkpoint(totals.iteration, Checkpoint(tensors, facts), keep=keep)
        self._folder.save_best(self._best_or_latest(best).to_checkpoint())

    def _restore(self, checkpoint: Checkpoint) -> Progress:
        best = None
        if saved := best_in(checkpoint):
            own = self._plan.architecture.network
            policy = with_network(saved.policy, own and own.source)
            best = Best(policy, saved.iteration, checkpoint.facts["best"]["return_mean"])
        totals = msgspec.convert(checkpoint.facts, Totals)
        return Progress(totals, self._algorithm.from_checkpoint(checkpoint), best)
