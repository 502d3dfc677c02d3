"""Each page's own commands and programs are really run, by a test that has the name of the page.

A step that is added to a page is run with the rest, unless `reading.NOT_RUN` lists it.
"""

import shutil

import pytest
from reading import PAGE_OF, PROJECT, SAYS_ITS_RANK, Reader, steps

SCRIPT = next(text for kind, text in steps(PROJECT / "README.md") if kind == "python")


@pytest.fixture
def reader(request, tmp_path, monkeypatch):
    shutil.copytree(PROJECT / "examples", (folder := tmp_path / "project") / "examples")
    monkeypatch.chdir(folder)
    monkeypatch.setenv("ROVING_HOME", str(tmp_path / "home"))
    reader = Reader(PAGE_OF[request.node.name], folder, request.config.cache.mkdir("jax"))
    reader.write("script.py", SCRIPT.replace("Pool(64)", "Pool(2)"))
    reader.write("train.py", SAYS_ITS_RANK)
    failures = request.session.testsfailed
    yield reader
    reader.close()
    if request.session.testsfailed == failures:
        assert not reader.steps, "The test ended before the page did."


@pytest.fixture
def stopping(reader):
    """For a page whose runs are detached."""
    names = []
    yield names.append
    for name in names:
        reader.shell(f"roving stop {name}")
