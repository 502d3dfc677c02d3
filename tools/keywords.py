"""The `TypedDict`s by which editors complete and check the keywords that are settings."""

import re
import subprocess
import sys
import textwrap
from collections.abc import Iterable, Iterator
from pathlib import Path

from markdown_parts import NOTE
from msgspec import inspect as types
from settings_pages import (
    PRESET,
    Setting,
    algorithm_settings,
    backend_settings,
    settings_of,
    shared_settings,
)

from roving import _fiber
from roving._config.fields import Rule, marker_of
from roving.rl._algorithms import ALGORITHMS, load
from roving.rl._settings import Saving

PROJECT = Path(__file__).parents[1]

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
