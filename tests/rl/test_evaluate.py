"""`rl.evaluate`, `rl.plot`, and the seed and settings of `roving eval`."""

import random

import gymnasium
import pytest
from small_runs import train

from roving import UsageError, rl
from roving._runs.checkpoints import encode
from roving.rl._collect.evaluation import report_seeds, summarise_returns
from roving.rl._collect.evaluator import Episode
from roving.rl._configure import configure
from roving.rl._evaluate import evaluate_run
from roving.rl._policy_files import SavedPolicy

pytestmark = pytest.mark.usefixtures("direct")


@pytest.mark.pure
def test_the_standard_error_is_the_samples_and_info_is_over_episodes_that_have_it():
    episodes = [Episode(1, 5, info={"won": 1}), Episode(3, 5, info={"won": 0}), Episode(8, 5)]
    returns = summarise_returns(episodes)
    assert returns.return_stderr == pytest.approx((13 / 3) ** 0.5)
    assert returns.info == {"won": 0.5}
    assert summarise_returns(episodes[:1]).return_stderr is None


@pytest.mark.pure
def test_a_policy_of_the_users_own_is_played_and_its_errors_are_its_own():
    class Leaning(rl.Policy):
        def __init__(self, index):
            self.index = index

        def act_batch(self, observations, **options):
            return (observations[:, self.index] > 0).astype(int)

    env, steps, fell = gymnasium.make("CartPole-v1"), 0, False
    observation, _ = env.reset(seed=report_seeds(1, 3)[0])
    while not fell:
        observation, _, fell, _, _ = env.step(int(observation[2] > 0))
        steps += 1
    assert rl.evaluate(Leaning(2), "CartPole-v1", episodes=1, seed=3).return_mean == steps
    with pytest.raises(IndexError):
        rl.evaluate(Leaning(9), "CartPole-v1")


@pytest.mark.pure
def test_a_run_on_a_function_is_played_with_its_own_settings(tmp_path):
    def make(g=10):
        return gymnasium.make("Pendulum-v1", g=g)

    settings = {"env_args": {"g": 2}, "episode_steps": 7}
    es = configure("es", make, settings).build()
    policy = es.policy_with(es.initial_parameters())
    saved = SavedPolicy(policy, es.env_spec, 0).to_checkpoint()
    (path := tmp_path / "a.safetensors").write_bytes(encode(saved))
    played = rl.evaluate(path, make, episodes=1)
    assert played == rl.evaluate(policy, make, episodes=1, **settings)
    assert played != rl.evaluate(path, make, episodes=1, env_args={})


@pytest.mark.slow
def test_a_run_is_measured_on_its_own_episodes_or_on_others(tmp_path):
    options = {"workers": 1, "steps": 1, "directions": 2, "report_episodes": 11}
    result = train("es", "Pendulum-v1", tmp_path, env_args={"g": 9}, **options)
    reported = result.episodes, result.return_mean, result.return_stderr

    def brief(returns):
        return returns.episodes, returns.return_mean, returns.return_stderr

    random.seed(5)
    state = random.getstate()
    assert brief(evaluate_run(tmp_path)[1]) == reported
    assert brief(rl.evaluate(tmp_path, episodes=11)) == reported
    assert random.getstate() == state

    def mean(**more):
        return rl.evaluate(result.policy, "Pendulum-v1", episodes=2, **more).return_mean

    def by_command(seed=0, **changes):
        changes = {key.replace("__", "."): text for key, text in changes.items()}
        return evaluate_run(tmp_path, episodes=2, seed=seed, changes=changes)[1]

    assert by_command(seed="1").return_mean == mean(env_args={"g": 9}, seed=1)
    assert by_command(seed="1").return_mean != by_command().return_mean
    assert by_command(env_args__g="2").return_mean == mean(env_args={"g": 2}) != mean()
    assert by_command(episode_steps="7").length_mean == 7
    assert by_command(env_args__max_episode_steps="210").length_mean == 210
    with pytest.raises(UsageError, match=r"eval can set env, env_args.* env_args\.g\."):
        by_command(g="2")
    with pytest.raises(UsageError, match="observations of CartPole-v1"):
        rl.evaluate(result.policy, "CartPole-v1")
    with pytest.raises(UsageError, match="Give env too"):
        rl.evaluate(result.policy)

    figure = rl.plot(result, tmp_path / "curve.svg", metric="return_mean")
    assert figure.axes[0].lines[0].get_ydata().tolist() == [result.metrics[0]["return_mean"]]
    assert (tmp_path / "curve.svg").exists()
