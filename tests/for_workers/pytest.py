"""What a worker gets for `import pytest`, which would otherwise be half of its start-up.

A worker imports a test's module only for its functions, so marks and fixtures mean nothing to it.
Any other name comes from the real pytest.
"""

import importlib
import os
import sys


class _Decorator:
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return self

    def __call__(self, *arguments, **_):
        return arguments[0] if len(arguments) == 1 and callable(arguments[0]) else self


fixture = mark = param = _Decorator()


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)
    if (folder := os.path.dirname(__file__)) in sys.path:
        sys.path.remove(folder)
        del sys.modules["pytest"]
    return getattr(importlib.import_module("pytest"), name)
