"""Gathering settings from where users put them: arguments, variables and a file, in that order."""

import os
import re
from collections.abc import Callable, Mapping
from typing import Any

from roving._config.fields import REQUIRED, fields_of
from roving._config.files import parse_toml, read_text
from roving._config.schema import SHARED, Settings
from roving._errors import UsageError, unknown
from roving._variables import BUNDLE

OptionTypes = Callable[[str], Mapping[str, Any]]
"""Given a backend's name, returns the `Options` class of each known backend, by name."""

# Kubernetes gives every pod variables for each Service, and Docker gives a container the same for
# each link. For one named `roving` or `roving-*` they have our prefix. These match KEY=VALUE.
_LINK_ADDRESS = r"(\w+_)?(PORT=(tcp|udp|sctp)://.*|NAME=/[^/]+/[^/]+)"
_LINK_DETAIL = r"(\w+_)?(SERVICE_(HOST|PORT\w*)|PORT_\d+_(TCP|UDP|SCTP)\w*|ENV_[^=]+)=.*"
# A table tool.roving is spelt with a dot, or else lies inside `[tool]` or `tool = {...}`.
_TOOL_TABLE = r"""tool["' \t]*(\.["' \t]*roving|[]=])"""


def load(
    arguments: Mapping[str, Any],
    option_types: OptionTypes,
    older_variables: Mapping[str, Any] | None = None,
    older_file: Mapping[str, Any] | None = None,
    source: str = "roving.init()",
) -> tuple[Settings, list[str]]:
    """Return the settings in force, with a target resolved to its backend, and the targets' names.

    `older_variables` and `older_file` hold Fiber's settings. Each ranks just below Roving's own.
    `source` names the arguments in messages.
    """
    table, path = _find_table()
    targets = table.pop("targets", {})
    if not isinstance(targets, dict) or not all(isinstance(t, dict) for t in targets.values()):
        raise UsageError(f"In {path}, each target must be a table, such as [targets.rack].")
    older_variables, older_file = older_variables or {}, older_file or {}
    if BUNDLE in os.environ:  # A job's variables hold all that its submitter had settled.
        table, older_file = {}, {}
    variable = {"backend": os.environ.get("ROVING_BACKEND")}
    layers = arguments, variable, older_variables, table, older_file, {"backend": "local"}
    chosen = str(next(filter(None, (layer.get("backend") for layer in layers)))).strip()
    backend = str(targets.get(chosen, {}).get("backend", chosen))
    options = option_types(backend)
    # A program may be written for several backends, so another's keys are no mistake.
    types = types_of(*options.values(), options.get(backend))
    if "target" in table:
        raise UsageError(f"{unknown('setting', 'target', ['targets'])} (in {path})")
    values = _parse(older_file, types, "the older settings file") | _parse(table, types, path)
    # In a job, the submitter has checked the others.
    for name in targets.keys() & {chosen} if BUNDLE in os.environ else targets:
        parsed = _parse_target(name, targets[name], option_types, path)
        values |= parsed if name == chosen else {}
    values |= _parse(older_variables, types, "the environment") | _from_environment(types)
    values |= _parse(arguments, types, source) | {"backend": backend}
    return _build(values, options.get(backend))._replace(target=chosen), list(targets)


def restore(values: Mapping[str, Any], option_types: OptionTypes) -> Settings:
    """Rebuild the settings that `Settings.changed` gave, whatever files and variables say now."""
    backend = values.get("backend", "local")
    own = option_types(backend).get(backend)
    types = types_of(own)
    return _build(_parse({k: v for k, v in values.items() if k in types}, types, "a record"), own)


def as_variables(values: Mapping[str, Any]) -> dict[str, str]:
    """Write settings as the `ROVING_<KEY>` variables that read back to them."""
    import json

    return {
        f"ROVING_{key.upper()}": (value or " ")  # An empty variable counts as not set.
        if isinstance(value, str)
        else json.dumps(value, default=os.fspath)
        for key, value in values.items()
    }


def types_of(*tables: Any) -> dict[str, Any]:
    """Return the type of each shared setting, and of each field of these `Options` classes."""
    groups = *(fields_of(table) for table in tables if table), SHARED
    return {key: field.type for fields in groups for key, field in fields.items()}


def _find_table() -> tuple[dict[str, Any], str]:
    """Return the settings of the nearest `roving.toml` or `[tool.roving]`, and its path.

    The search goes from the working folder upwards. If it finds nothing, both are empty.
    """
    folder = os.getcwd()
    while True:
        if os.path.isfile(path := os.path.join(folder, "roving.toml")):
            return _read_toml(path), path
        if os.path.isfile(path := os.path.join(folder, "pyproject.toml")):
            # Most have no such table, and their mistakes are not ours to report.
            text = read_text(path, errors="replace")
            if "roving" in text and re.search(_TOOL_TABLE, text) and (table := _tool_table(path)):
                return table, path
        if folder == os.path.dirname(folder):
            return {}, ""
        folder = os.path.dirname(folder)


def _tool_table(path: str) -> dict[str, Any]:
    tools = _read_toml(path).get("tool")
    table = tools.get("roving", {}) if isinstance(tools, dict) else {}
    if not isinstance(table, dict):
        raise UsageError(f"In {path}, tool.roving must be a table.")
    return table


def _read_toml(path: str) -> Any:
    text = read_text(path)
    try:
        return parse_toml(text, path)
    except UsageError:
        # This reader quotes the line and names the likely cause, but is slow to import.
        from roving._config.documents import Document

        return Document(path, text, "TOML").parse()


def _build(values: Mapping[str, Any], own: Any) -> Settings:
    fields = fields_of(own) if own else {}
    for key, field in fields.items():
        if field.default is REQUIRED and key not in values:
            raise UsageError(
                f"The backend {values['backend']} needs the setting {key}. "
                f"Give it in roving.toml, or as --option {key}=VALUE."
            )
    options = own(**{key: values[key] for key in fields if key in values}) if fields else None
    return Settings(**{key: values[key] for key in SHARED if key in values}, options=options)


def _parse_target(
    name: str, keys: Mapping[str, Any], option_types: OptionTypes, path: str
) -> dict[str, Any]:
    backend = str(keys.get("backend", name))
    own = option_types(backend).get(backend)
    if not own and "backend" in keys:  # Its plug-in may be installed elsewhere.
        return {}
    if not own and keys.keys() - SHARED.keys():
        raise UsageError(f'In {path}, the target {name} needs a backend, as in backend = "slurm".')
    return _parse(keys, types_of(own), f"{path}, target {name}")


def _parse(values: Mapping[str, Any], types: Mapping[str, Any], source: str) -> dict[str, Any]:
    flat = dict(values)
    if isinstance(flat.get("option"), Mapping):
        flat |= flat.pop("option")
    if not flat:
        return {}
    if strays := sorted(flat.keys() - types.keys()):
        raise UsageError(f"{unknown('setting', strays[0], types)} (in {source})")
    from roving._config.parsing import parse

    return {key: parse(key, value, types[key], source) for key, value in flat.items()}


def _from_environment(types: Mapping[str, Any]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for variable, value in os.environ.items():
        if not variable.startswith("ROVING_") or not value:
            continue
        name = variable.removeprefix("ROVING_")
        key, assignment = name.lower(), f"{name}={value}"
        if name.endswith(("PORT", "NAME")) and re.fullmatch(_LINK_ADDRESS, assignment):
            continue
        if key in types:
            found |= _parse({key: value}, types, variable)
        elif _is_misspelling(key, types) and not re.fullmatch(_LINK_DETAIL, assignment, re.DOTALL):
            raise unknown("variable", variable, (f"ROVING_{known.upper()}" for known in types))
    return found


def _is_misspelling(key: str, types: Mapping[str, Any]) -> bool:
    """Whether a key is close to a setting's. Other variables may have the prefix too."""
    from difflib import get_close_matches

    return bool(get_close_matches(key, types, cutoff=0.8))
