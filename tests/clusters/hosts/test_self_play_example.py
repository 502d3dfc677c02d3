"""examples/connect_four, small: three seeds as Slurm jobs, of which one is preempted."""

import json
import shutil
from pathlib import Path

from engines import command, eventually, squeue

from roving.runs import newest_checkpoint, read_metrics

EXAMPLE = Path(__file__).parents[3] / "examples/connect_four"
SMALL = "envs=8", "batch_steps=64", "minibatch_size=64", "epochs=1", "eval_episodes=2"
SMALL += "eval_every=1", "report_episodes=4"
# A run is slow while the file that HOLD names is there, so that it lasts until it is preempted.
HOLDING = """
    import os, time, my_game
    class Held(my_game.RewardThrees):
        def reset(self, **options):
            time.sleep(0.3 * os.path.exists(os.environ["HOLD"]))
            super().reset(**options)
"""
STEPS = 2000


def test_three_seeds_learn_by_self_play_and_one_outlives_a_preemption(user):
    shutil.copytree(EXAMPLE, user.folder, dirs_exist_ok=True)
    user.write("holding.py", HOLDING)
    user.write("hold-1", "")
    options = "--on", "slurm", "--name", "four", "--grid", "seed=0..2", "--requeue", "1"
    variables = "-e", "WANDB_MODE=offline", "-e", f"HOLD={user.folder}/hold-{{seed}}"
    train = "roving", "train", "connect_four.toml", "--seed={seed}", f"--steps={STEPS}"
    changes = [f"--set={setting}" for setting in (*SMALL, "wrappers=holding:Held")]
    terminal = user.start(
        "sweep", *options, *variables, "--metric=rating", "--json", "--", *train, *changes
    )
    folders = [user.folder / f"runs/four/seed={seed}" for seed in range(3)]
    metrics = folders[1] / "metrics.jsonl"

    eventually(lambda: metrics.exists() and len(read_metrics(metrics)) >= 2, "two opponents")
    before = read_metrics(metrics)[:2]
    # The others have ended, so the urgent job takes the place of this one alone.
    eventually(lambda: len(squeue("--name=four", "--states=pending,running")) == 1, "the others")
    command("srun", "--partition=urgent", "--nodes=2", "--exclusive", "true")
    (user.folder / "hold-1").unlink()

    runs = json.loads(terminal.communicate(timeout=400)[0])["runs"]
    assert [run["metrics"]["steps"] >= STEPS for run in runs] == [True] * 3
    logs = [user("logs", f"four-{seed}").stdout for seed in range(3)]
    assert ["Resuming from iteration" in log for log in logs] == [False, True, False]
    rows = read_metrics(metrics)
    assert rows[:2] == before
    assert [row["opponents"] for row in rows] == [min(n + 1, 16) for n in range(len(rows))]
    for folder in folders:
        assert newest_checkpoint(folder).facts["opponents"]
        assert list(folder.glob("wandb/offline-run-*/*.wandb"))
    match = user(
        "eval",
        str(folders[1]),
        "--against",
        str(folders[0]),
        "--episodes=4",
        "--json",
        HOLD="nothing",
    )
    assert json.loads(match.stdout)["games"] == 4
