"""Gathering settings from where users put them, and checking each against its rule."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, get_origin

from roving._config.files import find_table
from roving._config.schema import Confidential, Settings
from roving._errors import UsageError, unknown
from roving._variables import BUNDLE

OptionTypes = Callable[[str], Mapping[str, Any]]
"""Given a backend's name: the type of each backend's own settings, its among them if it exists."""

_SHARED = {
    key: kind for key, kind in Settings.__annotations__.items() if key not in ("target", "options")
}
_LARGEST_NUMBER = 10**9
_WORDS = {"yes": True, "on": True, "no": False, "off": False}


def load(
    arguments: Mapping[str, Any],
    option_types: OptionTypes,
    older_variables: Mapping[str, Any] | None = None,
    older_file: Mapping[str, Any] | None = None,
    source: str = "roving.init()",
) -> tuple[Settings, list[str]]:
    """The settings in force, with a target resolved to its backend; and the targets' names.

    Variables and a file in an older spelling each rank just below Roving's own.
    """
    table, path = find_table()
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
    """The settings that `Settings.changed` gave, whatever files and variables say now."""
    backend = values.get("backend", "local")
    own = option_types(backend).get(backend)
    types = types_of(own)
    return _build(_parse({k: v for k, v in values.items() if k in types}, types, "a record"), own)


def as_variables(values: Mapping[str, Any]) -> dict[str, str]:
    import json

    return {
        f"ROVING_{key.upper()}": (value or " ")  # An empty variable counts as not set.
        if isinstance(value, str)
        else json.dumps(value, default=os.fspath)
        for key, value in values.items()
    }


def types_of(*tables: Any) -> dict[str, Any]:
    """The type of each shared setting, and of each of these backends' own."""
    own = (table.__annotations__ for table in tables if table)
    return {key: kind for table in own for key, kind in table.items()} | _SHARED


def _build(values: Mapping[str, Any], own: Any) -> Settings:
    options = {key: values[key] for key in getattr(own, "_fields", ()) if key in values}
    shared = {key: values[key] for key in _SHARED if key in values}
    return Settings(**shared, options=own(**options) if own and own._fields else None)


def _parse_target(
    name: str, keys: Mapping[str, Any], option_types: OptionTypes, path: str
) -> dict[str, Any]:
    backend = str(keys.get("backend", name))
    own = option_types(backend).get(backend)
    if not own and "backend" in keys:  # Its plug-in may be installed elsewhere.
        return {}
    if not own and keys.keys() - _SHARED.keys():
        raise UsageError(f'In {path}, the target {name} needs a backend, as in backend = "slurm".')
    return _parse(keys, types_of(own), f"{path}, target {name}")


def _parse(values: Mapping[str, Any], types: Mapping[str, Any], source: str) -> dict[str, Any]:
    flat = dict(values)
    if isinstance(flat.get("option"), Mapping):
        flat |= flat.pop("option")
    for key in flat.keys() - types.keys():
        raise UsageError(f"{unknown('setting', key, types)} (in {source})")
    return {key: _parse_value(key, value, types[key], source) for key, value in flat.items()}


def _parse_value(key: str, value: Any, annotated: Any, source: str) -> Any:
    try:
        return convert(value, annotated)
    except Confidential:
        raise
    except UsageError as wanted:
        raise UsageError(f"{key} is {value!r} in {source}, but must be {wanted}.") from None


def convert(value: Any, annotated: Any) -> Any:
    """A setting's value in its type. The error is `Confidential`, or just what the rule wants."""
    import msgspec  # Most programs set nothing, and so need not wait for it.

    kind, rule = annotated.__origin__, annotated.__metadata__[0]
    try:
        plain = _from_text(value, kind) if isinstance(value, str | os.PathLike) else _plain(value)
        if rule.above is not None:
            kind = Annotated[kind, msgspec.Meta(gt=rule.above, lt=_LARGEST_NUMBER)]
        return msgspec.convert(rule.read(plain) if rule.read else plain, kind, strict=False)
    except Confidential:
        raise
    except (msgspec.ValidationError, TypeError, ValueError):
        raise UsageError(rule.wanted) from None


def _plain(value: Any) -> Any:
    """Any mapping as a dict, and any sequence as a list: configuration libraries have their own."""
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return list(map(_plain, value))
    return value


def _from_text(value: Any, kind: Any) -> Any:
    """A variable or a flag holds a list or a table as JSON, or one item as it is."""
    text = os.fspath(value).strip()
    if kind is bool:
        return _WORDS.get(text.lower(), text)
    if not get_origin(kind):
        return text
    if text.startswith(("[", "{")):
        import json

        return json.loads(text)
    if get_origin(kind) is dict:
        return dict(pair.split("=", 1) for pair in text.split(","))
    return [os.fspath(value)] if get_origin(kind) is tuple else text


def _from_environment(types: Mapping[str, Any]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for variable, value in os.environ.items():
        if not variable.startswith("ROVING_") or not value:
            continue
        key = variable.removeprefix("ROVING_").lower()
        if key in types:
            found |= _parse({key: value}, types, variable)
        elif _is_misspelling(key, types):
            raise unknown("variable", variable, (f"ROVING_{name.upper()}" for name in types))
    return found


def _is_misspelling(key: str, types: Mapping[str, Any]) -> bool:
    """Other variables share the prefix: Kubernetes sets some for any Service named `roving`."""
    from difflib import get_close_matches

    return not key.startswith("service_") and bool(get_close_matches(key, types, cutoff=0.8))
