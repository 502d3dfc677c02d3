"""Runs' core-hours on every remote backend."""

import json
import time

import pytest
from engines import REMOTE

HOLDS = """
    import time, roving
    if __name__ == "__main__":
        with roving.Pool(1, cpu=2) as pool:
            pool.apply(time.sleep, (1,))
            while not roving.should_stop():
                time.sleep(0.1)
"""


@pytest.mark.parametrize("backend", REMOTE)
@pytest.mark.long_on("kubernetes", "ssh", "ray")
def test_a_run_counts_its_jobs_while_it_lives_and_keeps_the_figure(backend, user):
    user.write("holds.py", HOLDS)
    began = time.time()
    user("run", f"--on={backend}", "--name=holds", "--detach", "python", "holds.py")
    user.working("holds", 1)
    live = user.status("holds")["core_hours"]
    user("stop", "holds")
    final = json.loads(user("status", "holds", "--json").stdout)
    assert 2 / 3600 < live <= final["core_hours"] < 4 * (time.time() - began) / 3600
    record = json.loads((user.folder / "runs/holds/run.json").read_text())
    assert record["core_hours"] == pytest.approx(final["core_hours"], rel=0.1)
    assert final["gpu_hours"] == 0
