"""Finding what a job has changed in its copy of the working folder, and keeping it."""

import os
import shutil

import pytest
from support import wait_until

from roving._runner import changes, disk
from roving._runner.changes import Stash, Watcher

pytestmark = pytest.mark.pure


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "code" / "data").mkdir(parents=True)
    for name in ("same", "edited", "copied over", "data/removed"):
        (tmp_path / "code" / name).write_text("shipped")
    return tmp_path / "code"


def test_a_watcher_finds_what_is_new_or_changed(folder, tmp_path):
    shipped = changes.digest(str(folder / "same"))
    watcher = Watcher(str(folder), [str(folder / "skipped")])
    assert watcher.changes() == ({}, {})
    (folder / "edited").write_text("longer than it was")
    (tmp_path / "other").write_text("SHIPPED")
    shutil.copystat(folder / "copied over", tmp_path / "other")
    before = (folder / "copied over").stat().st_ctime_ns
    wait_until(
        lambda: (
            shutil.copy2(tmp_path / "other", path := folder / "copied over")
            and path.stat().st_ctime_ns != before
        )
    )
    (folder / "same").chmod(0o600)
    (folder / "data/removed").unlink()
    (folder / "out/deep").mkdir(parents=True)
    (folder / "out/deep/model").write_text("new")
    (folder / "latest").symlink_to("out")
    os.mkfifo(folder / "pipe")
    for name in ("__pycache__/a.x", "env/pyvenv.cfg", "skipped/a", "out/a.tmp", "out/.nfs01"):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).touch()
    changed, deleted = watcher.changes()
    assert deleted == {"data/removed": shipped}
    assert changed == {
        "edited": (18, shipped),
        "copied over": (7, shipped),
        "latest": (3, ""),
        "out": (0, ""),
        "out/deep": (0, ""),
        "out/deep/model": (3, ""),
    }


def test_a_stash_follows_the_folder_and_restores_it_for_the_next_start(folder, tmp_path):
    again, place = shutil.copytree(folder, tmp_path / "again"), tmp_path / "stash"
    stash = Stash(str(folder), str(place))
    (folder / "edited").write_text("by the job")
    for name in ("old", "file, then folder"):
        (folder / name).touch()
    with stash.updating():
        wait_until((place / "files/old").exists)
    for name in ("old", "file, then folder"):
        (folder / name).unlink()
    (folder / "file, then folder").mkdir()
    shutil.rmtree(folder / "data")
    stash.update()
    listed = changes.read_manifest(str(place / changes.MANIFEST))
    assert sorted(listed.changed) == ["edited", "file, then folder"]
    assert sorted(os.listdir(place / "files")) == sorted(listed.changed)

    Stash(str(again), str(place)).update()
    assert (again / "edited").read_text() == "by the job"
    assert not (again / "data").exists()
    assert changes.read_manifest(str(place / changes.MANIFEST)) == listed


def test_files_that_are_only_out_of_sight_do_not_count_as_deleted(folder, tmp_path):
    watcher = Watcher(str(folder))
    (folder / "data/CACHEDIR.TAG").touch()
    assert watcher.changes() == ({}, {})
    folder.rename(tmp_path / "cleared away")
    assert watcher.changes() == ({}, {})


def test_a_file_that_cannot_be_stashed_costs_no_other(folder, tmp_path, monkeypatch):
    def rename(source, target):
        if target.endswith("/first"):
            raise OSError(28, "No space left on device")
        os.replace(source, target)

    monkeypatch.setattr(disk, "rename", rename)
    stash = Stash(str(folder), str(tmp_path / "stash"))
    (folder / "same").rename(folder / "first")
    (folder / "second").touch()
    with pytest.raises(OSError, match="No space left on device: 'first'"):
        stash.update()
    assert os.listdir(tmp_path / "stash/files") == ["second"]
    assert not changes.read_manifest(str(tmp_path / "stash" / changes.MANIFEST)).deleted


def test_a_stash_never_gives_up_the_only_checkpoint(folder, tmp_path, monkeypatch):
    def killed(source, target):
        raise KeyboardInterrupt

    stash = Stash(str(folder), str(tmp_path / "stash"))
    (folder / "data/step-1").touch()
    stash.update()
    (folder / "data/step-1").rename(folder / "data/step-2")
    monkeypatch.setattr(disk, "rename", killed)
    with pytest.raises(KeyboardInterrupt):
        stash.update()
    shutil.rmtree(folder)
    with pytest.raises(FileNotFoundError):
        stash.update()
    assert os.listdir(tmp_path / "stash/files/data") == ["step-1"]
