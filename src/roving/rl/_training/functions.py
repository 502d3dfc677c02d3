"""Settings that are functions: a schedule in place of a number, and `extra_loss`.

A run's record cannot hold a function, so it holds a label such as `mine:decay#3fa2c1`. The digits
stand for a schedule's values at fixed steps, or for the numbers that a loss holds. A run resumes
only with a function of the same label, and so two points of a sweep are never taken for one run.
"""

import hashlib
import inspect
import numbers
import pkgutil
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from functools import partial
from types import CodeType
from typing import Any, NamedTuple

import msgspec

from roving.rl._envs.fingerprint import names_read
from roving.rl._settings import Given
from roving.settings import SettingError, parse

EXTRA_LOSS = "extra_loss"

_IMPORT_PATH = re.compile(r"[^\W\d][\w.]*:[^\W\d][\w.]*")
_LABEL = re.compile(r".+#[0-9a-f]{6}")
_PROBED_STEPS = [0, *(factor * 10**power for power in range(2, 10) for factor in (1, 3))]


class Function(NamedTuple):
    """A function that was given as a setting, and its label in the run's record."""

    call: Callable[..., Any]
    label: str


def is_label(value: object) -> bool:
    """Whether a value in a run's record stands for a function."""
    return isinstance(value, str) and bool(_LABEL.fullmatch(value))


def take_functions(
    struct: type[msgspec.Struct], adjustable: Collection[str], given: Given
) -> tuple[dict[str, object], dict[str, Function]]:
    """Split the settings of `struct` into plain values, and functions.

    A function is given as itself or as `module:name`. Only the `adjustable` numbers take one.
    """
    plain, functions = dict(given), {}
    for field in msgspec.structs.fields(struct):
        key, value = field.name, given.get(field.name)
        is_named = isinstance(value, str) and _IMPORT_PATH.fullmatch(value.strip())
        if key == EXTRA_LOSS and str(value).strip().lower() not in ("none", "null", ""):
            call = _load(key, plain.pop(key))
            functions[key] = Function(call, label_of(call))
        elif (callable(value) or is_named) and key in adjustable:
            call = _load(key, plain.pop(key))
            _refuse_progress(key, call)
            functions[key] = Function(call, _label(call, _probed(call)))
        elif (callable(value) or is_named) and type(field.default) in (int, float):
            others = f"Only {', '.join(adjustable)} can." if adjustable else ""
            raise SettingError(key, f"{key} cannot follow a schedule. Give a number. {others}")
    return plain, functions


def scheduled(
    struct: type[msgspec.Struct], functions: Mapping[str, Function], steps: int
) -> dict[str, Any]:
    """The value of each schedule among `functions` after `steps`."""
    return {
        key: _value(struct, key, function, steps)
        for key, function in functions.items()
        if key != EXTRA_LOSS
    }


def parse_field(struct: type[msgspec.Struct], key: str, value: object) -> Any:
    """Read a value into the type that `struct` declares for `key`."""
    return parse(key, value, next(f.type for f in msgspec.structs.fields(struct) if f.name == key))


def _value(struct: type[msgspec.Struct], key: str, function: Function, steps: int) -> Any:
    where = f"The schedule of {key}, {function.label.rpartition('#')[0]},"
    try:
        value = float(function.call(steps))
    except Exception as error:
        raise SettingError(
            key,
            f"{where} failed at {steps:,} steps: {type(error).__name__}: {error}. It must take "
            "the steps so far, and return a number.",
        ) from error
    try:
        return parse_field(struct, key, value)
    except SettingError as error:
        if value <= 0:  # A line that ends at 0 with the budget goes below it in the last iteration.
            return 0.0
        raise SettingError(key, f"{where} went wrong at {steps:,} steps: {error}") from None


def _refuse_progress(key: str, schedule: Callable[..., Any]) -> None:
    """Refuse a schedule of Stable-Baselines3, which takes the share of the run that is left."""
    takes_progress = False
    with suppress(Exception):  # A schedule's own faults are reported when it is used.
        takes_progress = next(iter(inspect.signature(schedule).parameters)).startswith("progress")
        takes_progress |= key == "learning_rate" and schedule(0) < 1 < schedule(1_000_000)
    if takes_progress:
        raise SettingError(
            key,
            f"The schedule of {key} seems to take the progress remaining, as in Stable-Baselines3. "
            "Here it is given the steps so far. Give `lambda steps: schedule(1 - steps / TOTAL)`.",
        )


def _load(key: str, given: Any) -> Callable[..., Any]:
    if isinstance(given, str) and _IMPORT_PATH.fullmatch(name := given.strip()):
        try:
            given = pkgutil.resolve_name(name)
        except (Exception, SystemExit) as error:
            raise SettingError(
                key,
                f"Could not import {name} for {key}: {error}. Give module:name, of a module that "
                "Python can import from this folder.",
            ) from error
    if not callable(given):
        raise SettingError(key, f"{key} cannot be {given!r}. Give a function, or its module:name.")
    function: Callable[..., Any] = given
    return function


def label_of(call: Callable[..., Any]) -> str:
    """The label of a function that is no schedule."""
    return _label(call, _numbers_in(call))


def _label(call: Callable[..., Any], evidence: Iterator[object]) -> str:
    while isinstance(call, partial):
        call = call.func
    named = call if hasattr(call, "__name__") else type(call)
    digest = hashlib.sha256(repr(list(evidence)).encode()).hexdigest()[:6]
    return f"{named.__module__}:{named.__name__}#{digest}"


def _probed(schedule: Callable[..., Any]) -> Iterator[str]:
    for steps in _PROBED_STEPS:
        # A schedule need not be defined beyond the run's budget.
        with suppress(Exception):
            yield f"{float(schedule(steps)):.5g}"


def _numbers_in(call: Any) -> Iterator[float]:
    """The numbers in a function's code, defaults and arguments, and in the variables it reads."""
    held: list[object] = []
    while isinstance(call, partial):
        held += *call.args, *call.keywords.values()
        call = call.func
    call = inspect.unwrap(call)
    if inspect.isfunction(call):
        held += *(call.__defaults__ or ()), *(call.__kwdefaults__ or {}).values()
        for cell in call.__closure__ or ():
            with suppress(ValueError):  # It is empty.
                held.append(cell.cell_contents)
        # `inspect.getclosurevars` would take `batch.steps` for a global `steps`.
        held += map(call.__globals__.get, sorted(names_read(call.__code__, "LOAD_GLOBAL")))
        held += _constants(call.__code__)
    else:
        held += getattr(getattr(call, "__self__", call), "__dict__", {}).values()
    return (float(each) for each in held if isinstance(each, numbers.Real))


def _constants(code: CodeType) -> Iterator[float]:
    # Whether whole numbers are among the constants depends on the version of Python.
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _constants(constant)
        elif isinstance(constant, float):
            yield constant
