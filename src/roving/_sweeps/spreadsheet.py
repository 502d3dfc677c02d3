"""Reading a sweep's points from CSV as spreadsheets save it, and refusing rows that are no runs."""

import csv
import io
import math
import re
import statistics
from collections.abc import Sequence

from roving._errors import UsageError

_THOUSANDS = re.compile(r"[1-9]\d{0,2}(,\d{3})+")
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|\.\d+)(e[-+]?\d+)?", re.I)
# A spreadsheet's label has a capital, which tells it from a value such as `loss=total`.
_TOTAL = re.compile(r"(?=[A-Z])(?i:(grand |sub-?)?totals?|gesamt|summe)( \(.*\))?:?|=[A-Z]+\(.*\)")
_STATISTIC = re.compile(r"(?=[A-Z])(?i:sum|average|avg|mean|median):?|Σ")
_UNIT = re.compile(
    r"[(\[].*[)\]]|\W+|\w*/\w+|°.|n/?a|[kmµun]?[gmsb]|[kmg](i?b|hz)|hz|h|int(eger)?|float|"
    r"per .+|percent|(\w+[- ])?(thousand|million|unit|sec|second|min|minute|hour|day|step|epoch|"
    r"episode|sample|count|number|byte)s?",
    re.I,
)
# A column of numbers may well have one of these too.
_SETTING = re.compile(r"none|null|nan|-?inf|auto|default|true|false|on|off|all|full", re.I)

Row = Sequence[str]


def read(path: str, text: str) -> list[dict[str, str]]:
    """Return a point for each row."""
    text = re.sub(r"\A\s*(sep=.\n)?", "", text)
    delimiter = max(",;\t", key=text.partition("\n")[0].count)
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    lines = [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
    rows = {number: cells for number, cells in lines if any(cells)}
    heads = rows.pop(min(rows)) if rows else []
    while heads and not heads[-1]:  # A spreadsheet keeps columns that were once used.
        heads.pop()
    if len(set(heads)) < len(heads):
        raise UsageError(f"In {path}, two columns have one name: {', '.join(heads)}.")
    for line, cells in rows.items():
        if len(cells) < len(heads) or any(cells[len(heads) :]):
            raise UsageError(
                f"In {path}, line {line} has {len(cells)} values for {len(heads)} columns. The "
                "first line must name the columns, with no title above it."
            )
    start = int(heads[:1] == [""])  # pandas writes its index in a column with no name.
    rows = {line: cells[start : len(heads)] for line, cells in rows.items()}
    # Where commas part the cells, a comma in a number is not its decimal point.
    plain = [[*map(_without_commas, c)] if delimiter == "," else c for c in rows.values()]
    for place, (line, cells) in enumerate(rows.items()):
        if kind := _kind_of_extra_row(plain, place):
            raise UsageError(
                f"In {path}, line {line} is a row of {kind}, not a run: {delimiter.join(cells)}. "
                "Delete it. If it is a run after all, list the runs in JSON, TOML or YAML."
            )
    return [dict(zip(heads[start:], cells, strict=True)) for cells in rows.values()]


def _without_commas(cell: str) -> str:
    return cell.replace(",", "") if _THOUSANDS.fullmatch(cell) else cell


def _kind_of_extra_row(rows: Sequence[Row], place: int) -> str:
    row, is_last = rows[place], place == len(rows) - 1
    if place == 0 and _is_of_units(row, rows[1:]):
        return "units"
    is_total = any(map(_TOTAL.fullmatch, row)) or (is_last and _sums_up(row, rows[:-1]))
    return "totals" if is_total else ""


def _numbers(rows: Sequence[Row]) -> dict[int, list[float]]:
    """Return the columns that have only numbers, by their places."""
    return {
        place: [_value(cell) for cell in column]
        for place, column in enumerate(zip(*rows, strict=True))
        if all(map(_NUMBER.fullmatch, column))
    }


def _value(cell: str) -> float:
    return float(cell.replace(",", "."))


def _is_of_units(row: Row, below: Sequence[Row]) -> bool:
    cells = [row[place] for place in _numbers(below) if row[place]]
    if not cells or any(_NUMBER.fullmatch(cell) or _SETTING.fullmatch(cell) for cell in cells):
        return False
    return len(cells) > 1 or bool(_UNIT.fullmatch(cells[0]))


def _sums_up(row: Row, above: Sequence[Row]) -> bool:
    """Whether a row with no name, or a statistic's, has just that statistic of those above."""
    is_named = any(map(_STATISTIC.fullmatch, row))
    summaries = (sum, statistics.fmean, statistics.median) if is_named else () if row[0] else (sum,)
    pairs = [(_value(row[n]), c) for n, c in _numbers(above).items() if _NUMBER.fullmatch(row[n])]
    # A run that shares its numbers with all the others is their mean too.
    return any({shown} != set(column) for shown, column in pairs) and any(
        # A spreadsheet saves a number as it shows it, which may be rounded.
        all(math.isclose(shown, summary(column), rel_tol=5e-3) for shown, column in pairs)
        for summary in summaries
    )
