"""`init_from`: a new run's first policy, out of an earlier run or another library's file.

Evolution can grow a smaller MLP into a larger one. The gradient algorithms need the same layers.
"""

import importlib
import os
import pickletools
from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from roving import UsageError
from roving.rl import _starter
from roving.rl._extra import is_hdf5, require_extra
from roving.rl._math.arrays import Vector
from roving.rl._math.moments import Moments
from roving.rl._policy.layers import Architecture, Layer
from roving.rl._policy.policy import Policy
from roving.rl._policy.spaces import seen
from roving.rl._policy_files import load_start
from roving.rl._settings import about_setting
from roving.rl._training.algorithm import Algorithm, RunConfig
from roving.runs import notice

# The statistics count as this many observations, so that the first iteration cannot upset them.
_SAMPLES = 100_000

# By the number of observations before v5 and in it, the entries that v5 leaves out. They are always
# zero: the world body's inertia, velocity and contact forces, and the root joint's actuation.
_LEFT_OUT_OF_V5 = {
    (376, 348): np.r_[45:55, 185:191, 269:275, 292:298],  # Humanoid and HumanoidStandup
    (111, 105): np.r_[27:33],  # Ant
}


def for_gradients(config: RunConfig, architecture: Architecture) -> Policy | None:
    """Read the policy that `init_from` names, which must have the layers of `architecture`."""
    if (path := config.starts_from) is None:
        return None
    env, settings, where = config.environment, config.settings, f"The policy in {path}"
    with about_setting("init_from"):
        policy = load_start(path, env.observations, env.actions, env.agent, config.is_raw)
        refuse_other_layers(policy, architecture, where)
        _refuse_other_activation(path, policy.architecture.activation, architecture)
        if env.is_image and not settings.normalize:
            raise UsageError(f"{where} divides its pixels by 255. Set normalize=true.")
        # Convolutions, or the user's own layers, may fit observations of several sizes.
        if not env.is_image and (size := policy.observation_mean.size) != env.observations.size:
            raise UsageError(
                f"{where} normalises {size} numbers, and this run observes "
                f"{env.observations.size}. Use the environment that it was trained with."
            )
    if config.network and config.network.differs_from(policy.architecture.network):
        _warn_of_change(path, "network to the one that it had, as it was then")
    _warn_of_clip(path, policy.architecture, architecture)
    if settings.normalize and not env.is_image:
        _warn_of_min_std(path, moments_in(policy), settings.observation_min_std)
    return policy


def for_evolution(algorithm: Algorithm[Any, Any]) -> tuple[Vector, Moments] | None:
    """Make the first parameters and statistics from the MLP that `init_from` names."""
    if (path := algorithm.config.starts_from) is None:
        return None
    architecture, is_raw = algorithm.architecture, algorithm.config.is_raw
    with about_setting("init_from"):
        if not algorithm.config.trains_here:  # The new policy may be too large for this machine.
            _read_mlp(path, architecture, is_raw)
            return None
        parameters, moments = grow_mlp(path, architecture, algorithm.initial_parameters(), is_raw)
    _warn_of_min_std(path, moments, algorithm.settings.observation_min_std)
    return parameters, moments


def moments_in(policy: Policy) -> Moments:
    """Turn a saved policy's normaliser into running statistics."""
    return _as_moments(policy.observation_mean, 1 / policy.observation_scale)


def _as_moments(mean: Any, std: Any) -> Moments:
    return Moments(_SAMPLES, mean.astype(np.float64), np.square(std, dtype=np.float64) * _SAMPLES)


def _warn_of_min_std(path: str, moments: Moments, min_std: float) -> None:
    std = np.sqrt(moments.squared_deviations / moments.samples)
    if (least := std[std > 0].min(initial=np.inf)) < 0.999 * min_std:
        _warn_of_change(path, f"observation_min_std={least:.3g}")


def _warn_of_clip(path: str, theirs: Architecture, ours: Architecture) -> None:
    if theirs.observation_clip != ours.observation_clip:
        _warn_of_change(path, f"observation_clip={str(theirs.observation_clip).lower()}")


def _warn_of_change(path: str, remedy: str) -> None:
    notice(
        f"The policy in {path} will act differently here. To keep it as it was trained, set "
        f"{remedy}."
    )


def refuse_other_layers(policy: Policy, architecture: Architecture, where: str) -> None:
    """Raise `UsageError` unless `policy` has the layers of `architecture`. It may lack biases."""
    theirs, ours = policy.architecture.shapes, architecture.shapes
    if not policy.architecture.bias:
        ours = {name: shape for name, shape in ours.items() if not name.endswith(".bias")}
    for name in {**ours, **theirs}:
        if (was := theirs.get(name, "missing")) != (now := ours.get(name, "missing")):
            raise UsageError(
                f"{where} has other layers than this run: its {name} is {was}, and this "
                f"run's is {now}. Give the run the same layers."
            )


def _refuse_other_activation(path: str, theirs: str, architecture: Architecture) -> None:
    ours = architecture.activation
    if theirs != ours and (architecture.hidden or architecture.convolutions):
        raise UsageError(
            f"The policy in {path} was trained with {theirs}, and this run has {ours}. "
            f"Set activation={theirs}."
        )


def _refuse_other_bins(path: str, theirs: Sequence[float], architecture: Architecture) -> None:
    ours = getattr(architecture.actions, "bins", ())
    if len(theirs) != len(ours) or not np.allclose(theirs, ours):
        raise UsageError(
            f"The policy in {path} was trained with other action_bins than this run has. "
            f"Set action_bins={','.join(map(str, theirs)) or 'none'}."
        )


class _SavedMlp(NamedTuple):
    layers: Sequence[Layer]
    mean: Vector
    std: Vector

    @property
    def widths(self) -> tuple[int, ...]:
        return (len(self.mean), *(len(layer.weight) for layer in self.layers))


def _read_mlp(path: str, architecture: Architecture, is_raw: bool) -> _SavedMlp:
    """Read the MLP in `path`, and refuse it unless it fits inside `architecture`."""
    saved = (
        _from_snapshot(path, architecture)
        if is_hdf5(path)
        else _from_run(path, architecture, is_raw)
    )
    saved = _for_v5(saved, seen(architecture.observations).size)
    _check_fit(path, saved, architecture)
    arrays = saved.mean, saved.std, *(part for layer in saved.layers for part in layer)
    if not all(np.isfinite(numbers).all() for numbers in arrays if numbers is not None):
        raise UsageError(f"{path} holds NaN or infinity. Give init_from an earlier policy.")
    return saved


def grow_mlp(
    path: str, architecture: Architecture, initial: Vector, is_raw: bool = False
) -> tuple[Vector, Moments]:
    """Make the first parameters and statistics of `architecture` from the MLP in `path`.

    As in the ES starter, a smaller policy fills a corner of each layer, and `initial` the rest.
    """
    saved = _read_mlp(path, architecture, is_raw)
    size, parameters = architecture.observations.size, initial.copy()
    for ours, theirs in zip(architecture.layers(parameters), saved.layers, strict=True):
        outputs, inputs = theirs.weight.shape
        ours.weight[:outputs, :inputs] = theirs.weight
        if ours.bias is not None and theirs.bias is not None:
            ours.bias[:outputs] = theirs.bias
    added = (0, size - len(saved.mean))
    return parameters, _as_moments(np.pad(saved.mean, added), np.pad(saved.std, added))


def _from_run(path: str, architecture: Architecture, is_raw: bool) -> _SavedMlp:
    policy = load_start(path, architecture.observations, architecture.actions, is_raw=is_raw)
    theirs = policy.architecture
    if not theirs.is_mlp:
        raise UsageError(f"{path} holds {policy}, and evolution can start only from an MLP.")
    if theirs.hidden:
        _refuse_other_activation(path, theirs.activation, architecture)
    _refuse_other_bins(path, getattr(theirs.actions, "bins", ()), architecture)
    _warn_of_clip(path, theirs, architecture)
    inputs = seen(theirs.observations).size  # The normaliser has places for a mask too.
    return _SavedMlp(
        theirs.layers(policy.parameters),
        policy.observation_mean[:inputs],
        np.reciprocal(policy.observation_scale[:inputs]),
    )


def _from_snapshot(path: str, architecture: Architecture) -> _SavedMlp:
    arrays, arguments = _read_hdf5(path)
    if "nonlin_type" in arguments:
        _refuse_other_activation(path, arguments["nonlin_type"], architecture)
    if "ac_bins" in arguments:
        _refuse_other_bins(path, _starter.action_bins(arguments["ac_bins"]), architecture)

    def take(name: str, *shape: int | None) -> Vector:
        array = arrays.pop(name := f"MujocoPolicy/{name}:0", None)
        if array is None:
            problem = f"it has no {name}"
        elif array.ndim != len(shape) or shape[0] not in (None, len(array)):
            problem = f"the shape of {name}, {array.shape}, does not follow from the others"
        else:
            return array
        raise UsageError(
            f"{path} is not a snapshot of the ES starter's MujocoPolicy: {problem}. "
            "Give init_from one of the starter's snapshot_iter*.h5, or a Roving run."
        )

    mean = take("ob_mean", None)
    std = take("ob_std", len(mean))
    hidden = sum(name.endswith("/w:0") for name in arrays) - 1
    layers, inputs = [], len(mean)
    for name in [*(f"l{index}" for index in range(hidden)), "out"]:
        weight = take(f"{name}/w", inputs, None).T
        inputs = len(weight)
        layers.append(Layer(weight, take(f"{name}/b", inputs)))
    if arrays:
        raise UsageError(
            f"{path} holds {min(arrays)}, which a feed-forward MujocoPolicy has no place for. "
            "Give init_from a snapshot of the unmodified ES starter."
        )
    return _SavedMlp(layers, mean, std)


def _read_hdf5(path: str) -> tuple[dict[str, Vector], dict[str, str]]:
    """Read a snapshot's arrays, and those arguments of its policy that are text."""
    require_extra("hdf5", "h5py")
    h5py = importlib.import_module("h5py")
    arrays: dict[str, Vector] = {}

    def keep(name: str, item: Any) -> None:
        if isinstance(item, h5py.Dataset):
            arrays[name] = np.asarray(item, np.float32)

    try:
        with h5py.File(os.path.expanduser(path), "r") as file:
            file.visititems(keep)
            pickled = bytes(file.attrs.get("args_and_kwargs", b""))
    except (OSError, RuntimeError, TypeError, ValueError) as error:
        cause = os.strerror(number) if (number := getattr(error, "errno", None)) else error
        raise UsageError(
            f"Cannot read the snapshot {path}: {cause}. Check init_from, or copy the file again."
        ) from None
    texts = []
    # Unpickling could run any code. In the opcodes, a key's text is followed by its value's.
    with suppress(ValueError):
        texts = [text for _, text, _ in pickletools.genops(pickled) if isinstance(text, str)]
    return arrays, dict(pairwise(texts))


def _for_v5(saved: _SavedMlp, size: int) -> _SavedMlp:
    """Drop the inputs that Gymnasium's v5 tasks no longer observe."""
    if (left_out := _LEFT_OUT_OF_V5.get((len(saved.mean), size))) is None:
        return saved
    first, *others = saved.layers
    return _SavedMlp(
        [first._replace(weight=np.delete(first.weight, left_out, axis=1)), *others],
        np.delete(saved.mean, left_out),
        np.delete(saved.std, left_out),
    )


def _check_fit(path: str, saved: _SavedMlp, architecture: Architecture) -> None:
    theirs, ours = saved.widths, architecture.widths
    sizes = (
        f"The policy in {path} is {'x'.join(map(str, theirs))} (observations, hidden, outputs), "
        f"and this run's is {'x'.join(map(str, ours))}."
    )
    if theirs[0] > ours[0] or theirs[-1] > ours[-1]:
        raise UsageError(f"{sizes} Use the environment and action_bins that it was trained with.")
    if len(theirs) != len(ours) or np.greater(theirs, ours).any():
        raise UsageError(f"{sizes} Set hidden={','.join(map(str, theirs[1:-1])) or 'none'}.")
    if saved.layers[0].bias is not None and not architecture.bias:
        raise UsageError(
            f"The policy in {path} has biases, and this run's has none. Set bias=true."
        )
    if theirs != ours:
        notice(f"{sizes} It fills a corner of each layer, so it will not act as it did.")
