"""Give a worker the variables of a snapshot, each when code that needs it arrives.

The script is not run. Its globals are loaded one by one: a function brings in those that it reads.
A module of the project is imported as usual, and is then given its parent's values.

A message may bring a snapshot too, with a function or class that is sent by value. One rule covers
its globals and a class's attributes: a value is taken if the process has none by that name, or if
an ancestor has changed it since it was last taken. So what a worker has made for itself stays, and
nothing that comes back from a worker overwrites the driver's values.
"""

from __future__ import annotations

import abc
import contextlib
import functools
import importlib
import io
import operator
import os
import pickle
import sys
import threading
import types
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from roving._core import in_flight, large_values
from roving._core.routing import Endpoint
from roving._core.state import project
from roving._core.state.resources import Unavailable, collector_paused, problem_of
from roving._core.state.snapshot import (
    MAIN,
    ROOT,
    Hole,
    Key,
    Startup,
    StateSnapshot,
    class_owner,
    digest_of,
)
from roving._core.wire import by_value, pickling
from roving._core.wire.pickling import summarise
from roving._errors import RovingError

depth = 0
"""How many ancestors this process has."""
inherited: list[tuple[StateSnapshot, Startup]] = []
"""The snapshots that this process began with, which its own children need too."""
moved: tuple[str, str] | None = None
"""The project's folder in the driver and in this job, if the job has a copy."""
large: set[Key] = set()
"""The large variables that an ancestor has given this process."""

_lock = threading.RLock()
_pending: dict[str, dict[str, SnapshotLoader]] = {}
"""The loader of each variable that has yet to be loaded, by owner and then by name."""
_taken: dict[Key, bytes] = {}
"""The digest of each variable as it was last accepted."""
_replacing: set[Key] = set()


class _ThreadState(threading.local):
    """What one thread is in the middle of loading, since unpickling can nest."""

    def __init__(self) -> None:
        self.loading: list[SnapshotLoader] = []
        self.postponed: list[Callable[[], object]] = []
        self.busy = self.outlining = 0
        self.unfilled: dict[str, type] = {}
        self.filling: set[str] = set()


_thread = _ThreadState()


def _reset_after_fork() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_reset_after_fork)


@contextlib.contextmanager
def busy() -> Iterator[None]:
    """Mark a stretch in which a variable may be half loaded, or a module half imported."""
    _thread.busy += 1
    try:
        yield
    finally:
        try:
            while _thread.busy == 1 and _thread.postponed:
                _thread.postponed.pop(0)()
        finally:
            _thread.busy -= 1


def when_idle(work: Callable[..., object], *arguments: object) -> None:
    """Call `work` as the outermost `busy` ends."""
    _thread.postponed.append(functools.partial(work, *arguments))


class _RelocatingUnpickler(pickle.Unpickler):
    """An unpickler that moves the paths that `PathPickler` marked to this job's folder."""

    def persistent_load(self, path: str) -> str:
        return relocate(path)


def relocate(path: str) -> str:
    """Translate a path in the driver's project folder to this job's copy of that folder."""
    if moved and f"{path}/".startswith(f"{moved[0]}/"):
        return moved[1] + path[len(moved[0]) :]
    return path


class SnapshotLoader(abc.ABC):
    """Loads variables from one snapshot, and keeps the values that it has loaded.

    The abstract methods deal with values that cannot be loaded; `rebuild` implements them.
    """

    def __init__(self, snapshot: StateSnapshot) -> None:
        self.snapshot = snapshot
        self.is_strict = False
        """Whether what cannot be loaded raises, rather than becoming `Unavailable`."""
        self._values: dict[int, dict[Key, Any]] = {}
        self._in_progress: Counter[int] = Counter()
        self._resources: dict[str, Any] = {}
        self._rebuilt: dict[Key, Any] = {}
        """Variables for which this process has its own value, whole."""

    @abc.abstractmethod
    def run_statements(self, name: str) -> Any:
        """Run the script's statements that make the global `name`, and return its value."""

    @abc.abstractmethod
    def fill_hole(self, hole: Hole) -> tuple[Any, bool]:
        """Return an object for a hole, and whether it replaces the hole's whole variable."""

    @abc.abstractmethod
    def own_value_if_unchanged(self, key: Key, digest: bytes, otherwise: Unavailable) -> Any:
        """Return this process's own value for a variable, if it is as good as the parent's."""

    def group_of(self, key: Key) -> int | None:
        entry = self.snapshot.entries[key[0]][key[1]]
        return None if isinstance(entry, bytes) else entry[1]

    def is_loading(self, key: Key) -> bool:
        number = self.group_of(key)
        return number is not None and self._in_progress[number] > 0

    def load(self, key: Key) -> Any:
        """Return a variable's value, and set any pending variables that share its group."""
        entry = self.snapshot.entries[key[0]][key[1]]
        if isinstance(entry, bytes):
            try:
                value = pickle.loads(entry)
            except Exception as error:
                return self._instead_of(key, error)
            return relocate(value) if type(value) is str else value
        number = entry[1]
        if number not in self._values:
            self._load_group(number)
        return self._values[number].pop(key) if key == ROOT else self._values[number][key]

    def _load_group(self, number: int) -> None:
        keys = self.snapshot.groups[number].keys
        # A class and its subclass may name each other, so a group can be needed to load itself.
        # The second time round, the first of them exists already.
        if self._in_progress[number] > 1:
            raise RovingError(f"{describe(keys[0])} cannot be loaded without itself.")
        self._in_progress[number] += 1
        was_strict, self.is_strict = self.is_strict, keys == [ROOT]
        _thread.loading.append(self)
        outlining = _thread.outlining
        try:
            values = self._unpickle(number)
        except Exception as error:
            if ROOT in keys:
                raise
            values = [self._instead_of(key, error) for key in keys]
        finally:
            _thread.loading.pop()
            _thread.outlining = outlining
            self._in_progress[number] -= 1
            self.is_strict = was_strict
        loaded = {key: self._rebuilt.get(key, each) for key, each in zip(keys, values, strict=True)}
        loaded = self._values.setdefault(number, loaded)
        for key, value in loaded.items():
            if _pending.get(key[0], {}).get(key[1]) is self and (owner := _ready_owner(key[0])):
                _set(owner, key, value)

    def _unpickle(self, number: int) -> Any:
        group = self.snapshot.groups[number]
        if isinstance(group.parts, Endpoint):
            parts = large_values.fetch(group.parts)
            large.update(set(group.keys) - {ROOT})
        else:
            stream, *buffers = group.parts
            parts = [stream, *(bytearray(b) if memoryview(b).readonly else b for b in buffers)]
        if group.keys == [ROOT]:
            self.snapshot.groups[number] = group._replace(parts=())  # Free the pickle.
        import_all(group.imports)
        file = io.BytesIO(parts[0]) if type(parts[0]) is bytes else _BufferFile(parts[0])
        with collector_paused():
            values = _RelocatingUnpickler(file, buffers=parts[1:]).load()[: len(group.keys)]
        if group.finalized:
            from roving._core.state import objects

            objects.never_finalize(values)  # Their `__del__` could delete the parent's files.
        return values

    def needs_of(self, key: Key) -> list[str]:
        number = self.group_of(key)
        return [] if number is None else self.snapshot.groups[number].needs

    def _instead_of(self, key: Key, error: Exception) -> Any:
        """Return this process's own value for a variable that failed to load, or `Unavailable`."""
        entry = self.snapshot.entries[key[0]][key[1]]
        problem = f"{describe(key)} could not be loaded in this worker: {summarise(error)}"
        return self.own_value_if_unchanged(key, digest_of(entry), Unavailable(problem))

    def resource(self, token: str) -> Any:
        if token not in self._resources:
            self._resources[token] = self._load_resource(self.snapshot.resources[token])
        value = self._resources[token]
        if self.is_strict and type(value) is Unavailable:
            raise RovingError(problem_of(value))
        return value

    def _load_resource(self, packed: Any) -> Any:
        if isinstance(packed, Hole):
            value, is_whole = self.fill_hole(packed)
            if is_whole:
                self._rebuilt[packed.key] = value
            return value
        try:
            return pickling.unpack(packed)
        except Exception as error:
            if self.is_strict:
                raise
            return Unavailable(str(error) if isinstance(error, RovingError) else summarise(error))

    def forget_resources(self) -> None:
        """Drop the resources that only the root used, so that an unused pipe can close."""
        self._resources = {k: v for k, v in self._resources.items() if self._is_shared(k)}

    def _is_shared(self, token: str) -> bool:
        others = (group.parts for group in self.snapshot.groups if group.keys != [ROOT])
        return any(isinstance(p, Endpoint) or token.encode() in bytes(p[0]) for p in others)


class _BufferFile(io.RawIOBase):
    """A file over a buffer, which `BytesIO` would copy."""

    def __init__(self, buffer: Any) -> None:
        self._rest = memoryview(buffer)

    def readinto(self, buffer: Any) -> int:
        count = min(len(buffer), len(self._rest))
        buffer[:count], self._rest = self._rest[:count], self._rest[count:]
        return count


def describe(key: Key) -> str:
    """Name a variable as the subject of a sentence in an error message."""
    owner, name = key
    if ":" in owner:
        return f"The class attribute `{owner.partition(':')[2]}.{name}`"
    return f"The global `{name}`" if owner == MAIN else f"`{owner.lstrip('=')}.{name.lstrip('.')}`"


def import_all(names: Iterable[str]) -> None:
    """Import these modules, ignoring failures: a missing one matters only to code that uses it."""
    for name in names:
        with contextlib.suppress(Exception):
            importlib.import_module(name)


def _ready_owner(owner: str) -> Any:
    """Return the script's module or the class that `owner` names, if it exists yet.

    Other modules give None, since `imports` sets all their variables at once.
    """
    if owner == MAIN:
        return sys.modules[MAIN]
    return by_value.find_class(owner.partition(":")[0]) if ":" in owner else None


def _set(owner: Any, key: Key, value: Any) -> None:
    del _pending[key[0]][key[1]]
    if key[0] != MAIN:
        project.write(owner, key[1], value)
    elif key in _replacing or key[1] not in vars(owner):  # Keep what the worker has set itself.
        vars(owner)[key[1]] = value
    _replacing.discard(key)


def need(names: Iterable[str], owner: str = MAIN) -> None:
    """Load these variables, if they have not been, and the globals that they need in turn."""
    waiting = [(owner, name) for name in names if name in _pending.get(owner, ())]
    # An import holds a lock of its own, so it must not wait for this one needlessly.
    with _lock if waiting else contextlib.nullcontext(), busy():
        while waiting:
            key = waiting.pop()
            loader = _pending.get(key[0], {}).get(key[1])
            if loader is None or loader.is_loading(key):
                continue
            is_own = key[0] == MAIN and key[1] in vars(sys.modules[MAIN]) and key not in _replacing
            value = None if is_own else loader.load(key)
            if _pending[key[0]].get(key[1]) is loader:
                _set(_ready_owner(key[0]), key, value)
            waiting += ((MAIN, name) for name in loader.needs_of(key))


def take_all(owner: str, chosen: Callable[[str], bool] = bool) -> Iterator[tuple[str, Any]]:
    """Load and yield the pending variables of a module or a library, now that it is imported."""
    pending = _pending.get(owner, {})
    for name, loader in [(name, pending.pop(name)) for name in [*filter(chosen, pending)]]:
        yield name, loader.load((owner, name))
        need(loader.needs_of((owner, name)))


def owners() -> list[str]:
    return [*_pending]


# Snapshots that a process begins with.


def inherit(
    snapshots: list[tuple[StateSnapshot, Startup]], loader_class: type[SnapshotLoader]
) -> SnapshotLoader:
    """Make the ancestors' variables pending. The parent's snapshot is last; returns its loader."""
    inherited[:] = snapshots
    for snapshot, _ in snapshots:
        loader = loader_class(snapshot)
        for owner, entries in snapshot.entries.items():
            _pending.setdefault(owner, {}).update(dict.fromkeys(entries, loader))
            if owner == MAIN or ":" in owner:
                _taken.update({(owner, name): digest_of(each) for name, each in entries.items()})
    _pending.pop(ROOT[0], None)
    vars(sys.modules[MAIN])["__getattr__"] = _script_attribute
    return loader


def _script_attribute(name: str) -> Any:
    need([name])
    try:
        return vars(sys.modules[MAIN])[name]
    except KeyError:
        raise AttributeError(
            f"The script had no {name!r} for this worker when its pool or process started."
        ) from None


def load_root(loader: SnapshotLoader) -> Any:
    """Load what the snapshot was taken for, and the globals that it needs."""
    with busy():
        root = loader.load(ROOT)
        need(loader.needs_of(ROOT))
    loader.forget_resources()
    return root


def adopt_script(guarded_names: Iterable[str]) -> None:
    """Note the values in a worker that has run the script, to tell when the driver's differ."""
    for name, value in vars(sys.modules[MAIN]).items():
        if type(value) in by_value.SCALARS and sys.getsizeof(value) < 1024:
            _taken[MAIN, name] = pickle.dumps(value, 5)
        elif name in guarded_names:
            _taken[MAIN, name] = b""


# Snapshots that come in messages.

Attachment = tuple[SnapshotLoader, Endpoint | None]
"""A snapshot in a message: its loader, and the in-flight reference to its large values."""


@contextlib.contextmanager
def _receiving(
    attachment: Attachment, pinned: Iterable[str] = ()
) -> Iterator[tuple[SnapshotLoader, list[str]]]:
    """Accept a message's variables, by the rule in this module's docstring.

    Yields the loader, and the names in `pinned` that have changed and so were left unset.
    """
    loader, reference = attachment
    snapshot = loader.snapshot
    try:
        with _lock, busy():
            wanted, changed = _choose(loader)
            private = [name for name in pinned if (MAIN, name) in changed]
            for key in (wanted | changed) - {(MAIN, name) for name in private}:
                _pending.setdefault(key[0], {})[key[1]] = loader
                _taken[key] = digest_of(snapshot.entries[key[0]][key[1]])
                _replacing.add(key)
            # Each was lent for this message, and is given back by being loaded.
            for token, packed in snapshot.resources.items():
                if not isinstance(packed, Hole):
                    loader.resource(token)
            need({*snapshot.needs, *snapshot.entries.get(MAIN, ())}.difference(private))
            for owner in snapshot.entries:
                if ":" in owner and (kind := _ready_owner(owner)):
                    _fill_class(kind, owner)
            yield loader, private
    finally:
        if reference:
            in_flight.claim(reference)


def _choose(loader: SnapshotLoader) -> tuple[set[Key], set[Key]]:
    """Return the variables that this process lacks, and those that an ancestor has changed."""
    snapshot, lacking, changed = loader.snapshot, set(), set()
    is_from_ancestor = snapshot.depth < depth
    for owner, entries in snapshot.entries.items():
        holder = _ready_owner(owner)
        if owner == ROOT[0] or (owner != MAIN and holder and not is_from_ancestor):
            continue
        for name, entry in entries.items():
            key, digest = (owner, name), digest_of(entry)
            if name not in _pending.get(owner, ()) and not (holder and name in vars(holder)):
                if not (holder and key in _taken) or owner == MAIN or _taken[key] != digest:
                    lacking.add(key)
            elif is_from_ancestor and _taken.setdefault(key, digest) != digest:
                changed.add(key)
    for number in {loader.group_of(key) for key in changed} - {None}:
        changed.update(snapshot.groups[number].keys)  # type: ignore[index]
    return lacking, changed - {ROOT}


def receive_global(attachment: Attachment, name: str) -> Any:
    with _receiving(attachment):
        return script_global(name)


def receive_root(attachment: Attachment) -> Any:
    with _receiving(attachment) as (loader, _):
        root = loader.load(ROOT)
        need(loader.needs_of(ROOT))
        return root


def receive_function(
    attachment: Attachment,
    imports: list[str],
    pinned: list[str],
    code: types.CodeType,
    closure: Any,
) -> types.FunctionType:
    """Make a function that came in a message, and load the globals that it reads.

    A lambda sees the globals as they were at its call, but the script's own functions see those of
    the worker's start. `pinned` names the globals that both read. If any of them has changed, the
    lambda gets a private copy of the globals.
    """
    import_all(imports)
    with _receiving(attachment, pinned) as (loader, private):
        own = {name: loader.load((MAIN, name)) for name in private}
        need(each for name in private for each in loader.needs_of((MAIN, name)))
    main = vars(sys.modules[MAIN])
    return types.FunctionType(code, main | own if own else main, closure=closure)


# What pickles in a snapshot call.


def script_global(qualified_name: str) -> Any:
    name, _, rest = qualified_name.partition(".")
    loader = _pending.get(MAIN, {}).get(name)
    if loader and loader.is_loading((MAIN, name)):
        value = loader.load((MAIN, name))
    else:
        value = getattr(sys.modules[MAIN], name)
    return operator.attrgetter(rest)(value) if rest else value


def resource(token: str) -> Any:
    return _thread.loading[-1].resource(token)


def begin_class() -> bool:
    """Postpone filling classes until the next `make_class`, since their attributes may name it."""
    _thread.outlining += 1
    return True


def make_class(has_begun: bool, earlier_siblings: list[type], outline: by_value.Outline) -> type:
    """Make a class from its outline, unless this process has it already, and set its attributes.

    `earlier_siblings` is there to be unpickled first, which keeps the order of `__subclasses__()`.
    """
    _thread.outlining -= has_begun
    name = outline.body["__qualname__"]
    kind = by_value.find_class(outline.token)
    has_other_bytecode = _thread.loading[-1].snapshot.python != by_value.PYTHON
    if not kind and has_other_bytecode and by_value.defines(name):
        kind = rebuilt(name, outline.token)
    kind = kind or by_value.make_class(outline, project.is_users)
    if (owner := class_owner(outline.token, name)) not in _thread.filling:
        _thread.unfilled[owner] = kind
    _fill_classes()
    return kind


def _fill_classes() -> None:
    while _thread.unfilled and not _thread.outlining:
        owner = next(iter(_thread.unfilled))
        _fill_class(_thread.unfilled.pop(owner), owner)


def rebuilt(name: str, token: str | None) -> Any:
    """Make the global `name` from the script's statements. A class gets its parent's attributes."""
    value = (token and by_value.find_class(token)) or _thread.loading[-1].run_statements(name)
    if token:
        by_value.track(value, token)
        if (owner := class_owner(token, value.__qualname__)) not in _thread.filling:
            _fill_class(value, owner)
    return value


def fill_rebuilt_class(kind: type) -> None:
    """Give a class that had to be made from its statement the attributes of the parent's."""
    for owner in owners():
        token, _, name = owner.partition(":")
        if name == kind.__qualname__ and not by_value.find_class(token):
            by_value.track(kind, token)
            _fill_class(kind, owner)


def _fill_class(kind: type, owner: str) -> None:
    if names := [*_pending.get(owner, ())]:
        # Methods first, since an attribute that is an instance may need them to be unpickled.
        _thread.filling.add(owner)
        try:
            need(sorted(names, key=lambda name: name.startswith("__")), owner)
        finally:
            _thread.filling.discard(owner)
        abc.update_abstractmethods(kind)
