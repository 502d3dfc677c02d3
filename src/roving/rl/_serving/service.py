"""What each call does. It knows no HTTP, and one thread makes every call.

A call is checked in full before it changes anything, so one that is refused can be sent again.
"""

import time
import uuid
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np

from roving.rl._deep import Array
from roving.rl._serving.agent import Agent, Question
from roving.rl._serving.calls import (
    Call,
    EndEpisode,
    GetAction,
    Json,
    LogAction,
    LogReturns,
    Refusal,
    StartEpisode,
)
from roving.rl._serving.episode import OpenEpisode
from roving.rl._serving.forms import Forms
from roving.rl._serving.ledger import Ledger, Stamp
from roving.rl._serving.settings import ServerSettings

Answer = Json | Refusal


class _Asked(NamedTuple):
    """A call that is sound, and waits for the network."""

    call: GetAction | LogAction
    stamp: Stamp | None
    question: Question


class Service:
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
        """As if one by one, but with one pass of the network for as many as can share it."""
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
        """Since the server started. Any thread may ask."""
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
