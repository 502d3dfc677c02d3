"""Names and files of Stable-Baselines3, RLlib and CleanRL get their equivalents, or advice."""

import shlex
import zipfile

import pytest

from roving import UsageError, rl
from roving.rl._algorithms import ALGORITHMS, load
from roving.rl._configure import configure
from roving.rl._elsewhere import _SAME
from roving.rl._experiments import from_file, from_words

pytestmark = pytest.mark.pure

RLLIB = """
trial:
  env: CartPole-v1
  run: PPO
  stop: {env_runners/episode_return_mean: 150, timesteps_total: 100000}
  config:
    framework: torch
    gamma: 0.9
    lr: {grid_search: [0.1, 0.01]}
    num_workers: 2
    kl_coeff: 1.0
    vf_loss_coeff: 0.01
    train_batch_size: 4096
    model: {fcnet_hiddens: [32, 16], vf_share_layers: true}
"""
ZOO = """
Pendulum-v1: &usual
  n_timesteps: !!float 1e5
  policy: MlpPolicy
  n_envs: 4
  n_steps: 32
CartPole-v1:
  <<: *usual
  batch_size: 64
  learning_rate: lin_0.001
  ent_coef: 1e-3
  policy_kwargs: "dict(activation_fn=nn.ReLU, net_arch=dict(pi=[8, 8], vf=[8, 8]))"
"""


class PPO:
    """As if imported from another library."""


@pytest.mark.parametrize(
    ("algorithm", "env", "settings", "message"),
    [
        ("PPO", "CartPole-v1", {}, "Did you mean 'ppo'"),
        (PPO, "CartPole-v1", {}, "Unknown algorithm 'PPO'. Did you mean 'ppo'"),
        ("a2c", "CartPole-v1", {}, "Roving has no a2c. Use ppo with epochs=1"),
        ("TD3", "Pendulum-v1", {}, "Use sac"),
        ("ppo", "MlpPolicy", {}, "Give the environment in its place"),
        ("ppo", "CartPole-v1", {"policy": "MlpPolicy"}, "The layers follow from"),
        ("ppo", "CartPole-v1", {"n_steps": 32}, "set batch_steps to it times envs"),
        ("ppo", "CartPole-v1", {"total_timesteps": 9}, "Did you mean 'steps'"),
        ("ppo", "CartPole-v1", {"ent_coef": 0}, "Did you mean 'entropy_weight'"),
        ("sac", "Pendulum-v1", {"ent_coef": 0}, "Did you mean 'temperature'"),
        ("dqn", "CartPole-v1", {"buffer-size": 9}, "Did you mean 'replay_size'"),
        ("ars", "CartPole-v1", {"learning_rate": 1}, "Did you mean 'step_size'"),
    ],
)
def test_a_name_gets_its_equivalent(algorithm, env, settings, message):
    with pytest.raises(UsageError, match=message):
        configure(algorithm, env, settings)


def test_every_equivalent_is_a_setting():
    structs = [s for name in ALGORITHMS for s in (load(name).Settings, load(name).Options)]
    known = {key for struct in structs for key in struct.__struct_fields__}
    assert {key for ours in _SAME for key in ours.split() if key[0] != "-"} <= known


def suggested(refuse):
    """The options and the parsed settings of the command in a refusal, and its last lines."""
    with pytest.raises(UsageError) as refusal:
        refuse()
    _, _, command, *rest = str(refusal.value).splitlines()
    _, _, algorithm, env, *words = shlex.split(command)
    pairs = list(zip(words[::2], words[1::2], strict=True))
    settings = dict(value.split("=") for flag, value in pairs if flag == "--set")
    options = {flag: value for flag, value in pairs if flag != "--set"}
    return options, configure(algorithm, env, settings).settings, " ".join(rest)


def test_an_rllib_experiment_gets_the_nearest_command(tmp_path):
    (path := tmp_path / "trial.yaml").write_text(RLLIB)
    options, ours, rest = suggested(lambda: from_file(str(path), {}, {}))
    assert options == {"--until": "150", "--steps": "100000", "--workers": "2"}
    assert (ours.gamma, ours.value_weight, ours.batch_steps) == (0.9, 0.02, 4096)
    assert (ours.hidden, ours.share_layers) == ((32, 16), True)
    assert "It leaves out lr, kl_coeff." in rest


def test_a_zoo_file_gets_the_nearest_command_for_a_task(tmp_path):
    (path := tmp_path / "ppo.yml").write_text(ZOO)
    with pytest.raises(UsageError, match="RL Baselines3 Zoo, for Pendulum-v1, CartPole-v1"):
        from_file(str(path), {}, {})
    options, ours, rest = suggested(lambda: from_words(str(path), "CartPole-v1", {}, {}))
    assert options == {"--steps": "100000"}
    assert (ours.envs, ours.batch_steps, ours.minibatch_size) == (4, 128, 64)
    assert (ours.hidden, ours.activation, ours.entropy_weight) == ((8, 8), "relu", 1e-3)
    assert (ours.normalize, ours.normalize_rewards) == (False, False)
    assert "It leaves out learning_rate, policy_kwargs." in rest


def test_a_saved_model_is_not_called_damaged(tmp_path):
    with zipfile.ZipFile(path := tmp_path / "model.zip", "w") as archive:
        archive.writestr("policy.pth", "x")
    with pytest.raises(UsageError, match=r"Stable-Baselines3.*init_from"):
        rl.load_policy(path)
