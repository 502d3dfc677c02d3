"""Replay buffers of ten times their default size: filled past their end, saved, and resumed."""

import time

import numpy as np
import pytest
from gauges import Gauges

from roving import runs
from roving.rl._collect.rollout import RolloutArrays
from roving.rl._configure import configure
from roving.rl._policy_files import SavedPolicy

RECORD = runs.Record(name="a", algorithm="a", command=[], code_hash="", packages={})


def save(algorithm, state, folder):
    policy = SavedPolicy(algorithm.policy(state), algorithm.env_spec, 0).to_checkpoint()
    learnt = algorithm.to_checkpoint(state)
    facts = {**policy.facts, **learnt.facts, "steps": state.version * algorithm.batch_steps}
    checkpoint = runs.Checkpoint({**policy.tensors, **learnt.tensors}, facts, learnt.segments)
    folder.save_checkpoint(state.version, checkpoint, keep=3)


def fill(algorithm, folder):
    """Store a tenth more than fits, with a checkpoint after each tenth."""
    rng, state = np.random.default_rng(0), algorithm.initial_state()
    rows, envs = shape = algorithm.rollouts.steps, algorithm.rollouts.envs
    spaces = algorithm.architecture
    seen = rng.random((rows + 1, envs, spaces.observations.size), np.float32)
    actions = rng.random((*shape, spaces.actions.size), np.float32)
    for _ in range(11):
        for _ in range(0, algorithm.settings.replay_size // 10, algorithm.batch_steps):
            numbers = rng.random(shape, np.float32)
            ends = numbers < 0.01, numbers < 0.99
            steps = RolloutArrays(seen + state.version, None, None, numbers, *ends, None)
            priorities = numbers if algorithm.priority_exponent else 1.0
            algorithm.store(state, steps, actions, priorities)
            state = state._replace(version=state.version + 1)
        save(algorithm, state, folder)


def drawn(algorithm):
    return algorithm._replay.draw(np.random.default_rng(0), (10, 1000), 0.4)[1]


@pytest.mark.timeout(120)
@pytest.mark.parametrize(
    ("name", "env", "size", "most_megabytes"),
    [("sac", "HalfCheetah-v5", 10_000_000, 2500), ("apex", "Acrobot-v1", 2_000_000, 1000)],
)
def test_a_full_buffer_comes_back_whole(name, env, size, most_megabytes, tmp_path):
    config = configure(name, env, {"replay_size": size})
    with Gauges() as gauges:
        algorithm, began = config.build(), time.monotonic()
        with runs.RunFolder(tmp_path, RECORD) as folder:
            fill(algorithm, folder)
        before, held = drawn(algorithm), algorithm._replay.size
        algorithm, filled = config.build(), time.monotonic()
        with runs.RunFolder(tmp_path, RECORD) as folder:
            algorithm.from_checkpoint(folder.resumed)
        after, resumed = drawn(algorithm), time.monotonic()
    on_disk = sum(path.stat().st_size for path in tmp_path.rglob("*.safetensors"))
    print(
        f"\nFilled in {filled - began:.0f} s, resumed in {resumed - filled:.0f} s; "
        f"{gauges.most_megabytes:.0f} MB at most, and {on_disk / 2**20:.0f} MB on disk"
    )
    assert algorithm._replay.size == held > 0.98 * size
    np.testing.assert_equal(after, before)
    assert gauges.most_megabytes < most_megabytes
    assert on_disk < 1.3 * size * algorithm.step_bytes
