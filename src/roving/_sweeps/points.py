"""The parameters of a sweep's runs, from a grid, a list or random draws.

One run's parameters are a *point*. Their values stay text, as they were written, so `1e-3`, `007`
and `no` reach the command unchanged.
"""

import contextlib
import csv
import dataclasses
import hashlib
import json
import math
import random
import re
from collections.abc import Iterable, Mapping, Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any, TypeVar

from roving._config.files import read_text
from roving._errors import UsageError, unknown
from roving._sweeps import spreadsheet

MOST_RUNS = 10_000

Point = dict[str, str]

_T = TypeVar("_T")
_KEY = r"[^\W\d][\w.-]*"
_PLACEHOLDER = re.compile(rf"(?<!\$)\{{({_KEY})\}}")
_RANGE = re.compile(r"(-?\d+(?:\.\d+)?)\.\.(-?\d+(?:\.\d+)?)")
_DISTRIBUTION = re.compile(r"(uniform|loguniform|randint) *\((.*)\)")
_LONGEST_FOLDER_NAME = 100


@dataclasses.dataclass(frozen=True)
class Distribution:
    """A parameter's `uniform`, `loguniform` or `randint`. Both ends are included."""

    kind: str
    low: float
    high: float

    def draw(self, source: random.Random) -> str:
        if self.kind == "randint":
            return str(source.randint(int(self.low), int(self.high)))
        if self.kind == "uniform":
            return self.text(source.uniform(self.low, self.high))
        return self.text(math.exp(source.uniform(math.log(self.low), math.log(self.high))))

    def moved(self, text: str, share: float) -> str:
        """Move a value by a share of the range. A whole number moves by at least 1."""
        value, step = float(text), share * (self.high - self.low)
        if self.kind == "loguniform":
            return self.text(value * (self.high / self.low) ** share)
        return self.text(
            value + (math.copysign(max(1, abs(step)), step) if self.kind == "randint" else step)
        )

    def text(self, value: float) -> str:
        value = min(max(value, self.low), self.high)
        return str(round(value)) if self.kind == "randint" else f"{value:.6g}"

    def number(self, text: str) -> float | None:
        """Read a value, or return None if it is not one of this distribution's."""
        with contextlib.suppress(ValueError):
            value = int(text) if self.kind == "randint" else float(text)
            return value if self.low <= value <= self.high else None
        return None


SearchSpace = dict[str, Sequence[object] | Distribution]


def read(grid: Sequence[str], file: str | None) -> SearchSpace | list[Point]:
    """Return what `--grid` or `--from` gives: each parameter's values, or else a list of points."""
    if bool(grid) == bool(file):
        raise UsageError("Give either --grid KEY=A,B,C or --from FILE.")
    return _read(file) if file else _grid(grid)


def choose(
    source: SearchSpace | list[Point], samples: int | None, over: Sequence[str] = ()
) -> list[Point]:
    """Return all points, or `samples` of them. A sample has every value of the keys in `over`."""
    keys = list(source if isinstance(source, dict) else source[0])
    if strange := [key for key in over if key not in keys]:
        raise UsageError(f"--over names a parameter. {unknown('parameter', strange[0], keys)}")
    if isinstance(source, dict) and samples:
        drawn = _draw(without(source, over), samples)
        points = [point for each in drawn for point in repeated(each, source)]
    elif isinstance(source, dict):
        points = _product(source)
    else:
        points = _sample(source, samples, over) if samples else source
    _refuse_too_many(len(points))
    for key in points[0]:
        if not re.fullmatch(_KEY, key):
            raise UsageError(
                f"{key!r} cannot name a parameter: use letters, digits, '_', '.' and '-'."
            )
    unique: dict[str, Point] = {}
    for point in points:
        if "\0" in (text := describe(point)):
            raise UsageError(f"{text!r} has a null character, which no command can take.")
        if unique.setdefault(folder_of(point), point) is not point:
            raise UsageError(f"{text} is given twice. To repeat a run, add a seed.")
    return points


def without(point: Mapping[str, _T], keys: Sequence[str]) -> dict[str, _T]:
    return {key: value for key, value in point.items() if key not in keys}


def repeated(part: Point, space: SearchSpace) -> list[Point]:
    """Complete a point with every combination of the parameters that it lacks."""
    if drawn := [key for key in space if key not in part and isinstance(space[key], Distribution)]:
        raise UsageError(f"--over {drawn[0]} needs a list of values, as in {drawn[0]}=0..4.")
    return _product({key: [part[key]] if key in part else space[key] for key in space})


def describe(point: Point) -> str:
    return " ".join(f"{key}={value}" for key, value in point.items())


def folder_of(point: Point) -> str:
    """Name a run's folder by its parameters alone, so that a grown sweep finds its earlier runs."""
    pairs = sorted(point.items())
    name = ",".join(f"{key}={value}" for key, value in pairs)
    # Some file systems do not tell capitals from small letters.
    is_plain = re.fullmatch(r"[a-z0-9_.+-]*", "".join(key + value for key, value in pairs))
    if is_plain and len(name) <= _LONGEST_FOLDER_NAME:
        return name
    digest = hashlib.sha256(json.dumps(pairs).encode()).hexdigest()[:8]
    return re.sub(r"[^A-Za-z0-9_.+=,-]+", "_", name)[:_LONGEST_FOLDER_NAME] + f"-{digest}"


def named_by(folder: str) -> Point:
    """Read a point from its folder's name, for a sweep whose record does not have its points."""
    pair = re.compile(rf"(?:^|,)({_KEY})=(.*?)(?=,{_KEY}=|$)")
    if folder_of(point := dict(pair.findall(folder))) == folder:
        return point
    return dict(pair.findall(re.sub(r"-[0-9a-f]{8}$", "", folder)))


def fill(text: str, point: Point) -> str:
    """Put a point's values in place of `{KEY}`. Braces around anything else are left alone."""
    return _PLACEHOLDER.sub(lambda found: point.get(found[1], found[0]), text)


def fill_all(words: Iterable[str], point: Point) -> list[str]:
    return [fill(word, point) for word in words]


def refuse_unused(point: Point, texts: Sequence[str]) -> None:
    """Raise `UsageError` for a parameter with no placeholder in `texts`, or the reverse."""
    named = {name for text in texts for name in _PLACEHOLDER.findall(text)}
    if unused := [key for key in point if key not in named]:
        key = unused[0]
        nearest = get_close_matches(key, named - point.keys(), n=1)
        hint = f" It has {{{nearest[0]}}}." if nearest else ""
        raise UsageError(
            f"The command has no {{{key}}}, so that parameter would change nothing.{hint}"
        )
    for name in named - point.keys():
        if any(re.fullmatch(rf"(?:[\w.-]+=)*\{{{re.escape(name)}\}}", text) for text in texts):
            raise UsageError(
                f"The command has {{{name}}}, and the parameters are {', '.join(point)}."
            )


def _grid(assignments: Sequence[str]) -> SearchSpace:
    space: SearchSpace = {}
    for text in assignments:
        key, _, values = (part.strip() for part in text.partition("="))
        if not values:
            raise UsageError(f"--grid {text} has no values. Write --grid {key}=A,B,C.")
        if key in space:
            raise UsageError(f"--grid names {key} twice. Give all its values at once, as A,B,C.")
        listed = [value.strip() for value in next(csv.reader([values], skipinitialspace=True))]
        space[key] = _range_or_sampler(key, values) or _expand(key, listed)
        if "" in listed and '""' not in values:
            raise UsageError(f'--grid {text} has an empty value. If that is meant, write it as "".')
    return space


def _range(key: str, text: str) -> list[str] | None:
    if not (found := _RANGE.fullmatch(text)):
        return None
    if "." in found[1] + found[2]:
        raise UsageError(f"{key} is {text}, but a range is of whole numbers. Try uniform(A,B).")
    first, last = int(found[1]), int(found[2])
    if last < first:
        raise UsageError(f"{key} is {text}, which has no values.")
    _refuse_too_many(last - first + 1)
    width = len(found[1]) if found[1].startswith("0") else 0
    return [f"{number:0{width}}" for number in range(first, last + 1)]


def _expand(key: str, values: Iterable[str]) -> list[str]:
    return [each for value in values for each in _range(key, value) or [value]]


def _range_or_sampler(key: str, text: str) -> list[str] | Distribution | None:
    if not (found := _DISTRIBUTION.fullmatch(text)):
        return _range(key, text)
    kind = found[1]
    try:
        low, high = map(int if kind == "randint" else float, found[2].split(","))
        is_sound = -math.inf < low < high < math.inf and (low > 0 or kind != "loguniform")
    except ValueError:
        is_sound = False
    if not is_sound:
        rule = {"randint": "whole numbers", "loguniform": "numbers above 0"}.get(kind, "numbers")
        raise UsageError(f"{key} is {text}, but {kind} takes two {rule}, the lower first.")
    return Distribution(kind, low, high)


def _product(space: SearchSpace) -> list[Point]:
    points: list[Point] = [{}]
    for key, values in space.items():
        if isinstance(values, Distribution):
            raise UsageError(f"{key} is drawn at random. Say how often with --samples N.")
        _refuse_too_many(len(points) * len(values))
        points = [{**point, key: str(value)} for point in points for value in values]
    return points


def _draw(space: SearchSpace, samples: int) -> list[Point]:
    """Draw distinct points. They are the same each time, and more samples only add to them."""
    _refuse_too_many(samples)
    sources = {key: random.Random(key) for key in space}
    drawn: dict[str, Point] = {}
    for _ in range(30 * samples + 1000):
        point = {
            key: values.draw(sources[key])
            if isinstance(values, Distribution)
            else str(sources[key].choice(values))
            for key, values in space.items()
        }
        drawn.setdefault(folder_of(point), point)
        if len(drawn) == samples:
            return list(drawn.values())
    raise UsageError(f"--samples is {samples}, but there are only {len(drawn)} different points.")


def _sample(listed: list[Point], samples: int, over: Sequence[str]) -> list[Point]:
    groups: dict[object, list[Point]] = {}
    for number, point in enumerate(listed):
        groups.setdefault(folder_of(without(point, over)) if over else number, []).append(point)
    shuffled = random.Random(0).sample(list(groups.values()), len(groups))
    return [point for group in shuffled[:samples] for point in group]


def _refuse_too_many(count: int) -> None:
    if count > MOST_RUNS:
        raise UsageError(f"A sweep can have {MOST_RUNS:,} runs, and this has more. Add --samples.")


def _read(path: str) -> SearchSpace | list[Point]:
    """Read a file of parameters: a list of tables is the runs, and one table is a grid."""
    content = _parse(path, read_text(path))
    if isinstance(content, dict) and len(content) == 1:  # TOML has no list at its top.
        (only,) = content.values()
        content = only if isinstance(only, list) and only and isinstance(only[0], dict) else content
    if isinstance(content, dict) and content:
        return {key: _values(path, key, values) for key, values in content.items()}
    if not (
        isinstance(content, list) and content and all(isinstance(r, dict) and r for r in content)
    ):
        raise UsageError(
            f"{path} must hold a list of runs, or a table with each parameter's values."
        )
    for number, row in enumerate(content, 1):
        if odd := row.keys() ^ content[0].keys():
            raise UsageError(f"In {path}, runs 1 and {number} do not both have {min(odd)}.")
    return [{key: _text(row[key]) for key in content[0]} for row in content]


def _values(path: str, key: str, given: object) -> Sequence[object] | Distribution:
    if not isinstance(given, list):
        return _range_or_sampler(key, _text(given)) or [_text(given)]
    if not given:
        raise UsageError(f"In {path}, {key} has no values.")
    return _expand(key, map(_text, given))


def _text(value: object) -> str:
    if isinstance(value, dict):
        raise UsageError(f"A parameter's value cannot be a table. Write {value} as text.")
    if isinstance(value, list):
        return ",".join(map(_text, value))
    return value if isinstance(value, str) else json.dumps(value, default=str)


def _parse(path: str, text: str) -> Any:
    from roving._config.documents import SUFFIXES, Document

    suffix = Path(path).suffix.lower()
    if kind := (SUFFIXES | {".jsonl": "JSONL"}).get(suffix):
        return Document(path, text, kind, keeps_spelling=True).parse()
    if suffix not in (".csv", ".tsv"):
        raise UsageError(
            f"Cannot tell what {path} is. End its name in .csv, .json, .jsonl, .toml or .yaml."
        )
    try:
        return spreadsheet.read(path, text)
    except csv.Error as error:
        raise UsageError(f"{path} is not valid {suffix[1:].upper()}: {error}") from None
