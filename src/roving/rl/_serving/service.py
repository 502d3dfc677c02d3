"""What each call does. It knows no HTTP, and one thread makes every call.

A call is checked in full before it changes anything, so one that is refused can be sent again.

Which episodes are open, how the others closed, and which calls have been answered already.
"""

import time
import uuid
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import msgspec
import numpy as np

from roving.rl._policy.layers import Array
from roving.rl._serving.episodes import Agent, OpenEpisode, Question
from roving.rl._serving.requests import (
    Call,
    EndEpisode,
    GetAction,
    Json,
    LogAction,
    LogReturns,
    Refusal,
    StartEpisode,
)
from roving.rl._serving.schemas import Forms
from roving.rl._serving.settings import ServerSettings

T = TypeVar("T")

_MOST_REMEMBERED = 20_000
_NEW = "Start a new one."


class Stamp(NamedTuple):
    """What a call is recognised by, if it comes again."""

    sequence: int
    digest: int


class _Receipt(NamedTuple):
    stamp: Stamp
    reply: Json


@dataclass(slots=True)
class _Entry(Generic[T]):
    episode: T | None
    """The episode, or None once it has closed."""
    heard: float
    receipt: _Receipt | None = None
    was_abandoned: bool = False


class Ledger(Generic[T]):
    """Which episodes are open, how the others closed, and the last reply to each."""

    def __init__(
        self, settings: ServerSettings, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._settings, self._clock = settings, clock
        # In both, the one that has been silent for longest is first.
        self._open: OrderedDict[str, _Entry[T]] = OrderedDict()
        self._closed: OrderedDict[str, _Entry[T]] = OrderedDict()
        self.abandoned = 0

    def __len__(self) -> int:
        return len(self._open)

    def earlier_reply(self, name: str, stamp: Stamp | None) -> Json | None:
        entry = self._open.get(name) or self._closed.get(name)
        if entry and not entry.was_abandoned and entry.receipt and entry.receipt.stamp == stamp:
            return entry.receipt.reply
        return None

    def open(self, name: str, begin: Callable[[], T]) -> None:
        if name in self._open:
            message = f"Episode {name!r} is open already. End it, or start one with another id."
            raise Refusal(409, "episode_open", message)
        if len(self._open) >= self._settings.max_open_episodes:
            raise Refusal(
                429,
                "too_many_episodes",
                f"{len(self._open):,} episodes are open, which is the limit. End some, or start "
                "the server with a higher max_open_episodes.",
            )
        self._closed.pop(name, None)
        self._open[name] = _Entry(begin(), self._clock())

    def find(self, name: str, stamp: Stamp | None) -> T:
        """The open episode that a new call is for."""
        if (entry := self._open.get(name)) is None:
            raise self._not_open(name)
        if stamp and entry.receipt and stamp.sequence <= (last := entry.receipt.stamp.sequence):
            raise Refusal(
                409,
                "out_of_sequence",
                f"Episode {name!r} has had sequence {last}, and this is another call with "
                f"{stamp.sequence}. Give a new call a higher number, and send a retry unchanged.",
            )
        assert entry.episode is not None
        return entry.episode

    def record(self, name: str, stamp: Stamp | None, reply: Json) -> None:
        entry = self._open[name]
        self._open.move_to_end(name)
        entry.heard = self._clock()
        if stamp:
            entry.receipt = _Receipt(stamp, reply)

    def close(self, name: str) -> None:
        entry = self._closed[name] = self._open.pop(name)
        entry.episode = None
        if len(self._closed) > _MOST_REMEMBERED:
            self._closed.popitem(last=False)

    def close_abandoned(self) -> None:
        long_ago = self._clock() - self._settings.abandon_seconds
        while self._open:
            name, entry = next(iter(self._open.items()))
            if entry.heard > long_ago:
                break
            entry.was_abandoned = True
            self.abandoned += 1
            self.close(name)

    def _not_open(self, name: str) -> Refusal:
        if (entry := self._closed.get(name)) is None:
            cause = "It was never started, or the server has restarted since"
            return Refusal(404, "unknown_episode", f"There is no episode {name!r}. {cause}. {_NEW}")
        if entry.was_abandoned:
            cause = f"it had no call for abandon_seconds, {self._settings.abandon_seconds:g} s"
            return Refusal(
                410, "episode_abandoned", f"Episode {name!r} was closed: {cause}. {_NEW}"
            )
        return Refusal(409, "episode_ended", f"Episode {name!r} has ended already. {_NEW}")


Answer = Json | Refusal


class _Asked(NamedTuple):
    """A call that is sound, and waits for the network."""

    call: GetAction | LogAction
    stamp: Stamp | None
    question: Question


class Service:
    """Answers calls, in batches."""

    def __init__(
        self,
        agent: Agent,
        forms: Forms,
        settings: ServerSettings,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.forms, self._agent = forms, agent
        self._ledger = Ledger[OpenEpisode](settings, clock)
        self._actions = self._batches = self._ended = 0

    def answer(self, calls: Sequence[Call]) -> list[Answer]:
        """Answer as if one by one, but with one pass of the network for as many as can share it."""
        self._ledger.close_abandoned()
        answers: dict[int, Answer] = {}
        batch: dict[str | None, tuple[int, _Asked]] = {}

        def decide() -> None:
            indices, asked = zip(*batch.values(), strict=True)
            answers.update(zip(indices, self._decide(asked), strict=True))
            batch.clear()

        for index, call in enumerate(calls):
            if call.episode_id in batch:  # It may be a retry of the one that is waiting.
                decide()
            try:
                outcome = self._admit(call)
            except Refusal as refusal:
                answers[index] = refusal
                continue
            if isinstance(outcome, _Asked):
                batch[call.episode_id] = index, outcome
            else:
                answers[index] = outcome
        if batch:
            decide()
        return [answers[index] for index in range(len(calls))]

    def figures(self) -> Json:
        """The totals since the server started. Any thread may ask."""
        return self._agent.figures() | {
            "open_episodes": len(self._ledger),
            "ended_episodes": self._ended,
            "abandoned_episodes": self._ledger.abandoned,
            "actions": self._actions,
            "batches": self._batches,
        }

    def status(self) -> Json:
        self._ledger.close_abandoned()
        return self.figures()

    def _admit(self, call: Call) -> Json | _Asked:
        """Check a call, and answer it at once unless it needs the network."""
        name, stamp = call.episode_id or uuid.uuid4().hex, _stamp_of(call)
        if (reply := self._ledger.earlier_reply(name, stamp)) is not None:
            return reply
        if isinstance(call, StartEpisode):
            return self._start(name, stamp, call.training_enabled)
        episode = self._ledger.find(name, stamp)
        episode.refuse_excess(call.reward)
        if isinstance(call, EndEpisode):
            return self._end(call, stamp, episode)
        if isinstance(call, LogReturns):
            episode.add_reward(call.reward)
            return self._record(name, stamp, {})
        observation = self.forms.observation_row(call.observation)
        logged = self.forms.action_row(call.action) if isinstance(call, LogAction) else None
        return _Asked(call, stamp, Question(episode, observation, logged))

    def _start(self, name: str, stamp: Stamp | None, training_enabled: bool) -> Json:
        self._ledger.open(name, lambda: self._agent.begin(training_enabled))
        trains = self._ledger.find(name, None).trains
        return self._record(name, stamp, {"episode_id": name, "training_enabled": trains})

    def _decide(self, asked: Sequence[_Asked]) -> list[Json]:
        decisions, replies = self._agent.decide([each.question for each in asked]), []
        for (call, stamp, question), (action, move) in zip(asked, decisions, strict=True):
            episode, is_logged = question.episode, question.logged is not None
            self._close_step(episode, call.reward, question.observation, is_last=False)
            episode.move = move
            episode.has_logged_actions |= is_logged
            reply = {} if is_logged else {"action": _plain(action)}
            replies.append(self._record(call.episode_id, stamp, reply))
        self._actions += len(asked)
        self._batches += 1
        return replies

    def _end(self, call: EndEpisode, stamp: Stamp | None, episode: OpenEpisode) -> Json:
        if call.truncated and call.observation is None:
            message = "A truncated episode is valued by where it stood. Give its last observation."
            raise Refusal(422, "invalid", message)
        last = None if call.observation is None else self.forms.observation_row(call.observation)
        self._close_step(episode, call.reward, last if call.truncated else None, is_last=True)
        reply = {"return": episode.score.total, "steps": episode.score.steps}
        self._record(call.episode_id, stamp, reply)
        self._ledger.close(call.episode_id)
        self._ended += 1
        return reply

    def _close_step(
        self, episode: OpenEpisode, reward: float, outcome: Array | None, is_last: bool
    ) -> None:
        episode.add_reward(reward)
        if (step := episode.close_step(outcome)) and episode.trains:
            self._agent.learn_from(episode, step, is_last)

    def _record(self, name: str, stamp: Stamp | None, reply: Json) -> Json:
        self._ledger.record(name, stamp, reply)
        return reply


def _stamp_of(call: Call) -> Stamp | None:
    if call.sequence is None:
        return None
    return Stamp(call.sequence, hash((type(call), msgspec.json.encode(call, order="sorted"))))


def _plain(action: Any) -> Any:
    return action.tolist() if isinstance(action, np.ndarray | np.generic) else action
