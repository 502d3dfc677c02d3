"""What the dashboard's page asks for, about a run on each engine."""

import os

import pytest
from dashboard.serving import serving
from engines import BUSY, REMOTE, eventually


@pytest.mark.parametrize("backend", REMOTE)
@pytest.mark.long_on("docker", "slurm", "ssh", "ray")
def test_a_run_is_submitted_watched_scaled_and_stopped(backend, user, monkeypatch):
    monkeypatch.chdir(user.folder)
    monkeypatch.setenv("ROVING_VOLUME", user.volume)
    user.write("busy.py", BUSY.replace('by="worker"', "loss=2"))
    name = f"seen-{os.urandom(2).hex()}"
    with serving() as client:
        form = {"command": "python busy.py", "name": name, "target": backend}
        run = f"runs/{client.call('runs', form)['key']}"

        def working(count):
            workers = client.call(f"{run}/workers")["workers"]
            return len(workers) == count and all(w["busy_share"] and w["host"] for w in workers)

        def first_line():
            return client.call(f"{run}/log", name="logs/output-000001.log")["lines"][0][1]

        eventually(lambda: working(2), "two workers to work")
        assert first_line() == "begun"
        (curve,) = eventually(lambda: client.call(f"{run}/curves")["curves"], "a curve")
        assert (curve["metric"], curve["latest"]) == ("loss", 2)
        client.call(f"{run}/scale", {"workers": 3})
        eventually(lambda: working(3), "three workers to work")
        client.call(f"{run}/stop", {})
        eventually(lambda: client.runs()[name]["state"] == "stopped", "the run to stop")
        assert first_line() == "begun"
        events = {event["text"] for event in client.call(f"{run}/events")["events"]}
        assert {f"Submitted to {backend}.", "Stopped."} <= events
        files = {file["name"]: file for file in client.call(f"{run}/files")["files"]}
        assert client.send(f"/{files['saved']['url']}").body == b"in time"
