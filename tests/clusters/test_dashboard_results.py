"""The result of a run whose folder has stayed on its engine."""

import os

import pytest
from dashboard.serving import serving
from engines import REMOTE, eventually

FIT = """
    import sys, time, roving
    roving.log(loss=float(sys.argv[1]))
    while sys.argv[1] == "3" and not roving.should_stop():
        time.sleep(0.1)
"""


@pytest.mark.parametrize("backend", REMOTE)
@pytest.mark.long_on("kubernetes", "slurm", "ray")
def test_detached_runs_have_their_results_in_the_list(backend, user, monkeypatch):
    monkeypatch.chdir(user.folder)
    user.write("fit.py", FIT)
    stem = f"fit-{os.urandom(2).hex()}"
    for loss, place in {1: [], 2: [f"--volume={user.volume}"], 3: []}.items():
        options = f"--on={backend}", "--detach", f"--name={stem}-{loss}", *place
        user("run", *options, "--", "python", "fit.py", str(loss))
    with serving() as client:

        def results():
            return {name: (run["result"] or {}).get("value") for name, run in client.runs().items()}

        eventually(lambda: results() == {f"{stem}-{n}": n for n in (1, 2, 3)}, "the results")
    user("stop", f"{stem}-3")
    user("fetch", f"{stem}-1")
    assert (user.folder / f"runs/{stem}-1/metrics.jsonl").exists()
