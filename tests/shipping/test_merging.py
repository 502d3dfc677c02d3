"""Putting jobs' files in the user's folder."""

import itertools
import math
import os
import time

import pytest

from roving._bundle.merging import LiveMerge, Merge
from roving._runner.changes import digest

pytestmark = pytest.mark.pure

BEFORE_ALL, AFTER_ALL = 0, math.inf


class Place:
    def __init__(self, root):
        self.root, self.here, self.aside = root, root / "here", root / "aside"
        self.here.mkdir()
        self._authors, self._numbers = {}, itertools.count()

    def merge(self, since):
        return Merge(str(self.here), since, lambda: str(self.aside))

    def job(self):
        return LiveMerge(str(self.here), BEFORE_ALL, lambda: str(self.aside), self._authors)

    def sent(self, text):
        (path := self.root / f"sent-{next(self._numbers)}").write_text(text)
        return str(path)

    def files(self):
        paths = (path for path in self.root.glob("*/**/*") if path.is_file())
        return {str(path.relative_to(self.root)): path.read_text() for path in paths}


@pytest.fixture
def place(tmp_path):
    return Place(tmp_path)


@pytest.mark.parametrize(
    ("shipped", "since", "here", "aside"),
    [
        ("mine", BEFORE_ALL, "job's", {}),
        ("as it was", BEFORE_ALL, "mine", {"aside/conflicts/a": "job's"}),
        ("as it was", AFTER_ALL, "mine", {"aside/conflicts/a": "job's"}),
        (None, BEFORE_ALL, "mine", {"aside/conflicts/a": "job's"}),
        (None, AFTER_ALL, "job's", {"aside/replaced/a": "mine"}),
    ],
)
def test_a_file_is_overwritten_only_if_the_job_was_given_it(place, shipped, since, here, aside):
    (place.here / "a").write_text("mine")
    merge = place.merge(since)
    merge.add(place.sent("job's"), "a", digest(place.sent(shipped)) if shipped else "")
    assert place.files() == {"here/a": here, **aside}
    assert len(merge.warnings()) == len(aside)


def test_a_private_file_stays_private_and_a_script_becomes_executable(place):
    (path := place.here / "a").write_text("mine")
    path.chmod(0o600)
    merge = place.merge(BEFORE_ALL)
    merge.add(place.sent("job's"), "a", digest(str(path)))
    assert path.stat().st_mode & 0o777 == 0o600
    os.chmod(same := place.sent("job's"), 0o744)
    merge.add(same, "a")
    assert path.stat().st_mode & 0o777 == 0o700


def test_only_the_jobs_own_files_are_removed(place):
    merge = place.merge(BEFORE_ALL)
    for name in ("own", "edited"):
        merge.add(place.sent("job's"), name)
    for name in ("edited", "mine"):
        (place.here / name).write_text("by the user")
    for name in ("own", "edited", "mine"):
        merge.remove(name)
    assert sorted(place.files()) == ["here/edited", "here/mine"]


def test_an_old_result_that_is_deleted_on_its_host_is_kept(place, monkeypatch):
    merge = place.job()
    merge.add(place.sent("job's"), "result")
    later = time.time() + 10 * 86400
    monkeypatch.setattr(time, "time", lambda: later)
    merge.remove("result")
    assert place.files() == {"aside/replaced/result": "job's"}


def test_nothing_is_written_outside_the_folder(place):
    (outside := place.root / "outside").mkdir()
    (outside / "file").write_text("untouched")
    (place.here / "out").symlink_to(outside)
    (place.here / "file").symlink_to(outside / "file")
    (place.aside / "conflicts").mkdir(parents=True)
    (place.aside / "conflicts/out").symlink_to(outside)
    job = place.job()
    for name in ("../outside/new", str(outside / "new"), "a//b"):
        for store in (job.add, job.append):
            with pytest.raises(ValueError, match="not a plain relative path"):
                store(place.sent("job's"), name)
    with pytest.raises(ValueError, match="leads out"):
        job.add_link("../outside", "link")
    job.add(place.sent("whole"), "out/new")
    job.append(place.sent("added"), "file")
    job.add_folder("out/folder")
    job.remove("out/file")
    assert {path.name: path.read_text() for path in outside.iterdir()} == {"file": "untouched"}
    assert (place.aside / "conflicts/out.2/new").read_text() == "whole"
    assert (place.aside / "conflicts/file").read_text() == "added"


def test_of_two_jobs_the_later_has_the_place_and_a_loop_keeps_one_copy_of_each(place):
    first, second = place.job(), place.job()
    for turn in range(3):
        first.add(place.sent(f"first {turn}"), "a")
        second.add(place.sent(f"second {turn}"), "a")
    kept = {"aside/replaced/a": "first 2", "aside/replaced/a.2": "second 1"}
    assert place.files() == {"here/a": "second 2", **kept}
    assert "a was written by more than one job" in second.new_warnings()[0]
    assert second.new_warnings() == []


def test_a_job_that_rewrites_a_log_loses_no_other_jobs_lines(place):
    first, second = place.job(), place.job()
    for turn in range(2):
        first.append(place.sent(f"first {turn}\n"), "log")
        second.append(place.sent(f"second {turn}\n"), "log")
        first.add(place.sent(""), "log")
    assert place.files() == {
        "here/log": "",
        "aside/replaced/log": "first 0\nsecond 0\n",
        "aside/replaced/log.2": "first 1\nsecond 1\n",
    }


def test_a_jobs_appends_follow_its_file_into_conflicts(place):
    (place.here / "a").write_text("mine")
    job = place.job()
    for text in ("old", "new"):
        job.add(place.sent(text), "a")
    job.append(place.sent(" and more"), "a")
    assert place.files() == {"here/a": "mine", "aside/conflicts/a": "new and more"}


@pytest.mark.parametrize(
    ("name", "texts", "joined"),
    [
        ("a.csv", ["name,loss\nx,0.5\n", "name,loss\ny,1e-3\n"], "name,loss\nx,0.5\ny,1e-3\n"),
        ("a.csv", ["x,1\n", "x,1\ny,2\n"], "x,1\nx,1\ny,2\n"),
        ("a.csv", ["done\ndone\n", "done\n"], "done\ndone\ndone\n"),
        ("a.log", ["start\n1\n", "start\n2\n"], "start\n1\nstart\n2\n"),
    ],
)
def test_a_table_has_one_header_and_all_its_rows(place, name, texts, joined):
    for text in texts:
        place.job().append(place.sent(text), name)
    assert place.files() == {f"here/{name}": joined}


def test_a_file_that_was_not_shipped_outlasts_jobs_that_make_and_remove_its_like(place):
    (place.here / "data.zip").write_text("download")
    jobs = place.job(), place.job()
    for job in jobs:
        job.add(place.sent("download"), "data.zip")
    for job in jobs:
        job.remove("data.zip")
    assert place.files() == {"here/data.zip": "download"}


def test_jobs_that_each_clear_a_shipped_log_keep_all_their_new_lines(place):
    (place.here / "log").write_text("old\n")
    jobs, shipped = (place.job(), place.job()), digest(str(place.here / "log"))
    for job in jobs:
        job.remove("log", shipped)
    for index, job in enumerate(jobs):
        job.append(place.sent(f"{index}\n"), "log")
    assert place.files() == {"here/log": "0\n1\n", "aside/replaced/log": "old\n"}
