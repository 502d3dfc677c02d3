"""A driver's job on a plain host. A host needs no `ssh` to reach itself, so this needs no lab."""

import json
import subprocess
import sys


def test_a_job_is_started_followed_fetched_and_removed(tmp_path, monkeypatch):
    monkeypatch.setenv("ROVING_NODE_NAME", "here")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("WORD", "hunter2")
    (project := tmp_path / "project").mkdir()
    (project / "job.sh").write_text('echo "${#WORD} in $PWD"; touch "$ROVING_RUN_DIR/kept"; exit 3')
    options = "--on", "ssh", "--option", "hosts=here", "--name", "walk", "--secret", "WORD"
    command = sys.executable, "-m", "roving", "run", *options, "sh", "job.sh"
    done = subprocess.run(command, cwd=project, capture_output=True, text=True, timeout=100)
    assert done.returncode == 3, done.stderr
    assert done.stdout.startswith(f"7 in {tmp_path}/.roving/jobs/walk-")
    assert (project / "runs/walk/kept").exists()
    assert json.loads((project / "runs/walk/run.json").read_text())["state"] == "failed"
    assert not list((tmp_path / ".roving/jobs").iterdir())
