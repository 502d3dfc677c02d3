"""Translate an experiment file of openai/evolution-strategies-starter into Roving's settings.

This module needs no extra, since the training may be elsewhere.
"""

import math
from collections.abc import Callable, Iterator
from typing import Annotated, Any

from msgspec import Meta

from roving import UsageError
from roving.rl._settings import Share, about_setting
from roving.settings import SettingError, parse, unknown

Table = dict[str, Any]

# What the starter's code fixes.
_ALWAYS = {
    "algorithm": "es",
    "preset": False,
    "observation_clip": 5.0,
    "observation_min_std": 0.1,
    "starter_table": True,
}
_RENAMED = {
    "env_id": "env",
    "exp_prefix": "name",
    "config.l2coeff": "weight_decay",
    "config.noise_stdev": "noise_std",
    "config.return_proc_mode": "shaping",
    "optimizer.args.stepsize": "step_size",
    "optimizer.args.momentum": "momentum",
    "optimizer.args.beta1": "momentum",
    "optimizer.args.beta2": "adam_beta2",
    "optimizer.args.epsilon": "adam_epsilon",
    "policy.init_from": "init_from",
    "policy.args.ac_noise_std": "action_noise_std",
    "policy.args.hidden_dims": "hidden",
    "policy.args.nonlin_type": "activation",
}
_OPTIMIZERS = {"adam": ("beta1", "beta2", "epsilon"), "sgd": ("momentum",)}
_OWNERS = {f"optimizer.args.{arg}": name for name, args in _OPTIMIZERS.items() for arg in args}
_OPTIONAL = {"exp_prefix", "policy.init_from", *_OWNERS}


def is_starter_file(table: Table) -> bool:
    has_tables = any(isinstance(table.get(key), dict) for key in ("config", "policy"))
    return has_tables and "algorithm" not in table


def translate(path: str, table: Table) -> tuple[Table, dict[str, str]]:
    """Return Roving's settings, and the starter's key that each came from.

    Raises:
        SettingError: A key of the starter's, which it names, is unknown or has a wrong value.
        UsageError: Keys are missing.
    """
    given = dict(_flatten(table))
    if missing := [key for key in KEYS if key not in given and key not in _OPTIONAL]:
        raise UsageError(
            f"{path} is an experiment of the ES starter's, but lacks {', '.join(missing)}. "
            "Add what is missing to the file, or with --set."
        )
    settings: Table = dict(_ALWAYS)
    sources: dict[str, str] = {}
    for key in filter(given.__contains__, KEYS):
        if key in _OWNERS and _OWNERS[key] != (optimizer := settings["optimizer"]):
            message = f"{key} is for {_OWNERS[key]}, and the optimizer is {optimizer}. Take it out."
            raise SettingError(key, message)
        value = given[key]
        with about_setting(key):
            more = {_RENAMED[key]: value} if key in _RENAMED else _CONVERTED[key](value, settings)
        settings |= more
        sources |= dict.fromkeys(more, key)
    return settings, sources


def action_bins(value: object) -> list[float]:
    """Read `ac_bins` as the values between -1 and 1 that it stands for."""
    mode, _, rest = str(value).partition(":")
    match _choice("kind of bins", mode.strip(), "continuous", "uniform", "custom"):
        case "uniform":
            count = parse("The number of bins", rest, Annotated[int, Meta(ge=2, le=10_000)])
            return [2 * index / (count - 1) - 1 for index in range(count)]
        case "custom":
            return [parse("A bin", x, Annotated[float, Meta(ge=-1, le=1)]) for x in rest.split(",")]
    if rest.strip():
        raise UsageError(f"continuous actions have no bins, so {rest!r} has no use. Take it out.")
    return []


def _flatten(table: Table, prefix: str = "") -> Iterator[tuple[str, Any]]:
    known = {key.removeprefix(prefix).split(".")[0] for key in KEYS if key.startswith(prefix)}
    for name, value in table.items():
        key = prefix + name
        if name not in known:
            elsewhere = [each for each in KEYS if each.endswith(f".{name}")]
            raise SettingError(key, str(unknown("key", name, elsewhere or known)))
        if key in KEYS:
            yield key, value
        elif isinstance(value, dict):
            yield from _flatten(value, f"{key}.")
        else:
            raise SettingError(key, f"{key} cannot be {value!r}. Give a table.")


def _count(value: object) -> int:
    return int(parse("It", value, Annotated[int, Meta(ge=0)]))


def _choice(kind: str, value: object, *choices: str) -> str:
    if value not in choices:
        raise unknown(kind, str(value), choices)
    return str(value)


def _only(kind: str, choice: str, value: object) -> Table:
    _choice(kind, value, choice)
    return {}


def _expected(chance: object, draws: int) -> int:
    """Count how often the starter's coin toss succeeds on average. A fixed count is repeatable."""
    share = parse("It", chance, Share)
    return max(1, round(share * draws)) if share else 0


def _normalizing(chance: object, so_far: Table) -> Table:
    episodes = _expected(chance, 2 * so_far["directions"])
    return {"normalize_episodes": episodes} if episodes else {"normalize": False}


def _evaluating(chance: object, so_far: Table) -> Table:
    # There, a worker chooses between one evaluation and a mirrored pair.
    if episodes := _expected(chance, so_far["directions"]):
        return {"eval_every": 1, "eval_episodes": episodes, "eval_alongside": True}
    return {"eval_every": None}


def _cutoff(value: object, _: Table) -> Table:
    mode, colon, rest = str(value).partition(":")
    match _choice("mode", mode.strip(), "env_default", "adaptive"), rest.split(","):
        case "env_default", _ if not colon:
            return {}
        case "adaptive", [steps, share, growth]:
            return {"cutoff_steps": steps, "cutoff_share": share, "cutoff_growth": growth}
    raise UsageError(f"{value!r} is neither env_default nor adaptive:LIMIT,FRACTION,GROWTH.")


# From a value, and the settings that earlier keys gave, to more settings.
_CONVERTED: dict[str, Callable[[Any, Table], Table]] = {
    "config.episodes_per_batch": lambda n, _: {"directions": max(1, math.ceil(_count(n) / 2))},
    "config.timesteps_per_batch": lambda steps, _: {"min_steps": _count(steps) or None},
    "config.calc_obstat_prob": _normalizing,
    "config.eval_prob": _evaluating,
    "config.snapshot_freq": lambda every, _: {"snapshot_every": _count(every) or None},
    "config.episode_cutoff_mode": _cutoff,
    "optimizer.type": lambda name, _: {"optimizer": _choice("optimizer", name, *_OPTIMIZERS)},
    "policy.type": lambda name, _: _only("policy", "MujocoPolicy", name),
    "policy.args.connection_type": lambda name, _: _only("connection type", "ff", name),
    "policy.args.ac_bins": lambda text, _: {"action_bins": action_bins(text)},
}
KEYS = [*_CONVERTED, *_RENAMED]
