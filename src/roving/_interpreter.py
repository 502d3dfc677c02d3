"""Start another Python on this machine with this very copy of Roving."""

import os

HOME = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))

# The folder is on the path only briefly, where it could shadow other modules.
_ENTRY = """\
import sys; sys.path.insert(0, sys.argv[1]); import roving; del sys.path[0]; \
from {module} import main; main(*sys.argv[2:])"""


def python_command(python: str, flags: list[str], module: str, home: str = HOME) -> list[str]:
    """Return a command that calls `main` of one of Roving's modules, with any further arguments."""
    return [python, *flags, "-P", "-c", _ENTRY.format(module=module), home]
