import pytest
from groups import Terminal


@pytest.fixture
def terminal(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ROVING_HOME", str(tmp_path / ".home"))
    terminal = Terminal(tmp_path)
    yield terminal
    for process in terminal.started:
        with process:
            process.kill()
