"""A run that two terminals act on at once. Each test puts one's act between the other's steps."""

import threading
from pathlib import Path

import pytest
from support import wait_until, waiters

import roving
from roving._runs import controller, index, outputs
from roving._runs.index import Ending
from roving._runs.tracker import Tracker

pytestmark = pytest.mark.slow

CANNOT_SAVE = "trap 'exit 3' TERM; echo up; for n in $(seq 2000); do sleep 0.05; done"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def before(monkeypatch):
    """Do `act` just before the next call of a function."""

    def before(owner, name, act):
        def interrupted(*arguments):
            monkeypatch.setattr(owner, name, original)
            act()
            return original(*arguments)

        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, interrupted)

    return before


def started(script, name="a", **options):
    run = roving.submit(["sh", "-c", script], name=name, detach=True, **options)
    wait_until(lambda: "after" in options or run.logs() == "up\n")
    return run


def finished():
    """A run that has ended, and whose files have not been fetched."""
    run = started("echo up")
    wait_until(lambda: not run._tracker.is_live())
    return run


def fetch_elsewhere():
    roving.Run("a").fetch()


def stored(run):
    return index.load(run._tracker.entry.id).ending


def test_a_fetch_to_a_folder_copies_a_run_that_another_terminal_has_fetched(host):
    run = finished()
    fetch_elsewhere()
    assert (run.fetch("out") / "logs/output-000001.log").read_text() == "up\n"


def test_a_runs_output_is_read_here_if_its_job_is_removed_meanwhile(host, before):
    run = finished()
    before(run._tracker.drivers, "output", fetch_elsewhere)
    assert run.logs() == "up\n"


def test_a_runs_file_is_read_here_if_its_job_is_removed_meanwhile(host, before):
    run = finished()
    before(outputs, "reading", fetch_elsewhere)
    with run._tracker.reading("logs/output-000001.log") as log:
        assert log.read_text() == "up\n"


def test_a_slow_watcher_does_not_replace_an_ending_that_another_has_stored(host, before):
    watcher, known = finished()._tracker, Ending("failed", "Its job was preempted.")
    watcher.update(ending=None)
    before(watcher, "_is_anothers", lambda: Tracker(watcher.entry).update(ending=known))
    assert watcher.summary().reason == known.reason
    assert watcher.conclude() == known


def test_a_watcher_does_not_guess_how_a_stop_went(host, before):
    def look():
        seen.append((Tracker(run._tracker.entry).summary().reason, stored(run)))

    run, seen = started(CANNOT_SAVE), []
    before(run._tracker, "_alone", look)
    run.stop()
    assert seen == [("Whether it saved its work is unknown. Its run.json is yet to be read.", None)]
    assert (stored(run).state, stored(run).exit_status) == ("failed", 3)


def test_a_stop_learns_of_a_failure_from_a_run_that_another_terminal_has_fetched(host, before):
    run = started(CANNOT_SAVE)
    before(run._tracker, "_alone", fetch_elsewhere)
    run.stop()
    assert (stored(run).state, stored(run).exit_status) == ("failed", 3)


def test_a_stop_that_cannot_read_the_record_learns_of_a_failure_from_the_fetch(host, before):
    def break_connection():
        raise roving.RovingError("The connection broke.")

    run = started(CANNOT_SAVE)
    before(outputs, "reading", break_connection)
    run.stop()
    assert (stored(run).state, stored(run).exit_status) == ("failed", 3)


def test_a_follower_is_stopped_though_a_watcher_sees_its_controller_end(host, before):
    first = started(CANNOT_SAVE)
    follower = started("true", "b", after=first)
    before(follower._tracker, "_take_over_from_controller", lambda: roving.Run("b").status())
    follower.stop()
    assert stored(follower) == Ending("stopped")
    first.stop()


@pytest.mark.parametrize("is_refused", [False, True])
def test_a_follower_that_is_stopped_as_its_controller_is_submitted_stays_stopped(
    host, before, is_refused
):
    def stop_meanwhile():
        stopping.start()
        stopping.join(1)
        if is_refused:
            raise controller.CannotControl("There is no room.")

    first, stopping = started(CANNOT_SAVE), threading.Thread(target=lambda: roving.Run("b").stop())
    before(controller, "submit", stop_meanwhile)
    follower = started("true", "b", after=first)
    stopping.join()
    assert stored(follower) == Ending("stopped")
    wait_until(lambda: not waiters())
    assert [path.name[:2] for path in Path(host, "jobs").iterdir()] == ["a-"]
    first.stop()
