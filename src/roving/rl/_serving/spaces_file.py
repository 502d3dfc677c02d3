"""A file of spaces, for a simulator that is no Gymnasium environment. Its keys are Gymnasium's."""

import math
import reprlib
from pathlib import Path
from typing import Annotated, Any, Literal, NoReturn

import numpy as np
from gymnasium import spaces
from msgspec import Meta

from roving._config.documents import Document, read_table
from roving._config.parsing import parse
from roving._errors import RovingError, UsageError, unknown
from roving.rl._envs.environment import (
    Environment,
    actions_of,
    has_pixels,
    is_image,
    observations_of,
)
from roving.rl._policy.files import SPACES_PREFIX

Keys = tuple[str, ...]
Space = spaces.Space[Any]

_KEYS = {
    "Box": ("shape", "low", "high", "dtype"),
    "Discrete": ("n", "start"),
    "MultiDiscrete": ("nvec",),
    "MultiBinary": ("n",),
    "Dict": ("spaces",),
    "Tuple": ("spaces",),
}
_MOST_NUMBERS = 10_000_000
_Size = Annotated[int, Meta(ge=1, le=_MOST_NUMBERS)]
_Start = Annotated[int, Meta(ge=-_MOST_NUMBERS, le=_MOST_NUMBERS)]
_Dtype = Literal["float32", "uint8", "int32", "int64"]
_EXAMPLE = 'observations = {type = "Box", shape = [4]} and actions = {type = "Discrete", n = 2}'


def read_spaces(path: str) -> Environment:
    document, table = read_table(path, f"It needs, say, {_EXAMPLE}.")
    reader, sides = _Reader(document), ("observations", "actions")
    reader.refuse_other_keys(table, sides, ())
    for side in sides:
        if side not in table:
            raise UsageError(f"{path} has no {side}. It needs, say, {_EXAMPLE}.")
    observations, actions = (reader.space(table[side], (side,)) for side in sides)
    name = SPACES_PREFIX + Path(path).stem
    return Environment(
        name=name,
        make=_no_environment,
        from_function=True,
        task=None,
        time_limit=None,
        observations=observations_of(name, observations),
        actions=actions_of(name, actions),
        source_code="",
        pixels=has_pixels(observations),
        is_image=is_image(observations),
    )


def _no_environment() -> NoReturn:
    raise RovingError("Only clients can play a run that was given --spaces.")


class _Reader:
    def __init__(self, document: Document) -> None:
        self._document = document

    def space(self, table: object, keys: Keys) -> Space:
        if not isinstance(table, dict):
            advice = 'Give a table, such as {type = "Discrete", n = 2}.'
            raise self._error(keys, f"{keys[-1]} cannot be {reprlib.repr(table)}. {advice}")
        kind = self._kind(table, keys)
        self.refuse_other_keys(table, ("type", *_KEYS[kind]), keys)
        if (needed := _KEYS[kind][0]) not in table:
            raise self._error(keys, f"A {kind} needs {needed}. Add it to {'.'.join(keys)}.")
        match kind:
            case "Box":
                return self._box(table, keys)
            case "Discrete":
                start = self._value(table, keys, "start", _Start, 0)
                return spaces.Discrete(self._value(table, keys, "n", _Size), start=start)
            case "MultiDiscrete":
                return spaces.MultiDiscrete(list(self._sizes(table, keys, "nvec", sum)))
            case "MultiBinary":
                return spaces.MultiBinary(self._sizes(table, keys, "n", math.prod))
        return self._composite(kind, table["spaces"], (*keys, "spaces"))

    def refuse_other_keys(self, table: dict[str, Any], known: Keys, keys: Keys) -> None:
        for key in table:
            if key not in known:
                raise self._error((*keys, key), str(unknown("key", key, known)))

    def _kind(self, table: dict[str, Any], keys: Keys) -> str:
        if "type" not in table:
            raise self._error(keys, f"{'.'.join(keys)} needs a type: {', '.join(_KEYS)}.")
        written = str(table["type"])
        for kind in _KEYS:
            if kind.lower() == written.strip().lower().replace("_", ""):
                return kind
        raise self._error((*keys, "type"), str(unknown("type", written, _KEYS)))

    def _box(self, table: dict[str, Any], keys: Keys) -> Space:
        shape = self._sizes(table, keys, "shape", math.prod)
        dtype = np.dtype(self._value(table, keys, "dtype", _Dtype, "float32"))
        if keys[0] == "observations":
            for key in table.keys() & {"low", "high"}:
                message = f"{key} has no effect on observations, which are normalised. Drop it."
                raise self._error((*keys, key), message)
            if dtype != np.float32 and (dtype != np.uint8 or len(keys) > 1):
                message = "dtype has an effect only as uint8, on an image that is no part. Drop it."
                raise self._error((*keys, "dtype"), message)
            return spaces.Box(0, 255, shape, dtype.type)
        low, high = (self._bound(table, keys, key, shape, dtype) for key in ("low", "high"))
        if (low > high).any():
            raise self._error((*keys, "low"), "low is above high. Swap them.")
        return spaces.Box(low, high, shape, dtype.type)

    def _bound(
        self, table: dict[str, Any], keys: Keys, key: str, shape: tuple[int, ...], dtype: Any
    ) -> Any:
        if key not in table:
            raise self._error(keys, f"A Box of actions needs low and high. Add {key}.")
        try:
            given = np.array(table[key], np.float64)
            with np.errstate(all="ignore"):
                bound = np.broadcast_to(given, shape).astype(dtype)
            if given.shape in ((), shape) and np.allclose(bound, given):
                return bound
        except (ValueError, TypeError, OverflowError):
            pass
        advice = f"Give one {dtype} number, or a list of shape {list(shape)}."
        raise self._error((*keys, key), f"{key} cannot be {reprlib.repr(table[key])}. {advice}")

    def _composite(self, kind: str, parts: object, keys: Keys) -> Space:
        if keys[0] == "actions":
            raise self._error(
                keys[:1], f"actions cannot be a {kind}. Use a MultiDiscrete or a Box."
            )
        if kind == "Dict" and isinstance(parts, dict) and parts:
            return spaces.Dict({key: self.space(parts[key], (*keys, key)) for key in sorted(parts)})
        if kind == "Tuple" and isinstance(parts, list) and parts:
            return spaces.Tuple([self.space(part, (*keys, str(n))) for n, part in enumerate(parts)])
        wanted = "a table of spaces by name" if kind == "Dict" else "a list of spaces"
        raise self._error(keys, f"spaces cannot be {reprlib.repr(parts)}. Give {wanted}.")

    def _sizes(self, table: dict[str, Any], keys: Keys, key: str, total: Any) -> tuple[int, ...]:
        sizes: tuple[int, ...] = self._value(table, keys, key, tuple[_Size, ...])
        if not sizes or total(sizes) > _MOST_NUMBERS:
            advice = f"Give sizes such as [4], for at most {_MOST_NUMBERS:,} numbers."
            raise self._error((*keys, key), f"{key} cannot be {reprlib.repr(table[key])}. {advice}")
        return sizes

    def _value(
        self, table: dict[str, Any], keys: Keys, key: str, declared: Any, default: object = None
    ) -> Any:
        try:
            return parse(key, table.get(key, default), declared)
        except UsageError as error:
            raise self._error((*keys, key), str(error).replace(", or none", "")) from None

    def _error(self, keys: Keys, message: str) -> UsageError:
        # A list's items have no keys to find a line by, so the list's own line stands for them.
        named = next((keys[:index] for index, key in enumerate(keys) if key.isdigit()), keys)
        return UsageError(f"In {self._document.place_of(named or keys)}: {message}")
