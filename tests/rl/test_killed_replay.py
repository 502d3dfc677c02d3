"""Real trainings that replay, killed outright and started again."""

import signal
import subprocess
import sys

import pytest

from roving.runs import newest_checkpoint

TRAIN = """
import os, signal, sys
from roving import rl

def die(row):
    if row["iteration"] == int(sys.argv[3]):
        os.kill(os.getpid(), signal.SIGKILL)

if __name__ == "__main__":
    rl.train(
        *sys.argv[1:3], out="run", workers=1, steps=1500, callback=die, checkpoint_seconds=0,
        hidden=8, rollout_steps=8, iteration_steps=256, warmup_steps=600, minibatch_size=16,
        eval_episodes=1,
    )
"""


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "env"), [("sac", "Pendulum-v1"), ("dqn", "CartPole-v1"), ("apex", "CartPole-v1")]
)
def test_a_killed_run_has_its_buffer_back_and_learns_at_once(name, env, tmp_path):
    def train(dies_after):
        command = [sys.executable, "train.py", name, env, str(dies_after)]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)

    (tmp_path / "train.py").write_text(TRAIN)
    assert (killed := train(dies_after=3)).returncode == -signal.SIGKILL, killed.stderr
    before = newest_checkpoint(tmp_path / "run").facts
    assert (killed := train(dies_after=4)).returncode == -signal.SIGKILL, killed.stderr
    assert "replay buffer" not in killed.stderr
    after = newest_checkpoint(tmp_path / "run")
    assert after.facts["updates"] > before["updates"] > 0
    stored = sum(int(read().tensors["valid"].sum()) for read in after.segments.values())
    assert stored == after.facts["steps"] > before["steps"]
    assert (done := train(dies_after=0)).returncode == 0, done.stderr
