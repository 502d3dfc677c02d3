"""Libraries that were written for `multiprocessing`, unchanged, on Roving."""

import os
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

import roving
from roving._core.shared import memory
from roving._runner import workspace

pytestmark = pytest.mark.timeout(600)
ACROSS_HOSTS = os.environ.get("ROVING_SUPERVISED") == "1"

PPO = """
import sys
import roving, torch
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import SubprocVecEnv

if __name__ == "__main__":
    torch.set_num_threads(1)
    options = {"start_method": sys.argv[1] or None}
    envs = make_vec_env("CartPole-v1", 2, seed=0, vec_env_cls=SubprocVecEnv, vec_env_kwargs=options)
    assert [isinstance(process, roving.Process) for process in envs.processes] == [True] * 2
    model = PPO("MlpPolicy", envs, n_steps=512, seed=0, device="cpu")
    for _ in range(8):  # How soon a seed learns depends on the processor's rounding.
        model.learn(6000)
        if (score := evaluate_policy(model, envs, n_eval_episodes=10)[0]) >= 200:
            break
    print(score)
    envs.close()
"""


@pytest.mark.parametrize(
    ("launcher", "start_method"),
    [
        (
            ["-m", "roving", "run", "--swap-in", "stable_baselines3", sys.executable],
            "",
        ),
        ([], "roving"),
    ],
    ids=["import swapped", "start method"],
)
def test_stable_baselines3_learns_cartpole(tmp_path, launcher, start_method):
    (tmp_path / "ppo.py").write_text(PPO)
    command = [sys.executable, *launcher, "ppo.py", start_method]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert float(done.stdout) >= 200  # An untrained policy scores about 20.


MAKERS = [lambda: gym.make("CartPole-v1")] * 2


def play(envs):
    envs.action_space.seed(0)
    seen = [envs.reset(seed=0)[0]]
    seen += (envs.step(envs.action_space.sample())[0] for _ in range(200))
    envs.close()
    return np.array(seen)


def test_gymnasiums_async_vector_env_gives_the_steps_of_the_sync_one():
    envs = gym.vector.AsyncVectorEnv(MAKERS, context="roving", shared_memory=False)
    assert {type(process) for process in envs.processes} == {roving.Process}
    assert (play(envs) == play(gym.vector.SyncVectorEnv(MAKERS))).all()


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_gymnasiums_shared_memory_works_on_one_host_and_is_refused_between_hosts(monkeypatch):
    monkeypatch.setattr(memory, "VISIBLE_TO_OTHER_JOBS", False)
    envs = gym.vector.AsyncVectorEnv(MAKERS, context="roving")
    if ACROSS_HOSTS:
        with pytest.raises(roving.RovingError, match="pass shared_memory=False"):
            envs.reset()
        envs.close(terminate=True)
    else:
        assert (play(envs) == play(gym.vector.SyncVectorEnv(MAKERS))).all()


def test_scikit_learn_searches_through_joblib():
    import joblib
    from sklearn.datasets import load_digits
    from sklearn.model_selection import GridSearchCV
    from sklearn.svm import SVC

    import roving.joblib

    def search():
        scoring = {
            "accuracy": "accuracy",
            "in_worker": lambda *_: "PoolWorker" in roving.current_process().name,
        }
        grid = GridSearchCV(SVC(), {"C": [0.1, 1, 10]}, cv=3, scoring=scoring, refit=False)
        return grid.fit(*load_digits(return_X_y=True)).cv_results_

    with joblib.parallel_config(backend="roving", n_jobs=2):
        results = search()
    assert list(results["mean_test_in_worker"]) == [1, 1, 1]
    assert list(results["mean_test_accuracy"]) == list(search()["mean_test_accuracy"])


def test_a_shared_tensor_is_never_silently_copied():
    import torch

    plain, shared = torch.zeros(3), torch.zeros(3).share_memory_()
    with roving.Pool(1) as pool:
        assert pool.apply(plain.add_, (1,)).tolist() == [1, 1, 1]
        assert not plain.is_shared()
        if ACROSS_HOSTS:
            with pytest.raises(roving.RovingError, match=r"torch.Tensor belongs to one host"):
                pool.apply(lambda: shared.add_(1).sum().item())
        else:
            pool.apply(lambda: shared.add_(1).sum().item())
            assert shared.tolist() == [1, 1, 1]


def test_workers_inherit_a_model_and_the_modes_of_pytorch_and_jax(scripts):
    source = """
        import jax, roving, torch
        from torch.utils.data import DataLoader
        class Net(torch.nn.Linear): pass
        @jax.jit
        def scaled(x): return SCALE * x
        def predict():
            return net(torch.ones(1)), optimizer.param_groups[0]["params"][0] is net.weight
        def with_jax(): return str(scaled(VECTOR).dtype), scaled(VECTOR).item()
        def load(): return [int(batch) for batch in DataLoader(range(3), num_workers=1)]
        if __name__ == "__main__":
            jax.config.update("jax_enable_x64", True)
            SCALE, VECTOR = 3, jax.numpy.ones(1)
            torch.set_default_dtype(torch.float64)
            net = Net(1, 1)
            optimizer = torch.optim.SGD(net.parameters())
            with torch.no_grad(), roving.Pool(1) as pool:
                output, is_tied = pool.apply(predict)
                print(output == predict()[0], output.dtype, output.requires_grad, is_tied)
                print(pool.apply(load), pool.apply(with_jax))
    """
    assert scripts.output(source).splitlines() == [
        "tensor([True]) torch.float64 False True",
        "[0, 1, 2] ('float64', 3.0)",
    ]


def test_the_example_evolves_a_pytorch_module():
    example = Path(__file__).parents[2] / "examples/evolve_torch.py"
    output = subprocess.check_output([sys.executable, example], text=True)
    before, after = (int(line.split()[-1].rstrip("%")) for line in output.splitlines())
    assert before < 70 < 90 < after


def test_maximize_seeds_pytorch_though_the_function_itself_imports_it():
    import torch

    from roving import rl
    from roving.rl._math.randomness import Stream, seeds

    def draw(x):
        import torch

        return torch.rand(1)

    (row,) = rl.maximize(draw, [0], iterations=1, workers=1).metrics
    torch.manual_seed(*seeds(0, Stream.EVALUATION, 1, 1))
    assert row["fitness"] == torch.rand(1).item()


def test_torch_saves_a_sweeps_model_beside_one_that_is_too_large_to_copy(tmp_path):
    with open(tmp_path / "model.pt", "wb") as file:
        file.truncate(size := workspace.MOST_BYTES + 1)
    program = "import torch; torch.save({n}, 'model.pt')"
    words = "sweep", "--name=s", "--grid=n=3", sys.executable, "-c", program
    variables = {**os.environ, "ROVING_HOME": str(tmp_path / "home")}
    subprocess.run(
        [sys.executable, "-m", "roving", *words], cwd=tmp_path, env=variables, check=True
    )
    assert (tmp_path / "model.pt").stat().st_size == size
    assert (tmp_path / "runs/s/n=3/model.pt").stat().st_size < 10_000
