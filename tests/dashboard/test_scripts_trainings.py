"""Which folders count as the trainings of a launched script."""

import pytest
from dashboard.serving import write_run

from roving._runner import trainings
from roving._variables import BUNDLE


@pytest.fixture
def script(project, monkeypatch):
    folder = write_run("script", [{"step": 1, "own": 1}], submission="one")
    monkeypatch.setenv("ROVING_RUN_DIR", str(folder))
    monkeypatch.setenv("ROVING_RUN_ID", "one")
    return folder


def train(name, place=None, submission="one"):
    folder = write_run(name, [{"step": 1, name: 2}], algorithm="es", submission=submission)
    if place:
        place.parent.mkdir(parents=True, exist_ok=True)
        folder = folder.rename(place)
    trainings.add(str(folder))
    return folder


@pytest.mark.pure
def test_they_are_found_once_the_jobs_files_have_come_home(script, project, monkeypatch):
    monkeypatch.setenv(BUNDLE, str(project / "job"))
    train("nested", script / "nested")
    train("beside", project / "job/code/results/beside")
    trainings.add(str(script / "nested"))  # It has resumed.
    trainings.add(str(script))
    fetched, home = script.rename(project / "fetched"), (project / "job/code").rename("home")
    found = trainings.find(str(fetched), "one", str(home))
    assert list(found) == [f"{fetched}/nested", "home/results/beside"]


def test_a_folder_that_another_run_has_taken_over_is_not_read(script, client):
    train("theirs", submission="two")
    run = client.path_of("script")

    def metrics(path):
        return [curve["metric"] for curve in client.call(f"{path}/curves")["curves"]]

    assert metrics(run) == ["own"]
    assert "taken it over" in client.call(f"{run}~1/files", status=404)["error"]
    train("ours")
    assert [metrics(path) for path in (run, f"{run}~1", f"{run}~0")] == [["ours"]] * 2 + [["own"]]
