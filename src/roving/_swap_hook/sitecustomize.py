"""Python imports this at start-up under `roving run --swap`, which puts its folder on the path."""

import contextlib
import importlib
import os
import sys


def _start() -> None:
    folder = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if entry != folder]
    sys.path.insert(0, os.path.dirname(os.path.dirname(folder)))
    try:
        importlib.import_module("roving")  # the very copy that `roving run` is
    finally:
        del sys.path[0]
    importlib.import_module("roving._swap").install()

    # This file hides the site's own, if there is one.
    this = sys.modules.pop(__name__)
    with contextlib.suppress(ImportError):
        importlib.import_module(__name__)
    sys.modules.setdefault(__name__, this)


_start()
