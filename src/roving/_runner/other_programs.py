"""Which files a command may hand to programs other than Python.

Hooks can show Python a file's frozen copy, or copy a file before Python writes it. Any other
program needs the real thing in place before it starts. This tells which, from the names in the
command and in its scripts. A name too many only costs a copy.
"""

from __future__ import annotations

import ast
import contextlib
import fnmatch
import functools
import os
import re
import shutil
from collections.abc import Iterable, Iterator, Sequence

from roving._runner import frozen
from roving._runner.paths import text_of

_PYTHON = re.compile(r"(^|[\s/])(python[\d.]*|torchrun|accelerate|deepspeed|roving)(\s|$)|\.py\b")
_WITHOUT_HOOKS = re.compile(r"python[\d.]*['\", ]+(-\w+['\", ]+)*-[A-Za-z]*[IES]")
_LEAVES_PYTHON = re.compile(r"subprocess|os\.(system|popen|spawn|exec)|ctypes")
_STARTS_A_PROGRAM = {"system", "popen", "Popen", "run", "call", "check_call", "check_output"}
_RUN_BY_BASH = re.compile(r"^bash +[^-\s]\S*")
_BUILDS = {
    "make", "cmake", "ninja", "cc", "gcc", "g++", "clang", "nvcc", "gfortran", "cargo", "protoc",
}  # fmt: skip
_COMPRESSES = re.compile(r"(g|b)(un)?zip2?\s|(un)?xz\s")
_WALKS_HERE = re.compile(r"(find|tar|zip|rsync|grep|cp)\s(.*\s)?\./?(\s|$)")
_BETWEEN_COMMANDS = re.compile(r"[\n;|&<`]|\$\(|(?=>)")
_ASSIGNMENT = re.compile(r"(?:export +)?(\w+)=(\S*)")
_VARIABLE = re.compile(r"\$\{?(\w+)")
_OPENS_NO_FILE = re.compile(r"#|(echo|printf|cd|mkdir|if \[+|\[+|test)\s")
_WORD = re.compile(r"[\w.+-]+")
_WILDCARD = re.compile(r"[\w./+-]*\*[\w./*+-]*")


class OtherPrograms:
    """The programs other than Python that a run's commands start. Scripts are read lazily."""

    def __init__(self, code: frozen.FrozenCode, commands: Sequence[Sequence[str]]) -> None:
        self._code, self._commands = code, commands

    def names(self, path: str) -> bool:
        """Whether one of them is given the last part of this path."""
        return path in self._names

    def compresses(self, path: str) -> bool:
        """Whether this file is given to `gzip` or its like, which refuse a link."""
        return path in self._compressed

    def may_enter(self, folder: str) -> bool:
        """Whether one of them may list this folder, or write in it."""
        if not self._has_python or any(map(_WALKS_HERE.match, self._other_lines)):
            return True
        return any(map(self.names, folder.split("/")))

    def may_read(self, path: str) -> bool:
        """Whether one of them may read this file of the code, where no hook can stand in for it."""
        if path.endswith(".py"):
            return any(map(_WITHOUT_HOOKS.search, self._lines))
        if frozen.is_settings(path):
            return not self._has_python or path in self._read
        if not self._has_python or (frozen.is_source(path) and self._names.words & _BUILDS):
            return True
        return path in self._run

    @functools.cached_property
    def _read(self) -> _Names:
        return _Names(line for line in self._other_lines if not line.startswith(">"))

    @functools.cached_property
    def _run(self) -> _Names:
        """The names that may be run or loaded, but for a script that Bash runs: it has hooks."""
        lines = (_RUN_BY_BASH.sub("", line) for line in self._lines)
        return _Names([*lines, *(text for tree in self._modules for text in _strings(tree))])

    @functools.cached_property
    def _has_python(self) -> bool:
        return any(map(_PYTHON.search, self._lines))

    @functools.cached_property
    def _other_lines(self) -> list[str]:
        return [line for line in self._lines if not _PYTHON.search(line)]

    @functools.cached_property
    def _names(self) -> _Names:
        return _Names(self._other_lines)

    @functools.cached_property
    def _compressed(self) -> _Names:
        return _Names(filter(_COMPRESSES.match, self._other_lines))

    @functools.cached_property
    def _modules(self) -> list[ast.AST]:
        """The modules that start programs or load compiled libraries."""
        trees: list[ast.AST] = []
        for path in self._code.copies:
            is_module = path.endswith(".py") and os.path.basename(path) != "setup.py"
            if is_module and _LEAVES_PYTHON.search(text := text_of(path)):
                with contextlib.suppress(SyntaxError, ValueError, RecursionError):
                    trees.append(ast.parse(text.lstrip("\ufeff")))
        return trees

    @functools.cached_property
    def _lines(self) -> list[str]:
        """List the simple commands: the run's own, those its modules start, and its scripts'."""
        lines: list[str] = []
        for command in self._commands:
            whole = " ".join(command)
            lines += [f"python {whole}"] if _is_python(command[0]) else _simple_commands(whole)
        started = [line for tree in self._modules for line in _started_by(tree)]
        scripts = set(filter(frozen.is_script, self._code.copies))
        while True:
            if any(map(_PYTHON.search, lines)):
                lines, started = lines + started, []
            names = _Names(lines)
            if not (reached := {path for path in scripts if path in names}):
                return lines
            scripts -= reached
            lines += (line for path in sorted(reached) for line in _simple_commands(text_of(path)))


def _is_python(program: str) -> bool:
    """Whether it is an interpreter, or a package's command."""
    if _PYTHON.search(program):
        return True
    path = shutil.which(program)
    return bool(path and re.match(r"#!.*(\n'''exec'.*)?python", text_of(path, 512)))


def _simple_commands(script: str) -> Iterator[str]:
    """A script's commands and redirections, with its variables filled in."""
    values: dict[str, str] = {}
    for part in _BETWEEN_COMMANDS.split(script.replace("\\\n", " ")):
        line = _VARIABLE.sub(lambda found: f" {values.get(found[1], found[1])} ", part).strip()
        if assignment := _ASSIGNMENT.fullmatch(part.strip()):
            values[assignment[1]] = line.partition("=")[2]
        elif line and not _OPENS_NO_FILE.match(line):
            yield line


def _started_by(module: ast.AST) -> Iterator[str]:
    """The commands that a module starts, as far as its calls spell them out."""
    for call in (node for node in ast.walk(module) if isinstance(node, ast.Call)):
        if getattr(call.func, "attr", getattr(call.func, "id", "")) in _STARTS_A_PROGRAM:
            is_python = any(getattr(node, "attr", "") == "executable" for node in ast.walk(call))
            command = " ".join(_strings(call))
            yield from [f"python {command}"] if is_python else _simple_commands(command)


def _strings(code: ast.AST) -> Iterator[str]:
    """The string literals in some code, in their order, but for docstrings."""
    pending = [code]
    while pending:
        node = pending.pop()
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield node.value
        elif not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):
            pending += reversed([*ast.iter_child_nodes(node)])


class _Names:
    """The files that some lines name, by the last part of their paths or by a wildcard."""

    def __init__(self, lines: Iterable[str]) -> None:
        text = " ".join(lines)
        self.words = set(_WORD.findall(text))
        wildcards = (each.lstrip("./") for each in _WILDCARD.findall(text))
        self._wildcards = {f"*/{each}" for each in wildcards if re.search(r"\w", each)}

    def __contains__(self, path: str) -> bool:
        if self.words.issuperset(_WORD.findall(os.path.basename(path))):
            return True
        return any(fnmatch.fnmatch(f"/{path}", wildcard) for wildcard in self._wildcards)
