"""The MuJoCo fast path against Gymnasium itself, bit for bit."""

import time

import gymnasium
import mujoco
import numpy as np
import pytest
from gymnasium.envs.mujoco.hopper_v5 import HopperEnv
from numpy.testing import assert_array_equal
from small_runs import bits, train

from roving.rl._collect.evaluator import EpisodeSpec, Evaluator, Population
from roving.rl._collect.mujoco_evaluator import Mismatch, fast_evaluator
from roving.rl._collect.survey import outcome, random_policy
from roving.rl._configure import configure
from roving.rl._envs.environment import without_bookkeeping
from roving.rl._envs.mujoco import Simulations
from roving.rl._math.randomness import NoiseTable
from roving.rl._policy.policy import Policy

TASKS = ["Ant-v5", "HalfCheetah-v5", "Hopper-v5", "Humanoid-v5", "Swimmer-v5", "Walker2d-v5"]
ARGUMENTS = [
    ("Ant-v5", {"main_body": "aux_1", "contact_force_range": (-0.3, 2), "healthy_reward": 0.3}),
    ("Ant-v5", {"include_cfrc_ext_in_observation": False, "healthy_z_range": (0.5, 0.8)}),
    ("HalfCheetah-v5", {"exclude_current_positions_from_observation": False, "frame_skip": 2}),
    ("Hopper-v5", {"healthy_state_range": (-1.5, 2), "forward_reward_weight": 0.7}),
    ("Humanoid-v5", {"include_cvel_in_observation": False, "contact_cost_range": (0.01, 0.1)}),
    ("Humanoid-v5", {"terminate_when_unhealthy": False, "max_episode_steps": 120}),
    ("Walker2d-v5", {"terminate_when_unhealthy": False, "ctrl_cost_weight": 0.3}),
]


def general_evaluator(env, algorithm="ars", **settings):
    config = configure(algorithm, env, settings)
    return Evaluator(config.environment.make, config.build().architecture, config.build().env_spec)


def population_of(evaluator):
    architecture = evaluator.architecture
    parameters = random_policy(architecture).parameters
    mean = np.linspace(-1, 1, architecture.observations.size, dtype=np.float32)
    noise_scale = np.linspace(0.5, 2, len(parameters), dtype=np.float32)
    policy = Policy(architecture, parameters, mean, 2 + mean)
    return Population(policy, noise_scale, NoiseTable(0, len(parameters)))


def outcomes(episodes):
    assert not any(episode.failure for episode in episodes)
    return [(outcome(e), e.signs, e.observations.squared_deviations.tobytes()) for e in episodes]


@pytest.mark.parametrize(("env_id", "arguments"), [(task, {}) for task in TASKS] + ARGUMENTS)
def test_every_step_of_a_whole_trajectory_is_gymnasiums(env_id, arguments):
    make = configure("ars", env_id, {"env_args": arguments}).environment.make
    reference, bare = make(), without_bookkeeping(make())
    simulations = Simulations(bare, count=2, block=1000)
    reference.action_space.seed(0)
    for seed in range(2):  # The second finds a used simulation.
        observations, rewards = [reference.reset(seed=seed)[0]], []
        simulations.reset(1, seed)
        simulations.rewind()
        terminated = truncated = False
        while not (terminated or truncated):
            simulations.actions[1] = action = reference.action_space.sample()
            observation, reward, terminated, truncated, _ = reference.step(action)
            assert simulations.step([1]) == [1] * int(terminated)
            observations.append(observation)
            rewards.append(reward)
        observed, earned = simulations.trajectory(1)
        assert_array_equal(observed, np.array(observations, np.float32))
        assert_array_equal(earned, rewards)


@pytest.mark.parametrize(
    ("env_id", "algorithm", "settings"),
    [
        ("Hopper-v5", "ars", {}),
        ("HalfCheetah-v5", "pgpe", {"episode_steps": 270}),
        ("Humanoid-v5", "es", {"hidden": (256, 256)}),
        ("Walker2d-v5", "es", {"action_bins": (-1, 0, 0.5), "activation": "elu"}),
    ],
)
def test_episodes_are_the_general_paths_however_they_are_batched(env_id, algorithm, settings):
    general = general_evaluator(env_id, algorithm, **settings)
    fast, population = fast_evaluator(general), population_of(general)
    cutoffs = [None, 9, 256, 1, 257, *[20] * 14]
    specs = [
        EpisodeSpec(i, 7 * i, 0.05 * (i % 3 - 1), True, c, 0.1 * (i % 2))
        for i, c in enumerate(cutoffs)
    ]
    expected = outcomes(general.play_all(population, specs))
    assert len({each[0] for each in expected}) == len(specs) > fast.width
    general.play_all = None  # Nothing may fall back to it.
    assert outcomes(fast.play_all(population, specs)) == expected
    assert outcomes(fast.play_all(population, specs[::-1]))[::-1] == expected
    assert outcomes([fast.play_all(population, [spec])[0] for spec in specs]) == expected


class OwnHopper(HopperEnv):
    pass


@pytest.mark.parametrize(
    ("env", "settings"),
    [("Hopper-v5", {"wrappers": "ClipAction"}), (OwnHopper, {}), ("Reacher-v5", {})],
)
def test_what_may_differ_from_gymnasiums_task_is_left_alone(env, settings):
    assert fast_evaluator(general_evaluator(env, **settings)) is None


def test_a_gymnasium_that_has_renamed_something_is_found_out(monkeypatch):
    general = general_evaluator("Swimmer-v5")
    monkeypatch.setattr(type(general.env.unwrapped), "control_cost", lambda self, action: 0)
    del general.env.unwrapped._ctrl_cost_weight
    with pytest.raises(
        Mismatch, match=r"raised AttributeError: .*_ctrl_cost_weight.* gymnasium \d"
    ):
        fast_evaluator(general)


def test_an_episode_that_goes_wrong_is_explained_as_on_the_general_path():
    general = general_evaluator("Hopper-v5")
    fast = fast_evaluator(general)
    general.env.unwrapped._healthy_reward = float("nan")
    (episode,) = fast.play_all(population_of(general), [EpisodeSpec(5)])
    assert episode.failure.summary == "gave a reward of NaN at step 1 of the episode with seed 5"


@pytest.mark.parametrize("clock", [None, time.perf_counter])
def test_mujoco_times_its_steps_only_if_the_user_has_given_it_a_clock(clock):
    env = gymnasium.make("Hopper-v5").unwrapped
    mujoco.set_mjcb_time(clock)
    try:
        simulations = Simulations(env, count=1, block=1)
        simulations.reset(0, seed=0)
        simulations.step([0])
    finally:
        mujoco.set_mjcb_time(None)
    timer = simulations._simulations[0].data.timer[mujoco.mjtTimer.mjTIMER_STEP]
    assert (timer.duration > 0) == bool(clock)


def changed_hopper():
    env = gymnasium.make("Hopper-v5")
    env.unwrapped.control_cost = lambda action: 0.5
    return env


@pytest.mark.slow
def test_a_run_is_the_same_on_either_path_and_may_change_on_resume(tmp_path, caplog):
    general = train("pgpe", "Hopper-v5", tmp_path / "a", tuned=False)
    train("pgpe", "Hopper-v5", tmp_path / "b", tuned=False, steps=1)
    assert bits(train("pgpe", "Hopper-v5", tmp_path / "b", workers=1)) == bits(general)
    assert not caplog.text


@pytest.mark.slow
def test_other_numbers_than_gymnasiums_mean_a_notice_and_the_general_path(tmp_path, caplog):
    result = train("ars", changed_hopper, tmp_path, steps=1)
    assert (
        "The MuJoCo fast path for Hopper-v5 does not give the same numbers as gymnasium"
        in caplog.text
    )
    assert result.metrics[0]["return_mean"] < 0.7 * result.metrics[0]["length_mean"]
