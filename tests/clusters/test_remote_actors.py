"""Collectors, simulators, games and PyTorch's modules give on every backend what they do here."""

import json

import pytest
from engines import IS_HOSTS_LAB, REMOTE, to_lend

COLLECT = """
    import json, os, signal, socket, sys, zlib
    import roving, torch
    from roving import rl

    class Agent(torch.nn.Module):
        doomed = None
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(4, 2)
        def act_batch(self, observations):
            worker = zlib.crc32(f"{socket.gethostname()} {os.getpid()}".encode())
            if worker == self.doomed:
                os.kill(os.getpid(), signal.SIGKILL)
            choice = torch.distributions.Categorical(logits=self.layer(observations))
            actions = choice.sample()
            workers = torch.full_like(actions, worker)
            return actions, {"log_probs": choice.log_prob(actions), "workers": workers}

    def collect(workers, kills):
        torch.manual_seed(0)
        agent, rollouts = Agent(), []
        with rl.Collector("CartPole-v1", agent, workers=workers, envs=4, steps=20) as collector:
            for _, rollout in zip(range(3), collector):
                rollouts.append(rollout)
                agent.layer.weight.data += 0.5 * torch.eye(2, 4)
                if kills:
                    agent.doomed = int(rollouts[0].extras["workers"][0, 0])
                collector.update(agent)
        assert all(agent.doomed not in later.extras["workers"] for later in rollouts[1:])
        assert all(rollout.valid.all() for rollout in rollouts)
        names = "observations", "actions", "log_probs", "rewards", "terminated"
        return [[getattr(rollout, name).tolist() for name in names] for rollout in rollouts]

    if __name__ == "__main__":
        here = collect(workers=1, kills=False)
        roving.init(sys.argv[1], **json.loads(sys.argv[2]))
        print(collect(workers=2, kills=True) == here)
"""
TRAIN = """
    import importlib.util, json, sys
    import gymnasium, numpy, roving
    from roving import rl
    from torch import nn

    class Doors(gymnasium.Env):
        observation_space = gymnasium.spaces.Box(0, 1, (3,))
        action_space = gymnasium.spaces.Discrete(3)
        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            self.steps = self.illegal = 0
            return self.look()
        def look(self):
            self.prizes = self.np_random.random(3, numpy.float32)
            self.mask = self.prizes < self.prizes.max()
            return self.prizes, {"action_mask": self.mask}
        def step(self, action):
            self.steps += 1
            self.illegal += not self.mask[action]
            reward = float(self.prizes[action])
            observation, info = self.look()
            torch = importlib.util.find_spec("torch")
            info["has_torch"] = bool(torch and torch.submodule_search_locations)
            return observation, reward, self.steps == 5, False, {**info, "illegal": self.illegal}

    def doors(count):
        return gymnasium.vector.SyncVectorEnv([Doors] * count)

    def network(space):
        return nn.Sequential(nn.Linear(3, 8), nn.LayerNorm(8))

    def train(name):
        small = {"envs": 4, "batch_steps": 64, "steps": 150, "hidden": [], "eval_episodes": 2}
        keys = "has_torch", "illegal"
        result = rl.train(
            "ppo", rl.Batched(doors), name=name, workers=2, network=network, info_keys=keys, **small
        )
        rows = [json.loads(line) for line in open(f"runs/{name}/metrics.jsonl")]
        print(name, *({row[f"info_{key}"] for row in rows} for key in keys))
        return result.policy.parameters.tolist(), [row["return_mean"] for row in rows]

    if __name__ == "__main__":
        here = train("here")
        roving.init(sys.argv[1], **json.loads(sys.argv[2]))
        print(train("there") == here)
"""
GAMES = """
    import os, signal, socket, sys
    import roving
    from mpe2 import simple_adversary_v3
    from roving import rl
    from roving._core import control

    SMALL = {"envs": 4, "batch_steps": 32, "epochs": 1, "hidden": 8, "learning_rate": 0.05}
    SMALL |= {"eval_every": 1, "eval_episodes": 2, "report_episodes": 2}

    def die_if(doomed):
        if (worker := (socket.gethostname(), os.getpid())) == doomed:
            os.kill(os.getpid(), signal.SIGKILL)
        return worker

    def disturb(row):
        (pool,) = (pool for pool in control.pools if pool._running)
        if row["iteration"] == 2:
            doomed = pool.apply_async(die_if, (None,), affinity=0).get()
            assert pool.apply_async(die_if, (doomed,), affinity=0).get() != doomed
        if row["iteration"] == 4:
            pool.resize(1)

    def make():
        return simple_adversary_v3.parallel_env(max_cycles=5)

    def outcome(result):
        rows = [{**row, "seconds": 0, "workers": 0} for row in result.metrics]
        return result.policy.parameters.tolist(), rows

    def train(name, **options):
        game = "pettingzoo:tictactoe"
        board = rl.train("ppo", game, name=name, steps=300, past_share=0.5, **SMALL, **options)
        assert board.metrics[-1]["opponents"] > 4
        policies = {"adversary_0": "new", "agent_0": "random", "agent_1": lambda seen: 1}
        settings = {"steps": 64, "policies": policies, "state_critic": True, "workers": 1}
        team = rl.train("ppo", make, name=f"{name}-team", **settings, **SMALL)
        return outcome(board), outcome(team)

    if __name__ == "__main__":
        here = train("here", workers=1)
        roving.init(sys.argv[1])
        print(train("there", workers=2, callback=disturb) == here)
"""


@pytest.mark.parametrize("backend", REMOTE)
@pytest.mark.long_on("docker", "kubernetes", "ssh", "ray")
def test_a_pytorch_policy_collects_local_rollouts_though_a_worker_is_killed(backend, user):
    user.write("main.py", COLLECT)
    assert user(backend, json.dumps(to_lend(backend)), python=["main.py"]).stdout == "True\n"


@pytest.mark.parametrize("backend", REMOTE)
@pytest.mark.long
def test_a_pytorch_network_learns_from_a_masked_batched_simulator_on_workers_without_torch(
    backend, user, tmp_path
):
    """The image that is built for containers has no PyTorch. On hosts, a module hides it."""
    (hiding := tmp_path / "hiding").mkdir()
    (hiding / "torch.py").write_text("raise ModuleNotFoundError('No torch', name='torch')")
    settings = {"env": f"PYTHONPATH={hiding}"} if IS_HOSTS_LAB else {}
    user.write("main.py", TRAIN)
    said = user(backend, json.dumps(settings), python=["main.py"]).stdout
    assert said == "here {1.0} {0.0}\nthere {0.0} {0.0}\nTrue\n"


@pytest.mark.parametrize("backend", REMOTE)
@pytest.mark.long
def test_self_play_and_a_team_give_local_numbers_though_workers_are_lost(backend, user):
    """The image that is built for containers must get PettingZoo unasked, and has no JAX."""
    user.write("main.py", GAMES)
    assert user(backend, python=["main.py"]).stdout == "True\n"
