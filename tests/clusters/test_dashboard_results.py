"""The result of a run whose folder has stayed on its engine."""

import os

import pytest
from dashboard.serving import serving
from engines import REMOTE, eventually


@pytest.mark.parametrize("backend", REMOTE)
@pytest.mark.long_on("kubernetes", "slurm", "ray")
def test_detached_runs_have_their_results_in_the_list(backend, user, monkeypatch):
    monkeypatch.chdir(user.folder)
    user.write("fit.py", "import sys, roving; roving.log(loss=float(sys.argv[1]))")
    stem = f"fit-{os.urandom(2).hex()}"
    for loss, place in {1: [], 2: [f"--volume={user.volume}"]}.items():
        options = f"--on={backend}", "--detach", f"--name={stem}-{loss}", *place
        user("run", *options, "--", "python", "fit.py", str(loss))
    with serving() as client:

        def results():
            return {name: (run["result"] or {}).get("value") for name, run in client.runs().items()}

        eventually(lambda: results() == {f"{stem}-1": 1, f"{stem}-2": 2}, "both results")
    user("fetch", f"{stem}-1")
    assert (user.folder / f"runs/{stem}-1/metrics.jsonl").exists()
