"""Fiber's settings, so that its programs run with `import roving as fiber`."""

import os
import sys
from collections.abc import Mapping
from typing import Any

from roving._errors import UsageError, unknown
from roving._messages import notice

_FILE = ".fiberconfig"
_ONE_LINK = "each job has one link to the driver, on a port that is chosen for it"
_RENAMED = {"backend": "backend", "image": "image", "kubernetes_namespace": "namespace"}
_WITHOUT_MEANING = {
    "merge_output": "workers' output always reaches the driver's terminal",
    "ipc_admin_master_port": _ONE_LINK,
    "ipc_admin_worker_port": _ONE_LINK,
    "ipc_active": _ONE_LINK,
    "use_push_queue": "an item always goes to a reader that asks for it",
    "use_bash": "workers are started without a shell",
}
_DEFAULTS: dict[str, Any] = {
    **dict.fromkeys(_WITHOUT_MEANING),
    **dict.fromkeys(_RENAMED),
    "default_backend": "local",
    "default_image": None,
    "cpu_per_job": 1,
    "mem_per_job": None,
    "debug": False,
    "log_level": None,
    "log_file": None,
}


OWN_KEYS = frozenset(_DEFAULTS) - {"backend", "image"}
"""The keys that Fiber has and Roving does not."""


def translate(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return Fiber's settings under Roving's keys. Those for logging take effect now."""
    theirs = {key: value for key, value in values.items() if value is not None}
    for key in theirs.keys() & _WITHOUT_MEANING:
        notice(f"Fiber's setting {key} has no effect in Roving: {_WITHOUT_MEANING[key]}.")
    ours = {name: theirs[key] for key, name in _RENAMED.items() if theirs.get(key)}
    if "cpu_per_job" in theirs:
        ours["workers_per_job"] = theirs["cpu_per_job"]
    if "mem_per_job" in theirs:
        per_job, workers = (
            _number(key, theirs.get(key, 1)) for key in ("mem_per_job", "cpu_per_job")
        )
        ours["worker_memory"] = max(1, round(per_job / workers))
    _set_up_logging(theirs)
    return ours


def fallbacks(arguments: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return what `FIBER_<KEY>` sets and what `.fiberconfig` sets, under Roving's keys."""
    variables, file = _from_variables(), _from_file()
    everywhere = {**file, **variables, **arguments}
    defaults = {key: everywhere.get(f"default_{key}") for key in ("backend", "image")}
    return translate(variables), translate({**defaults, **file})


def _from_variables() -> dict[str, Any]:
    return {key: value for key in _DEFAULTS if (value := os.environ.get(f"FIBER_{key.upper()}"))}


def _from_file() -> dict[str, Any]:
    if not os.path.isfile(_FILE):
        return {}
    import configparser

    from roving._config import read_text

    parser = configparser.ConfigParser(interpolation=None, inline_comment_prefixes=("#", ";"))
    try:
        parser.read_string(read_text(_FILE), _FILE)
    except configparser.Error as error:
        raise UsageError(f"{_FILE} is not a valid INI file: {error}") from None
    if strays := [name for name in parser.sections() if name.lower() != "default"]:
        raise UsageError(f"{_FILE} has a section [{strays[0]}], but its keys go under [default].")
    values = {key: value for section in parser.values() for key, value in section.items()}
    if strays := sorted(values.keys() - _DEFAULTS):
        raise UsageError(f"{unknown('setting', strays[0], _DEFAULTS)} (in {_FILE})")
    return {key: value.strip("\"'") for key, value in values.items() if value}


def _number(key: str, value: Any) -> float:
    try:
        if 0 < float(value) < float("inf"):
            return float(value)
    except (TypeError, ValueError):
        pass
    raise UsageError(f"{key} is {value!r}, but must be a number above 0.")


def _set_up_logging(values: Mapping[str, Any]) -> None:
    debug = str(values.get("debug")).lower() in ("true", "1", "yes", "on")
    level, path = "debug" if debug else values.get("log_level"), values.get("log_file")
    if not level and not path:
        return
    import logging

    logger = logging.getLogger("roving")
    if level:
        levels = {name.lower(): number for name, number in logging.getLevelNamesMapping().items()}
        if not isinstance(level, int) and level.lower() not in levels:
            raise unknown("log_level", level, levels)
        logger.setLevel(level if isinstance(level, int) else levels[level.lower()])
    path = str(path or "stderr")
    if all(handler.name != path for handler in logger.handlers):
        stream = {"stdout": sys.stdout, "stderr": sys.stderr}.get(path)
        try:
            new = logging.StreamHandler(stream) if stream else logging.FileHandler(path)
        except OSError as error:
            raise UsageError(f"Cannot open log_file {path}: {error.strerror}.") from None
        new.name = path
        logger.addHandler(new)


def value_of(key: str, arguments: Mapping[str, Any]) -> Any:
    """Return what `fiber.config` would have under this key."""
    if key not in _DEFAULTS:
        raise AttributeError(str(unknown("setting", key, _DEFAULTS)))
    return {**_DEFAULTS, **_from_file(), **_from_variables(), **arguments}[key]
