"""Reading JSON, TOML and YAML as people write them, and finding the line of any key in them."""

import functools
import itertools
import json
import re
import tomllib
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import yaml

from roving._config.files import read_text
from roving._errors import UsageError

MOST_MEGABYTES = 1
SUFFIXES = {".json": "JSON", ".toml": "TOML", ".yaml": "YAML", ".yml": "YAML"}

_CURLY_QUOTES = "\u2018\u2019\u201c\u201d\u201e"
_JSON_STRING = r'"(?:\\.|[^"\\\n])*"'
_BEGINNINGS = {"JSON": r"\{|/[/*]", "TOML": r"""[\w."'-]+[ \t]*=""", "YAML": r"---|[^\s\[]+:\s"}
_CAUSES = {
    f"[{_CURLY_QUOTES}]": "Replace its curly quotes with straight ones.",
    "[\xa0\u200b\ufeff]": "It has an invisible character, such as a no-break space: type it again.",
    "^```": "Take out the Markdown fence.",
    "^(<<<<<<<|=======|>>>>>>>)": "Finish the merge that left it there.",
    r"\b(True|False|None)\b": 'Write true and false in small letters, and None as "none".',
}
_MOST_VALUES = 500_000
_LINE_MARK = "__at_line_"
_TAG = "tag:yaml.org,2002:"

Keys = Sequence[str | int]
"""The path to a value, through tables and lists."""


class _Twice(Exception):
    """One table has a key more than once. The arguments are that key, and its line or 0."""


_SYNTAX_ERRORS = (_Twice, ValueError, yaml.YAMLError, RecursionError)


@dataclass(frozen=True)
class Document:
    """The text of a file, which can be parsed and can say where each key is."""

    path: str
    text: str
    kind: str
    keeps_spelling: bool = False
    """Whether `1e-3` is left as text, and in YAML every other value too."""
    holds_several: bool = False
    """Whether to parse to a list of documents, of which YAML can have many."""

    def parse(self) -> Any:
        """Return the content, or raise a `UsageError` that quotes the wrong line."""
        try:
            return self._parse(self.text)
        except _Twice as twice:
            key, line = twice.args
            place = self._place(line or self._line_of_repeat())
            raise UsageError(f"In {place}, one table has {key} twice. Keep one.") from None
        except _SYNTAX_ERRORS as error:
            raise UsageError(f"{self.path} is not valid {self.kind}: {self._why(error)}") from None

    def place_of(self, keys: Keys) -> str:
        """Name the file and, if it can be found, the line of a key in nested tables."""
        return self._place(self.line_of(keys))

    def _place(self, line: int | None) -> str:
        return f"{self.path}, line {line}" if line else self.path

    def line_of(self, keys: Keys) -> int | None:
        """Return a key's line, or None. A list's items have their own lines only in YAML."""
        with suppress(*_SYNTAX_ERRORS, LookupError, TypeError):
            if self.kind == "YAML":
                return int(self._nodes_at(keys)[0].start_mark.line) + 1
            found = [(0, self._with_lines)]
            for key in keys:  # TOML can open a table in several places.
                found = [pair for line, value in found for pair in _marked(value, key, line)]
            return min(line for line, _ in found if line)
        return None

    def spelling_of(self, keys: Keys) -> Any:
        """Return a value as `keeps_spelling` would have left it."""
        if self.kind == "YAML":
            return self._nodes_at(keys)[1].value
        return functools.reduce(lambda value, key: value[key], keys, self._spelled)

    @functools.cached_property
    def _spelled(self) -> Any:
        return replace(self, keeps_spelling=True).parse()

    @functools.cached_property
    def _with_lines(self) -> Any:
        """The content with each key renamed to hold its line, since the JSON and TOML parsers keep
        no positions.
        """
        mark = _marked_toml if self.kind == "TOML" else _marked_json
        return self._parse("\n".join(map(mark, self.text.split("\n"), itertools.count(1))))

    @functools.cached_property
    def _root(self) -> Any:
        nodes = list(yaml.compose_all(self.text, _Loader))
        return yaml.SequenceNode("", nodes) if self.holds_several else nodes[0]

    def _nodes_at(self, keys: Keys) -> tuple[Any, Any]:
        """Return the YAML nodes of the last key and of its value."""
        name = node = self._root
        for key in keys:
            if isinstance(node, yaml.MappingNode):
                if not hasattr(node, "by_key"):
                    _Loader("").flatten_mapping(node)
                    vars(node)["by_key"] = {pair[0].value: pair for pair in node.value}
                name, node = vars(node)["by_key"][key]
            else:
                name = node = node.value[key]
        return name, node

    def _line_of_repeat(self) -> int | None:
        """Find the line of a repeated key of JSON, by reading the text with its keys marked."""
        try:
            _ = self._with_lines
        except _SYNTAX_ERRORS as error:
            return error.args[1] if isinstance(error, _Twice) else None
        return None

    def _parse(self, text: str) -> Any:
        if self.kind != "YAML":
            content = self._parse_strict(text)
            return [content] if self.holds_several else content
        loader = _TextLoader if self.keeps_spelling else _Loader
        return list(yaml.load_all(text, loader)) if self.holds_several else yaml.load(text, loader)

    def _parse_strict(self, text: str) -> Any:
        number: Callable[[str], Any] = str if self.keeps_spelling else float
        if self.kind == "TOML":
            return tomllib.loads(text, parse_float=number)
        load = functools.partial(json.loads, parse_float=number, object_pairs_hook=_json_table)
        if self.kind == "JSON":
            return load(_strict_json(text))
        # Blank lines go in front of each, so that an error's line is the file's.
        return [load("\n" * n + line) for n, line in enumerate(text.split("\n")) if line.strip()]

    def _why(self, error: Exception) -> str:
        match error:
            case json.JSONDecodeError(msg=cause, lineno=line):
                pass
            case yaml.MarkedYAMLError(problem_mark=yaml.Mark(line=before)):
                cause, line = ", ".join(filter(None, (error.context, error.problem))), before + 1
            case yaml.reader.ReaderError(position=position):
                cause, line = error.reason, self.text.count("\n", 0, position) + 1
            case _ if found := re.fullmatch(r"(.*) \(at line (\d+), column \d+\)", str(error)):
                cause, line = found[1], int(found[2])
            case _:
                return f"{error}."
        lines = self.text.rstrip().split("\n")
        line = min(line, len(lines))
        if line > 1 and ":\xa0" in lines[line - 2]:  # YAML stumbles over this one a line late.
            line -= 1
        written = lines[line - 1]
        causes = _CAUSES | ({"\t": "Indent with spaces, not tabs."} if self.kind == "YAML" else {})
        advice = [advice for sign, advice in causes.items() if re.search(sign, written)]
        evidence = f"{cause.removesuffix(' at')}, at line {line}: {written.strip()[:80]!r}."
        return " ".join([evidence, *advice[:1]])


def read_table(path: str, advice: str) -> tuple[Document, dict[str, Any]]:
    """Read a TOML, YAML or JSON file that holds one table. Returns its document and that table.

    Args:
        path: The file, in UTF-8 or UTF-16.
        advice: A sentence for the error, which says what the table should hold.

    Raises:
        UsageError: The file cannot be read, is empty or has a mistake, whose line is quoted.
    """
    text = read_text(path, MOST_MEGABYTES)
    kind = None if "\0" in text else kind_of(path, text)
    document = Document(path, text, kind or "")
    table = document.parse() if kind and text.strip() else None
    if not (isinstance(table, dict) and table):
        found = "holds no table of TOML, YAML or JSON" if text.strip() else "is empty"
        raise UsageError(f"{path} {found}. {advice}")
    return document, table


def kind_of(path: str, text: str) -> str | None:
    """Tell JSON, TOML or YAML from how a file begins, or else from its name."""
    named = next((kind for end, kind in SUFFIXES.items() if path.lower().endswith(end)), None)
    start = re.sub(r"(?m)^[ \t]*#.*", "", text).lstrip()
    seen = next((kind for kind, sign in _BEGINNINGS.items() if re.match(sign, start)), None)
    if seen == "JSON" and named == "YAML":  # Which has braces too.
        return named
    return seen or named or ("TOML" if start.startswith("[") else None)


def _strict_json(text: str) -> str:
    """Blank out comments and trailing commas, leaving every line where it was."""
    for extra in (r"//.*|/\*[\s\S]*?\*/", r",(?=\s*[]}])"):
        text = re.sub(f"({_JSON_STRING})|{extra}", lambda m: m[1] or re.sub(".", " ", m[0]), text)
    return text


def _marked_json(line: str, number: int) -> str:
    def mark(found: re.Match[str]) -> str:
        return f'{found[1][:-1]}{_LINE_MARK}{number}":' if found[2] else found[0]

    return re.sub(rf"({_JSON_STRING})(\s*:)?", mark, line)


def _marked_toml(line: str, number: int) -> str:
    """Add the line's number to each key in it. In a header only the last key is marked, since the
    others may lead into a list.
    """

    def mark(found: re.Match[str]) -> str:
        key = found[1].rstrip("\"'")
        is_key = found[2] and (found[2].strip() != "]" or is_header)
        return f"{key}{_LINE_MARK}{number}{found[0][len(key) :]}" if is_key else found[0]

    is_header = re.match(r"\s*\[[^,]+\]\s*(#|$)", line)
    return re.sub(rf"({_JSON_STRING}|'[^']*'|[\w-]+)(\s*[]=])?", mark, line)


def _marked(value: Any, key: str | int, line: int) -> list[tuple[int, Any]]:
    """List each line at which `value` has this key, with what the key holds there."""
    if not isinstance(value, dict):
        return [(line, value[key])] if isinstance(value, list) and isinstance(key, int) else []
    parts = ((*name.partition(_LINE_MARK), inner) for name, inner in value.items())
    return [(int(at or 0), inner) for name, _, at, inner in parts if name == key]


def _refuse_repeats(keys: Iterable[tuple[str, int]]) -> None:
    """Raise `_Twice` at the first of a table's keys that has come before. Each is with its line."""
    seen = set()
    for key, line in keys:
        if key in seen:
            raise _Twice(key, line)
        seen.add(key)


def _json_table(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    parts = (name.partition(_LINE_MARK) for name, _ in pairs)
    _refuse_repeats((key, int(line or 0)) for key, _, line in parts)
    return dict(pairs)


def _check_keys(node: Any) -> None:
    if not all(isinstance(key, yaml.ScalarNode) for key, _ in node.value):
        raise yaml.MarkedYAMLError(problem="a key is not text", problem_mark=node.start_mark)
    _refuse_repeats((key.value, key.start_mark.line + 1) for key, _ in node.value)


def _weight(node: Any, known: dict[int, int]) -> int:
    """Estimate how many values a YAML node holds once each alias is written out."""
    if id(node) not in known:
        if isinstance(node, yaml.ScalarNode):
            return 1 + len(node.value) // 20
        parts = itertools.chain(*node.value) if isinstance(node, yaml.MappingNode) else node.value
        known[id(node)] = 1 + sum(_weight(part, known) for part in parts)
    if known[id(node)] > _MOST_VALUES:
        problem = "its aliases make it far too large"
        raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)
    return known[id(node)]


class _TextLoader(yaml.BaseLoader):
    def construct_mapping(self, node: Any, deep: bool = False) -> dict[Any, Any]:
        _check_keys(node)
        return super().construct_mapping(node, deep)


class _Loader(yaml.SafeLoader):
    """A loader that mends YAML 1.1, where `1e-3` is text, `010` is 8 and the key `on` is True."""

    def construct_document(self, node: Any) -> Any:
        _weight(node, {})
        return super().construct_document(node)

    def construct_object(self, node: Any, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except (AttributeError, LookupError, TypeError, ValueError):
            problem = f"this is no {node.tag.removeprefix(_TAG)}"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark) from None

    def construct_mapping(self, node: Any, deep: bool = False) -> dict[Any, Any]:
        _check_keys(node)
        self.flatten_mapping(node)  # After the check, since a merged key may be given again.
        return {str(key.value): self.construct_object(value, True) for key, value in node.value}

    def _integer(self, node: Any) -> int | str:
        if node.value.count(":") == 1:  # The range 2:8, which YAML 1.1 takes for 128 in base 60.
            return str(node.value)
        return int(node.value) if node.value.isdigit() else self.construct_yaml_int(node)

    def _text(self, node: Any) -> str:
        if not node.style and node.value.startswith(tuple(_CURLY_QUOTES)):
            raise yaml.MarkedYAMLError(problem="these are not quotes", problem_mark=node.start_mark)
        return self.construct_yaml_str(node)


_Loader.add_implicit_resolver(
    f"{_TAG}float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), "-+.0123456789"
)
_Loader.add_constructor(f"{_TAG}int", _Loader._integer)
_Loader.add_constructor(f"{_TAG}str", _Loader._text)
_Loader.add_constructor(f"{_TAG}timestamp", _Loader._text)
_Loader.add_constructor(f"{_TAG}value", _Loader._text)  # A lone `=`.
