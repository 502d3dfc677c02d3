"""A remote engine for the tests of runs, which needs no lab."""

import os
import sys
from pathlib import Path

import pytest
from support import waiters


@pytest.fixture
def host(tmp_path_factory, monkeypatch):
    """The options for an SSH host that is this machine."""
    folder = tmp_path_factory.mktemp("host")
    (folder / "ssh").write_text('#!/bin/sh\nfor last; do :; done\nexec sh -c "$last"\n')
    (folder / "ssh").chmod(0o700)
    monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")
    monkeypatch.setenv("ROVING_HOME", str(folder / "home"))
    Path("roving.toml").write_text(
        f"backend = 'ssh'\nhosts = ['here']\njob_folder = '{folder}'\npython = '{sys.executable}'"
    )
    yield folder
    assert not waiters()
    assert os.listdir(folder / "jobs") == []
