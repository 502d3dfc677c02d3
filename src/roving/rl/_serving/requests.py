"""The requests that a client may send, and the refusals. The docstrings are the OpenAPI page's."""

from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

LARGEST = 1e9
"""The limit on any number that is sent. Its square, summed over a batch, still fits a float32."""

EpisodeId = Annotated[str, Meta(min_length=1, max_length=200)]
Reward = Annotated[float, Meta(ge=-LARGEST, le=LARGEST)]
Json = dict[str, Any]


class RequestError(Exception):
    """A call that was turned down, and so has changed nothing."""

    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(message)
        self.status, self.code = status, code


def invalid(message: str) -> RequestError:
    return RequestError(422, "invalid", message)


class _Call(Struct, kw_only=True, forbid_unknown_fields=True):
    sequence: Annotated[int, Meta(ge=0)] | None = None


class StartEpisode(_Call, kw_only=True):
    """Begin an episode."""

    episode_id: EpisodeId | None = None
    training_enabled: bool = True


class GetAction(_Call, kw_only=True):
    """Ask the policy what to do."""

    episode_id: EpisodeId
    observation: Any
    reward: Reward = 0.0
    mask: Any = None


class LogAction(_Call, kw_only=True):
    """Report an action that something other than the policy chose."""

    episode_id: EpisodeId
    observation: Any
    action: Any
    reward: Reward = 0.0
    mask: Any = None


class LogReturns(_Call, kw_only=True):
    """Add to the reward for the last action."""

    episode_id: EpisodeId
    reward: Reward


class EndEpisode(_Call, kw_only=True):
    """End an episode. One that is truncated needs its last observation."""

    episode_id: EpisodeId
    observation: Any = None
    reward: Reward = 0.0
    truncated: bool = False
    mask: Any = None


Call = StartEpisode | GetAction | LogAction | LogReturns | EndEpisode

CALLS: dict[str, type[Call]] = {
    "/start_episode": StartEpisode,
    "/get_action": GetAction,
    "/log_action": LogAction,
    "/log_returns": LogReturns,
    "/end_episode": EndEpisode,
}
_BYTE_ORDER_MARK = b"\xef\xbb\xbf"


def read_call(path: str, body: bytes) -> Call:
    """Parse the body that was posted to `path`, or raise `RequestError`."""
    try:
        return msgspec.json.decode(body.removeprefix(_BYTE_ORDER_MARK) or b"{}", type=CALLS[path])
    except msgspec.ValidationError as error:
        fields = ", ".join(CALLS[path].__struct_fields__)
        message = f"The body does not fit {path}: {str(error)[:200]}. It takes {fields}."
        raise invalid(message) from None
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        is_not_finite = b"nan" in body.lower() or b"inf" in body.lower()
        advice = "JSON has no NaN or infinity." if is_not_finite else "Send one object, in UTF-8."
        raise RequestError(400, "not_json", f"The body cannot be read: {error}. {advice}") from None
