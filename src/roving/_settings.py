"""Settings: arguments, then `ROVING_<KEY>`, then a file, then defaults."""

import codecs
import os
from typing import Annotated, Any, NamedTuple

from roving._errors import UsageError, unknown
from roving._resources import Resources, megabytes


class Rule(NamedTuple):
    """What a value must be, in words; and the number that it must be above."""

    wanted: str
    above: int | None = None


class Settings(NamedTuple):
    backend: Annotated[str, Rule("a backend's or a target's name")] = "local"
    supervised: Annotated[bool, Rule("true or false")] = False
    workers_per_job: Annotated[int, Rule("a whole number above 0", above=0)] = 1
    worker_cpu: Annotated[float, Rule("a number above 0", above=0)] = 0
    worker_gpu: Annotated[int, Rule("a whole number, 0 or more", above=-1)] = 0
    worker_memory: Annotated[int, Rule('a number of MB, or a size such as "4G"', above=0)] = 0
    lost_after: Annotated[float, Rule("a number of seconds above 0", above=0)] = 15.0
    start_timeout: Annotated[float, Rule("a number of seconds above 0", above=0)] = 600.0

    @property
    def worker_resources(self) -> Resources:
        return Resources(
            self.worker_cpu or None, self.worker_gpu or None, self.worker_memory or None
        )


_TYPES = Settings.__annotations__
_LARGEST_NUMBER = 10**9


def load(
    arguments: dict[str, Any],
    older_variables: dict[str, Any] | None = None,
    older_file: dict[str, Any] | None = None,
) -> tuple[Settings, list[str]]:
    """The settings in force, with a target resolved to its backend; and the targets' names.

    Variables and a file in an older spelling each rank just below Roving's own.
    """
    table, source = _find_file()
    targets = table.pop("targets", {})
    if not isinstance(targets, dict) or not all(isinstance(t, dict) for t in targets.values()):
        raise UsageError(f"In {source}, each target must be a table, such as [targets.rack].")
    targets = {name: _parse(keys, f"{source}, target {name}") for name, keys in targets.items()}
    from_file = _parse(older_file or {}, "the older settings file") | _parse(table, source)
    overrides = _parse(older_variables or {}, "the environment") | _from_environment()
    overrides |= _parse(arguments, "roving.init()")
    chosen = (from_file | overrides).get("backend")
    if chosen in targets:
        overrides["backend"] = targets[chosen].get("backend", chosen)
    return Settings(**from_file | targets.get(chosen, {}) | overrides), list(targets)


def _parse(values: dict[str, Any], source: str) -> dict[str, Any]:
    return {key: _parse_value(key, value, source) for key, value in values.items()}


def _parse_value(key: str, value: Any, source: str) -> Any:
    import msgspec  # Most programs set nothing, and so need not wait for it.

    if key not in _TYPES:
        raise UsageError(f"{unknown('setting', key, _TYPES)} (in {source})")
    kind, rule = _TYPES[key].__origin__, _TYPES[key].__metadata__[0]
    plain = value.strip() if isinstance(value, str) else value
    if kind is bool and isinstance(plain, str):
        plain = {"yes": True, "on": True, "no": False, "off": False}.get(plain.lower(), plain)
    if rule.above is not None:
        kind = Annotated[kind, msgspec.Meta(gt=rule.above, lt=_LARGEST_NUMBER)]
    try:
        return msgspec.convert(
            megabytes(plain) if key.endswith("memory") else plain, kind, strict=False
        )
    except (msgspec.ValidationError, UsageError):
        raise UsageError(f"{key} is {value!r} in {source}, but must be {rule.wanted}.") from None


def _from_environment() -> dict[str, Any]:
    found: dict[str, Any] = {}
    for variable, value in os.environ.items():
        if not variable.startswith("ROVING_") or not value:
            continue
        key = variable.removeprefix("ROVING_").lower()
        if key in _TYPES:
            found |= _parse({key: value}, variable)
        elif _is_misspelling(key):
            raise unknown("variable", variable, (f"ROVING_{name.upper()}" for name in _TYPES))
    return found


def _is_misspelling(key: str) -> bool:
    """Other variables share the prefix: Kubernetes sets some for any Service named `roving`."""
    from difflib import get_close_matches

    return bool(get_close_matches(key, _TYPES, cutoff=0.8))


def _find_file() -> tuple[dict[str, Any], str]:
    """The table of the nearest `roving.toml` or `[tool.roving]`, here or in a folder above."""
    folder = os.getcwd()
    while True:
        if os.path.isfile(path := os.path.join(folder, "roving.toml")):
            return _parse_toml(read_text(path), path), path
        if os.path.isfile(path := os.path.join(folder, "pyproject.toml")):
            text = read_text(path)
            # Most have no such table, and their mistakes are not ours to report.
            if "tool.roving" in text and (table := _tool_table(text, path)):
                return table, path
        if folder == os.path.dirname(folder):
            return {}, ""
        folder = os.path.dirname(folder)


def read_text(path: str) -> str:
    """The text of a file as editors really save it: with a byte order mark, or as UTF-16."""
    try:
        with open(path, "rb") as file:
            data = file.read()
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError:
        text = data.decode("cp1252", errors="replace")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _parse_toml(text: str, path: str) -> dict[str, Any]:
    import tomllib

    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"{path} is not valid TOML: {error}.") from None


def _tool_table(text: str, path: str) -> Any:
    return _parse_toml(text, path).get("tool", {}).get("roving")
