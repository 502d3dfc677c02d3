"""Runs across targets, and the truth about those that cannot be reached."""

import json
import threading
from types import SimpleNamespace

import pytest
from dashboard.serving import write_run
from msgspec.structs import replace
from support import wait_until

from roving._dashboard import app, catalog
from roving._errors import Unreachable
from roving._runs import index, lookup
from roving.backends import InPlace, JobStatus, Settings
from roving.backends._local.drivers import LocalDrivers


class Engine(LocalDrivers):
    """It says what it is told to, and its jobs' commands really run."""

    def __init__(self):
        self.settings = Settings()
        self.answer = JobStatus("running", host="node2")
        self.is_answering = threading.Event()
        self.is_answering.set()

    def status(self, job):
        self.is_answering.wait()
        if isinstance(self.answer, Exception):
            raise self.answer
        return self.answer


@pytest.fixture
def engine(project, monkeypatch):
    """With one run, `far`, whose folder is only in its job."""
    engine = Engine()
    monkeypatch.setattr(
        lookup, "backend_of", lambda _: SimpleNamespace(drivers=engine, storage=InPlace())
    )
    monkeypatch.setattr(catalog, "_PAUSE_HERE", 0.01)
    monkeypatch.setattr(catalog, "_SHORTEST_PAUSE", 0.01)
    folder = write_run("far", [{"step": 1, "loss": 2}], "from afar\n").rename(project / "in-job")
    places = {"folder": str(folder), "local": str(project / "runs/far")}
    facts = {"name": "far", "id": "1", "created": 1.0, "command": ["/venv/bin/python", "a b.py"]}
    index.save(index.Entry(**facts, **places, target="cluster", job="7"))
    yield engine
    engine.is_answering.set()


def test_folders_are_listed_as_they_stand_and_a_damaged_one_hides_no_other(client):
    write_run("sweep/lr=1", [{"step": 1, "other": 3, "loss": 0.5}])
    write_run("broken", state="failed", error="No such file.", exit_status=2)
    write_run("killed", state="running")
    write_run("newer", format=99)
    (write_run("damaged") / "run.json").write_text("[" * 5000)
    runs = client.runs()
    assert {name: run["state"] for name, run in runs.items()} == {
        "sweep/lr=1": "finished",
        "broken": "failed",
        **dict.fromkeys(("killed", "newer", "damaged"), "unknown"),
    }
    assert runs["sweep/lr=1"]["result"].items() >= {"label": "Latest loss", "value": 0.5}.items()
    assert "no lease" in runs["killed"]["reason"]
    ending = client.call(f"{client.path_of('broken')}/events")["events"][0]
    assert (ending["level"], ending["text"]) == ("error", "Failed with status 2. No such file.")
    client.call("runs/nothing", status=404)


def test_a_pending_run_has_its_engines_reason(client, engine):
    engine.answer = JobStatus("pending", "0/2 nodes are available: Insufficient cpu.")
    far = client.when("far", "pending")
    assert (far["target"], far["reason"]) == ("cluster", engine.answer.reason)
    assert far["command"] == "python 'a b.py'"
    events = client.call(f"runs/{far['key']}/events")["events"]
    assert [each["text"] for each in events] == [
        f"Pending: {engine.answer.reason}",
        "Submitted to cluster.",
    ]


def test_a_pending_run_does_not_show_its_predecessors_metrics(client, engine, project):
    engine.answer = JobStatus("pending")
    reused = {"local": str(project / "in-job"), "is_local": True, "earlier_logs": 1}
    index.save(replace(index.load("1"), **reused))
    far = client.when("far", "pending")
    assert (far["result"], client.call(f"runs/{far['key']}/curves")["curves"]) == (None, [])


def test_events_are_in_order_in_a_folder_that_was_used_before(client, engine, project):
    kept = [{"time": time, "level": "info", "text": f"At {time}."} for time in (0.5, 2)]
    (project / "in-job/events.jsonl").write_text("".join(f"{json.dumps(e)}\n" for e in kept) + "{")
    events = client.call(f"runs/{client.when('far', 'running')['key']}/events")["events"]
    texts = ["Running on node2.", "At 2.", "Submitted to cluster.", "At 0.5."]
    assert [each["text"] for each in events] == texts


def test_a_folder_is_read_inside_its_job(client, engine, project):
    (project / "private").write_text("private")
    (project / "in-job/link").symlink_to(project / "private")
    run = f"runs/{client.when('far', 'running')['key']}"
    assert client.call(f"{run}/curves")["curves"][0]["y"] == [2]
    assert client.call(f"{run}/log", name="logs/output-000001.log")["lines"] == [[0, "from afar"]]
    client.call(f"{run}/log", name="link", status=404)
    engine.answer = JobStatus("ended", "was killed (OOMKilled)", exit_status=137)
    assert "OOMKilled" in client.when("far", "failed")["reason"]
    assert "The files of far are gone" in client.call(f"{run}/files")["note"]


def test_a_run_on_a_target_that_is_down_is_not_said_to_be_running(client, engine):
    client.when("far", "running")
    engine.answer = Unreachable("The cluster cannot be reached.")
    far = client.when("far", "unknown")
    assert (far["last_state"], far["reason"]) == ("running", "The cluster cannot be reached.")
    assert client.call("runs")["troubles"] == {"cluster": far["reason"]}
    client.call(f"runs/{far['key']}/stop", {}, status=503)
    engine.answer = JobStatus("running")
    client.when("far", "running")
    assert client.call("runs")["troubles"] == {}


def test_a_target_that_hangs_holds_up_no_other(client, engine, monkeypatch):
    monkeypatch.setattr(app, "SECONDS_TO_WAIT", 0.01)
    monkeypatch.setattr(catalog, "SECONDS_OF_SILENCE", 0.01)
    write_run("near", [{"step": 1, "loss": 3}])
    engine.is_answering.clear()
    far = f"/api/runs/{client.when('far', 'unknown')['key']}/record"
    waiting = json.loads(client.send(far).body)
    assert waiting["waiting_for"] == "cluster"
    monkeypatch.setattr(app, "MOST_CALLS_PER_TARGET", 3)
    wait_until(lambda: client.send(far).status == 503, "the target's calls to reach their limit")
    assert client.call(f"{client.path_of('near')}/curves")["curves"][0]["y"] == [3]
    engine.is_answering.set()
    assert client.call(f"calls/{waiting['call']}")["record"]["name"] == "far"
