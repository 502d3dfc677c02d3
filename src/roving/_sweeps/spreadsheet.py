"""Reading a sweep's points from CSV as spreadsheets save it, and refusing rows that are no runs."""

import csv
import io
import math
import re
import statistics
from collections import Counter
from collections.abc import Callable, Mapping, Sequence

from roving._errors import UsageError

_THOUSANDS = re.compile(r"[1-9]\d{0,2}(,\d{3})+")
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|\.\d+)(e[-+]?\d+)?", re.I)
_TOTAL = re.compile(
    r"((grand |sub-? ?)?totals?( .+)?|sum|summe|gesamt|average|avg|mean|median|Σ):?", re.I
)
_FORMULA = re.compile(r"=(sum|subtotal|average|median|counta?)\(.*", re.I)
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
                f"In {path}, line {line} has {len(cells)} values for {len(heads)} columns."
            )
    start = int(heads[:1] == [""])  # pandas writes its index in a column with no name.
    rows = {line: cells[start : len(heads)] for line, cells in rows.items()}
    # Where commas part the cells, a comma in a number is not its decimal point.
    plain = {line: [*map(_without_commas, cells)] for line, cells in rows.items()}
    if odd := _odd_row(plain if delimiter == "," else rows):
        line, kind = odd
        raise UsageError(
            f"In {path}, line {line} is a row of {kind}, not a run: {delimiter.join(rows[line])}. "
            "Delete it. If it is a run after all, list the runs in JSON, TOML or YAML."
        )
    return [dict(zip(heads[start:], cells, strict=True)) for cells in rows.values()]


def _without_commas(cell: str) -> str:
    return cell.replace(",", "") if _THOUSANDS.fullmatch(cell) else cell


def _odd_row(rows: Mapping[int, Row]) -> tuple[int, str] | None:
    """Find a row of units below the heads, or one of totals. Returns its line and its kind."""
    if len(rows) < 2:
        return None
    first, last = min(rows), max(rows)
    if _is_of_units(rows[first], [row for line, row in rows.items() if line != first]):
        return first, "units"
    labels = {n: cell.lower() for n, row in rows.items() for cell in row if _TOTAL.fullmatch(cell)}
    # A word that several rows have is a value, as in `reduction=mean`.
    counts = Counter(labels.values())
    suspects = [n for n, label in labels.items() if counts[label] == 1 or label.startswith("sub")]
    # But no parameter is a number in some runs and "Total" in others.
    numeric = _numbers([row for line, row in rows.items() if line not in labels])
    for line in labels:
        if any("total" in rows[line][place].lower() for place in numeric):
            return line, "totals"
    plain = {line: row for line, row in rows.items() if line not in suspects}
    for line in suspects if last in labels else [*suspects, last]:
        others = [row for n, row in plain.items() if n < line] or [*plain.values()]
        if others and _is_of_totals(rows[line], others):
            return line, "totals"
    return None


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


def _is_of_totals(row: Row, others: Sequence[Row]) -> bool:
    if any(map(_FORMULA.fullmatch, row)):
        return True
    numbers = _numbers(others)
    labels = [place for place, cell in enumerate(row) if _TOTAL.fullmatch(cell)]
    if any(place in numbers for place in labels):
        return True
    has_gaps = any(not cell and all(r[place] for r in others) for place, cell in enumerate(row))
    given = {place: _value(row[place]) for place in numbers if _NUMBER.fullmatch(row[place])}

    def agree(summary: Callable[[list[float]], float]) -> list[bool]:
        return [_is_near(value, summary(numbers[place])) for place, value in given.items()]

    sums = [_is_near(value, sum(numbers[place])) for place, value in given.items() if value]
    is_average = all(agree(statistics.fmean)) or all(agree(statistics.median))
    adds_up = bool(sums) and (all(sums) or (is_average and bool(labels)))
    if not labels:
        return adds_up and has_gaps and len(others) > 1
    is_plain = any("total" in row[place].lower() for place in labels)
    varies = any(len(set(numbers[place])) > 1 for place in given)
    return has_gaps or (is_plain and any(sums + agree(len))) or (adds_up and varies)


def _is_near(shown: float, exact: float) -> bool:
    """A spreadsheet saves a number as it shows it, which may be rounded."""
    return math.isclose(shown, exact, rel_tol=5e-3)
