"""Files end up where they would on the laptop, on every backend, however the run is watched."""

import json
import os
import shutil
import subprocess
import sys

import engines
import pytest
import sharing_files
from engines import BACKENDS, BASE_IMAGE, IS_HOSTS_LAB, REMOTE

IN_PLACE = "local", "slurm"
MEGABYTES_PRINTED = 12

# It knows nothing of Roving, but for the variable that names the run folder.
TRAIN = """
    import os, pathlib, sys, time
    status, lines = int(sys.argv[1]), int(sys.argv[2])
    model = pathlib.Path("model.pt")
    step = int(model.read_text()) + 1 if model.exists() else 1
    print("step", step, flush=True)
    model.write_text(str(step))
    pathlib.Path(f"plots/{step}").mkdir(parents=True)
    pathlib.Path(f"plots/{step}/loss é.txt").write_text("falling")
    os.renames(f"todo/{step}", f"done/{step}")
    pathlib.Path(".cache").mkdir(exist_ok=True)
    pathlib.Path(".cache/download").write_text("again")
    with open("history.csv", "a") as history:
        history.write(f"{step}\\n")
    with open(os.path.join(os.environ["ROVING_RUN_DIR"], "steps"), "a") as steps:
        steps.write(f"{step}\\n")
    pathlib.Path("seen").write_text(" ".join(sorted(os.listdir())))
    sys.stdout.write(("x" * 1023 + "\\n") * lines)
    print("done", flush=True)
    time.sleep(float(sys.argv[3]))
    sys.exit(status)
"""
CREDENTIALS = "id_rsa", "kubeconfig", "prod.env", ".pypirc", ".git-credentials"


def attached(user, words):
    assert user(*words, "3", "0", "0", status=3).stdout == "step 1\ndone\n"


def detached(user, words):
    lines = MEGABYTES_PRINTED << 10
    user(*words[:1], "--detach", *words[1:], "0", str(lines), "0")
    assert user.ended("fit") == "finished"
    assert user("logs", "fit").stdout == "step 2\n" + ("x" * 1023 + "\n") * lines + "done\n"
    (listed,) = json.loads(user("ls", "--json").stdout)
    assert listed["needs_fetch"] == (listed["target"] not in IN_PLACE)
    user("fetch", "fit")
    assert "to fetch" not in user("ls").stdout


def client_killed(user, words):
    """Its files come with the next submission, since no one fetches them."""
    terminal = user.start(*words, "0", "0", "3")
    assert [terminal.stdout.readline() for _ in range(2)] == ["step 3\n", "done\n"]
    terminal.kill()
    assert user.ended("fit") == ("failed" if "local" in words else "finished")  # It is the job.
    assert user(*words[:3], "cat", "model.pt").stdout == "3"


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.long_on("kubernetes", "ssh", "ray")
def test_each_run_goes_on_from_the_files_of_the_last(backend, user):
    user.write("train.py", TRAIN)
    user.write(".gitignore", "*.pt\n")
    user.write("history.csv", "step\n")
    for step in "123":
        user.write(f"todo/{step}", step)
    for name in CREDENTIALS:
        user.write(name, "password=hunter2")
    words = "run", "--on", backend, "--name", "fit", "--", "python", "train.py"
    for step, watch in enumerate([attached, detached, client_killed], 1):
        watch(user, words)
        steps = "".join(f"{number}\n" for number in range(1, step + 1))
        assert (user.folder / "model.pt").read_text() == str(step)
        assert (user.folder / f"plots/{step}/loss é.txt").read_text() == "falling"
        assert (user.folder / "history.csv").read_text() == f"step\n{steps}"
        assert (user.folder / "runs/fit/steps").read_text() == steps
        assert len(list(user.folder.glob("todo/*"))) == 3 - step
        assert (user.folder / f"done/{step}").read_text() == str(step)
    assert not [*user.folder.glob("runs/*/conflicts"), *user.folder.glob("todo")]
    replaced = sorted(path.name for path in user.folder.glob("runs/*/replaced/**/*"))
    assert replaced == ([] if backend in IN_PLACE else ["1", "2", "3", "todo"])
    if backend not in IN_PLACE:
        assert not (user.folder / ".cache").exists()
        assert set(CREDENTIALS).isdisjoint((user.folder / "seen").read_text().split())


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.long_on("kubernetes", "ssh", "ray")
def test_each_run_of_a_sweep_keeps_its_files_apart(backend, user):
    user.write("trial.py", "import sys\nopen('model.pt', 'w').write(sys.argv[1])")
    user.write("model.pt", "the project's")
    user("sweep", "--on", backend, "--name", "s", "--grid", "n=1,2", "python", "trial.py", "{n}")
    models = sorted(path.read_text() for path in user.folder.glob("runs/s/*/model.pt"))
    assert (models, (user.folder / "model.pt").read_text()) == (["1", "2"], "the project's")


@pytest.mark.parametrize("backend", [name for name in REMOTE if name not in IN_PLACE])
@pytest.mark.long_on("kubernetes", "ssh", "ray")
def test_nothing_is_overwritten_or_deleted_while_it_is_the_only_copy(backend, user):
    user.write("notes.txt", "shipped")
    script = "echo job > notes.txt; head -c 2000000 /dev/zero > large.bin"
    limit = "--option", "fetch_limit=1"
    user("run", "--on", backend, "--name", "big", *limit, "--detach", "--", "sh", "-c", script)
    user.write("notes.txt", "edited")
    assert user.ended("big") == "finished"

    assert "roving fetch" in user("clean", "--forget").stderr
    assert not (user.folder / "large.bin").exists()
    assert "finished, to fetch" in user("ls").stdout
    assert "notes.txt has changed here" in user("fetch", "big").stderr
    assert (user.folder / "large.bin").stat().st_size == 2_000_000
    assert (user.folder / "notes.txt").read_text() == "edited"
    assert (user.folder / "runs/big/conflicts/notes.txt").read_text() == "job\n"


@pytest.mark.parametrize("backend", [name for name in REMOTE if name not in IN_PLACE])
@pytest.mark.long_on("kubernetes", "ray")
def test_running_jobs_share_files_as_processes_on_a_laptop_do(backend, user, tmp_path):
    sharing_files.prepare(user.folder)
    shutil.copytree(user.folder, laptop := tmp_path / "laptop")
    size = str(20 << 20)  # That is more than is sent unasked.
    words = sys.executable, "sharing_files.py", "multiprocessing", size
    expected = subprocess.check_output(words, cwd=laptop, text=True)
    settings = {"ROVING_BACKEND": backend, "ROVING_WORKERS_PER_JOB": "1"}
    done = user("roving", size, python=["sharing_files.py"], **settings)
    assert (done.stdout, "Shipping" in done.stderr) == (expected, True)


@pytest.mark.parametrize("backend", ["ssh"] if engines.IS_HOSTS_LAB else ["kubernetes"])
@pytest.mark.long
def test_a_second_fetch_from_a_volume_updates_the_first(backend, user):
    name = f"pole-{os.urandom(2).hex()}"
    train = "train", "es", "CartPole-v1", "--on", backend, "--workers-on", "local", "--workers", "1"
    train += "-v", user.volume, "--name", name, "--set", "directions=4", "--steps"
    for steps in ("500", "4000"):
        user(*train, steps)
        user("fetch", name)
        folder = user.folder / "runs" / name
        rows = (folder / "metrics.jsonl").read_text().splitlines()
        assert json.loads(rows[-1])["steps"] >= int(steps)
    assert os.listdir(user.folder / "runs") == [name]
    assert not {"conflicts", "replaced", "earlier"} & {*os.listdir(folder)}


@pytest.mark.parametrize("backend", REMOTE)
@pytest.mark.long_on("kubernetes", "ssh", "ray")
def test_a_job_from_a_subfolder_has_the_projects_packages(backend, user):
    user.write(".git/HEAD", "")
    user.write("facts.txt", "beside it")
    user.write("src/pkg/__init__.py", "import pathlib\nROOT = pathlib.Path(__file__).parents[2]")
    user.write("jobs/main.py", "import pkg\nprint((pkg.ROOT / 'facts.txt').read_text())")
    top, user.folder = user.folder, user.folder / "jobs"
    said = user("run", "--on", backend, "python", "main.py", PYTHONPATH=str(top / "src"))
    assert said.stdout == "beside it\n"


@pytest.mark.parametrize("backend", ["ssh"] if engines.IS_HOSTS_LAB else ["docker"])
@pytest.mark.long_on("ssh")
def test_two_terminals_at_a_runs_end_lose_nothing(backend, user):
    script = "echo begun; sleep 3; for n in $(seq 300); do echo $n > $n.txt; done"
    words = "--on", backend, "-v", user.volume, "--name", "both", "--", "sh", "-c", script
    first = user.start("run", *words)
    assert first.stdout.readline() == "begun\n"
    user("logs", "-f", "both")
    assert first.wait(120) == 0
    assert len(list(user.folder.glob("*.txt"))) == 300


@pytest.mark.parametrize("backend", ["ssh" if IS_HOSTS_LAB else "docker"])
@pytest.mark.long_on("ssh")
def test_files_in_a_folder_that_a_job_makes_unreadable_stay_at_home(backend, user):
    """Root could read it, and so this needs an engine whose jobs have another user."""
    user.write("data/shipped", "old")
    user.write(
        "close.py",
        """
        import os, roving
        with roving.Pool(1) as pool:
            pool.apply(os.system, ("mkdir out; echo new > out/written",))
            pool.apply(os.system, ("chmod 644 data out",))
        """,
    )
    options = [] if IS_HOSTS_LAB else ["--image", BASE_IMAGE, "--option", "user=1000"]
    said = user("run", "--workers-on", backend, *options, "--", "python", "close.py").stderr
    assert "out (Permission denied)" in said
    assert (user.folder / "data/shipped").read_text() == "old"
    assert (user.folder / "out/written").read_text() == "new\n"
