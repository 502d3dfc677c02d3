"""JSON, TOML and YAML as people write them, with the line of whatever is wrong."""

import functools
import itertools
import json
import re
import tomllib
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import yaml

from roving._errors import UsageError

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
_MOST_MENTIONS = 30


class _Twice(Exception):
    """Its argument is a key that one table has more than once."""


_SYNTAX_ERRORS = (_Twice, ValueError, yaml.YAMLError, RecursionError)


@dataclass(frozen=True)
class Document:
    path: str
    text: str
    kind: str
    keeps_spelling: bool = False
    """Leave `1e-3` as text, and in YAML every other value too."""

    def parse(self) -> Any:
        try:
            return self._parse(self.text)
        except _Twice as twice:
            (key,) = twice.args
            place = self._place(key, lambda text: self._repeated_key(text) != key, which=-1)
            raise UsageError(f"In {place}, one table has {key} twice. Keep one.") from None
        except _SYNTAX_ERRORS as error:
            raise UsageError(f"{self.path} is not valid {self.kind}: {self._why(error)}") from None

    def place_of(self, keys: Sequence[str]) -> str:
        """The file, and if it can be found the line, of a key in nested tables."""

        def is_gone(text: str) -> bool:
            table = self._parse(text)
            for key in keys[:-1]:
                table = table[key]
            return keys[-1] not in table

        return self._place(keys[-1], is_gone, which=0)

    def _place(self, key: str, is_the_one: Callable[[str], bool], which: int) -> str:
        """Parsers keep no positions. So rename each mention of the key, and see what changes."""
        mentions = re.finditer(rf"(?<!\w){re.escape(key)}(?!\w)", self.text)
        lines = []
        for mention in itertools.islice(mentions, _MOST_MENTIONS):
            before, after = self.text[: mention.end()], self.text[mention.end() :]
            with suppress(*_SYNTAX_ERRORS, LookupError, TypeError):
                if is_the_one(f"{before}_renamed{after}"):
                    lines.append(before.count("\n") + 1)
        return f"{self.path}, line {lines[which]}" if lines else self.path

    def _repeated_key(self, text: str) -> object:
        try:
            self._parse(text)
        except _Twice as twice:
            return twice.args[0]
        return None

    def _parse(self, text: str) -> Any:
        if self.kind == "YAML":
            return yaml.load(text, _TextLoader if self.keeps_spelling else _Loader)
        number: Callable[[str], Any] = str if self.keeps_spelling else float
        if self.kind == "TOML":
            return tomllib.loads(text, parse_float=number)
        load = functools.partial(json.loads, parse_float=number, object_pairs_hook=_table)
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


def kind_of(path: str, text: str) -> str | None:
    """What a file of one table is. How it begins counts for more than its name."""
    named = next((kind for end, kind in SUFFIXES.items() if path.lower().endswith(end)), None)
    start = re.sub(r"(?m)^[ \t]*#.*", "", text).lstrip()
    seen = next((kind for kind, sign in _BEGINNINGS.items() if re.match(sign, start)), None)
    if seen == "JSON" and named == "YAML":  # Which has braces too.
        return named
    return seen or named or ("TOML" if start.startswith("[") else None)


def _strict_json(text: str) -> str:
    """Without comments and trailing commas, and with every line where it was."""
    for extra in (r"//.*|/\*[\s\S]*?\*/", r",(?=\s*[]}])"):
        text = re.sub(f"({_JSON_STRING})|{extra}", lambda m: m[1] or re.sub(".", " ", m[0]), text)
    return text


def _table(pairs: Iterable[tuple[object, Any]]) -> dict[str, Any]:
    table: dict[str, Any] = {}
    for key, value in pairs:
        if str(key) in table:
            raise _Twice(str(key))
        table[str(key)] = value
    return table


class _TextLoader(yaml.BaseLoader):
    def construct_mapping(self, node: Any, deep: bool = False) -> dict[Any, Any]:
        return _table(self.construct_pairs(node, deep))


class _Loader(yaml.SafeLoader):
    """PyYAML follows YAML 1.1, where `1e-3` is text, `010` is 8 and the key `on` is True."""

    def construct_mapping(self, node: Any, deep: bool = False) -> dict[Any, Any]:
        _table((key.value, None) for key, _ in node.value)
        self.flatten_mapping(node)  # After the check, since a merged key may be given again.
        return {str(key.value): self.construct_object(value, True) for key, value in node.value}

    def _integer(self, node: Any) -> int:
        return int(node.value) if node.value.isdigit() else self.construct_yaml_int(node)

    def _text(self, node: Any) -> str:
        if not node.style and node.value.startswith(tuple(_CURLY_QUOTES)):
            raise yaml.MarkedYAMLError(problem="these are not quotes", problem_mark=node.start_mark)
        return self.construct_yaml_str(node)


_TAG = "tag:yaml.org,2002:"
_Loader.add_implicit_resolver(
    f"{_TAG}float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), "-+.0123456789"
)
_Loader.add_constructor(f"{_TAG}int", _Loader._integer)
_Loader.add_constructor(f"{_TAG}str", _Loader._text)
_Loader.add_constructor(f"{_TAG}timestamp", _Loader._text)
