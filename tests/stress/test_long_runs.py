"""A sweep of a thousand runs, and half an hour of training under random kills."""

import contextlib
import csv
import json
import os
import random
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import psutil
import pytest
from gauges import Gauges
from support import is_gone, wait_until

ROVING = sys.executable, "-m", "roving"
MINUTES = float(os.environ.get("STRESS_MINUTES", "30"))
TRAIN = *ROVING, "train", "es", "Pendulum-v1", "--steps=1e12", "--set=checkpoint_seconds=2"


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ROVING_HOME", str(tmp_path / "home"))


@pytest.mark.timeout(1800)
def test_a_sweep_of_a_thousand_runs_each_once():
    metrics = """echo '{"twice":' $((2 * {n})) '}' >"$ROVING_RUN_DIR/metrics.jsonl\""""
    script = f"echo {{n}} >>{os.getcwd()}/starts; {metrics}"
    sweep = *ROVING, "sweep", "--name=wide", "--grid=n=0..999", "--", "sh", "-c", script
    with Gauges() as gauges:
        subprocess.run(sweep, check=True, stdout=subprocess.DEVNULL)
    subprocess.run(sweep, check=True, stdout=subprocess.DEVNULL)  # This has nothing left to do.
    assert sorted(map(int, Path("starts").read_text().split())) == list(range(1000))
    with open("runs/wide/results.csv", newline="", encoding="utf-8-sig") as file:
        results = {int(row["n"]): int(row["twice"]) for row in csv.DictReader(file)}
    assert results == {n: 2 * n for n in range(1000)}
    gauges.assert_flat(megabytes=40, descriptors=20)


def learnt(run):
    """All but the measures of the machine."""
    lines = map(json.loads, Path(run, "metrics.jsonl").read_text().splitlines())
    return [{k: v for k, v in line.items() if k not in ("seconds", "workers")} for line in lines]


def lease_holder(run):
    leases = sorted(Path(run).glob("attempts/*.json"))
    with contextlib.suppress(IndexError, ValueError):
        pid = json.loads(leases[-1].read_text())["pid"]
        return None if is_gone(pid) else psutil.Process(pid)
    return None


@pytest.mark.timeout(60 * MINUTES + 300)
def test_training_under_random_kills_is_the_unbroken_runs():
    generator, kills = random.Random(0), Counter()
    with contextlib.ExitStack() as stack:

        def start(run, workers):
            command = *TRAIN, f"--out={run}", f"--workers={workers}"
            process = stack.enter_context(subprocess.Popen(command, stdout=subprocess.DEVNULL))
            stack.callback(process.terminate)
            return process

        unbroken, battered = start("unbroken", 2), start("battered", 3)
        gauges = stack.enter_context(Gauges(seconds=2))
        deadline = time.monotonic() + 60 * MINUTES
        while time.monotonic() < deadline:
            time.sleep(generator.expovariate(1 / 3))
            assert (unbroken.poll(), battered.poll()) == (None, None)
            driver = wait_until(lambda: lease_holder("battered"), "a driver")
            workers = driver.children(recursive=True)
            if generator.random() < 0.15:
                driver.kill()
                battered.wait(60)
                for worker in workers:
                    wait_until(
                        lambda pid=worker.pid: is_gone(pid), "a dead driver's workers to end"
                    )
                battered = start("battered", 3)
                kills["drivers"] += 1
            elif workers:
                with contextlib.suppress(psutil.NoSuchProcess):
                    generator.choice(workers).kill()
                    kills["workers"] += 1
    whole, pieced = learnt("unbroken"), learnt("battered")
    common = min(len(whole), len(pieced))
    print(f"\n{dict(kills)} killed; {len(pieced)} iterations against {len(whole)}")
    assert min(kills["drivers"], kills["workers"]) > 0
    assert common > len(whole) / 5
    assert pieced[:common] == whole[:common]
    gauges.assert_flat(megabytes=60, descriptors=20, threads=8)
