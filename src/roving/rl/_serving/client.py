"""`rl.PolicyClient`. It needs no extra."""

import functools
import math
import os
import reprlib
import secrets
import threading
import uuid
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Self

import msgspec

from roving._errors import RovingError, UsageError
from roving._web.tokens import given_token
from roving.rl._serving.calls import LARGEST, Json
from roving.rl._serving.connections import Connections

_LOST = "unknown_episode", "episode_abandoned", "episode_ended"


class EpisodeLost(RovingError):
    """An episode is not open: the server restarted, or it was abandoned or ended. Start another."""

    __module__ = "roving.rl"


class _Episode:
    def __init__(self, name: str) -> None:
        self.name = name
        self.lock = threading.Lock()
        # At random, so that another client's start with the same id is not taken for a retry.
        self.sequence = secrets.randbits(48)
        self.reward = 0.0
        """Not sent yet. The server could not use it before the next observation anyway."""


class PolicyClient:
    """Plays episodes against `roving serve`. Threads may share it.

    Args:
        url: As the server prints it, such as "http://127.0.0.1:9900".
        token: By default, `ROVING_TOKEN`.
        ca_file: For https, a certificate to trust in place of the system's.
        retry_seconds: How long a call is sent again after it first fails.
    """

    __module__ = "roving.rl"

    def __init__(
        self,
        url: str,
        token: str | None = None,
        *,
        ca_file: str | os.PathLike[str] | None = None,
        retry_seconds: float = 30.0,
    ) -> None:
        if not (isinstance(retry_seconds, int | float) and 0 <= retry_seconds < math.inf):
            raise UsageError(f"retry_seconds cannot be {retry_seconds!r}. Give a number from 0.")
        self._url, token = url, given_token(token)
        trusted = None if ca_file is None else os.fspath(ca_file)
        self._connections = Connections(url, token, trusted, retry_seconds)
        self._episodes: dict[str, _Episode] = {}
        self._copy = functools.partial(
            type(self), url, token, ca_file=trusted, retry_seconds=retry_seconds
        )

    def start_episode(self, episode_id: str | None = None, training_enabled: bool = True) -> str:
        """Returns its id. Without training, it gets the best actions and is not learnt from."""
        episode = _Episode(uuid.uuid4().hex if episode_id is None else episode_id)
        self._send("/start_episode", episode, {"training_enabled": training_enabled})
        self._episodes[episode.name] = episode
        return episode.name

    def get_action(self, episode_id: str, observation: Any) -> Any:
        """An int for a Discrete space. Otherwise a NumPy array, or without NumPy a list."""
        action = self._step("/get_action", episode_id, {"observation": observation})["action"]
        return action if isinstance(action, int) else _array_maker()(action)

    def log_action(self, episode_id: str, observation: Any, action: Any) -> None:
        """In place of `get_action`, for an action that something else chose."""
        self._step("/log_action", episode_id, {"observation": observation, "action": action})

    def log_returns(self, episode_id: str, reward: float) -> None:
        """Add to the reward for the last action. It travels with the episode's next call."""
        episode = self._find(episode_id)
        with episode.lock:
            total = math.nan
            with suppress(TypeError, ValueError, OverflowError):
                total = math.nan if isinstance(reward, str) else episode.reward + float(reward)
            if not abs(total) <= LARGEST:
                raise UsageError(
                    f"reward cannot be {reprlib.repr(reward)}. Give a finite number, and keep the "
                    f"sum for one action within {LARGEST:g} either way."
                )
            episode.reward = total

    def end_episode(self, episode_id: str, observation: Any, truncated: bool = False) -> None:
        """Give `truncated` if it was cut short, as by a time limit, and could have gone on."""
        fields = {"observation": observation, "truncated": truncated}
        self._step("/end_episode", episode_id, fields)
        self._episodes.pop(episode_id, None)

    def close(self) -> None:
        """Close its connections. A later call opens one again."""
        self._connections.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker gets a client of its own, with no episodes."""
        return self._copy, ()

    def __repr__(self) -> str:
        return f"<PolicyClient {self._url}>"

    def _find(self, name: str) -> _Episode:
        if episode := self._episodes.get(name):
            return episode
        raise EpisodeLost(
            f"This client has no open episode {name!r}: it has ended, was lost, or was not "
            "started here. Call start_episode."
        )

    def _step(self, path: str, name: str, fields: Json) -> Json:
        episode = self._find(name)
        with episode.lock:
            try:
                reply = self._send(path, episode, fields | {"reward": episode.reward})
            except UsageError:
                raise  # It changed nothing, so the episode can go on.
            except BaseException:
                # It may or may not have counted, and going on could count a reward twice.
                self._episodes.pop(name, None)
                raise
            episode.reward = 0.0
        return reply

    def _send(self, path: str, episode: _Episode, fields: Json) -> Json:
        episode.sequence += 1
        try:
            call = fields | {"episode_id": episode.name, "sequence": episode.sequence}
            body = msgspec.json.encode(call, enc_hook=_as_lists)
        except (TypeError, ValueError, OverflowError) as error:
            advice = "Give numbers, arrays, and lists and dicts of them."
            raise UsageError(f"{path[1:]} cannot send {error}. {advice}") from None
        status, text = self._connections.post(path, body)
        reply = None
        with suppress(msgspec.DecodeError, UnicodeError):
            reply = msgspec.json.decode(text, type=Json)
        if reply is not None and status == 200:
            return reply
        if reply is not None and "error" in reply and status < 500:
            raise (EpisodeLost if reply.get("code") in _LOST else UsageError)(reply["error"])
        raise RovingError(
            f"{self._url} answered {path} with status {status}: {text[:200]!r}. "
            "Check that it is `roving serve`, and look at its output."
        )


def _as_lists(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise TypeError(f"a {type(value).__name__}")
    return value.tolist()


@functools.cache
def _array_maker() -> Callable[[Any], Any]:
    try:
        import numpy as np
    except ImportError:
        return lambda action: action

    def as_array(action: Any) -> Any:
        array = np.array(action)
        return array.astype(np.float32) if array.dtype.kind == "f" else array

    return as_array
