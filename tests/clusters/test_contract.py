"""The contract of `roving.backends.testing`, on each built-in backend."""

import pytest
from engines import BACKENDS, BASE_IMAGE, CONTAINERS, WITH_NODES, LabEngines

from roving.backends.testing import RunsContract, WorkersContract

# These ask about an engine that is apart from the user's machine.
NOT_FOR_LOCAL = {
    "test_nothing_outlives_a_drivers_sigkill",
    "test_a_run_outlives_its_terminal_and_is_found_from_another_machine",
    "test_a_sweep_redoes_only_what_did_not_finish",
    "test_the_doctor_finds_nothing_wrong_with_a_sound_target",
}
# The backends on which only `make test-long` runs each test. Grid Engine runs them all, elsewhere.
LONG_ON = {
    "test_a_process_with_a_pipe": "docker ssh ray",
    "test_workers_inherit_the_programs_state": "docker ray",
    "test_files_end_up_where_they_would_on_a_laptop": "ray",
    "test_queues_between_workers": "docker slurm ssh ray",
    "test_a_lock_and_a_manager_across_jobs_and_nodes": "ray",
    "test_nothing_outlives_a_drivers_sigkill": "kubernetes",
    "test_from_submission_to_results": "local ray",
    "test_text_arrives_unchanged_and_a_secret_is_never_shown": "local",
    "test_submit_gives_a_functions_value_or_its_error": "kubernetes slurm ssh ray",
    "test_a_run_outlives_its_terminal_and_is_found_from_another_machine": "docker ssh ray",
    "test_a_sweep_redoes_only_what_did_not_finish": "docker kubernetes ssh ray",
    "test_the_doctor_finds_nothing_wrong_with_a_sound_target": "ray",
}


class BuiltIn(LabEngines):
    def __init__(self, backend):
        self.backend = backend
        self.nodes = 2 if backend in WITH_NODES else 1
        self.sweeps_on_volume = backend == "kubernetes"
        self.jobs_left_by_stop = 1 if backend == "docker" else 0
        if backend in CONTAINERS:
            self.variables, self.hostnames = {"ROVING_IMAGE": BASE_IMAGE}, 4
        if backend == "slurm":  # It fills one node before it begins on the next.
            self.variables = {"ROVING_WORKER_MEMORY": "2500"}


def pytest_generate_tests(metafunc):
    test = metafunc.function.__name__
    slow = LONG_ON.get(test, "").split()
    cases = [
        pytest.param(backend, marks=[pytest.mark.long] if backend in slow else [])
        for backend in BACKENDS
        if backend != "local" or test not in NOT_FOR_LOCAL
    ]
    metafunc.parametrize("backend", cases)


@pytest.fixture
def engine(backend):
    return BuiltIn(backend)


class TestWorkers(WorkersContract):
    pass


class TestRuns(RunsContract):
    pass
