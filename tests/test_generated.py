"""The files that are made from the source are current, and tell a type checker the truth."""

import importlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

PROJECT = Path(__file__).parents[1]

PROGRAM = """\
from pathlib import Path
import roving
roving.init("slurm", partition="gpu", worker_memory="4G", include=[Path("data")], env={"A": 1})
roving.init("plug-in", option={"queue": "all.q"}, cpu_per_job=2)
roving.pool.ThreadPool, roving.util.Finalize, roving.UsageError, roving.RunStatus
roving.submit(["python", "x.py"], on="slurm", time="90m", replicas=2).status().state
roving.rl.train("ppo", "CartPole-v1", hidden=(32, 32), batch_steps=1e4, wrappers=["ClipAction"])
roving.submit("python x.py", memroy="4G")  # wrong
roving.rl.train("ppo", "CartPole-v1", hiden=(32, 32))  # wrong
roving.rl.maximize(sum, [0.0], gamma=0.9)  # wrong
roving.rl.trian  # wrong
roving.Poool  # wrong
roving.pool.Poool  # wrong
roving.connection.Listener
roving.connection.Listner  # wrong
roving.Pool(2, error_handling=True)
roving.Pool(2, memroy="4G")  # wrong
roving.init(partiton="gpu")  # wrong
roving.init(connect="phone")  # wrong
"""


def test_no_generated_file_is_stale(monkeypatch):
    monkeypatch.syspath_prepend(PROJECT / "tools")
    files = importlib.import_module("generate").FILES
    stale = [path for path, write in files.items() if (PROJECT / path).read_text() != write()]
    assert not stale, "Run `make generate`."


@pytest.mark.slow
def test_a_type_checker_finds_misspelt_names_and_settings(tmp_path):
    (path := tmp_path / "program.py").write_text(PROGRAM)
    # In the project's folder, so that it shares the cache of `make lint`.
    command = [sys.executable, "-m", "mypy", path]
    done = subprocess.run(command, cwd=PROJECT, capture_output=True, text=True)
    lines = PROGRAM.splitlines()
    refused = {lines[int(n) - 1] for n in re.findall(r"program\.py:(\d+): error", done.stdout)}
    assert refused == {line for line in lines if line.endswith("# wrong")}, done
