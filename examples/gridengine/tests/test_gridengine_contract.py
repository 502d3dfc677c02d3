"""Roving's contract for backends, on a real Grid Engine. Run it on a submit host."""

import subprocess

import pytest

from roving.backends.testing import Engine, RunsContract, WorkersContract


def qstat(*words):
    return subprocess.run(["qstat", *words], capture_output=True, text=True, check=True).stdout


class GridEngine(Engine):
    backend = "gridengine"

    def __init__(self, job_folder):
        # A machine with another home folder finds a run only if it is given the same one.
        self.config = f'[targets.gridengine]\njob_folder = "{job_folder}"'

    def jobs(self):
        rows = [line.split() for line in qstat("-g", "d").splitlines()[2:]]
        return {f"{row[0]} {row[-1]}" for row in rows}  # The last column is an array's task.


@pytest.fixture
def engine(tmp_path):
    return GridEngine(tmp_path / "jobs")


class TestGridEngine(WorkersContract, RunsContract):
    pass
