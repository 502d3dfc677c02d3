"""An entry in the index has many writers: terminals, a waiter, and the dashboard's threads."""

import threading

import pytest

from roving._runs import index, waiter
from roving._runs.index import Ending, Entry
from roving._runs.tracker import Tracker
from roving.backends import Settings

pytestmark = pytest.mark.pure

FAILED = Ending("failed", "It could not save.", 3)


@pytest.fixture
def entry(tmp_path, monkeypatch):
    monkeypatch.setenv("ROVING_HOME", str(tmp_path / "home"))
    places = {"folder": "/far/run", "local": str(tmp_path / "runs/fit")}
    index.save(entry := Entry(name="fit", id="a", created=0, command=[], waiter="w", **places))
    return entry


@pytest.fixture
def overlap(monkeypatch):
    """Begin `second` when `first` has read an entry, and has not yet written it."""

    def overlap(first, second):
        write, other = index.write_whole, threading.Thread(target=second)

        def write_slowly(path, content):
            monkeypatch.setattr(index, "write_whole", write)
            other.start()
            other.join(0.3)
            write(path, content)

        monkeypatch.setattr(index, "write_whole", write_slowly)
        first()
        other.join()

    return overlap


def store_facts(entry):
    Tracker(entry).update(facts={"result": 1})


def retire(entry):
    index.retire([entry])


def explain_wait(entry):
    waiter.Waiter(waiter.Orders(Settings(), (), [], [(entry, None)], 1, []))._say("its turn")


@pytest.mark.parametrize(
    ("writer", "field"), [(store_facts, "facts"), (retire, "local"), (explain_wait, "waiting")]
)
def test_two_writers_at_once_both_keep_their_changes(entry, overlap, writer, field):
    overlap(lambda: writer(entry), lambda: Tracker(entry).update(ending=FAILED))
    stored = index.load(entry.id)
    assert stored.ending == FAILED
    assert getattr(stored, field) != getattr(entry, field)


def test_a_change_does_not_bring_back_a_run_that_is_forgotten_meanwhile(entry, overlap):
    overlap(lambda: store_facts(entry), lambda: index.forget(entry))
    assert index.entries() == []
