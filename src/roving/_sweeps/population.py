"""Population-based training (Jaderberg et al., 2017, arXiv:1711.09846).

The trainings go in rounds. Each runs to the round's steps and ends, so a population needs no more
machines than any sweep, and the outcome does not depend on which runs were quickest. Then the worst
are replaced. The others resume in their own folders, and each copy starts by `resume_from`.
"""

import contextlib
import gzip
import io
import itertools
import math
import os
import random
import shutil
import tarfile
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from roving._config.parsing import parse
from roving._errors import RovingError, UsageError
from roving._messages import inform
from roving._runner.job_runner import EARLIER_RUN
from roving._runs import checkpoints, outputs
from roving._runs.files import writing
from roving._runs.index import Ending
from roving._runs.record import Record, read_metrics, read_record
from roving._runs.submission import Submission
from roving._runs.tracker import Tracker
from roving._sweeps import history, points, results
from roving._sweeps.history import Trial
from roving._sweeps.member import Member
from roving._sweeps.plan import Plan
from roving._sweeps.points import Distribution, Point, SearchSpace
from roving._sweeps.sweep import Sweep
from roving.backends import DriverSpec

PARENT = "parent"
"""The folder, within a copy's run folder, that has the checkpoint which it starts from."""
_T = TypeVar("_T")
_REPEAT = "_run"
"""A further parameter, the run's number, for a copy that would have another run's folder."""
_ROUNDS = 5
_REPLACED_SHARE = 4
# The most by which a number is changed, as a share of its distribution's range.
_STRIDE = 0.2
_NOT_WITH_PBT = "--seconds", "--until", "--fresh", "--name", "--out", "--on"
# With another environment, a copy's returns could not be compared with its parent's.
_OF_THE_ENVIRONMENT = "env_args", "wrappers", "episode_steps"


class Population(Sweep):
    """A sweep with `--scheduler pbt`."""

    def __init__(self, plan: Plan, on: str | None, options: Mapping[str, Any]) -> None:
        self._training, source = Training(plan.command), plan.source
        self._interval = math.ceil(plan.interval or self._training.steps / _ROUNDS)
        if len(plan.points) < 2:
            raise UsageError("--scheduler pbt needs at least two points, to copy one over another.")
        if self._interval >= self._training.steps:
            raise UsageError(
                f"--interval is {self._interval:,} and the trainings have {self._training.steps:,} "
                "steps, so none would be replaced. Give a shorter one."
            )
        self._training.changeable(plan.points[0], ())
        super().__init__(plan, on, options)
        self._space: SearchSpace = (
            source if isinstance(source, dict) else {k: [p[k] for p in source] for k in source[0]}
        )
        self._founders = {folder: Trial(point) for folder, point in self._points.items()}

    def _recall(self) -> None:
        super()._recall()
        past = self._history
        past.trials, past.length = self._founders | past.trials, self._training.steps
        past.round_end = past.round_end or self._interval
        self._points = {folder: trial.point for folder, trial in past.trials.items()}

    def _has_finished(self, member: Member) -> bool:
        record = read_record(member.folder)
        has_this_round = record and record.budget.get("steps") == self._history.round_end
        return bool(has_this_round) and super()._has_finished(member)

    def _has_more_to_start(self) -> bool:
        return self._history.round_end < self._training.steps

    def _spec(self, member: Member, submission: Submission, slot: int) -> DriverSpec:
        trial, folder, member.goes_on = self._history.trials[member.key], member.folder, True
        words = [
            *points.fill_all(self.plan.command, member.point),
            f"--steps={self._history.round_end}",
        ]
        if trial.parent:
            words.append(f"--set=resume_from={submission.entry.folder}/{PARENT}")
        words += (f"--set={key}={value}" for key, value in trial.inherited.items())
        spec, entry = submission.spec(words, slot), submission.entry
        is_new_copy = (folder / PARENT).exists()
        if entry.has_folder_here or not (is_new_copy or (entry.is_only_in_job and folder.exists())):
            return spec
        packed = outputs.pack_folder(entry, self.submission.settings.ship_limit)
        return spec._replace(bundle=_with_run_folder(spec.bundle, packed))

    def _end(self, member: Member, ending: Ending) -> None:
        if ending.state != "finished" or not self._has_more_to_start():
            return super()._end(member, ending)
        member.ending = ending
        return inform(f"{member.name} has reached {self._history.round_end:,} steps.")

    def folders_to_resume(self) -> list[str]:
        living = [name for name in self._points if not self._history.verdict_on(name)]
        is_on_volume = self.submission.entry.is_on_volume
        return [n for n in living if not is_on_volume or (self.folder / n / PARENT).exists()]

    def _steer(self, running: Sequence[Member]) -> None:
        """Once all have ended a round, replace the worst, and begin the next."""
        if not (self.folder / history.FILE).exists():
            self._save()
        if self._going() or self._waiting():
            return
        living = [member for member in self._members if not member.verdict]
        finished = (m for m in living if m.is_finished and self._has_finished(m))
        done = {m: record for m in finished if (record := read_record(m.folder))}
        for member in done:
            shutil.rmtree(member.folder / PARENT, ignore_errors=True)
        if not (done and self._has_more_to_start()):
            return
        values = self._values_of(done)
        # An iteration may take a run well past the end of its round.
        furthest = max(self._history.round_end, *map(_steps_of, done))
        end = min((furthest // self._interval + 1) * self._interval, self._training.steps)
        rng = random.Random(self._history.round_end)
        scores = {member: values.get(member) for member in living}
        pairs = pair_off(scores, self.plan.ranking.lowest, rng) if furthest < end else []
        copies = dict(self._replace(poor, good, done[good], scores, rng) for poor, good in pairs)
        self._history.round_end = end
        self._save()
        for member in living:
            if verdict := self._history.verdict_on(member.key):
                member.verdict = member.ending = verdict
                inform(f"{member.name} is replaced. {verdict.reason}")
            else:
                member.start_again()
        for member in self._add(copies):
            inform(f"{member.name} ({points.describe(member.point)}) is a copy.")
        inform(f"The trainings go on to {end:,} steps.")

    def _values_of(self, done: Mapping[Member, Record]) -> dict[Member, float | None]:
        """Return each training's value of the metric, as the sweep's table has it."""
        first, record = next(iter(done.items()))
        if limits := [key for key in ("seconds", "until") if record.budget.get(key) is not None]:
            raise UsageError(f"--scheduler pbt counts steps. Drop {limits[0]} from the experiment.")
        found = {member: results.last_metrics(member.folder) for member in done}
        if not any(self._metric in metrics for metrics in found.values()):
            raise self._refuse_metric(first)
        return {member: results.as_number(found[member].get(self._metric)) for member in done}

    def _replace(
        self,
        poor: Member,
        good: Member,
        record: Record,
        scores: Mapping[Member, float | None],
        rng: random.Random,
    ) -> tuple[str, Point]:
        """Prepare a changed copy of `good`, and return the name of its folder and its point."""
        keys = self._training.changeable(good.point, (*record.structural, *_OF_THE_ENVIRONMENT))
        own_seed = {key: poor.point[key] for key in self._training.seeds(poor.point)}
        settings, trials = points.without(good.point, [_REPEAT]), self._history.trials
        point = changed(settings, {key: self._space[key] for key in keys}, rng) | own_seed
        if points.folder_of(point) in trials:
            point[_REPEAT] = str(len(trials))
        folder = points.folder_of(point)
        self._copy_checkpoint(good, self.folder / folder / PARENT)
        # A continued run that is given a learning_rate would not anneal it, as its parent does.
        annealing = record.settings.get("anneal_steps")
        is_lost = annealing and "anneal_steps" not in self._training.settings
        inherited = {"anneal_steps": str(annealing)} if is_lost else {}
        trials[folder] = Trial(
            point, parent=good.key, first_steps=_steps_of(good), inherited=inherited
        )
        assert poor.ending
        value = "not a number" if scores[poor] is None else f"{scores[poor]:.6g}"
        why = f"its {self._metric} was {value}, and that of {good.name} was {scores[good]:.6g}."
        if not poor.is_finished:
            why = f"it had {poor.ending.state}. {poor.ending.reason}".strip()
        trials[poor.key].state = "replaced"
        trials[poor.key].reason = f"At {self._history.round_end:,} steps {why}"
        return folder, point

    def _copy_checkpoint(self, member: Member, destination: Path) -> None:
        """Keep a run's last checkpoint for a copy, since the run itself goes on and deletes it."""
        here = contextlib.nullcontext(member.folder / "checkpoints")
        entry = self.submission.member(member.name, member.point).entry
        run = member.run or Tracker(entry, self.submission.backend)
        with run.reading("checkpoints") if entry.is_on_remote_volume else here as source:
            if not (found := checkpoints.paths(source.parent)):
                raise RovingError(
                    f"{member.name} has no checkpoint to copy. Get its files with `roving fetch "
                    f"{member.name}`, or delete {member.folder} to train it again."
                )
            shutil.rmtree(destination, ignore_errors=True)
            for path in (found[-1], *(source.parent / checkpoints.SEGMENTS).glob("*")):
                copy = destination / path.relative_to(source.parent)
                with writing(copy):
                    copy.parent.mkdir(parents=True, exist_ok=True)
                    try:
                        os.link(path, copy)  # Neither is ever changed.
                    except OSError:
                        shutil.copyfile(path, copy)


def _with_run_folder(bundle: bytes, packed: bytes) -> bytes:
    """Return the sweep's code bundle, with a run folder for the job to go on in."""
    data, added = io.BytesIO(gzip.decompress(bundle)), tarfile.TarInfo(EARLIER_RUN)
    added.size = len(packed)
    with tarfile.open(fileobj=data, mode="a") as archive:
        archive.addfile(added, io.BytesIO(packed))
    return gzip.compress(data.getvalue(), compresslevel=1, mtime=0)


def _steps_of(member: Member) -> int:
    lines = read_metrics(member.folder / "metrics.jsonl")
    return int(lines[-1].get("steps", 0)) if lines else 0


class Training:
    """A `roving train` command, as far as PBT must understand it."""

    def __init__(self, command: list[str]) -> None:
        names = [os.path.basename(word) for word in command]
        if ("roving", "train") not in itertools.pairwise(names):
            raise UsageError(
                "--scheduler pbt copies trainings, so its command must be `roving train`. For any "
                "other, use --scheduler asha."
            )
        self._options: dict[str, list[str]] = {}
        for word, following in zip(command, [*command[1:], ""], strict=True):
            if word.startswith("--"):
                name, has_value, value = word.partition("=")
                self._options.setdefault(name, []).append(value if has_value else following)
        assignments = (text.partition("=") for text in self._options.get("--set", ()))
        self.settings = {key: value for key, _, value in assignments}
        refused = [name for name in _NOT_WITH_PBT if name in self._options]
        if refused := refused + sorted(self.settings.keys() & {"init_from", "resume_from"}):
            raise UsageError(
                "--scheduler pbt decides where each training starts, stops and is kept. Drop "
                f"{refused[0]} from the command."
            )
        if "{" in (steps := self._options.get("--steps", ["{"])[-1]):
            raise UsageError(
                "--scheduler pbt needs one --steps N in the command, for all its runs."
            )
        self.steps: int = parse("steps", steps, int)
        self._command = command

    def seeds(self, point: Point) -> list[str]:
        """Name the parameters that give the seed."""
        return [key for key in point if f"{{{key}}}" in "".join(self._options.get("--seed", ()))]

    def changeable(self, point: Point, fixed: Collection[str]) -> list[str]:
        """Name the parameters that a copy may change: those used only in settings not `fixed`."""
        free = " ".join(v for k, v in self.settings.items() if k.partition(".")[0] not in fixed)
        whole = " ".join(self._command)
        keys = [key for key in point if 0 < free.count(f"{{{key}}}") == whole.count(f"{{{key}}}")]
        if not keys:
            raise UsageError(
                f"--scheduler pbt can change none of {', '.join(point)} in a copy. Add a parameter "
                "for a setting that resume_from can change, as in --set learning_rate={lr}."
            )
        return keys


def pair_off(
    scores: Mapping[_T, float | None], lowest: bool, rng: random.Random
) -> list[tuple[_T, _T]]:
    """Give each of the worst quarter, and each that has no score, one of the best quarter."""
    signed = {key: -s if lowest else s for key, s in scores.items() if s is not None}
    if not (ranked := sorted(signed, key=signed.__getitem__, reverse=True)):
        return []
    count, unscored = max(1, len(scores) // _REPLACED_SHARE), [k for k in scores if k not in signed]
    worst = [*unscored, *reversed(ranked)][: max(count, len(unscored))]
    pairs = [(poor, rng.choice(ranked[:count])) for poor in worst]
    return [(poor, good) for poor, good in pairs if poor in unscored or signed[poor] < signed[good]]


def changed(point: Point, space: SearchSpace, rng: random.Random) -> Point:
    """Move a point a little in each parameter of `space`, and in at least one if that can be."""
    for _ in range(100):
        moved = point | {key: _nearby(point[key], values, rng) for key, values in space.items()}
        if moved != point:
            break
    return moved


def _nearby(text: str, values: Sequence[object] | Distribution, rng: random.Random) -> str:
    if isinstance(values, Distribution):
        return values.moved(text, rng.uniform(-_STRIDE, _STRIDE))
    listed = list(dict.fromkeys(map(str, values)))
    with contextlib.suppress(ValueError):
        listed = sorted(listed, key=float)
    place = listed.index(text) if text in listed else rng.randrange(len(listed))
    return rng.choice(listed[max(0, place - 1) : place + 2])
