"""A detached sweep goes on with no laptop, and a fresh clone follows and extends it."""

import json
import os
import shutil

import psutil
import pytest
from engines import (
    BASE_IMAGE,
    IS_HOSTS_LAB,
    eventually,
    objects,
    processes_of_jobs,
    ray_api,
    squeue,
    to_lend,
)

from roving.backends.testing import User

WITH_CONTROLLERS = ["ssh", "ray"] if IS_HOSTS_LAB else ["kubernetes"]
# The first run waits to be let go, so that the others must start with no laptop there.
TRIAL = """\
    import os, sys, time, roving
    while sys.argv[1] == "0" and not os.path.exists(sys.argv[2]):
        time.sleep(0.05)
    open("model.pt", "w").write(f"{sys.argv[1]} {os.environ.get('KEY')}")
    roving.log(score=10 * float(sys.argv[1]))
"""


class Study:
    """One project's sweep, as typed on a laptop and in fresh clones of it."""

    def __init__(self, user, backend, tmp_path):
        self.laptop, self.backend, self._tmp_path = user, backend, tmp_path
        self._gate = f"/tmp/go-{os.urandom(4).hex()}"
        user.write("trial.py", TRIAL)

    def words(self, grid, *options):
        own = "--name=s", f"--on={self.backend}", f"--grid=n={grid}", "--metric=score"
        return "sweep", *own, "--parallel=1", *options, "python", "trial.py", "{n}", self._gate

    def detach(self, *words, **variables):
        said = self.laptop("sweep", "--detach", *words, **variables).stderr
        assert "may be turned off" in said, said

    def lose_the_laptop(self):
        """Delete the project's results and the home, and check that no process is left."""
        shutil.rmtree(self.laptop.folder / "runs")
        shutil.rmtree(os.environ["ROVING_HOME"])
        left = [each.info for each in psutil.process_iter(["cmdline"])]
        assert not [each for each in left if {"sweep", self._gate} <= {*(each["cmdline"] or ())}]

    def clone(self, name):
        """Return a function that runs commands in a copy of the project, with a new home."""
        folder = self._tmp_path / name / self.laptop.folder.name
        shutil.copytree(self.laptop.folder, folder, ignore=shutil.ignore_patterns("runs"))
        user, home = User(folder, self.laptop.volume), str(self._tmp_path / name / "home")

        def run(*words, **options):
            return user(*words, ROVING_HOME=home, **options)

        run.folder = folder
        return run

    def states(self, user):
        found = json.loads(user("status", "s", "--on", self.backend, "--json").stdout)
        return [point["state"] for point in found["points"]]

    def let_go(self, user):
        user("exec", "s-0", "--", "touch", self._gate)

    def has_ended(self):
        """Ask the engine, and not Roving, which might help the sweep along."""
        if self.backend == "ray":  # Importing Ray hides a process's variables.
            return all(job["end_time"] for job in ray_api("jobs/") if job["submission_id"])
        if IS_HOSTS_LAB:
            return not (processes_of_jobs() or squeue())
        return all(job["status"].get("succeeded") for job in objects("jobs"))


@pytest.fixture
def study(user, backend, tmp_path):
    return Study(user, backend, tmp_path)


def scores(done):
    return [(run["state"], run["result"]) for run in json.loads(done.stdout)["runs"]]


def models(user):
    return [path.read_text() for path in sorted(user.folder.glob("runs/s/*/model.pt"))]


@pytest.mark.parametrize("backend", WITH_CONTROLLERS)
@pytest.mark.long_on("ray")
def test_a_sweep_finishes_after_its_submitter_and_its_home_are_gone(study):
    study.detach(*study.words("0,1")[1:])
    study.lose_the_laptop()
    clone = study.clone("clone")
    eventually(lambda: study.states(clone) == ["running", "waiting"], "the first run")
    study.let_go(clone)
    eventually(study.has_ended, "the sweep to end", 400)

    done = clone(*study.words("0,1", "--json"))
    assert "0 runs to start, 0 going, 2 finished" in done.stderr
    assert scores(done) == [("finished", 10), ("finished", 0)]
    assert models(clone) == ["0 None", "1 None"]
    clone("clean", "--discard", "s-controller")


@pytest.mark.parametrize("backend", WITH_CONTROLLERS)
@pytest.mark.parametrize("has_volume", [False, True])
@pytest.mark.long
def test_a_fresh_clone_extends_a_live_sweep_and_no_run_is_done_twice(study, has_volume):
    options = "--secret=KEY", *(("-v", study.laptop.volume) if has_volume else ())
    study.detach(*study.words("0,1", *options)[1:], KEY="first")
    eventually(lambda: study.states(study.laptop) == ["running", "waiting"], "the first run")
    clone = study.clone("clone")
    clone(*study.words("2", "--detach", *options), KEY="second")
    listed = {run["name"]: run["state"] for run in json.loads(clone("ls", "--json").stdout)}
    assert [listed[f"s-{n}"] for n in range(3)] == ["running", "waiting", "waiting"]
    study.let_go(clone)

    # The laptop has missed all that, and gets the results of both controllers.
    assert len(scores(study.laptop(*study.words("2", "--json", *options), KEY="third"))) == 1
    assert models(study.laptop) == ["0 first", "1 second", "2 second"]
    assert study.states(study.laptop) == ["finished"] * 3
    clone("clean")
    assert models(clone) == models(study.laptop)


@pytest.mark.parametrize("backend", WITH_CONTROLLERS)
@pytest.mark.long
def test_stop_ends_the_controller_and_its_runs(study):
    study.detach(*study.words("0,1")[1:])
    eventually(lambda: study.states(study.laptop) == ["running", "waiting"], "the first run")
    assert "2 of its runs had not ended" in study.laptop("stop", "s").stdout
    assert study.states(study.laptop) == ["stopped", "not started"]


@pytest.mark.parametrize("backend", ["ssh", "slurm"] if IS_HOSTS_LAB else ["kubernetes"])
@pytest.mark.long
def test_a_search_goes_on_in_a_controller(study):
    optuna = [] if IS_HOSTS_LAB else [f"--{k}={v}" for k, v in to_lend(study.backend).items()]
    words = study.words("uniform(1,2)", "--search=tpe", "--samples=3", "--json", *optuna)
    study.detach(*words[1:])
    if study.backend != "slurm":  # There the home is on the cluster, and holds the jobs' files.
        study.lose_the_laptop()
    eventually(study.has_ended, "the search to end", 400)
    done = study.laptop(*words)
    assert "0 runs to start, 0 going, 3 finished" in done.stderr
    assert [state for state, _ in scores(done)] == ["finished"] * 3
    if study.backend != "slurm":  # A new home's fetch leaves the cluster's copy.
        study.laptop("clean", "--discard", "s-controller")


if not IS_HOSTS_LAB:

    @pytest.mark.parametrize("backend", ["kubernetes"])
    @pytest.mark.long
    def test_a_controller_gives_its_packages_to_runs_that_have_no_image(study):
        said = study.laptop(*study.words("1", "--detach"), ROVING_REGISTRY="").stderr
        assert "Each pod starts from" in said
        assert "may be turned off" in said
        eventually(study.has_ended, "the sweep to end", 400)
        study.laptop("fetch", "s")
        assert models(study.laptop) == ["1 None"]

    @pytest.mark.parametrize(
        ("backend", "reason"), [("docker", "socket"), ("kubernetes", "No module named")]
    )
    @pytest.mark.long
    def test_where_no_controller_can_run_it_says_why_and_a_process_here_goes_on(
        user, backend, reason
    ):
        words = "sweep", "--on", backend, "--image", BASE_IMAGE, "--name=s", "--grid=n=1"
        said = user(*words, "--detach", "touch", "made-{n}").stderr
        assert reason in said
        assert "must stay on" in said
        eventually((user.folder / "runs/s/results.csv").exists)
        assert (user.folder / "runs/s/n=1/made-1").exists()
