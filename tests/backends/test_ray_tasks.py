"""The start of a Ray task on a node that has only a copy of the project. No Ray runs here."""

import json
import os
import subprocess
import sys
import tarfile

import pytest

from roving._bundle import programs
from roving._runner.common import SPEC_FILE


@pytest.mark.one_pass
@pytest.mark.parametrize(
    "write", ["open('model.pt', 'w').close()", "os.system('echo >model.pt'); input()"]
)
def test_a_file_that_will_not_come_home_is_named_whatever_writes_it(tmp_path, write):
    (package := tmp_path / "package").mkdir()
    (package / SPEC_FILE).write_text(json.dumps({"variables": {}, "search_paths": {}}))
    with tarfile.open(package / "bundle", "w") as bundle:
        bundle.add(__file__, "code/shipped.py")
    setup = programs.definition("roving.backends._ray.task_setup")
    (package / "sitecustomize.py").write_text(f"{setup}main({str(package)!r}, 'JOB')\n")
    variables = {**os.environ, "PYTHONPATH": str(package), "JOB": str(tmp_path / "jobs/one")}
    command = [sys.executable, "-c", f"import os; {write}"]
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, env=variables, text=True, **pipes) as task:
        assert task.stderr.readline().startswith("Warning: model.pt is written on")
