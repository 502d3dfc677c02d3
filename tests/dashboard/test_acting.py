"""Submitting, scaling and stopping real runs."""

from dashboard.serving import POOL
from support import wait_until

import roving
from roving._runs import index


def test_a_form_has_all_its_errors_at_once_and_starts_nothing(client):
    form = {"command": "no-such-program", "name": "My Run", "cpu": "lots", "gpu": "-1"}
    form |= {"memory": "4Q", "time": "soon", "replicas": "0", "variables": "A=1\n1 b"}
    errors = client.call("runs", form, status=400)["fields"]
    assert errors.keys() == form.keys()
    assert errors["cpu"] == "This must be a number above 0."
    assert "My-Run" in errors["name"]
    assert not any("--" in error for error in errors.values())
    errors = client.call("runs", {"command": "true", "target": "locl", "cpu": "0"}, 400)["fields"]
    assert errors.keys() == {"target", "cpu"}
    advices = {" ": "Give a", "echo 'a": "quotation", "A=1 ls": "Put A=1 under Variables"}
    advices |= dict.fromkeys(["ls | wc", "ls >a", "ls; ls", "ls\nls", "ls $A", "ls ~/a"], "sh -c")
    for command, advice in advices.items():
        assert advice in client.call("runs", {"command": command}, 400)["fields"]["command"]
    for body in ({"command": ["true"]}, {"command": "true", "image": "a"}, []):
        assert "not the form" in client.call("runs", body, 400)["error"]
    assert not index.entries()


def test_an_ended_runs_name_is_free_at_once_and_each_submission_is_warned(client, project):
    command = """sh -c 'until test -e go; do sleep 0.02; done' "a|b" c\\;d e~"""
    form = {"command": command, "name": "again", "memory": "900000G"}
    first = client.call("runs", form)
    client.when("again", "running")
    run = roving.Run("again")
    (project / "go").touch()
    # `status` would note the end in the index, and so tell the dashboard.
    wait_until(lambda: not run._tracker.job_status(), "its job's end")
    assert client.call("runs", form)["warnings"] == first["warnings"] != []


def test_a_pool_is_submitted_scaled_and_stopped(client, project):
    (project / "busy.py").write_text(POOL)
    form = {"command": "python \\\n busy.py", "name": "busy"}
    run = f"runs/{client.call('runs', form)['key']}"

    def working(count):
        workers = client.call(f"{run}/workers")["workers"]
        return len(workers) == count and all(w["busy_share"] and w["host"] for w in workers)

    wait_until(lambda: working(1), "a worker to work")
    assert "still going" in client.call("runs", form, 400)["fields"]["name"]
    for wrong in (-1, "2", True):
        client.call(f"{run}/scale", {"workers": wrong}, 400)
    client.call(f"{run}/scale", {"workers": 2})
    wait_until(lambda: working(2), "two workers to work")
    client.call(f"{run}/stop", {})
    client.when("busy", "stopped")
    assert "is stopped" in client.call(f"{run}/scale", {"workers": 2}, 409)["error"]


def test_a_group_that_fails_names_its_replica_and_has_its_log(client):
    command = """sh -c 'test $RANK = 1 || { echo "$WORDS"; exit 3; }'"""
    form = {"command": command, "name": "group", "replicas": "2", "variables": "WORDS=no data"}
    run = f"runs/{client.call('runs', form)['key']}"
    assert "worker-0" in client.when("group", "failed")["reason"]
    events = [event["text"] for event in client.call(f"{run}/events")["events"]]
    assert events[0] == "Failed with status 3."
    assert "worker-0" in events[1]
    assert client.call(f"{run}/log", name="logs/job-worker-0.log")["lines"] == [[0, "no data"]]
