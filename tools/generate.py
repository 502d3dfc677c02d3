"""Write the files that are made from the classes of settings.

They are the reference page, and the `TypedDict`s by which editors complete and check keywords.
Run `python tools/generate.py` after changing a setting. A test fails while one of them is stale.
"""

import re
import subprocess
import sys
import textwrap
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from msgspec import inspect as types

from roving import _fiber, backends
from roving._cli.training import PRESET_HELP
from roving._config.fields import Flag, Rule, as_text, fields_of, help_of, marker_of
from roving._config.resources import megabytes, seconds
from roving._config.schema import DRIVER_KEYS, SHARED, Settings
from roving.rl._algorithms import ALGORITHMS, load
from roving.rl._settings import RunOptions, Saving

PROJECT = Path(__file__).parents[1]
NOTE = "Made by tools/generate.py from the classes of settings. Change those, and run it again."

IMPORTS = """
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypedDict
"""

# From Python these settings also take objects, which are stored by their names.
ALSO_ACCEPTED = {
    "init_from": "os.PathLike[str]",
    "resume_from": "os.PathLike[str]",
    "network": "Callable[..., Any]",
    "policies": "Mapping[str, Any]",
    "extra_loss": "Callable[..., Any]",
    "wrappers": "Sequence[str | type | Mapping[Any, Any]]",
}

INTRODUCTION = """
# Reference of settings

This page lists every setting. [Settings and commands](settings.md) says where to put them.

A span of time is a number of seconds, or a text such as `90m` or `1:30:00`. A size is a number of
MB, or a text such as `4G`. Where the default is blank, the setting is off or the meaning says what
happens without it.
"""


class Setting(NamedTuple):
    """One field of a class of settings, with its help."""

    key: str
    declared: Any
    default: Any
    meaning: str


def settings_of(*tables: type) -> list[Setting]:
    """List the fields of these classes. Each must have a docstring."""
    found = []
    for table in tables:
        meanings = help_of(table)
        for key, field in fields_of(table).items():
            if key not in meanings:
                raise SystemExit(f"{table.__name__}.{key} needs a docstring, which is its help.")
            found.append(Setting(key, field.type, field.default, meanings[key]))
    return found


def shared_settings() -> list[Setting]:
    return [setting for setting in settings_of(Settings) if setting.key in SHARED]


def backend_settings() -> dict[str, list[Setting]]:
    return {name: settings_of(table) for name, table in backends.option_types("local").items()}


PRESET = Setting("preset", bool, True, PRESET_HELP)


def algorithm_settings(name: str) -> list[Setting]:
    return settings_of(load(name).Settings, load(name).Options)


# The reference page.


def reference() -> str:
    shared = shared_settings()
    sections = [
        f"<!-- {NOTE} -->",
        INTRODUCTION.strip(),
        "## Workers and jobs",
        table([setting for setting in shared if setting.key not in DRIVER_KEYS], with_flags=True),
        "## Launching a driver",
        "These are for `roving run`, `sweep`, `train`, `serve` and `roving.submit`. Any setting "
        "that has\nno flag can be given as `--option KEY=VALUE`.",
        table([setting for setting in shared if setting.key in DRIVER_KEYS], with_flags=True),
    ]
    for name, settings in backend_settings().items():
        if settings:
            sections += f"## The `{name}` backend", table(settings)
    common = [PRESET, *settings_of(RunOptions)]
    sections += (
        "## Training with any algorithm",
        "These and each algorithm's own are keywords of `rl.train`, and keys of `roving train "
        "--set` and of\n[experiment files](experiments.md). A task's preset may change a default.",
        table(common),
    )
    for name in ALGORITHMS:
        settings = [setting for setting in algorithm_settings(name) if setting not in common]
        sections += f"## The `{name}` algorithm", table(settings)
    return "\n\n".join(sections) + "\n"


def table(settings: Iterable[Setting], with_flags: bool = False) -> str:
    heads = ["Key", "Flag", "Default", "Meaning"] if with_flags else ["Key", "Default", "Meaning"]
    rows = [heads, ["---"] * len(heads)]
    for setting in settings:
        flag = [flag_of(setting)] if with_flags else []
        rows.append([f"`{setting.key}`", *flag, default_of(setting), setting.meaning])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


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


# The keywords.


def launch_keywords() -> str:
    shared = [setting for setting in shared_settings() if setting.key != "backend"]
    own = [setting for settings in backend_settings().values() for setting in settings]
    fibers = [f"    {key}: Any" for key in sorted(_fiber.OWN_KEYS)]
    return module(
        "The keywords of `roving.init` and `roving.submit`",
        typed_dict("_Settings", "TypedDict", "The built-in settings.", [*shared, *own]),
        '    option: Mapping[str, Any]\n    """Any other settings, such as a plug-in\'s."""',
        typed_dict("InitSettings", "_Settings", "The keywords of `init`, with Fiber's.", []),
        "\n".join(fibers),
        typed_dict("LaunchOptions", "_Settings", "The keywords of `submit`, with a group's.", []),
        "    replicas: int | None\n    restarts: int | None\n    roles: Mapping[str, Any] | None",
    )


def training_keywords() -> str:
    training = [setting for name in ALGORITHMS for setting in algorithm_settings(name)]
    searches = [load(name) for name in ALGORITHMS if hasattr(load(name), "search_settings")]
    search = [
        setting
        for algorithm in searches
        for setting in settings_of(algorithm.Settings)
        if setting.key in algorithm.search_settings()
    ]
    return module(
        "The keywords of `rl.train` and `rl.maximize`",
        typed_dict("TrainSettings", "TypedDict", "Every algorithm's keys.", [PRESET, *training]),
        typed_dict(
            "MaximizeSettings",
            "TypedDict",
            "The keys that apply without an environment.",
            [*search, *settings_of(Saving)],
        ),
    )


def module(subject: str, *parts: str) -> str:
    """Join the parts of a module, drop the imports that it does not use, and format it."""
    source = "\n".join([f'"""{subject}, for editors and type checkers.\n\n{NOTE}\n"""', IMPORTS])
    source += "\n".join(parts) + "\n"
    for command in (["check", "--quiet", "--fix-only", "--select=F401"], ["format"]):
        ruff = [sys.executable, "-m", "ruff", *command, "-"]
        done = subprocess.run(ruff, input=source, capture_output=True, text=True, cwd=PROJECT)
        done.check_returncode()
        source = done.stdout
    return source


def typed_dict(name: str, base: str, summary: str, settings: Iterable[Setting]) -> str:
    """Write a class with one line for each key. A key of several classes takes all their types."""
    by_key: dict[str, list[Setting]] = {}
    for setting in settings:
        by_key.setdefault(setting.key, []).append(setting)
    lines = [f"class {name}({base}, total=False):", f'    """{summary}"""', ""]
    for key, same in by_key.items():
        members = dict.fromkeys(member for setting in same for member in accepted(setting))
        lines.append(f"    {key}: {' | '.join(sorted(members, key='None'.__eq__))}")
        if len({setting.meaning for setting in same}) == 1:
            sentence = same[0].meaning.partition(". ")[0].removesuffix(".")
            lines += textwrap.wrap(
                f'"""{sentence}."""', 100, initial_indent="    ", subsequent_indent="    "
            )
    return "\n".join(lines)


def accepted(setting: Setting) -> Iterator[str]:
    """Yield, as source text, each type that a caller may pass for a setting."""
    rule = marker_of(setting.declared, Rule)
    if setting.key in ALSO_ACCEPTED:
        yield ALSO_ACCEPTED[setting.key]
    if any(setting.key in load(name).adjustable for name in ALGORITHMS):
        yield from ("Callable[[int], float]", "str")
    if rule and rule.accepts:
        yield from re.split(r" \| (?![^\[]*\])", rule.accepts)
    else:
        yield from members_of(types.type_info(setting.declared), "int" if rule else "int | float")


def members_of(expected: types.Type, whole: str) -> list[str]:
    """Spell a type as the members of a union. `whole` spells a count, which may be given as 1e6."""
    match expected:
        case types.UnionType(types=members):
            return [each for member in members for each in members_of(member, whole)]
        case types.LiteralType(values=choices):
            return [f"Literal{list(choices)}"]
        case types.CollectionType(item_type=item):
            return [f"Sequence[{' | '.join(members_of(item, 'int'))}]"]
        case types.DictType(value_type=item):
            return [f"Mapping[str, {' | '.join(members_of(item, whole))}]"]
        case types.IntType():
            return whole.split(" | ")
    plain = {"Str": "str", "Float": "float", "Bool": "bool", "None": "None", "Any": "Any"}
    return [plain[type(expected).__name__.removesuffix("Type")]]


FILES = {
    "docs/reference.md": reference,
    "src/roving/_config/keywords.py": launch_keywords,
    "src/roving/rl/_keywords.py": training_keywords,
}

if __name__ == "__main__":
    for path, write in FILES.items():
        (PROJECT / path).write_text(write())
