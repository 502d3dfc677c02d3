"""The benchmarks' output takes its place in the results page."""

import pytest

from benchmarks import page
from benchmarks.__main__ import IN_A_LAB, SUITES
from benchmarks.harness import Figure, compare

pytestmark = pytest.mark.pure
OLD = """\
Before.
<!-- suite: pool -->
old pool
<!-- end -->
Between.
<!-- suite: scale -->
old scale
<!-- end -->
"""


def printed(suite, *figures):
    return [f"{line}\n" for line in page.section(suite, figures, "*A machine.*")]


@pytest.fixture
def path(tmp_path):
    (tmp_path / "page.md").write_text(OLD)
    return tmp_path / "page.md"


def test_a_section_is_replaced_with_its_spread_and_without_targets(path):
    won = Figure("tasks", [7, 5, 6], "x peer", at_least=5, detail="roving 6, peer 1")
    lost = Figure("memory", [1500], "MB", at_most=1000)
    output = ["make: entering\n", *printed("pool", won, lost), "make: error 1\n"]
    assert page.rebuild(path, output) == []
    assert path.read_text() == OLD.replace(
        "old pool",
        "\n| Measure | Median (range) | Details |\n"
        "| --- | --- | --- |\n"
        "| tasks | 6 x peer (5 to 7) | roving 6, peer 1 |\n"
        "| memory | 1,500 MB |  |\n"
        "\n*A machine.*\n",
    )
    misses = [line for line in output if line.startswith("Missed")]
    assert misses == ["Missed: memory is 1,500 MB, and should be at most 1,000.\n"]


@pytest.mark.parametrize(("unit", "words"), [("ms", "time"), ("a second", "speed")])
def test_a_ratio_says_whether_more_is_better(unit, words):
    [figure] = compare("work", unit, {"roving": lambda: 6, "peer": lambda: 3}, rounds=1)
    assert f"| 2 x the {words} of peer |" in page.row(figure)


def test_a_suite_that_broke_off_keeps_its_figures_and_is_named(path):
    output = printed("pool", Figure("half", [1]))[:5] + printed("scale", Figure("whole", [1]))
    assert page.rebuild(path, output) == ["pool"]
    text = path.read_text()
    assert ("old pool" in text, "half" in text) == (True, False)
    assert ("old scale" in text, "whole" in text) == (False, True)


def test_a_suite_without_a_place_is_refused(path):
    with pytest.raises(SystemExit, match="no place for <!-- suite: new -->"):
        page.rebuild(path, printed("new"))
    assert path.read_text() == OLD


def test_the_page_has_one_place_for_each_suite():
    assert sorted(page.OPENING.findall(page.PAGE.read_text())) == sorted({*SUITES, *IN_A_LAB})
