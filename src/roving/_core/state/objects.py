"""Copy objects as a fork does, where plain pickle would leave part of them out.

A class's own `__getstate__` may drop what it could compute again, a cached function forgets its
results, and a weak reference does not keep what it refers to.
"""

from __future__ import annotations

import contextvars
import gc
import types
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from roving._core.state import project
from roving._core.wire.by_value import SCALARS, Reduced
from roving._core.wire.pickling import CallOnLoad

_HOOKS = "__getstate__", "__setstate__", "__reduce__", "__reduce_ex__", "__new__", "__hash__"
_STATELESS_BASES = "abc", "typing"

CachedCall = tuple[tuple[Any, ...], dict[str, Any], Any]
"""The arguments, the keywords and the result of a call that has been cached."""


def never_finalize(value: object) -> None:
    """Keep `value` until the process ends, and do not run its `__del__` even then."""
    import ctypes  # Imported here, since it would slow the start of every pool.

    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))


# Instances of the user's classes.


def is_only_attributes(kind: type) -> bool:
    """Whether a class is the user's, and its instances are nothing but their attributes."""
    bases = kind.__mro__[:-1]
    return project.is_users(kind) and all(
        project.is_users(each) or each.__module__ in _STATELESS_BASES for each in bases
    )


def has_pickling_hooks(kind: type) -> bool:
    return any(vars(each).get(hook) for each in kind.__mro__[:-1] for hook in _HOOKS)


def reduce_attributes(value: Any, postponed: deque[Any] | None = None) -> Reduced:
    """Reduce an instance to its attributes. With `postponed`, most of them are set later."""
    state = object.__getstate__(value)
    own, slots = state if isinstance(state, tuple) else (state, None)
    attributes: dict[str, Any] = {**(own or {}), **(slots or {})}
    # A set that it is in may need its hash before its other attributes have been loaded.
    first = {name: each for name, each in attributes.items() if type(each) in SCALARS}
    if postponed is None:
        return _new, (type(value), first), attributes, None, None, _set_attributes
    postponed.append(CallOnLoad(_set_attributes, value, attributes))
    return _new, (type(value), first)


def _new(kind: type, attributes: dict[str, Any]) -> Any:
    value: Any = object.__new__(kind)
    _set_attributes(value, attributes)
    return value


def _set_attributes(value: Any, attributes: dict[str, Any]) -> None:
    own = project.own_attributes(value)
    own.clear()  # This keeps the attributes in their original order.
    for name, each in attributes.items():
        if isinstance(getattr(type(value), name, None), types.MemberDescriptorType):
            object.__setattr__(value, name, each)
        else:
            own[name] = each


class Flattened:
    """Unpickles as a list of `values` and then the calls that fill the instances within them.

    So a chain of instances costs pickle no depth, however long it is.
    """

    def __init__(self, values: list[Any], postponed: deque[Any]) -> None:
        self._values, self._postponed = values, postponed

    def __reduce__(self) -> Reduced:
        return list, (), None, self._items()

    def _items(self) -> Iterator[Any]:
        yield from self._values
        # Pickle takes an item before it has written the last, which may postpone more.
        idle = 0
        while idle < 3:
            idle = 0 if self._postponed else idle + 1
            yield self._postponed.popleft() if self._postponed else None


# Arrays and tensors.


def reduce_array_subclass(array: Any, base: type) -> Reduced:
    return base.view, (array.view(base), type(array)), vars(array), None, None, _update  # type: ignore[attr-defined]


def _update(value: Any, attributes: dict[str, Any]) -> None:
    vars(value).update(attributes)


def _reduce_tensor(tensor: Any) -> Reduced | None:
    if not tensor.is_leaf or tensor.grad is None:
        return None
    return *tensor.__reduce_ex__(5), tensor.grad, None, None, _set_gradient


def _set_gradient(tensor: Any, gradient: Any) -> None:
    tensor.grad = gradient


# Weak references, and context variables.


def _weakly_holding(referents: Callable[[Any], list[Any]]) -> Callable[[Any], Reduced | None]:
    """Make a reducer for a weak container of the user's objects, which keeps them alive.

    Something else holds them in the driver, and that may never be loaded in the worker.
    """

    def reduce(container: Any) -> Reduced | None:
        held = referents(container)
        if not all(
            project.is_users(each if isinstance(each, type) else type(each)) for each in held
        ):
            return None
        contents = dict(container) if hasattr(container, "keys") else held
        return type(container), (), (contents, held), None, None, _fill_weakly

    return reduce


def _fill_weakly(container: Any, state: tuple[Any, list[Any]]) -> None:
    container.update(state[0])
    never_finalize(state[1])


def _reduce_weak_reference(reference: Any) -> Reduced | None:
    is_users = type(reference) is weakref.ref and project.is_users(type(reference()))
    return (_refer_weakly, (reference(),)) if is_users else None


def _refer_weakly(value: Any) -> Any:
    never_finalize(value)
    return weakref.ref(value)


def _reduce_context_variable(variable: Any) -> Reduced:
    def find(context: contextvars.Context) -> list[Any]:
        try:
            return [context.run(variable.get)]
        except LookupError:
            return []

    defaults, values = find(contextvars.Context()), find(contextvars.copy_context())
    return _new_context_variable, (variable.name, defaults, values)


def _new_context_variable(name: str, defaults: list[Any], values: list[Any]) -> Any:
    options = {"default": defaults[0]} if defaults else {}
    variable: Any = contextvars.ContextVar(name, **options)
    if values and not (defaults and values[0] is defaults[0]):
        variable.set(values[0])
    return variable


REDUCERS: dict[str, Callable[[Any], Reduced | None]] = {
    "torch.Tensor": _reduce_tensor,
    "_weakrefset.WeakSet": _weakly_holding(list),
    "weakref.WeakKeyDictionary": _weakly_holding(list),
    "weakref.WeakValueDictionary": _weakly_holding(lambda container: [*container.values()]),
    "weakref.ReferenceType": _reduce_weak_reference,
    "_contextvars.ContextVar": _reduce_context_variable,
}
"""Reducers by the name of a class, for its subclasses too. One that returns None declines."""


# Cached functions.


def cached_calls(cached: Any) -> list[CachedCall]:
    """Return the calls in a `functools.cache`, which shows them only to the garbage collector."""
    if not cached.cache_info().currsize or type(cached.__wrapped__) is not types.FunctionType:
        return []
    parts = gc.get_referents(cached)
    separator = [each for each in parts if type(each) is object][-1]
    results = [each for each in parts if type(each) is dict and each is not vars(cached)][-1]
    options = cached.cache_parameters()
    if options["maxsize"] is not None:  # The LRU list comes first: a key, then its result.
        keys = {id(key) for key in results}
        results, rest = {}, iter(parts)
        for part in rest:
            if id(part) in keys:
                results.setdefault(part, next(rest))
    return [(*_arguments(key, separator, options["typed"]), each) for key, each in results.items()]


def _arguments(key: Any, separator: object, is_typed: bool) -> tuple[Any, dict[str, Any]]:
    """Split a cache's key into positional and keyword arguments.

    A key holds the arguments, then a separator and each keyword with its value, and then the types.
    """
    key = key if type(key) is tuple else (key,)
    count = next((index for index, each in enumerate(key) if each is separator), None)
    if count is None:
        return key[: len(key) // (1 + is_typed)], {}
    keywords = (len(key) - 1 - count * (1 + is_typed)) // (2 + is_typed)
    pairs = key[count + 1 : count + 1 + 2 * keywords]
    return key[:count], dict(zip(pairs[::2], pairs[1::2], strict=True))


def fill_cache(cached: Any, calls: list[CachedCall]) -> None:
    """Fill a function's cache, by calling it while its code is a stub that gives these results."""
    function, results = cached.__wrapped__, iter([result for _, _, result in calls])
    code, stub = function.__code__, _hand_out.__code__
    constants = tuple(results if each == "results" else each for each in stub.co_consts)
    function.__code__ = stub.replace(co_consts=constants, co_freevars=code.co_freevars)
    try:
        cached.cache_clear()
        for arguments, keywords, _ in calls:
            cached(*arguments, **keywords)
    finally:
        function.__code__ = code


def cache_filler(calls: list[CachedCall]) -> Callable[[Any], None]:
    return lambda cached: fill_cache(cached, calls) if calls else None


def _hand_out(*arguments: object, **keywords: object) -> Any:
    return "results".__next__()  # type: ignore[attr-defined]


def fill_cached_function(cached: Any, state: tuple[dict[str, Any], list[CachedCall]]) -> None:
    vars(cached).update(state[0])
    fill_cache(cached, state[1])
