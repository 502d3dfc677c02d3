"""Nested tables, and `--set` on their dotted keys.

Where each key was written, for errors to say.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from difflib import get_close_matches
from typing import Any

from roving._config.documents import Document
from roving._errors import UsageError, unknown

Table = dict[str, Any]


def leaves(value: object, prefix: str = "") -> Iterator[str]:
    """Dotted keys. A list adds no part, so that a wrapper is reached by its name."""
    for table in _tables_in(value):
        for key, inner in table.items():
            yield from list(leaves(inner, f"{prefix}{key}.")) or [prefix + key]


def in_full(key: str, known: Iterable[str]) -> str:
    """The one known key that `key` is the end of, or else `key`."""
    matches = sorted({each for each in known if f".{each}".endswith(f".{key}")})
    if key in matches or not matches:
        return key
    if len(matches) > 1:
        raise UsageError(f"--set {key} could mean {' or '.join(matches)}. Give it in full.")
    return matches[0]


def assign(table: Table, key: str, text: str) -> None:
    """A setting's text is read later, by its type. A value within one has only its looks."""
    *parents, leaf = key.split(".")
    holder: object = table
    for parent in parents:
        owner = _owner(holder, parent, key)
        if isinstance(owner.get(parent), str):  # From an earlier --set.
            owner[parent] = _by_its_looks(owner[parent])
        if owner.get(parent) is None:
            owner[parent] = {}
        holder = owner[parent]
    _owner(holder, leaf, key)[leaf] = _by_its_looks(text) if parents else text


def _tables_in(value: object) -> list[Table]:
    items = value if isinstance(value, list) else [value]
    return [item for item in items if isinstance(item, dict)]


def _owner(holder: object, part: str, key: str) -> Table:
    if isinstance(holder, dict):
        return holder
    for table in _tables_in(holder):
        if part in table:
            return table
    raise UsageError(f"--set {key} finds no table for {part} in {holder!r}. Set the whole value.")


def _by_its_looks(text: str) -> Any:
    if text.strip().lower() == "none":
        return None
    # Only in brackets or quotes is it all YAML: `continuous:` is no table, nor `#1` a comment.
    is_marked = text.lstrip().startswith(tuple("[{'\""))
    if is_marked or not {":", "#"} & set(text):
        with suppress(UsageError):
            return Document("--set", text, "YAML").parse()
    return text


@dataclass(frozen=True)
class Origins:
    document: Document
    file_keys: list[str]
    flags: set[str]
    typed: dict[str, str] = field(default_factory=dict)
    """What `--set` has changed: each key in full, and as it was typed."""
    translated: dict[str, str] = field(default_factory=dict)
    """Roving's keys, and the file's own key for each."""

    @contextmanager
    def blaming(self, key: str) -> Iterator[None]:
        try:
            yield
        except UsageError as error:
            raise self.blame(key, error) from None

    def blame(self, key: str, error: UsageError) -> UsageError:
        if key in self.flags:
            return error
        if key in self.typed and f"setting {key!r}" in str(error):
            # Roving's settings were searched for a near one, and the file's keys were not.
            names = [each.rpartition(".")[2] for each in self.file_keys]
            if key in names and (in_full := self.file_keys[names.index(key)]) != key:
                return UsageError(f"Unknown key {key!r}. Did you mean {in_full!r}?")
            if get_close_matches(key, names, cutoff=0.8):
                return unknown("key", key, names)
        own = key if key in self.typed else self.translated.get(key, key)
        if own in self.typed:
            return UsageError(f"--set {self.typed[own]}: {error}")
        place = self.document.place_of(own.split("."))
        if within := [typed for full, typed in self.typed.items() if full.startswith(f"{own}.")]:
            place += f", with --set {', '.join(within)}"
        return UsageError(f"{place}{f' ({own})' * (own not in str(error))}: {error}")
