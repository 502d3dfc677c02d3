"""What workers and replicas write in their jobs' copies of the working folder.

Local jobs are given a code bundle here, so each has a copy as it would in a container.
"""

import os
import textwrap
import time

import pytest
from support import wait_until, without_lost_jobs

pytestmark = [pytest.mark.one_pass, pytest.mark.usefixtures("supervised")]

START = """
import os, shutil, signal, subprocess, sys, time, roving
from pathlib import Path
from roving.backends._local import LocalBackend
LocalBackend.isolated = True
HOME = os.getcwd().encode()  # As text it would become the job's own folder.
def write(name, text, mode="w"):
    assert os.getcwdb() != HOME
    os.makedirs(os.path.dirname(name) or ".", exist_ok=True)
    with open(name, mode) as file:
        file.write(text)
def read(name):
    return Path(name).read_text() if os.path.exists(name) else None
def write_at_home(name, text):
    # In a task, this changes the driver's file with no message after it.
    Path(os.fsdecode(HOME), name).write_text(text)
def shell(line):
    subprocess.run(line, shell=True, check=True)
def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)
"""


@pytest.fixture
def run(scripts, monkeypatch, tmp_path_factory):
    """Run a program whose checks are its own, and return its warnings."""
    monkeypatch.setenv("TMPDIR", str(tmp_path_factory.mktemp("jobs")))

    def run(source, **shipped):
        for name, text in shipped.items():
            (scripts.folder / name).write_text(text)
        said = scripts.run(START + textwrap.dedent(source)).stderr
        lines = without_lost_jobs(said).splitlines()
        assert not list(scripts.folder.rglob("*.roving-partial"))
        return "\n".join(line for line in lines if not line.startswith("Shipping"))

    return run


def kept(folder, kind):
    return {path.name: path.read_text() for path in folder.glob(f"runs/*/{kind}/*")}


@pytest.mark.slow
def test_files_are_there_when_the_result_or_the_message_is(run):
    program = """
        def produce(queue):
            write("from a process", "queued")
            queue.put("from a process")
            time.sleep(600)
        with roving.Pool(1) as pool:
            for turn in range(200):
                pool.apply(write, ("out/deep/a", str(turn % 10)))
                assert read("out/deep/a") == str(turn % 10)
            os.remove("out/deep/a")
            pool.apply(write, ("out/deep/a", "9"))
            assert read("out/deep/a") == "9"
            pool.apply(shell, ("echo new > shipped; echo 1 > b; chmod +x b; ln -s $PWD/b c",))
            assert read("shipped") == "new\\n" and os.readlink("c") == "b"
            assert os.access("b", os.X_OK)
            pool.apply(shell, ("mv out moved; rm c; mkdir c empty __pycache__; touch c/d x.tmp",))
            pool.apply(write, ("moved/deep/e", ""))
            assert sorted(os.listdir("moved/deep")) == ["a", "e"] and read("c/d") == ""
            assert sorted(os.listdir()) == ["b", "c", "empty", "moved", "script.py", "shipped"]
            pool.apply(lambda: (roving.run_dir() / "kept").write_text("in the run folder"))
            assert read(roving.run_dir() / "kept") == "in the run folder"
        queue = roving.Queue()
        roving.Process(target=produce, args=(queue,), daemon=True).start()
        assert read(queue.get()) == "queued"
    """
    assert run(program, shipped="old") == ""


def test_appends_are_joined_and_rewrites_are_not(run, tmp_path):
    program = """
        def work(index, barrier):
            barrier.wait()
            if not os.path.exists("begun.txt"):
                write("begun.txt", "header\\n")
            write("extended", f"header\\nall of {index}\\n")
            write("alike", "the same")
            for row in range(3):
                for name in ("new.log", "begun.txt", "old.log"):
                    write(name, f"{index}{row}\\n", "a")
                shell(f"echo {index}{row} >> by_shell")
                barrier.wait()
        with roving.Pool(2) as pool:
            pool.wait_until_workers_up()
            print("driver", file=open("old.log", "a"), flush=True)
            pool.starmap(work, enumerate([roving.Barrier(2)] * 2), chunksize=1)
    """
    said = run(program, **dict.fromkeys(("old.log", "by_shell", "extended"), "header\n"))
    rows = ["00", "01", "02", "10", "11", "12"]
    starts = {"new.log": [], "old.log": ["header", "driver"]}
    for name in ("new.log", "old.log", "begun.txt", "by_shell"):
        lines = (tmp_path / name).read_text().split()
        assert (lines[:-6], sorted(lines[-6:])) == (starts.get(name, ["header"]), rows)
    versions = {(tmp_path / "extended").read_text(), *kept(tmp_path, "replaced").values()}
    assert versions == {"header\nall of 0\n", "header\nall of 1\n"}
    assert said.startswith("extended was written by more than one job.")
    assert "\n" not in said


def test_what_the_driver_changes_during_a_task_stays_and_nothing_leaves_the_folder(run, tmp_path):
    program = """
        def clash():
            with open("only read", "r+"), open("shipped", "w") as old, open("new", "w") as new:
                for name in ("shipped", "new", "only read"):
                    write_at_home(name, "driver's")
                old.write("worker's"), new.write("worker's")
        with roving.Pool(1) as pool:
            pool.apply(clash)
            pool.apply(os.symlink, ("/tmp", "link"))
            assert pool.map(read, ["shipped", "new", "only read"]) == ["driver's"] * 3
        assert read("shipped") == read("new") == "driver's" and not os.path.lexists("link")
    """
    said = run(program, **{"shipped": "old", "only read": "old"})
    assert kept(tmp_path, "conflicts") == {"shipped": "worker's", "new": "worker's"}
    assert "shipped has changed here" in said
    assert "link (it is a link that leads out of the folder) could not be brought" in said


def test_an_ignored_file_gives_way_only_if_it_is_older_than_the_program(run, tmp_path):
    program = """
        import library
        with roving.Pool(1) as pool:
            pool.apply(library.save)
        print("the driver's", file=library.log, flush=True)
        assert (read("open.log"), read("last.log")) == ("begun\\nthe driver's\\n", "this run's")
    """
    library = """
        log = open("open.log", "w")
        if "ROVING_PARCEL" not in __import__("os").environ:
            print("begun", file=log, flush=True)
        def save():
            with open("last.log", "w") as file:
                file.write("this run's")
    """
    (tmp_path / "last.log").write_text("the last run's")
    # A process's start is known only to a hundredth of a second.
    wait_until(lambda: time.time() > (tmp_path / "last.log").stat().st_ctime + 0.02)
    said = run(program, **{"library.py": textwrap.dedent(library), ".gitignore": "*.log"})
    assert kept(tmp_path, "replaced") == {"last.log": "the last run's"}
    assert said.startswith("last.log was not shipped")
    assert "open.log" not in said


def test_new_workers_read_the_drivers_data_and_earlier_workers_but_frozen_code(run):
    program = """
        with roving.Pool(1) as pool:
            pool.apply(write, ("ignored/by a worker", "worker's"))
        os.mkdir("made")
        os.remove("removed")
        names = "shipped", "made/new", "module.py", ".env", "ignored/by the driver"
        for name in names:
            Path(name).write_text("new")
        Path("large").write_bytes(bytes(2 << 20))
        with roving.Pool(2) as pool:
            found = pool.map(read, [*names, "removed", "ignored/by a worker"])
            assert found == ["new", "new", "old", None, None, None, "worker's"], found
            pool.apply(shell, ("test ! -e large",))
            assert pool.apply(os.path.getsize, ("large",)) == 2 << 20
            pool.apply(write, ("made/new", "newer"))
        assert read("made/new") == "newer"
    """
    shipped = dict.fromkeys(("shipped", "removed", "module.py"), "old")
    shipped |= {".gitignore": "ignored/", "roving.toml": "ship_limit = 1"}
    said = run(program, **shipped)
    assert said.startswith("A job has started a program without all")
    assert "\n" not in said


def test_a_file_that_only_the_driver_has_is_explained(run):
    program = """
        def notes(path, change=str):
            try:
                pool.apply(lambda: open(change(path)))
            except FileNotFoundError as error:
                return "".join(getattr(error, "__notes__", []))
        with roving.Pool(1) as pool:
            assert notes("late") == ""
            Path("late").touch()
            assert notes("late").startswith("The driver has late, but a job has only a copy")
            assert notes("late", os.path.abspath).startswith(f"The driver has {os.getcwd()}/late")
            assert "`include`" in notes("ignored")
    """
    assert run(program, ignored="", **{".gitignore": "ignored\nlate"}) == ""


def test_workers_write_in_folders_that_were_not_shipped(run, tmp_path, monkeypatch):
    program = """
        for folder in ("empty/deep", "full/deep", "data", OUT := roving.run_dir() / "plots"):
            os.makedirs(folder)
        for name in ("full/old", "data/old"):
            Path(name).touch()
        def work():
            assert not os.path.exists("data")  # It must not pass for an empty folder.
            shell(f"touch empty/deep/a {OUT}/by_global $ROVING_RUN_DIR/plots/by_variable")
            for step in "9876543210":
                open(f"full/deep/{step}", "w").close()
                os.utime(f"full/deep/{step}", (100 - int(step),) * 2)
        with roving.Pool(1) as pool:
            pool.apply(work)
        assert os.listdir("empty/deep") == ["a"]
        assert sorted(os.listdir(OUT)) == ["by_global", "by_variable"]
        assert max(Path("full/deep").iterdir(), key=os.path.getmtime).name == "0"
    """
    monkeypatch.setenv("ROVING_RUN_DIR", str(tmp_path / "runs/given"))
    assert run(program, **{".gitignore": "empty/\nfull/\ndata/"}) == ""


def test_open_files_arrive_however_their_worker_ends(run, tmp_path, monkeypatch):
    program = """
        def hold(name, ending=None):
            file = vars(sys)[name] = open(name, "wb", 0)
            for _ in range(32):
                file.write(bytes(1 << 16))
            (roving.run_dir() / name).write_text(name)
            if ending:
                os.kill(os.getppid() if name == "evicted" else os.getpid(), ending)
                time.sleep(600)
        def check(name):
            assert (os.path.getsize(name), read(roving.run_dir() / name)) == (2 << 20, name)
        with roving.Pool(1, maxtasksperchild=1) as pool:
            pool.map(hold, ["recycled", "terminated"], chunksize=1)
            check("recycled")
        check("terminated")
        for name, ending in [("killed", signal.SIGKILL), ("evicted", signal.SIGTERM)]:
            (process := roving.Process(target=hold, args=(name, ending))).start()
            process.join()
            check(name)
        roving.Process(target=hold, args=("at exit",)).start()
    """
    monkeypatch.setenv("ROVING_RUN_DIR", str(tmp_path / "runs/given"))
    assert run(program) == ""
    assert (tmp_path / "at exit").stat().st_size == 2 << 20
    assert len(os.listdir(tmp_path / "runs/given")) == 5


def test_a_large_file_streams_and_a_lost_job_leaves_no_half_of_one(run):
    program = """
        import glob, psutil, resource
        def save(name, megabytes):
            with open(name, "wb") as file:
                file.truncate(megabytes << 20)
        with roving.Pool(1, retries=0) as pool:
            supervisor = psutil.Process(pool.apply(os.getppid))
            pool.apply(save, ("large", 200))
            assert os.path.getsize("large") == 200 << 20
            os.remove("large")
            assert supervisor.memory_info().rss < 100e6
            assert psutil.Process().memory_info().rss < 100e6
            result = pool.apply_async(save, ("cut off", 100_000))
            wait_until(lambda: glob.glob(".*partial"))
            supervisor.kill()
            result.wait()
            assert not result.successful() and not os.path.exists("cut off")
            wait_until(lambda: not glob.glob(".*partial"))
    """
    assert run(program) == ""


def test_without_inotify_files_still_come_with_the_result(run):
    program = """
        os.mkdir(shadow := os.path.join(os.environ["TMPDIR"], "shadow"))
        Path(shadow, "ctypes.py").write_text("raise ImportError")
        os.environ["PYTHONPATH"] = shadow
        with roving.Pool(1) as pool:
            descriptors = f"/proc/{pool.apply(os.getppid)}/fd"
            assert "inotify" not in subprocess.getoutput(f"ls -l {descriptors}")
            pool.apply(shell, ("echo early > by_shell",))
            assert read("by_shell") == "early\\n"
            for turn in range(20):
                pool.apply(write, ("a", str(turn % 10)))
                pool.apply(write, ("log", "x", "a"))
                assert (read("a"), read("log")) == (str(turn % 10), "x" * (turn + 1))
    """
    assert run(program) == ""


def test_a_file_that_found_no_room_is_sent_again_as_its_worker_ends(run):
    program = """
        from roving._bundle import merging
        def refuse(*arguments):
            raise OSError(28, "No space left on device")
        with roving.Pool(1) as pool:
            pool.apply(write, ("log", "1", "a"))
            append, merging._append = merging._append, refuse
            pool.apply(write, ("log", "2", "a"))
            merging._append = append
            assert read("log") == "1"
        assert read("log") == "12"
    """
    assert run(program).startswith("log (No space left on device) could not be brought")


def test_an_invited_machine_returns_its_files(run):
    program = """
        from roving._core import control
        LocalBackend.isolated = False
        def work(barrier):
            barrier.wait()
            print(os.getcwdb() == HOME, read("late"), file=open("log", "a"), flush=True)
        with roving.Pool(1) as pool:
            invitation = control._answer(["invite"])["invitation"]
            Path("late").write_text("late")
            (door := Path(os.environ["TMPDIR"], "invitation")).write_text(invitation)
            machine = subprocess.Popen([sys.executable, door], cwd=door.parent)
            pool.map(work, [roving.Barrier(2)] * 2, chunksize=1)
            assert sorted(read("log").splitlines()) == ["False late", "True late"]
        assert machine.wait() == 0 and read("log")
    """
    assert run(program) == ""


@pytest.mark.slow
def test_a_group_that_restarts_finds_its_checkpoint_though_its_job_was_lost(run, tmp_path):
    replica = """
        import os, signal, sys, time
        from pathlib import Path
        def wait_for(name, text):
            path = Path(os.environ["PROJECT"], name)
            while not (path.exists() and text in path.read_text()):
                time.sleep(0.01)
        rank, attempt = os.environ["RANK"], os.environ["TORCHELASTIC_RESTART_COUNT"]
        saved = Path("ignored/step"), Path(os.environ["ROVING_RUN_DIR"], "step")
        assert not os.path.samefile(".", os.environ["PROJECT"])
        with open("log", "a") as log:
            print(rank, attempt, *(path.exists() and path.read_text() for path in saved), file=log)
        if rank == "0" and attempt != "2":
            wait_for("log", f"1 {attempt}")
            os.makedirs("ignored", exist_ok=True)
            for path in (saved[1].with_name("run.json"), *saved):
                path.write_text(f"saved-{attempt}")
            if attempt == "0":
                sys.exit(1)
            wait_for("runs/group/step", "saved-1")
            wait_for("runs/group/worker-0-run.json", "saved-1")
            os.kill(os.getppid(), signal.SIGKILL)
        if attempt != "2":
            time.sleep(600)
    """
    # The controller is another process, which must ship its code and hide its run folder.
    site = """
        import os, sys
        if "controller" in str(sys.orig_argv):
            from roving.backends._local import LocalBackend
            from roving._groups.replica import Replica
            LocalBackend.isolated, run = True, Replica.run
            Replica.run = lambda self, **orders: run(self, **orders | {"marker": "/nowhere"})
    """
    program = """
        LocalBackend.isolated = False
        os.environ["PYTHONPATH"] = os.getcwd()
        options = {"replicas": 2, "restarts": 2, "name": "group", "env": {"PROJECT": os.getcwd()}}
        roving.submit([sys.executable, "replica.py"], **options).result()
    """
    shipped = {"replica.py": replica, "sitecustomize.py": site, ".gitignore": "ignored/"}
    run(program, **{name: textwrap.dedent(text) for name, text in shipped.items()})
    found = ["False False", "saved-0 saved-0", "saved-1 saved-1"]
    lines = [f"{rank} {attempt} {found[attempt]}" for rank in (0, 1) for attempt in range(3)]
    assert sorted((tmp_path / "log").read_text().splitlines()) == lines
    assert (tmp_path / "runs/group/worker-0-run.json").read_text() == "saved-1"
    assert kept(tmp_path, "replaced") == kept(tmp_path, "conflicts") == {}


def test_a_shipped_file_that_is_removed_and_begun_anew_or_appended_to_and_rewritten(run):
    program = """
        with roving.Pool(1) as pool:
            for name in ("cleared", "made anew"):
                pool.apply(os.remove, (name,))
            for name in ("cleared", "sorted"):
                pool.apply(write, (name, "new\\n", "a"))
            pool.apply(write, ("made anew", "new\\n"))
            pool.apply(lambda: write("sorted", " ".join(sorted(read("sorted").split()))))
        found = [read(name) for name in ("cleared", "made anew", "sorted")]
        assert found == ["new\\n", "new\\n", "new old"], found
    """
    assert run(program, **dict.fromkeys(("cleared", "made anew", "sorted"), "old\n")) == ""


def test_shipped_files_that_workers_move_or_delete_are_set_aside(run, tmp_path):
    program = """
        with roving.Pool(2) as pool:
            pool.apply(lambda: (write_at_home("edited", "driver's"), os.remove("edited")))
            pool.apply(shell, ("mv todo done",))
            assert not os.path.exists("todo") and read("done/x") == "old"
        assert read("edited") == "driver's"
    """
    (tmp_path / "todo").mkdir()
    said = run(program, **dict.fromkeys(("todo/x", "edited"), "old"))
    assert [path.read_text() for path in tmp_path.glob("runs/*/replaced/todo/x")] == ["old"]
    assert said.startswith("edited was deleted by the job, but stays here")


def test_clearing_a_jobs_folder_away_removes_nothing_here(run):
    program = """
        with roving.Pool(1) as pool:
            pool.apply(write, ("result", "new"))
            pool.apply(shell, ('rm -r "$PWD"',))
        assert (read("data"), read("result")) == ("old", "new")
    """
    assert "it was deleted on its host" in run(program, data="old")


def test_a_worker_never_reads_the_version_that_the_driver_has_replaced(run):
    program = """
        from roving._bundle import merging
        merging.delivered = lambda folder: ["model.pt"]  # An earlier run's, so it is shipped.
        with roving.Pool(1) as pool:
            assert pool.map(read, ["model.pt", "large"]) == ["old", "old"]
        Path("model.pt").write_text("new")
        Path("large").write_bytes(bytes(2 << 20))
        with roving.Pool(1) as pool:
            found = pool.map(read, ["model.pt", "large"])
            assert found == ["new", "\\0" * (2 << 20)]
    """
    shipped = {"model.pt": "old", "large": "old", ".gitignore": "*.pt"}
    assert run(program, **shipped, **{"roving.toml": "ship_limit = 1"}) == ""


def test_appends_after_another_process_has_rewritten_a_log_are_still_appends(run):
    program = """
        def add():
            write_at_home("log", "header\\ndriver\\n")
            write("log", "worker\\n", "a")
        with roving.Pool(1) as pool:
            pool.apply(write, ("log", "first\\n", "a"))
            rewrite = [sys.executable, "-c", "print('header', file=open('log', 'w'))"]
            pool.apply(subprocess.check_call, [rewrite])
            pool.apply(add)
        assert read("log") == "header\\ndriver\\nworker\\n"
    """
    assert run(program) == ""


def test_a_large_file_that_is_cut_by_its_name_comes_with_the_result(run):
    program = """
        with roving.Pool(1) as pool:
            pool.apply(os.truncate, ("large", 2 << 20))
            assert os.path.getsize("large") == 2 << 20
    """
    assert run(program, large="x" * (3 << 20)) == ""
