"""The fast forms of simple_spread and simple_tag, against mpe2's own tasks."""

import itertools

import numpy as np
import pytest
from mpe2 import simple_spread_v4, simple_tag_v4

from roving import rl
from roving.rl._envs import particles
from roving.rl._envs.games import IDLE, TRUNCATED, TURN
from roving.rl._envs.pettingzoo_rules import resolve_any

MODULES = {"simple_spread": simple_spread_v4, "simple_tag": simple_tag_v4}


def towards(offset):
    """The action that pushes most nearly along `offset`."""
    axis = int(abs(offset[1]) > abs(offset[0]))
    return 1 + 2 * axis + int(offset[axis] > 0)


def moves(env, game, rng):
    """Agents crowd in one game, so that they collide, and run off the field in another."""
    places = [each.state.p_pos for each in env.unwrapped.world.agents]
    if game == 0:
        return [towards(np.mean(places, axis=0) - place) for place in places]
    return [towards(place) if game == 1 else int(rng.integers(5)) for place in places]


@pytest.mark.pure
@pytest.mark.parametrize(
    ("task", "args"),
    [
        ("simple_spread", {}),
        ("simple_spread", {"N": 9, "local_ratio": 0.3, "max_cycles": 6}),
        ("simple_tag", {}),
        ("simple_tag", {"num_good": 3, "num_adversaries": 2, "num_obstacles": 0}),
    ],
)
def test_particles_go_as_mpe2s_do_step_for_step(task, args):
    envs, rng = [MODULES[task].parallel_env(**args) for _ in range(4)], np.random.default_rng(0)
    fast = resolve_any(f"pettingzoo:{task}", args).agents.fast(len(envs))
    seeds, names, over = itertools.count(2**40), envs[0].possible_agents, range(len(envs))
    shown, ends, collisions = {}, 0, 0
    for _ in range(4 * envs[0].unwrapped.max_cycles):
        if fresh := dict(zip(over, seeds, strict=False)):
            fast.reset(fresh)
            shown |= {game: envs[game].reset(seed=seed)[0] for game, seed in fresh.items()}
            assert_shows(fast, shown)
        # Some games wait, so that episodes end at different times.
        moving = [game for game in range(len(envs)) if rng.random() < 0.8]
        actions = np.array([moves(env, game, rng) for game, env in enumerate(envs)])
        fast.status[moving] = IDLE
        over = fast.step(actions[..., None].astype(float), {*range(len(envs))} - {*moving})
        rewards = fast.take_rewards()
        for game in moving:
            env, chosen = envs[game], dict(zip(names, actions[game].tolist(), strict=True))
            shown[game], earned, _, truncated, _ = env.step(chosen)
            assert rewards[game].tolist() == [earned[name] for name in names]
            assert fast.status[game].tolist() == [
                TRUNCATED if truncated[n] else TURN for n in names
            ]
            assert (game in over) == (not env.agents)
            # In simple_tag, only a catch gives the first agent a reward.
            pairs = itertools.combinations(env.unwrapped.world.agents, 2)
            touch = any(itertools.starmap(env.unwrapped.scenario.is_collision, pairs))
            collisions += touch and earned[names[0]] != 0
        assert_shows(fast, shown)
        ends += len(over)
    assert ends >= len(envs)
    assert collisions


def assert_shows(fast, shown):
    for game, observations in shown.items():
        for row, name in zip(fast.observations[game], fast.agents.names, strict=True):
            assert row[: len(observations[name])].tolist() == observations[name].tolist()


@pytest.mark.pure
@pytest.mark.parametrize(
    "args",
    [
        {"continuous_actions": True},
        {"terminate_on_success": True},
        {"curriculum": True},
        {"benchmark_data": True},
        {"radius": 100.0, "knn_mode": "masked"},
    ],
    ids=str,
)
def test_an_option_that_particles_lack_leaves_the_task_to_mpe2(args):
    assert not resolve_any("pettingzoo:simple_spread", {"max_cycles": 2, **args}).agents.fast


@pytest.mark.pure
def test_a_task_that_may_differ_has_no_fast_form(monkeypatch):
    def spread(local_ratio=0.5):
        return simple_spread_v4.parallel_env(max_cycles=2, local_ratio=local_ratio)

    ratios = (1 / each for each in itertools.count(2))
    assert resolve_any(spread).agents.fast
    assert not resolve_any(lambda: spread(next(ratios))).agents.fast
    assert not resolve_any(lambda: spread().aec_env).agents.fast
    monkeypatch.setattr(particles.Spread, "landmark_range", 0.9)
    assert not resolve_any(spread).agents.fast


@pytest.mark.slow
def test_ppo_learns_the_same_on_the_fast_path_and_off_it(tmp_path):
    settings = {"envs": 4, "batch_steps": 80, "minibatch_size": 40, "hidden": (8,), "steps": 900}
    settings |= {"episode_steps": 15, "eval_episodes": 2, "report_episodes": 2}
    fast, usual = (
        rl.train("ppo", "pettingzoo:simple_tag", out=tmp_path / str(n), **own, **settings)
        for n, own in enumerate([{"workers": 2}, {"workers": 1, "tuned": False}])
    )
    for name in "hunter", "prey":
        assert np.array_equal(fast.policy[name].parameters, usual.policy[name].parameters)
    assert fast.metrics[-1]["return_mean"] == usual.metrics[-1]["return_mean"]
