"""The tests that every backend must pass, for any package to run on its own real engine.

This is the only part of Roving that imports pytest. Subclass `WorkersContract`, and also
`RunsContract` if the backend runs drivers, and give each an `engine` fixture.

Example:
    class Pbs(Engine):
        backend = "pbs"

        def jobs(self):
            return set(subprocess.check_output(["qselect"], text=True).split())

    @pytest.fixture
    def engine():
        return Pbs()

    class TestPbs(WorkersContract, RunsContract):
        pass
"""

import pytest

# So that a failed `assert` shows its values. It must come before their import.
pytest.register_assert_rewrite(f"{__name__}._contract", f"{__name__}._harness")

from roving.backends.testing._contract import RunsContract, WorkersContract  # noqa: E402
from roving.backends.testing._harness import Engine, User, eventually  # noqa: E402

__all__ = ["Engine", "RunsContract", "User", "WorkersContract", "eventually"]
