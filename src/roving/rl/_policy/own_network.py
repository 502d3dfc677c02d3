"""The user's own first layers, in JAX or PyTorch.

One in JAX is any object with `init(key, x)` and `apply(parameters, x)`, and own_layers.py runs it.
A PyTorch module is traced by from_torch.py into steps, which are all that is kept of it.
"""

import importlib.util
import logging
import math
from collections.abc import Mapping
from contextlib import nullcontext
from functools import cached_property
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np

from roving import UsageError
from roving.rl._extra import require_extra
from roving.rl._math.arrays import jax
from roving.rl._policy.spaces import BoxObservations, Observations, seen
from roving.rl._policy.traced import FROZEN, JaxOperations, Operations, Program, Step

if TYPE_CHECKING:
    from roving.rl._policy.own_layers import OwnLayers

notices = logging.getLogger("roving.rl")

_PROBED_ROWS = 4
# Another processor, or another release of a library, rounds otherwise.
_TOLERANCE = 1e-3


class OwnNetwork(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, dict=True):
    """The user's own network, as a checkpoint describes it. JAX is imported only to run it."""

    name: str
    """The network's name, which is `module:name` if it can be imported."""
    takes: tuple[int, ...]
    features: int
    shapes: dict[str, tuple[int, ...]]
    source: Any = None
    """The object, if it was given as one. A checkpoint cannot hold it."""
    steps: tuple[Step, ...] = ()
    """The computation, if it is a PyTorch module's."""
    probe: tuple[float, ...] = ()
    """What it makes of fixed weights and inputs, by which an edited network is told from it."""

    @classmethod
    def of(cls, given: object, observations: Observations, is_image: bool = False) -> "OwnNetwork":
        """Describe `given`, an object or `module:name`, for these observations."""
        space, name = seen(observations), name_of(given)
        takes = space.shape or (1,) if isinstance(space, BoxObservations) else (space.size,)
        found = _import(given) if isinstance(given, str) else given
        facts: dict[str, Any]
        if callable(found) and not hasattr(found, "init"):
            module = _trace(name, found, space, is_image)
            facts = {"source": module, "steps": tuple(module.steps)}
            facts |= {"features": module.features, "shapes": module.shapes}
        else:
            layers, source = _layers(given, takes), None if isinstance(given, str) else given
            facts = {"source": source, "features": layers.features, "shapes": layers.shapes}
        own = cls(name=name, takes=takes, **facts)
        return msgspec.structs.replace(own, probe=own._probed())

    def differs_from(self, other: "OwnNetwork | None") -> bool:
        """Whether it computes something else than `other` does, with weights of the same shapes."""
        return other is not None and other.shapes == self.shapes and other._denies(self.probe)

    def _denies(self, probe: tuple[float, ...]) -> bool:
        if not (self.probe and probe):  # A checkpoint may be older than probes.
            return False
        return not np.allclose(probe, self.probe, rtol=0, atol=_TOLERANCE * self.probe[0])

    @np.errstate(all="ignore")
    def _probed(self) -> tuple[float, ...]:
        """The length of the features of some rows, and a sum of each row's with random weights."""
        # NumPy promises this generator's numbers for every version.
        draw, weights, frozen = np.random.RandomState(0).standard_normal, {}, self.frozen
        for name, shape in self.shapes.items():
            inputs = math.prod(shape) / max((1, *shape[:1], *shape[-1:]))
            values = np.asarray(draw(shape) / math.sqrt(inputs or 1), np.float32)
            weights[name] = np.abs(values) if name in frozen else values  # It may be a variance.
        x = draw((_PROBED_ROWS, *self.takes)).astype(np.float32)
        with jax.default_matmul_precision("highest") if self.needs_jax else nullcontext():
            features = self.apply_by_rows(weights, x).reshape(_PROBED_ROWS, -1)
        features = np.nan_to_num(features.astype(np.float64), nan=0, posinf=0, neginf=0)
        return float(np.linalg.norm(features)), *(features @ draw(features.shape[1])).tolist()

    @property
    def needs_jax(self) -> bool:
        """Whether even acting with it imports JAX."""
        return not self.steps

    @property
    def frozen(self) -> set[str]:
        """The names of the weights that are not to be learnt."""
        return {step.arguments[0] for step in self.steps if step.operation == FROZEN}

    @property
    def layers(self) -> "OwnLayers":
        if self.source is None and ":" not in self.name:
            raise UsageError(
                f"The policy was trained with the network {self.name}, given as an object, which "
                "a checkpoint cannot hold. Load it with rl.load_policy(run, network=...)."
            )
        return _layers(self.name if self.source is None else self.source, self.takes)

    def initial_weights(self, seed: int) -> dict[str, Any]:
        weights: dict[str, Any] = (self.source if self.steps else self.layers).initial_weights(seed)
        return weights

    def apply(self, weights: Mapping[str, Any], x: Any) -> Any:
        return self._in_jax(weights, x) if self.steps else self.layers.apply(weights, x)

    def apply_by_rows(self, weights: Mapping[str, Any], x: Any) -> Any:
        if not self.steps:
            return self.layers.apply_by_rows(weights, x)
        return self._in_numpy(weights, x).astype("float32", copy=False)

    @cached_property
    def _in_numpy(self) -> Program:
        return Operations().program(self.steps)

    @cached_property
    def _in_jax(self) -> Program:
        return JaxOperations().program(self.steps)

    def check(self) -> None:
        """Raise `UsageError` unless the object is there, and still fits the weights.

        One that fits them, but has been edited, gets a warning.
        """
        if self.steps:
            return
        if (now := self.layers.shapes) != self.shapes:
            raise UsageError(
                f"The policy was trained with a network whose parameters were {self.shapes}, and "
                f"now they are {now}. Restore the network, or train again."
            )
        if self.probe and self._denies(self._probed()):
            notices.warning(
                f"The network {self.name} computes something else than when the policy was "
                "trained, so the policy will act differently. Restore the network."
            )


def name_of(given: object) -> str:
    return given if isinstance(given, str) else getattr(given, "__name__", type(given).__name__)


# By identity, since the object may not be hashable. Each holds its object, so no id is reused.
_checked: dict[tuple[object, tuple[int, ...]], "OwnLayers"] = {}


def _layers(given: object, takes: tuple[int, ...]) -> "OwnLayers":
    key = given if isinstance(given, str) else id(given), takes
    if key not in _checked:
        require_extra("learn", "jax")
        from roving.rl._policy.own_layers import OwnLayers

        found = _import(given) if isinstance(given, str) else given
        _checked[key] = OwnLayers(name_of(given), found, takes)
    return _checked[key]


def _trace(name: str, given: object, space: Observations, is_image: bool) -> Any:
    require_extra("learn", "jax")
    if not importlib.util.find_spec("torch"):
        raise UsageError(
            f"network cannot be {name}. A function must return a PyTorch module, and PyTorch is "
            "not installed. A network in JAX has the methods init(key, x) and apply(parameters, x)."
        )
    from roving.rl._policy.from_torch import TracedModule

    return TracedModule(name, given, space, is_image)


def _import(name: str) -> Any:
    module, _, attribute = name.partition(":")
    if not attribute:
        raise UsageError(f"network cannot be {name}. Give module:name, as in {module}:network.")
    try:
        return getattr(importlib.import_module(module), attribute)
    except (Exception, SystemExit) as error:
        raise UsageError(
            f"Could not import the network {name}: {error}. Give module:name, of a module that "
            "Python can import from this folder."
        ) from error
