"""The site lab has only Slurm, so these take the place of the fixtures that ask every engine."""

import pytest
from engines import command, processes_of_jobs, squeue

from roving.backends.testing import Engine, User


class Site(Engine):
    backend = "slurm"
    nodes = 2
    variables = {"ROVING_WORKER_MEMORY": "2500"}  # noqa: RUF012  (so that a node takes only three)

    def jobs(self):
        listed = squeue("--clusters=all", "--Format=Cluster,JobArrayID,Name:60")
        return {*listed, *(f"pid {n}" for n in processes_of_jobs())}

    def public_records(self):
        return command("scontrol", "show", "jobs") + command("sacct", "-LP", "--format=ALL")

    def clear(self):
        command("scancel", "--clusters=all", "--me")


@pytest.fixture(autouse=True, scope="session")
def namespace():
    pass


@pytest.fixture
def engine():
    return Site()


@pytest.fixture(autouse=True)
def nothing_is_left_on_the_engine():
    with Site().left_clear():
        yield


@pytest.fixture
def user(tmp_path):
    with User.at(Site(), tmp_path) as user:
        yield user
