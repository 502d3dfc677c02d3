"""Values that know their place in a file, so that reading can go on past a mistake.

Placeholders that Helm, `envsubst` or a pipeline should have filled in.
"""

import os
import re
import reprlib
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from roving._config.documents import Document
from roving._config.schema import Confidential
from roving._config.sources import convert
from roving._errors import UsageError, unknown

_MOST_SHOWN = 200
_MOST_CHOICES = 200
_BRIEF = reprlib.Repr()
_BRIEF.maxstring, _BRIEF.maxlevel = 80, 2


class Findings:
    """Each is the rest of a sentence that begins with its field. A field has one mistake."""

    def __init__(self) -> None:
        self.mistakes: dict[Field, str] = {}
        self.notices: list[tuple[Field, str]] = []

    def conclude(self) -> list[str]:
        """The notices, unless there are mistakes."""
        if not self.mistakes:
            return _in_order(self.notices)
        count = len(self.mistakes)
        lines = _in_order(list(self.mistakes.items())[:_MOST_SHOWN])
        heading = f"There are {count} mistakes{f'; the first {len(lines)}' * (count > len(lines))}:"
        raise UsageError("\n  ".join([heading, *lines]) if count > 1 else lines[0])


def _in_order(findings: list[tuple["Field", str]]) -> list[str]:
    placed = sorted(((field.line, field, text) for field, text in findings), key=lambda f: f[0])
    sentences = (f"{field.place}{field.path} {text}" for _, field, text in placed)
    return list(dict.fromkeys(sentences))


@dataclass(frozen=True, eq=False)
class Field:
    """It is false if it is missing or null. After a mistake, its readers return an empty value."""

    value: Any
    findings: Findings
    document: Document | None = None
    keys: tuple[str | int, ...] = ()
    """In a document, the first is which of its parts."""
    origin: str = ""
    """What to call where it came from, if that is no document."""

    def __bool__(self) -> bool:
        return self.value is not None

    def __hash__(self) -> int:
        return hash(self.keys)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Field) and (self.keys, self.origin) == (other.keys, other.origin)

    def __getitem__(self, key: str) -> "Field":
        return self._inner(key, self.value.get(key) if isinstance(self.value, Mapping) else None)

    def _inner(self, key: str | int, value: Any) -> "Field":
        return Field(value, self.findings, self.document, (*self.keys, key), self.origin)

    @property
    def key(self) -> str:
        return str(self.keys[-1])

    @property
    def path(self) -> str:
        keys = self.keys[1:] if self.document else self.keys
        parts = (f"[{key}]" if isinstance(key, int) else f".{key[:80]}" for key in keys)
        return "".join(parts).removeprefix(".") or ("the file" if self.document else "The table")

    @property
    def line(self) -> int:
        """For one that is missing, that of the table that lacks it."""
        for length in range(len(self.keys), 0, -1):
            if line := self.document and self.document.line_of(self.keys[:length]):
                return line
        return 0

    @property
    def place(self) -> str:
        if not self.document:
            return self.origin and f"{self.origin}: "
        return f"{self.document.path}{f', line {self.line}' if self.line else ''}: "

    @property
    def is_wrong(self) -> bool:
        return self in self.findings.mistakes

    def wrong(self, rest_of_sentence: str) -> None:
        self.findings.mistakes.setdefault(self, rest_of_sentence)

    def note(self, rest_of_sentence: str) -> None:
        self.findings.notices.append((self, rest_of_sentence))

    def must_be(self, wanted: str, advice: str = "") -> None:
        found = _BRIEF.repr(self.value) if self else "missing"
        self.wrong(f"is {found}, but must be {wanted}. {advice}".strip())

    def is_not_among(self, known: Collection[str], kind: str = "key") -> None:
        self.wrong(f"is not a known {kind}. {nearest(self.key, known)}".strip())

    def table(self, known: Collection[str] | None = None) -> dict[str, "Field"]:
        if not isinstance(self.value, Mapping):
            if self:
                self.must_be("a table")
            return {}
        fields = {str(key): self._inner(str(key), value) for key, value in self.value.items()}
        for key in [key for key in fields if known is not None and key not in known]:
            fields.pop(key).is_not_among(known or ())
        return fields

    def items(self) -> list["Field"]:
        if not isinstance(self.value, list | tuple):
            if self:
                self.must_be("a list")
            return []
        return [self._inner(index, value) for index, value in enumerate(self.value)]

    def leaves(self) -> Iterator["Field"]:
        if not isinstance(self.value, Mapping | list | tuple):
            yield self
            return
        for inner in self.table().values() if isinstance(self.value, Mapping) else self.items():
            yield from inner.leaves()

    def text(self) -> str:
        """A number, or YAML's `yes`, is as it was spelled."""
        value = self.value
        is_item = bool(self.keys) and isinstance(self.keys[-1], int)
        if self.document and (isinstance(value, int | float) or (is_item and not self)):
            value = self.document.spelling_of(self.keys)
        if isinstance(value, Mapping | list | tuple | set | bytes):
            self.must_be("text", "Put it in quotes.")
            return ""
        if isinstance(value, bool | None):
            return "" if value is None else str(value).lower()
        text = str(os.fspath(value) if isinstance(value, os.PathLike) else value)
        if "\0" in text:
            self.wrong("has a null character in it. Take it out.")
        return text

    def choice(self, choices: Collection[str]) -> str:
        if (text := self.text()) in choices or not self:
            return text
        *others, last = filter(None, choices)
        advice = nearest(text, choices)
        self.must_be(" or ".join(filter(None, (", ".join(others), last))), advice * ("?" in advice))
        return ""

    def setting(self, annotated: Any) -> Any:
        """By the rule of a setting's type. None if it is missing or wrong."""
        is_text = annotated.__origin__ in (str, tuple[str, ...], dict[str, str])
        try:
            return convert(self._spelled() if is_text else self.value, annotated) if self else None
        except Confidential as error:
            self.wrong(f"is refused: {error}")
        except UsageError as wanted:
            self.must_be(str(wanted))
        return None

    def _spelled(self) -> Any:
        if isinstance(self.value, Mapping):
            return {key: inner.text() if inner else None for key, inner in self.table().items()}
        if isinstance(self.value, list | tuple):
            return [inner.text() for inner in self.items()]
        return self.text()


def nearest(name: str, choices: Collection[str]) -> str:
    """The suggestion of `unknown`, unless it is a long list."""
    advice = str(unknown("", name[:80], filter(None, choices)))
    advice = advice[advice.rindex(". ") + 2 :]
    return advice if len(advice) < _MOST_CHOICES else "Take it out."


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
