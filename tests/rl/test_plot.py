"""`roving plot`: which runs make a curve, what the band covers, and what is drawn."""

import json
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from roving._errors import UsageError
from roving._runs.record import Record
from roving.rl._viz.plot import chart, draw, plot


@pytest.fixture(autouse=True)
def in_a_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def logged(name, rows):
    (folder := Path("runs", name)).mkdir(parents=True)
    (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder


def trained(name, returns, seed=0, algorithm="ars", environment="Hopper-v5", **settings):
    """`returns` is by steps."""
    rows = [{"steps": x, "seconds": x / 10, "return_mean": y} for x, y in returns.items()]
    record = Record(
        name=name,
        command=[],
        code_hash="",
        packages={},
        algorithm=algorithm,
        environment=environment,
        seed=seed,
        settings={"noise_std": 0.02, "hidden": [], **settings},
    )
    (logged(name, rows) / "run.json").write_bytes(record.encode())


def labels(*names, **options):
    return {curve.label: len(curve.seeds) for curve in chart(names, **options).curves}


def test_seeds_make_one_curve_and_labels_say_only_what_differs():
    for seed in (0, 1):
        trained(f"a{seed}", {1: 1}, seed)
    trained("b", {1: 1}, noise_std=0.5)
    trained("c", {1: 1}, algorithm="es", hidden=[64])
    expected = {"ars, noise_std=0.02": 2, "ars, noise_std=0.5": 1, "es": 1}
    assert labels("runs") == labels("a0", "runs/a0", "a1", "b", "c") == expected


def test_self_play_is_never_drawn_by_its_return_unasked():
    trained("short", {1: 0, 2: 0}, algorithm="ppo", self_play=True)
    with pytest.raises(UsageError, match="no line with both rating and steps"):
        chart(["short"])


def test_a_run_from_before_a_setting_existed_joins_the_band():
    trained("old", {1: 1})
    trained("new", {1: 1}, seed=1, min_steps=None)
    assert labels("runs") == {"ars": 2}


def test_one_seed_twice_is_not_a_band(caplog):
    trained("laptop", {1: 1})
    trained("cluster", {1: 1})
    assert labels("laptop", "cluster", x="seconds") == {"laptop": 1, "cluster": 1}
    assert "no band: runs/laptop, runs/cluster" in caplog.text


def test_a_sweep_of_any_command_is_grouped_by_its_parameters():
    for name in ("lr=1,seed=0", "lr=1,seed=1", "lr=B,seed=0-0123abcd", "lr=B,seed=1-4567abcd"):
        logged(f"grid/{name}", [{"loss": 2}, {"loss": 1}])
    Path("runs/grid/sweep.json").write_text("{}")
    assert labels("grid") == {"lr=1": 2, "lr=B": 2}
    assert chart(["grid"])[:2] == ("line", "loss")


def test_the_band_ends_with_the_shortest_seed_and_the_others_go_on_alone():
    trained("short", {10: 0, 30: 20})
    trained("long", {10: 10, 20: 30, 50: 60}, seed=1)
    found = chart(["short", "long"])
    band = found.curves[0].band()
    assert [part.tolist() for part in band] == [
        [10, 20, 30],
        [5, 20, 30],
        [0, 10, 20],
        [10, 30, 40],
    ]
    (axes,) = draw(found, None).axes
    assert [[30, 40], [50, 60]] in [line.get_xydata().tolist() for line in axes.lines]


def test_gaps_are_skipped_and_a_repeated_step_counts_once(caplog):
    rows = [{"step": 1, "loss": 9}, {"step": 2, "loss": 8}, {"step": 2, "loss": 7}]
    logged("own", [*rows, {"step": 3, "loss": None}, {"step": 4, "loss": float("nan")}])
    logged("new", [])
    (curve,) = chart(["own", "new"]).curves
    assert [part.tolist() for part in curve.seeds[0]] == [[1, 2], [9, 7]]
    assert "Left out, with no metrics yet: runs/new." in caplog.text


@pytest.mark.parametrize(
    ("names", "options", "message"),
    [
        (["hoper"], {}, "Did you mean 'hopper'"),
        (["hopper"], {"metric": "return_man"}, "Did you mean 'return_mean'"),
        (["hopper"], {"x": "second"}, "Did you mean 'seconds'"),
        (["own"], {}, "--metric. Choose from: a, b"),
        (["own"], {"metric": "a", "x": "b"}, "no line with both a and b"),
        (["runs/own/metrics.jsonl"], {}, "Name a run"),
        (["hopper"], {"to": "plot.jpg"}, "ends in .png or .svg or .pdf"),
        (["hopper"], {"to": "runs/own/metrics.jsonl/plot.png"}, "Could not write"),
    ],
)
def test_a_mistake_is_explained(names, options, message):
    trained("hopper", {1: 1})
    logged("own", [{"a": 1}, {"b": 2}])
    with pytest.raises(UsageError, match=message):
        plot(names, **{"to": "plot.png", **options})
    assert list(Path().iterdir()) == [Path("runs")]


@pytest.mark.parametrize(("out", "start"), [("a.png", b"\x89PNG"), ("new/a.PDF", b"%PDF")])
def test_the_ending_chooses_the_format(out, start):
    trained("hopper", {1: 1})
    plot(["hopper"], out)
    assert Path(out).read_bytes().startswith(start)


@pytest.mark.slow
def test_the_command_draws_names_as_they_are_and_each_environment_apart():
    odd = r"_cost $\nope$"
    logged(odd, [{"steps": 1, "return_mean": 1}])
    trained("hopper", {1: 1, 3e6: 2})
    trained("ant", {1: 1}, environment="Ant-v5")
    command = [sys.executable, "-m", "roving", "plot", "runs", "--to", "a.svg", "--json"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert len(json.loads(done.stdout)["curves"]) == 3
    drawn = [each.text for each in ElementTree.parse("a.svg").iterfind(".//{*}text")]
    assert {odd, "Hopper-v5", "Ant-v5", "2M"} <= set(drawn)
    assert drawn.count("Environment steps") == 3
