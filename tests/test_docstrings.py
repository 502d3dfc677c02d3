"""Every public name that Roving defines, and each of its public methods, has a docstring."""

import importlib
import inspect
import pkgutil

import pytest

import roving

pytestmark = pytest.mark.pure


def public_modules(package):
    yield package.__name__
    for found in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
        if found.name.rpartition(".")[2].startswith("_"):
            continue
        if found.ispkg:
            yield from public_modules(importlib.import_module(found.name))
        else:
            yield found.name


def is_ours(value):
    return (getattr(value, "__module__", None) or "").partition(".")[0] == "roving"


def has_docstring(value):
    """`inspect.getdoc` would accept a base's, and a dataclass is given its signature as one."""
    text = (value.__doc__ or "").strip()
    return bool(text) and not text.startswith(f"{value.__name__}(")


def function_of(attribute):
    """The function behind a class's attribute, or None if that is data."""
    for wrapped in ("fget", "__func__", "func"):
        if inspect.isfunction(function := getattr(attribute, wrapped, None)):
            return function
    return attribute if inspect.isfunction(attribute) else None


def is_documented_method(kind, method):
    """An override needs no docstring if the method of Roving's that it implements has one."""
    versions = [function_of(vars(base).get(method)) for base in kind.__mro__]
    return any(is_ours(function) and has_docstring(function) for function in versions)


def undocumented(name, value):
    if not (inspect.isclass(value) or inspect.isroutine(value)) or not is_ours(value):
        return
    if not has_docstring(value):
        yield name
    if inspect.isclass(value):
        for method, attribute in inspect.getmembers_static(value):
            is_public = not method.startswith("_") and is_ours(function_of(attribute))
            if is_public and not is_documented_method(value, method):
                yield f"{name}.{method}"


@pytest.mark.parametrize("module_name", list(public_modules(roving)))
def test_every_public_name_has_a_docstring(module_name):
    module = importlib.import_module(module_name)
    assert module.__doc__
    missing = [
        lacking for name in module.__all__ for lacking in undocumented(name, getattr(module, name))
    ]
    assert missing == []


def test_every_context_has_docstrings():
    for method in roving.get_all_start_methods():
        assert list(undocumented(method, type(roving.get_context(method)))) == []


def test_the_check_finds_what_is_missing():
    class Sample(dict):
        __module__ = "roving.sample"

        def bare(self): ...

        bare.__module__ = __module__

    assert list(undocumented("Sample", Sample)) == ["Sample", "Sample.bare"]
