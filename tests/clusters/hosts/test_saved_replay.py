"""A run of `sac` that goes on in another job has the steps that it had gathered."""

import itertools
import json

import pytest
from engines import command, eventually

pytestmark = pytest.mark.long
SMALL = {"hidden": 8, "envs": 2, "warmup_steps": 100, "iteration_steps": 100, "eval_episodes": 1}
SETTINGS = [f"--set={key}={value}" for key, value in SMALL.items()]
WORKERS = "--workers-on", "local", "--workers", "1"
UNHURRIED = """
    import time, gymnasium
    class Unhurried(gymnasium.Wrapper):
        def step(self, action):
            time.sleep(0.01)
            return super().step(action)
    gymnasium.register("Unhurried-v0", lambda: Unhurried(gymnasium.make("Pendulum-v1")))
"""


def rows_of(user, name):
    path = user.folder / "runs" / name / "metrics.jsonl"
    return [*map(json.loads, path.read_text().split("\n")[:-1])] if path.exists() else []


def assert_goes_on(rows):
    """A buffer that was lost would shrink, and no update would come until it had warmed up."""
    for before, after in itertools.pairwise(rows):
        steps = after["steps"] - before["steps"]
        assert after["replay_size"] >= before["replay_size"] + steps > before["replay_size"]
        assert after["updates"] > before["updates"]


def test_a_preempted_run_goes_on_with_its_replay(user):
    user.write("unhurried.py", UNHURRIED)
    words = "train", "sac", "unhurried:Unhurried-v0", "--on", "slurm", "--name", "sac", "--detach"
    user(*words, *WORKERS, *SETTINGS, "--set=checkpoint_seconds=0")
    eventually(lambda: len(rows_of(user, "sac")) >= 3, "the buffer to fill")
    command("srun", "--partition=urgent", "--nodes=2", "--exclusive", "true")
    log = user.folder / "runs/sac/logs/output-000002.log"
    eventually(lambda: log.exists() and "Resuming from" in log.read_text(), "the requeue")
    count = len(rows_of(user, "sac"))
    eventually(lambda: len(rows_of(user, "sac")) > count, "another iteration")
    user("stop", "sac")
    assert_goes_on(rows_of(user, "sac")[1:])


def test_a_run_that_is_sent_to_another_host_continues_a_local_one(user):
    user.write(".gitignore", "runs\n")
    train = "train", "sac", "Pendulum-v1"
    user(*train, "--name", "first", "--steps", "300", "--workers", "1", *SETTINGS)
    for backend in ("ssh", "ray"):
        words = "--on", backend, "--name", backend, "--steps", "500", "--set", "resume_from=first"
        user(*train, *words, *WORKERS)
        assert rows_of(user, backend)[-1]["steps"] >= 500
        assert_goes_on([rows_of(user, "first")[-1], *rows_of(user, backend)])
