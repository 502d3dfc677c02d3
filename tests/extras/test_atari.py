"""An Atari game is found, preprocessed and given a CNN, with no setting."""

import numpy as np

from roving import rl
from roving.rl._policy_files import load_saved


def test_pong_runs_as_it_is_named(tmp_path, capfd):
    small = {"envs_per_worker": 2, "rollout_steps": 8, "batch_steps": 16, "iteration_steps": 32}
    brief = {"steps": 1, "episode_steps": 50, "eval_episodes": 1, "workers": 1}
    result = rl.train("impala", "ALE/Pong-v5", out=tmp_path, env_args={"mode": 1}, **small, **brief)
    assert (result.metrics[0]["steps"], result.metrics[0]["updates"]) == (32, 2)
    assert repr(result.policy) == "<Policy 3136x512x6 with convolutions>"
    assert result.policy.act(np.zeros((4, 84, 84), np.uint8)) in range(6)
    assert load_saved(tmp_path).env_spec.wrappers[0] == "AtariPreprocessing"
    assert "Overriding environment" not in capfd.readouterr().err
