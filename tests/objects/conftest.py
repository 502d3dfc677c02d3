import pytest

from roving._core.shared import memory


@pytest.fixture(autouse=True)
def other_jobs_call_the_maker(monkeypatch):
    """Supervised workers are on this machine, but must be tested as if they were on another."""
    monkeypatch.setattr(memory, "VISIBLE_TO_OTHER_JOBS", False)
