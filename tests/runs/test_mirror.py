"""What the mirror keeps, on a store that is a folder. tests/extras has it on S3."""

import shutil

import pytest

from roving._errors import UsageError
from roving._runs.lease import Lease
from roving._runs.mirror import Mirror, MirrorState
from roving._runs.record import Record
from roving._runs.submission import Submission

pytestmark = pytest.mark.pure


def run_at(folder, iteration, created="2026-01-01T00:00:00+00:00", **settings):
    shutil.rmtree(folder / "checkpoints", ignore_errors=True)
    (folder / "checkpoints").mkdir(parents=True)
    (folder / f"checkpoints/000001-{iteration:09d}.safetensors").write_text(str(iteration))
    record = Record(
        name="a",
        command=[],
        code_hash="",
        packages={},
        created=created,
        updated=created,
        settings=settings,
    )
    (folder / "run.json").write_bytes(record.encode())


def held(store):
    return {path.parts[-3]: path.read_text() for path in store.glob("*/checkpoints/*")}


@pytest.fixture
def places(tmp_path):
    folder, store = tmp_path / "run", tmp_path / "store"
    run_at(folder, 5)
    mirror = Mirror(folder, str(store / "a"))
    mirror.update(state := MirrorState())
    return folder, store, mirror, state


def test_another_programs_record_in_the_store_is_left_alone(places):
    _, store, mirror, _ = places
    (store / "a/run.json").write_text("{}")
    with pytest.raises(UsageError, match="another program's"):
        mirror.update(MirrorState())
    assert (store / "a/run.json").read_text() == "{}"


def test_a_later_start_prunes_what_an_earlier_one_copied(places):
    folder, store, mirror, _ = places
    run_at(folder, 9, a_later_releases_setting=1)
    mirror.update(MirrorState())
    assert [path.read_text() for path in store.glob("*/checkpoints/*")] == ["9"]


@pytest.mark.parametrize("other", [{"iteration": 2}, {"iteration": 9, "created": "2026-02"}])
def test_an_older_copy_or_another_run_does_not_overwrite_it(places, other):
    folder, store, mirror, _ = places
    run_at(folder, **other)
    mirror.update(MirrorState())
    assert held(store) == {"a": str(other["iteration"]), "a.20260101T000000": "5"}


def test_losing_the_run_folder_does_not_empty_the_mirror(places):
    folder, store, mirror, state = places
    shutil.rmtree(folder)
    mirror.update(state)
    assert held(store) == {"a": "5"}


def test_a_copy_of_a_running_run_can_be_taken_at_once_as_the_next_attempt(places):
    folder, store, mirror, state = places
    Lease(folder).release()
    running = Lease(folder)
    mirror.update(state)
    restored = Lease(store / "a")
    running.release()
    restored.release()
    assert restored.attempt == 3


def test_a_run_is_not_mirrored_onto_itself(tmp_path):
    with pytest.raises(UsageError, match="own folder"):
        Mirror(tmp_path, f"file://{tmp_path}")


def test_an_image_gets_what_s3_needs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert Submission("docker", {"mirror": "s3://bucket", "dry_run": True}, "a").extras == {"s3"}
