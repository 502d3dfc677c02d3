"""`rl.Collector` with policies in PyTorch, and the example that learns on it."""

import itertools
import pickle
import re
import subprocess
import sys
from pathlib import Path

import cloudpickle
import numpy as np
import pytest
import torch
from torch import nn

from examples import torch_ppo
from roving import rl
from roving.rl._collect.own_policy import ForWorkers

pytestmark = pytest.mark.timeout(600)


class Recurrent(nn.Module):
    state_size = 3

    def __init__(self):
        super().__init__()
        self.cell, self.drop, self.head = nn.GRUCell(4, 3), nn.Dropout(0.5), nn.Linear(3, 2)

    def act_batch(self, observations, state):
        assert not torch.is_grad_enabled()
        assert torch.get_num_threads() == 1
        state = self.cell(observations, state)
        choices = torch.distributions.Categorical(logits=self.head(self.drop(state)))
        actions = choices.sample()
        return actions, {"log_probs": choices.log_prob(actions), "state": state}


@pytest.mark.slow
def test_a_module_acts_with_its_newest_weights_and_the_same_on_any_workers():
    def collected(resize):
        torch.manual_seed(0)
        policy, seen = Recurrent(), []
        with rl.Collector("CartPole-v1", policy, envs=5, steps=16, workers=1) as collector:
            for rollout in itertools.islice(collector, 3):
                observations, states = (
                    torch.tensor(rollout.observations),
                    torch.tensor(rollout.states),
                )
                logits = policy.head(policy.cell(observations.flatten(0, 1), states.flatten(0, 1)))
                chosen = logits.log_softmax(-1)[range(80), rollout.actions.ravel()]
                assert rollout.log_probs.ravel() == pytest.approx(chosen.tolist(), abs=1e-5)
                seen.append((rollout.actions.tolist(), rollout.log_probs.tolist()))
                chosen.sum().backward()
                torch.optim.SGD(policy.parameters(), 0.01).step()
                collector.update(policy)
                collector._workers._pool.resize(resize)
        assert policy.training
        return seen

    assert collected(1) == collected(2)


@pytest.mark.pure
def test_workers_get_a_copy_for_the_cpu_with_shared_weights_and_no_gradients():
    policy = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2), nn.LSTM(2, 2))
    policy[1].weight, policy.device = policy[0].weight, torch.device("cuda")
    policy.half_sized = nn.Parameter(torch.ones(2, dtype=torch.bfloat16))
    outputs, _ = policy(torch.ones(3, 2))
    outputs.sum().backward()
    threads = torch.get_num_threads()
    copy = pickle.loads(cloudpickle.dumps(ForWorkers(policy))).policy
    torch.set_num_threads(threads)
    assert copy.device == torch.device("cpu")
    assert copy[1].weight is copy[0].weight
    assert copy[0].weight.grad is None
    assert copy.half_sized.dtype == torch.bfloat16
    assert torch.allclose(copy(torch.ones(3, 2))[0], outputs)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_module_on_a_gpu_acts_on_the_cpu():
    policy = Recurrent().cuda()
    with rl.Collector("CartPole-v1", policy, envs=2, steps=4, workers=1) as collector:
        assert next(collector).valid.all()
    assert policy.head.weight.is_cuda


@pytest.mark.slow
def test_the_example_runs():
    options = "--env Pendulum-v1 --total-steps 512 --envs 2 --workers 1 --epochs 1 --minibatches 2"
    command = [sys.executable, Path(torch_ppo.__file__), *options.split()]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert re.fullmatch(r"steps 510 .* return -\d+\.\d\n", done.stdout)


@pytest.mark.long
def test_the_example_learns_to_balance_a_pole():
    args = torch_ppo.Args("InvertedPendulum-v5", total_steps=40_000, workers=2, learning_rate=1e-3)
    agent = torch_ppo.train(args)
    with rl.Collector(args.env, agent, envs=4, steps=1001, workers=1, seed=1) as collector:
        assert np.mean([episode.reward for episode in next(collector).episodes]) > 200
