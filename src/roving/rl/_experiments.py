"""`Experiment`: what `roving train` was asked to do, by ALGO and ENV or by a file.

A file is either Roving's own, or one of OpenAI's ES starter, which is translated. `--set` changes
its keys, and `Origins` remembers where each key was written, so that an error can point there. This
module needs no extra, since the training may be elsewhere.
"""

import json
import math
import os
import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from difflib import get_close_matches
from functools import partial
from pathlib import Path
from typing import Any, get_args

from roving import UsageError
from roving.rl._algorithms import extras_of
from roving.rl._elsewhere import refuse_file
from roving.rl._extra import is_atari, is_gymnax, is_hdf5, is_pettingzoo
from roving.rl._settings import FROZEN, STARTS, SinkName, split_name
from roving.runs import notice, read_record, safe_name
from roving.settings import Document, parse, read_table, unknown

Table = dict[str, Any]


def leaves(value: object, prefix: str = "") -> Iterator[str]:
    """Yield a table's dotted keys. A list adds no part, so a wrapper is reached by its name."""
    for table in _tables_in(value):
        for key, inner in table.items():
            yield from list(leaves(inner, f"{prefix}{key}.")) or [prefix + key]


def in_full(key: str, known: Iterable[str]) -> str:
    """Return the one known key that ends with `key`, or else `key` itself."""
    matches = sorted({each for each in known if f".{each}".endswith(f".{key}")})
    if key in matches or not matches:
        return key
    if len(matches) > 1:
        raise UsageError(f"--set {key} could mean {' or '.join(matches)}. Give it in full.")
    return matches[0]


def assign(table: Table, key: str, text: str) -> None:
    """Carry out `--set key=text` on a table.

    A whole setting stays text, to be read later by its type. A value inside one has no declared
    type, so it is read as YAML.
    """
    *parents, leaf = key.split(".")
    holder: object = table
    for parent in parents:
        owner = _owner(holder, parent, key)
        if isinstance(owner.get(parent), str):  # From an earlier --set.
            owner[parent] = _by_its_looks(owner[parent])
        if owner.get(parent) is None:
            owner[parent] = {}
        holder = owner[parent]
    _owner(holder, leaf, key)[leaf] = _by_its_looks(text) if parents else text


def _tables_in(value: object) -> list[Table]:
    items = value if isinstance(value, list) else [value]
    return [item for item in items if isinstance(item, dict)]


def _owner(holder: object, part: str, key: str) -> Table:
    if isinstance(holder, dict):
        return holder
    for table in _tables_in(holder):
        if part in table:
            return table
    raise UsageError(f"--set {key} finds no table for {part} in {holder!r}. Set the whole value.")


def _by_its_looks(text: str) -> Any:
    if text.strip().lower() == "none":
        return None
    # Only in brackets or quotes is it all YAML: `continuous:` is no table, nor `#1` a comment.
    is_marked = text.lstrip().startswith(tuple("[{'\""))
    if is_marked or not {":", "#"} & set(text):
        with suppress(UsageError):
            return Document("--set", text, "YAML").parse()
    return text


@dataclass(frozen=True)
class Origins:
    """Where each of an experiment's keys was given: in the file, by a flag or by `--set`."""

    document: Document
    file_keys: list[str]
    flags: set[str]
    typed: dict[str, str] = field(default_factory=dict)
    """The keys that `--set` has changed, each in full and as it was typed."""
    translated: dict[str, str] = field(default_factory=dict)
    """The starter's key that each of Roving's keys came from."""

    @contextmanager
    def blaming(self, key: str) -> Iterator[None]:
        try:
            yield
        except UsageError as error:
            raise self.blame(key, error) from None

    def blame(self, key: str, error: UsageError) -> UsageError:
        """Return `error` with the place where `key` was given."""
        if key in self.flags:
            return error
        if key in self.typed and f"setting {key!r}" in str(error):
            # Roving's settings were searched for a near one, and the file's keys were not.
            names = [each.rpartition(".")[2] for each in self.file_keys]
            if key in names and (in_full := self.file_keys[names.index(key)]) != key:
                return UsageError(f"Unknown key {key!r}. Did you mean {in_full!r}?")
            if get_close_matches(key, names, cutoff=0.8):
                return unknown("key", key, names)
        own = key if key in self.typed else self.translated.get(key, key)
        if own in self.typed:
            return UsageError(f"--set {self.typed[own]}: {error}")
        place = self.document.place_of(own.split("."))
        if within := [typed for full, typed in self.typed.items() if full.startswith(f"{own}.")]:
            place += f", with --set {', '.join(within)}"
        if own not in str(error):
            place += f" ({own})"
        return UsageError(f"{place}: {error}")


# The experiment files of openai/evolution-strategies-starter, which is "the starter" below.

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


def is_starter_file(table: Table) -> bool:
    has_tables = any(isinstance(table.get(key), dict) for key in ("config", "policy"))
    return has_tables and "algorithm" not in table


def translate_starter(table: Table, origins: Origins) -> Table:
    """Turn the table of a starter's file into Roving's keys."""
    given = dict(_flatten(table, origins))
    if missing := [key for key in STARTER_KEYS if key not in given and key not in _OPTIONAL]:
        raise UsageError(
            f"{origins.document.path} is an experiment of the ES starter's, but lacks "
            f"{', '.join(missing)}. Add what is missing to the file, or with --set."
        )
    settings: Table = dict(_ALWAYS)
    for key in filter(given.__contains__, STARTER_KEYS):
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
    known = {
        key.removeprefix(prefix).split(".")[0] for key in STARTER_KEYS if key.startswith(prefix)
    }
    for name, value in table.items():
        key = prefix + name
        if name not in known:
            elsewhere = [each for each in STARTER_KEYS if each.endswith(f".{name}")]
            raise origins.blame(key, unknown("key", name, elsewhere or known))
        if key in STARTER_KEYS:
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
    kind = "whole number" if whole else "number"
    raise UsageError(f"{value!r} is not a {kind} {bounds}.")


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
    """Count how often the starter's coin toss succeeds on average. A fixed count is repeatable."""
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
STARTER_KEYS = [*_CONVERTED, *_RENAMED]


# Environment ids that Gymnasium can no longer build.

_IN_ROBOSCHOOL = """Ant HalfCheetah Hopper Humanoid InvertedDoublePendulum InvertedPendulum Reacher
Walker2d""".split()  # noqa: SIM905
_IN_MUJOCO = [*_IN_ROBOSCHOOL, "HumanoidStandup", "Pusher", "Swimmer"]
_OLDEST_WORKING = {
    "Acrobot": 1,
    "BipedalWalker": 3,
    "BipedalWalkerHardcore": 3,
    "CarRacing": 3,
    "FrozenLake": 1,
    "FrozenLake8x8": 1,
    "LunarLander": 3,
    "LunarLanderContinuous": 3,
    "Pendulum": 1,
}

SUCCESSORS = {
    **{f"{task}-v{old}": f"{task}-v5" for task in _IN_MUJOCO for old in range(4)},
    "Pusher-v4": "Pusher-v5",  # The one v4 that does not work with MuJoCo 3.
    **{f"Roboschool{task}-v{old}": f"{task}-v5" for task in _IN_ROBOSCHOOL for old in range(2)},
    **{f"{t}-v{old}": f"{t}-v{new}" for t, new in _OLDEST_WORKING.items() for old in range(new)},
}


def todays_id(env: str) -> str:
    """Return the successor of a retired environment id, with a notice, or else the id itself."""
    if successor := SUCCESSORS.get(env):
        notice(
            f"{env} is retired, so this run uses {successor}. The tasks differ, and their returns "
            "are not comparable."
        )
    return successor or env


_OPTIONS = "workers", "seed", "steps", "seconds", "until"
_ADVICE = "An experiment needs an algorithm, such as ars, and an env, such as Hopper-v5."


@dataclass(frozen=True)
class Experiment:
    """An algorithm, an environment, the run's options and the algorithm's unparsed settings."""

    algorithm: str
    env: str
    options: Table
    settings: Table
    name: str | None = None
    origins: Origins | None = None

    def extras(self) -> set[str]:
        """Name the extras that a job needs to carry this out."""
        sinks = str(self.settings.get("log_to")).lower()
        needed = {
            **dict.fromkeys(extras_of(self.algorithm), True),
            "atari": is_atari(self.env),
            "gymnax": is_gymnax(self.env),
            "pettingzoo": is_pettingzoo(self.env),
            "hdf5": is_hdf5(str(self.settings.get("init_from"))),
            **{name: name in sinks for name in get_args(SinkName)},
        }
        return {extra for extra, is_needed in needed.items() if is_needed}

    def earlier_runs(self) -> list[tuple[str, str]]:
        """List the runs and checkpoints that a job reads, each after the setting that names it."""
        found = [(key, str(self.settings.get(key) or "")) for key in STARTS]
        with suppress(UsageError):  # The job says what is wrong with it.
            for value in parse("policies", self.settings.get("policies"), dict[str, str]).values():
                if value.startswith(FROZEN):
                    found.append(("policies", value.removeprefix(FROZEN)))
        return [(key, split_name(run)[0]) for key, run in found if run]

    def words(self) -> list[str]:
        """Return arguments that make `roving train` do the same where there is no file."""
        options = [f"--{key}={_as_text(value)}" for key, value in self.options.items()]
        settings = [f"--set={key}={_as_text(value)}" for key, value in self.settings.items()]
        return [*options, *settings, "--", self.algorithm, self.env]


def from_words(
    algorithm: str, env: str, flags: Table, assignments: Mapping[str, str]
) -> Experiment:
    """Make an experiment from ALGO, ENV, flags such as `--seed`, and `--set`."""
    if "." in algorithm and os.path.isfile(algorithm):
        refuse_file(algorithm, _read(algorithm)[1], env)
        raise UsageError(
            f"{algorithm} names its own environment. For another, use --set env={env}."
        )
    settings: Table = {}
    for key, text in assignments.items():
        assign(settings, key, text)
    others = dict(flags)
    options = _take_options(others)
    return Experiment(algorithm, env, options, settings | others)


def from_file(path: str, flags: Table, assignments: Mapping[str, str]) -> Experiment:
    """Read an experiment file. Flags such as `--seed` beat `--set`, which beats the file."""
    document, table = _read(path)
    refuse_file(path, table, assignments.get("env"))
    is_starters = is_starter_file(table)
    origins = Origins(document, STARTER_KEYS if is_starters else list(leaves(table)), {*flags})
    if is_starters and (strays := [key for key in _OPTIONS if key in table]):
        advice = f"The starter's files have no {strays[0]}. Give it as --{strays[0]}."
        raise origins.blame(strays[0], UsageError(advice))
    _find_init_from(table.get("policy") if is_starters else table, os.path.dirname(path))

    # Roving's own names go on top of what the starter's keys come to.
    ours = {} if is_starters else table
    for typed, text in assignments.items():
        # Within env_args, a short name might as well be one of Roving's settings.
        is_ours = not is_starters or typed in (*_OPTIONS, "name", "momentum")
        key = typed if is_ours else in_full(typed, origins.file_keys)
        is_theirs = key in STARTER_KEYS or key.startswith(("config.", "optimizer.", "policy."))
        assign(table if is_theirs else ours, key, text)
        origins.typed[key] = typed
    if is_starters:
        table = translate_starter(table, origins) | ours
    table |= flags

    algorithm, env = (_take_text(table, key, origins) for key in ("algorithm", "env"))
    stem = _take_text(table, "name", origins) if "name" in table else Path(path).stem
    options = _take_options(table)
    name = f"{safe_name(stem)[:100]}-seed{_as_count(options.get('seed', 0))}"
    return Experiment(algorithm, todays_id(env), options, table, safe_name(name), origins)


def _read(path: str) -> tuple[Document, Table]:
    if not os.path.lexists(path):
        raise UsageError(
            f"There is no file {path}. Give an experiment file, or an algorithm and an "
            "environment, as in `roving train ars Hopper-v5`."
        )
    if os.path.isdir(path) and (record := read_record(Path(path))):
        command = shlex.join(record.command)
        raise UsageError(f"{path} is a run, which its own command resumes: {command}")
    return read_table(path, _ADVICE)


def _find_init_from(table: object, folder: str) -> None:
    """Point each relative path of an earlier run at the file beside the experiment's."""
    if not isinstance(table, dict):
        return
    for key in STARTS:
        if isinstance(given := table.get(key), str) and given:
            table[key] = _beside(given, folder)
    if isinstance(policies := table.get("policies"), dict):
        for key, given in policies.items():
            if isinstance(given, str) and given.startswith(FROZEN):
                policies[key] = FROZEN + _beside(given.removeprefix(FROZEN), folder)


def _beside(given: str, folder: str) -> str:
    beside = os.path.abspath(os.path.join(folder, given))
    if os.path.isabs(given) or not os.path.exists(split_name(beside)[0]):
        return given
    nearby = os.path.relpath(beside)
    return beside if nearby.startswith("..") else nearby


def _take_options(table: Table) -> Table:
    return {key: table.pop(key) for key in _OPTIONS if key in table}


def _take_text(table: Table, key: str, origins: Origins) -> str:
    if key not in table:
        for other in table:
            if other.lower().startswith(key[:3]) and other != "env_args":
                raise origins.blame(
                    other, UsageError(f"Unknown key {other!r}. Did you mean {key!r}?")
                )
        raise UsageError(f"{origins.document.path} has no {key} at its top level. {_ADVICE}")
    value = table.pop(key)
    if type(value) not in (str, int) or not str(value).strip():
        raise origins.blame(key, UsageError(f"{key} cannot be {value!r}. Give text, in quotes."))
    return str(value).strip()


def _as_count(value: object) -> object:
    """Read a seed such as 1e3 for the run's name. What is no number is refused later."""
    with suppress(ValueError, OverflowError):
        return int(text) if (text := str(value)).isdigit() else int(float(text))
    return value


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, default=str)


__all__ = ["Experiment", "from_file", "from_words"]
