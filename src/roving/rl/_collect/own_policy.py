"""A policy of the user's own, in any framework: how it reaches workers, and how it acts there.

It sees observations as a Gymnasium vector environment gives them. Actors work on flat rows, so
every part is laid in those as the numbers that it has, and `Layout` cuts them out again.

Its random draws and its rounding depend on the batch that it is called with. So the columns of a
synchronous rollout fall into fixed batches, each with its own seeds, and an actor that has only
part of a batch fills up the rest.
"""

import inspect
import io
import math
import pickle
import sys
import types
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from functools import cached_property
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
from gymnasium import spaces

from roving import RovingError, UsageError
from roving.rl._collect.behaviour import Draws
from roving.rl._collect.rollout import RolloutArrays, RolloutSpec
from roving.rl._envs.environment import Environment, leaves_of, parts_of
from roving.rl._envs.errors import summarise
from roving.rl._math.arrays import Array
from roving.rl._math.randomness import Stream, generator
from roving.rl._policy import masks
from roving.rl._policy.model import Model
from roving.rl._policy.policy import Policy
from roving.rl._policy.spaces import (
    BoxObservations,
    Composite,
    Masked,
    Observations,
    assembled,
    leaves,
)

STATE = "state"
_MASK = "mask"
_GLOBAL: Any = np.random  # Its types lack the functions that swap its generator.
_LARGEST_BATCH = 64
# With fewer numbers than this in a batch, a framework spends its time on calls and not on rows.
_NUMBERS_IN_A_BATCH = 8192


class Layout:
    """The places of an environment's observations in flat rows, and their own shapes and types."""

    def __init__(self, environment: Environment, space: spaces.Space[Any]) -> None:
        self._whole = self.flat = _as_numbers(space)
        if isinstance(masked := environment.observations, Masked):
            self.flat = Masked(self._whole, masked.source, masked.actions, is_input=True)
        forms = [(part.dtype, part.shape) for part in leaves_of(space)]
        spans = [span for _, span in leaves(self._whole)]
        if isinstance(self.flat, Masked):
            forms.append((np.dtype(bool), (self.flat.mask_size,)))
            spans.append(slice(self._whole.size, None))
        self._places = [(span, *form) for span, form in zip(spans, forms, strict=True)]
        self._record = np.dtype([("", *form) for form in forms])
        self.is_wide = not all(np.can_cast(dtype, np.float32) for dtype, _ in forms)

    def cut(self, rows: Array) -> list[Array]:
        """Cut flat rows into a new array for each part, with the mask last if there is one."""
        return [
            rows[:, span].astype(dtype).reshape(len(rows), *shape)
            for span, dtype, shape in self._places
        ]

    def records(self, rows: Array) -> Array:
        """Turn flat rows into one array, with a record for each and a field for each part."""
        records = np.empty(len(rows), self._record)
        for name, part in zip(self._record.names or (), self.cut(rows), strict=True):
            records[name] = part
        return records

    def parts(self, records: Array) -> list[Array]:
        """The parts in an array of `records`, as `cut` gives them."""
        return [np.ascontiguousarray(records[name]) for name in self._record.names or ()]

    def observations(self, parts: Iterable[Any]) -> Any:
        """Put parts together in the form of the environment's space."""
        return assembled(self._whole, iter(parts))

    def masks(self, parts: list[Array]) -> Array | None:
        if not isinstance(self.flat, Masked):
            return None
        # The last observation of a truncated episode may allow nothing, and that would give NaN.
        return parts[-1] | masks.allow_nothing(self.flat.actions, parts[-1])[..., None]


def _as_numbers(space: Any) -> Observations:
    if (parts := parts_of(space)) is not None:
        return Composite(tuple(parts), tuple(map(_as_numbers, parts.values())))
    return BoxObservations(tuple(map(int, space.shape)))


def default_batch_size(layout: Layout) -> int:
    """Many small observations make a batch, and few large ones, since filling one up costs time."""
    fitting = _NUMBERS_IN_A_BATCH // layout.flat.size
    return min(1 << max(fitting.bit_length() - 1, 0), _LARGEST_BATCH)


def state_size_of(policy: Any) -> int:
    if _is_ours(policy):
        return int(policy.architecture.state_size)
    return int(getattr(policy, "state_size", 0))


def _is_ours(policy: object) -> bool:
    return isinstance(policy, Policy) and hasattr(policy, "architecture")


def _keywords_of(policy: Any) -> set[str]:
    """The arguments that `act_batch` names, of those that a collector has to give."""
    named = inspect.signature(policy.act_batch).parameters
    return named.keys() & {"deterministic", "return_extras", "rng", _MASK, STATE}


def refuse_unfit(policy: Any, environment: Environment) -> None:
    """Raise `UsageError` unless `policy` has the form that an actor needs."""
    name = type(policy).__name__
    if isinstance(policy, type) or not callable(getattr(policy, "act_batch", None)):
        raise UsageError(
            f"The policy must be an object with a method act_batch, and this is a {name}. Define "
            "`def act_batch(self, observations)`, and return the actions, or them and a dict of "
            "extras such as log_probs."
        )
    keywords, space = _keywords_of(policy), environment.observations
    if isinstance(space, Masked) and space.source != "observation" and _MASK not in keywords:
        raise UsageError(
            f"Environment {environment.name} has an action mask in {masks.PLACES[space.source]}, "
            f"which {name} cannot see. Define `def act_batch(self, observations, mask)`, or "
            "give rl.Collector action_masks=False to ignore it."
        )
    if _is_ours(policy):
        return
    has_reset = isinstance(policy, Policy) and type(policy).reset is not Policy.reset
    has_state = bool(state_size_of(policy))
    if has_state != (STATE in keywords) or (has_reset and not has_state):
        raise UsageError(
            f"{name} seems to be recurrent, so the collector must keep its state. Give it the "
            "attribute state_size, define `def act_batch(self, observations, state)`, and return "
            "the next state among the extras, as 'state'."
        )


class ForWorkers:
    """A policy as it is sent, which comes out with its PyTorch tensors on the CPU."""

    def __init__(self, policy: object) -> None:
        file = io.BytesIO()
        pickler = _TensorPickler(file)
        pickler.dump(policy)
        self._arguments = file.getvalue(), pickler.left_out

    @cached_property
    def policy(self) -> Any:
        """A worker's copy. It is loaded in a rollout, or its time would pass for a slow link's."""
        return _load(*self._arguments)


class _TensorPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles tensors as arrays, and leaves code and Roving's objects to the pool's own pickler.

    PyTorch's pickles would name the learner's GPU, and take many times longer.
    """

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, protocol=5)
        self.left_out: dict[int, object] = {}
        self._torch = sys.modules.get("torch")

    def persistent_id(self, value: object) -> int | None:
        is_ours = type(value).__module__.startswith("roving.")
        if is_ours or isinstance(value, type | types.FunctionType | types.ModuleType | np.ndarray):
            self.left_out[id(value)] = value
            return id(value)
        return None

    def reducer_override(self, value: Any) -> Any:
        if torch := self._torch:
            if isinstance(value, torch.device):
                return torch.device, ("cpu",)
            if isinstance(value, torch.Tensor) and (value.device.type != "cpu" or _is_plain(value)):
                numbers = value.detach().cpu()
                is_parameter = isinstance(value, torch.nn.Parameter)
                return _tensor, (numbers.numpy() if _is_plain(numbers) else numbers, is_parameter)
        return super().reducer_override(value)


def _is_plain(tensor: Any) -> bool:
    """Whether NumPy has an array for this tensor. It has none for bfloat16, or a sparse one."""
    try:
        tensor.detach().numpy()
    except (TypeError, RuntimeError):
        return False
    return True


def _tensor(numbers: Any, is_parameter: bool) -> Any:
    import torch

    tensor = torch.tensor(numbers) if isinstance(numbers, np.ndarray) else numbers
    return torch.nn.Parameter(tensor, requires_grad=False) if is_parameter else tensor


def _load(pickled: bytes, left_out: dict[int, object]) -> Any:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, key: int) -> object:
            return left_out[key]

    policy = Unpickler(io.BytesIO(pickled)).load()
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)  # The other CPUs are other workers', and sums depend on threads.
        if isinstance(policy, torch.nn.Module):
            policy.eval()
    return policy


class Versioned(NamedTuple):
    """A policy as the driver sends it with a request."""

    shared: ForWorkers
    version: int


class _Batch(NamedTuple):
    """One call of the policy on each step."""

    rows: Array | slice
    """The actor's column for each row. Other actors' rows are filled with one of its own."""
    own: slice
    """The rows that count."""
    size: int
    rng: np.random.Generator
    torch_seed: int


class OwnActing:
    """The user's own policy as it acts in one rollout. It is an `Acting`."""

    def __init__(
        self,
        layout: Layout,
        actions: Any,
        batch_size: int,
        model: Model,
        spec: RolloutSpec,
        sent: Versioned,
    ) -> None:
        self._layout, self._space = layout, actions
        self._batch_size, self._envs = batch_size, spec.envs
        self._is_box = isinstance(actions, spaces.Box)
        self._policy, self.version = sent.shared.policy, sent.version
        self._name = f"{type(self._policy).__name__}.act_batch"
        self.state_size = state_size_of(self._policy)
        self._keywords = _keywords_of(self._policy)
        self._torch: Any = sys.modules.get("torch")
        self._without_gradients = self._torch.inference_mode() if self._torch else nullcontext()
        self._convert: Callable[[Array], Any] = np.asarray
        if self._torch and isinstance(self._policy, self._torch.nn.Module):
            dtypes = (p.dtype for p in self._policy.parameters() if p.is_floating_point())
            self._float, self._convert = next(dtypes, self._torch.float32), self._to_tensor

    def begin(self, draws: Draws, epsilon: float) -> None:
        own = draws.indices
        size = self._batch_size if draws.is_exact else len(own)
        self._batches = []
        for start in range(own.start - own.start % size, own.stop, size):
            stop = min(start + size, self._envs) if draws.is_exact else own.stop
            first, last = max(start, own.start), min(stop, own.stop)
            rows: Array | slice = slice(first - own.start, last - own.start)
            if (first, last) != (start, stop):
                rows = np.arange(start, stop).clip(first, last - 1) - own.start
            rng = generator(draws.seed, Stream.ACTIONS, *draws.key, start)
            counted = slice(first - start, last - start)
            self._batches.append(_Batch(rows, counted, stop - start, rng, int(rng.integers(2**62))))
        self._env_seed = hash((draws.seed, *draws.key, own.start)) % 2**62
        self._actions, self._extras = list[Array](), list[dict[str, Array]]()

    def act(self, observations: Array, state: Array) -> tuple[Array, Array]:
        environments = _GLOBAL.get_bit_generator()
        try:
            with self._without_gradients:
                answers = [self._call(batch, observations, state) for batch in self._batches]
        finally:
            _GLOBAL.set_bit_generator(environments)
        if self._torch:  # Or the environments of actors that share a batch would draw alike.
            self._torch.default_generator.manual_seed(self._env_seed + len(self._actions))
        actions, extras = answers[0]
        names = self._extras[0] if self._extras else extras
        for _, given in answers:
            if given.keys() != names.keys():
                raise self._unfit(f"the extras {[*names]} and then {[*given]}", "the same ones")
        if len(answers) > 1:
            actions = np.concatenate([each for each, _ in answers])
            extras = {name: np.concatenate([each[name] for _, each in answers]) for name in names}
        actions = self._checked(actions)
        self._actions.append(actions)
        self._extras.append(extras)
        if self.state_size:
            if STATE not in extras or extras[STATE].shape != state.shape:
                wanted = f"a row of {self.state_size} numbers for each observation under 'state'"
                raise self._unfit("no next state that fits", wanted)
            state = extras[STATE].astype(np.float32)
        return self.decode(actions), state

    def stored(self, observations: Array) -> Array:
        return self._layout.records(observations)

    def taken(self) -> tuple[Array, Array, dict[str, Array]]:
        actions, steps = np.array(self._actions), self._extras
        extras = {name: np.array([step[name] for step in steps]) for name in steps[0]}
        # Its log-probabilities, if it has any, stay among the extras.
        return actions, np.empty((*actions.shape[:2], 0), np.float32), extras

    def decode(self, actions: Array) -> Array:
        if self._is_box:
            return np.minimum(np.maximum(actions, self._space.low), self._space.high)
        return actions.copy()  # An environment may write on its action.

    def errors(self, steps: RolloutArrays) -> None:
        return None

    def _call(self, batch: _Batch, rows: Array, state: Array) -> tuple[Array, dict[str, Array]]:
        """Call the policy, and return the actions and extras of the rows that count."""
        policy, convert, state = self._policy, self._convert, state[batch.rows]
        parts = self._layout.cut(rows[batch.rows])
        offered = {"deterministic": False, "return_extras": True, "rng": batch.rng}
        if _MASK in self._keywords:
            allowed = self._layout.masks(parts)
            offered[_MASK] = None if allowed is None else convert(allowed)
        if STATE in self._keywords:
            offered[STATE] = convert(state.copy())
        keywords = {name: offered[name] for name in self._keywords}
        observations = self._layout.observations(map(convert, parts))
        _GLOBAL.set_bit_generator(batch.rng.bit_generator)
        if self._torch:
            self._torch.default_generator.manual_seed(batch.torch_seed + len(self._actions))
        if keeps_state := self.state_size and _is_ours(policy):
            policy._thread.state = state.copy()
        try:
            answer = policy.act_batch(observations, **keywords)
        except Exception as error:
            raise RovingError(f"{self._name} raised {summarise(error)} in a worker.") from error
        actions, extras = answer, dict[str, Any]()
        if isinstance(answer, tuple):
            if len(answer) != 2 or not isinstance(answer[1], Mapping):
                wanted = "the actions alone, or them and a dict such as {'log_probs': ...}"
                raise self._unfit(f"a tuple of {len(answer)} with no dict as its second", wanted)
            actions, extras = answer
        if keeps_state:
            extras = {**extras, STATE: policy._thread.state}
        return self._own_rows(batch, "actions", actions), {
            name: self._own_rows(batch, name, value) for name, value in extras.items()
        }

    def _own_rows(self, batch: _Batch, name: str, value: Any) -> Array:
        array = to_numpy(value)
        if array.shape[:1] != (batch.size,) or array.dtype.kind not in "biuf":
            gave = f"{name} of shape {array.shape} and type {array.dtype}"
            raise self._unfit(f"{gave} for {batch.size} observations", "numbers for each")
        return array[batch.own].copy()  # The policy may write over it in its next call.

    def _checked(self, given: Array) -> Array:
        """The actions in the shape and type of their space."""
        space = self._space
        if given.size != len(given) * math.prod(space.shape):
            raise self._unfit(f"actions of shape {given.shape[1:]}", f"members of {space}")
        actions = given.reshape(len(given), *space.shape).astype(space.dtype, copy=False)
        if actions.dtype.kind == "f":
            if not np.isfinite(actions).all():
                raise RovingError(
                    f"{self._name} gave an action with NaN or infinity, in version {self.version} "
                    "of the policy. Look for a learner that has diverged."
                )
        elif given.dtype != actions.dtype and (actions.ravel() != given.ravel()).any():
            raise self._unfit("actions that are not whole numbers", f"members of {space}")
        elif isinstance(space, spaces.Discrete) and (
            actions.min() < space.start or actions.max() >= space.start + space.n
        ):
            raise self._unfit("an action outside its space", f"members of {space}")
        return actions

    def _to_tensor(self, array: Array) -> Any:
        # It is copied, since PyTorch aligns its own memory, and rounding may depend on that.
        return self._torch.tensor(array, dtype=self._float if array.dtype.kind == "f" else None)

    def _unfit(self, gave: str, wanted: str) -> UsageError:
        return UsageError(f"{self._name} gave {gave}. Return {wanted}.")


def to_numpy(value: Any) -> Array:
    """An array for a tensor of any framework, on any device."""
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        return (value.float() if value.dtype is torch.bfloat16 else value).numpy(force=True)
    return np.asarray(value)
