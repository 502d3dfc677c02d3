"""What each call to the server does, and the table of episodes that the calls change.

It knows no HTTP, and one thread makes every call. A call is checked in full before it changes
anything, so one that is refused can be sent again. One that has been answered is recognised if it
comes again, and gets the same reply.
"""

import time
import uuid
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import msgspec
import numpy as np

from roving.rl._math.arrays import Array
from roving.rl._serving.episodes import OpenEpisode
from roving.rl._serving.policies import ActionRequest, Clients, InferenceOnly
from roving.rl._serving.requests import (
    Call,
    EndEpisode,
    GetAction,
    Json,
    LogAction,
    LogReturns,
    RequestError,
    StartEpisode,
    invalid,
)
from roving.rl._serving.schemas import Schemas
from roving.rl._settings import Count, Positive

Reply = Json | RequestError

_MOST_REMEMBERED = 20_000


class ServerSettings(msgspec.Struct, frozen=True, kw_only=True):
    """The settings of a server, whether it learns or not. They may change on a resume."""

    abandon_seconds: Positive = 600.0
    """An episode with no call for this long is closed as truncated, and its return left out."""
    max_open_episodes: Count = 10_000
    """While this many episodes are open, a new one is refused."""


class _CallId(NamedTuple):
    """The key by which a repeated call is recognised."""

    sequence: int
    digest: int


@dataclass(slots=True)
class _Entry:
    """What is kept of an episode's calls, also for a while after it has closed."""

    episode: OpenEpisode | None
    heard: float = 0.0
    last_call: _CallId | None = None
    last_reply: Json | None = None
    was_abandoned: bool = False


class _Waiting(NamedTuple):
    """A call that is sound, and waits for the network."""

    call: GetAction | LogAction
    call_id: _CallId | None
    request: ActionRequest


class Service:
    """Answers calls, in batches."""

    def __init__(
        self,
        policy: Clients | InferenceOnly,
        schemas: Schemas,
        settings: ServerSettings,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.schemas, self._policy, self._settings, self._clock = schemas, policy, settings, clock
        # In both, the episode that has been silent for longest is first.
        self._open: OrderedDict[str, _Entry] = OrderedDict()
        self._closed: OrderedDict[str, _Entry] = OrderedDict()
        self._actions = self._batches = self._ended = self._abandoned = 0

    def answer(self, calls: Sequence[Call]) -> list[Reply]:
        """Answer as if one by one, but with one pass of the network for as many as can share it."""
        self._close_abandoned()
        replies: dict[int, Reply] = {}
        batch: dict[str | None, tuple[int, _Waiting]] = {}

        def act() -> None:
            indices, waiting = zip(*batch.values(), strict=True)
            replies.update(zip(indices, self._act(waiting), strict=True))
            batch.clear()

        for index, call in enumerate(calls):
            if call.episode_id in batch:  # It may be a retry of the one that is waiting.
                act()
            try:
                outcome = self._admit(call)
            except RequestError as refusal:
                replies[index] = refusal
                continue
            if isinstance(outcome, _Waiting):
                batch[call.episode_id] = index, outcome
            else:
                replies[index] = outcome
        if batch:
            act()
        return [replies[index] for index in range(len(calls))]

    def metrics(self) -> Json:
        """The totals since the server started. Any thread may ask."""
        return self._policy.metrics() | {
            "open_episodes": len(self._open),
            "ended_episodes": self._ended,
            "abandoned_episodes": self._abandoned,
            "actions": self._actions,
            "batches": self._batches,
        }

    def status(self) -> Json:
        self._close_abandoned()
        return self.metrics()

    def _admit(self, call: Call) -> Json | _Waiting:
        """Check a call, and answer it at once unless it needs the network."""
        name, call_id = call.episode_id or uuid.uuid4().hex, _call_id_of(call)
        entry = self._open.get(name) or self._closed.get(name)
        if entry and entry.last_call == call_id and entry.last_reply is not None:
            return entry.last_reply
        if isinstance(call, StartEpisode):
            return self._start(name, call_id, call.training_enabled)
        if entry is None or (episode := entry.episode) is None:
            raise self._not_open(name, entry)
        if call_id and entry.last_call and call_id.sequence <= (last := entry.last_call.sequence):
            raise RequestError(
                409,
                "out_of_sequence",
                f"Episode {name!r} has had sequence {last}, and this is another call with "
                f"{call_id.sequence}. Give a new call a higher number, and send a retry unchanged.",
            )
        episode.refuse_excess(call.reward)
        if isinstance(call, EndEpisode):
            return self._end(call, call_id, episode)
        if isinstance(call, LogReturns):
            episode.reward += call.reward
            return self._record(name, call_id, {})
        observation, logged = self.schemas.observation_row(call.observation, call.mask), None
        if isinstance(call, LogAction):
            logged = self.schemas.action_row(call.action)
            self.schemas.refuse_forbidden(observation, logged)
        return _Waiting(call, call_id, ActionRequest(episode, observation, logged))

    def _start(self, name: str, call_id: _CallId | None, training_enabled: bool) -> Json:
        if name in self._open:
            message = f"Episode {name!r} is open already. End it, or start one with another id."
            raise RequestError(409, "episode_open", message)
        if len(self._open) >= self._settings.max_open_episodes:
            raise RequestError(
                429,
                "too_many_episodes",
                f"{len(self._open):,} episodes are open, which is the limit. End some, or start "
                "the server with a higher max_open_episodes.",
            )
        self._closed.pop(name, None)
        self._open[name] = _Entry(episode := self._policy.begin(training_enabled))
        return self._record(name, call_id, {"episode_id": name, "training_enabled": episode.trains})

    def _act(self, waiting: Sequence[_Waiting]) -> list[Json]:
        responses, replies = self._policy.act([each.request for each in waiting]), []
        for (call, call_id, request), (action, pending) in zip(waiting, responses, strict=True):
            episode, is_logged = request.episode, request.logged is not None
            self._close_step(episode, call.reward, request.observation, is_last=False)
            episode.pending = pending
            episode.has_logged_actions |= is_logged
            plain = action.tolist() if isinstance(action, np.ndarray | np.generic) else action
            reply = {} if is_logged else {"action": plain}
            replies.append(self._record(call.episode_id, call_id, reply))
        self._actions += len(waiting)
        self._batches += 1
        return replies

    def _end(self, call: EndEpisode, call_id: _CallId | None, episode: OpenEpisode) -> Json:
        last = None
        if call.observation is not None:
            last = self.schemas.observation_row(call.observation, call.mask, is_last=True)
        elif call.truncated:
            raise invalid(
                "A truncated episode is valued by where it stood. Give its last observation."
            )
        self._close_step(episode, call.reward, last if call.truncated else None, is_last=True)
        reply = {"return": episode.accumulator.total, "steps": episode.accumulator.steps}
        self._record(call.episode_id, call_id, reply)
        self._close(call.episode_id)
        self._ended += 1
        return reply

    def _close_step(
        self, episode: OpenEpisode, reward: float, outcome: Array | None, is_last: bool
    ) -> None:
        episode.reward += reward
        if (step := episode.close_step(outcome)) and episode.trains:
            assert isinstance(self._policy, Clients)
            self._policy.learn_from(episode, step, is_last)

    def _record(self, name: str, call_id: _CallId | None, reply: Json) -> Json:
        entry = self._open[name]
        self._open.move_to_end(name)
        entry.heard = self._clock()
        if call_id:
            entry.last_call, entry.last_reply = call_id, reply
        return reply

    def _close(self, name: str) -> None:
        entry = self._closed[name] = self._open.pop(name)
        entry.episode = None
        if len(self._closed) > _MOST_REMEMBERED:
            self._closed.popitem(last=False)

    def _close_abandoned(self) -> None:
        long_ago = self._clock() - self._settings.abandon_seconds
        while self._open:
            name, entry = next(iter(self._open.items()))
            if entry.heard > long_ago:
                break
            entry.was_abandoned, entry.last_reply = True, None
            self._abandoned += 1
            self._close(name)

    def _not_open(self, name: str, entry: _Entry | None) -> RequestError:
        status, code, fact = 409, "episode_ended", f"Episode {name!r} has ended already"
        if entry is None:
            cause = "It was never started, or the server has restarted since"
            status, code, fact = 404, "unknown_episode", f"There is no episode {name!r}. {cause}"
        elif entry.was_abandoned:
            cause = f"it had no call for abandon_seconds, {self._settings.abandon_seconds:g} s"
            status, code, fact = 410, "episode_abandoned", f"Episode {name!r} was closed: {cause}"
        return RequestError(status, code, f"{fact}. Start a new one.")


def _call_id_of(call: Call) -> _CallId | None:
    if call.sequence is None:
        return None
    return _CallId(call.sequence, hash((type(call), msgspec.json.encode(call, order="sorted"))))
