"""The reference page of the command line, made from each verb's own help."""

import inspect
from collections.abc import Iterator
from typing import Any

import typer
from markdown_parts import code, page, table
from settings_pages import flag_of, shared_settings

from roving._cli import _application

ABOUT = """
`roving VERB --help` prints what this page says of a verb. A command exits with 2 if it was used
wrongly, and with 1 if it failed.
"""
TAKES_SETTINGS = "It also takes these [settings](settings.md) as flags: {}."


def commands_page() -> str:
    root = typer.main.get_command(_application())
    verbs = [
        [f"[`{name}`](#roving-{name})", description(verb).partition("\n\n")[0]]
        for name, verb in root.commands.items()
    ]
    parts = [ABOUT, table(["Verb", "Does"], verbs), "These options go before the verb."]
    parts.append(table(["Option", "Meaning"], map(row, root.params)))
    for name, verb in root.commands.items():
        parts += verb_parts(name, verb)
    return page("Commands", *parts)


def verb_parts(name: str, verb: Any) -> Iterator[str]:
    shown = [each for each in verb.params if not each.hidden]
    arguments = [each for each in shown if each.param_type_name == "argument"]
    options = [each for each in shown if each not in arguments]
    settings = [each for each in options if is_setting(each)]
    yield f"## roving {name}"
    yield code(" ".join(["roving", name, "[OPTIONS]", *map(argument_name, arguments)]), "text")
    yield description(verb)
    described = [each for each in arguments if each.help]
    yield table(["Argument", "Meaning"], [[f"`{argument_name(a)}`", a.help] for a in described])
    yield table(["Option", "Meaning"], [row(each) for each in options if each not in settings])
    if settings:
        yield TAKES_SETTINGS.format(", ".join(f"`{max(each.opts, key=len)}`" for each in settings))
    yield inspect.cleandoc(verb.epilog or "")


def description(verb: Any) -> str:
    """Return a verb's help. A paragraph that opens with a backspace is one to show as it is."""
    paragraphs = inspect.cleandoc(verb.help).split("\n\n")
    return "\n\n".join(code(text[1:], "text") if text[:1] == "\b" else text for text in paragraphs)


def is_setting(option: Any) -> bool:
    """Say whether the page of settings describes this option already."""
    return any(
        f"`{option.opts[0]}`" in flag_of(setting)
        and (option.help or "").startswith(setting.meaning.replace("`", ""))
        for setting in shared_settings()
    )


def argument_name(argument: Any) -> str:
    name = argument.metavar or argument.name.upper() + ("..." if argument.nargs == -1 else "")
    return name if argument.required or name.startswith("[") else f"[{name}]"


def row(option: Any) -> list[str]:
    spellings = ", ".join([*option.opts, *option.secondary_opts])
    if option.is_flag:
        return [f"`{spellings}`", option.help or ""]
    value = option.metavar or option.name.upper()
    default = "" if option.default in (None, "") else f" The default is `{option.default}`."
    return [
        f"`{spellings} {value}`",
        f"{option.help or ''}{default}",
    ]
