"""Searches with ten times the usual points and reports, of commands that cost almost nothing."""

import json
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import pytest
from gauges import Gauges

pytestmark = pytest.mark.timeout(120)

# Half of its 3,000 reports, a pause in which to be judged, and the rest.
TRIAL = r"""
report() {
    seq $1 $2 | awk -v x=$x '{ printf "{\"step\": %d, \"loss\": %f}\n", $1, (x - 3) ^ 2 + 1 / $1 }'
}
x=$1; report 1 1500 >>"$ROVING_RUN_DIR/metrics.jsonl"
sleep $2; report 1501 3000 >>"$ROVING_RUN_DIR/metrics.jsonl"
"""
# It leaves what PBT needs of `roving train`: metrics, a checkpoint, and a record with its budget.
TRAINING = r"""
for word; do case $word in --steps=*) steps=${word#*=} ;; --set=x=*) x=${word##*=} ;; esac; done
cd "$ROVING_RUN_DIR"; mkdir -p checkpoints; touch checkpoints/000001-000000001.safetensors
seq $((steps - 999)) $steps | sed "s/.*/{\"steps\": &, \"score\": $x}/" >>metrics.jsonl
echo '{"name": "x", "command": [], "code_hash": "", "packages": {}, "algorithm": "ars",' \
    "\"state\": \"finished\", \"budget\": {\"steps\": $steps}}" >run.json
"""


@pytest.fixture
def sweep(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ROVING_HOME", str(tmp_path / ".home"))
    Path("trial.sh").write_text(TRIAL)
    Path("roving").write_text(TRAINING)

    def sweep(*words):
        command = sys.executable, "-m", "roving", "sweep", "--json", "--parallel=4"
        began = time.monotonic()
        with Gauges() as gauges:
            done = subprocess.run([*command, "--grid=x=uniform(0,9)", *words], capture_output=True)
        assert done.returncode == 0, done.stderr.decode()[-2000:]
        runs = json.loads(done.stdout)["runs"]
        states = Counter(run["state"] for run in runs)
        print(f"\n{states} in {time.monotonic() - began:.0f} s, {gauges.most_megabytes:.0f} MB")
        assert gauges.most_megabytes < 500
        return runs, states

    return sweep


def test_tpe_closes_in_over_two_hundred_points(sweep):
    options = "--search=tpe", "--samples=200", "--metric=loss", "--lowest"
    runs, states = sweep(*options, "sh", "trial.sh", "{x}", "0")
    assert states == {"finished": 200}
    # Of points drawn at random, 22 would be so near.
    assert sum(abs(float(run["parameters"]["x"]) - 3) < 0.5 for run in runs) > 60


def test_asha_prunes_most_of_two_hundred_points_and_keeps_the_best(sweep):
    options = "--scheduler=asha", "--samples=200", "--metric=loss", "--lowest"
    runs, states = sweep(*options, "sh", "trial.sh", "{x}", "1")
    assert (len(runs), states["pruned"] > 100) == (200, True)
    assert runs[0] == min(runs, key=lambda run: abs(float(run["parameters"]["x"]) - 3))
    assert runs[0]["state"] == "finished"


def test_pbt_takes_a_population_of_eighty_through_its_rounds(sweep):
    options = "--scheduler=pbt", "--samples=80", "--metric=score", "--interval=1000"
    runs, states = sweep(*options, "--", "sh", "roving", "train", "--steps", "3000", "--set=x={x}")
    assert states == {"finished": 80, "replaced": 40}
    assert {run["metrics"]["steps"] for run in runs[:80]} == {3000}
