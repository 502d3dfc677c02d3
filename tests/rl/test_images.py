"""Images that are parts of a Dict or a Tuple."""

import jax
import numpy as np
import pytest
from gymnasium import spaces
from masked_envs import Signs
from numpy.testing import assert_allclose, assert_array_equal
from toy_envs import WithSpaces

from roving import rl
from roving.rl._algorithms.jax_model import JaxModel, Sequences, UpdateInputs
from roving.rl._configure import configure
from roving.rl._envs.environment import resolve
from roving.rl._math.moments import Moments
from roving.rl._policy.flat import encode_batch, packed, unpacked
from roving.rl._policy.layers import Architecture, Convolution
from roving.rl._policy.normalising import moments_of, normaliser
from roving.rl._policy.spaces import (
    BoxActions,
    BoxObservations,
    Composite,
    Image,
    images_in,
    plain_observations,
)
from roving.settings import SettingError

pure = pytest.mark.pure


def picture(*shape):
    return spaces.Box(0, 255, shape, np.uint8)


def built(observations, **settings):
    def make():
        return WithSpaces(observations, spaces.Discrete(3))

    return configure("ppo", make, settings).build()


# An image, a number, and an image with its two channels first.
PARTS = Composite((0, 1, 2), (Image((3, 3), True), BoxObservations((1,)), Image((2, 3, 3), True)))


@pure
def test_each_image_has_its_own_convolutions_and_keeps_its_place():
    architecture = Architecture(
        observations=PARTS,
        actions=BoxActions((3,), "float32", (-1e6,) * 3, (1e6,) * 3),
        hidden=(),
        activation="relu",
        observation_clip=None,
        convolutions=(Convolution(1, 3, 1),),
    )
    weights = architecture.tensors(parameters := np.zeros(architecture.parameter_count, "f4"))
    weights["images.0.convolutions.0.weight"][...] = 1
    weights["images.1.convolutions.0.weight"][0, 0, 2, 1] = 10
    weights["layers.0.weight"][...] = np.eye(3)
    policy = rl.Policy(architecture, parameters, np.zeros(28, "f4"), np.ones(28, "f4"))
    observation = np.arange(9).reshape(3, 3), [-7], np.arange(18).reshape(2, 3, 3)
    assert policy.act(observation).tolist() == [36, -7, 110]


@pure
def test_pixels_are_kept_as_bytes_and_only_rescaled():
    rng = np.random.default_rng(0)
    rows = rng.integers(256, size=(70, 28)).astype(np.float32)
    rows[:, 9] = rng.normal(5, 2, 70)
    stored = packed(PARTS, rows)
    assert (stored.dtype, stored.shape) == (np.uint8, (70, 27 + 4))
    assert_array_equal(unpacked(PARTS, stored), rows, strict=True)
    mean, scale = normaliser(PARTS, moments_of(PARTS, stored), 0.01)
    assert_allclose(mean, np.insert(np.zeros(27), 9, rows[:, 9].mean()), rtol=1e-6)
    assert_allclose(scale, np.insert(np.full(27, 1 / 255), 9, 1 / rows[:, 9].std()), rtol=1e-6)


@pure
def test_each_image_gets_the_layers_that_it_would_get_alone():
    parts = {"far": picture(36, 36, 3), "near": spaces.Tuple([picture(8, 8)]), "id": picture(4)}
    architecture, alone = built(spaces.Dict(parts)).architecture, built(parts["far"]).architecture
    assert (architecture.hidden, architecture.activation) == (alone.hidden, alone.activation)
    small = built(picture(8, 8)).architecture
    assert [each.convolutions for each in architecture.images] == [
        alone.convolutions,
        small.convolutions,
    ]
    assert architecture.widths[0] == alone.widths[0] + small.widths[0] + 4


@pure
def test_cnn_applies_to_grids_of_floats_when_it_is_given():
    observations = spaces.Dict(map=spaces.Box(0, 1, (5, 5)), x=spaces.Box(0, 1, (2,)))
    assert not built(observations).architecture.images
    assert built(observations, cnn="2x3x1").architecture.widths[0] == 2 * 9 + 2
    with pytest.raises(SettingError, match="5x5 are too small"):
        built(observations, cnn="2x6x1")
    with pytest.raises(SettingError, match="cnn needs"):
        built(spaces.Dict(x=spaces.Box(0, 1, (2,))), cnn="2x3x1")


@pure
def test_the_learner_computes_what_the_policy_does_with_a_mask_and_an_lstm():
    parts = {"a": picture(8, 8, 2), "action_mask": spaces.MultiBinary(3), "b": spaces.Discrete(2)}
    observations = spaces.Dict(parts | {"c": picture(1, 9, 9)}, seed=0)
    model = built(observations, lstm=4, hidden=4, cnn="2x3x2").model
    space, rng = model.architecture.observations, np.random.default_rng(0)
    vector = rng.normal(0, 0.3, model.size).astype(np.float32)
    policy = model.policy(vector, *normaliser(space, Moments.empty(space.size), 0.01))
    steps = [observations.sample() | {"action_mask": [1, 0, 1]} for _ in range(3)]
    expected = [policy.act_batch([each], return_extras=True)[1]["outputs"] for each in steps]

    rows = np.hstack([encode_batch(space.seen, steps), np.float32([[1, 0, 1]] * 3)])
    sequences = Sequences(packed(space, rows)[:, None], np.zeros((3, 1), bool), np.zeros((1, 1, 8)))
    inputs = UpdateInputs(policy.observation_mean, policy.observation_scale, 1, 1)
    outputs, _ = jax.jit(JaxModel(model, 1, 1).unroll)(model.weights(vector), inputs, sequences)
    assert_allclose(outputs, expected, atol=1e-5)


@pure
def test_an_image_that_an_earlier_policy_normalised_stays_normalised():
    environment = resolve(Signs)
    architecture = Architecture(
        observations=plain_observations(environment.observations),
        actions=environment.actions,
        hidden=(),
        activation="tanh",
        observation_clip=None,
    )
    for mean, scale, is_rescaled in (9, 0.1, False), (0, 1 / 255, True):
        numbers = np.zeros(132, "f4"), np.full(65, mean, "f4"), np.full(65, scale, "f4")
        ((image, _),) = images_in(environment.as_in(rl.Policy(architecture, *numbers)).observations)
        assert image.is_rescaled == is_rescaled


@pytest.mark.long
@pytest.mark.usefixtures("direct", "compilation_cache")
@pytest.mark.parametrize("algorithm", ["ppo", "dqn"])
def test_it_learns_what_needs_an_image_and_a_number(algorithm, tmp_path):
    """Either part alone earns 4 of 8, and the number means nothing until it is normalised."""
    usual = {"workers": 1, "eval_every": 1, "hidden": 32}
    result = rl.train(algorithm, Signs, steps=100_000, until=8, out=tmp_path / "first", **usual)
    assert result.return_mean > 7
    assert result.policy.architecture.images
    assert_allclose(result.policy.observation_scale[[0, -1]], [1 / 255, 4], rtol=0.1)

    start = {"init_from": str(tmp_path / "first"), "learning_rate": 1e-9}
    again = rl.train(algorithm, Signs, steps=1, out=tmp_path / "again", **usual | start)
    assert again.return_mean == result.return_mean
