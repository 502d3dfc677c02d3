import pytest
from dashboard.serving import serving

from roving._runs import index
from roving._runs.tracker import Tracker


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ROVING_HOME", str(tmp_path / ".home"))
    yield tmp_path
    for entry in index.entries():
        if entry.target == "local":
            Tracker(entry).stop()


@pytest.fixture
def client(project):
    with serving() as client:
        yield client
