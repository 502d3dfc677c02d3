import json
import subprocess
import sys

import pytest

RUN = "import sys; from roving._runner import job_runner; job_runner.main(sys.argv[1])"
A_SUCCESSOR_STARTS = "touch run/logs/output-000002.log;"


@pytest.mark.parametrize(("meanwhile", "is_final"), [("", True), (A_SUCCESSOR_STARTS, False)])
def test_a_failure_ends_the_job_unless_a_successor_has_taken_over(tmp_path, meanwhile, is_final):
    orders = {
        "command": ["sh", "-c", f"{meanwhile} exit 9"],
        "no_more_restarts": ["-c", "open('final', 'w')"],
        "folder": "run",
        "record": {"packages": {}},
        "search_paths": {},
        **dict.fromkeys(("requeue", "time", "mirror", "afterwards"), 0),
    }
    (tmp_path / "orders.json").write_text(json.dumps(orders))
    runner = subprocess.run([sys.executable, "-c", RUN, "orders.json"], cwd=tmp_path)
    assert (runner.returncode, (tmp_path / "final").exists()) == (9, is_final)


def test_a_command_that_is_too_slow_to_stop_is_said_to_have_been_killed(tmp_path):
    orders = {
        "command": ["sh", "-c", "trap '' TERM; kill $PPID; exec sleep 600"],
        "grace": 0.1,
        "folder": "run",
        "record": {"format": 1, "name": "a", "command": [], "code_hash": "", "packages": {}},
        "search_paths": {},
        "signals": {},
        **dict.fromkeys(("requeue", "time", "mirror", "afterwards"), 0),
    }
    (tmp_path / "orders.json").write_text(json.dumps(orders))
    subprocess.run([sys.executable, "-c", RUN, "orders.json"], cwd=tmp_path)
    record = json.loads((tmp_path / "run/run.json").read_text())
    assert (record["state"], record["exit_status"]) == ("stopped", 137)
    assert "may not have saved its work" in record["error"]


@pytest.mark.parametrize(("known", "status"), [(["new"], 2), (["new", "other"], 0)])
def test_a_folder_on_a_volume_is_refused_while_a_strangers_run_has_it(tmp_path, known, status):
    record = {"format": 1, "name": "a", "command": [], "code_hash": "", "packages": {}}
    (tmp_path / "run/logs").mkdir(parents=True)
    (tmp_path / "run/logs/.submission-other").touch()
    theirs = json.dumps(record | {"submission": "other", "state": "running"})
    (tmp_path / "run/run.json").write_text(theirs)
    orders = {
        "command": ["true"],
        "folder": "run",
        "record": record | {"submission": "new", "state": "running"},
        "known_submissions": known,
        "search_paths": {},
        **dict.fromkeys(("requeue", "time", "mirror", "afterwards"), 0),
    }
    (tmp_path / "orders.json").write_text(json.dumps(orders))
    runner = subprocess.run([sys.executable, "-c", RUN, "orders.json"], cwd=tmp_path)
    assert runner.returncode == status
    assert ((tmp_path / "run/run.json").read_text() == theirs) == bool(status)
