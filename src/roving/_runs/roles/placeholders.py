"""Placeholders that Helm, `envsubst` or a pipeline should have filled in."""

import re

from roving._runs.roles.fields import Field

ADVICE = "Fill it in first, as in `helm template ... | roving run -f -`, or with `envsubst`."

_BRACES = r"\{\{.*?\}\}"
_VARIABLE = r"\$\{[A-Z_][A-Z0-9_]*\}"
_OF_A_TOOL = (
    r"\{\{[^{}]{0,80}?(\.Values|\.Release|\.Chart|workflow|inputs)\.[^{}]{0,200}\}\}"
    r"|\$\{trialParameters\.\w+\}"
)
_SHELL = r"(\S*/)?(ba|da|z|a|k)?sh"


def in_text(text: str) -> list[tuple[int, str]]:
    """Those that keep a file from being YAML, each with its line."""
    bare = (re.sub(r"""'[^']*'|"[^"]*"|#.*""", "", line[:1000]) for line in text.split("\n"))
    found = (re.search(_BRACES, line) for line in bare)
    return [(number, match[0]) for number, match in enumerate(found, 1) if match]


def refuse_unfilled(manifest: Field) -> None:
    """Where a program or a shell may be meant to read the braces, only a tool's own count."""
    leaves = [leaf for leaf in manifest.leaves() if isinstance(leaf.value, str)]
    words = [leaf for leaf in leaves if leaf.keys[-2:-1] in (("command",), ("args",))]
    programs = {word.keys[:-2] for word in words if word.keys[-2] == "command"}
    shells = {word.keys[:-2] for word in words if re.fullmatch(_SHELL, word.value)}
    for leaf in leaves:
        if {"annotations", "managedFields", "status"} & set(leaf.keys):
            continue
        if leaf.keys[-2:-1] in (("command",), ("args",)):
            is_literal = leaf.keys[:-2] in programs and leaf.keys[:-2] not in shells
            pattern = f"{_OF_A_TOOL}|{_VARIABLE}" if is_literal else _OF_A_TOOL
        elif leaf.key == "value":
            pattern = f"{_OF_A_TOOL}|^{_VARIABLE}$"
        else:
            pattern = rf"{_BRACES}|\$\{{.*?\}}|\$[A-Z_]+"
        if found := re.search(pattern, leaf.value[:10_000]):
            leaf.wrong(f"has the placeholder {found[0][:80]}. {ADVICE}")
        elif leaf.key == "value" and (found := re.search(_VARIABLE, leaf.value)):
            leaf.note(f"has {found[0]}, which is passed as it is. Only $(NAME) is expanded.")
