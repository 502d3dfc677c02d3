"""From a file or from ALGO and ENV, with the command line on top, to the arguments of a plan.

Environment ids that Gymnasium can no longer build, and today's task for each.
"""

import json
import os
import shlex
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

from roving._config.documents import Document, read_table
from roving._errors import UsageError
from roving._messages import notice
from roving._runs.files import safe_name
from roving._runs.record import read_record
from roving.rl._experiments import es_starter
from roving.rl._experiments.tables import Origins, Table, assign, in_full, leaves
from roving.rl._extra import is_atari, is_hdf5
from roving.rl._learning.settings import LEARNERS
from roving.rl._settings import SinkName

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
    if successor := SUCCESSORS.get(env):
        notice(
            f"{env} is retired, so this run uses {successor}. The tasks differ, and their scores "
            "are not comparable."
        )
    return successor or env


_OPTIONS = "workers", "seed", "steps", "seconds", "until"
_ADVICE = "An experiment needs an algorithm, such as ars, and an env, such as Hopper-v5."


@dataclass(frozen=True)
class Experiment:
    algorithm: str
    env: str
    options: Table
    settings: Table
    name: str | None = None
    origins: Origins | None = None

    def extras(self) -> set[str]:
        """Those that a job needs to carry it out."""
        sinks = str(self.settings.get("log_to")).lower()
        needed = {
            "rl": True,
            "learn": self.algorithm in LEARNERS,
            "atari": is_atari(self.env),
            "hdf5": is_hdf5(str(self.settings.get("init_from"))),
            **{name: name in sinks for name in get_args(SinkName)},
        }
        return {extra for extra, is_needed in needed.items() if is_needed}

    def words(self) -> list[str]:
        """Arguments that make `roving train` do the same where there is no file."""
        options = [f"--{key}={_as_text(value)}" for key, value in self.options.items()]
        settings = [f"--set={key}={_as_text(value)}" for key, value in self.settings.items()]
        return [*options, *settings, "--", self.algorithm, self.env]


def from_words(
    algorithm: str, env: str, flags: Table, assignments: Mapping[str, str]
) -> Experiment:
    if "." in algorithm and os.path.isfile(algorithm):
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
    """`flags`, such as `--seed`, beat the `assignments` of `--set`, which beat the file."""
    document, table = _read(path)
    is_starters = es_starter.is_starters(table)
    origins = Origins(document, es_starter.KEYS if is_starters else list(leaves(table)), {*flags})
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
        is_theirs = key in es_starter.KEYS or key.startswith(("config.", "optimizer.", "policy."))
        assign(table if is_theirs else ours, key, text)
        origins.typed[key] = typed
    if is_starters:
        table = es_starter.translate(table, origins) | ours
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
    """A relative path is first looked for beside the file."""
    if isinstance(table, dict) and isinstance(given := table.get("init_from"), str) and given:
        beside = os.path.abspath(os.path.join(folder, given))
        if not os.path.isabs(given) and os.path.exists(beside):
            nearby = os.path.relpath(beside)
            table["init_from"] = beside if nearby.startswith("..") else nearby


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
    """1e3 is the seed 1000. What is no number is left for the plan to refuse."""
    with suppress(ValueError, OverflowError):
        return int(text) if (text := str(value)).isdigit() else int(float(text))
    return value


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, default=str)
