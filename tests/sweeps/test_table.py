import csv
import json

import pytest

from roving import UsageError
from roving._cli.sweep_table import show_table
from roving._runs import sweep_record
from roving._runs.record import Record
from roving._sweeps import history, points, progress, results

pytestmark = pytest.mark.pure


def gather(grid, file, samples, over=()):
    return points.choose(points.read(grid, file), samples, over)


def write_run(folder, lines, **facts):
    folder.mkdir(parents=True, exist_ok=True)
    facts = {"state": "finished", **facts}
    record = Record(name="x", command=[], code_hash="", packages={}, **facts)
    (folder / "run.json").write_bytes(record.encode())
    (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))


def write_sweep(folder, chosen, **ranking):
    runs = {points.folder_of(point): point for point in chosen}
    record = sweep_record.extended(folder, ["true"], [], {}, runs)
    sweep_record.write(folder, record | {"name": "s", "ranking": ranking})
    return [folder / name for name in runs]


def test_groups_are_ranked_by_their_mean_and_not_by_their_luckiest_seed(tmp_path, capsys):
    chosen = gather(["lr=lucky,steady,crashes", "seed=0..2"], None, None)
    folders = write_sweep(tmp_path, chosen, metric="score", over=["seed"])
    for folder, score in zip(folders, [1, 2, 12, 5, 6, 7, 50, 60, 70], strict=True):
        write_run(folder, [{"score": score}], state="failed" if score > 50 else "finished")
    ranked = progress.table(tmp_path)
    assert [(g.parameters, g.state, g.mean, g.std, g.results) for g in ranked.groups] == [
        ({"lr": "steady"}, "finished", 6, 1, 3),
        ({"lr": "lucky"}, "finished", 5, pytest.approx(37**0.5), 3),
        ({"lr": "crashes"}, "failed", 50, None, 1),
    ]
    assert [row.result for row in ranked.rows] == [50, 12, 7, 6, 5, 2, 1, 70, 60]
    show_table(ranked, {}, as_json=False)
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert lines[1] == ["steady", "6", "1", "3", "finished", "s-3,s-4,s-5"]
    assert lines[3][:7] == ["crashes", "50", "-", "1", "of", "3", "failed"]
    results.write(ranked, tmp_path)
    with open(tmp_path / "groups.csv", newline="") as file:
        best = next(csv.DictReader(file))
    assert (best["lr"], best["mean"], best["std"], best["count"]) == ("steady", "6.0", "1.0", "3")


@pytest.mark.parametrize("lost", [{"loss": None}, {"other": 1}])
def test_a_group_does_not_win_by_the_one_seed_that_did_not_diverge(lost, tmp_path):
    chosen = gather(["lr=wild,steady", "seed=0,1"], None, None)
    folders = write_sweep(tmp_path, chosen, metric="loss", lowest=True, over=["seed"])
    for folder, line in zip(folders, [{"loss": 1}, lost, {"loss": 5}, {"loss": 7}], strict=True):
        write_run(folder, [line])
    groups = progress.table(tmp_path).groups
    assert [(g.parameters["lr"], g.mean) for g in groups] == [("steady", 6), ("wild", 1)]


@pytest.mark.parametrize(("to_start", "state"), [(None, "waiting"), ((), "not started")])
def test_the_status_of_pbt_tells_a_last_round_from_an_earlier_one(to_start, state, tmp_path):
    folders = write_sweep(tmp_path, gather(["n=0,1"], None, None))
    history.History(length=900, round_end=900).write(tmp_path)
    for folder, steps in zip(folders, [900, 600], strict=True):
        write_run(folder, [{"steps": steps}], budget={"steps": steps})
    assert [point.state for point in progress.read(tmp_path, to_start)] == ["finished", state]


def test_a_pruned_run_never_wins_and_one_that_has_not_started_is_shown(tmp_path):
    chosen = gather(["n=0..3"], None, None)
    folders = write_sweep(tmp_path, chosen, metric="loss", lowest=True)
    write_run(folders[1], [{"loss": 0.1}], state="stopped")
    write_run(folders[2], [{"loss": 0.9}])
    write_run(folders[3], [{"loss": 0.5}])
    late = {f"n={n}": history.Trial(chosen[n], state="pruned") for n in (1, 3)}
    history.History(late).write(tmp_path)
    assert [(row.run, row.state) for row in progress.table(tmp_path).rows] == [
        ("s-3", "finished"),
        ("s-2", "finished"),
        ("s-1", "pruned"),
        ("s-0", "waiting"),
    ]


def test_trainings_are_ranked_by_evaluations_and_never_by_their_training_returns(tmp_path):
    folders = write_sweep(tmp_path, gather(["n=0..2"], None, None))
    last = {"return_mean": 400, "return_std": 9}
    write_run(folders[0], [last], algorithm="ppo", state="running")
    write_run(folders[1], [{"eval_return_mean": 30}, last], algorithm="ppo", state="running")
    write_run(folders[2], [last], algorithm="ppo", result={"return_mean": 237, "return_std": 1})
    ranked = progress.table(tmp_path)
    assert ranked.ranking.metric == "return_mean"
    assert [(row.result, row.metrics.get("return_std")) for row in ranked.rows] == [
        (237, 1),
        (30, None),
        (None, None),
    ]


@pytest.mark.parametrize(
    "point",
    [
        {"lr": "1e-3", "seed": "0"},
        {"env": "Hopper-v5", "seed": "0"},
        {"hidden": "64,64", "seed": "0"},
        {"data": "crawl-20240101"},
    ],
)
def test_a_sweep_of_an_earlier_release_has_its_parameters(point, tmp_path):
    sweep_record.write(tmp_path, {"command": [], "env": "", "runs": [points.folder_of(point)]})
    (row,) = progress.table(tmp_path).rows
    assert (row.run, row.parameters) == (f"{tmp_path.name}-0", point)


def test_each_sample_is_run_with_every_seed(tmp_path):
    chosen = gather(["seed=0..2", "lr=uniform(0,1)"], None, 4, ["seed"])
    assert [point["seed"] for point in chosen] == ["0", "1", "2"] * 4
    assert len({point["lr"] for point in chosen}) == 4
    (tmp_path / "runs.csv").write_text("lr,seed\n1,0\n2,0\n3,0\n1,1\n2,1\n3,1\n")
    chosen = gather([], str(tmp_path / "runs.csv"), 2, ["seed"])
    assert (len(chosen), len({point["lr"] for point in chosen})) == (4, 2)
    with pytest.raises(UsageError, match="Did you mean 'seed'"):
        gather(["seed=0..2"], None, None, ["seeds"])
    with pytest.raises(UsageError, match="--over seed needs a list"):
        gather(["seed=randint(0,9)", "lr=1,2"], None, 2, ["seed"])
