"""Read the policy in a model that Stable-Baselines3 saved, for `init_from`.

Its files hold pickles. They are read with no PyTorch, by an unpickler that makes arrays and plain
data, and puts an inert stand-in for every other class or function. So nothing in them runs.
"""

import base64
import io
import json
import pickle
import re
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any

import numpy as np

from roving import UsageError
from roving.rl._math.arrays import Array
from roving.rl._policy.layers import Architecture, Convolution
from roving.rl._policy.policy import Policy, policy_from
from roving.rl._policy.spaces import (
    Actions,
    BoxActions,
    Observations,
    SquashedActions,
    plain_actions,
    plain_observations,
    unmasked,
)
from roving.rl._settings import Activation

_ACTIVATIONS: dict[str, Activation] = {"Tanh": "tanh", "ReLU": "relu", "ELU": "elu"}
_NATURE_STRIDES = 4, 2, 1
# For each kind of policy: the name of its head, and the prefixes of its layers and its extractor.
_ACTOR_CRITIC = "action_net", "mlp_extractor.policy_net.", "pi_features_extractor."
_SAC = "actor.mu", "actor.latent_pi.", "actor.features_extractor."
_DQN = "", "q_net.q_net.", "q_net.features_extractor."


def read_sb3_policy(
    path: str, observations: Observations, actions: Actions, is_raw: bool
) -> Policy:
    """Read the policy of PPO, A2C, SAC or DQN, to act in an environment that has these spaces.

    With `is_raw`, a model that leaves it in doubt is taken to have had no `VecNormalize`.
    """
    file = Path(path).expanduser()
    try:
        with zipfile.ZipFile(file) as archive:
            facts, tensors = json.loads(archive.read("data")), _state(archive.read("policy.pth"))
        statistics = _statistics(file, facts, is_raw) if facts.get("_last_original_obs") else None
        return _policy(facts, tensors, statistics, observations, plain_actions(actions))
    except _Unsuited as problem:
        raise UsageError(f"The Stable-Baselines3 model {path} {problem}") from None
    except OSError as error:
        raise UsageError(f"Cannot read {error.filename}: {error.strerror}.") from None
    except Exception as error:  # A pickle that is damaged can raise anything.
        raise UsageError(
            f"{path} is not a model that Stable-Baselines3 saved, or is damaged: {error!r}."
        ) from None


class _Unsuited(Exception):
    """The rest of a sentence that begins with the model's name."""


def _policy(
    facts: dict[str, Any],
    tensors: dict[str, Array],
    statistics: tuple[Array, Array, float] | None,
    observations: Observations,
    actions: Actions,
) -> Policy:
    options = facts.get("policy_kwargs", {})
    kind = _kind_of(tensors, options)
    head, body, extractor = kind
    layers = _sequence(tensors, body)
    if kind is _SAC:
        outputs = zip(_layer(tensors, head), _layer(tensors, "actor.log_std"), strict=True)
        layers.append([np.concatenate(pair) for pair in outputs])
        actions = SquashedActions(actions) if isinstance(actions, BoxActions) else actions
    elif head:
        layers.append(_layer(tensors, head))
    named = re.findall(
        r"\w+", options.get("activation_fn", "Tanh" if head == "action_net" else "ReLU")
    )
    if (activation := _ACTIVATIONS.get(named[-1])) is None:
        raise _Unsuited(f"has the activation {named[-1]}. Only Tanh, ReLU and ELU can be read.")
    kernels = _sequence(tensors, f"{extractor}cnn.")
    if kernels:
        if len(layers) > 1 and activation != "relu":
            raise _Unsuited(f"has {named[-1]} after its CNN's ReLU, and all layers must have one.")
        layers, activation = [_layer(tensors, f"{extractor}linear.0"), *layers], "relu"
    is_stock = "features_extractor_class" not in options
    if not is_stock or len(kernels) != 3 * any(name.startswith(extractor) for name in tensors):
        raise _Unsuited(
            "has a features extractor other than the usual MLP's or CNN's. Give that module, with "
            "its weights, as network=."
        )
    space = plain_observations(unmasked(observations))
    architecture = Architecture(
        observations=space,
        actions=actions,
        hidden=tuple(len(weight) for weight, _ in layers[:-1]),
        activation=activation,
        observation_clip=statistics[2] if statistics else None,
        convolutions=tuple(
            Convolution(len(weight), weight.shape[-1], stride)
            for (weight, _), stride in zip(kernels, _NATURE_STRIDES, strict=False)
        ),
    )
    weights = _weights(architecture, kernels, layers)
    is_divided = kernels and options.get("normalize_images", True)
    mean, scale, _ = statistics or (0, 1 / 255 if is_divided else 1, None)
    for name, values in {"observation_mean": mean, "observation_scale": scale}.items():
        weights[name] = np.full(space.size, values, np.float32)
    if (log_std := tensors.get("log_std")) is not None and log_std.ndim == 1:
        weights["action_std"] = np.exp(log_std)
    if not all(np.isfinite(values).all() for values in weights.values()):
        raise _Unsuited("holds NaN or infinity. Give init_from an earlier one.")
    return policy_from(architecture, {f"policy.{name}": w for name, w in weights.items()})


def _kind_of(tensors: dict[str, Array], options: dict[str, Any]) -> tuple[str, str, str]:
    if any(name.startswith("lstm") for name in tensors) or options.get("squash_output"):
        raise _Unsuited("has an LSTM or squashed state-dependent noise, which cannot be read.")
    if "action_net.weight" in tensors:
        return _ACTOR_CRITIC
    if "actor.log_std.weight" in tensors:
        return _SAC
    if "q_net.q_net.0.weight" in tensors:
        return _DQN
    raise _Unsuited("is not one of PPO, A2C, SAC or DQN, which are the kinds that can be read.")


def _layer(tensors: dict[str, Array], name: str) -> list[Array]:
    return [tensors[f"{name}.weight"], tensors[f"{name}.bias"]]


def _sequence(tensors: dict[str, Array], prefix: str) -> list[list[Array]]:
    """The layers of an `nn.Sequential`, in their order."""
    found = (re.fullmatch(rf"{re.escape(prefix)}(\d+)\.weight", name) for name in tensors)
    return [_layer(tensors, f"{prefix}{n}") for n in sorted(int(m[1]) for m in found if m)]


def _weights(
    architecture: Architecture, kernels: list[list[Array]], layers: list[list[Array]]
) -> dict[str, Array]:
    """Name the weights as a policy does. PyTorch puts an image's channels first, and it last."""
    weights: dict[str, Array] = {}
    for index, (weight, bias) in enumerate(kernels):
        name = f"convolutions.{index}"
        weights |= {f"{name}.weight": np.moveaxis(weight, 1, 3), f"{name}.bias": bias}
    for index, (weight, bias) in enumerate(layers):
        if kernels and not index:
            by_channel = weight.reshape(len(weight), len(kernels[-1][0]), -1)
            weight = by_channel.swapaxes(1, 2).reshape(len(weight), -1)
        weights |= {f"layers.{index}.weight": weight, f"layers.{index}.bias": bias}
    if {name: weight.shape for name, weight in weights.items()} != architecture.shapes:
        raise _Unsuited(
            "was trained with other observations or actions. Use its environment, and its wrappers."
        )
    return weights


def _statistics(
    model: Path, facts: dict[str, Any], is_raw: bool
) -> tuple[Array, Array, float] | None:
    """The mean, scale and bound of the `VecNormalize` that is saved beside a model."""
    near = [*model.parent.glob("*.pkl"), *model.with_suffix("").glob("*.pkl")]
    found = [path for path in near if "vecnormalize" in re.sub(r"[\W_]", "", path.name.lower())]
    # SAC and DQN keep their last original observation with or without VecNormalize.
    verdict = _was_normalised(facts) if "buffer_size" in facts else True
    if verdict is False or (verdict is None and is_raw and not found):
        return None
    if verdict is None and not found:
        raise _Unsuited(
            "does not show whether it was trained under VecNormalize. If it was, put its "
            "statistics beside it as vecnormalize.pkl. If it was not, set normalize=false."
        )
    # A callback's checkpoints share a folder, and are told apart by their number of steps.
    numbers = re.findall(r"\d+_steps", model.name)
    found = [path for path in found if re.findall(r"\d+_steps", path.name) == numbers]
    if len(found) != 1:
        raise _Unsuited(
            "was trained under VecNormalize, and means nothing without its statistics. Put them "
            "beside it, in one file named vecnormalize.pkl."
        )
    saved = _InertUnpickler(io.BytesIO(found[0].read_bytes())).load().state
    if not saved["norm_obs"]:
        return None
    if isinstance(saved["obs_rms"], dict):
        raise _Unsuited("normalises the parts of a Dict apart, which cannot be read.")
    mean, variance = (_array(saved["obs_rms"].state[key]).ravel() for key in ("mean", "var"))
    return mean, 1 / np.sqrt(variance + saved["epsilon"]), float(saved["clip_obs"])


def _was_normalised(facts: dict[str, Any]) -> bool | None:
    """Whether SAC or DQN saw normalised observations, or None if the model does not show it.

    The last observation is as the policy saw it. The original one is the same before it was
    normalised, or with no `VecNormalize` the one before it.
    """
    try:
        seen, original, space = (
            _InertUnpickler(io.BytesIO(base64.b64decode(facts[key][":serialized:"]))).load()
            for key in ("_last_obs", "_last_original_obs", "observation_space")
        )
        if _dtype(seen) != "f4" or _dtype(original) != "f4":
            return _dtype(seen) == "f4"  # It gives float32, whatever it is given.
        seen, original = _array(seen), _array(original)
        low, high = _array(space.state["low"]), _array(space.state["high"])
        seen, original = seen.reshape(-1, low.size), original.reshape(-1, low.size)
    except (
        AttributeError,
        LookupError,
        TypeError,
        ValueError,
    ):  # They are not arrays, but a Dict's parts.
        return None
    if np.array_equal(seen, original):
        return False
    inside = [((low <= each) & (each <= high)).all() for each in (seen, original)]
    return True if inside == [False, True] else None


def _dtype(pickled: "_Inert") -> str:
    return str((pickled.state[-3] if pickled.state else pickled.arguments[1]).arguments[0])


def _array(pickled: "_Inert") -> Array:
    """Rebuild an array of floats from what either of NumPy's two ways of pickling gives."""
    data = pickled.state[-1] if pickled.state else pickled.arguments[0]
    return np.frombuffer(data, {"f4": "<f4", "f8": "<f8"}[_dtype(pickled)])


def _state(data: bytes) -> dict[str, Array]:
    """Read the float tensors of a `state_dict` that `torch.save` wrote."""
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        (name,) = (name for name in archive.namelist() if name.endswith("/data.pkl"))
        tensors = {}
        for key, tensor in _InertUnpickler(io.BytesIO(archive.read(name))).load().items():
            (_, kind, number, *_), offset, shape, strides = tensor.arguments[:4]
            if kind.__name__ == "FloatStorage":
                stored = archive.read(f"{name.removesuffix('.pkl')}/{number}")
                tensors[key] = np.ndarray(
                    shape, "<f4", stored, 4 * offset, [4 * n for n in strides]
                )
    return tensors


class _Inert:
    """Stands for any class or function of a pickle, and only keeps what it is given."""

    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _InertUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type:
        is_plain = (module, name) == ("collections", "OrderedDict")
        return OrderedDict if is_plain else type(name, (_Inert,), {})

    def persistent_load(self, pid: Any) -> Any:
        return pid
