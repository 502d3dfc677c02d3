"""Builds the programs that run in a job where Roving is not installed.

A *program* is one of Roving's modules that has a function `main`. It is shipped as one ASCII
script, which holds that module and each module of Roving's that it imports at its top level. An
import inside a function is not followed. All of these modules use the standard library alone, and
run on Python 3.8.

A script can be a file, come on standard input, or be the argument of `python -c`. Anyone on a
machine can read the last, so a program that is given a secret travels in one of the other two ways.
"""

import base64
import functools
import re
import zlib
from collections.abc import Iterator
from importlib import resources
from importlib.resources.abc import Traversable

# Threads build programs at once, and Python 3.11's `ast.parse` can fail when two call it.
_IMPORT = re.compile(r"^from (roving\b[\w.]*) import (\([^)]*\)|[\w, ]+)", re.MULTILINE)
# The modules leave `sys.modules` again, since the bootstrap goes on to import the real package.
_LOADER = """\
import sys
def load(sources):
    others = {name: sys.modules[name] for name in sources if name in sys.modules}
    for name, source in sources.items():
        sys.modules[name] = module = type(sys)(name)
        exec(compile(source, name, "exec"), vars(module))
    for name in sources:
        del sys.modules[name]
    sys.modules.update(others)
    return module.main
"""


def script(module: str, *arguments: object) -> str:
    """Return a script that calls the module's `main`.

    It passes `arguments`, which must be literals, and then those of its own command line.
    """
    return f"{definition(module)}arguments = {arguments!a}\nmain(*arguments, *sys.argv[1:])\n"


def command(python: str, module: str, *arguments: object) -> list[str]:
    """Return a command that calls the module's `main` with `arguments`, as strings."""
    return [python, "-I", "-c", _packed_script(module), *map(str, arguments)]


def one_line(source: str) -> str:
    """Compress a script into a line with no single quote, which any login shell passes on whole."""
    packed = base64.b64encode(zlib.compress(source.encode())).decode()
    return f'import base64,zlib;exec(zlib.decompress(base64.b64decode("{packed}")))'


@functools.cache
def definition(module: str) -> str:
    """Return the start of a script: it defines the module's `main`, and does not call it."""
    sources: dict[str, str] = {}
    _collect(module, sources)
    # The text has a line of its own, or a traceback would show all of it.
    return f"{_LOADER}sources = {sources!a}\nmain = load(sources)\ndel sources\n"


def source_of(module: str) -> str:
    """Return the text of one of Roving's modules."""
    return _file_of(module).read_text(encoding="utf-8")


@functools.cache
def _packed_script(module: str) -> str:
    return one_line(script(module))


def _collect(module: str, sources: dict[str, str]) -> None:
    """Add a module to `sources`, after those that it imports. Its packages are left empty."""
    if module in sources:
        return
    parts = module.split(".")
    for length in range(1, len(parts)):
        sources.setdefault(".".join(parts[:length]), "")
    source = source_of(module)
    for imported in _imports(source):
        _collect(imported, sources)
    sources[module] = source


def _imports(source: str) -> Iterator[str]:
    """Yield the modules of Roving's that `source` names in its top-level `from` statements."""
    for module, names in _IMPORT.findall(source):
        if _file_of(module).is_file():
            yield module
        else:
            yield from (f"{module}.{name}" for name in re.findall(r"(\w+)(?: as \w+)?", names))


def _file_of(module: str) -> Traversable:
    """Locate a module's source, which may be in the zip that this copy of Roving was shipped as."""
    return resources.files("roving").joinpath("/".join(module.split(".")[1:]) + ".py")
