"""`Experiment`: what `roving train` was asked to do, by ALGO and ENV or by a file.

A file is either Roving's own, or one of OpenAI's ES starter, which is translated. `--set` changes
its keys, and `Origins` remembers where each key was written, so that an error can point there. This
module needs no extra, since the training may be elsewhere.
"""

import json
import os
import shlex
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from difflib import get_close_matches
from pathlib import Path
from typing import Any, get_args

from roving import UsageError
from roving.rl import _starter
from roving.rl._algorithms import extras_of
from roving.rl._elsewhere import refuse_file
from roving.rl._extra import is_atari, is_gymnax, is_hdf5, is_pettingzoo
from roving.rl._settings import FROZEN, STARTS, SinkName, split_name
from roving.rl._starter import Table
from roving.runs import notice, read_record, safe_name
from roving.settings import Document, SettingError, parse, read_table, unknown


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


def _leaves(value: object, prefix: str = "") -> Iterator[str]:
    """Yield a table's dotted keys. A list adds no part, so a wrapper is reached by its name."""
    for table in _tables_in(value):
        for key, inner in table.items():
            yield from list(_leaves(inner, f"{prefix}{key}.")) or [prefix + key]


def _starters_key(typed: str) -> str:
    """Return the starter's key that ends with `typed`. Any other stays as it is."""
    matches = sorted(key for key in _starter.KEYS if f".{key}".endswith(f".{typed}"))
    if len(matches) > 1:
        raise UsageError(f"--set {typed} could mean {' or '.join(matches)}. Give it in full.")
    return matches[0] if matches else typed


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


def _todays_id(env: str) -> str:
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
    is_served: bool = False
    """Whether its steps come from a server's clients."""
    spaces: str | None = None
    """A server's file of spaces, in place of `env`."""

    def extras(self) -> set[str]:
        """Name the extras that a job needs to carry this out."""
        sinks = str(self.settings.get("log_to")).lower()
        needed = {
            **dict.fromkeys(extras_of(self.algorithm), True),
            "web": self.is_served,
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
        """Return arguments that make the verb do the same where there is no experiment file."""
        options = [f"--{key}={_as_text(value)}" for key, value in self.options.items()]
        settings = [f"--set={key}={_as_text(value)}" for key, value in self.settings.items()]
        if self.spaces:
            return [f"--spaces={self.spaces}", *options, *settings, "--", self.algorithm]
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
    is_starters = _starter.is_starter_file(table)
    origins = Origins(document, _starter.KEYS if is_starters else list(_leaves(table)), {*flags})
    if is_starters and (strays := [key for key in _OPTIONS if key in table]):
        advice = f"The starter's files have no {strays[0]}. Give it as --{strays[0]}."
        raise origins.blame(strays[0], UsageError(advice))
    _find_init_from(table.get("policy") if is_starters else table, os.path.dirname(path))

    # Roving's own names go on top of what the starter's keys come to.
    ours = {} if is_starters else table
    for typed, text in assignments.items():
        # Within env_args, a short name might as well be one of Roving's settings.
        is_ours = not is_starters or typed in (*_OPTIONS, "name", "momentum")
        key = typed if is_ours else _starters_key(typed)
        is_theirs = key in _starter.KEYS or key.startswith(("config.", "optimizer.", "policy."))
        assign(table if is_theirs else ours, key, text)
        origins.typed[key] = typed
    if is_starters:
        try:
            translated, sources = _starter.translate(path, table)
        except SettingError as error:
            raise origins.blame(error.key, error) from None
        origins.translated.update(sources)
        table = translated | ours
    table |= flags

    algorithm, env = (_take_text(table, key, origins) for key in ("algorithm", "env"))
    stem = _take_text(table, "name", origins) if "name" in table else Path(path).stem
    options = _take_options(table)
    name = f"{safe_name(stem)[:100]}-seed{_as_count(options.get('seed', 0))}"
    return Experiment(algorithm, _todays_id(env), options, table, safe_name(name), origins)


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
