"""A PyTorch module as the network of several policies."""

import numpy as np
import torch

from roving import rl
from tests.rl.toy_games import Shifts


def test_each_policy_gets_a_module_for_its_own_observations(tmp_path):
    def network(space):
        return torch.nn.Sequential(torch.nn.Linear(space.shape[0], 4), torch.nn.Tanh())

    settings = {"policies": {"early": "a", "late": "b"}, "envs": 1, "batch_steps": 8, "epochs": 1}
    for steps in 1, 20:  # The second resumes.
        rl.train("ppo", Shifts, out=tmp_path, workers=1, steps=steps, network=network, **settings)

    for name, seen in ("a", [[1.0]]), ("b", [[2.0, 2.0]]):
        policy = rl.load_policy(tmp_path, name=name)
        _, extras = policy.act_batch(seen, return_extras=True)
        outputs = policy.to_torch()(torch.tensor(seen)).detach()
        np.testing.assert_allclose(outputs, extras["outputs"], atol=1e-5)
