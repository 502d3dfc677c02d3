"""What runs and sweeps came to, as the server tells the page."""

import json
import shutil
import subprocess
import sys

import pytest
from dashboard.serving import append_metrics, write_run, write_sweep, write_training
from support import wait_until

from roving._dashboard import sweeps
from roving._dashboard.bands import Line, band
from roving._dashboard.results import facts_of
from roving._runner import trainings
from roving._runs import index, outputs
from roving._runs.index import Ending
from roving._runs.tracker import Tracker
from roving.backends import JobStatus


def register(name, local, **facts):
    usual = {"id": name, "created": 1.0, "command": ["python", "fit.py"], "local": str(local)}
    usual |= {"is_local": True, "ending": Ending("finished", "", 0)}
    index.save(index.Entry(name=name, **usual | facts))


def sweep_page(client, **query):
    def whole():
        (row,) = client.call("runs")["sweeps"]
        page = client.call(f"sweeps/{row['key']}", **query)
        return page["share_read"] == 1 and page

    return wait_until(whole, "every run to be read")


def test_an_unfinished_training_shows_its_latest_evaluation_however_long_ago(client):
    folder = write_training("going", 10, state="stopped")
    line = {"iteration": 2, "return_mean": 20, "failed_episodes": 0}
    append_metrics(folder, [line | {"eval_return_mean": 99}, *[line] * 500])
    result = client.runs()["going"]["result"]
    assert result == {"label": "Latest evaluation return", "value": 99, "text": "99.0"}


def test_a_script_has_the_result_and_settings_of_its_one_training(client):
    folder = write_run("script", [{"loss": 1}], submission="script")
    register("script", folder, command=["python", "fit.py", "--tag", "x"])
    write_training("script/ppo", 10, {"return_mean": 300}, submission="script", settings={"lr": 1})
    with open(trainings.list_of(str(folder), "script"), "w") as listed:
        print(json.dumps({"path": "ppo", "in_copy": ""}), file=listed)
    overview = client.call(client.path_of("script"))
    assert (overview["result"]["label"], overview["result"]["value"]) == ("Evaluation return", 300)
    assert overview["settings"].items() >= {"--tag": "x", "lr": 1}.items()


def test_a_result_that_is_far_away_is_read_once(client, project, monkeypatch):
    away, asked = write_training("far", 10, {"return_mean": 300}).rename(project / "away"), []

    def download(entry, storage, name, destination):
        asked.append(name)
        if (away / name).exists():
            shutil.copyfile(away / name, destination)

    monkeypatch.setattr(outputs, "download", download)
    register("far", project / "runs/far", is_local=False, folder="/v/far", volume="claim:/v")
    assert wait_until(lambda: client.runs()["far"]["result"], "its result")["value"] == 300
    assert index.load("far").facts["result"]["value"] == 300
    client.runs()
    assert asked.count("run.json") == asked.count("metrics.jsonl") == 1


def test_a_run_in_a_job_has_its_result_in_the_list_while_it_goes(client, project, monkeypatch):
    away = write_run("far", [{"loss": 3}], submission="far").rename(project / "away")

    class Engine:
        python = sys.executable

        def execute(self, job, command, streams):
            return subprocess.call(command, stdout=streams.stdout, stderr=streams.stderr)

    monkeypatch.setattr(Tracker, "drivers", Engine())
    monkeypatch.setattr(Tracker, "job_status", lambda run: JobStatus("running"))
    facts = {"is_local": False, "folder": str(away), "job": "j", "target": "far", "ending": None}
    register("far", project / "runs/far", settings={"backend": "docker"}, **facts)
    assert wait_until(lambda: client.runs()["far"]["result"], "its result")["value"] == 3


@pytest.mark.pure
def test_a_scripts_settings_are_its_options():
    command = "/bin/python fit.py data --lr 1e-3 --shift -2 --sizes 1 2 --fast -n=3 net.depth=4"
    assert facts_of(None, {}, command.split()).settings == {
        "program": "python fit.py data",
        "--lr": "1e-3",
        "--shift": "-2",
        "--sizes": "1 2",
        "--fast": True,
        "-n": "3",
        "net.depth": "4",
    }


@pytest.mark.pure
def test_a_band_is_where_every_seed_has_data():
    found = band([Line([0, 10, 20], [0, 10, 0]), Line([5, 15], [1, 3])])
    assert found == {
        "x": [5, 10, 15],
        "y": [3, 6, 4],
        "low": [1, 2, 3],
        "high": [5, 10, 5],
        "seeds": 2,
    }


def test_a_sweep_of_trainings_ranks_evaluations_and_says_so(client):
    folder = write_sweep("s", [({"n": n}, None) for n in "123"])
    write_training("s/n=1", 400, {"return_mean": 237})
    write_training("s/n=2", 100, {"return_mean": 500})
    page = sweep_page(client)
    assert [(run["name"], run["state"], run["value"]) for run in page["runs"]] == [
        ("s-1", "finished", 500),
        ("s-0", "finished", 237),
        ("s-2", "not started", None),
    ]
    assert dict(page["metrics"])["return_mean"] == page["result"]["label"] == "Evaluation return"
    drawn = client.call(f"sweeps/{page['key']}/bands", metric="return_mean", of="s-1")
    assert dict(drawn["metrics"])["return_mean"] == "Training return"
    assert drawn["bands"]["s-1"]["y"] == [100]
    assert client.runs() == {}

    assert "runs" not in client.call(f"sweeps/{page['key']}", known=page["version"])
    append_metrics(folder / "n=1", [{"heat": 1}])
    assert "heat" in dict(sweep_page(client, known=page["version"])["metrics"])


def test_no_winner_is_named_until_every_run_has_been_read(client, monkeypatch):
    monkeypatch.setattr(sweeps, "_SECONDS_FOR_THE_LIST", 0)
    write_sweep("s", [({"n": str(n)}, [{"score": n}]) for n in range(3)], metric="score")
    (row,) = client.call("runs")["sweeps"]
    assert (row["share_read"], row["result"]) == (pytest.approx(1 / 3), None)
    assert sweep_page(client)["result"]["value"] == 2


def test_a_mean_that_lacks_a_seed_is_not_shown_as_final(client):
    runs = [({"seed": "0"}, [{"score": 1}]), ({"seed": "1"}, None)]
    write_sweep("s", runs, metric="score", over=["seed"])
    assert sweep_page(client)["result"]["label"] == "score so far"


def test_a_sweep_of_the_first_release_is_ranked_by_a_chosen_metric(client):
    for rate, loss in {"0.1": 2, "0.2": 1}.items():
        folder = write_run(f"old/lr={rate}", [{"loss": loss}]).parent
    record = {"command": ["fit", "{lr}"], "env": "", "runs": ["lr=0.1", "lr=0.2"]}
    (folder / "sweep.json").write_text(json.dumps(record))
    assert sweep_page(client)["result"] is None
    page = sweep_page(client, metric="loss", lowest=True)
    assert [run["parameters"] for run in page["runs"]] == [{"lr": "0.2"}, {"lr": "0.1"}]


def test_a_damaged_sweep_hides_nothing_else(client):
    (write_sweep("s", [({"n": "1"}, [])]) / "search.json").write_text("{")
    write_run("other")
    listing = client.call("runs")
    assert [run["name"] for run in listing["runs"]] == ["other"]
    assert "search.json is damaged" in listing["sweeps"][0]["reason"]


def test_a_sweeps_table_follows_no_link_out_of_a_run(client, project):
    metrics = write_sweep("s", [({"n": "1"}, [])], metric="private") / "n=1/metrics.jsonl"
    (project / "private").write_text('{"private": 1}\n')
    metrics.unlink()
    metrics.symlink_to(project / "private")
    assert sweep_page(client)["runs"][0]["value"] is None


def test_a_sweep_says_which_results_are_not_here(client):
    folder = write_sweep("s", [({"n": "1"}, [{"score": 1}]), ({"n": "2"}, None)], metric="score")
    register("s-1", folder / "n=2", sweep="s", is_local=False, folder="/far")
    assert "without 1 finished run" in sweep_page(client)["reason"]


def test_the_runs_of_a_sweep_with_no_record_are_listed_by_themselves(client):
    register("s-0", write_run("s/n=1"), sweep="s")
    listing = client.call("runs")
    assert ([run["name"] for run in listing["runs"]], listing["sweeps"]) == (["s-0"], [])


def test_a_sweeps_script_is_judged_by_its_metric_and_has_its_parameters(client):
    runs = [({"n": "1"}, [{"loss": 1, "delay": 30}])]
    folder = write_sweep("s", runs, metric="delay", lowest=True)
    register("s-0", folder / "n=1", sweep="s")
    overview = client.call(f"runs/{sweep_page(client)['best'][0]}")
    wanted = {"label": "Latest delay", "value": 30, "text": "30", "lowest_first": True}
    assert overview["result"] == wanted
    assert overview["settings"] == {"n": "1", "program": "python fit.py"}
