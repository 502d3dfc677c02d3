"""Observations and actions as JSON: checking them, and saying what they must be."""

import reprlib
from types import GenericAlias
from typing import Any

import msgspec
import numpy as np

from roving.rl._math.arrays import Array
from roving.rl._policy import masks
from roving.rl._policy.flat import encode, packed, unpacked
from roving.rl._policy.spaces import (
    MASK_KEY,
    Actions,
    BinnedActions,
    BoxActions,
    Composite,
    Discrete,
    Image,
    Masked,
    MultiBinary,
    MultiDiscrete,
    Observations,
    ShiftedObservations,
    SquashedActions,
    unmasked,
)
from roving.rl._serving.requests import LARGEST, Json, RequestError, invalid

_LEAST_BODY_LIMIT = 1 << 20
# A double at full length, with a comma and some indentation.
_BYTES_A_NUMBER = 40
# A bound of 0.7 is a little less than 0.7 as a float32.
_ROUNDING = 1e-6
# An action on its bound would be infinite before tanh.
_LARGEST_SQUASHED = 1 - 1e-6


class Numbers:
    """The schema of one number, or of nested lists of them."""

    def __init__(
        self, shape: tuple[int, ...], low: Any = -LARGEST, high: Any = LARGEST, whole: bool = False
    ) -> None:
        self._shape, self._whole = shape, whole
        self._low, self._high = (np.broadcast_to(bound, shape) for bound in (low, high))
        slack = 0 if whole else _ROUNDING
        self._least = self._low - slack * abs(self._low)
        self._most = self._high + slack * abs(self._high)
        self._type: Any = float | bool
        for _ in shape:
            self._type = GenericAlias(list, (self._type,))

    def read(self, value: object, name: str) -> Array:
        try:
            numbers = np.array(msgspec.convert(value, self._type), np.float64)
        except (ValueError, OverflowError):  # Text, null, or lists of uneven depth or length.
            shown = reprlib.repr(value)
            hint = " (NaN and infinity often arrive as null)" if "None" in shown else ""
            raise self._refusal(name, f"is {shown.replace('None', 'null')}{hint}") from None
        if numbers.shape != self._shape:
            raise self._refusal(name, f"has shape {list(numbers.shape)}")
        fits = (numbers >= self._least) & (numbers <= self._most)
        if self._whole:
            fits &= numbers == np.rint(numbers)
        if not fits.all():
            place = tuple(np.argwhere(~fits)[0].tolist())
            kind = "a whole number" if self._whole else "a number"
            raise invalid(
                f"{name}{''.join(f'[{index}]' for index in place)} is {numbers[place]:g}. "
                f"Give {kind} from {self._low[place]:g} to {self._high[place]:g}."
            )
        return numbers

    def schema(self) -> Json:
        return self._schema(self._low, self._high)

    def example(self, near: int = 0) -> Any:
        return np.clip(near, self._low, self._high).astype(int if self._whole else float).tolist()

    def _schema(self, low: Array, high: Array) -> Json:
        if not low.ndim:
            kind, number = ("integer", int) if self._whole else ("number", float)
            return {"type": kind, "minimum": number(low), "maximum": number(high)}
        array = {"type": "array", "minItems": len(low), "maxItems": len(low)}
        if (low == low[0]).all() and (high == high[0]).all():
            return array | {"items": self._schema(low[0], high[0])}
        return array | {"prefixItems": list(map(self._schema, low, high))}

    def _refusal(self, name: str, evidence: str) -> RequestError:
        wanted = f"lists of numbers of shape {list(self._shape)}" if self._shape else "one number"
        if len(self._shape) == 1:
            wanted = f"a list of {self._shape[0]} numbers"
        return invalid(f"{name} {evidence}. Give {wanted}.")


class Parts:
    """The schema of a Dict as an object, or of a Tuple as a list."""

    def __init__(self, space: Composite) -> None:
        self._schemas = dict(zip(space.keys, map(_schema_of, space.parts), strict=True))
        self._names = [str(key) for key in space.keys]
        self._is_list = space.keys == tuple(range(len(space.keys)))

    def read(self, value: object, name: str) -> dict[str | int, Any]:
        if self._is_list and isinstance(value, list):
            value = {str(index): part for index, part in enumerate(value)}
        if not isinstance(value, dict) or value.keys() != set(self._names):
            found = f"has the parts {reprlib.repr([*value])}" if isinstance(value, dict) else None
            wanted = f"an object with the keys {', '.join(self._names)}"
            raise invalid(
                f"{name} {found or f'is {reprlib.repr(value)}'}. "
                f"Give {f'a list of {len(self._names)} parts' if self._is_list else wanted}."
            )
        return {
            key: schema.read(value[str(key)], f"{name}[{key!r}]")
            for key, schema in self._schemas.items()
        }

    def schema(self) -> Json:
        parts, count = [schema.schema() for schema in self._schemas.values()], len(self._schemas)
        if self._is_list:
            return {"type": "array", "prefixItems": parts, "minItems": count, "maxItems": count}
        return {
            "type": "object",
            "properties": dict(zip(self._names, parts, strict=True)),
            "required": self._names,
            "additionalProperties": False,
        }

    def example(self, near: int = 0) -> Any:
        # A mask of zeros would be refused.
        parts = [s.example(1 if key == MASK_KEY else near) for key, s in self._schemas.items()]
        return parts if self._is_list else dict(zip(self._names, parts, strict=True))


class Schemas:
    """The schemas of one policy's spaces, which read JSON into a network's flat rows."""

    def __init__(self, observations: Observations, actions: Actions, pixels: bool = False) -> None:
        self._observations, self._pixels = observations, pixels
        self._is_squashed = isinstance(actions, SquashedActions)
        actions = actions.unit_box if isinstance(actions, SquashedActions) else actions
        self._actions = actions.box if isinstance(actions, BinnedActions) else actions
        self.observation = _schema_of(unmasked(observations))
        if pixels:
            self.observation = Numbers(observations.shape, 0, 255, whole=True)
        self.action = _schema_of(self._actions)
        self.mask = None
        """The schema of the field `mask`, if calls need it."""
        if isinstance(observations, Masked) and observations.source != "observation":
            self.mask = Numbers((observations.mask_size,), 0, 1, whole=True)
        numbers = observations.size + self._actions.size
        self.body_limit = max(_LEAST_BODY_LIMIT, _BYTES_A_NUMBER * numbers)

    def observation_row(self, value: object, mask: object = None, is_last: bool = False) -> Array:
        """The row that a rollout would hold. An episode's last observation needs no mask."""
        space, observation = self._observations, self.observation.read(value, "observation")
        if mask is not None and not self.mask:
            raise invalid(
                f"The mask is read from observation[{MASK_KEY!r}]. Leave out mask."
                if isinstance(space, Masked)
                else "The server's policy has no action mask, so it cannot honour one. Leave out "
                "mask, or serve an environment or a file of spaces that has one."
            )
        if isinstance(space, Masked):
            if not self.mask:
                assert isinstance(value, dict)
                mask = value[MASK_KEY]
            observation = observation, _read_mask(space, mask, is_last)
        encode(space, observation, row := np.empty(space.size, np.float32))
        return row.astype(np.uint8) if self._pixels else packed(space, row)

    def refuse_forbidden(self, observation: Array, action: Array) -> None:
        """Refuse the row of an action that the mask in the row `observation` does not allow."""
        if not isinstance(space := self._observations, Masked):
            return
        if isinstance(space.actions, MultiBinary):
            action = np.stack([1 - action, action], axis=1).ravel()
        if (action > unpacked(space, observation)[-space.mask_size :]).any():
            raise invalid("action is one that its mask forbids. Give one that the mask allows.")

    def action_row(self, value: object) -> Array:
        numbers: Array = self.action.read(value, "action")
        if isinstance(self._actions, BoxActions):
            outputs = self._actions.as_outputs(numbers.ravel())
            if self._is_squashed:
                return np.arctanh(outputs.clip(-_LARGEST_SQUASHED, _LARGEST_SQUASHED))
            return outputs
        if isinstance(self._actions, MultiBinary):
            return numbers.astype(np.float32).ravel()
        encode(self._actions, numbers, row := np.empty(self._actions.size, np.float32))
        return row


def _read_mask(space: Masked, given: object, is_last: bool) -> masks.Allowed:
    if given is None:
        if is_last:
            return np.ones(space.mask_size, bool)
        raise invalid(
            f"The policy needs an action mask. Give mask, from {masks.PLACES[space.source]}, or "
            "train with action_masks=false."
        )
    try:
        allowed = masks.read(space.actions, given)
        if not is_last and masks.allow_nothing(space.actions, allowed):
            raise masks.BadMask.empty()
    except (masks.BadMask, RecursionError) as error:
        found = error if isinstance(error, masks.BadMask) else "a mask that is nested too deeply"
        raise invalid(
            f"The call has {found}. Give a list of {space.mask_size} numbers, with 1 for each "
            "action that is allowed and 0 for each other."
        ) from None
    return allowed


def _schema_of(space: Observations | BoxActions | MultiBinary) -> Numbers | Parts:
    match space:
        case Composite():
            return Parts(space)
        case Discrete():
            return Numbers((), space.start, space.start + space.size - 1, whole=True)
        case MultiDiscrete():
            low = np.reshape([part.start for part in space.parts], space.shape)
            sizes = np.reshape([part.size for part in space.parts], space.shape)
            return Numbers(space.shape, low, low + sizes - 1, whole=True)
        case MultiBinary():
            return Numbers(space.shape, 0, 1, whole=True)
        case BoxActions():
            centre, scale = space.centre_and_scale()
            limits = centre - LARGEST * scale, centre + LARGEST * scale
            low, high = np.clip([space.low, space.high], *limits).reshape(2, *space.shape)
            return Numbers(space.shape, low, high, whole=np.dtype(space.dtype).kind != "f")
        case Image():
            return Numbers(space.shape, 0, 255, whole=True)
        case ShiftedObservations():
            origin = np.reshape(space.origin, space.shape)
            return Numbers(space.shape, origin - LARGEST, origin + LARGEST)
    return Numbers(space.shape)
