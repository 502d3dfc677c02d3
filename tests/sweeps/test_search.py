"""TPE, ASHA and PBT. A run that is to be pruned waits for ever, so no test depends on timing."""

import contextlib
import json
import math
import random
import subprocess
import sys
from pathlib import Path

import pytest
from msgspec.structs import replace
from support import wait_until

from roving import UsageError
from roving._cli.training import extras_for
from roving._runs.index import Entry
from roving._runs.record import Record
from roving._runs.tracker import Tracker
from roving._sweeps import curves, history, points, population, progress, study
from roving._sweeps.plan import Plan
from roving._sweeps.results import Ranking

TRIAL = """
import os, sys, time, roving
score = float(sys.argv[1])
project = os.environ["PROJECT"]
with open(f"{project}/starts", "a") as file:
    print(*sys.argv[1:], file=file)
held = f"{project}/{sys.argv[1]}"
for epoch in range(1, 10):
    roving.log(epoch=epoch, score=score * epoch)
    while (epoch, score) in ((1, 1), (1, 6)) or (epoch == 2 and os.path.exists(held)):
        time.sleep(0.02)
"""
TRAIN = "roving", "train", "ars", "CartPole-v1", "--steps", "900", "--set", "step_size={size}"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ROVING_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("PROJECT", str(tmp_path))
    Path("trial.py").write_text(TRIAL)
    Path("starts").touch()


def start(*words):
    command = sys.executable, "-m", "roving", "sweep", "--name=s", "--json", *words
    return subprocess.Popen(command, text=True, stdout=subprocess.PIPE, stderr=subprocess.PIPE)


def sweep(*words, status=0):
    out, err = (process := start(*words)).communicate()
    assert process.returncode == status, out + err
    return json.loads(out) if status == 0 else err


def starts():
    return Path("starts").read_text().splitlines()


def trials():
    return history.read(Path("runs/s")).trials


def states(table):
    return [(*run["parameters"].values(), run["state"]) for run in table["runs"]]


@pytest.mark.slow
def test_asha_prunes_poor_runs_and_they_stay_pruned_after_a_kill():
    words = "--scheduler=asha", "--metric=score", "--parallel=1", "--grid=x=5,1,9,6"
    words += "--", "python", "trial.py", "{x}"
    Path("9").touch()
    first = start(*words)
    wait_until(lambda: "x=9" in trials() and trials()["x=9"].rungs)
    first.kill()
    first.communicate()
    Path("9").unlink()
    table = sweep(*words)
    # 6 loses to 9 only if the rung's values have outlived the first command.
    expected = [("9", "finished"), ("5", "finished"), ("6", "pruned"), ("1", "pruned")]
    assert (states(table), starts()) == (expected, ["5", "1", "9", "6"])
    assert "At step 1 it logged score=6" in table["runs"][2]["reason"]
    assert [row.state for row in progress.table(Path("runs/s")).rows] == [s for _, s in expected]
    listed = json.loads(subprocess.check_output([sys.executable, "-m", "roving", "ls", "--json"]))
    assert [run["state"] for run in listed] == ["finished", "pruned", "finished", "pruned"]
    assert (states(sweep(*words)), len(starts())) == (expected, 4)
    assert "another --scheduler" in sweep(*words[1:], status=2)


@pytest.mark.long
def test_a_run_whose_sweep_was_killed_as_it_pruned_is_stopped_by_the_next():
    words = "--scheduler=asha", "--metric=score", "--grid=x=1", "--", "python", "trial.py", "{x}"
    first = start(*words)
    wait_until(lambda: starts() and trials())
    first.kill()
    first.communicate()
    history.History({"x=1": history.Trial({"x": "1"}, state="pruned")}).write(Path("runs/s"))
    assert (states(sweep(*words)), starts()) == ([("1", "pruned")], ["1"])
    assert json.loads(Path("runs/s/x=1/run.json").read_text())["state"] == "stopped"


@pytest.mark.slow
def test_asha_prunes_all_seeds_of_a_setting_and_starts_no_more_of_them():
    words = "--scheduler=asha", "--metric=score", "--over=seed", "--parallel=1"
    table = sweep(*words, "--grid=x=5,1", "--grid=seed=0,1", "python", "trial.py", "{x}", "{seed}")
    groups = [(g["parameters"], g["state"], g["mean"], g["results"]) for g in table["groups"]]
    assert groups == [({"x": "5"}, "finished", 45, 2), ({"x": "1"}, "pruned", None, 0)]
    assert starts() == ["5 0", "5 1", "1 0"]


@pytest.mark.slow
def test_tpe_takes_up_its_points_again_and_adds_to_them():
    Path("trial.sh").write_text(
        'echo $1 $2 >> $PROJECT/starts; echo "{\\"score\\": $1}" > $ROVING_RUN_DIR/metrics.jsonl'
    )
    words = "--search=tpe", "--metric=score", "--over=seed", "--grid=x=0..3", "--grid=seed=0,1"
    command = "--", "sh", "trial.sh", "{x}", "{seed}"
    assert len(sweep(*words, "--samples=3", *command)["groups"]) == 3
    table = sweep(*words, "--samples=4", *command)
    assert [(group["mean"], group["results"]) for group in table["groups"]] == [
        (x, 2) for x in (3, 2, 1, 0)
    ]
    assert sorted(starts()) == [f"{x} {seed}" for x in range(4) for seed in range(2)]


def logging(**lines):
    """Return a command whose run for x=NAME logs these lines."""
    for name, own in lines.items():
        Path(name).write_text("".join(json.dumps(line) + "\n" for line in own))
    return "--", "sh", "-c", "cp $PROJECT/$0 $ROVING_RUN_DIR/metrics.jsonl", "{x}"


@pytest.mark.slow
def test_tpe_goes_on_after_its_first_runs_have_all_diverged():
    command = logging(**{name: [{"score": None}] for name in "abcd"})
    words = "--search=tpe", "--metric=score", "--grid=x=a,b,c,d", "--samples=4", "--parallel=1"
    assert [run["state"] for run in sweep(*words, *command)["runs"]] == ["finished"] * 4


@pytest.mark.slow
def test_asha_takes_its_length_in_epochs_from_a_run_that_did_not_give_up():
    whole = [{"epoch": e, "step": s, "score": e} for e in range(1, 10) for s in (0, 500)]
    command = logging(a=[{"epoch": 1, "step": 7, "score": None}], b=whole)
    sweep("--scheduler=asha", "--metric=score", "--grid=x=a,b", "--parallel=1", *command)
    assert (history.read(Path("runs/s")).length, trials()["x=b"].rungs) == (9, [1, 3])


@pytest.mark.slow
def test_asha_with_a_grace_ends_though_no_run_gives_a_length():
    command = logging(a=[{"epoch": 0, "score": 1}])
    table = sweep("--scheduler=asha", "--metric=score", "--grace=1", "--grid=x=a", *command)
    assert states(table) == [("a", "finished")]


@pytest.mark.long
@pytest.mark.parametrize("method", ["--search=tpe", "--scheduler=asha"])
def test_a_misspelt_metric_ends_a_search_early(method):
    words = method, "--metric=scor", "--parallel=1", "--grid=x=10..19", "--samples=10"
    assert "Did you mean 'score'" in sweep(*words, "python", "trial.py", "{x}", status=2)
    assert len(starts()) == 3


@pytest.mark.long
def test_pbt_continues_the_best_training_in_place_of_the_worst_and_resumes_after_a_kill():
    words = "--scheduler=pbt", "--metric=return_mean", "--interval=3000", "--grid=seed=0..1"
    words += "--grid=size=1e-9,0.05", "--parallel=2", "--", "python", "-m", *TRAIN[:4]
    words += "--steps=9000", "--workers=1", "--seed={seed}", "--set=directions=4", *TRAIN[-2:]
    first = start(*words)
    assert any("The trainings go on" in line for line in first.stderr)
    first.kill()
    first.communicate()
    before = trials()
    rows = sweep(*words)["runs"]
    assert {key: trials()[key].parent for key in before} == {k: t.parent for k, t in before.items()}
    assert [row["state"] for row in rows[:4]] == ["finished"] * 4
    assert {row["state"] for row in rows[4:]} == {"replaced"}
    assert min(row["metrics"]["steps"] for row in rows[:4]) >= 9000
    copy = next(row for row in rows if row["run"] == "s-4")
    parent = next(row for row in rows if row["run"] == copy["parent"])
    assert any(f"that of {parent['run']} was" in row["reason"] for row in rows[4:])
    record = json.loads(Path(copy["folder"], "run.json").read_text())
    assert record["settings"]["step_size"] == float(copy["parameters"]["size"])
    assert record["first_steps"] == copy["first_steps"] >= 3000
    steps = [step for step, _ in curves.read(Path(parent["folder"]), "steps").reports]
    assert (steps == sorted(set(steps)), copy["first_steps"] in steps) == (True, True)


@pytest.mark.pure
@pytest.mark.parametrize("lowest", [False, True])
def test_tpe_closes_in_on_the_best_values(lowest):
    space = points.read(["lr=loguniform(1e-6,1)", "kind=a,b,c"], None)

    def loss(point):
        return abs(math.log10(float(point["lr"])) + 4) + (point["kind"] != "b")

    def tried(point):
        return study.Tried(point, True, loss(point) if lowest else -loss(point))

    drawn = points.choose(space, 40)
    history = [*map(tried, drawn[:10]), study.Tried({"lr": "7", "kind": "a"}, True, 0)]
    for _ in range(30):
        history.append(tried(next(study.suggestions(space, history, lowest))))
    assert sum(loss(each.point) for each in history[-30:]) < 0.75 * sum(map(loss, drawn[10:]))


@pytest.mark.pure
@pytest.mark.parametrize("sign", [1, -1])
def test_asha_promotes_the_best_third_and_takes_a_nan_for_the_worst(sign):
    asha, values = study.Asha(3, lowest=sign < 0), [5, 4, None, 9, 1, 6]
    promoted = [asha.promotes(str(n), 0, v and sign * v) for n, v in enumerate(values)]
    assert promoted == [True, False, False, True, False, True]
    assert [asha.promotes(name, 1, sign * v) for name, v in (("0", 8), ("3", 7))] == [True, False]


@pytest.mark.pure
@pytest.mark.parametrize(
    ("lines", "step_key", "reports"),
    [
        ([{"loss": 3}, {"other": 1}, {"loss": None}], None, [(1, 3), (2, None)]),
        ([{"iteration": 1, "steps": 64, "loss": 3}], None, [(64, 3)]),
        (
            [{"epoch": 4}, {"loss": 3}, {"epoch": 5, "step": 99}, {"loss": 2}],
            None,
            [(4, 3), (5, 2)],
        ),
        ([{"loss": 9}, {"step": 1, "tokens": 50, "loss": 3}], "tokens", [(50, 3)]),
    ],
)
def test_a_curve_counts_the_steps_that_a_run_logs(lines, step_key, reports, tmp_path):
    Path("metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    assert curves.read(tmp_path, "loss", step_key).reports == reports


@pytest.mark.pure
def test_a_script_on_another_machine_is_judged_by_its_training(tmp_path):
    class FarRun(Tracker):
        def reading(self, name):
            return contextlib.nullcontext(tmp_path / "far" / name)

    record = Record(name="x", submission="1a", command=[], code_hash="", packages={})
    of_training = replace(record, algorithm="ppo", budget={"steps": 900})
    for name, content in {
        "run.json": record.encode(),
        "logs/.trainings-1a": b'{"path": "ppo-seed0"}\n{"path": "/elsewhere"}\n',
        "ppo-seed0/run.json": of_training.encode(),
        "ppo-seed0/metrics.jsonl": b'{"steps": 100, "return_mean": 7}\n',
    }.items():
        Path("far", name).parent.mkdir(parents=True, exist_ok=True)
        Path("far", name).write_bytes(content)
    run = FarRun(Entry(name="x", id="1a", created=0, command=[], folder="/far"))
    assert curves.of_live_run(run, "return_mean", None) == curves.Curve([(100, 7)], 900)


@pytest.mark.pure
def test_pbt_replaces_the_worst_quarter_and_the_failed_but_not_an_equal():
    rng, scores = random.Random(0), dict(zip("abcdefgh", range(8), strict=True))
    pairs = population.pair_off(scores, False, rng)
    assert ([poor for poor, _ in pairs], {good for _, good in pairs} <= {*"gh"}) == ([*"ab"], True)
    assert population.pair_off({"a": 1, "b": 2}, True, rng) == [("b", "a")]
    assert population.pair_off({"a": None, "b": 2, "c": None}, False, rng) == [
        ("a", "b"),
        ("c", "b"),
    ]
    assert population.pair_off({"a": 500, "b": 500}, False, rng) == []


@pytest.mark.pure
def test_a_copy_moves_a_little_within_the_space_and_keeps_what_cannot_change():
    words = "roving train ppo {env} --steps=1e4 --seed {seed} --set learning_rate={lr} "
    training = population.Training(f"{words} --set=epochs={{n}} --set hidden={{h}},{{h}}".split())
    point = {"env": "A", "seed": "0", "lr": "1e-3", "n": "2", "h": "64"}
    assert (training.steps, training.seeds(point)) == (10_000, ["seed"])
    assert training.changeable(point, ["hidden"]) == ["lr", "n"]
    space, rng = points.read(["lr=loguniform(1e-8,1e-3)", "n=16,1,2,4"], None), random.Random(0)
    copies = [population.changed(point, space, rng) for _ in range(200)]
    assert point not in copies
    assert {copy["n"] for copy in copies} == {"1", "2", "4"}
    assert all(1e-4 <= float(copy["lr"]) <= 1e-3 and copy["h"] == "64" for copy in copies)


@pytest.mark.pure
@pytest.mark.parametrize(
    ("given", "command", "message"),
    [
        ({"search": "bayes"}, TRAIN, "Choose from: tpe"),
        ({"scheduler": "ahsa"}, TRAIN, "Did you mean 'asha'"),
        ({"scheduler": "asha", "metric": None}, TRAIN, "--scheduler asha needs a --metric"),
        ({"search": "tpe", "samples": None}, TRAIN, "how many points to try with --samples"),
        ({"search": "tpe", "scheduler": "pbt"}, TRAIN, "Drop --search"),
        ({"scheduler": "pbt", "over": ["size"]}, TRAIN, "Drop --over"),
        ({"scheduler": "pbt", "grace": 5}, TRAIN, "--grace has a meaning only with"),
        ({"interval": 5}, TRAIN, "--interval has a meaning only with --scheduler pbt"),
        ({"scheduler": "asha", "grace": 0}, TRAIN, "--grace is 0"),
        ({"scheduler": "pbt", "interval": 900}, TRAIN, "none would be replaced"),
        ({"scheduler": "pbt", "samples": 1}, TRAIN, "at least two points"),
        ({"scheduler": "pbt"}, ("python", "train.py", "{size}"), "must be `roving train`"),
        ({"scheduler": "pbt"}, (*TRAIN[:4], *TRAIN[6:]), "needs one --steps"),
        ({"scheduler": "pbt"}, (*TRAIN, "--until=9"), "Drop --until"),
        ({"scheduler": "pbt"}, (*TRAIN[:6], "--seed={size}"), "can change none of size"),
    ],
)
def test_options_that_do_not_combine_are_refused_by_name(given, command, message):
    given = {"metric": "score", "samples": 2} | given
    ranking = Ranking(given.pop("metric"), over=given.pop("over", ()))
    space = points.read(["size=1,2,3"], None), given.pop("samples")
    with pytest.raises(UsageError, match=message):
        population.Population(Plan([*command], *space, ranking, **given), None, {})


@pytest.mark.pure
def test_a_sweep_of_trainings_gives_its_jobs_the_extras_that_they_need():
    Path("a.toml").write_text('algorithm = "ppo"\nenv = "ALE/Pong-v5"')
    assert extras_for([[*TRAIN], ["python", "train.py"]], has_gpu=True) == {"rl"}
    of_file = ["python", "-m", "roving", "train", "--steps", "9", "a.toml", "--log-to", "wandb"]
    assert extras_for([of_file], has_gpu=True) == {"rl", "learn", "atari", "wandb", "cuda"}
    assert extras_for([["roving", "train", "missing.toml"], ["roving", "train"]], False) == set()
