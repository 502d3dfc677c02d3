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
from typing import Any, Generic, NamedTuple, TypeVar

import msgspec
import numpy as np
from msgspec import Struct

from roving.rl._math.arrays import Array
from roving.rl._serving.episodes import ActionRequest, OpenEpisode, ServedPolicy
from roving.rl._serving.requests import (
    Call,
    EndEpisode,
    GetAction,
    Json,
    LogAction,
    LogReturns,
    RequestError,
    StartEpisode,
)
from roving.rl._serving.schemas import Schemas
from roving.rl._settings import Count, Positive


class ServerSettings(Struct, frozen=True, kw_only=True):
    """The settings of a server, whether it learns or not. They may change on a resume."""

    abandon_seconds: Positive = 600.0
    """An episode with no call for this long is closed as truncated, and its return left out."""
    max_open_episodes: Count = 10_000
    """While this many episodes are open, a new one is refused."""


T = TypeVar("T")

_MOST_REMEMBERED = 20_000
_NEW = "Start a new one."


class CallId(NamedTuple):
    """The key by which a repeated call is recognised."""

    sequence: int
    digest: int


class _LastCall(NamedTuple):
    call_id: CallId
    reply: Json


@dataclass(slots=True)
class _Entry(Generic[T]):
    episode: T | None
    """The episode, or None once it has closed."""
    heard: float
    last_call: _LastCall | None = None
    was_abandoned: bool = False


class EpisodeTable(Generic[T]):
    """The open episodes, how the others closed, and the last reply to each."""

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

    def earlier_reply(self, name: str, call_id: CallId | None) -> Json | None:
        entry = self._open.get(name) or self._closed.get(name)
        if (
            entry
            and not entry.was_abandoned
            and entry.last_call
            and entry.last_call.call_id == call_id
        ):
            return entry.last_call.reply
        return None

    def open(self, name: str, begin: Callable[[], T]) -> None:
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
        self._open[name] = _Entry(begin(), self._clock())

    def find(self, name: str, call_id: CallId | None) -> T:
        """The open episode that a new call is for."""
        if (entry := self._open.get(name)) is None:
            raise self._not_open(name)
        if (
            call_id
            and entry.last_call
            and call_id.sequence <= (last := entry.last_call.call_id.sequence)
        ):
            raise RequestError(
                409,
                "out_of_sequence",
                f"Episode {name!r} has had sequence {last}, and this is another call with "
                f"{call_id.sequence}. Give a new call a higher number, and send a retry unchanged.",
            )
        assert entry.episode is not None
        return entry.episode

    def record(self, name: str, call_id: CallId | None, reply: Json) -> None:
        entry = self._open[name]
        self._open.move_to_end(name)
        entry.heard = self._clock()
        if call_id:
            entry.last_call = _LastCall(call_id, reply)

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

    def _not_open(self, name: str) -> RequestError:
        if (entry := self._closed.get(name)) is None:
            cause = "It was never started, or the server has restarted since"
            return RequestError(
                404, "unknown_episode", f"There is no episode {name!r}. {cause}. {_NEW}"
            )
        if entry.was_abandoned:
            cause = f"it had no call for abandon_seconds, {self._settings.abandon_seconds:g} s"
            return RequestError(
                410, "episode_abandoned", f"Episode {name!r} was closed: {cause}. {_NEW}"
            )
        return RequestError(409, "episode_ended", f"Episode {name!r} has ended already. {_NEW}")


Reply = Json | RequestError


class _Waiting(NamedTuple):
    """A call that is sound, and waits for the network."""

    call: GetAction | LogAction
    call_id: CallId | None
    request: ActionRequest


class Service:
    """Answers calls, in batches."""

    def __init__(
        self,
        policy: ServedPolicy,
        schemas: Schemas,
        settings: ServerSettings,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.schemas, self._policy = schemas, policy
        self._episodes = EpisodeTable[OpenEpisode](settings, clock)
        self._actions = self._batches = self._ended = 0

    def answer(self, calls: Sequence[Call]) -> list[Reply]:
        """Answer as if one by one, but with one pass of the network for as many as can share it."""
        self._episodes.close_abandoned()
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
            "open_episodes": len(self._episodes),
            "ended_episodes": self._ended,
            "abandoned_episodes": self._episodes.abandoned,
            "actions": self._actions,
            "batches": self._batches,
        }

    def status(self) -> Json:
        self._episodes.close_abandoned()
        return self.metrics()

    def _admit(self, call: Call) -> Json | _Waiting:
        """Check a call, and answer it at once unless it needs the network."""
        name, call_id = call.episode_id or uuid.uuid4().hex, _call_id_of(call)
        if (reply := self._episodes.earlier_reply(name, call_id)) is not None:
            return reply
        if isinstance(call, StartEpisode):
            return self._start(name, call_id, call.training_enabled)
        episode = self._episodes.find(name, call_id)
        episode.refuse_excess(call.reward)
        if isinstance(call, EndEpisode):
            return self._end(call, call_id, episode)
        if isinstance(call, LogReturns):
            episode.add_reward(call.reward)
            return self._record(name, call_id, {})
        observation, logged = self.schemas.observation_row(call.observation, call.mask), None
        if isinstance(call, LogAction):
            logged = self.schemas.action_row(call.action)
            self.schemas.refuse_forbidden(observation, logged)
        return _Waiting(call, call_id, ActionRequest(episode, observation, logged))

    def _start(self, name: str, call_id: CallId | None, training_enabled: bool) -> Json:
        self._episodes.open(name, lambda: self._policy.begin(training_enabled))
        trains = self._episodes.find(name, None).trains
        return self._record(name, call_id, {"episode_id": name, "training_enabled": trains})

    def _act(self, waiting: Sequence[_Waiting]) -> list[Json]:
        responses, replies = self._policy.act([each.request for each in waiting]), []
        for (call, call_id, request), (action, pending) in zip(waiting, responses, strict=True):
            episode, is_logged = request.episode, request.logged is not None
            self._close_step(episode, call.reward, request.observation, is_last=False)
            episode.pending = pending
            episode.has_logged_actions |= is_logged
            reply = {} if is_logged else {"action": _plain(action)}
            replies.append(self._record(call.episode_id, call_id, reply))
        self._actions += len(waiting)
        self._batches += 1
        return replies

    def _end(self, call: EndEpisode, call_id: CallId | None, episode: OpenEpisode) -> Json:
        if call.truncated and call.observation is None:
            message = "A truncated episode is valued by where it stood. Give its last observation."
            raise RequestError(422, "invalid", message)
        last = None
        if call.observation is not None:
            last = self.schemas.observation_row(call.observation, call.mask, is_last=True)
        self._close_step(episode, call.reward, last if call.truncated else None, is_last=True)
        reply = {"return": episode.accumulator.total, "steps": episode.accumulator.steps}
        self._record(call.episode_id, call_id, reply)
        self._episodes.close(call.episode_id)
        self._ended += 1
        return reply

    def _close_step(
        self, episode: OpenEpisode, reward: float, outcome: Array | None, is_last: bool
    ) -> None:
        episode.add_reward(reward)
        if (step := episode.close_step(outcome)) and episode.trains:
            self._policy.learn_from(episode, step, is_last)

    def _record(self, name: str, call_id: CallId | None, reply: Json) -> Json:
        self._episodes.record(name, call_id, reply)
        return reply


def _call_id_of(call: Call) -> CallId | None:
    if call.sequence is None:
        return None
    return CallId(call.sequence, hash((type(call), msgspec.json.encode(call, order="sorted"))))


def _plain(action: Any) -> Any:
    return action.tolist() if isinstance(action, np.ndarray | np.generic) else action
