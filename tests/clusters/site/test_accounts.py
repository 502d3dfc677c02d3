"""Core-hours and GPU-hours against Slurm's own database."""

import json
import re
import shutil
from pathlib import Path

import pytest
from engines import command, eventually

BURSTS = Path(__file__).parents[1] / "project/bursts.py"


@pytest.mark.parametrize(
    ("options", "gpus", "jobs"),
    [("", "1", 7), ("--queue=whole", "0", 3), ("--nodes=2 --cpu=3 --gpu=2", "1", 1)],
    ids=["hyperthreads", "whole nodes", "steps"],
)
def test_the_hours_of_a_bursty_load_agree_with_sacct(user, options, gpus, jobs):
    shutil.copy(BURSTS, user.folder)
    name = f"bursts-{jobs}"
    words = "--on=slurm", f"--name={name}", *options.split(), "python", "bursts.py"
    user("run", *words, "8", "1", gpus)
    sacct = "sacct", "-nXP", f"--name={name},{name}.workers", "--format=End,ElapsedRaw,AllocTRES"
    eventually(lambda: "Unknown" not in (rows := command(*sacct)) and rows.count("\n") >= jobs)
    rows = [line.split("|") for line in command(*sacct).splitlines()]
    assert len(rows) == jobs

    def charged(resource):
        counts = (re.search(rf"\b{resource}=(\d+)|$", held)[1] or 0 for _, _, held in rows)
        return sum(int(row[1]) * int(count) for row, count in zip(rows, counts, strict=True)) / 3600

    expected = {"core_hours": charged("cpu"), "gpu_hours": charged("gres/gpu")}
    record = json.loads((user.folder / f"runs/{name}/run.json").read_text())
    for source in user.status(name), record:
        reported = {key: source[key] for key in expected}
        print(options, reported, expected)
        assert reported == pytest.approx(expected, rel=0.1)
