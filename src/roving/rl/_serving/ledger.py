"""Which episodes are open, how the others closed, and which calls have been answered already."""

import time
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from roving.rl._serving.calls import Json, Refusal
from roving.rl._serving.settings import ServerSettings

T = TypeVar("T")

_MOST_REMEMBERED = 20_000
_NEW = "Start a new one."


class Stamp(NamedTuple):
    """What a call is known by, if it comes again."""

    sequence: int
    digest: int


class _Receipt(NamedTuple):
    stamp: Stamp
    reply: Json


@dataclass(slots=True)
class _Entry(Generic[T]):
    episode: T | None
    """None once it has closed."""
    heard: float
    receipt: _Receipt | None = None
    was_abandoned: bool = False


class Ledger(Generic[T]):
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
