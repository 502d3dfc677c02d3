"""Read the arguments of `roving serve`: the learner's and the server's settings, and `--spaces`."""

import math
import reprlib
from collections.abc import Mapping
from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, Literal, NoReturn

import numpy as np
from gymnasium import spaces
from msgspec import Meta

from roving import RovingError, UsageError
from roving.rl._algorithms import ALGORITHMS, load
from roving.rl._algorithms.gradient import GradientAlgorithm
from roving.rl._configure import configure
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
from roving.rl._serving.service import ServerSettings
from roving.rl._settings import Budget, Given
from roving.rl._training.algorithm import RunConfig
from roving.settings import Document, parse, parse_struct, read_table, unknown

_OF_THE_SERVER = ServerSettings.__struct_fields__
_IDLE = {
    "workers": "a server has no workers",
    "episode_steps": "clients end their own episodes",
    "stall_seconds": "a server waits for clients, and abandon_seconds closes silent episodes",
    "info_keys": "clients send no info",
    "report_episodes": "a server plays no episodes of its own",
    "tuned": "clients run their own simulators",
    "resume_anyway": "a server cannot tell what its clients play, and always resumes",
}
_IDLE_WITH_SPACES = dict.fromkeys(("env_args", "wrappers"), "--spaces builds no environment")


def configure_serving(
    algorithm: str, env: str, spaces: str | None, settings: Given, options: Mapping[str, Any]
) -> RunConfig:
    """Configure a run that learns from clients. `options` are the keywords of `configure`."""
    learners = [name for name in ALGORITHMS if issubclass(load(name), GradientAlgorithm)]
    if algorithm not in ALGORITHMS and ":" not in algorithm:
        raise unknown("algorithm", algorithm, learners)
    if not issubclass(load(algorithm), GradientAlgorithm):
        raise UsageError(
            f"{algorithm} cannot learn from clients, since it must play episodes of its own. Use "
            f"{', '.join(learners)}; or serve a policy that it has trained, with --policy."
        )
    for key, reason in (_IDLE | (_IDLE_WITH_SPACES if spaces else {})).items():
        if key in settings:
            raise UsageError(f"{key} has no effect here: {reason}. Drop it.")
    for key in settings.keys() - set(_OF_THE_SERVER):
        if get_close_matches(key, _OF_THE_SERVER, cutoff=0.8):  # The learner cannot suggest them.
            raise unknown("setting", key, _OF_THE_SERVER)
    server_settings(settings)
    # An evaluation costs nothing here, since it only looks at episodes that have been played.
    own = {"eval_every": 1} | {k: v for k, v in settings.items() if k not in _OF_THE_SERVER}
    options = {"workers": 1, **options}  # It starts none, so no backend need say how many fit.
    source = read_spaces(spaces) if spaces else env
    config = configure(algorithm, source, own, has_actors=False, **options)
    if config.build().architecture.lstm:
        raise UsageError(
            "An LSTM cannot be trained from clients, whose episodes share the columns of a batch. "
            "Drop lstm; or train it with `roving train`, and serve it with --policy."
        )
    has_budget = any(options.get(key) is not None for key in Budget.__struct_fields__)
    return config if has_budget else replace(config, budget=Budget())


def server_settings(settings: Given) -> ServerSettings:
    """Pick the server's own settings out of all that were given."""
    return parse_struct(ServerSettings, settings)


def inference_only_settings(settings: Given) -> ServerSettings:
    """The settings of a server that does not learn."""
    if idle := [key for key in settings if key not in _OF_THE_SERVER]:
        choices = " or ".join(_OF_THE_SERVER)
        raise UsageError(f"{idle[0]} has no effect with --policy. Set {choices}.")
    return server_settings(settings)


# A file of spaces, for a simulator that is no Gymnasium environment. Its keys are Gymnasium's.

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
    """Read a file of spaces, as an environment that cannot be built."""
    document, table = read_table(path, f"It needs, say, {_EXAMPLE}.")
    reader, sides = _Reader(document), ("observations", "actions")
    reader.refuse_other_keys(table, (*sides, MASK_KEY), ())
    for side in sides:
        if side not in table:
            raise UsageError(f"{path} has no {side}. It needs, say, {_EXAMPLE}.")
    observations, actions = (reader.space(table[side], (side,)) for side in sides)
    name = SPACES_PREFIX + Path(path).stem
    observed, taken = observations_of(name, observations), actions_of(name, actions)
    source = masks.source_of(observed, taken, reader.mask_info(table, actions))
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

    def mask_info(self, table: dict[str, Any], actions: Space) -> dict[str, bool]:
        """An info that has a mask, if the file says that clients send one."""
        if not self._value(table, (), MASK_KEY, bool, False):
            return {}
        if isinstance(actions, spaces.Box):
            raise self._error((MASK_KEY,), f"{MASK_KEY} needs actions that are choices. Drop it.")
        return {MASK_KEY: True}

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
            takes_bytes = len(keys) == 1 or len(shape) in (2, 3)
            if dtype != np.float32 and not (dtype == np.uint8 and takes_bytes):
                message = "dtype has an effect only as uint8, on an image. Drop it."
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
