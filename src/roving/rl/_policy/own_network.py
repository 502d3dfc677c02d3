"""The user's own first layers: any object with `init(key, x)` and `apply(parameters, x)`."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import msgspec

from roving import UsageError
from roving.rl._extra import require_extra

if TYPE_CHECKING:
    from roving.rl._policy.own_layers import OwnLayers


class OwnNetwork(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The user's own network, as a checkpoint describes it. JAX is imported only to run it."""

    name: str
    """The network's name, which is `module:name` if it can be imported."""
    takes: tuple[int, ...]
    features: int
    shapes: dict[str, tuple[int, ...]]
    source: Any = None
    """The object, if it was given as one. A checkpoint cannot hold it."""

    @classmethod
    def of(cls, given: object, takes: tuple[int, ...]) -> "OwnNetwork":
        """Describe `given`, an object or `module:name`, for observations of shape `takes`."""
        layers, source = _layers(given, takes), None if isinstance(given, str) else given
        facts: dict[str, Any] = {"features": layers.features, "shapes": layers.shapes}
        return cls(name=name_of(given), takes=takes, source=source, **facts)

    @property
    def layers(self) -> "OwnLayers":
        if self.source is None and ":" not in self.name:
            raise UsageError(
                f"The policy was trained with the network {self.name}, given as an object, which "
                "a checkpoint cannot hold. Load it with rl.load_policy(run, network=...)."
            )
        return _layers(self.name if self.source is None else self.source, self.takes)

    def apply(self, weights: Mapping[str, Any], x: Any) -> Any:
        return self.layers.apply(weights, x)

    def apply_by_rows(self, weights: Mapping[str, Any], x: Any) -> Any:
        return self.layers.apply_by_rows(weights, x)

    def check(self) -> None:
        """Raise `UsageError` unless the object is there, and still fits the weights."""
        if (now := self.layers.shapes) != self.shapes:
            raise UsageError(
                f"The policy was trained with a network whose parameters were {self.shapes}, and "
                f"now they are {now}. Restore the network, or train again."
            )


def name_of(given: object) -> str:
    return given if isinstance(given, str) else getattr(given, "__name__", type(given).__name__)


# By identity, since the object may not be hashable. Each holds its object, so no id is reused.
_traced: dict[tuple[object, tuple[int, ...]], "OwnLayers"] = {}


def _layers(given: object, takes: tuple[int, ...]) -> "OwnLayers":
    key = given if isinstance(given, str) else id(given), takes
    if key not in _traced:
        require_extra("learn", "jax")
        from roving.rl._policy.own_layers import OwnLayers

        _traced[key] = OwnLayers(name_of(given), given, takes)
    return _traced[key]
