"""Values that know their place in a file, so that one reading can report all of its mistakes.

A reader walks a file as a tree of fields. It records each mistake against its field and goes on,
and at the end `Diagnostics.conclude` raises one error that lists them all with their lines.
"""

import dataclasses
import os
import reprlib
from collections.abc import Collection, Iterator, Mapping
from typing import Annotated, Any, get_args, get_origin

from roving._config.documents import Document
from roving._config.fields import Confidential
from roving._config.parsing import convert
from roving._errors import UsageError, suggestion

_MOST_SHOWN = 200
_MOST_CHOICES = 200
_BRIEF = reprlib.Repr()
_BRIEF.maxstring, _BRIEF.maxlevel = 80, 2


class Diagnostics:
    """The mistakes and notices found in a file. Only a field's first mistake is kept.

    Each text completes a sentence that begins with the field's path.
    """

    def __init__(self) -> None:
        self.mistakes: dict[FileField, str] = {}
        self.notices: list[tuple[FileField, str]] = []

    def conclude(self) -> list[str]:
        """Raise a `UsageError` that lists the mistakes, or return the notices if there are none."""
        if not self.mistakes:
            return _in_order(self.notices)
        count = len(self.mistakes)
        lines = _in_order(list(self.mistakes.items())[:_MOST_SHOWN])
        shown = f"; the first {len(lines)}" if count > len(lines) else ""
        heading = f"There are {count} mistakes{shown}:"
        raise UsageError("\n  ".join([heading, *lines]) if count > 1 else lines[0])


def _in_order(diagnostics: list[tuple["FileField", str]]) -> list[str]:
    placed = sorted(diagnostics, key=lambda pair: pair[0].line)
    return list(dict.fromkeys(f"{field.place}{field.path} {text}" for field, text in placed))


@dataclasses.dataclass(frozen=True)
class FileField:
    """A value in a file, with its place there. It is false if the value is missing or null.

    A method that finds a mistake records it, and returns an empty value.
    """

    value: Any = dataclasses.field(compare=False)
    diagnostics: Diagnostics = dataclasses.field(compare=False)
    document: Document | None = dataclasses.field(default=None, compare=False)
    keys: tuple[str | int, ...] = ()
    """The path to the value. In a document, the first key is the number of the part."""
    origin: str = ""
    """What to call the value's source, if that is not a document."""
    parts: Mapping[Any, "FileField"] = dataclasses.field(default_factory=dict, compare=False)
    """In a table or a list that `compose` has made, its fields, which keep their own lines."""

    def __bool__(self) -> bool:
        return self.value is not None

    def __getitem__(self, key: str) -> "FileField":
        return self._inner(key, self.value.get(key) if isinstance(self.value, Mapping) else None)

    def _inner(self, key: str | int, value: Any) -> "FileField":
        if key in self.parts:
            return self.parts[key]
        return FileField(value, self.diagnostics, self.document, (*self.keys, key), self.origin)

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
        """The value's line. For a missing value, it is the line of the table that lacks it."""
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
        return self in self.diagnostics.mistakes

    def wrong(self, rest_of_sentence: str) -> None:
        """Record a mistake, unless this field has one already."""
        self.diagnostics.mistakes.setdefault(self, rest_of_sentence)

    def note(self, rest_of_sentence: str) -> None:
        """Record a notice, which does not stop the run."""
        self.diagnostics.notices.append((self, rest_of_sentence))

    def must_be(self, wanted: str, advice: str = "") -> None:
        found = _BRIEF.repr(self.value) if self else "missing"
        self.wrong(f"is {found}, but must be {wanted}. {advice}".strip())

    def is_not_among(self, known: Collection[str], kind: str = "key") -> None:
        self.wrong(f"is not a known {kind}. {nearest(self.key, known)}".strip())

    def table(self, known: Collection[str] | None = None) -> dict[str, "FileField"]:
        """Return a table's fields by key. If `known` is given, any other key is a mistake."""
        if not isinstance(self.value, Mapping):
            if self:
                self.must_be("a table")
            return {}
        fields = {str(key): self._inner(str(key), value) for key, value in self.value.items()}
        for key in [key for key in fields if known is not None and key not in known]:
            fields.pop(key).is_not_among(known or ())
        return fields

    def items(self) -> list["FileField"]:
        if not isinstance(self.value, list | tuple):
            if self:
                self.must_be("a list")
            return []
        return [self._inner(index, value) for index, value in enumerate(self.value)]

    def leaves(self) -> Iterator["FileField"]:
        if not isinstance(self.value, Mapping | list | tuple):
            yield self
            return
        for inner in self.table().values() if isinstance(self.value, Mapping) else self.items():
            yield from inner.leaves()

    def text(self) -> str:
        """Return the value as text. A number, or YAML's `yes`, keeps its spelling in the file."""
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
        wanted = " or ".join(filter(None, (", ".join(others), last)))
        self.must_be(wanted, advice if "?" in advice else "")
        return ""

    def setting(self, annotated: Any) -> Any:
        """Convert the value to a setting's type, or return None if it is missing or wrong."""
        kind = get_args(annotated)[0] if get_origin(annotated) is Annotated else annotated
        is_text = kind in (str, str | None, tuple[str, ...], list[str], dict[str, str])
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


def compose(place: FileField, parts: Mapping[str, FileField] | list[FileField]) -> FileField:
    """Make a table or a list of these fields. A mistake in it as a whole is shown at `place`."""
    by_key: dict[Any, FileField] = dict(enumerate(parts) if isinstance(parts, list) else parts)
    values = {key: part.value for key, part in by_key.items()}
    value = list(values.values()) if isinstance(parts, list) else values
    return dataclasses.replace(place, value=value, parts=by_key)


def overlay(base: FileField, top: FileField) -> FileField:
    """Lay one field over another as Kubernetes does, merging tables and lists of named ones."""
    if not (base and top):
        return top if top or not base else base
    if isinstance(base.value, Mapping) and isinstance(top.value, Mapping):
        keys = {**base.table(), **top.table()}
        return compose(top, {key: overlay(base[key], top[key]) for key in keys})
    if not (isinstance(base.value, list) and isinstance(top.value, list)):
        return top
    merged: dict[str, FileField] = {}
    for item in (*base.items(), *top.items()):
        if not (name := (item["mountPath"] or item["name"]).text()):
            return top
        # A variable has a value or a source, and a volume has one kind.
        is_merged = name in merged and top.key.lower().endswith("containers")
        merged[name] = overlay(merged[name], item) if is_merged else item
    return compose(top, list(merged.values()))


def nearest(name: str, choices: Collection[str]) -> str:
    """Suggest the choice nearest to `name`, or list the choices if they are few."""
    advice = suggestion(name[:80], filter(None, choices))
    return advice if len(advice) < _MOST_CHOICES else "Take it out."
