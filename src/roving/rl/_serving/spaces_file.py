"""`--spaces`: a file of spaces, with Gymnasium's keys, for a simulator that is no environment."""

import math
import reprlib
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, NoReturn

import numpy as np
from gymnasium import spaces
from msgspec import Meta

from roving import RovingError, UsageError
from roving.rl._envs.environment import (
    Environment,
    actions_of,
    has_pixels,
    is_image,
    observations_of,
)
from roving.rl._policy import masks
from roving.rl._policy.spaces import MASK_KEY
from roving.rl._policy_files import SPACES_PREFIX
from roving.settings import Document, parse, read_table, unknown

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
    """Read a file of spaces, as an environment that cannot be built."""
    document, table = read_table(path, f"It needs, say, {_EXAMPLE}.")
    top, sides = _Table(document, (), table), ("observations", "actions")
    top.refuse_other_keys(*sides, MASK_KEY)
    for side in sides:
        if side not in table:
            raise UsageError(f"{path} has no {side}. It needs, say, {_EXAMPLE}.")
    observations, actions = (top.space_in(table[side], side) for side in sides)
    has_mask = top.value(MASK_KEY, bool, False)
    if has_mask and isinstance(actions, spaces.Box):
        raise top.error(f"{MASK_KEY} needs actions that are choices. Drop it.", MASK_KEY)
    name = SPACES_PREFIX + Path(path).stem
    observed, taken = observations_of(name, observations), actions_of(name, actions)
    source = masks.source_of(observed, taken, {MASK_KEY: True} if has_mask else {})
    return Environment(
        name=name,
        make=_no_environment,
        from_function=True,
        task=None,
        time_limit=None,
        observations=masks.masked(observed, taken, source),
        actions=taken,
        source_code="",
        pixels=has_pixels(observations),
        is_image=is_image(observations),
    )


def _no_environment() -> NoReturn:
    raise RovingError("Only clients can play a run that was given --spaces.")


class _Table(NamedTuple):
    """A table of the file, and the keys that lead to it."""

    document: Document
    path: tuple[str, ...]
    given: dict[str, Any]

    def space_in(self, inner: object, *keys: str) -> Space:
        if not isinstance(inner, dict):
            advice = 'Give a table, such as {type = "Discrete", n = 2}.'
            raise self.error(f"{keys[-1]} cannot be {reprlib.repr(inner)}. {advice}", *keys)
        return _Table(self.document, (*self.path, *keys), inner).space()

    def space(self) -> Space:
        kind = self.kind()
        self.refuse_other_keys("type", *_KEYS[kind])
        if (needed := _KEYS[kind][0]) not in self.given:
            raise self.error(f"A {kind} needs {needed}. Add it to {'.'.join(self.path)}.")
        match kind:
            case "Box":
                return self.box()
            case "Discrete":
                return spaces.Discrete(self.value("n", _Size), start=self.value("start", _Start, 0))
            case "MultiDiscrete":
                return spaces.MultiDiscrete(list(self.sizes("nvec", sum)))
            case "MultiBinary":
                return spaces.MultiBinary(self.sizes("n", math.prod))
        if self.path[0] == "actions":
            raise self.error(f"actions cannot be a {kind}. Use a MultiDiscrete or a Box.")
        parts = self.given["spaces"]
        if kind == "Dict" and isinstance(parts, dict) and parts:
            return spaces.Dict({k: self.space_in(parts[k], "spaces", k) for k in sorted(parts)})
        if kind == "Tuple" and isinstance(parts, list) and parts:
            return spaces.Tuple([self.space_in(x, "spaces", str(n)) for n, x in enumerate(parts)])
        wanted = "a table of spaces by name" if kind == "Dict" else "a list of spaces"
        raise self.wrong("spaces", wanted)

    def kind(self) -> str:
        if "type" not in self.given:
            raise self.error(f"{'.'.join(self.path)} needs a type: {', '.join(_KEYS)}.")
        written = str(self.given["type"])
        for kind in _KEYS:
            if kind.lower() == written.strip().lower().replace("_", ""):
                return kind
        raise self.error(str(unknown("type", written, _KEYS)), "type")

    def box(self) -> Space:
        shape = self.sizes("shape", math.prod)
        dtype = np.dtype(self.value("dtype", _Dtype, "float32"))
        if self.path[0] == "observations":
            if bounds := sorted(self.given.keys() & {"low", "high"}):
                message = "has no effect on observations, which are normalised. Drop it."
                raise self.error(f"{bounds[0]} {message}", bounds[0])
            takes_bytes = len(self.path) == 1 or len(shape) in (2, 3)
            if dtype != np.float32 and not (dtype == np.uint8 and takes_bytes):
                raise self.error(
                    "dtype has an effect only as uint8, on an image. Drop it.", "dtype"
                )
            return spaces.Box(0, 255, shape, dtype.type)
        low, high = (self.bound(key, shape, dtype) for key in ("low", "high"))
        if (low > high).any():
            raise self.error("low is above high. Swap them.", "low")
        return spaces.Box(low, high, shape, dtype.type)

    def bound(self, key: str, shape: tuple[int, ...], dtype: Any) -> Any:
        if key not in self.given:
            raise self.error(f"A Box of actions needs low and high. Add {key}.")
        with suppress(ValueError, TypeError, OverflowError), np.errstate(all="ignore"):
            given = np.array(self.given[key], np.float64)
            bound = np.broadcast_to(given, shape).astype(dtype)
            if given.shape in ((), shape) and np.allclose(bound, given):
                return bound
        raise self.wrong(key, f"one {dtype} number, or a list of shape {list(shape)}")

    def sizes(self, key: str, total: Any) -> tuple[int, ...]:
        sizes: tuple[int, ...] = self.value(key, tuple[_Size, ...])
        if not sizes or total(sizes) > _MOST_NUMBERS:
            raise self.wrong(key, f"sizes such as [4], for at most {_MOST_NUMBERS:,} numbers")
        return sizes

    def value(self, key: str, declared: Any, default: object = None) -> Any:
        try:
            return parse(key, self.given.get(key, default), declared)
        except UsageError as error:
            raise self.error(str(error).replace(", or none", ""), key) from None

    def refuse_other_keys(self, *known: str) -> None:
        for key in self.given:
            if key not in known:
                raise self.error(str(unknown("key", key, known)), key)

    def wrong(self, key: str, wanted: str) -> UsageError:
        return self.error(f"{key} cannot be {reprlib.repr(self.given[key])}. Give {wanted}.", key)

    def error(self, message: str, *within: str) -> UsageError:
        keys = (*self.path, *within)
        # A list's items have no keys to find a line by, so the list's own line stands for them.
        named = next((keys[:index] for index, key in enumerate(keys) if key.isdigit()), keys)
        return UsageError(f"In {self.document.place_of(named or keys)}: {message}")
