"""PyTorch modules as networks, policies as modules, and Stable-Baselines3's models as starts."""

import pickle
import subprocess
import sys
from functools import partial

import gymnasium
import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.torch_layers import CombinedExtractor
from stable_baselines3.common.vec_env import VecNormalize
from torch import nn
from torch.nn import functional

from roving import UsageError, rl
from roving.rl._configure import configure
from roving.rl._envs.environment import actions_of, observations_of
from roving.rl._policy import masks
from roving.rl._policy.layers import Architecture, Convolution
from roving.rl._policy.own_network import OwnNetwork
from roving.rl._policy.spaces import BoxObservations, Composite
from roving.rl._policy_files import load_start
from roving.runs import checkpoint_paths, read_checkpoint

RNG = np.random.default_rng(0)


class Mixed(nn.Module):
    """Most of what networks for reinforcement learning are made of."""

    def __init__(self):
        super().__init__()
        self.convolutions = nn.Sequential(
            *(nn.Conv2d(3, 4, 3, padding=2, dilation=2), nn.GroupNorm(2, 4), nn.SiLU()),
            *(nn.MaxPool2d(3, 1, 1), nn.BatchNorm2d(4).eval(), nn.ELU(), nn.AvgPool2d(2)),
            *(nn.Conv2d(4, 4, 2, groups=2), nn.LeakyReLU(), nn.AdaptiveAvgPool2d(2), nn.Flatten()),
        )
        self.attention = nn.TransformerEncoderLayer(8, 2, 16, 0, "gelu", batch_first=True)
        self.embedding, self.line = nn.Embedding(2, 8), nn.Conv1d(3, 2, 3, stride=2)
        self.register_buffer("order", torch.tensor([2, 0]))

    def forward(self, x):
        seen = self.convolutions(x)
        tokens = self.attention(x[:, 0] + self.embedding(x[:, 1, 0].gt(0).long()))
        odds = tokens.masked_fill(torch.eye(8, dtype=torch.bool), float("-inf")).softmax(-1)
        parts = [functional.normalize(seen), seen[:, self.order], seen.std(1, keepdim=True)]
        parts += odds.amax(1), self.line(x[:, :, 0]).max(2).values
        return torch.cat(parts, 1)


class Applied(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.first, self.function = nn.Linear(4, 4), function

    def forward(self, x):
        return self.function(self.first(x))


def policy_of(observations, actions, **layers):
    settings = {"hidden": (5,), "activation": "elu", "observation_clip": 3.0} | layers
    architecture = Architecture(observations=observations, actions=actions, **settings)
    parameters = RNG.normal(0, 0.3, architecture.parameter_count).astype("f4")
    if own := architecture.network:
        for name, values in own.initial_weights(0).items():
            architecture.tensors(parameters)[name][...] = values
    mean, scale = RNG.uniform(0.1, 1, (2, observations.size)).astype("f4")
    return rl.Policy(architecture, parameters, mean, scale)


def outputs_of(policy, observations, **options):
    return policy.act_batch(observations, return_extras=True, **options)[1]["outputs"]


def batch_of(space, count=3):
    batched = gymnasium.vector.utils.batch_space(space, count)
    batched.seed(0)
    return batched.sample()


def test_a_traced_module_computes_what_it_did_in_actors_checkpoints_and_pytorch():
    module, space = Mixed(), BoxObservations((3, 8, 8))
    own = OwnNetwork.of(module, space)
    x = RNG.normal(size=(7, 3, 8, 8)).astype("f4")
    weights = own.initial_weights(0)
    features = own.apply_by_rows(weights, x)
    assert np.allclose(features, module(torch.tensor(x)).detach(), atol=1e-5)
    assert np.array_equal(features[2:3], own.apply_by_rows(weights, x[2:3]))
    policy = policy_of(space, actions_of("", spaces.Discrete(3)), network=own)
    copy = pickle.loads(pickle.dumps(policy))
    assert np.array_equal(outputs_of(copy, x), outputs_of(policy, x))
    converted = copy.to_torch()
    assert np.allclose(converted(torch.tensor(x)).detach(), outputs_of(policy, x), atol=1e-5)
    assert not converted.get_parameter("network.convolutions.4.running_var").requires_grad


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (nn.Dropout(), r"uses native_dropout.* in function \(Dropout\).*dropout=0"),
        (nn.BatchNorm1d(4), r"batch_norm.*\(BatchNorm1d\).*GroupNorm"),
        (lambda x: x.sort().values, "uses sort.*rl.Collector"),
        (lambda x: x - x.mean(0), "depend on the rest of its batch"),
        (lambda x: x * x.detach(), "gradient for first.weight that tracing loses"),
        (lambda x: x if x.sum() > 0 else -x, "must not branch"),
        (nn.Sequential(nn.Unflatten(1, (2, 2)), nn.ConvTranspose1d(2, 1, 2)), "transposed conv"),
        (lambda x: (x, x), "gave tuple.*Roving adds"),
        (nn.Linear(3, 3), r"failed on a batch of shape \(5, 4\).*cannot be multiplied"),
    ],
)
def test_what_cannot_be_carried_is_refused_by_name(function, message):
    with pytest.raises(UsageError, match=message):
        OwnNetwork.of(Applied(function), BoxObservations((4,)))


def test_a_module_that_fails_on_a_dict_is_shown_its_parts():
    with pytest.raises(UsageError, match=r"batch of shape \{'board': \(5, 2, 2\)\}"):
        OwnNetwork.of(nn.Linear(4, 4), Composite(("board",), (BoxObservations((2, 2)),)))


def test_an_edited_module_is_told_from_one_with_other_weights():
    def described(activation):
        return OwnNetwork.of(Applied(activation), BoxObservations((4,)))

    first = described(torch.tanh)
    assert not first.differs_from(described(nn.Tanh()))
    assert first.differs_from(described(torch.relu))


def test_a_function_must_return_a_module():
    with pytest.raises(UsageError, match=r"gave a NoneType\. Return a torch\.nn\.Module"):
        OwnNetwork.of(lambda space: None, BoxObservations((4,)))


def test_an_extractor_of_stable_baselines_takes_a_dict():
    space = spaces.Dict(at=spaces.Box(-1, 1, (2, 2)), kind=spaces.Discrete(3, start=1))
    own = OwnNetwork.of(CombinedExtractor, observations_of("", space))
    rows = RNG.normal(size=(2, 7)).astype("f4")
    assert np.array_equal(own.apply_by_rows({}, rows), rows)


def test_ppo_trains_a_module_whose_weights_return_to_it_and_play_without_pytorch(tmp_path):
    def make(space):
        frozen = nn.Linear(space.shape[0], 8).requires_grad_(False)
        return nn.Sequential(frozen, nn.Tanh(), nn.Linear(8, 8), nn.LayerNorm(8))

    start = make(spaces.Box(0, 1, (4,)))
    settings = {"batch_steps": 256, "epochs": 2, "eval_episodes": 1, "workers": 1}
    settings["extra_loss"] = lambda batch: 1e-4 * sum((w**2).sum() for w in batch.weights.values())
    result = rl.train("ppo", "CartPole-v1", network=start, steps=512, out=tmp_path, **settings)
    trained = make(spaces.Box(0, 1, (4,)))
    trained.load_state_dict(rl.load_policy(tmp_path).to_torch().network.state_dict())
    assert torch.equal(trained[0].weight, start[0].weight)
    assert not torch.equal(trained[2].weight, start[2].weight)
    critic = read_checkpoint(max(checkpoint_paths(tmp_path))).tensors["learner.parameters"]
    assert np.isin(start[0].weight.numpy(), critic).all()
    assert rl.evaluate(result.policy, "CartPole-v1", episodes=1).return_mean > 0
    source = f"""if True:
        import sys; from roving import rl
        action = rl.load_policy({str(tmp_path)!r}).act([0.1] * 4)
        print(action, {{"torch", "jax"}} & {{*sys.modules}})
    """
    played = subprocess.check_output([sys.executable, "-c", source], text=True)
    assert played == f"{result.policy.act([0.1] * 4)} set()\n"


class Sides(gymnasium.Env):
    """Pays for naming the side of an image that is lit."""

    observation_space = spaces.Box(0, 255, (1, 6, 6), np.uint8)

    def __init__(self, is_box):
        self.action_space = spaces.Box(-1, 1, (1,)) if is_box else spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.side, image = self.np_random.integers(2), np.zeros((1, 6, 6), np.uint8)
        image[..., 3 * self.side : 3 * self.side + 3] = 255
        return image, {}

    def step(self, action):
        reward = float((np.sum(action) > 0) == self.side)
        return self.reset()[0], reward, True, False, {}


FROM_REPLAY = {"rollout_steps": 8, "iteration_steps": 256, "warmup_steps": 64, "minibatch_size": 32}
ASYNCHRONOUS = {"rollout_steps": 8, "iteration_steps": 256, "envs_per_worker": 4, "batch_steps": 32}


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("impala", ASYNCHRONOUS),
        ("appo", ASYNCHRONOUS),
        ("dqn", FROM_REPLAY),
        ("apex", FROM_REPLAY),
        ("sac", FROM_REPLAY | {"updates_per_step": 0.25, "temperature": 0.05}),
    ],
)
def test_each_learner_trains_and_resumes_a_convolutional_module(name, settings, tmp_path):
    def train(steps, activation=nn.ReLU):
        def make(space):
            return nn.Sequential(nn.Conv2d(1, 4, 3, 3), activation(), nn.Flatten())

        options = {"hidden": (16,), "learning_rate": 5e-3, "workers": 1, "out": tmp_path}
        env = partial(Sides, name == "sac")
        return rl.train(name, env, network=make, steps=steps, **options, **settings)

    first, second = train(512), train(2048)
    assert second.metrics[: len(first.metrics)] == first.metrics
    assert second.metrics[len(first.metrics)]["updates"] > first.metrics[-1]["updates"]
    assert second.return_mean == 1
    with pytest.raises(UsageError, match="another network"):
        train(4096, nn.Tanh)


@pytest.mark.parametrize(
    ("observations", "actions", "layers"),
    [
        (spaces.Box(-1, 1, (3,)), spaces.Box(-1, 1, (2,)), {"lstm": 4}),
        (
            spaces.Box(0, 9, (2, 6, 5)),
            spaces.Discrete(3),
            {"convolutions": (Convolution(2, 3, 2),)},
        ),
        (
            spaces.Dict(a=spaces.Discrete(3, start=2), b=spaces.MultiDiscrete([2, 3])),
            spaces.MultiDiscrete([2, 2]),
            {"activation": "lrelu"},
        ),
    ],
)
def test_a_policy_as_a_module_has_the_same_outputs_and_actions(observations, actions, layers):
    policy = policy_of(observations_of("", observations), actions_of("", actions), **layers)
    module, batch, state = policy.to_torch(), batch_of(observations), None
    for _ in range(2):
        wanted, extras = policy.act_batch(batch, return_extras=True)
        outputs = module(batch, state=state)
        outputs, state = outputs if "lstm" in layers else (outputs, None)
        assert np.allclose(outputs.detach(), extras["outputs"], atol=1e-5)
        assert np.allclose(module.actions(outputs), wanted, atol=1e-5)


def test_a_module_honours_masks():
    actions = actions_of("", spaces.Discrete(3))
    policy = policy_of(masks.masked(BoxObservations((2,)), actions, "info"), actions)
    module, x = policy.to_torch(), torch.zeros(3, 2)
    assert module.actions(module(x, mask=torch.eye(3))).tolist() == [0, 1, 2]
    with pytest.raises(UsageError, match="Pass mask="):
        module(x)


class Screen(gymnasium.Env):
    observation_space = spaces.Box(0, 255, (44, 36, 3), np.uint8)
    action_space = spaces.Discrete(5)


@pytest.mark.parametrize(
    ("algorithm", "kind", "env"),
    [
        (sb3.PPO, "MlpPolicy", "Pendulum-v1"),
        (sb3.A2C, "CnnPolicy", Screen),
        (sb3.SAC, "MlpPolicy", "Pendulum-v1"),
        (sb3.DQN, "MlpPolicy", "Acrobot-v1"),
    ],
)
def test_a_model_of_stable_baselines_acts_as_it_did(algorithm, kind, env, tmp_path):
    env = gymnasium.make(env) if isinstance(env, str) else env()
    model = algorithm(kind, env, seed=0)
    if hasattr(model, "replay_buffer"):  # Steps leave a mark that in PPO means VecNormalize.
        model.learn(4)
    for parameter in model.policy.parameters():
        nn.init.normal_(parameter, 0, 0.1)
    model.save(path := tmp_path / "model.zip")
    ours = observations_of("", env.observation_space), actions_of("", env.action_space)
    batch = batch_of(env.observation_space, 20)
    policy = load_start(str(path), *ours, is_raw=True)
    assert np.allclose(
        policy.act_batch(batch), model.predict(batch, deterministic=True)[0], atol=1e-5
    )
    if kind == "CnnPolicy":
        logits = model.policy.get_distribution(model.policy.obs_to_tensor(batch)[0]).distribution
        odds = torch.tensor(outputs_of(policy, batch)).softmax(1)
        assert np.allclose(odds, logits.probs.detach(), atol=1e-3)


class Far(gymnasium.Env):
    """Its observations are far from 0, as no normalised one is."""

    action_space = spaces.Discrete(2)

    def __init__(self, low, dtype):
        self.observation_space = spaces.Box(low, 30, (2,), dtype)

    def reset(self, *, seed=None, options=None):
        return self.step(0)[0], {}

    def step(self, action):
        return RNG.uniform(20, 30, 2).astype(self.observation_space.dtype), 0, False, False, {}


@pytest.mark.parametrize(
    ("low", "dtype", "shows"), [(20, "f4", True), (-30, "f8", True), (-30, "f4", False)]
)
def test_a_dqn_whose_normaliser_may_be_lost_is_refused(low, dtype, shows, tmp_path):
    def loaded(envs, is_raw=False):
        sb3.DQN("MlpPolicy", envs, buffer_size=9).learn(4).save(path := tmp_path / "model.zip")
        ours = observations_of("", envs.observation_space), actions_of("", envs.action_space)
        return load_start(str(path), *ours, is_raw=is_raw)

    envs = make_vec_env(lambda: Far(low, dtype))
    with pytest.raises(UsageError, match="zip was trained under" if shows else "does not show"):
        loaded(VecNormalize(envs))
    if dtype == "f4":  # Any other type shows that there was no normaliser.
        with pytest.raises(UsageError, match=r"does not show.*set normalize=false"):
            loaded(envs)
    if shows:
        with pytest.raises(UsageError, match="zip was trained under"):
            loaded(VecNormalize(envs), is_raw=True)
    assert not loaded(envs, is_raw=dtype == "f4").observation_mean.any()


@pytest.mark.parametrize("algorithm", ["dqn", "es"])
def test_normalize_false_says_that_a_model_had_no_normaliser(algorithm, tmp_path):
    sb3.DQN("MlpPolicy", "Acrobot-v1", buffer_size=9, seed=0).learn(4).save(tmp_path / "m.zip")
    settings = {"init_from": str(tmp_path / "m.zip"), "hidden": [64, 64], "activation": "relu"}
    with pytest.raises(UsageError, match="set normalize=false"):
        configure(algorithm, "Acrobot-v1", settings)
    assert configure(algorithm, "Acrobot-v1", settings | {"normalize": False}).warm_start


class Planted:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (self.path, "w")


def test_init_from_keeps_the_normaliser_and_runs_no_pickle(tmp_path):
    envs = VecNormalize(make_vec_env("Pendulum-v1"))
    model = sb3.PPO("MlpPolicy", envs, n_steps=64, n_epochs=1).learn(64)
    model.policy.action_net.weight.data *= 100
    model.save(path := tmp_path / "model.zip")
    settings = {"steps": 64, "batch_steps": 64, "epochs": 1, "learning_rate": 1e-12, "workers": 1}
    settings |= {"init_from": str(path), "eval_episodes": 1, "out": tmp_path / "run"}
    with pytest.raises(UsageError, match=r"under VecNormalize.*vecnormalize.pkl"):
        rl.train("ppo", "Pendulum-v1", **settings)
    envs.planted = Planted(str(tmp_path / "ran"))
    envs.save(tmp_path / "vec_normalize.pkl")
    batch = batch_of(envs.observation_space)
    wanted = model.predict(envs.normalize_obs(batch), deterministic=True)[0]
    policy = rl.train("ppo", "Pendulum-v1", **settings).policy
    assert np.allclose(policy.act_batch(batch), wanted, atol=0.02)
    assert not (tmp_path / "ran").exists()
    with pytest.raises(UsageError, match="trained with other observations or actions"):
        rl.train("ppo", "CartPole-v1", **settings | {"out": tmp_path / "other"})
    path.write_bytes(path.read_bytes()[:1000])
    with pytest.raises(UsageError, match="not a model that Stable-Baselines3 saved, or is damaged"):
        rl.train("ars", "Pendulum-v1", init_from=str(path), out=tmp_path / "cut")
