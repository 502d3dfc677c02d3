"""The results page. `python -m benchmarks` prints a section for each suite, and this module, with
that output piped into it, puts each in its place in docs/results.md.

A pipe joins them because a lab's view of the project is read-only.
"""

import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from benchmarks.harness import Figure, number

PAGE = Path(__file__).parents[1] / "docs/results.md"
OPENING = re.compile(r"<!-- suite: (\w+) -->")
CLOSING = "<!-- end -->"


def section(suite: str, figures: Iterable[Figure], conditions: str) -> Iterator[str]:
    """Lines of Markdown, each as soon as it has been measured, and then the missed targets."""
    yield from (f"<!-- suite: {suite} -->", "")
    yield "| Measure | Median (range) | Details |"
    yield "| --- | --- | --- |"
    missed = []
    for figure in figures:
        yield row(figure)
        if not figure.met:
            missed.append(miss(figure))
    yield from ("", conditions, "", CLOSING, *missed)


def row(figure: Figure) -> str:
    value = f"{number(figure.value)} {figure.unit}".rstrip()
    if len(figure.samples) > 1:
        value += f" ({number(min(figure.samples))} to {number(max(figure.samples))})"
    return f"| {figure.name} | {value} | {figure.detail} |"


def miss(figure: Figure) -> str:
    bounds = ("at least", figure.at_least), ("at most", figure.at_most)
    target = ", ".join(f"{words} {bound:,g}" for words, bound in bounds if bound is not None)
    value = f"{number(figure.value)} {figure.unit}".rstrip()
    return f"Missed: {figure.name} is {value}, and should be {target}."


def rebuild(page: Path, output: Iterable[str]) -> list[str]:
    """Returns the suites that broke off, whose sections are left as they were."""
    unfinished: list[str] = []
    lines: list[str] = []
    for line in output:
        if opening := OPENING.match(line):
            unfinished.append(opening[1])
            lines = [line]
        elif line.startswith(CLOSING):
            unfinished.pop()
            replace(page, lines)
        else:
            lines.append(line)
    return unfinished


def replace(page: Path, lines: list[str]) -> None:
    before, opening, rest = page.read_text().partition(lines[0])
    if not opening:
        raise SystemExit(f"{page} has no place for {lines[0]}Add that line, then {CLOSING}.")
    page.write_text(before + "".join(lines) + rest[rest.index(CLOSING) :])


def echoed(lines: Iterable[str]) -> Iterator[str]:
    for line in lines:
        print(line, end="", flush=True)
        yield line


if __name__ == "__main__":
    if broken := rebuild(PAGE, echoed(sys.stdin)):
        sys.exit(f"These suites broke off, and keep their old figures: {', '.join(broken)}")
