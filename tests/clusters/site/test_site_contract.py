"""The contract of `roving.backends.testing`, on today's Slurm."""

from roving.backends.testing import RunsContract, WorkersContract


class TestWorkers(WorkersContract):
    pass


class TestRuns(RunsContract):
    pass
