"""The driver's locks on its files outlast their being shipped, sent and merged."""

import fcntl
import os

import psutil
import pytest
from driver.test_files import run as run

from roving._bundle import user_files


@pytest.mark.slow
@pytest.mark.one_pass
@pytest.mark.usefixtures("supervised")
def test_the_driver_keeps_its_locks(run):
    program = """
        import fcntl, sqlite3
        def check(step):
            for name in ("db", "db-shm", "rows.csv", "notes.txt"):
                take = f"from fcntl import *; lockf(open('{name}', 'a'), LOCK_EX | LOCK_NB)"
                other = subprocess.run([sys.executable, "-ISc", take], stderr=subprocess.PIPE)
                assert b"BlockingIOError" in other.stderr, (step, name)
        database = sqlite3.connect("db", isolation_level=None)
        database.executescript("pragma journal_mode=wal; create table t(x)")
        files = [open(name, "a", 1) for name in ("rows.csv", "notes.txt")]
        for file in files:
            fcntl.lockf(file, fcntl.LOCK_EX)
        with roving.Pool(1) as pool:
            pool.apply(int)
            check("shipped")
            database.executescript("insert into t values(0); pragma wal_checkpoint")
            for file in files:
                print("driver", file=file)
            assert pool.apply(read, ["notes.txt"]) == "driver\\n"
            check("sent")
            pool.apply(write, ("rows.csv", "worker\\n", "a"))
            pool.apply(write, ("notes.txt", "driver\\n"))
            check("merged")
        assert read("rows.csv") == "driver\\nworker\\n"
    """
    assert run(program) == ""


@pytest.mark.pure
def test_one_descriptor_is_kept_for_a_locked_file_until_it_is_unlocked(tmp_path):
    def descriptors():
        return sum(file.path == os.path.realpath(path) for file in psutil.Process().open_files())

    (path := tmp_path / "locked").write_text("text")
    with open(path, "a") as holder:
        fcntl.lockf(holder, fcntl.LOCK_EX)
        for _ in range(3):
            with user_files.opened(str(path)) as file:
                assert file.read() == b"text"
        assert descriptors() == 2
    user_files.digest(__file__)
    assert descriptors() == 0
