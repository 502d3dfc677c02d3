"""The reference pages of settings: those of workers and backends, and those of the algorithms."""

import inspect
import re
from collections.abc import Iterable, Iterator
from typing import Any, Literal, NamedTuple, get_args, get_origin

from markdown_parts import page, table

from roving import backends
from roving._cli.training import PRESET_HELP
from roving._config.fields import Flag, Rule, as_text, fields_of, help_of, marker_of
from roving._config.resources import megabytes, seconds
from roving._config.schema import DRIVER_KEYS, SHARED, Settings
from roving.rl._algorithms import ALGORITHMS, load
from roving.rl._settings import DEFAULT_PRESET, RunOptions

ABOUT_SETTINGS = """
This page lists every setting of workers, runs and backends.
[Configure Roving](../how-to/configure.md) says where to put them.

A span of time is a number of seconds, or a text such as `90m` or `1:30:00`. A size is a number of
MB, or a text such as `4G`. Where the default is blank, the setting is off or the meaning says what
happens without it.
"""
ABOUT_DRIVERS = """
These are for `roving run`, `sweep`, `train`, `serve` and `roving.submit`. Any setting that has
no flag can be given as `--option KEY=VALUE`.
"""
ABOUT_ALGORITHMS = f"""
These settings are keywords of `rl.train`, and keys of `roving train --set` and of
[experiment files](../how-to/experiment-files.md). `roving train ALGORITHM --help` prints them too.
Where the default is blank or `none`, the setting is off or the meaning says what happens without
it.

A preset holds the settings that an algorithm uses for one task in place of its defaults, and the
steps for which it trains when you give no budget. A task without a preset trains for
{DEFAULT_PRESET.steps:,} steps.
"""


class Setting(NamedTuple):
    """One field of a class of settings, with its help."""

    key: str
    declared: Any
    default: Any
    meaning: str


def settings_of(*classes: type) -> list[Setting]:
    """List the fields of these classes. Each must have a docstring."""
    found = []
    for kind in classes:
        meanings = help_of(kind)
        for key, field in fields_of(kind).items():
            if key not in meanings:
                raise SystemExit(f"{kind.__name__}.{key} needs a docstring, which is its help.")
            found.append(Setting(key, field.type, field.default, meanings[key]))
    return found


def shared_settings() -> list[Setting]:
    return [setting for setting in settings_of(Settings) if setting.key in SHARED]


def backend_settings() -> dict[str, list[Setting]]:
    return {name: settings_of(kind) for name, kind in backends.option_types("local").items()}


PRESET = Setting("preset", bool, True, PRESET_HELP)


def algorithm_settings(name: str) -> list[Setting]:
    return settings_of(load(name).Settings, load(name).Options)


def settings_page() -> str:
    shared = shared_settings()
    parts = [
        ABOUT_SETTINGS,
        "## Workers and jobs",
        listed([each for each in shared if each.key not in DRIVER_KEYS], with_flags=True),
        "## Launching a driver",
        ABOUT_DRIVERS,
        listed([each for each in shared if each.key in DRIVER_KEYS], with_flags=True),
    ]
    for name, settings in backend_settings().items():
        if settings:
            parts += f"## The `{name}` backend", listed(settings)
    return page("Settings", *parts)


def algorithms_page() -> str:
    common = settings_of(RunOptions)
    parts = [ABOUT_ALGORITHMS, "## Any algorithm", listed([PRESET])]
    parts += "These may change when a run resumes.", listed(common)
    for name in ALGORITHMS:
        parts += algorithm_parts(name, common)
    return page("Algorithms", *parts)


def algorithm_parts(name: str, common: list[Setting]) -> Iterator[str]:
    algorithm = load(name)
    yield from (f"## {name}", inspect.cleandoc(algorithm.__doc__))
    yield listed(settings_of(algorithm.Settings))
    if options := [each for each in settings_of(algorithm.Options) if each not in common]:
        yield from ("These may change when a run resumes.", listed(options))
    if algorithm.adjustable:
        keys = ", ".join(f"`{key}`" for key in algorithm.adjustable)
        yield f"These may be a function of the steps so far: {keys}."
    yield f"### Presets of {name}"
    presets = [
        [task, f"{steps:,}", ", ".join(f"`{key}={as_text(value)}`" for key, value in keys.items())]
        for task, (steps, keys) in sorted(algorithm.presets.items())
    ]
    yield table(["Task", "Steps", "Settings"], presets)


def listed(settings: Iterable[Setting], with_flags: bool = False) -> str:
    heads = ["Key", "Flag", "Default", "Meaning"] if with_flags else ["Key", "Default", "Meaning"]
    rows = []
    for setting in settings:
        flag = [flag_of(setting)] if with_flags else []
        rows.append([f"`{setting.key}`", *flag, default_of(setting), meaning_of(setting)])
    return table(heads, rows)


def meaning_of(setting: Setting) -> str:
    if get_origin(setting.declared) is not Literal:
        return setting.meaning
    choices = [f"`{choice}`" for choice in get_args(setting.declared)]
    if all(choice in setting.meaning for choice in choices):
        return setting.meaning
    return f"{setting.meaning} It is {', '.join(choices[:-1])} or {choices[-1]}."


def flag_of(setting: Setting) -> str:
    if not (flag := marker_of(setting.declared, Flag)):
        return ""
    names = re.findall(r"-[\w-]+", " ".join(flag.spellings)) or [f"--{setting.key}"]
    return ", ".join(f"`{name.replace('_', '-')}`" for name in names)


def default_of(setting: Setting) -> str:
    # A field with a rule marks "not set" by an empty value, or by a number that the rule refuses.
    if rule := marker_of(setting.declared, Rule):
        is_refused = rule.above is not None and setting.default <= rule.above
        if is_refused or setting.default in ("", (), {}):
            return ""
        if unit := {megabytes: "MB", seconds: "s"}.get(rule.read):
            return f"{as_text(setting.default)} {unit}"
    return "" if setting.default is None else f"`{as_text(setting.default)}`"
