"""The experiment files of openai/evolution-strategies-starter, as Roving's own keys."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from roving._errors import UsageError, unknown
from roving.rl._experiments.tables import Origins, Table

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
_MOST_BINS = 10_000

# From a value, and the settings that earlier keys gave, to more settings.
_Conversion = Callable[[Any, Table], Table]


def is_starters(table: Table) -> bool:
    has_tables = any(isinstance(table.get(key), dict) for key in ("config", "policy"))
    return has_tables and "algorithm" not in table


def translate(table: Table, origins: Origins) -> Table:
    given = dict(_flatten(table, origins))
    if missing := [key for key in KEYS if key not in given and key not in _OPTIONAL]:
        raise UsageError(
            f"{origins.document.path} is an experiment of the ES starter's, but lacks "
            f"{', '.join(missing)}. Add what is missing to the file, or with --set."
        )
    settings: Table = dict(_ALWAYS)
    for key in filter(given.__contains__, KEYS):
        with origins.blaming(key):
            if key in _OWNERS and _OWNERS[key] != settings["optimizer"]:
                raise UsageError(
                    f"{key} is for {_OWNERS[key]}, and the optimizer is {settings['optimizer']}. "
                    "Take it out."
                )
            value = given[key]
            more = {_RENAMED[key]: value} if key in _RENAMED else _CONVERTED[key](value, settings)
        settings |= more
        origins.translated.update(dict.fromkeys(more, key))
    return settings


def _flatten(table: Table, origins: Origins, prefix: str = "") -> Iterator[tuple[str, Any]]:
    known = {key.removeprefix(prefix).split(".")[0] for key in KEYS if key.startswith(prefix)}
    for name, value in table.items():
        key = prefix + name
        if name not in known:
            elsewhere = [each for each in KEYS if each.endswith(f".{name}")]
            raise origins.blame(key, unknown("key", name, elsewhere or known))
        if key in KEYS:
            yield key, value
        elif isinstance(value, dict):
            yield from _flatten(value, origins, f"{key}.")
        else:
            raise origins.blame(key, UsageError(f"{key} cannot be {value!r}. Give a table."))


def _number(value: Any, low: float, high: float = math.inf, *, whole: bool = False) -> Any:
    try:
        number = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if math.isfinite(number) and low <= number <= high and (number.is_integer() or not whole):
        return int(number) if whole else number
    bounds = f"from {low} to {high:,}" if high < math.inf else f"of at least {low}"
    raise UsageError(f"{value!r} is not a {'whole ' * whole}number {bounds}.")


_count = partial(_number, low=0, whole=True)


def _choice(kind: str, value: object, *choices: str) -> str:
    if value not in choices:
        raise unknown(kind, str(value), choices)
    return str(value)


def _only(kind: str, choice: str, value: object, _: Table) -> Table:
    _choice(kind, value, choice)
    return {}


def _directions(episodes: object, _: Table) -> Table:
    return {"directions": max(1, math.ceil(_count(episodes) / 2))}


def _expected(chance: object, draws: int) -> int:
    """The starter tosses a coin each time. A fixed number keeps the run repeatable."""
    share = _number(chance, 0, 1)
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
    _choice("mode", mode.strip(), "env_default", "adaptive")
    match mode.strip(), rest.split(","):
        case "env_default", _ if not colon:
            return {}
        case "adaptive", [steps, share, growth]:
            return {"cutoff_steps": steps, "cutoff_share": share, "cutoff_growth": growth}
    raise UsageError(f"{value!r} is neither env_default nor adaptive:LIMIT,FRACTION,GROWTH.")


def _bins(value: object, _: Table) -> Table:
    mode, _colon, rest = str(value).partition(":")
    match _choice("kind of bins", mode.strip(), "continuous", "uniform", "custom"):
        case "uniform":
            count = _number(rest, 2, _MOST_BINS, whole=True)
            return {"action_bins": [2 * index / (count - 1) - 1 for index in range(count)]}
        case "custom":
            return {"action_bins": [_number(each, -1, 1) for each in rest.split(",")]}
    if rest.strip():
        raise UsageError(
            f"continuous actions have no bins, so {rest!r} means nothing. Take it out."
        )
    return {}


_CONVERTED: dict[str, _Conversion] = {
    "config.episodes_per_batch": _directions,
    "config.timesteps_per_batch": lambda steps, _: {"min_steps": _count(steps) or None},
    "config.calc_obstat_prob": _normalizing,
    "config.eval_prob": _evaluating,
    "config.snapshot_freq": lambda every, _: {"snapshot_every": _count(every) or None},
    "config.episode_cutoff_mode": _cutoff,
    "optimizer.type": lambda name, _: {"optimizer": _choice("optimizer", name, *_OPTIMIZERS)},
    "policy.type": partial(_only, "policy", "MujocoPolicy"),
    "policy.args.connection_type": partial(_only, "connection type", "ff"),
    "policy.args.ac_bins": _bins,
}
KEYS = [*_CONVERTED, *_RENAMED]
