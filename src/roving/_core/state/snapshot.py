"""The form in which variables travel from `capture` to `restore`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from roving._core.routing import Endpoint
from roving._core.wire.frames import Parts

Key = tuple[str, str]
"""A variable's owner and its name. The owner is a module, a class, or a library's settings."""

MAIN = "__main__"
ROOT: Key = "", ""
"""The key of what a snapshot was taken for: a process, an initializer, a function or a class."""

ASSIGNED, REGISTERED = ".", "@"
"""Prefixes of names among a library's settings: for an attribute that the script has assigned, and
for a function or class that it has registered with a decorator."""

SnapshotEntry = bytes | tuple[bytes, int]
"""The pickle of a simple value; or a digest of the value, and the index of its `VariableGroup`."""


def digest_of(entry: SnapshotEntry) -> bytes:
    """Return bytes that change whenever the entry's value does."""
    return entry if isinstance(entry, bytes) else entry[0]


def class_owner(token: str, qualified_name: str) -> str:
    return f"{token}:{qualified_name}"


def settings_owner(library: str) -> str:
    return f"={library}"


class VariableGroup(NamedTuple):
    """Variables that share objects, and so are pickled together."""

    keys: list[Key]
    parts: Parts | Endpoint
    """The pickle of the list of their values; or, if that is large, where to fetch it."""
    needs: list[str]
    """The script's globals that the functions among them read."""
    imports: list[str]
    """Submodules that those functions reach as attributes."""
    finalized: bool
    """Whether the group holds an instance of a user's class that has a `__del__` method."""


class Hole(NamedTuple):
    """An object that cannot travel, within a variable that otherwise can."""

    key: Key
    kinds: list[str]
    """The types of all the holes in that variable, in the order in which pickle meets them."""
    position: int
    attribute: str
    """The object's name, if it is an attribute of the variable's value."""
    problem: str
    can_be_rebuilt: bool


class StateSnapshot(NamedTuple):
    """The pickled variables of a program, with an index by which each can be loaded alone."""

    depth: int
    """How many ancestors the process that took it has."""
    python: str
    entries: dict[str, dict[str, SnapshotEntry]]
    """Each variable's entry, by owner and then by name."""
    groups: list[VariableGroup]
    resources: dict[str, Parts | Hole]
    """Locks, queues, files and holes, which pickles refer to by a token."""
    needs: list[str]
    """The script's globals to load at once."""


class Startup(NamedTuple):
    """What a worker needs, besides variables, in order to be like its parent."""

    imports: list[str]
    settings: list[tuple[str, tuple[int, int]]]
    """The script's statements that configure a library: the library, and their line and column."""
    paths: dict[str, str]
    """The file of each of the project's modules."""
    has_sqlite: bool
    """Whether the parent has imported `sqlite3`, so that those modules may connect with it."""
    modified: Mapping[str, int] = {}
    """When each had last been changed, as the driver first started a worker with it."""
    sources: Endpoint | None = None
    """Serves their text as it was then, for a worker that finds one changed."""
    edited: Mapping[str, bool] = {}
    """The modules that a notebook has yet to reload, and whether `sources` has their old text."""
