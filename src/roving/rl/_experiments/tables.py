"""Nested tables, and `--set` on their dotted keys."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from roving._errors import UsageError
from roving._settings.documents import Document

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
