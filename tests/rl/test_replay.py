"""The learners that replay, with rollouts made by hand, and their buffer in a real run folder."""

import logging

import numpy as np
import pytest

from roving import runs
from roving.rl._algorithms import off_policy
from roving.rl._collect.rollout import Rollout, RolloutArrays
from roving.rl._configure import configure
from roving.rl._policy_files import SavedPolicy

pytestmark = [pytest.mark.pure, pytest.mark.usefixtures("compilation_cache")]

RECORD = runs.Record(name="a", algorithm="apex", command=[], code_hash="", packages={})


class Learner:
    """Stores rollouts of 2 steps, whose numbers all follow from one label. It holds 5 of them."""

    def __init__(self, checkpoint=None, **settings):
        settings = {"hidden": 2, "rollout_steps": 2, "envs_per_worker": 1, "gamma": 0.5} | settings
        config = configure("apex", "CartPole-v1", {"replay_size": 10} | settings)
        self.algorithm = config.build()
        self.algorithm.attach(None)
        resume = self.algorithm.from_checkpoint
        self.state = resume(checkpoint) if checkpoint else self.algorithm.initial_state()

    def store(self, *labels, priority=None):
        rows = self.algorithm.settings.rollout_steps
        for label in labels:
            seen = np.tile(np.float32(10 * label + np.arange(rows + 1))[:, None, None], 4)
            ones = np.ones((rows, 1), np.float32)
            steps = RolloutArrays(seen, None, None, label * ones, ones < 0, ones > 0, None)
            self.algorithm.store(self.state, steps, np.int32(label * ones), priority or label)
            self.state = self.state._replace(version=self.state.version + 1)

    def save(self, folder, state=None):
        algorithm, state = self.algorithm, state or self.state
        policy = SavedPolicy(algorithm.policy(state), algorithm.env_spec, 0).to_checkpoint()
        learnt = algorithm.to_checkpoint(state)
        facts = {**policy.facts, **learnt.facts, "steps": 2 * state.version}
        checkpoint = runs.Checkpoint({**policy.tensors, **learnt.tensors}, facts, learnt.segments)
        folder.save_checkpoint(state.version, checkpoint, keep=2)

    def draw(self):
        return self.algorithm._replay.draw(np.random.default_rng(0), (1, 500), 1)[1]

    def labels(self):
        return set(self.draw().actions.ravel().tolist())


def saved(path, *batches):
    with runs.RunFolder(path, RECORD) as folder:
        learner = Learner(folder.resumed)
        for labels in batches:
            learner.store(*labels)
            learner.save(folder)
    return learner


def resumed(path, **settings):
    with runs.RunFolder(path, RECORD) as folder:
        return Learner(folder.resumed, **settings)


def segments(path):
    return sorted(path.glob("checkpoints/segments/*"))


def test_a_resumed_run_draws_what_an_unbroken_one_would(tmp_path, monkeypatch):
    monkeypatch.setattr(off_policy, "_SEGMENT_BYTES", 250)  # Two rollouts.
    unbroken = saved(tmp_path, [1, 2, 3], [4], [5, 6, 7])
    assert [int(path.name.split("-")[1]) for path in segments(tmp_path)] == [0, 2, 3, 4, 6]
    again = resumed(tmp_path)
    for learner in (unbroken, again):
        learner.store(8)
    assert again.labels() == {4, 5, 6, 7, 8}
    assert all(map(np.array_equal, again.draw(), unbroken.draw()))


def test_each_rollout_is_written_once_and_deleted_with_the_last_checkpoint_that_has_it(tmp_path):
    saved(tmp_path, [1, 2], [3, 4])
    before = {path: path.stat().st_ino for path in segments(tmp_path)}
    saved(tmp_path, [5, 6, 7])
    assert {path: path.stat().st_ino for path in segments(tmp_path)[:2]} == before
    saved(tmp_path, [8])
    assert [int(path.name.split("-")[1]) for path in segments(tmp_path)] == [2, 4, 7]


def test_an_interrupted_iteration_leaves_out_what_it_added_and_what_it_overwrote(tmp_path):
    with runs.RunFolder(tmp_path, RECORD) as folder:
        learner = Learner()
        learner.store(1, 2, 3, 4)
        whole = learner.state
        learner.store(5, 6)
        learner.store(7, priority=np.nan)
        learner.save(folder, whole)
    drawn = resumed(tmp_path).draw()
    assert set(zip(drawn.actions.ravel(), drawn.weights.ravel(), strict=True)) == {
        (3, 1),
        (4, 0.75),
    }


def test_falling_back_to_an_older_checkpoint_forgets_what_came_after_it(tmp_path):
    saved(tmp_path, [1], [2])
    runs.checkpoint_paths(tmp_path)[-1].write_bytes(b"torn")
    saved(tmp_path, [9])
    assert resumed(tmp_path).labels() == {1, 9}
    assert len(segments(tmp_path)) == 2


@pytest.mark.parametrize("harm", [lambda path: path.unlink(), lambda path: path.write_bytes(b"x")])
def test_a_lost_segment_is_named_once_and_the_rest_are_used(tmp_path, caplog, harm):
    saved(tmp_path, [1], [2], [3])
    harm(lost := segments(tmp_path)[1])
    assert saved(tmp_path, [4]).labels() == resumed(tmp_path).labels() == {1, 3, 4}
    (warning,) = caplog.messages
    assert "lacks 1 of its 3 segments" in warning
    assert lost.name in warning


def test_other_settings_keep_as_much_as_fits(tmp_path, caplog):
    saved(tmp_path, [1, 2, 3], [4])
    drawn = resumed(tmp_path, replay_size=4, gamma=0.25).draw()
    assert set(drawn.rewards.ravel()) == {3, 3.75, 4, 5}
    longer = resumed(tmp_path, rollout_steps=3)
    longer.store(9)
    assert longer.labels() == {9}
    assert "rollouts of another shape" in caplog.text


def test_without_save_replay_a_run_gathers_anew(tmp_path, caplog):
    caplog.set_level(logging.INFO, "roving.rl")
    with runs.RunFolder(tmp_path, RECORD) as folder:
        learner = Learner(save_replay=False)
        learner.store(*range(1, 8))
        learner.save(folder)
    again = resumed(tmp_path)
    again.store(9)
    assert not segments(tmp_path)
    assert not again.algorithm.is_warm(again.algorithm._replay)
    assert "Gathering 10 steps" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dqn", "apex", "sac"])
def test_an_extra_loss_is_followed_and_a_schedule_reaches_the_update(name):
    def raise_the_first_output(batch):
        assert batch.outputs.shape == (4, 2)
        assert "log_temperature" not in batch.weights
        outputs = batch.outputs_for(batch.observations)
        facts = {"seen": batch.steps, "apart": abs(outputs - batch.outputs).max()}
        return -1e3 * outputs[:, 0].mean(), facts

    settings = {"hidden": (), "rollout_steps": 2, "minibatch_size": 4, "warmup_steps": 1}
    settings |= {"envs_per_worker" if name == "apex" else "envs": 1, "learning_rate": 0.25}
    if name == "sac":
        settings |= {"updates_per_step": 0.5, "temperature": lambda steps: steps / 14}
    else:
        settings |= {"replay_ratio": 2}
    env = "Pendulum-v1" if name == "sac" else "CartPole-v1"
    algorithm = configure(name, env, settings | {"extra_loss": raise_the_first_output}).build()
    algorithm.attach(None)
    ones, size = np.ones((2, 1), np.float32), algorithm.environment.observations.size
    actions = np.ones((2, 1, algorithm.architecture.actions.size), np.float32)
    seen = np.ones((3, 1, size), np.float32)
    steps = RolloutArrays(seen, actions, None, -ones, ones < 0, ones > 0, None)
    state = algorithm.initial_state()._replace(steps=7)
    state, metrics = algorithm.learn(state, Rollout(steps, None, 0, [], ones))
    # Adam's first step is the learning rate. The rewards alone would lower that output.
    weights = algorithm.model.weights(np.asarray(state.train_state.parameters))
    assert weights["layers.0.bias"][0] == pytest.approx(0.25, abs=1e-3)
    assert metrics["extra_seen"] == 7
    assert metrics["extra_apart"] < 1e-6
    assert name != "sac" or metrics["temperature"] == 0.5


def test_a_run_that_stops_saving_its_buffer_says_that_it_will_go(tmp_path, caplog):
    saved(tmp_path, [1, 2])
    assert resumed(tmp_path, save_replay=False).labels() == {1, 2}
    assert "the saved replay buffer of 4 steps is deleted" in caplog.text
