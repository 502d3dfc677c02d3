"""Segments, the large parts that checkpoints share, in a run folder and in its mirror."""

import os
import shutil

import numpy as np
import pytest
from test_run_folder import no_file_larger_than, record

from roving import UsageError
from roving._runs import checkpoints, mirror
from roving._runs.mirror import Mirror, MirrorState
from roving.runs import Checkpoint, RunFolder

pytestmark = pytest.mark.pure


def save(folder, iteration, *names, size=1, own_size=1):
    """A segment holds its name's number `size` times."""
    segments = {str(n): lambda n=n: Checkpoint({"x": np.full(size, n)}, {}) for n in names}
    folder.save_checkpoint(iteration, Checkpoint({"y": np.ones(own_size)}, {}, segments), keep=2)


def on_disk(path):
    return sorted(name.partition(".")[0] for name in os.listdir(path / "checkpoints/segments"))


def newest(path):
    with RunFolder(path, record()) as folder:
        return [int(read().tensors["x"][0]) for read in folder.resumed.segments.values()]


def test_a_kill_at_any_write_leaves_a_checkpoint_with_all_its_segments(tmp_path, monkeypatch):
    def write_whole(path, content):
        shutil.copytree(run, moments := tmp_path / f"moment-{len(copies)}")
        copies.append(moments)
        real(path, content)

    run, copies, real = tmp_path / "run", [], checkpoints.write_whole
    with RunFolder(run, record()) as folder:
        save(folder, 1, 1)
        save(folder, 2, 1, 2)
        with monkeypatch.context() as patch:
            patch.setattr(checkpoints, "write_whole", write_whole)
            save(folder, 3, 3, 4)
    for copy in copies[:3]:
        shutil.rmtree(copy / "attempts")
        (copy / "checkpoints/segments/.4.safetensors.0123abcd.roving-partial").touch()
        assert newest(copy) == [1, 2]
        with RunFolder(copy, record()) as folder:
            save(folder, 3, 2)
        assert on_disk(copy) == ["1", "2"]
    assert newest(run) == [3, 4]


@pytest.mark.parametrize("too_large", ["size", "own_size"])
def test_a_full_disk_costs_the_new_segments_first(tmp_path, caplog, monkeypatch, too_large):
    with RunFolder(tmp_path, record()) as folder:
        save(folder, 1, 1)
        if too_large == "size":
            with no_file_larger_than(20_000):
                save(folder, 2, 1, 2, size=10_000)
        else:
            real = checkpoints.write_whole

            def write_whole(path, content):
                is_last_straw = "2" in on_disk(tmp_path) and path.parent.name == "checkpoints"
                with no_file_larger_than(20_000 if is_last_straw else 10**9):
                    real(path, content)

            monkeypatch.setattr(checkpoints, "write_whole", write_whole)
            save(folder, 2, 1, 2, own_size=10_000)
        save(folder, 3, 1, 2, 3)
    (warning,) = caplog.messages
    assert "File too large. The run goes on" in warning
    assert (on_disk(tmp_path), newest(tmp_path)) == (["1"], [1])


def test_fresh_deletes_them(tmp_path):
    with RunFolder(tmp_path, record()) as folder:
        save(folder, 1, 1)
    with RunFolder(tmp_path, record(), fresh=True):
        assert on_disk(tmp_path) == []


def test_a_checkpoint_cannot_name_a_file_elsewhere(tmp_path):
    path = tmp_path / "a.safetensors"
    path.write_bytes(checkpoints.encode(Checkpoint({}, {}, {"../../b": None})))
    with pytest.raises(UsageError, match="cannot name a segment"):
        checkpoints.read(path)


def test_a_mirror_brings_them_back_and_copies_each_once(tmp_path, monkeypatch):
    run, store, state, copied = tmp_path / "run", tmp_path / "store", MirrorState(), []
    real = Mirror._put
    monkeypatch.setattr(Mirror, "_put", lambda self, name: copied.append(name) or real(self, name))
    with RunFolder(run, record()) as folder:
        for iteration in range(1, 5):
            save(folder, iteration, iteration, iteration + 1)
            state = MirrorState() if iteration == 3 else state  # As after a requeue.
            Mirror(run, str(store)).update(state)
    assert sum("segments" in name for name in copied) == 5
    # With no checkpoint left here, what the store has is the only copy.
    for path in (*checkpoints.paths(run), run / "checkpoints/segments/4.safetensors"):
        path.unlink()
    Mirror(run, str(store)).update(state)
    assert (on_disk(store), newest(store)) == (["3", "4", "5"], [4, 5])


def test_slow_segments_do_not_hold_back_the_mirrors_checkpoints(tmp_path, monkeypatch):
    def put(self, name):
        copied.append(name.removeprefix("checkpoints/").partition(".")[0])
        if copied[-1] == "segments/1":
            save(folder, 2, 1, 2)
        return real(self, name)

    run, copied, real = tmp_path / "run", [], Mirror._put
    monkeypatch.setattr(Mirror, "_put", put)
    monkeypatch.setattr(mirror, "_SECONDS_BETWEEN_CHECKPOINTS", -1)
    with RunFolder(run, record()) as folder:
        save(folder, 1, 1, 2)
        Mirror(run, str(tmp_path / "store")).update(MirrorState())
    order = [name for name in copied if name.startswith(("0", "segments"))]
    assert order == ["000001-000000001", "segments/1", "000001-000000002", "segments/2"]
