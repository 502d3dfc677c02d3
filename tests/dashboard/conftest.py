import pytest
from dashboard.serving import empty_project, serving


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    with empty_project(tmp_path, monkeypatch) as folder:
        yield folder


@pytest.fixture
def client(project):
    with serving() as client:
        yield client
