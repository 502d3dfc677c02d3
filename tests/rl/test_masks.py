"""Action masks: their forms, their mathematics, and that no algorithm takes a forbidden action."""

import math
import pickle
from functools import partial

import gymnasium
import jax
import numpy as np
import pytest
from gymnasium import spaces
from masked_envs import Shop
from msgspec.structs import replace
from numpy.testing import assert_allclose, assert_array_equal

from roving import UsageError, rl
from roving.rl._algorithms.jax_model import JaxModel, UpdateInputs
from roving.rl._collect.evaluator import Evaluator
from roving.rl._collect.survey import survey
from roving.rl._configure import configure
from roving.rl._envs.environment import actions_of, observations_of, resolve
from roving.rl._math.returns import duelling
from roving.rl._policy import distributions, masks
from roving.rl._policy.layers import Architecture
from roving.rl._policy.model import Model
from roving.rl._policy.spaces import Masked, seen

pure = pytest.mark.pure

THREE = actions_of("test", spaces.Discrete(3, start=5))
PAIR = actions_of("test", spaces.MultiDiscrete([2, 3]))
BITS = actions_of("test", spaces.MultiBinary(3))
LINE = observations_of("test", spaces.Box(0, 1, (1,)))
WITH_KEY = observations_of(
    "test", spaces.Dict(action_mask=spaces.MultiBinary(3), x=spaces.Box(0, 1, (1,)))
)
SOURCES = "observation", "info", "method"


def policy_with(biases, actions=THREE, source="info", observations=LINE, **changes):
    """A linear policy whose outputs are `biases`. Its normaliser would ruin any mask."""
    space = masks.masked(observations, actions, source)
    usual = {"hidden": (), "activation": "tanh", "observation_clip": None}
    architecture = Architecture(observations=space, actions=actions, **usual | changes)
    parameters = np.zeros(architecture.parameter_count, np.float32)
    parameters[-len(biases) :] = biases
    return rl.Policy(architecture, parameters, *np.full((2, space.size), 3, np.float32))


@pure
@pytest.mark.parametrize(
    ("actions", "given", "flat"),
    [
        (THREE, np.int8([1, 0, 1]), [1, 0, 1]),
        (THREE, [True, False, 1.0], [1, 0, 1]),
        (PAIR, (np.int8([0, 1]), np.int8([1, 1, 0])), [0, 1, 1, 1, 0]),
        (PAIR, np.bool_([0, 1, 1, 1, 0]), [0, 1, 1, 1, 0]),
        (BITS, np.int8([0, 1, 2]), [1, 0, 0, 1, 1, 1]),
        (BITS, np.bool_([[1, 0], [0, 1], [1, 1]]), [1, 0, 0, 1, 1, 1]),
    ],
)
def test_the_forms_of_gymnasium_and_sb3_contrib_are_read(actions, given, flat):
    assert masks.read(actions, given).tolist() == flat
    twice = (
        tuple(np.stack([p, p]) for p in given) if type(given) is tuple else np.stack([given] * 2)
    )
    for batch in [given, given], twice:
        assert masks.read_batch(actions, batch).tolist() == [flat, flat]


@pure
@pytest.mark.parametrize(
    ("actions", "outputs", "mask", "action", "chance", "entropy"),
    [
        (THREE, [0, 50, math.log(3)], [1, 0, 1], [0, 0, 1], 3 / 4, 0.562335),
        (PAIR, [9, 0, 0, 0, 9], [0, 1, 1, 1, 0], [0, 1, 1, 0, 0], 1 / 2, math.log(2)),
        (BITS, [9, -9, math.log(3)], [1, 0, 0, 1, 1, 1], [0, 1, 0], 1 / 4, 0.562335),
        (THREE, [0, 0, 0], [0, 0, 0], [1, 0, 0], 1 / 3, math.log(3)),
    ],
)
def test_the_distribution_is_over_the_allowed_actions(
    actions, outputs, mask, action, chance, entropy
):
    def measures(outputs):
        masked = masks.forbid(actions, np.bool_(mask), outputs)
        log_prob = distributions.log_probs(actions, masked, None, np.float32(action))
        return log_prob, distributions.entropies(actions, masked, None)

    outputs, expected = np.float32(outputs), pytest.approx((math.log(chance), entropy), abs=1e-5)
    assert measures(outputs) == expected
    gradients, in_jax = jax.jit(jax.jacrev(lambda x: (measures(x),) * 2, has_aux=True))(outputs)
    assert tuple(map(float, in_jax)) == expected
    # The differences of a forbidden output are exactly 0.
    steps = 1e-4 * np.eye(len(outputs))
    slopes = [np.subtract(measures(outputs + step), measures(outputs - step)) for step in steps]
    assert_allclose(gradients, np.transpose(slopes) / 2e-4, atol=1e-5)


@pure
def test_random_exploration_is_even_among_the_allowed_actions():
    space = actions_of("test", spaces.Discrete(4))
    outputs = masks.forbid(space, np.bool_([1, 1, 0, 1]), np.float32([0, 1e6, 1e9, 0]))
    noise = distributions.epsilon_noise(4, 0.6, np.random.default_rng(0), 30_000)
    shares = distributions.chosen(space, outputs + noise).mean(axis=0)
    assert shares[2] == 0
    assert shares == pytest.approx([0.2, 0.6, 0, 0.2], abs=0.01)


@pure
def test_the_learner_bootstraps_from_allowed_actions_only():
    policy = policy_with([1, 90, 3])
    model = JaxModel(Model(policy.architecture, shares_layers=True), 1, 1)
    weights = model.weights(np.float32([*policy.parameters, 0, 10]))
    inputs = UpdateInputs(policy.observation_mean, policy.observation_scale, 1, 1)
    rows = np.float32([[0.5, 1, 0, 1], [0.5, 0, 0, 0]])
    q = np.asarray(jax.jit(lambda x: duelling(*model.heads(weights, inputs, x)[::-1]))(rows))
    assert q[0, ::2].tolist() == [9, 11]
    assert q.max(axis=1).tolist() == pytest.approx([11, 10 + 90 - 94 / 3])


@pure
@pytest.mark.parametrize("changes", [{}, {"observation_clip": 0.5}, {"lstm": 2}])
def test_a_policy_keeps_to_its_mask(changes):
    policy = pickle.loads(pickle.dumps(policy_with([0, 9, 0.1], **changes)))
    assert policy.architecture.widths[0] == 1
    assert [policy.act([0], mask) for mask in ([1, 1, 1], [1, 0, 1], [1, 0, 0])] == [6, 7, 5]
    policy.reset()
    many = {"mask": np.tile([1, 0, 1], (200, 1)), "rng": np.random.default_rng(0)}
    actions, extras = policy.act_batch([[0]] * 200, deterministic=False, return_extras=True, **many)
    assert set(actions) == {5, 7}
    assert_allclose(np.exp(extras["log_probs"]), np.where(actions == 5, 0.475, 0.525), atol=1e-3)


@pure
def test_a_mask_in_the_observation_is_honoured_by_itself():
    policy = policy_with([0, 9, 1], source="observation", observations=WITH_KEY)
    observation = {"x": [0], "action_mask": [1, 0, 1]}
    assert policy.act(observation) == 7
    assert policy.act(observation, mask=[1, 1, 0]) == 5
    batch = {"x": np.zeros((2, 1)), "action_mask": np.int8([[1, 0, 0], [1, 1, 1]])}
    assert policy.act_batch(batch).tolist() == [5, 6]
    assert policy.act_batch([observation]).tolist() == [7]


@pure
def test_a_policy_that_was_trained_without_masks_honours_only_one_that_is_passed():
    policy = policy_with([0, 9, 1], source=None, observations=WITH_KEY)
    observation = {"x": [0], "action_mask": [1, 0, 1]}
    assert policy.act(observation) == 6
    assert policy.act(observation, mask=[1, 0, 1]) == 7
    assert policy.act_batch([observation], mask=[[1, 0, 1]]).tolist() == [7]


@pure
@pytest.mark.parametrize(
    ("actions", "mask", "message"),
    [
        (THREE, None, r"trained with an action mask.*mask=info\['action_mask'\]"),
        (THREE, [1, 1], "of 2 numbers in place of 3"),
        (THREE, [0, -np.inf, 0], "other than 0 and 1"),
        (THREE, "yes", "not made of numbers"),
        (THREE, [0, 0, 0], "allows no action"),
        (PAIR, [0, 0, 1, 1, 1], "allows no action"),
        (BITS, [True, True, False], "of 3 numbers in place of 6"),
    ],
)
def test_a_policy_refuses_a_mask_that_it_cannot_keep_to(actions, mask, message):
    policy = policy_with([0, 0, 0], actions)
    with pytest.raises(UsageError, match=message):
        policy.act([0], mask)
    if message != "allows no action":
        with pytest.raises(UsageError, match=message):
            policy.act_batch([[0]], mask=mask and [mask])


@pure
@pytest.mark.parametrize(("source", "choices"), [("observation", 1), ("info", 1), ("info", 2)])
def test_a_policy_plays_a_vector_environment_past_the_ends_of_episodes(source, choices):
    environment = resolve(make := partial(Shop, source, choices))
    policy = policy_with([0], environment.actions, source, environment.observations.whole)
    envs = gymnasium.vector.SyncVectorEnv([make] * 2)
    (observations, info), ends = envs.reset(seed=0), 0
    for _ in range(20):
        actions = policy.act_batch(observations, mask=info.get("action_mask"))
        observations, _, terminated, _, info = envs.step(actions)
        ends += terminated.sum()
    assert ends == 4


@pure
def test_one_mask_is_not_spread_over_a_batch():
    with pytest.raises(UsageError, match="one for each of 2"):
        policy_with([0, 0, 0]).act_batch([[0], [0]], mask=[[1, 0, 1]])


def played(algorithm, make, **how):
    built = configure(algorithm, make, {}).build()
    evaluator, size = Evaluator(make, built.architecture, built.env_spec), built.architecture
    parameters = np.random.default_rng(0).normal(size=size.parameter_count).astype(np.float32)
    evaluator.load(rl.Policy(size, parameters, *np.ones((2, size.observations.size), np.float32)))
    return evaluator.play(0, **how)


@pure
@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("choices", [1, 2])
def test_each_source_is_found_and_kept_to(source, choices):
    def make():
        return gymnasium.wrappers.RecordEpisodeStatistics(Shop(source, choices))

    environment = resolve(make)
    assert (environment.observations.source, seen(environment.observations).size) == (source, 1)
    assert survey(environment, 1).sample.moments.samples == 8 * 9
    for stochastic in False, True:
        episode = played("es", make, stochastic=stochastic, observe=True)
        assert (episode.failure, episode.steps) == (None, 8)


@pure
def test_a_mask_that_allows_nothing_in_mid_episode_is_the_environments_fault():
    failure = played("ars", partial(Shop, empty_at=3)).failure
    assert failure.summary.startswith("gave an action mask that allows no action at step 3")


@pure
def test_masks_can_be_switched_off():
    for source, inputs in ("info", 1), ("observation", 7):
        config = configure("es", partial(Shop, source), {"action_masks": False})
        space = config.build().architecture.observations
        assert (isinstance(space, Masked), space.size) == (False, inputs)


@pure
def test_a_run_that_began_without_masks_resumes_so_but_a_new_one_from_it_has_them():
    environment = resolve(partial(Shop, "observation"))
    old = policy_with([0, 0, 0, 0, 0, 1], environment.actions, None, environment.observations.whole)
    assert environment.as_in(old).observations == old.architecture.observations
    space = environment.as_in(old, resumes=False).observations
    assert space == replace(environment.observations, is_input=True)
    new = old.for_observations(space)
    assert_array_equal(new.parameters, old.parameters)
    assert new.act({"action_mask": [0, 1, 0, 0, 0, 0], "time": [0]}) == 1


@pytest.mark.long
@pytest.mark.usefixtures("direct", "compilation_cache")
@pytest.mark.parametrize(
    ("algorithm", "source", "choices"),
    [
        ("es", "method", 2),
        ("ppo", "observation", 2),
        ("impala", "info", 2),
        ("appo", "method", 1),
        ("dqn", "info", 1),
        ("apex", "observation", 1),
    ],
)
def test_a_masked_game_is_learnt_with_no_forbidden_action(algorithm, source, choices, tmp_path):
    """A random allowed action earns 8 / 3."""
    budget = {"steps": 300_000, "until": 7.5, "eval_every": 1}
    make = partial(Shop, source, choices)
    result = rl.train(algorithm, make, workers=1, hidden=16, out=tmp_path, **budget)
    assert result.return_mean > 7
    assert not any(row["failed_episodes"] for row in result.metrics)
    assert all(None not in (row.get("entropy", 0), row.get("q_loss", 0)) for row in result.metrics)
