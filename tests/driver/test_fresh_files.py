"""What running jobs see of the files that the driver and other jobs have changed."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import sharing_files
from driver.test_files import kept
from driver.test_files import run as run
from support import wait_until

from roving._bundle.merging import LiveMerge
from roving._runner import changes, file_sender, file_sync

pytestmark = [pytest.mark.one_pass, pytest.mark.usefixtures("supervised")]

NO_ALLOWANCE = "import roving._core.file_sync; roving._core.file_sync._ALLOWANCE = 0"
NO_INOTIFY = "import ctypes, roving._runner.changes as c; c.Inotify = lambda: ctypes.CDLL('none')"
# Listing by a descriptor fetches nothing.
HERE = "def here(): return sorted(os.listdir(os.open(os.curdir, os.O_RDONLY)))"
EITHER_WAY = pytest.mark.parametrize("setup", ["", NO_ALLOWANCE], ids=["sent", "asked for"])


@pytest.mark.slow
@pytest.mark.parametrize(
    "setup", ["", NO_ALLOWANCE, NO_INOTIFY], ids=["sent", "asked for", "without inotify"]
)
def test_jobs_share_files_as_processes_on_a_laptop_do(run, tmp_path, tmp_path_factory, setup):
    sharing_files.prepare(laptop := tmp_path_factory.mktemp("laptop"))
    (laptop / "script.py").touch()
    shutil.copytree(laptop, tmp_path, dirs_exist_ok=True)
    words = sys.executable, "sharing_files.py", "multiprocessing", "100000"
    expected = subprocess.check_output(words, cwd=laptop, text=True)
    program = f"""
        import contextlib, io, sharing_files
        {setup}
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            sharing_files.main(roving, 100000)
        assert printed.getvalue() == {expected!r}, printed.getvalue()
    """
    assert run(program) == ""


@EITHER_WAY
def test_a_running_job_follows_the_drivers_folders_but_gets_nothing_private(run, setup):
    program = f"""
        {setup}
        def tree():
            return sorted(str(path) for path in Path().rglob("*") if "pycache" not in str(path))
        with roving.Pool(1) as pool:
            pool.apply(write, ("ignored/by a worker", "worker's"))
            os.makedirs("new/deep")
            os.mkdir("out")
            Path("new/deep/a").write_text("a")
            os.symlink("new/deep", "link")
            assert pool.apply(read, ["link/a"]) == "a"
            os.rename("new", "moved")
            os.remove("link")
            private = ".env", "id_rsa", "a.secret", "ignored/by the driver", "ignored/by a worker"
            for name in (*private, "module.py"):
                Path(name).write_text("driver's")
            Path("shipped").write_text("-----BEGIN PRIVATE KEY-----\\n" + "A" * 64)
            os.symlink(".env", "leak")
            assert pool.map(read, [*private, "shipped", "leak"]) == [None] * 7
            assert pool.apply(read, ["module.py"]) == "old"
            found = pool.apply(tree)
            folders = "ignored", "moved", "moved/deep"
            files = ".gitignore", "module.py", "moved/deep/a", "script.py"
            assert set(found) - {{"leak"}} == {{*folders, *files}}, found
            pool.apply(lambda: open("out/result", "w").close())
            assert os.listdir("out") == ["result"]
    """
    ignored = {".gitignore": "ignored/\nout/\n*.secret"}
    assert run(program, shipped="old", **{"module.py": "old"}, **ignored) == ""


@pytest.mark.slow
@EITHER_WAY
def test_no_line_is_lost_while_a_log_is_updated_under_its_writers(run, setup):
    program = f"""
        {setup}
        def add(row):
            write("reopened", f"{{row}}\\n", "a")
            if "log" not in vars(sys):
                sys.log = open("held", "a", 1)
            print(row, file=sys.log)
            if row % 7 == 0:
                assert all(str(row) in read(name).split() for name in ("reopened", "held"))
        def rows(name):
            return sorted(map(int, read(name).split()))
        roving.init(workers_per_job=2)
        with roving.Pool(4) as pool:
            pool.wait_until_workers_up()
            pool.map(add, range(1500), chunksize=3)
            for name in ("reopened", "held"):
                assert rows(name) == list(range(1500))
                assert pool.map(rows, [name] * 4, chunksize=1) == [rows(name)] * 4
    """
    assert run(program) == ""


def test_a_copy_that_cannot_be_updated_is_kept_and_cannot_be_read(run):
    program = """
        def hold():
            sys.held = open("held", "w")
        def finish():
            with sys.held:
                sys.held.write("worker's")
        with roving.Pool(1) as pool:
            pool.apply(hold)
            pool.apply(write, ("ignored", "worker's", "a"))
            Path("held").write_text("driver's")
            for name in ("held", "ignored"):
                (result := pool.apply_async(read, [name])).wait()
                assert not result.successful()
                try:
                    result.get()
                except RuntimeError as error:
                    assert str(error).startswith(f"{name} has changed on the driver")
            pool.apply(finish)
            assert pool.apply(read, ["held"]) == "driver's"
        assert read(roving.run_dir() / "conflicts/held") == "worker's"
    """
    assert run(program, ignored="old", **{".gitignore": "ignored"}).startswith("held has changed")


@pytest.mark.slow
def test_outputs_are_not_all_sent_to_every_job(run):
    program = """
        def produce(name):
            barrier.wait()
            for number in range(600):
                write(f"out/{name}{number}", name)
            with open(f"{name}.bin", "wb") as file:
                file.truncate(20 << 20)
        def count(_):
            barrier.wait()
            return sum(len(os.listdir(os.open(f, os.O_RDONLY))) for f in (".", "out"))  # No fetch.
        def read_all(_):
            barrier.wait()
            return len(os.listdir("out")), len(read("a.bin") + read("b.bin"))
        barrier = roving.Barrier(2)
        with roving.Pool(2) as pool:
            pool.map(produce, "ab", chunksize=1)
            assert max(pool.map(count, "ab", chunksize=1)) <= 603 + 256
            assert pool.map(read_all, "ab", chunksize=1) == [(1200, 40 << 20)] * 2
    """
    assert run(program) == ""


def test_a_job_keeps_its_outputs_that_have_no_place_at_home(run, tmp_path, tmp_path_factory):
    (tmp_path / "scratch").symlink_to(tmp_path_factory.mktemp("elsewhere"))
    program = """
        with roving.Pool(1) as pool:
            pool.apply(os.mkdir, ["scratch"])
            pool.apply(shell, ["echo worker > scratch/a"])
            Path("ignored").write_text("driver")
            pool.apply(write, ("ignored", "worker"))
            assert pool.map(read, ["scratch/a", "ignored"]) == ["worker\\n", "worker"]
    """
    assert "conflicts" in run(program, **{".gitignore": "ignored"})


def test_child_programs_and_sqlite_find_a_file_whose_old_copy_was_taken_away(run):
    program = f"""
        {NO_ALLOWANCE}
        import sqlite3
        def insert():
            database = sqlite3.connect("db")
            database.executescript("create table if not exists t(x); insert into t values(0)")
            count = database.execute("select count(*) from t").fetchone()[0]
            database.close()
            return count
        with roving.Pool(1) as pool:
            pool.apply(int)
            Path("log").write_text(text := "driver\\n" * 20000)
            pool.apply(shell, ["echo worker >> log"])
            assert read("log") == text + "worker\\n"
            assert [insert(), pool.apply(insert), insert()] == [1, 2, 3]
    """
    assert run(program, log="old\n") == ""


def test_a_job_that_reads_a_database_leaves_the_drivers_connection_whole(run):
    program = """
        import sqlite3
        def count():
            database = sqlite3.connect("db")
            count = database.execute("select count(*) from t").fetchone()[0]
            database.close()
            return count
        with roving.Pool(1) as pool:
            pool.apply(int)
            database = sqlite3.connect("db", isolation_level=None)
            database.executescript("pragma journal_mode=wal; create table t(x)")
            for rows in (1, 2, 3):
                database.execute("insert into t values(0)")
                assert pool.apply(count) == rows
            database.execute("insert into t values(0)")
            database.close()
        assert count() == 4
    """
    run(program)


def test_a_file_that_the_driver_is_writing_does_not_make_way(run):
    program = f"""
        {NO_ALLOWANCE}
        with roving.Pool(1) as pool:
            pool.apply(int)
            with open("log", "w", 1) as log:
                print("before", file=log)
                pool.apply(write, ("log", "worker"))
                print("after", file=log)
        assert read("log") == "before\\nafter\\n"
    """
    assert run(program).startswith("log has changed here")


@pytest.mark.slow
def test_an_outdated_copy_can_be_touched_and_removed(run):
    program = """
        with roving.Pool(1) as pool:
            pool.apply(write, ("ignored", "worker's", "a"))
            pool.apply(os.chmod, ("ignored", 0o600))
            pool.apply(os.utime, ["ignored"])
            pool.apply(os.remove, ["ignored"])
    """
    run(program, ignored="old", **{".gitignore": "ignored"})


@pytest.mark.slow
def test_a_folder_that_a_job_removed_does_not_come_back(run):
    program = """
        os.mkdir("out")
        for name in ("out/shipped", "out/ignored"):
            Path(name).touch()
        with roving.Pool(1) as pool:
            pool.apply(shutil.rmtree, ["out"])
            pool.apply(os.mkdir, ["out"])
    """
    run(program, **{".gitignore": "ignored"})


@pytest.mark.slow
def test_only_a_file_that_has_not_changed_since_the_task_makes_way(run, tmp_path):
    program = f"""
        {NO_ALLOWANCE}
        def work():
            write_at_home("both", "driver's")
            write("both", "worker's")
            write("earlier", "worker's")
        with roving.Pool(1) as pool:
            pool.apply(int)
            Path("earlier").write_text("driver's")
            pool.apply(work)
        assert (read("both"), read("earlier")) == ("driver's", "worker's")
    """
    run(program)
    assert kept(tmp_path, "conflicts") == {"both": "worker's"}
    assert kept(tmp_path, "replaced") == {"earlier": "driver's"}


@pytest.mark.slow
def test_a_log_that_was_read_once_is_not_sent_with_every_task(run):
    program = f"""
        {NO_ALLOWANCE}
        {HERE}
        with roving.Pool(1) as pool:
            pool.apply(int)
            with open("log", "a", 1) as log:
                print("line" * 20000, file=log)
                assert pool.apply(read, ["log"]) == read("log")
                print("more", file=log)
                assert "log" not in pool.apply(here)
                assert pool.apply(read, ["log"]) == read("log")
    """
    assert run(program) == ""


def test_a_folder_that_holds_only_a_volume_is_not_cleared(tmp_path, monkeypatch):
    (tmp_path / "volume").mkdir()
    monkeypatch.setattr(changes, "is_wanted", lambda path, facts: False)
    assert not file_sync._holds_anything(str(tmp_path))
    monkeypatch.setattr("os.path.ismount", lambda path: path.endswith("volume"))
    assert file_sync._holds_anything(str(tmp_path))


@pytest.mark.slow
def test_h5py_adds_to_a_file_that_was_withheld(run):
    pytest.importorskip("h5py")
    program = f"""
        {NO_ALLOWANCE}
        import h5py
        def add(name):
            with h5py.File("data.h5", "a") as file:
                file[name] = 0
                return sorted(file)
        with roving.Pool(1) as pool:
            pool.apply(int)
            add("a")
            assert pool.apply(add, "b") == ["a", "b"] and add("c") == ["a", "b", "c"]
    """
    assert run(program) == ""


@pytest.mark.parametrize("ending", ["FileNotFoundError", "ZeroDivisionError"])
def test_a_wait_for_a_file_ends_with_the_supervisor_or_a_handlers_error(tmp_path, ending):
    for name in ("code", "withheld"):
        (tmp_path / name).mkdir()
    os.mkfifo(tmp_path / "wanted")
    hook = Path(changes.__file__).with_name("open_hook")
    variables = {"ROVING_PARCEL": str(tmp_path), "PYTHONPATH": str(hook)}
    program = "import signal; signal.signal(signal.SIGALRM, lambda *_: 1 / 0); open('code/a')"
    with open(tmp_path / "wanted", "r+b", 0) as requests:
        words = sys.executable, "-c", program
        child = subprocess.Popen(words, cwd=tmp_path, env=variables, stderr=subprocess.PIPE)
        try:
            requests.readline()
            if ending == "ZeroDivisionError":
                wait_until(lambda: psutil.Process(child.pid).status() == psutil.STATUS_SLEEPING)
                child.send_signal(signal.SIGALRM)
            else:
                requests.close()
            assert child.communicate(timeout=60)[1].splitlines()[-1].decode().startswith(ending)
        finally:
            child.kill()


@pytest.mark.slow
def test_a_withheld_file_that_is_written_anew_can_be_read_while_it_is_open(run):
    program = f"""
        {NO_ALLOWANCE}
        def rewrite():
            with open("large", "w") as file:
                print("w" * (2 << 20), file=file, flush=True)
                return read("large")[0]
        with roving.Pool(1) as pool:
            pool.apply(int)
            Path("large").write_text("d" * (1 << 20))
            assert pool.apply(rewrite) == "w" == read("large")[0]
    """
    run(program, large="old")


def test_a_first_append_keeps_a_log_that_is_begun_here_at_that_moment(tmp_path, monkeypatch):
    source, log = tmp_path / "source", tmp_path / "log"
    source.write_text("job's\n")
    merge = LiveMerge(str(tmp_path), 0, str, {})
    monkeypatch.setattr(os, "makedirs", lambda *_, **__: log.write_text("driver's\n"))
    merge.append(str(source), "log")
    assert log.read_text() == "driver's\njob's\n"


def test_without_inotify_each_kind_of_task_finds_the_files_written_for_it(run):
    program = f"""
        {NO_INOTIFY}
        def names():
            for text in "abc":
                Path(text).write_text(text)
                yield text
        calls = (
            lambda: pool.map(read, ["input"])[0],
            lambda: pool.apply_async(read, ["input"], affinity=0).get(),
            lambda: pool.map_batches(lambda names: [*map(read, names)], ["input"])[0],
        )
        with roving.Pool(1) as pool:
            pool.apply(int)
            for number, call in enumerate(calls):
                Path("input").write_text(str(number))
                assert call() == str(number)
            assert list(pool.imap(read, names())) == ["a", "b", "c"]
    """
    assert run(program) == ""


@pytest.mark.slow
def test_a_child_program_finds_all_that_was_withheld_and_no_old_copy_is_left(run):
    program = f"""
        {NO_ALLOWANCE}
        {HERE}
        def spawn(line):
            os.waitpid(os.posix_spawn("/bin/sh", ["sh", "-c", line], os.environ), 0)
        with roving.Pool(1) as reader, roving.Pool(1) as writer:
            reader.apply(int)
            writer.apply(write, ("log", "0", "a"))
            assert "log" not in reader.apply(here)
            for turn, start in enumerate((shell, os.system, spawn), 1):
                writer.apply(write, ("log", str(turn), "a"))
                writer.apply(write, (f"out{{turn}}/part", "job's "))
                Path(f"input{{turn}}").write_text("driver's ")
                reader.apply(start, [f"cat input{{turn}} out{{turn}}/* log > seen"])
                assert read("seen") == "driver's job's old" + "0123"[: turn + 1], read("seen")
    """
    assert run(program, log="old") == ""


@pytest.mark.slow
@pytest.mark.parametrize("use", ["Path('input').read_text()", "os.read(os.open('input', 0), 9)"])
def test_a_file_that_is_withheld_just_as_it_is_opened_is_fetched(run, use):
    program = f"""
        {NO_ALLOWANCE}
        def work():
            def pause(event, arguments):  # It runs after Roving's hook, and before the opening.
                if event == "open" and str(arguments[0]) == "input" and pauses:
                    pauses.pop()
                    barrier.wait(), barrier.wait()
            pauses = [1]
            sys.addaudithook(pause)
            return os.fsdecode({use})[:9]
        barrier = roving.Barrier(2)
        with roving.Pool(1) as pool:
            result = pool.apply_async(work)
            barrier.wait()
            Path("input").write_text("new" * 50000)
            barrier.wait()
            assert result.get() == "new" * 3
    """
    assert run(program, input="old") == ""


@pytest.mark.slow
def test_a_database_that_cannot_be_updated_cannot_be_connected_to(run):
    program = """
        import sqlite3, unittest
        def connect():
            sys.database = sqlite3.connect("db", isolation_level=None)
        connect()
        sys.database.execute("create table t(x)")
        with roving.Pool(1) as pool:
            pool.apply(connect)
            sys.database.execute("insert into t values(0)")
            with unittest.TestCase().assertRaisesRegex(RuntimeError, "db has changed on the"):
                pool.apply(connect)
    """
    assert run(program) == ""


def test_a_link_is_replaced_in_one_step(run):
    program = """
        from roving._runner.changes import Inotify
        def watch():
            sys.watcher = Inotify()
            sys.watcher.watch(".", ".", 0x200)  # deletions
        os.symlink("a", "latest")
        with roving.Pool(1) as pool:
            pool.apply(watch)
            os.symlink("b", "next")
            os.replace("next", "latest")
            assert pool.apply(lambda: (read("latest"), [*sys.watcher.read()])) == ("b", [])
    """
    assert run(program, a="a", b="b") == ""


def test_long_notes_are_emptied_and_what_matters_of_them_is_remembered(tmp_path):
    notes = file_sender._Notes(str(path := tmp_path / "opened"))
    temporary = b"".join(b"-1 code/%d.tmp\0" % number for number in range(70_000))
    path.write_bytes(b"5 code/log\0-1 code/model\0" + temporary)
    notes.read()
    notes.shorten(lambda name: name == "code/model")
    assert path.stat().st_size == 0
    path.write_bytes(b"-1 code/later\0")
    notes.read()
    assert notes.is_appended == {"code/log": True, "code/model": False, "code/later": False}
    assert notes.rewritten == {"code/model", "code/later"}
