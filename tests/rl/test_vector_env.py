"""`rl.VectorEnv`, on real workers. Those are slow to start, so tests share them where they can."""

import os
import re
import socket
import threading
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers.vector import NormalizeReward, RecordEpisodeStatistics
from support import Unloadable, is_gone, wait_until
from vector_envs import (
    END,
    EXIT,
    FINE,
    HANG,
    INTERRUPT,
    KILL,
    MISFIT,
    NO_INFO,
    RAISE,
    SEGFAULT,
    UNLOADABLE,
    UNPICKLABLE,
    Fragile,
    InterruptsPickling,
    Varied,
    assert_same,
)

import roving
from roving import RovingError, WorkerLost, rl
from roving._errors import UsageError
from roving.rl._vector import encoding

PLACE = rf"\(pid \d+ on {re.escape(socket.gethostname())}\)"


@pytest.fixture(scope="module")
def shared():
    with rl.VectorEnv([Fragile] * 4, workers=2) as envs:
        yield envs


@pytest.fixture
def fragile(shared):
    shared.reset(seed=0)
    return shared


def counts(outcome):
    return outcome[0].ravel().tolist()


def play_both(ours, theirs, steps):
    """Returns how many episodes terminated, and how many were truncated."""
    ends = np.zeros(2, int)
    for _ in range(steps):
        actions = theirs.action_space.sample()
        outcome = ours.step(actions)
        assert_same(outcome, theirs.step(actions))
        ends += outcome[2].sum(), outcome[3].sum()
        mask = outcome[2] | outcome[3]
        if theirs.metadata["autoreset_mode"] is AutoresetMode.DISABLED and mask.any():
            options = {"reset_mask": mask, "hard": True}
            assert_same(ours.reset(options=options), theirs.reset(options=options))
    return ends


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, "SameStep", "Disabled"])
def test_the_output_is_that_of_sync_vector_env(mode):
    theirs = SyncVectorEnv([Varied] * 5, autoreset_mode=mode)
    theirs.action_space.seed(0)
    with rl.VectorEnv([lambda: Varied()] * 5, workers=2, autoreset_mode=mode) as ours:
        assert isinstance(ours, gymnasium.vector.VectorEnv)
        for name in ("observation_space", "action_space"):
            assert getattr(ours, name) == getattr(theirs, name)
            assert getattr(ours, f"single_{name}") == getattr(theirs, f"single_{name}")
        assert (ours.metadata, ours.render_mode) == (theirs.metadata, theirs.render_mode)
        for seed in (3, [9, None, 2, None, 0], None):
            assert_same(ours.reset(seed=seed), theirs.reset(seed=seed))
            assert play_both(ours, theirs, 15).all()
            mask = np.array([True, False, False, True, False])
            assert_same(*(e.reset(seed=seed, options={"reset_mask": mask}) for e in (ours, theirs)))
            play_both(ours, theirs, 3)
        for envs in (ours, theirs):
            envs.set_attr("level", [1, 2, 3, 4, 5])
        assert ours.call("scaled", 10, plus=1) == (11, 21, 31, 41, 51)
        play_both(ours, theirs, 1)
        assert_same(ours.render(), theirs.render())
        assert ours.np_random_seed == theirs.np_random_seed
        assert [r.random() for r in ours.np_random] == [r.random() for r in theirs.np_random]


def test_gymnasiums_wrappers_work_on_it(fragile):
    envs = NormalizeReward(recorded := RecordEpisodeStatistics(fragile))
    envs.reset()
    envs.step([FINE] * 4)
    envs.reset(options={"reset_mask": np.array([True, False, False, False])})
    episode = envs.step([END, END, FINE, FINE])[4]["episode"]
    assert episode["l"].tolist() == [1, 2, 0, 0]
    assert list(recorded.return_queue) == [1, 2]


def test_observations_are_copies_unless_asked_and_closing_leaves_nothing(fragile, tmp_path, caplog):
    first = fragile.step([FINE] * 4)
    fragile.step([FINE] * 4)
    assert counts(first) == [1] * 4
    with rl.VectorEnv(
        [partial(Fragile, tmp_path)], 3, copy=False, autoreset_mode="SameStep"
    ) as envs:
        assert "1 of 3 are started" in caplog.text
        with pytest.raises(UsageError, match=r"No episode has begun\. Call reset"):
            envs.step([FINE])
        observations, _ = envs.reset()
        outcome = envs.step([END])
        assert outcome[0] is observations
        assert outcome[4]["final_obs"][0] == [1]  # though the reset wrote over that array
        (pid,) = envs.get_attr("pid")
    assert is_gone(pid)
    assert (tmp_path / "closed").read_text() == "x"
    with pytest.raises(UsageError, match="is closed"):
        envs.reset()


def test_one_that_is_dropped_closes_its_environments(tmp_path):
    (pid,) = rl.VectorEnv([partial(Fragile, tmp_path)]).get_attr("pid")
    wait_until(lambda: is_gone(pid), "the worker to leave")
    assert (tmp_path / "closed").read_text() == "x"


@pytest.mark.parametrize(
    ("action", "expected"),
    [
        (RAISE, rf"Environment 3 of VectorEnvWorker-1 {PLACE} raised .*in misbehave.*blew up"),
        (EXIT, rf"Environment 3 of VectorEnvWorker-1 {PLACE} raised .*SystemExit: 3"),
        (UNPICKLABLE, r"Environment 3 of .* cannot be pickled.*refuses to be pickled"),
        (UNLOADABLE, r"Environments 2 and 3 of .* cannot unpickle.*refuses to be unpickled"),
        (MISFIT, "Environment 3 gave an observation that does not fit"),
        (NO_INFO, "Environment 3 of .*its info is a NoneType"),
    ],
    ids=["exception", "exit", "unpicklable", "unloadable", "misfit", "no-info"],
)
def test_a_failure_is_named_and_a_reset_recovers(fragile, action, expected):
    with pytest.raises(RovingError, match=f"(?s){expected}"):
        fragile.step([FINE, FINE, FINE, action])
    with pytest.raises(UsageError, match="The last step failed"):
        fragile.step([FINE] * 4)
    assert counts(fragile.reset()) == [0] * 4
    assert counts(fragile.step([FINE] * 4)) == [1] * 4


def test_a_failed_call_keeps_its_type_and_spoils_no_episode(fragile):
    with pytest.raises(AttributeError, match=r"(?s)no_such.*Environment \d of VectorEnvWorker"):
        fragile.get_attr("no_such")
    with pytest.raises(UsageError, match=r"Environments 2 and 3 could not be sent .*lock"):
        fragile.set_attr("spare", [0, 0, 0, threading.Lock()])
    with pytest.raises(ImportError, match="refuses to be unpickled"):
        fragile.set_attr("spare", Unloadable())
    assert counts(fragile.step([FINE] * 4)) == [1] * 4


def test_ctrl_c_leaves_no_stale_answer(tmp_path):
    # Not the shared one: the signal may land within the send, and then the worker is replaced.
    with rl.VectorEnv([partial(Fragile, tmp_path, os.getpid())] * 2, workers=1) as envs:
        envs.reset()
        with pytest.raises(KeyboardInterrupt):
            envs.step([FINE, INTERRUPT])
        (tmp_path / "interrupted").touch()
        with pytest.raises(UsageError, match="interrupted"):
            envs.step([FINE, FINE])
        with pytest.raises(UsageError, match="interrupted"):
            envs.reset(options={"reset_mask": np.array([True, False])})
        assert counts(envs.reset()) == [0, 0]
        assert counts(envs.step([FINE, FINE])) == [1, 1]


def test_a_dead_worker_is_named_and_a_reset_replaces_it(caplog):
    with rl.VectorEnv([Fragile] * 2, workers=1) as envs:
        envs.reset()
        death = f"Environment 1 failed in a step: VectorEnvWorker-0 {PLACE} was killed by SIGSEGV"
        with pytest.raises(WorkerLost, match=death):
            envs.step([FINE, SEGFAULT])
        with pytest.raises(WorkerLost, match=death):
            envs.get_attr("level")
        assert envs.reset()[1]["rebuilt"].all()
        assert "Environments 0 and 1 will be built again" in caplog.text
        assert counts(envs.step([FINE, FINE])) == [1, 1]
        with pytest.raises(KeyboardInterrupt):
            envs.set_attr("spare", InterruptsPickling())
        with pytest.raises(WorkerLost, match=r"a message .* was interrupted"):
            envs.step([FINE, FINE])


def test_a_timeout_kills_the_worker():
    with rl.VectorEnv([Fragile], timeout=1.5) as envs:
        envs.reset()
        (pid,) = envs.get_attr("pid")
        with pytest.raises(WorkerLost, match=rf"Environment 0 .*{PLACE} did not answer in 1.5 s"):
            envs.step([HANG])
        assert is_gone(pid)


@pytest.mark.parametrize("mode", list(AutoresetMode))
def test_a_crashed_environment_is_rebuilt_and_its_episode_truncated(mode, tmp_path, caplog):
    makers = [partial(Fragile, tmp_path)] * 2
    with rl.VectorEnv(makers, workers=1, autoreset_mode=mode, rebuild=True) as envs:

        def crash():
            outcome = envs.step([FINE, RAISE])
            if mode is AutoresetMode.NEXT_STEP:
                assert envs.step([FINE, RAISE])[1][1] == 0  # It resets, and ignores its action.
            elif mode is AutoresetMode.DISABLED:
                with pytest.raises(UsageError, match="Environment 1 ended an episode"):
                    envs.step([FINE, FINE])
                envs.reset(options={"reset_mask": outcome[3]})
            return outcome

        envs.set_attr("level", [2, 3])
        seeds = []
        for _ in range(4):  # A good step between them keeps these from being failures in a row.
            envs.reset(seed=5)
            envs.step([FINE, FINE])
            observations, rewards, terminated, truncated, infos = crash()
            seeds.append(envs.np_random_seed)
        assert (rewards.tolist(), terminated.any()) == ([2, 0], False)
        assert truncated.tolist() == infos["rebuilt"].tolist() == [False, True]
        if mode is AutoresetMode.SAME_STEP:
            assert (observations.tolist(), infos["final_obs"][1]) == ([[2], [0]], [1])
            assert infos["final_info"]["rebuilt"].tolist() == [False, True]
        else:
            assert observations.tolist() == [[2], [1]]
        assert re.search(r"(?s)blew up.*Environment 1 will be built again", caplog.text)
        assert (tmp_path / "closed").read_text() == "xxxx"
        assert len(set(seeds)) == 1
        assert seeds[0][1] not in (5, 6)

        observations, rewards, _, _, infos = envs.step([FINE, FINE])
        assert (observations[1], rewards.tolist(), infos) == ([1], [2, 3], {})
        for _ in range(3):
            crash()
        with pytest.raises(RovingError, match=r"(?s)Environment 1 .*blew up.*4 failures"):
            crash()


def test_rebuilding_after_a_death_and_after_failed_resets():
    with rl.VectorEnv([Fragile] * 3, workers=2, rebuild=True) as envs:
        envs.reset()
        envs.step([END, FINE, FINE])
        outcome = envs.step([FINE, KILL, FINE])
        assert counts(outcome) == [0, 1, 2]
        assert outcome[3].tolist() == [False, True, False]  # The first was between episodes.
        assert outcome[4]["rebuilt"].tolist() == [True, True, False]
        assert counts(envs.step([FINE] * 3)) == [1, 0, 3]

        envs.call("spoil_resets")
        assert envs.reset(seed=7)[1]["rebuilt"].all()
        assert envs.np_random_seed == (7, 8, 9)
        envs.set_attr("fails_to_reset", [False, False, True])  # This outlasts a rebuild.
        with pytest.raises(RovingError, match=r"(?s)Environment 2 .*has gone.*4 failures"):
            envs.reset()


@pytest.mark.parametrize(
    ("second", "expected"),
    [
        (lambda: 1 / 0, rf"(?s)Environment 1 of .*{PLACE} .* while being built.*ZeroDivisionError"),
        (Varied, "Environment 1 has the observation_space Dict"),
    ],
    ids=["raises", "differs"],
)
def test_one_that_cannot_be_built_leaves_nothing(second, expected, tmp_path):
    before = roving.active_children()
    with pytest.raises(RovingError, match=expected):
        rl.VectorEnv([partial(Fragile, tmp_path), second], workers=1, rebuild=True)
    assert set(roving.active_children()) == set(before)
    assert (tmp_path / "closed").read_text() == "x"


@pytest.mark.no_workers
@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"env_fns": []}, "env_fns cannot be"),
        ({"env_fns": "CartPole-v1"}, "env_fns cannot be 'CartPole-v1'"),
        ({"env_fns": Fragile}, "a function for each environment"),
        ({"env_fns": [Fragile, Fragile()]}, r"env_fns\[1\] is a Fragile"),
        ({"env_fns": [partial(Fragile, (line for line in "ab"))]}, "Environment 0 cannot be sent"),
        ({"workers": 0}, "workers cannot be 0"),
        ({"timeout": -1}, "timeout cannot be -1"),
        ({"rebuild": 3}, "rebuild cannot be 3"),
        ({"autoreset_mode": "same_step"}, "Did you mean 'SameStep'"),
    ],
)
def test_wrong_arguments_are_refused(given, expected):
    with pytest.raises(UsageError, match=expected):
        rl.VectorEnv(**{"env_fns": [Fragile], **given})


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        (lambda envs: envs.step([FINE]), "1 actions for 4 environments"),
        (lambda envs: envs.step(FINE), "actions do not fit"),
        (lambda envs: envs.reset(seed=[1, 2]), "a list of 4"),
        (lambda envs: envs.reset(seed=-1), "seed cannot be -1"),
        (lambda envs: envs.reset(options={"reset_mask": [True] * 4}), "array of 4 booleans"),
        (lambda envs: envs.reset(options={"reset_mask": np.zeros(4, bool)}), "no environment"),
        (lambda envs: envs.set_attr("level", [1, 2]), "2 values for 4 environments"),
    ],
)
def test_a_wrong_call_is_refused_and_changes_nothing(fragile, call, expected):
    with pytest.raises(UsageError, match=expected):
        call(fragile)
    assert counts(fragile.step([FINE] * 4)) == [1] * 4


@pytest.mark.no_workers
@pytest.mark.parametrize(
    "values",
    [
        [np.float32(1), np.float64(1), 1.0],
        [np.ones(2), np.ones(3)],
        [np.ones(2, np.int8), np.ones(2)],
        [np.array(1), np.array(2)],
        [np.ones((2, 3)).T, np.zeros((3, 2))],
        [np.ones(0), np.ones(0)],
        [np.array([{}]), np.array([None])],
        [{"a": 1, "b": 2}, {"b": 3, "a": 4}],
        [(1, 2), (3,)],
        [((), {}), ((), {})],
    ],
)
def test_values_that_are_nearly_alike_travel_unchanged(values):
    assert_same(list(encoding.unpack_column(encoding.pack_column(values))), values)


@pytest.mark.no_workers
@pytest.mark.parametrize(
    ("infos", "is_plain"),
    [
        ([{"a": 1, "b": 0.5, "c": True, "d": np.float32(n)} for n in range(2)], True),
        ([{"a": 1}, {"a": 1.5}], False),
        ([{"a": 1}, {"b": 1}], False),
        ([{"a": np.True_}] * 2, False),
        ([{"a": 2**70}] * 2, False),
        ([{"final_obs": 1}] * 2, False),
        ([{"_a": 5, "a": 1}] * 2, False),
    ],
)
def test_a_table_gives_gymnasiums_infos_and_the_same_steps_or_declines(infos, is_plain):
    steps = [(np.float32([n, 1]), 0.5, False, bool(n), info, None) for n, info in enumerate(infos)]
    packed = encoding.pack_steps(steps)
    assert (packed is not None) == is_plain
    if not packed:
        return
    reference, expected = SyncVectorEnv([Fragile] * 2), {}
    for index, info in enumerate(infos):
        expected = reference._add_info(expected, info, index)
    assert_same(encoding.StepTable(range(2), packed).infos(), expected)
    assert_same(list(encoding.StepTable(range(2), packed).values()), steps)


@pytest.mark.no_workers
@pytest.mark.parametrize("name", ["VectorEnv", "maximize", "train"])
def test_an_image_for_its_workers_is_given_the_rl_extra(name, scripts):
    source = f"""
        import sys
        from roving._core.worker_group import _EXTRAS
        from roving.rl import {name}
        print(*(extra for module, extra in _EXTRAS.items() if module in sys.modules))
    """
    assert scripts.output(source) == "rl"


def test_jax_is_told_to_spare_the_gpu_before_a_worker_loads_its_environments(monkeypatch):
    names = "JAX_PLATFORMS", "XLA_PYTHON_CLIENT_PREALLOCATE"
    for name in names:
        monkeypatch.delenv(name, raising=False)

    class AsLoaded(str):
        def __reduce__(self):
            return os.getenv, (str(self),)

    def make(*seen):
        env = gymnasium.make("CartPole-v1")
        env.seen = seen
        return env

    with rl.VectorEnv([partial(make, *map(AsLoaded, names))]) as envs:
        assert envs.get_attr("seen") == (("cpu", "false"),)


def test_one_that_is_left_open_closes_its_environments_when_the_program_ends(scripts, tmp_path):
    source = f"""
        import time
        from gymnasium.envs.classic_control import CartPoleEnv
        from roving import rl
        class Licensed(CartPoleEnv):
            def close(self):
                time.sleep(0.1)  # Long enough to be cut short by a signal.
                open({str(tmp_path / "closed")!r}, "w").close()
        if __name__ == "__main__":
            envs = rl.VectorEnv([Licensed])
    """
    scripts.output(source)
    assert (tmp_path / "closed").exists()
