import pytest

from roving._hosted import shared_files


@pytest.fixture(autouse=True)
def other_jobs_call_the_maker(monkeypatch):
    """Supervised workers are on this machine, but must be tested as if they were on another."""
    monkeypatch.setattr(shared_files, "VISIBLE_TO_OTHER_JOBS", False)
