"""What the algorithms that learn from a replay buffer share: filling it, and saving it.

The buffer may be gigabytes, so a checkpoint writes only the rollouts that have come since the last,
as a segment, and names the earlier segments that are still in the buffer. Priorities change all the
time, and are in the checkpoint itself.

Unlike the rest of the state, the buffer changes in place. So when an iteration is interrupted, the
rollouts that it added are left out, and so are those that it overwrote.
"""

import logging
import os
from collections.abc import Iterator
from functools import partial
from typing import TypeVar

import numpy as np

from roving import UsageError
from roving.rl._algorithms.gradient import (
    GradientAlgorithm,
    GradientOptions,
    GradientSettings,
    LearnerState,
    constrain,
)
from roving.rl._collect.replay import Replay, Steps
from roving.rl._collect.rollout import RolloutArrays
from roving.rl._math.arrays import Array
from roving.rl._math.returns import NSteps, n_steps
from roving.rl._settings import Count, Given
from roving.rl._training.algorithm import MemoryNeed
from roving.runs import Checkpoint

notices = logging.getLogger("roving.rl")

# Writing a segment, or reading one, takes a few times its size in memory.
_SEGMENT_BYTES = 32 << 20


class OffPolicySettings(GradientSettings, frozen=True, kw_only=True):
    rollout_steps: Count = 32
    """The steps that each environment takes in a rollout."""
    iteration_steps: Count = 5_000
    """The steps between lines of metrics."""
    minibatch_size: Count = 128
    """The samples in one gradient step."""
    replay_size: Count = 100_000
    """The steps that the replay buffer holds in the driver's memory, rounded up to rollouts."""
    warmup_steps: Count = 1_000
    """The steps in the replay buffer before learning begins."""
    n_step: Count = 3
    """The rewards in each target before it bootstraps. No target looks past its rollout's end."""
    extra_loss: str | None = None
    """A JAX function to add to the loss, or its module:name."""


class OffPolicyOptions(GradientOptions, frozen=True, kw_only=True):
    save_replay: bool = True
    """Save the replay buffer with checkpoints. Without one, a run that resumes first gathers
    warmup_steps. resume_from takes the buffer over if the environment, reward_clip and the shape of
    a rollout are the same, and no callback called into the environments."""


S = TypeVar("S", bound=OffPolicySettings)


def targets_of(settings: OffPolicySettings, steps: Steps | RolloutArrays) -> NSteps:
    """The parts of the n-step targets for a rollout's steps."""
    return n_steps(steps.rewards, steps.terminated, steps.valid, settings.gamma, settings.n_step)


class OffPolicy(GradientAlgorithm[S]):
    """An algorithm whose `learn` stores each rollout, and then draws from all that are stored."""

    Options = OffPolicyOptions

    _replay: Replay | None = None
    _segments: dict[str, range]
    """The numbers of the rollouts in each segment, oldest first."""
    _lead: int | None = None
    """How far the rollouts' numbers are ahead of the states' versions."""

    @property
    def priority_exponent(self) -> float:
        """How strongly steps with large errors are preferred."""
        return 0

    def store(
        self, state: LearnerState, rollout: RolloutArrays, actions: Array, priorities: Array = 1.0
    ) -> Replay:
        """Add a rollout to the buffer, with its `actions` as they are to be drawn."""
        steps = Steps(
            rollout.observations, actions, rollout.rewards, rollout.terminated, rollout.valid
        )
        if self._replay and not self._replay.fits(steps):
            self._replay = None
            notices.warning(
                "The saved replay buffer has rollouts of another shape, so this run gathers its "
                "own. To keep it, give the rollout_steps and the environments that it had."
            )
        replay = self._replay or self._new_replay(steps)
        self._lead = replay.count - state.version
        replay.add(steps, targets_of(self.settings, steps), priorities)
        return replay

    def is_warm(self, replay: Replay) -> bool:
        """Whether there are enough steps to learn from."""
        return replay.size >= (1 if replay.is_full else self.settings.warmup_steps)

    def resolve_settings(self, given: Given) -> S:
        settings = super().resolve_settings(given)
        most = min(settings.n_step, settings.rollout_steps)
        settings = constrain(settings, given, "n_step", most, "at most rollout_steps")
        most = min(settings.warmup_steps, settings.replay_size)
        return constrain(settings, given, "warmup_steps", most, "at most replay_size")

    def memory_needs(self) -> Iterator[MemoryNeed]:
        yield from super().memory_needs()
        size = self.step_bytes * self.settings.replay_size
        yield MemoryNeed("The replay", size, "Lower replay_size.")

    def _new_replay(self, like: Steps) -> Replay:
        self._segments = {}
        self._replay = Replay(self.settings.replay_size, like, self.priority_exponent)
        return self._replay

    # Checkpoints.

    def to_checkpoint(self, state: LearnerState) -> Checkpoint:
        learnt, replay = super().to_checkpoint(state), self._replay
        if not (replay and self.config.options.save_replay):
            return learnt
        stop = replay.count if self._lead is None else state.version + self._lead
        saved = max((numbers.stop for numbers in self._segments.values()), default=0)
        new = replay.held(range(saved, stop))
        most = max(_SEGMENT_BYTES // (self.step_bytes * self.batch_steps), 1)
        for start in new[::most]:
            # After falling back to an older checkpoint, the same numbers are of other rollouts.
            name = f"replay-{start:09d}-{os.urandom(4).hex()}"
            self._segments[name] = range(start, min(start + most, stop))
        self._segments = {name: each for name, each in self._segments.items() if replay.held(each)}

        def contents(numbers: range) -> Checkpoint:
            return Checkpoint(replay.rollouts(numbers)._asdict(), {})

        tensors = dict(learnt.tensors)
        if self.priority_exponent:
            tensors["replay.priorities"] = replay.priorities(range(stop))
        ends = {name: [numbers.start, numbers.stop] for name, numbers in self._segments.items()}
        segments = {name: partial(contents, numbers) for name, numbers in self._segments.items()}
        return Checkpoint(tensors, {**learnt.facts, "replay": ends}, segments)

    def from_checkpoint(self, checkpoint: Checkpoint) -> LearnerState:
        state = super().from_checkpoint(checkpoint)
        saved = {name: range(*ends) for name, ends in checkpoint.facts.get("replay", {}).items()}
        self._replay, self._lead, problems = None, None, []
        for name, numbers in saved.items() if checkpoint.segments else ():
            try:
                rollouts = Steps(**checkpoint.segments[name]().tensors)
            except KeyError:
                problems.append(f"The segment {name} was never written.")
            except UsageError as error:
                problems.append(getattr(error, "evidence", str(error)))
            else:
                stop = max(each.stop for each in saved.values())
                self._restore(rollouts, numbers, stop, checkpoint.tensors.get("replay.priorities"))
                self._segments[name] = numbers
        if self._replay and not (self.config.options.save_replay or self.config.continues):
            notices.warning(
                f"With save_replay=false, the saved replay buffer of {self._replay.size:,} steps "
                "is deleted as new checkpoints replace the old. This start still learns from it. "
                "To keep it, stop the run now, and resume with save_replay=true."
            )
        if problems:
            notices.warning(
                f"The replay buffer lacks {len(problems)} of its {len(saved)} segments, and the "
                f"run goes on with the other {self._replay.size if self._replay else 0:,} steps. "
                f"{problems[0]}"
            )
        elif state.version and not self._replay:
            steps = self.settings.warmup_steps
            notices.info(f"There is no replay buffer to go on with. Gathering {steps:,} steps.")
        return state

    def _restore(self, rollouts: Steps, numbers: range, stop: int, priorities: Array) -> None:
        """Put back a segment's rollouts. It ends with `numbers`, and `priorities` with `stop`."""
        replay = self._replay or self._new_replay(Steps(*(part[0] for part in rollouts)))
        later = stop - numbers.stop
        if (count := min(len(rollouts.valid), replay.capacity - later)) <= 0:
            return
        rollouts = Steps(*(part[-count:] for part in rollouts))
        own = np.ones(rollouts.valid.shape, np.float32)
        if self.priority_exponent and priorities is not None:
            known = priorities[: max(len(priorities) - later, 0)][-count:]
            # An update that diverged has left priorities that are not numbers.
            own[count - len(known) :] = np.nan_to_num(known, nan=1, posinf=1)
        targets = targets_of(self.settings, Steps(*(part.swapaxes(0, 1) for part in rollouts)))
        replay.count = numbers.stop - count
        replay.add(rollouts, NSteps(*(part.swapaxes(0, 1) for part in targets)), own)
