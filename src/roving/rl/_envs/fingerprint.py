"""Tell whether an environment or an objective is the one that a run was made with.

Its name cannot tell, and nor can its source, most edits of which change nothing that matters. So a
run keeps the values that it holds, and its outputs for fixed inputs. Only what is the same each
time counts, and only what both sides have is compared.

The values are attributes, arguments, closures, the globals that its code reads and the numbers
written in that code, each under a name that is the same in any process. What says only where or how
long a program runs is left out, since the same program must still resume: paths, ports, times, and
whatever its code never reads of a configuration that it holds.
"""

import dis
import enum
import hashlib
import inspect
import math
import os
import re
import socket
import sys
import time
from argparse import Namespace
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from contextlib import suppress
from functools import partial
from itertools import islice, pairwise
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

Value = int | float | str | bool | None
"""One value that was found. Text is kept only as a digest, since it may be a secret."""

_MOST_VALUES, _MOST_ITEMS, _MOST_DEPTH = 1000, 32, 8
_MOST_NUMBERS = 1 << 20
_A_DAY = 86400
_A_WEEK = 7 * _A_DAY
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_ARRAY_PACKAGES = "torch", "pandas", "jax", "jaxlib"
_INCIDENTAL_NAME = re.compile(
    r"(.*_)?(port|pid|host|url|device|verbose|debug|logs?|password|secret|api_key)"
    r"|(run|exp|experiment)_(name|id)"
    r"|.*render.*|metadata|spec|_?np_random.*|_saved_kwargs|_ezpickle.*|_abc_impl|__.*__|close",
    re.IGNORECASE,
)
# A path or an address, or a name with a date, a job's number or a random id in it.
_INCIDENTAL_TEXT = re.compile(r"^(\.*/|~)|://|\d{5}|\d{4}[-_]\d\d[-_]\d\d|[0-9a-f]{8}")
_FOLDER_NAME = re.compile(r"(.*[._])?dir", re.IGNORECASE)
_BUDGET_KEYS = {"steps", "seconds", "until", "iterations", "workers", "fresh", "resume_anyway"}


class Values:
    """Collects the values inside objects. `add` the things to look into, and read `found`."""

    def __init__(self, open_types: tuple[type, ...] = ()) -> None:
        """Begin with no values. Of libraries' objects, only `open_types` are looked into."""
        self._found: dict[str, Value] = {}
        self._open_types = (Namespace, SimpleNamespace, *open_types)
        self._visited: dict[int, object] = {}
        self._read: set[str] = set()
        """The attributes and keys that the code so far may read."""
        self._looked_up: set[str] = set()
        """The names that the code reads from something other than `self`."""
        self._assigned: set[str] = set()
        """The globals and class attributes that the code assigns, such as a counter."""

    @property
    def found(self) -> dict[str, Value]:
        values = self._found.items()
        return {k: value for k, value in values if k.rpartition(".")[2] not in self._assigned}

    def add(self, name: str, value: object, depth: int = 0) -> None:
        if depth > _MOST_DEPTH or len(self._found) >= _MOST_VALUES:
            return
        if not _INCIDENTAL_NAME.fullmatch(name.rpartition(".")[2]):
            with suppress(Exception):  # Anything may be in here, and may not like to be looked at.
                self._add(name, value, depth + 1)

    def add_attributes(self, owners: Mapping[str, object]) -> None:
        """Add every attribute of these named objects, whether or not their code reads it."""
        self._visited |= {id(owner): owner for owner in owners.values()}
        tables = {name: self._attributes(owner) for name, owner in owners.items()}
        members = [(f"{name}.{k}", v) for name, table in tables.items() for k, v in table.items()]
        # Single values go first, since there is a limit to them all.
        for name, value in sorted(members, key=lambda member: not np.isscalar(member[1])):
            self.add(name, value)

    def _add(self, name: str, value: Any, depth: int) -> None:
        match value:
            case enum.Enum():
                self._add_text(name, str(value.name))
            case np.generic():
                self._add(name, value.item(), depth)
            case None | bool():
                self._found.setdefault(name, value)
            case int() | float() if not math.isfinite(value):
                self._add_text(name, str(value))
            case int() | float():
                if not (value == os.getpid() > 1000 or _is_a_time(value)):
                    self._found.setdefault(name, (int if isinstance(value, int) else float)(value))
            case str():
                text = os.path.basename(value) if os.path.isfile(value) else value
                if not (_is_incidental(text) or _FOLDER_NAME.fullmatch(name)):
                    self._add_text(name, text)
            case bytes():
                self._add_text(name, value.hex())
            case np.ndarray():
                self._add_array(name, value, depth)
            case Mapping():
                table = {str(k): value[k] for k in islice(value, 1000) if isinstance(k, str | int)}
                if not table.keys() & self._read:
                    self._add_text(f"{name} (keys)", " ".join(sorted(table.keys() - _BUDGET_KEYS)))
                self._add_table(name, table, depth)
            case Sequence() | Set():
                self._add_items(name, sorted(value) if isinstance(value, Set) else value, depth)
            case _ if id(value) not in self._visited:
                self._visited[id(value)] = value
                self._add_object(name, value, depth)

    def _add_text(self, name: str, text: str) -> None:
        self._found.setdefault(name, _digest(text))

    def _add_array(self, name: str, array: NDArray[Any], depth: int) -> None:
        if array.dtype.kind not in "biuf" or array.size <= 4:
            return self._add_items(name, array.flat[:_MOST_ITEMS].tolist(), depth)
        self._add_text(name, str(array.shape))
        numbers = array.flat[:: -(-array.size // _MOST_NUMBERS)].astype(np.float64)
        self._found.setdefault(
            f"{name} (checksum)", checksum(np.nan_to_num(numbers, False, 1, 2, 3))
        )
        return None

    def _add_items(self, name: str, items: Sequence[Any], depth: int) -> None:
        if len(items) > _MOST_ITEMS and isinstance(items[0], int | float):
            numbers = np.array(list(islice(items, _MOST_NUMBERS)), np.float64)
            return self._add_array(name, numbers, depth)
        self._add_text(name, f"{len(items)} items")
        for index, item in enumerate(islice(items, _MOST_ITEMS)):
            self.add(f"{name}[{index}]", item, depth)
        return None

    def _add_table(self, name: str, table: dict[str, Any], depth: int) -> None:
        """Add a mapping's items.

        One whose keys the code names is taken for a configuration, which also holds other programs'
        keys.
        """
        read = sorted(table.keys() & self._read)
        budget = _BUDGET_KEYS - self._looked_up
        keys = [key for key in read or sorted(table) if key not in budget]
        self._add_text(name, "a table")
        for key in keys[: 4 * _MOST_ITEMS]:
            self.add(f"{name}.{key}", table[key], depth)

    def _add_object(self, name: str, value: Any, depth: int) -> None:
        kind = type(value)
        if isinstance(value, partial):
            self.add(name, value.func, depth)
            for key, argument in _arguments(value).items():
                self.add(f"{name}.{key}", argument, depth)
        elif isinstance(value, MethodType):
            self.add(name, value.__func__, depth)
            self.add(f"{name}.self", value.__self__, depth)
        elif isinstance(value, FunctionType):
            if _is_users(value.__module__):
                self._add_function(name, value, depth)
        elif isinstance(value, ModuleType):
            if _is_users(value.__name__):
                del self._visited[id(value)]  # Other code may read more of it.
                for key in sorted(vars(value).keys() & self._read):
                    self.add(f"{name}.{key}", vars(value)[key], depth + 2)
        elif kind.__module__.partition(".")[0] in _ARRAY_PACKAGES and hasattr(value, "shape"):
            self._add_array(name, np.asarray(value), depth)
        elif isinstance(value, type) or self._is_open(value):
            self._add_table(name, self._attributes(value), depth)

    def _is_open(self, value: object) -> bool:
        return isinstance(value, self._open_types) or _is_users(type(value).__module__)

    def _attributes(self, owner: Any) -> dict[str, Any]:
        """The data attributes of an object or a class. Its methods are added on the way."""
        attributes: dict[str, Any] = {}
        for kind in reversed((owner if isinstance(owner, type) else type(owner)).__mro__):
            for key, member in vars(kind).items() if _is_users(kind.__module__) else ():
                code = member.fget if isinstance(member, property) else member
                code = getattr(code, "__func__", code)
                if not isinstance(code, FunctionType):
                    with suppress(AttributeError):
                        is_slot = inspect.ismemberdescriptor(member)
                        attributes[key] = getattr(owner, key) if is_slot else member
                elif key == "__init__":  # What it does shows in the attributes.
                    self._note_names(code.__code__)
                else:
                    self.add(kind.__name__ if key == "__call__" else f"{kind.__name__}.{key}", code)
        return (
            attributes if isinstance(owner, type) else attributes | getattr(owner, "__dict__", {})
        )

    def _note_names(self, code: CodeType) -> None:
        self._read |= names_read(code, "LOAD_ATTR", "LOAD_METHOD", "LOAD_CONST")
        for each in _nested(code):
            for before, step in pairwise(dis.get_instructions(each)):
                is_of_other = step.opname == "LOAD_ATTR" and "self" not in before.argrepr
                if is_of_other or (step.opname == "LOAD_CONST" and isinstance(step.argval, str)):
                    self._looked_up.add(step.argval)
                is_of_class = step.opname == "STORE_ATTR" and before.opname == "LOAD_GLOBAL"
                if is_of_class or step.opname == "STORE_GLOBAL":
                    self._assigned.add(step.argval)

    def _add_function(self, name: str, function: FunctionType, depth: int) -> None:
        code = function.__code__
        self._note_names(code)
        numbers = [n for each in _nested(code) for n in _numbers_in(_constants(each))]
        # Code that is otherwise edited gets another name here, and is judged by what it does.
        form = _digest(f"{sys.version_info[:2]}{code.co_names}{code.co_varnames}{len(numbers)}")
        for index, number in enumerate(numbers):
            self.add(f"a number in {name}#{form}{index}", number, depth)
        for key, parameter in _signature(function).parameters.items():
            if parameter.default is not parameter.empty:
                self.add(f"the default of {name}.{key}", parameter.default, depth)
        for key, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # It is empty.
                self.add(f"{name}.{key}", cell.cell_contents, depth)
        for key in sorted(names_read(code, "LOAD_GLOBAL") & function.__globals__.keys()):
            self.add(key, function.__globals__[key], depth)


def checksum(numbers: NDArray[np.float64]) -> float:
    """A weighted sum, which unlike a hash survives the rounding of another processor."""
    return float((numbers * (2 + np.cos(np.arange(len(numbers))))).sum())


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:6]


def _is_a_time(number: float) -> bool:
    """Whether it seems to be a recent reading of the wall clock, or of `time.perf_counter`."""
    is_reading = number > 60 and number != round(number, 5)
    is_recent = is_reading and 0 <= time.perf_counter() - number < _A_DAY
    return is_recent or abs(number - time.time()) < _A_WEEK


def _is_incidental(text: str) -> bool:
    is_folder = os.sep in text and os.path.isdir(text)
    return is_folder or bool(_INCIDENTAL_TEXT.search(text)) or text == socket.gethostname()


def _is_users(module: str | None) -> bool:
    package = str(module).partition(".")[0]
    if package == "roving" or package in sys.builtin_module_names:
        return False
    file = getattr(sys.modules.get(str(module)), "__file__", None) or ""
    is_installed = file.startswith(_STANDARD_LIBRARY) or re.search(r"/(site|dist)-packages/", file)
    return package == "__main__" or not is_installed


def _arguments(call: partial[Any]) -> dict[str, Any]:
    """The arguments of a partial, by their names where those are known."""
    try:
        return dict(_signature(call.func).bind_partial(*call.args, **call.keywords).arguments)
    except (TypeError, ValueError):
        return {"args": call.args, **call.keywords}


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _signature(function: Callable[..., Any]) -> inspect.Signature:
    """Read a signature without evaluating its annotations, which may use undefined names."""
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        return inspect.signature(function, annotation_format=Format.FORWARDREF)
    return inspect.signature(function)


def _constants(code: CodeType) -> tuple[Any, ...]:
    """List the constants of code. From Python 3.14, small integers are in its instructions."""
    steps = dis.get_instructions(code)
    small = [step.argval for step in steps if step.opname == "LOAD_SMALL_INT"]
    return *small, *code.co_consts


def _numbers_in(constants: tuple[Any, ...]) -> Iterator[float]:
    for constant in constants:
        if isinstance(constant, tuple):
            yield from _numbers_in(constant)
        elif isinstance(constant, slice):
            yield from _numbers_in((constant.start, constant.stop, constant.step))
        elif type(constant) in (int, float):
            yield constant


def names_read(code: CodeType, *operations: str) -> set[str]:
    """The names that these operations take in some code, or in the code nested in it."""
    return {
        instruction.argval
        for each in _nested(code)
        for instruction in dis.get_instructions(each)
        if instruction.opname in operations and isinstance(instruction.argval, str)
    }


ROUNDS = 2
"""How often a fingerprint is taken, to see what repeats."""
PLAY_SECONDS = 1
"""The time for a fingerprint's episodes or calls. A slow environment or objective gets fewer."""

# A coin may come up the same twice, so a difference is believed only after this many rounds.
_ROUNDS_TO_BE_SURE = 8
# Another processor rounds otherwise, and a simulation lets that grow.
_VALUE_TOLERANCE, _OUTPUT_TOLERANCE = 1e-6, 1e-4
# Outputs with a little noise still count, where they differ by many times as much.
_MOST_NOISE, _NOISE_MARGIN = 0.1, 10
_MOST_SHOWN = 3


class Fingerprint(msgspec.Struct, frozen=True):
    """The values and the outputs that identify an environment or an objective."""

    values: dict[str, Value]
    answers: dict[str, list[float]]
    """The outputs, under the key that checkpoints have for them.

    Each is a series of numbers, such as an episode's rewards. One that ends early still counts.
    """
    versions: str = ""
    """The versions of the library whose own environment it is, if it is one.

    Such an environment counts as the same in another version.
    """
    noise: float = 0.0
    """How far its outputs differ from one time to the next, as a share of their size."""

    @classmethod
    def stored_in(cls, facts: Mapping[str, Any]) -> "Fingerprint | None":
        """Read the fingerprint among a checkpoint's facts, if it has one."""
        return msgspec.convert(facts.get("fingerprint"), cls | None)

    @classmethod
    def of_rounds(cls, rounds: Sequence["Fingerprint"]) -> "Fingerprint":
        """Keep what is the same in every round. Noise in one output may be as large in any."""
        first, *others = rounds
        values = {
            name: value
            for name, value in first.values.items()
            if all(name in each.values and _is_same(value, each.values[name]) for each in others)
        }
        noise = max((gap for each in others for gap in first._gaps(each).values()), default=0.0)
        return cls(values, first.answers if noise < _MOST_NOISE else {}, first.versions, noise)

    def changes(self, now: "Fingerprint") -> list[str]:
        if self.versions != now.versions and self.versions and now.versions:
            return []
        found = [
            _in_words(name, was, now.values[name])
            for name, was in self.values.items()
            if name in now.values and not _is_same(was, now.values[name])
        ]
        slack = _OUTPUT_TOLERANCE + _NOISE_MARGIN * max(self.noise, now.noise)
        others = [f"it gives other {name}" for name, gap in self._gaps(now).items() if gap > slack]
        return list(dict.fromkeys(found))[:_MOST_SHOWN] or others[:1]

    def _gaps(self, now: "Fingerprint") -> dict[str, float]:
        """Measure each series' largest difference as a share of its largest number."""

        def gap(before: list[float], after: list[float]) -> float:
            pairs = list(zip(before, after, strict=False))
            size = max((abs(was) for was, _ in pairs), default=0) + 1e-8
            return max((abs(was - is_now) for was, is_now in pairs), default=0) / size

        return {name: gap(each, now.answers.get(name, [])) for name, each in self.answers.items()}


class Comparison(NamedTuple):
    now: Fingerprint
    changes: list[str]


def compare(stored: Fingerprint | None, take: Callable[[int], Fingerprint]) -> Comparison:
    """Take a fingerprint, and list how it differs from `stored`.

    `take` makes one in a given number of rounds. Runs of the first release stored none.
    """
    now = take(ROUNDS)
    if stored and stored.changes(now):
        now = take(_ROUNDS_TO_BE_SURE)
    return Comparison(now, stored.changes(now) if stored else [])


def _is_same(was: Any, now: Any) -> bool:
    kinds = {type(was), type(now)}
    if float in kinds and kinds <= {bool, int, float}:
        return math.isclose(was, now, rel_tol=_VALUE_TOLERANCE)
    return bool(was == now)


def _in_words(name: str, was: Value, now: Value) -> str:
    if isinstance(was, str) or isinstance(now, str) or name.endswith(" (checksum)"):
        return f"{name.removesuffix(' (checksum)').removesuffix(' (keys)')} has changed"
    return f"{name.partition('#')[0]} was {was} and is now {now}"


def source_code(definition: Any) -> str:
    """Read the module around a definition, or in a script only the definition itself.

    A script holds the budget too, which may change when the run resumes.
    """
    module = getattr(definition, "__module__", "__main__")
    try:
        return inspect.getsource(definition if module == "__main__" else sys.modules[module])
    except (KeyError, OSError, TypeError):
        return ""
