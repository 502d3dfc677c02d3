"""Self-play over a thousand snapshots, whose policies together would take a gigabyte."""

import pytest
from gauges import Gauges

from roving import rl


@pytest.mark.timeout(1800)
def test_memory_and_the_run_folder_stay_flat_as_opponents_come_and_go(tmp_path):
    sizes = {}

    def measure(row):
        if row["iteration"] in (250, 1000):
            files = [path for path in tmp_path.rglob("*") if path.name != "metrics.jsonl"]
            sizes[row["iteration"]] = sum(path.stat().st_size for path in files)
        return row["iteration"] == 1000

    settings = {
        "envs": 4,
        "batch_steps": 16,
        "minibatch_size": 16,
        "epochs": 1,
        "hidden": (512, 512),
    }
    settings |= {"eval_every": 1, "eval_episodes": 1, "opponents": 4, "checkpoint_seconds": 0.5}
    with Gauges() as gauges:
        result = rl.train(
            "ppo", "pettingzoo:tictactoe", out=tmp_path, workers=2, callback=measure, **settings
        )
    assert sum("rating" in row for row in result.metrics) == 1000
    assert sizes[1000] < 1.01 * sizes[250]
    gauges.assert_flat(megabytes=40)
