"""Self-play with ten times the usual pool of opponents, saved and resumed."""

import pytest
from gauges import Gauges

from roving import rl
from roving.runs import newest_checkpoint

OPPONENTS = 160
SETTINGS = {"envs": 8, "batch_steps": 64, "minibatch_size": 64, "epochs": 1, "workers": 2}
SETTINGS |= {"hidden": (256, 256), "cnn": (), "opponents": OPPONENTS, "past_share": 0.5}
SETTINGS |= {"eval_every": 1, "eval_episodes": 2, "report_episodes": 2, "checkpoint_seconds": 5}


def train(folder, iterations):
    def has_ended(row):
        return row["iteration"] == iterations

    game = "pettingzoo:classic/tictactoe-v3"
    return rl.train("ppo", game, out=folder, steps=1e9, callback=has_ended, **SETTINGS)


@pytest.mark.timeout(120)
def test_a_full_pool_of_opponents_resumes_and_stops_growing(tmp_path):
    with Gauges() as filling:
        first = train(tmp_path, OPPONENTS)
    saved = newest_checkpoint(tmp_path)
    assert [each["iteration"] for each in saved.facts["opponents"]] == [*range(1, OPPONENTS + 1)]

    with Gauges() as full:
        resumed = train(tmp_path, OPPONENTS + 40)
    assert resumed.metrics[:OPPONENTS] == first.metrics
    assert {row["opponents"] for row in resumed.metrics[OPPONENTS:]} == {OPPONENTS}
    later = newest_checkpoint(tmp_path)
    assert len(later.tensors) == len(saved.tensors)
    kept = [name for name in later.tensors.keys() & saved.tensors if name.startswith("opponents")]
    assert len(kept) > len(saved.tensors) / 2
    assert all((later.tensors[name] == saved.tensors[name]).all() for name in kept)

    full.assert_flat(megabytes=100)
    assert max(filling.most_megabytes, full.most_megabytes) < 1500
    assert sum(path.stat().st_size for path in tmp_path.rglob("*")) < 300e6
