"""Very many, very large and very deep files, from workers and from a run to the user's folder."""

import os
import shutil
import textwrap
import time
from pathlib import Path

import pytest
from driver.test_files import START
from gauges import Gauges
from runs.test_fetching import Job

from roving._runner.changes import digest

pytestmark = pytest.mark.timeout(120)

FOLDERS, FILES_IN_EACH, LARGE_MEGABYTES, DEPTH = 3000, 10, 1024, 100
DEEP = os.path.join(*"d" * DEPTH)


def write_small_files(top, folders):
    for folder in folders:
        os.makedirs(place := os.path.join(top, "out", str(folder)))
        for number in range(FILES_IN_EACH):
            Path(place, str(number)).write_text(f"{folder} {number}")


def count_small_files(top):
    paths = list(Path(top).glob("out/*/*"))
    assert all(path.read_text() == f"{path.parent.name} {path.name}" for path in paths)
    return len(paths)


def write_large_and_deep_files(top):
    os.makedirs(os.path.join(top, DEEP))
    Path(top, DEEP, "leaf").write_text("deep")
    with open(os.path.join(top, "large"), "wb") as file:
        for _ in range(LARGE_MEGABYTES // 64):
            file.write(os.urandom(1 << 20) * 64)
    return digest(os.path.join(top, "large"))


@pytest.fixture
def gauges():
    began = time.monotonic()
    with Gauges() as gauges:
        yield gauges
    print(f"\n{time.monotonic() - began:.0f} s; {gauges.most_megabytes:.0f} MB at most")
    assert gauges.most_megabytes < 700


@pytest.fixture
def run(scripts, supervised, gauges, monkeypatch, tmp_path_factory):
    """Run a program whose workers have copies of its folder, and that must give no warning."""
    monkeypatch.setenv("TMPDIR", str(tmp_path_factory.mktemp("jobs")))
    source = Path(__file__).read_text()
    helpers = source[source.index("FOLDERS, ") : source.index("@pytest.fixture")]

    def run(program):
        imports = "from roving._runner.changes import digest\n"
        said = scripts.run(START + imports + helpers + textwrap.dedent(program)).stderr
        assert [line for line in said.splitlines() if not line.startswith("Shipping")] == []

    yield run
    shutil.rmtree(scripts.folder)


def test_workers_write_small_files_that_later_workers_read_and_delete(run):
    run("""
        with roving.Pool(3) as pool:
            pool.starmap(write_small_files, [(".", range(n, FOLDERS, 30)) for n in range(30)])
        assert count_small_files(".") == FOLDERS * FILES_IN_EACH
        with roving.Pool(1) as pool:
            assert pool.apply(count_small_files, ["."]) == FOLDERS * FILES_IN_EACH
            pool.apply(shutil.rmtree, ["out"])
            assert not os.path.exists("out")
    """)


def test_a_worker_writes_a_large_file_and_a_deep_one(run):
    run("""
        with roving.Pool(1) as pool:
            assert pool.apply(write_large_and_deep_files, ["."]) == digest("large")
        os.remove("large")
        with roving.Pool(1) as pool:
            assert pool.apply(read, [f"{DEEP}/leaf"]) == "deep"
    """)


def test_many_jobs_append_to_one_table(run):
    run("""
        def add(row):
            write("t.csv", ("" if os.path.exists("t.csv") else "row,square\\n"), "a")
            write("t.csv", f"{row},{row * row}\\n", "a")
        with roving.Pool(12) as pool:
            pool.map(add, range(20_000), chunksize=20)
        header, *rows = read("t.csv").splitlines()
        assert header == "row,square"
        assert sorted(rows) == sorted(f"{row},{row * row}" for row in range(20_000))
    """)


def test_a_run_brings_home_all_of_them_and_the_next_deletes_them(tmp_path, gauges, monkeypatch):
    monkeypatch.setenv("ROVING_HOME", str(tmp_path / "home"))
    (home := tmp_path / "project").mkdir()
    monkeypatch.chdir(home)
    job = Job(tmp_path, "a")
    write_small_files(job.work, range(FOLDERS))
    large = write_large_and_deep_files(job.work)
    job.fetch_changes()
    assert count_small_files(home) == FOLDERS * FILES_IN_EACH
    assert (digest("large"), Path(DEEP, "leaf").read_text()) == (large, "deep")
    os.remove("large")
    job = Job(tmp_path, "b", left_out=["d"])
    shutil.rmtree(job.work / "out")
    job.fetch_changes()
    assert not os.path.exists("out")
    assert count_small_files("runs/fit/replaced") == FOLDERS * FILES_IN_EACH
    shutil.rmtree(tmp_path)
