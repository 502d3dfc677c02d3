"""Train with any algorithm: the budget, evaluation, the best policy, metrics and checkpoints."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import msgspec

from roving import RovingError
from roving.rl._collect.evaluation import Returns, report, report_seeds, summarise_returns
from roving.rl._collect.evaluator import Episode, EpisodeSpec
from roving.rl._envs.fingerprint import Comparison, Fingerprint
from roving.rl._math.randomness import Stream, seeds
from roving.rl._policy.policy import Policy, policy_tensors
from roving.rl._policy_files import SavedPolicy, best_in
from roving.rl._settings import FALLBACK_EPISODE_STEPS
from roving.rl._training.algorithm import Algorithm, Evaluation, RunConfig
from roving.rl._training.controls import Changes, Controls, TrainingCallback, call_back
from roving.rl._training.loop import Callback, Loop, Row
from roving.rl._training.resuming import taken_over
from roving.rl._training.sinks import open_sinks
from roving.runs import Checkpoint, Interrupted, RunFolder

notices = logging.getLogger("roving.rl")

_RETURN_METRICS = ("return_mean", "return_std", "return_min", "return_max", "length_mean")
_SCORES = ("iteration", "return_mean", "rating", "win_rate", "highest_rating")

# One bad iteration can be chance, when it has few directions.
_PATIENCE = 3

# The highest of many ratings is about this much too high by luck, and a later policy knows more.
_RATING_NOISE = 30

# The final return is measured on up to this many episodes, within this share of the run's steps.
_MOST_REPORTED_EPISODES = 100
_REPORTING_SHARE = 0.1


class Totals(msgspec.Struct, frozen=True):
    """A run's counts over all its attempts."""

    iteration: int = 0
    steps: int = 0
    episodes: int = 0
    seconds: float = 0.0


class Best(NamedTuple):
    """The policy with the highest evaluation, or the latest whose rating is about the highest."""

    policy: Policy
    iteration: int
    return_mean: float
    rating: float | None = None
    win_rate: float | None = None
    """The share of games that it won against random play, if it has a rating."""
    highest_rating: float | None = None
    """The highest of any policy so far."""

    def or_newer(self, new: "Best") -> "Best":
        if new.rating is None or self.highest_rating is None:
            return new if new.return_mean >= self.return_mean else self
        if new.rating < self.highest_rating - _RATING_NOISE:
            return self
        return new._replace(highest_rating=max(new.rating, self.highest_rating))

    def has_reached(self, until: float) -> bool:
        """In self-play, a goal of up to 1 is a win rate, since any policy has such a rating."""
        if self.win_rate is not None and until <= 1:
            return self.win_rate >= until
        return (self.return_mean if self.rating is None else self.rating) >= until


class Progress(NamedTuple):
    """A run's progress, which is all that a checkpoint holds."""

    totals: Totals
    state: Any
    best: Best | None
    changes: Changes = Changes()


class Training(Loop[Progress]):
    """Drives an algorithm to the end of its budget, and keeps the run folder."""

    _folder: RunFolder

    def __init__(
        self,
        folder: RunFolder,
        algorithm: Algorithm[Any, Any],
        further_metrics: Callable[[], Row] = dict,
        comparison: Comparison | None = None,
    ) -> None:
        """Start or resume. `comparison` says how the environment differs from the folder's."""
        self._config = config = algorithm.config
        self._folder = folder
        self._algorithm = algorithm
        self._further_metrics = further_metrics
        self._log: Callback
        self._failures = _FailureMonitor(config, folder)
        if folder.resumed:
            self._now = self._saved = self._restore(folder.resumed)
        elif config.continues:
            is_same = not (comparison and comparison.changes)
            self._now = self._restore(taken_over(config, is_same))
        else:
            self._now = Progress(Totals(), self._algorithm.initial_state(), best=None)
        stored = Fingerprint.stored_in(folder.resumed.facts) if folder.resumed else None
        self._fingerprint = comparison.now if comparison else stored
        if comparison and comparison.changes:
            self._now = self._now._replace(best=self._measured_again(self._now.best))
        self._last_evaluated = self._now.totals.iteration

    @property
    def best(self) -> Best | None:
        return self._now.best

    def run(self, callback: TrainingCallback | None, check_stop: Callable[[], None]) -> None:
        """Iterate until the budget is met, or `callback` says to stop."""
        self._announce()
        names, history = self._config.options.log_to, self._folder.metrics()
        self._folder.rewrite_table(self._algorithm.table(history))
        with open_sinks(names, self._folder.path, self._folder.record, history) as self._log:
            self._save()
            seconds, every = self._now.totals.seconds, self._config.options.checkpoint_seconds
            try:
                self._run_loop(
                    seconds, every, callback and partial(self._ask, callback), check_stop
                )
            except Interrupted:
                iteration = self._now.totals.iteration
                notices.info(f"Saved iteration {iteration:,} in {self._config.path}.")
                raise

    def conclude(self) -> tuple[Policy, Returns, Row]:
        """Keep the best policy, and measure it on new episodes. Any rating comes back in a row.

        The last policy gets its chance even between scheduled evaluations. That stays out of
        the checkpoint, where it would make a longer run depend on where it had paused.
        """
        totals, state, best, _ = self._now
        if self._algorithm.evaluates_alongside or not self._is_evaluated(totals.iteration):
            policy = self._algorithm.policy(state)
            episodes = self._algorithm.evaluate(policy, self._evaluation(totals.iteration))
            evaluation = Evaluation(policy, totals.iteration, episodes)
            best = self._better(best, self._judged(state, evaluation))
        saved = self._saved_policy(best)
        self._folder.save_best(saved.to_checkpoint())
        episodes = self._reported_episodes(saved.policy)
        returns, rated = report(self._config.environment.name, episodes), {}
        if best and best.rating is not None:
            rated = {"rating": best.rating, "win_rate": _win_rate(episodes)}
        self._folder.update(result={"iteration": saved.iteration, **returns._asdict(), **rated})
        return saved.policy, returns, rated

    def _reported_episodes(self, policy: Policy) -> list[Episode]:
        def play(first: int, end: int) -> list[Episode]:
            specs = [EpisodeSpec(seed) for seed in report_seeds(end)[first:]]
            return self._algorithm.evaluate(policy, specs) if specs else []

        if asked := self._config.options.report_episodes:
            return play(0, asked)
        episodes = play(0, count := self._config.settings.eval_episodes)
        if not (returns := summarise_returns(episodes)):
            return episodes
        affordable = int(_REPORTING_SHARE * self._now.totals.steps / returns.length_mean)
        return episodes + play(count, min(affordable, _MOST_REPORTED_EPISODES))

    def _ask(self, callback: TrainingCallback, row: Row) -> object:
        """Call the callback, and keep what it changes."""
        now = self._now
        controls = Controls(self._algorithm, now.state, now.changes)
        with self._algorithm.following_variables():
            returned, changes = call_back(callback, row, controls)
        if changes != now.changes:
            self._now = now._replace(changes=changes)
        return returned

    def _announce(self) -> None:
        config, totals = self._config, self._now.totals
        count, workers = self._algorithm.architecture.parameter_count, self._algorithm.worker_count
        notices.info(
            f"{config.algorithm} on {config.environment.name}: {count:,} parameters, "
            f"seed {config.seed}, workers {workers}, folder {config.path}"
        )
        reached = f"iteration {totals.iteration:,}, after {totals.steps:,} steps"
        if self._is_done():
            notices.info(f"The budget was met at {reached}. Raise it to go on, or add --fresh.")
        elif self._saved:
            notices.info(f"Resuming from {reached}.")
        elif config.continues:
            notices.info(f"Continuing {config.settings.resume_from} from {reached}.")

    def _advance(self, clock: Callable[[], float]) -> Row:
        before, state, best, changes = self._now
        iteration = before.iteration + 1
        specs = self._evaluation(iteration) if self._is_evaluated(iteration) else []
        self._algorithm.changed = changes.settings
        self._algorithm.adjust(before.steps)
        varying = self._algorithm.varying
        done = self._algorithm.iterate(state, iteration, specs)
        evaluation = done.evaluation
        if specs and not evaluation:
            policy = self._algorithm.policy(done.state)
            evaluation = Evaluation(policy, iteration, self._algorithm.evaluate(policy, specs))
        self._failures.review(iteration, done.episodes, done.lost_share)
        failed = sum(episode.failure is not None for episode in done.episodes)
        totals = Totals(
            iteration=iteration,
            steps=before.steps + done.steps,
            episodes=before.episodes + len(done.episodes) - failed,
            seconds=clock(),
        )
        returns = summarise_returns(done.episodes if done.recent is None else done.recent)
        self._failures.review_info(returns)
        row = {
            **msgspec.structs.asdict(totals),
            **{key: getattr(returns, key, None) for key in _RETURN_METRICS},
            "workers": self._algorithm.worker_count,
            "failed_episodes": failed,
            **_further_means("", returns),
            **varying,
            **done.metrics,
            **self._further_metrics(),
        }
        if evaluation:
            judged = self._judged(done.state, evaluation)
            best, returns = self._better(best, judged), summarise_returns(evaluation.episodes)
            if evaluation.episodes:
                self._last_evaluated = iteration
            elif best and iteration > 2 * self._last_evaluated + _PATIENCE:
                # A server has nothing to judge by if its clients choose actions in every episode.
                best = None
                notices.warning(
                    "Most of the run has had no evaluation, so it keeps its latest policy."
                )
            if judged and judged.rating is not None:
                row |= {"rating": judged.rating, "win_rate": judged.win_rate}
            row["eval_return_mean"] = returns and returns.return_mean
            row["eval_return_stderr"] = returns and returns.return_stderr
            row |= _further_means("eval_", returns)
        if done.columns:
            row |= done.columns(row, totals.seconds - before.seconds)
        self._folder.append_metrics(row)
        self._now = Progress(totals, done.state, best, changes)
        self._publish(row)
        return row

    def _publish(self, row: Row) -> None:
        if table := self._algorithm.table([row]):
            self._folder.append_table(table)
        if (every := self._config.options.snapshot_every) and row["iteration"] % every == 0:
            self._folder.save_snapshot(row["iteration"], self._saved_policy().to_checkpoint())
        self._log(row)

    def _add_metrics(self, line: Row) -> None:
        self._folder.append_metrics(line)
        self._log(line)

    def _is_evaluated(self, iteration: int) -> bool:
        every = self._config.settings.eval_every
        return every is not None and iteration % every == 0

    def _evaluation(self, iteration: int) -> list[EpisodeSpec]:
        count = self._config.settings.eval_episodes
        return [
            EpisodeSpec(seed)
            for seed in seeds(self._config.seed, Stream.EVALUATION, iteration, count)
        ]

    def _judged(self, state: Any, evaluation: Evaluation) -> Best | None:
        """Score an evaluated policy, unless all its episodes failed."""
        policy, iteration, episodes = evaluation
        self._failures.report(f"Evaluation of iteration {iteration}", episodes)
        returns = summarise_returns(episodes)
        if returns is None:
            return None
        if (rating := self._algorithm.rating(state, policy, iteration)) is None:
            return Best(policy, iteration, returns.return_mean)
        return Best(policy, iteration, returns.return_mean, rating, _win_rate(episodes), rating)

    def _better(self, best: Best | None, new: Best | None) -> Best | None:
        if best and new and not self._algorithm.keeps_latest:
            return best.or_newer(new)
        return new or best

    def _measured_again(self, best: Best | None) -> Best | None:
        """Evaluate the best policy again, since the environment has changed."""
        if best is None:
            return None
        episodes = self._algorithm.evaluate(best.policy, self._evaluation(best.iteration))
        return self._judged(self._now.state, Evaluation(best.policy, best.iteration, episodes))

    def _is_done(self) -> bool:
        budget, (totals, _, best, _) = self._config.budget, self._now
        return (
            (budget.steps is not None and totals.steps >= budget.steps)
            or (budget.seconds is not None and totals.seconds >= budget.seconds)
            or (budget.until is not None and best is not None and best.has_reached(budget.until))
        )

    def _saved_policy(self, best: Best | None = None) -> SavedPolicy:
        """The policy of `best`, or else the latest."""
        (totals, state, *_), algorithm = self._now, self._algorithm
        policy, iteration = best[:2] if best else (algorithm.policy(state), totals.iteration)
        return SavedPolicy(policy, algorithm.env_spec, iteration, self._fingerprint)

    def _write_checkpoint(self) -> None:
        totals, state, best, changes = self._now
        policy, learnt = self._saved_policy().to_checkpoint(), self._algorithm.to_checkpoint(state)
        tensors = {**policy.tensors, **learnt.tensors}
        facts = {**policy.facts, **learnt.facts, **msgspec.structs.asdict(totals)}
        facts |= changes.to_facts()
        if best:
            tensors.update(policy_tensors(best.policy, "best"))
            scores = {key: getattr(best, key) for key in _SCORES}
            facts["best"] = {key: score for key, score in scores.items() if score is not None}
        keep = self._config.options.keep_checkpoints
        checkpoint = Checkpoint(tensors, facts, learnt.segments)
        self._folder.save_checkpoint(totals.iteration, checkpoint, keep=keep)
        self._folder.save_best(self._saved_policy(best).to_checkpoint())

    def _restore(self, checkpoint: Checkpoint) -> Progress:
        best = None
        if saved := best_in(checkpoint):
            policy = self._algorithm.restored(saved.policy)
            best = Best(policy, *map(checkpoint.facts["best"].get, _SCORES))
        totals, changes = msgspec.convert(checkpoint.facts, Totals), Changes.stored_in(checkpoint)
        for call in changes.calls:
            self._algorithm.call_environments(call)
        return Progress(totals, self._algorithm.from_checkpoint(checkpoint), best, changes)


def _win_rate(episodes: Sequence[Episode]) -> float:
    wins = [episode.reward > 0 for episode in episodes if not episode.failure]
    return sum(wins) / len(wins)


def _further_means(prefix: str, returns: Returns | None) -> Row:
    """The metrics of the episodes' info, and of each of several policies."""
    if returns is None:
        return {}
    of_policies = {f"{name}/{prefix}return_mean": mean for name, mean in returns.policies.items()}
    return {f"{prefix}info_{key}": mean for key, mean in returns.info.items()} | of_policies


class _FailureMonitor:
    """Tells the user about episodes that went wrong, and gives up when most of them do."""

    def __init__(self, config: RunConfig, folder: RunFolder) -> None:
        self._name = config.environment.name
        self._folder = folder
        self._warn_of_truncation = config.episode_limit is None
        self._unseen_keys = set(config.options.info_keys)
        self._failed = 0
        self._next_notice = 1
        self._bad_iterations = 0

    def review(self, iteration: int, episodes: Sequence[Episode], lost_share: float) -> None:
        if self._warn_of_truncation and any(
            episode.hit_limit and episode.steps == FALLBACK_EPISODE_STEPS for episode in episodes
        ):
            self._warn_of_truncation = False
            notices.warning(
                f"Environment {self._name} has no time limit, so episodes are truncated at "
                f"{FALLBACK_EPISODE_STEPS} steps. To choose another limit, set episode_steps and "
                "add --fresh."
            )
        self._bad_iterations = self._bad_iterations + 1 if lost_share > 0.5 else 0
        self.report(f"Iteration {iteration}", episodes, give_up=self._bad_iterations == _PATIENCE)

    def review_info(self, returns: Returns | None) -> None:
        if returns:
            for key in sorted(self._unseen_keys - returns.info.keys()):
                notices.warning(
                    f"info_keys has {key!r}, but none of the first episodes of {self._name} ended "
                    "with a number under that key in its info. Check its spelling."
                )
            self._unseen_keys.clear()

    def report(self, when: str, episodes: Sequence[Episode], *, give_up: bool = False) -> None:
        failures = [episode.failure for episode in episodes if episode.failure]
        if not failures:
            return
        self._failed += len(failures)
        evidence = f"Environment {self._name} {failures[0].summary}."
        log = self._folder.log(f"{when}: {evidence}\n{failures[0].traceback}")
        if give_up:
            raise RovingError(
                f"{evidence} Such failures spoiled most of {_PATIENCE} iterations in a row; "
                f"see {log}. Mend the environment, then run the same command to resume."
            )
        if self._failed >= self._next_notice:
            self._next_notice = 10 * self._failed
            notices.warning(
                f"{evidence} Failed episodes are left out ({self._failed} so far); see {log}."
            )
