"""The front pages, really run, and that no page goes without a test."""

import pytest
from reading import (
    NOT_RUN,
    PAGE_OF,
    PAGES,
    PROJECT,
    SAYS_ITS_RANK,
    SQUARES,
    all_steps,
    files,
    steps,
)

pytestmark = pytest.mark.timeout(600)


def test_readme(reader):
    reader.instead |= {"roving dashboard": "roving dashboard --port 0"}
    reader.write("ddp.py", SAYS_ITS_RANK)
    said = reader.follow("roving dashboard")
    assert said.count(SQUARES) == 4
    assert "[worker-1] rank 1" in said
    assert files(reader, "*.mp4") == ["humanoid.mp4"]
    reader.start("roving dashboard", says="http://127.0.0.1:")
    assert "ok      Workers" in reader.follow()


def test_results(reader):
    reader.instead |= {"--watch": "--episodes 1", "--until 5000": "--set batch_steps=512"}
    assert "mean length 1,000 steps" in reader.follow()


def test_installing(reader):
    assert "ok      Workers" in reader.follow()


def test_every_page_with_steps_has_a_test():
    source = "".join(path.read_text() for path in PROJECT.glob("tests/manual/test_*.py"))
    with_steps = [name for name, page in PAGE_OF.items() if steps(page)]
    assert not [name for name in with_steps if f"def {name}(" not in source]


def test_all_that_is_not_run_is_still_in_the_manual():
    texts = [step.text for page in PAGES for step in all_steps(page)]
    assert not [start for start in NOT_RUN if not any(text.startswith(start) for text in texts)]
