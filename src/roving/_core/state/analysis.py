"""Static analysis of the user's code: which globals a function uses, and what statements do.

There are four parts. The first reads functions' bytecode, and the second has helpers for syntax
trees. The third finds the statements that would make a global again, for `rebuild`. The last finds
what the script has done to libraries, which a worker must repeat.
"""

from __future__ import annotations

import ast
import copy
import dis
import functools
import itertools
import math
import re
import sys
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from roving._core.state import project
from roving._core.wire.by_value import (
    MAIN_NAMES,
    MainScript,
    bound_names,
    is_guard,
    outside_functions,
    parse,
)

Position = tuple[int, int]

_CO_OPTIMIZED = 1  # Importing it from `inspect` would slow the start of every pool.
_DYNAMIC_BUILTINS = {"globals", "eval", "exec"}
_DYNAMIC_ATTRIBUTES = {"modules", "__globals__", "f_globals", "__main__", "get_type_hints"}
_CONFIGURES = re.compile(
    r"(?i)set(?!$|p$|up|_pass)|use($|_)|register|enable|disable|filter|simplefilter|(monkey_)?patch_|monkey_patch"
    r"|switch_|add_(type|\w*constructor|\w*representer)|field_size_limit|tzset|pandas$"
    r"|(add|remove|configure)$"  # loguru's and structlog's
)
_DRIVER_ONLY = re.compile(r"(?i)seed|rng_state|start_method|\.cuda\.")
_HOLDS_SETTINGS = {"config", "options", "rcParams", "settings", "path"}
# Their calls act on the world or on this process alone, or their state travels in another way.
_NOT_CONFIGURED = {
    "atexit", "faulthandler", "logging", "mlflow", "multiprocessing", "os", "random", "roving",
    "signal", "sys", "wandb",
}  # fmt: skip
_OUTPUTS = re.compile(
    r"execute|commit|write|send|insert|delete|drop|put|post|publish|log|save|flush|print|to_|dump"
)
_TRUNCATING_MODE = re.compile(r"[wx][bt+]*(:\w+)?")
_GENERATORS = {"default_rng", "Random", "RandomState"}
_SEEDING = {"seed", "setstate", "set_state", "bit_generator"}
_DEFINITIONS = ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef


# Functions, from their bytecode.


class Usage(NamedTuple):
    """The globals that some code reads and writes, and the attribute names that it uses."""

    reads: frozenset[str]
    writes: frozenset[str]
    attributes: frozenset[str]
    is_dynamic: bool
    """Whether the code may reach any global, by a name that it computes."""


@functools.lru_cache(4096)
def usage(code: types.CodeType, functions: bool = True) -> Usage:
    """Find the globals that `code` uses. Without `functions`, skip the bodies of its functions."""
    reads, writes, attributes = set(), set(), set()
    for each in _code_within(code, functions):
        attributes |= set(each.co_names)
        texts = " ".join(constant for constant in each.co_consts if type(constant) is str)
        reads.update(re.findall(r"@(\w+)", texts))  # as in pandas' `query`
        for operation, index in _instructions(each):
            if operation == "LOAD_GLOBAL":
                reads.add(each.co_names[index >> 1])  # The lowest bit is a flag.
            elif operation in ("LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"):
                reads.add(each.co_names[index])
            elif operation in ("STORE_GLOBAL", "DELETE_GLOBAL"):
                writes.add(each.co_names[index])
    is_dynamic = bool(reads & _DYNAMIC_BUILTINS or attributes & _DYNAMIC_ATTRIBUTES)
    return Usage(frozenset(reads), frozenset(writes), frozenset(attributes), is_dynamic)


def _instructions(code: types.CodeType) -> Iterator[tuple[str, int]]:
    """Yield each operation's name and argument, ten times as fast as `dis.get_instructions`."""
    extended = 0
    for operation, low in zip(code.co_code[::2], code.co_code[1::2], strict=True):
        if operation:  # Zero marks an inline cache.
            yield dis.opname[operation], extended | low
            extended = (extended | low) << 8 if operation == dis.EXTENDED_ARG else 0


def _code_within(code: types.CodeType, functions: bool) -> Iterator[types.CodeType]:
    yield code
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            is_function = inner.co_flags & _CO_OPTIMIZED and inner.co_name[0] != "<"
            if functions or not is_function:
                yield from _code_within(inner, functions)


def submodules(package: str, attributes: frozenset[str]) -> Iterator[str]:
    """Yield the submodules that these attributes may reach, as `xml.dom.minidom` through `xml`."""
    for name in attributes:
        if (below := f"{package}.{name}") in sys.modules:
            yield below
            yield from submodules(below, attributes - {name})


# A module's statements, from its source.


@functools.lru_cache(4)
def _nodes(source: str) -> list[ast.AST]:
    return [*ast.walk(parse(source))]


def _position(statement: ast.stmt) -> Position:
    return statement.lineno, statement.col_offset


def _blocks(statement: ast.AST) -> list[list[Any]]:
    """The lists of statements directly within a compound statement."""
    if isinstance(statement, _DEFINITIONS):
        return []
    clauses = [*getattr(statement, "handlers", ()), *getattr(statement, "cases", ())]
    own = [getattr(statement, field, None) for field in ("body", "orelse", "finalbody")]
    return [*filter(None, own), *(clause.body for clause in clauses)]


def _simple(
    body: list[ast.stmt],
    enter: Callable[[ast.stmt], bool],
    is_whole: Callable[[ast.stmt], bool] = lambda statement: False,
) -> Iterator[ast.stmt]:
    """Yield the simple statements and definitions in `body`, and in blocks that `enter` allows."""
    for statement in body:
        if is_whole(statement) or not (blocks := _blocks(statement)):
            yield statement
        elif enter(statement):
            for block in blocks:
                yield from _simple(block, enter, is_whole)


def _outside_guard(source: str) -> Iterator[ast.stmt]:
    return _simple(parse(source).body, lambda statement: not is_guard(statement))


@functools.lru_cache(256)
def compile_only(script: MainScript, positions: frozenset[Position]) -> types.CodeType:
    """Compile only the statements at `positions`, each within its own conditions and loops."""

    def prune(body: list[ast.stmt]) -> list[ast.stmt]:
        kept = []
        for statement in body:
            inside = [each for each in ast.walk(statement) if isinstance(each, ast.stmt)]
            if _position(statement) in positions or _is_future_import(statement):
                kept.append(statement)
            elif positions.isdisjoint(map(_position, inside)):
                continue
            elif isinstance(statement, _DEFINITIONS):
                kept += prune(statement.body)
            else:
                kept.append(statement := copy.deepcopy(statement))
                for block in _blocks(statement):
                    block[:] = prune(block) or [ast.copy_location(ast.Pass(), statement)]
        return kept

    module = ast.Module(prune(parse(script.source).body), [])
    return compile(module, script.path, "exec", dont_inherit=True)


def _is_future_import(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.ImportFrom) and statement.module == "__future__"


def _dotted(node: ast.AST) -> list[str]:
    """Return ["a", "b", "c"] for `a.b().c[0]`, or [] if the node does not begin with a name."""
    if isinstance(node, ast.Name):
        return [node.id]
    if isinstance(node, ast.Attribute):
        return (above := _dotted(node.value)) and [*above, node.attr]
    if isinstance(node, ast.Call | ast.Subscript):
        return _dotted(node.func if isinstance(node, ast.Call) else node.value)
    return []


def _assignments(statement: ast.AST) -> Iterator[tuple[ast.expr, ast.expr | None]]:
    """Yield each target that a statement assigns, with its value where the source shows that."""
    if isinstance(statement, ast.AugAssign | ast.AnnAssign):
        yield statement.target, statement.value
    if not isinstance(statement, ast.Assign):
        return
    value = statement.value
    for target in statement.targets:
        if isinstance(target, ast.Tuple):
            yield from itertools.zip_longest(target.elts, getattr(value, "elts", ()))
        else:
            yield target, value


def _targets(statement: ast.AST) -> list[ast.expr]:
    return [target for target, _ in _assignments(statement) if target]


def _changed_by(statement: ast.stmt) -> Iterator[list[str]]:
    """Yield the dotted names that a statement calls for their effect, or assigns a part of."""
    if isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call):
        yield _dotted(statement.value)
    for target in _targets(statement):
        if not isinstance(target, ast.Name):
            yield _dotted(target)


@functools.lru_cache(4)
def only_called(source: str) -> frozenset[str]:
    """Find the script's functions that it never passes around, and so cannot send to a worker."""
    nodes = _nodes(source)
    functions = [each for each in parse(source).body if isinstance(each, ast.FunctionDef)]
    # A lambda or a nested function may be sent later, and would need what it calls.
    lambdas = {id(n) for each in nodes if isinstance(each, ast.Lambda) for n in ast.walk(each)}
    direct = (node for each in (parse(source), *functions) for node in outside_functions(each))
    called = {id(node.func) for node in direct if isinstance(node, ast.Call)} - lambdas
    names = [node for node in nodes if isinstance(node, ast.Name)]
    attributes = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    dynamic = {*_DYNAMIC_BUILTINS, "locals", "vars", "getattr"}
    if attributes & _DYNAMIC_ATTRIBUTES or any(node.id in dynamic for node in names):
        return frozenset()
    texts = " ".join(str(node.value) for node in nodes if isinstance(node, ast.Constant))
    passed = {
        *re.findall(r"__main__[:.](\w+)", texts),
        *(n.id for n in names if id(n) not in called),
    }
    return frozenset(each.name for each in functions if not each.decorator_list) - passed


# Rebuilding what cannot travel.


@functools.lru_cache(256)
def rebuilding_code(script: MainScript, name: str) -> types.CodeType | None:
    """Compile the statements that make one of the script's globals, if they are safe to repeat."""
    if name in (script.guarded_names or ()):
        return None
    chosen: list[ast.stmt] = []
    parts: set[str] = set()  # names for its parts, as `floor = library.floor` gives
    for statement in _steps_using(parse(script.source).body, name):
        is_made = name in bound_names(statement) or name in _imported_names(statement)
        is_part_set = any(parts & {*_dotted(each)[:-1][:1]} for each in _targets(statement))
        if is_made or is_part_set or _prepares(statement, name):
            chosen.append(statement)
            parts |= bound_names(statement)
    if not script.is_guarded:
        # With no guard, statements are the program's work, so only a lone definition may run.
        makers = [each for each in chosen if name in bound_names(each)]
        chosen = makers if len(makers) == 1 and isinstance(makers[0], _DEFINITIONS) else []
    if not chosen or any(map(_truncates, chosen)):
        return None
    return compile_only(script, frozenset(map(_position, chosen)))


def _steps_using(body: list[ast.stmt], name: str) -> Iterator[ast.stmt]:
    """Yield the statements outside the guard. A loop over parts of `name` counts as one."""

    def is_loop_over(statement: ast.stmt) -> bool:
        return isinstance(statement, ast.For) and name in _names_in(statement.iter)

    return (
        statement
        for statement in _simple(body, lambda each: not is_guard(each), is_loop_over)
        if not isinstance(statement, _DEFINITIONS) or statement.name == name
    )


def _names_in(node: ast.AST) -> set[str]:
    return {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}


def _prepares(statement: ast.stmt, name: str) -> bool:
    """Whether a statement may change this global, other than by writing through it."""
    called = [_dotted(node)[-1:] for node in ast.walk(statement) if isinstance(node, ast.Call)]
    is_output = any(_OUTPUTS.match(function) for (function,) in filter(None, called))
    is_setting = "pragma" in ast.unparse(statement).lower()
    return name in _names_in(statement) and (is_setting or not is_output)


def _imported_names(statement: ast.stmt) -> list[str]:
    if not isinstance(statement, ast.Import | ast.ImportFrom):
        return []
    return [alias.asname or alias.name.partition(".")[0] for alias in statement.names]


def _truncates(statement: ast.stmt) -> bool:
    """Whether a statement seems to open a file for writing, which would destroy its contents."""
    nodes = [] if isinstance(statement, _DEFINITIONS) else ast.walk(statement)
    calls = [node for node in nodes if isinstance(node, ast.Call)]
    arguments = [each for call in calls for each in (*call.args, *(k.value for k in call.keywords))]
    constants = [each.value for each in arguments if isinstance(each, ast.Constant)]
    return any(isinstance(each, str) and _TRUNCATING_MODE.fullmatch(each) for each in constants)


def _functions(source: str) -> Iterator[ast.AST]:
    functions = ast.FunctionDef, ast.AsyncFunctionDef
    return (node for node in _nodes(source) if isinstance(node, functions))


def is_rebound(source: str, name: str) -> bool:
    """Whether a function assigns this global."""
    return any(
        isinstance(node, ast.Global) and name in node.names and name in _assigned_in(function)
        for function in _functions(source)
        for node in outside_functions(function)
    )


def _assigned_in(function: ast.AST) -> set[str]:
    return set().union(*map(bound_names, ast.iter_child_nodes(function)))


def assigns_attribute(source: str, owner: str, name: str) -> bool:
    """Whether the source has `owner.name = ...`."""
    return any(path[-2:] == [owner, name] for path in _assigned_attributes(source))


def is_made_on_demand(source: str, name: str) -> bool:
    """Whether a function looks at this global or attribute, and fills it if it finds it empty."""
    for function in _functions(source):
        nodes = [*outside_functions(function)]
        parameters = {node.arg for node in nodes if isinstance(node, ast.arg)} - {"self", "cls"}
        reads = [n for n in nodes if isinstance(getattr(n, "ctx", None), ast.Load)]
        first = min((n.lineno for n in reads if name in _dotted(n)), default=math.inf)  # type: ignore[attr-defined]
        for branch in nodes:
            if isinstance(branch, ast.If | ast.ExceptHandler) and first <= branch.lineno:
                pairs = (pair for node in ast.walk(branch) for pair in _assignments(node))
                for target, value in pairs:
                    # A worker's call may have other arguments, unless they are the key.
                    is_keyed = isinstance(target, ast.Subscript)
                    if target and name in _dotted(target):
                        return is_keyed or not value or _names_in(value).isdisjoint(parameters)
    return False


def _seeds_a_parameter(function: ast.AST) -> bool:
    parameters = {node.arg for node in ast.walk(function) if isinstance(node, ast.arg)}
    calls = (_dotted(node) for node in ast.walk(function) if isinstance(node, ast.Call))
    return any(len(path) == 2 and path[0] in parameters and path[1] == "seed" for path in calls)


def is_unseeded(source: str, name: str) -> bool:
    """Whether this global is a random generator that is made with no seed, and never given one."""
    assignments = (each for statement in _outside_guard(source) for each in _assignments(statement))
    values = [value for target, value in assignments if _dotted(target) == [name]]
    paths = map(_dotted, _nodes(source))
    is_seeded = any(name in path and not _SEEDING.isdisjoint(path) for path in paths)
    is_seeded |= any(map(_seeds_a_parameter, _functions(source)))
    are_unseeded = [
        isinstance(value, ast.Call)
        and not (value.args or value.keywords)
        and not _GENERATORS.isdisjoint(_dotted(value)[-1:])
        for value in values
    ]
    return bool(values) and all(are_unseeded) and not is_seeded and not is_rebound(source, name)


@functools.lru_cache(4)
def decorators(source: str) -> dict[str, list[list[str]]]:
    """The decorators of each function and class that is defined outside the guard."""
    definitions = (each for each in _outside_guard(source) if isinstance(each, _DEFINITIONS))
    return {each.name: [*filter(None, map(_dotted, each.decorator_list))] for each in definitions}


@functools.lru_cache(4)
def read_by_definitions(script: MainScript) -> frozenset[str]:
    """The globals that the functions and classes outside the guard read."""
    definitions = (each for each in _outside_guard(script.source) if isinstance(each, _DEFINITIONS))
    return frozenset(
        node.id for each in definitions for node in ast.walk(each) if isinstance(node, ast.Name)
    )


# What the script has done to libraries.


def library_of(value: Any) -> str | None:
    """The installed or standard module that `value` is, or comes from."""
    if isinstance(value, types.ModuleType):
        name: Any = value.__name__
    elif isinstance(value, types.FunctionType | types.BuiltinFunctionType | type):
        name = value.__module__
    else:
        name = (home_of_instance(value) or [None])[0]
    return name if name and name in sys.modules and not project.is_own(name) else None


def home_of_instance(value: Any) -> tuple[str, str] | None:
    """The library's module and name for one of its own objects, such as `random`'s generator."""
    return instances_at_home(type(value)).get(id(value))


def instances_at_home(kind: type) -> dict[int, tuple[str, str]]:
    """Map the ids of a library's own instances of `kind` to their modules and names.

    They are looked for in the class's module and in the packages above it.
    """
    name = kind.__module__
    found: dict[int, tuple[str, str]] = {}
    while isinstance(name, str) and name not in ("", "builtins") and not project.is_own(name):
        attributes = project.own_attributes(sys.modules.get(name)).copy().items()
        found |= {id(each): (name, key) for key, each in attributes if type(each) is kind}
        name = name.rpartition(".")[0]
    return found


def imports(script: MainScript) -> Iterator[str]:
    """Yield the modules that a worker imports at once, in case importing them registers something.

    These are all the imports outside a main guard. Elsewhere they are only the project's modules,
    and those that the script never uses by name.
    """
    outside = {*_outside_guard(script.source)} if script.is_guarded else set()
    for statement in _simple(parse(script.source).body, lambda statement: True):
        if isinstance(statement, ast.Import | ast.ImportFrom):
            for alias, bound in zip(statement.names, _imported_names(statement), strict=True):
                for name in _modules_named(statement, alias, script.package):
                    is_unused = bound not in _names_read(script.source) and bound != "*"
                    if statement in outside or is_unused or project.is_own(name):
                        yield name


def _modules_named(statement: ast.stmt, alias: ast.alias, package: str | None) -> list[str]:
    names = [alias.name]
    if isinstance(statement, ast.ImportFrom):
        above = (package or "").rsplit(".", statement.level - 1)[0] if statement.level else ""
        module = ".".join(filter(None, (above, statement.module)))
        names = [module, f"{module}.{alias.name}"]
    specs = {name: getattr(sys.modules.get(name), "__spec__", None) for name in names}
    return [name for name, spec in specs.items() if spec and not _is_being_imported(spec)]


def _is_being_imported(spec: Any) -> bool:
    return bool(getattr(spec, "_initializing", False))


@functools.lru_cache(4)
def _names_read(source: str) -> frozenset[str]:
    return frozenset(node.id for node in _nodes(source) if isinstance(node, ast.Name))


def patched_attributes(module: types.ModuleType) -> Iterator[tuple[str, str]]:
    """Yield the library and the dotted path of each library attribute that `module` assigns."""
    source = project.source_of(module.__name__)
    # Parsing every module of a large project would take seconds.
    roots = (vars(module).get(root) for root in _assigned_roots(source))
    if module.__name__ not in MAIN_NAMES and not any(map(library_of, roots)):
        return
    for root, *path in _assigned_attributes(source):
        value = vars(module).get(root)
        if (library := library_of(value)) and library.partition(".")[0] not in ("sys", "roving"):
            if isinstance(value, types.FunctionType | type):
                path.insert(0, value.__qualname__)
            elif not isinstance(value, types.ModuleType) and (home := home_of_instance(value)):
                path.insert(0, home[1])
            yield library, ".".join(path)


@functools.cache
def _assigned_roots(source: str) -> set[str]:
    """A quick guess at each `a` for which the source has `a.b = ...`."""
    return {*re.findall(r"(?<![\w.])(\w+)\.[\w.]+\s*[-+*/|]?=(?!=)", source)}


@functools.cache
def _assigned_attributes(source: str) -> list[list[str]]:
    statements = (node for node in _nodes(source) if isinstance(node, ast.stmt))
    targets = (target for statement in statements for target in _targets(statement))
    return [
        _dotted(target)
        for target in targets
        if isinstance(target, ast.Attribute) and re.fullmatch(r"[\w.]+", ast.unparse(target))
    ]


def settings(script: MainScript, main: dict[str, Any]) -> Iterator[tuple[str, Position]]:
    """Yield the statements that have run and that configure a library, like `cv2.setNumThreads(0)`.

    That state lives in the library, where no snapshot sees it, so a worker runs them again.
    """
    reached = _lines_reached(main)
    for statement, root, function, caller in _candidates(script.source):
        line = reached.get(function, math.inf if caller < reached["<module>"] else 0)
        library = library_of(main.get(root)) if (statement.end_lineno or 0) < line else None
        if library and library.partition(".")[0] not in _NOT_CONFIGURED:
            yield library, _position(statement)


@functools.lru_cache(4)
def _candidates(source: str) -> list[tuple[ast.stmt, str, str, float]]:
    """Find the statements that look as if they configure something.

    Each comes with the name that it begins with, its function, and the first line that calls that.
    """
    tree, found = parse(source), []
    top = [*_simple(tree.body, lambda each: isinstance(each, ast.If | ast.Try | ast.For))]
    for statement in top:
        if root := _configured_by(statement):
            found.append((statement, root, "<module>", math.inf))
        if isinstance(statement, ast.FunctionDef) and any(_within(statement.body, set())):
            calls = (each for each in tree.body if [statement.name] in _changed_by(each))
            caller = min((call.lineno for call in calls), default=math.inf)
            arguments = (n.arg for n in ast.walk(statement.args) if isinstance(n, ast.arg))
            own = {*arguments, *_assigned_in(statement)}
            found += ((*each, statement.name, caller) for each in _within(statement.body, own))
    return found


def _within(body: list[ast.stmt], own: set[str]) -> Iterator[tuple[ast.stmt, str]]:
    """A function's statements that configure, and that depend on none of its `own` variables."""
    for statement in body:
        if isinstance(statement, ast.For) and own.isdisjoint(_names_in(statement.iter)):
            yield from _within(statement.body, own - _names_in(statement.target))
        elif isinstance(statement, ast.If) and own.isdisjoint(_names_in(statement.test)):
            yield from _within([*statement.body, *statement.orelse], own)
        elif (root := _configured_by(statement)) and own.isdisjoint(_names_in(statement)):
            yield statement, root


def _configured_by(statement: ast.stmt) -> str | None:
    """Return the name of what a statement seems to configure, or None."""
    for path in _changed_by(statement):
        is_call = isinstance(statement, ast.Expr)
        if not path or _DRIVER_ONLY.search(".".join(path)) or _truncates(statement):
            continue
        if not _HOLDS_SETTINGS.isdisjoint(path[1:] if is_call else path):
            return path[0]
        if is_call and _CONFIGURES.match(path[-1]):
            return path[0]
    return None


def registered(source: str, main: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """Yield a library and a definition for each decorator that has "register" in its name."""
    for name, paths in decorators(source).items():
        if name not in main:
            continue
        for path in paths:
            if "register" in ".".join(path) and (library := library_of(main.get(path[0]))):
                yield library, name


def _lines_reached(main: dict[str, Any]) -> dict[str, float]:
    """The line that the script, and each of its functions that is running, has come to."""
    reached: dict[str, float] = {"<module>": math.inf}
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    while frame:
        if frame.f_globals is main:
            reached[frame.f_code.co_qualname] = frame.f_lineno
        frame = frame.f_back
    return reached
