"""Paging and searching a log: no line is lost or shown twice, wherever the cuts fall."""

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from roving._dashboard import files
from roving._dashboard.storage import Folder

pytestmark = pytest.mark.pure

LINES = st.lists(st.text("abAé ", max_size=12), max_size=40)
quickly = settings(max_examples=60, deadline=None, suppress_health_check=list(HealthCheck))


@pytest.fixture
def folder(project, monkeypatch):
    for name, value in {"PAGE_BYTES": 32, "SEARCH_BYTES": 80, "MOST_MATCHES": 3}.items():
        monkeypatch.setattr(files, name, value)
    return Folder(str(project))


def write(text):
    with open("log", "wb") as file:
        file.write(text.encode())


def texts(page):
    return [text for _, text in page["lines"]]


def found(folder, text):
    matches, end = [], None
    while end != 0:
        step = files.search_log(folder, "log", text, end)
        matches, end = matches + step["matches"], step["start"]
    return matches


@quickly
@given(LINES)
def test_pages_make_up_the_log_in_either_direction(folder, lines):
    write("".join(f"{line}\n" for line in lines))
    page = files.page_before(folder, "log", None)
    seen = texts(page)
    while page["start"]:
        page = files.page_before(folder, "log", page["start"])
        seen = texts(page) + seen
    assert seen == lines
    page = files.page_after(folder, "log", 0)
    seen = texts(page)
    while page["end"] < page["size"]:
        page = files.page_after(folder, "log", page["next"])
        seen += texts(page)
    assert seen == lines


@quickly
@given(LINES)
def test_a_search_finds_each_line_once_and_the_newest_first(folder, lines):
    write("".join(f"{line}\n" for line in lines))
    wanted = [line for line in reversed(lines) if "ab" in line.lower()]
    assert [text for _, text in found(folder, "aB")] == wanted


@quickly
@given(LINES, st.integers(0, 500))
def test_a_search_goes_on_through_what_is_added_wherever_the_log_had_ended(folder, lines, cut):
    text = "".join(f"{line}\n" for line in lines)
    write(text[:cut])
    step = files.search_log(folder, "log", "ab", None) | {"end": -1}
    count = sum(offset < step["next"] for offset, _ in found(folder, "ab"))
    write(text)
    while step["end"] < step["size"]:
        step = files.search_after(folder, "log", "ab", step["next"])
        count += step["count"]
    assert count == sum("ab" in line.lower() for line in lines)


def test_a_search_finds_a_word_anywhere_in_an_endless_line(folder):
    for place in range(200):
        write("." * place + "a.*b" + "." * (200 - place))
        assert [offset for offset, _ in found(folder, "a.*b")] == [place]


def test_a_line_that_is_still_growing_is_sent_again(folder):
    write("one\ntw")
    page = files.page_before(folder, "log", None)
    write("one\ntwo\n")
    assert files.page_after(folder, "log", page["next"])["lines"] == [(4, "two")]


def test_lines_are_shown_as_a_terminal_would(folder, project):
    (project / "log").write_bytes(b"1%\r9%\r\n\x1b[31mred\x1b[0m\n\xff\0\n")
    assert texts(files.page_after(folder, "log", 0)) == ["9%", "red", "\ufffd"]
