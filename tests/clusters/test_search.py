"""Sweeps that act on their runs' results, where those are on other machines."""

import json
import os

import engines
import pytest
from engines import REMOTE

# The poor run never ends by itself.
TRIAL = """
    import sys, time, roving
    score = int(sys.argv[1])
    for epoch in range(1, 10):
        roving.log(epoch=epoch, score=score * epoch)
        while score == 1:
            time.sleep(0.1)
"""
ON_A_VOLUME = "ssh" if engines.IS_HOSTS_LAB else "kubernetes"
PLACES = [*((backend, False) for backend in REMOTE), (ON_A_VOLUME, True)]
SOON = "slurm", "docker"


@pytest.fixture(scope="module")
def locally():
    """The runs of the local sweep that the others are compared with, once there has been one."""
    return []


def sweep(user, backend, has_volume, *words):
    place = "--on", backend, *(("-v", user.volume) if has_volume else ())
    return json.loads(user("sweep", *place, "--json", *words).stdout)["runs"]


@pytest.mark.parametrize(
    ("backend", "has_volume"),
    [pytest.param(*each, marks=[] if each[0] in SOON else [pytest.mark.long]) for each in PLACES],
)
def test_a_poor_run_is_pruned_as_it_goes_and_stays_pruned(backend, has_volume, user):
    user.write("trial.py", TRIAL)
    words = "--name", f"s-{os.urandom(2).hex()}", "--scheduler=asha", "--metric=score"
    words += "--parallel=1", "--grid=x=5,1", "python", "trial.py", "{x}"
    runs = sweep(user, backend, has_volume, *words)
    assert [(run["state"], run["result"]) for run in runs] == [("finished", 45), ("pruned", 1)]
    assert sweep(user, backend, has_volume, *words) == runs


@pytest.mark.parametrize(("backend", "has_volume"), PLACES)
@pytest.mark.long
def test_pbt_comes_to_what_it_does_locally(backend, has_volume, user, locally):
    words = "--scheduler=pbt", "--metric=return_mean", "--interval=800", "--samples=2"
    words += "--grid=size=loguniform(0.01,1)", "--", "roving", "train", "es", "Pendulum-v1"
    words += "--steps=1600", "--workers=1", "--set=directions=2", "--set=step_size={size}"
    name = f"p-{os.urandom(2).hex()}"
    there = sweep(user, backend, has_volume, "--name", name, *words)
    if not locally:
        locally += sweep(user, "local", False, "--name", "here", *words)

    def outcome(runs):
        return [
            (run["parameters"], run["state"], run["first_steps"], run["result"]) for run in runs
        ]

    assert outcome(there) == outcome(locally)
    assert sorted(run["first_steps"] for run in there) == [0, 0, 800]
    assert not list(user.folder.glob(f"runs/{name}/*/conflicts"))
