"""`rl.PolicyClient`, and the connections that it keeps open and retries on. It needs no extra."""

import functools
import http.client
import logging
import math
import numbers
import os
import random
import reprlib
import secrets
import ssl
import threading
import time
import uuid
from collections import deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from typing import Any, Self
from urllib.parse import urlsplit

import msgspec

from roving import RovingError, UsageError
from roving._web.tokens import given_token
from roving.rl._serving.requests import LARGEST, Json

notices = logging.getLogger("roving.rl")

# The server is full, or a proxy cannot reach it.
_PASSING_STATUSES = {408, 429, 502, 503, 504}
_SECONDS_FOR_A_REPLY = 30.0
_FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 1.0
_QUIET_ATTEMPTS = 6
# Apart from the global one, which a simulator may have seeded.
_jitter = random.SystemRandom()


class Connections:
    """A client's connections to one server. Each is used by one thread at a time."""

    def __init__(
        self, url: str, token: str | None, ca_file: str | None, retry_seconds: float
    ) -> None:
        self._idle: deque[http.client.HTTPConnection] = deque()
        self._owner = os.getpid()
        self._url, self._retry_seconds = url, retry_seconds
        try:
            parts = urlsplit(url)
            if parts.scheme not in ("http", "https") or not parts.hostname or " " in url:
                raise ValueError(url)
            self._host, self._prefix = parts.hostname, parts.path.rstrip("/")
            self._port = parts.port or (443 if parts.scheme == "https" else 80)
        except (ValueError, AttributeError, TypeError):
            message = f"url cannot be {url!r}. Give the server's, such as http://127.0.0.1:9900."
            raise UsageError(message) from None
        if ca_file and parts.scheme == "http":
            raise UsageError(f"ca_file has no effect on {url}. Use https://, or drop ca_file.")
        try:
            is_tls = parts.scheme == "https"
            self._tls = ssl.create_default_context(cafile=ca_file) if is_tls else None
        except OSError as error:
            message = f"Cannot use {ca_file} as ca_file: {error.strerror}. Give a PEM certificate."
            raise UsageError(message) from None
        self._headers = {"Content-Type": "application/json"}
        if token:
            self._headers["Authorization"] = f"Bearer {token}"

    def post(self, path: str, body: bytes) -> tuple[int, bytes]:
        """Send a request until it is answered, and return the status and the body.

        `retry_seconds` counts from the first failure, since one long silence would otherwise use it
        all.
        """
        deadline, attempts, pause = math.inf, 0, _FIRST_PAUSE
        while True:
            was_idle, refusal = bool(self._idle), None
            try:
                status, reply = self._post_once(path, body)
                if status not in _PASSING_STATUSES:
                    return status, reply
                refusal, cause = (status, reply), f"status {status}"
            except ssl.SSLCertVerificationError as error:
                raise RovingError(
                    f"The certificate of {self._url} is not trusted: {error.verify_message}. Use "
                    "a host name that it is for, and if it is self-signed give it as ca_file."
                ) from None
            except (OSError, http.client.HTTPException) as error:
                self.close()  # The others are likely to be dead too.
                if was_idle and not attempts and not isinstance(error, TimeoutError):
                    attempts += 1
                    continue  # Servers close connections that have been idle for long.
                cause = str(error).strip()[:200] or type(error).__name__
            deadline = min(deadline, time.monotonic() + self._retry_seconds)
            if (left := deadline - time.monotonic()) <= 0:
                if refusal:
                    return refusal
                raise RovingError(
                    f"No answer from {self._url} in {self._retry_seconds:g} s: {cause}. Check "
                    "that `roving serve` is running there, and whether it is http or https."
                )
            if (attempts := attempts + 1) == _QUIET_ATTEMPTS:
                notices.warning(f"Waiting up to {left:.0f} s more for {self._url}: {cause}.")
            time.sleep(min(pause * _jitter.uniform(0.5, 1), left))
            pause = min(2 * pause, _LONGEST_PAUSE)

    def close(self) -> None:
        try:  # `suppress` may be gone already, if the interpreter is shutting down.
            while True:
                self._idle.pop().close()
        except IndexError:
            pass

    __del__ = close

    def _post_once(self, path: str, body: bytes) -> tuple[int, bytes]:
        connection = self._take()
        try:
            connection.request("POST", self._prefix + path, body, self._headers)
            response = connection.getresponse()
            reply = response.read()
        except BaseException:
            connection.close()
            raise
        self._idle.append(connection)
        return response.status, reply

    def _take(self) -> http.client.HTTPConnection:
        if self._owner != os.getpid():  # After a fork, the parent would get this one's replies.
            self._owner = os.getpid()
            self.close()
        with suppress(IndexError):
            return self._idle.pop()
        if self._tls:
            return http.client.HTTPSConnection(
                self._host, self._port, timeout=_SECONDS_FOR_A_REPLY, context=self._tls
            )
        return http.client.HTTPConnection(self._host, self._port, timeout=_SECONDS_FOR_A_REPLY)


_LOST = "unknown_episode", "episode_abandoned", "episode_ended"
_INFERENCE_MODES = "local", "remote"


class EpisodeLost(RovingError):
    """An episode is not open: the server restarted, or it was abandoned or ended. Start another."""

    __module__ = "roving.rl"


class _Episode:
    def __init__(self, name: str, trains: bool) -> None:
        self.name, self.trains = name, trains
        self.lock = threading.Lock()
        # At random, so that another client's start with the same id is not taken for a retry.
        self.sequence = secrets.randbits(48)
        self.reward = 0.0
        """The reward that is not sent yet. The server cannot use it before the next observation."""
        self.is_truncated = False
        """Whether the last action's `info` said so."""


class PolicyClient:
    """Plays episodes against `roving serve`. Threads may share it.

    A call that is cut off, meets 30 s of silence or finds the server full is sent again, and counts
    once. A client can be sent to workers, but an episode belongs to the one that started it.
    It also takes the calls of RLlib's `PolicyClient`, for one agent.

    Args:
        url: As the server prints it, such as "http://127.0.0.1:9900".
        token_or_mode: By position, `inference_mode` if it is one, and otherwise `token`.
        update_interval: How old the policy may be, in seconds. It is always the newest, so None,
            with which RLlib's local mode keeps an old one, is refused.
        session: RLlib's. Any but None is refused.
        address: RLlib's name for `url`.
        inference_mode: "local" or "remote". In both, the server chooses the actions.
        token: By default, `ROVING_TOKEN`.
        ca_file: For https, a certificate to trust in place of the system's.
        retry_seconds: How long a call is sent again after it first fails.

    Raises:
        UsageError: An argument is wrong. Every call also raises this if the server refuses it, as
            for a wrong token or observation; its episode can then go on. A call that gets no
            answer within `retry_seconds` raises `RovingError`, and its episode is lost.

    Example:
        with rl.PolicyClient("http://127.0.0.1:9900") as client:
            episode = client.start_episode()
            observation, _ = env.reset()
            terminated = truncated = False
            while not (terminated or truncated):
                action = client.get_action(episode, observation)
                observation, reward, terminated, truncated, _ = env.step(action)
                client.log_returns(episode, reward)
            client.end_episode(episode, observation, truncated=not terminated)
    """

    __module__ = "roving.rl"

    local = False
    """Whether actions are chosen in this process, which programs for RLlib ask."""

    def __init__(
        self,
        url: str | None = None,
        token_or_mode: str | None = None,
        update_interval: float | None = 10.0,
        session: None = None,
        *,
        address: str | None = None,
        inference_mode: str | None = None,
        token: str | None = None,
        ca_file: str | os.PathLike[str] | None = None,
        retry_seconds: float = 30.0,
    ) -> None:
        if not (isinstance(retry_seconds, int | float) and 0 <= retry_seconds < math.inf):
            raise UsageError(f"retry_seconds cannot be {retry_seconds!r}. Give a number from 0.")
        if token_or_mode in _INFERENCE_MODES:
            inference_mode = _given_once("inference_mode", token_or_mode, inference_mode)
            if token is None:  # With no other to be found, the word can only be the token too.
                token = given_token() or token_or_mode
        else:
            token = _given_once("token", token_or_mode, token)
        _check_rllib_options(inference_mode, update_interval, session)
        url, token = _given_once("url, or address,", url, address) or "", given_token(token)
        self.address = url
        trusted = None if ca_file is None else os.fspath(ca_file)
        self._connections = Connections(url, token, trusted, retry_seconds)
        self._episodes: dict[Hashable, _Episode] = {}
        self._copy = functools.partial(
            type(self), url, token=token, ca_file=trusted, retry_seconds=retry_seconds
        )

    def start_episode(self, episode_id: Hashable = None, training_enabled: bool = True) -> Any:
        """Begin an episode, and return its id.

        Args:
            episode_id: A string, a number or a UUID. By default, a random string.
            training_enabled: With False, the episode gets the best actions and is not learnt from.

        Raises:
            UsageError: The id is open already, or the server has as many episodes as it may.
        """
        if episode_id is None:
            episode_id = uuid.uuid4().hex
        if not isinstance(episode_id, str | numbers.Real | uuid.UUID):
            shown = reprlib.repr(episode_id)
            raise UsageError(f"episode_id cannot be {shown}. Give a string, a number or a UUID.")
        episode = _Episode(str(episode_id), _as_flag("training_enabled", training_enabled))
        self._send("/start_episode", episode, {"training_enabled": episode.trains})
        self._episodes[episode_id] = episode
        return episode_id

    def get_action(
        self, episode_id: Hashable | Sequence[Hashable], observation: Any, *, mask: Any = None
    ) -> Any:
        """Ask the server for the action to take.

        Args:
            episode_id: What `start_episode` returned, or a list of those.
            observation: As the environment gives it. With a list of ids, a dict of them by id.
            mask: The actions that are allowed, if the environment gives them in its info or from
                `action_masks()`. With a list of ids, a dict of them by id.

        Returns:
            An int for a `Discrete` space, and otherwise a NumPy array, or without NumPy a list.
            With a list of ids, a dict of actions by id. If one of those is refused, the episodes
            before it in the list are given up.

        Raises:
            UsageError: The observation or the mask does not fit the server's spaces, or the policy
                needs a mask and there is none.
            EpisodeLost: The episode is not open.
        """
        if isinstance(episode_id, list | tuple):
            return self._get_actions(episode_id, observation, mask)
        action = self._step("/get_action", episode_id, _observed(observation, mask))["action"]
        return action if isinstance(action, int) else _array_maker()(action)

    def log_action(
        self, episode_id: Hashable, observation: Any, action: Any, *, mask: Any = None
    ) -> None:
        """Report an action that something else chose, in place of calling `get_action`.

        Raises:
            UsageError: The observation, the action or the mask does not fit the server's spaces,
                or the mask forbids the action.
            EpisodeLost: The episode is not open.
        """
        self._step("/log_action", episode_id, _observed(observation, mask) | {"action": action})

    def log_returns(
        self,
        episode_id: Hashable,
        reward: float,
        info: Any = None,
        multiagent_done_dict: None = None,
    ) -> None:
        """Add to the reward for the last action. It travels with the episode's next call.

        Args:
            episode_id: What `start_episode` returned.
            reward: A finite number.
            info: The step's info, which is not sent. Its "TimeLimit.truncated" is the default for
                `truncated` in `end_episode`.
            multiagent_done_dict: RLlib's. Any but None is refused.

        Raises:
            UsageError: The reward is not one finite number, or is too large.
            EpisodeLost: The episode is not open.
        """
        episode = self._find(episode_id)
        if multiagent_done_dict is not None or isinstance(reward, Mapping):
            raise UsageError(
                "The server has one agent in an episode, so it takes neither multiagent_done_dict "
                "nor a dict as reward. Start an episode for each agent, and give each a number."
            )
        facts = info if isinstance(info, Mapping) else {}
        if episode.trains and not facts.get("training_enabled", True):
            raise UsageError(
                'info["training_enabled"] cannot keep one step from being learnt from. Give '
                "training_enabled=False to start_episode."
            )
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
            episode.is_truncated |= bool(facts.get("TimeLimit.truncated"))

    def end_episode(
        self,
        episode_id: Hashable,
        observation: Any,
        truncated: bool | None = None,
        *,
        mask: Any = None,
    ) -> None:
        """End an episode.

        Args:
            episode_id: What `start_episode` returned.
            observation: The last observation. It may be None unless the episode was truncated.
            truncated: True if it was cut short, as by a time limit, and could have gone on.
            mask: The last observation's action mask, by which a truncated episode is valued.
                Without it, every action counts as allowed.

        Raises:
            UsageError: The observation does not fit the server's space.
            EpisodeLost: The episode is not open.
        """
        if truncated is None:
            truncated = self._find(episode_id).is_truncated
        fields = _observed(observation, mask) | {"truncated": _as_flag("truncated", truncated)}
        self._step("/end_episode", episode_id, fields)
        self._episodes.pop(episode_id, None)

    def update_policy_weights(self) -> None:
        """Return at once, since every action comes from the server's newest policy already."""

    def close(self) -> None:
        """Close its connections. A later call opens one again."""
        self._connections.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as a new client of the same server, with no episodes."""
        return self._copy, ()

    def __repr__(self) -> str:
        return f"<PolicyClient {self.address}>"

    def _get_actions(
        self, names: Sequence[Hashable], observations: Any, masks: Any
    ) -> dict[Hashable, Any]:
        episodes = {name: self._find(name) for name in names}
        masks = dict.fromkeys(episodes) if masks is None else masks
        for what, given in ("observation", observations), ("mask", masks):
            if not (isinstance(given, Mapping) and episodes.keys() <= given.keys()):
                raise UsageError(f"With a list of ids, {what} must be a dict that has each id.")
        actions = {}
        try:
            for name in episodes:
                actions[name] = self.get_action(name, observations[name], mask=masks[name])
        except BaseException:
            # The caller never gets these actions, so their episodes cannot go on.
            for name in actions:
                self._episodes.pop(name, None)
            raise
        return actions

    def _find(self, name: Hashable) -> _Episode:
        if episode := self._episodes.get(name):
            return episode
        raise EpisodeLost(
            f"This client has no open episode {name!r}: it has ended, was lost, or was not "
            "started here. Call start_episode."
        )

    def _step(self, path: str, name: Hashable, fields: Json) -> Json:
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
            episode.reward, episode.is_truncated = 0.0, False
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
            f"{self.address} answered {path} with status {status}: {text[:200]!r}. "
            "Check that it is `roving serve`, and look at its output."
        )


def _observed(observation: Any, mask: Any) -> Json:
    return {"observation": observation} | ({} if mask is None else {"mask": mask})


def _given_once(name: str, by_position: str | None, by_name: str | None) -> str | None:
    if by_position is not None and by_name is not None:
        raise UsageError(f"{name} was given twice. Give it once.")
    return by_name if by_position is None else by_position


def _check_rllib_options(mode: str | None, update_interval: object, session: object) -> None:
    """Refuse the options with which RLlib's client would do something that this one does not."""
    if mode not in (None, *_INFERENCE_MODES):
        raise UsageError(f'inference_mode cannot be {mode!r}. Give "local" or "remote".')
    is_refreshed = (
        isinstance(update_interval, numbers.Real) and 0 < float(update_interval) < math.inf
    )
    if mode != "remote" and not is_refreshed:  # RLlib's default is "local".
        raise UsageError(
            f"update_interval cannot be {update_interval!r}: the server chooses each action with "
            "its newest policy, and keeps no older one for a client. Leave it out, or serve a "
            "policy that does not change with `roving serve --policy RUN`."
        )
    if session is not None:
        raise UsageError(
            "session cannot be used: the client keeps connections of its own open. Leave it out, "
            "and give token and ca_file in place of its credentials and certificate."
        )


def _as_flag(name: str, value: object) -> bool:
    with suppress(ValueError):  # An array of several.
        if value in (True, False):
            return bool(value)
    raise UsageError(f"{name} cannot be {reprlib.repr(value)}. Give True or False.")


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
        # The action of a float64 Box may have more digits than float32 holds.
        is_single = array.dtype.kind == "f" and (array.astype(np.float32) == array).all()
        return array.astype(np.float32) if is_single else array

    return as_array
