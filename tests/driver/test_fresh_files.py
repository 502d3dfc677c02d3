"""What running jobs see of the files that the driver and other jobs have changed."""

import shutil
import subprocess
import sys

import pytest
import sharing_files
from driver.test_files import run as run

pytestmark = [pytest.mark.one_pass, pytest.mark.usefixtures("supervised")]

NO_ALLOWANCE = "import roving._core.file_sync; roving._core.file_sync._ALLOWANCE = 0"
NO_INOTIFY = "import ctypes, roving._runner.changes as c; c.Inotify = lambda: ctypes.CDLL('none')"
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
            return int(subprocess.getoutput("ls out/* *.bin | wc -l"))
        def read_all(_):
            barrier.wait()
            return len(os.listdir("out")), len(read("a.bin") + read("b.bin"))
        barrier = roving.Barrier(2)
        with roving.Pool(2) as pool:
            pool.map(produce, "ab", chunksize=1)
            assert max(pool.map(count, "ab", chunksize=1)) <= 601 + 256
            assert pool.map(read_all, "ab", chunksize=1) == [(1200, 40 << 20)] * 2
    """
    assert run(program) == ""
