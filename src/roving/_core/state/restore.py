"""Giving a worker the variables of a snapshot, each when code that needs it arrives.

The script is not run. Its globals are loaded one by one: a function brings in those that it reads.
One of the project's modules is imported as usual, and is then given its parent's values.

A message may bring a snapshot too, with a function or class that is sent by value. One rule covers
its globals and a class's attributes: a value is taken if the process has none by that name, or if
an ancestor has changed it since it was last taken. So what a worker has made for itself stays, and
nothing that comes back from a worker overwrites the driver's.
"""

from __future__ import annotations

import abc
import contextlib
import functools
import importlib
import io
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
    Snapshot,
    Startup,
    class_owner,
    digest_of,
)
from roving._core.wire import by_value, pickling
from roving._core.wire.pickling import summarise
from roving._errors import RovingError

WORKERS_OWN = {
    "__builtins__", "__cached__", "__file__", "__loader__", "__name__", "__package__", "__spec__",
}  # fmt: skip

depth = 0
"""How many ancestors this process has."""
inherited: list[tuple[Snapshot, Startup]] = []
"""What this process began with, which its own children need too."""
moved: tuple[str, str] | None = None
"""The project's folder in the driver and in this job, if the job has a copy."""
large: set[Key] = set()
"""The large variables that an ancestor has given this process."""

_lock = threading.RLock()
_offers: dict[str, dict[str, Source]] = {}
"""By owner and name: where to load each variable that this process is to have, and lacks."""
_taken: dict[Key, bytes] = {}
"""The digest of each variable as it was last accepted."""
_replacing: set[Key] = set()


class _Thread(threading.local):
    def __init__(self) -> None:
        self.loading: list[Source] = []
        self.postponed: list[Callable[[], object]] = []
        self.busy = self.outlining = 0
        self.unfilled: dict[str, type] = {}
        self.filling: set[str] = set()


_thread = _Thread()


def _start_afresh() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_start_afresh)


@contextlib.contextmanager
def busy() -> Iterator[None]:
    """While this lasts, a variable may be half loaded, or a module half imported."""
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


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, path: str) -> str:
        return relocate(path)


def relocate(path: str) -> str:
    if moved and f"{path}/".startswith(f"{moved[0]}/"):
        return moved[1] + path[len(moved[0]) :]
    return path


class Source:
    """A snapshot, and the values that have been loaded from it."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self.is_strict = False
        """Whether what cannot be loaded raises, rather than becoming `Unavailable`."""
        self._values: dict[int, dict[Key, Any]] = {}
        self._in_progress: Counter[int] = Counter()
        self._resources: dict[str, Any] = {}
        self._rebuilt: dict[Key, Any] = {}
        """Variables for which this process has its own value, whole."""

    def group_of(self, key: Key) -> int | None:
        entry = self.snapshot.entries[key[0]][key[1]]
        return None if isinstance(entry, bytes) else entry[1]

    def is_loading(self, key: Key) -> bool:
        number = self.group_of(key)
        return number is not None and self._in_progress[number] > 0

    def load(self, key: Key) -> Any:
        """The value of a variable. Those that share its group are set too, if they are wanted."""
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
            if _offers.get(key[0], {}).get(key[1]) is self and (owner := _ready_owner(key[0])):
                _set(owner, key, value)

    def _unpickle(self, number: int) -> Any:
        group = self.snapshot.groups[number]
        if isinstance(group.parts, Endpoint):
            parts = large_values.fetch(group.parts)
            large.update(set(group.keys) - {ROOT})
        else:
            parts = [group.parts[0], *map(_writable, group.parts[1:])]
        if group.keys == [ROOT]:
            self.snapshot.groups[number] = group._replace(parts=())  # They may be large.
        import_all(group.imports)
        file = io.BytesIO(parts[0]) if type(parts[0]) is bytes else _View(parts[0])
        with collector_paused():
            values = _Unpickler(file, buffers=parts[1:]).load()[: len(group.keys)]
        if group.finalized:
            from roving._core.state import objects

            objects.never_finalize(values)  # Their `__del__` could delete the parent's files.
        return values

    def needs_of(self, key: Key) -> list[str]:
        number = self.group_of(key)
        return [] if number is None else self.snapshot.groups[number].needs

    def _instead_of(self, key: Key, error: Exception) -> Any:
        """This process's own value if that is known to be as good, or else one that raises."""
        from roving._core.state import rebuild

        entry = self.snapshot.entries[key[0]][key[1]]
        problem = f"{describe(key)} could not be loaded in this worker: {summarise(error)}"
        return rebuild.if_unchanged(key, digest_of(entry), Unavailable(problem))

    def resource(self, token: str) -> Any:
        if token not in self._resources:
            self._resources[token] = self._load_resource(self.snapshot.resources[token])
        value = self._resources[token]
        if self.is_strict and type(value) is Unavailable:
            raise RovingError(problem_of(value))
        return value

    def _load_resource(self, packed: Any) -> Any:
        if isinstance(packed, Hole):
            from roving._core.state import rebuild

            value, is_whole = rebuild.fill(packed)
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
        """So that a pipe's end closes when the program drops it."""
        self._resources = {k: v for k, v in self._resources.items() if self._is_shared(k)}

    def _is_shared(self, token: str) -> bool:
        others = (group.parts for group in self.snapshot.groups if group.keys != [ROOT])
        return any(isinstance(p, Endpoint) or token.encode() in bytes(p[0]) for p in others)


class _View(io.RawIOBase):
    """A file over a buffer, which `BytesIO` would copy."""

    def __init__(self, buffer: Any) -> None:
        self._rest = memoryview(buffer)

    def readinto(self, buffer: Any) -> int:
        count = min(len(buffer), len(self._rest))
        buffer[:count], self._rest = self._rest[:count], self._rest[count:]
        return count


def _writable(buffer: Any) -> Any:
    return bytearray(buffer) if memoryview(buffer).readonly else buffer


def describe(key: Key) -> str:
    owner, name = key
    if ":" in owner:
        return f"The class attribute `{owner.partition(':')[2]}.{name}`"
    return f"The global `{name}`" if owner == MAIN else f"`{owner.lstrip('=')}.{name.lstrip('.')}`"


def import_all(names: Iterable[str]) -> None:
    """A module that this job lacks is an error only for the code that uses it."""
    for name in names:
        with contextlib.suppress(Exception):
            importlib.import_module(name)


def _ready_owner(owner: str) -> Any:
    """The script or the class that has this name. A module is given all its values at once."""
    if owner == MAIN:
        return sys.modules[MAIN]
    return by_value.find_class(owner.partition(":")[0]) if ":" in owner else None


def _set(owner: Any, key: Key, value: Any) -> None:
    del _offers[key[0]][key[1]]
    if key[0] != MAIN:
        project.write(owner, key[1], value)
    elif key in _replacing or key[1] not in vars(owner):  # Or else the worker has set it itself.
        vars(owner)[key[1]] = value
    _replacing.discard(key)


def need(names: Iterable[str], owner: str = MAIN) -> None:
    """Load these variables, if they have not been, and the globals that they need in turn."""
    waiting = [(owner, name) for name in names if name in _offers.get(owner, ())]
    # An import holds a lock of its own, so it must not wait for this one needlessly.
    with _lock if waiting else contextlib.nullcontext(), busy():
        while waiting:
            key = waiting.pop()
            source = _offers.get(key[0], {}).get(key[1])
            if source is None or source.is_loading(key):
                continue
            is_own = key[0] == MAIN and key[1] in vars(sys.modules[MAIN]) and key not in _replacing
            value = None if is_own else source.load(key)
            if _offers[key[0]].get(key[1]) is source:
                _set(_ready_owner(key[0]), key, value)
            waiting += ((MAIN, name) for name in source.needs_of(key))


def take_all(owner: str, chosen: Callable[[str], bool] = bool) -> Iterator[tuple[str, Any]]:
    """The variables of a module or of a library's settings, which have waited for its import."""
    offers = _offers.get(owner, {})
    for name, source in [(name, offers.pop(name)) for name in [*filter(chosen, offers)]]:
        yield name, source.load((owner, name))
        need(source.needs_of((owner, name)))


def owners() -> list[str]:
    return [*_offers]


# Snapshots that a process begins with.


def inherit(snapshots: list[tuple[Snapshot, Startup]]) -> Source:
    """Take on the ancestors' snapshots, the parent's last. Returns that one."""
    inherited[:] = snapshots
    for snapshot, _ in snapshots:
        source = Source(snapshot)
        for owner, entries in snapshot.entries.items():
            _offers.setdefault(owner, {}).update(dict.fromkeys(entries, source))
            if owner == MAIN or ":" in owner:
                _taken.update({(owner, name): digest_of(each) for name, each in entries.items()})
    _offers.pop(ROOT[0], None)
    vars(sys.modules[MAIN])["__getattr__"] = _script_attribute
    return source


def _script_attribute(name: str) -> Any:
    need([name])
    try:
        return vars(sys.modules[MAIN])[name]
    except KeyError:
        raise AttributeError(
            f"The script had no {name!r} for this worker when its pool or process started."
        ) from None


def load_root(source: Source) -> Any:
    with busy():
        root = source.load(ROOT)
        need(source.needs_of(ROOT))
    source.forget_resources()
    return root


def adopt_script(guarded_names: Iterable[str]) -> None:
    """In a worker that has run the script: note its values, to tell when the driver's differ."""
    for name, value in vars(sys.modules[MAIN]).items():
        if type(value) in by_value.SCALARS and sys.getsizeof(value) < 1024:
            _taken[MAIN, name] = pickle.dumps(value, 5)
        elif name in guarded_names:
            _taken[MAIN, name] = b""


# Snapshots that come in messages.

Arrival = tuple[Snapshot, Endpoint | None]


@contextlib.contextmanager
def _arriving(arrival: Arrival, pinned: Iterable[str] = ()) -> Iterator[tuple[Source, list[str]]]:
    """Take what the rule lets in. Yields the source, and those of `pinned` that have changed."""
    snapshot, loan = arrival
    source = Source(snapshot)
    try:
        with _lock, busy():
            wanted, changed = _choose(source)
            private = [name for name in pinned if (MAIN, name) in changed]
            for key in (wanted | changed) - {(MAIN, name) for name in private}:
                _offers.setdefault(key[0], {})[key[1]] = source
                _taken[key] = digest_of(snapshot.entries[key[0]][key[1]])
                _replacing.add(key)
            # Each was lent for this message, and is given back by being loaded.
            for token, packed in snapshot.resources.items():
                if not isinstance(packed, Hole):
                    source.resource(token)
            need({*snapshot.needs, *snapshot.entries.get(MAIN, ())}.difference(private))
            for owner in snapshot.entries:
                if ":" in owner and (kind := _ready_owner(owner)):
                    _fill_class(kind, owner)
            yield source, private
    finally:
        if loan:
            in_flight.claim(loan)


def _choose(source: Source) -> tuple[set[Key], set[Key]]:
    """The variables that this process lacks, and those that an ancestor has changed."""
    snapshot, lacking, changed = source.snapshot, set(), set()
    is_from_ancestor = snapshot.depth < depth
    for owner, entries in snapshot.entries.items():
        holder = _ready_owner(owner)
        if owner == ROOT[0] or (owner != MAIN and holder and not is_from_ancestor):
            continue
        for name, entry in entries.items():
            key, digest = (owner, name), digest_of(entry)
            if name not in _offers.get(owner, ()) and not (holder and name in vars(holder)):
                if not (holder and key in _taken) or owner == MAIN or _taken[key] != digest:
                    lacking.add(key)
            elif is_from_ancestor and _taken.setdefault(key, digest) != digest:
                changed.add(key)
    for number in {source.group_of(key) for key in changed} - {None}:
        changed.update(snapshot.groups[number].keys)  # type: ignore[index]
    return lacking, changed - {ROOT}


def receive_global(arrival: Arrival, name: str) -> Any:
    with _arriving(arrival):
        return script_global(name)


def receive_root(arrival: Arrival) -> Any:
    with _arriving(arrival) as (source, _):
        root = source.load(ROOT)
        need(source.needs_of(ROOT))
        return root


def receive_function(
    arrival: Arrival, imports: list[str], pinned: list[str], code: types.CodeType, closure: Any
) -> types.FunctionType:
    """A lambda sees the globals of its call, and the script's own functions those of the start.

    So it has a copy of the globals if any that are `pinned`, which both read, have changed.
    """
    import_all(imports)
    with _arriving(arrival, pinned) as (source, private):
        own = {name: source.load((MAIN, name)) for name in private}
        need(each for name in private for each in source.needs_of((MAIN, name)))
    main = vars(sys.modules[MAIN])
    return types.FunctionType(code, main | own if own else main, closure=closure)


# What pickles in a snapshot call.


def script_global(qualified_name: str) -> Any:
    name, _, rest = qualified_name.partition(".")
    source = _offers.get(MAIN, {}).get(name)
    if source and source.is_loading((MAIN, name)):
        value = source.load((MAIN, name))
    else:
        value = getattr(sys.modules[MAIN], name)
    for part in filter(None, rest.split(".")):
        value = getattr(value, part)
    return value


def library_global(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name)


def resource(token: str) -> Any:
    return _thread.loading[-1].resource(token)


def begin_class() -> bool:
    """Until its `make_class`, other classes stay unfilled, since their attributes may name it."""
    _thread.outlining += 1
    return True


def make_class(has_begun: bool, elders: list[type], outline: by_value.Outline) -> type:
    """`elders` are only there to be made first, which keeps the order of `__subclasses__()`."""
    _thread.outlining -= has_begun
    name = outline.body["__qualname__"]
    kind = by_value.find_class(outline.token)
    if (
        not kind
        and _thread.loading[-1].snapshot.python != by_value.PYTHON
        and by_value.defines(name)
    ):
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
    """What the script's statement for `name` gives. A class then gets its parent's attributes."""
    from roving._core.state import rebuild

    value = (token and by_value.find_class(token)) or rebuild.run(name)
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
    if names := [*_offers.get(owner, ())]:
        # Methods first, since an attribute that is an instance may need them to be unpickled.
        _thread.filling.add(owner)
        try:
            need(sorted(names, key=lambda name: name.startswith("__")), owner)
        finally:
            _thread.filling.discard(owner)
        abc.update_abstractmethods(kind)
