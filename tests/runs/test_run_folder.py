import errno
import io
import json
import os
import resource
import signal
import tarfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import roving
from roving import RovingError
from roving._errors import UsageError
from roving._groups.replica import write_metrics
from roving._runner import disk, exec_helper
from roving._runs import checkpoints
from roving._runs.checkpoints import Checkpoint
from roving._runs.files import find
from roving._runs.folder import RunFolder
from roving._runs.record import MetricsWriter, Record
from roving._runs.signals import DeferredSignals, Interrupted

pytestmark = pytest.mark.pure


def record(**changes):
    usual = {"name": "walk", "command": ["walk"], "code_hash": "a", "packages": {"numpy": "2.0"}}
    return Record(
        **usual | {"algorithm": "es", "seed": 0, "settings": {"hidden": (8, 8)}} | changes
    )


def advance(folder, iterations, size=4):
    for iteration in iterations:
        folder.append_metrics({"iteration": iteration})
        folder.save_checkpoint(iteration, Checkpoint({"x": np.full(size, iteration)}, {}), keep=3)


def contents(path):
    """The files of a folder, less the accounts of its hours, which grow by themselves."""
    files = (p for p in path.rglob("*") if p.is_file() and p.parent.name != ".usage")
    return {str(p.relative_to(path)): p.read_bytes() for p in files}


def names(path):
    return sorted(os.listdir(path))


@contextmanager
def no_file_larger_than(size):
    """The kernel refuses the write part-way, as on a full disk, and to root as well."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.fixture
def run(tmp_path):
    with RunFolder(tmp_path / "run", record()) as folder:
        advance(folder, [1, 2, 3])
    return folder.path


def test_checkpoints_sort_by_age_and_old_ones_are_pruned(run):
    with RunFolder(run, record()) as folder:
        assert folder.resumed.facts["iteration"] == 3
        advance(folder, [10])
    expected = ["000001-000000002", "000001-000000003", "000002-000000010"]
    assert names(run / "checkpoints") == [f"{name}.safetensors" for name in expected]
    assert load_file(checkpoints.paths(run)[-1])["x"].tolist() == [10] * 4


def test_any_changed_or_missing_byte_is_detected(tmp_path):
    path = tmp_path / "one.safetensors"
    good = checkpoints.encode(Checkpoint({"x": np.arange(6).reshape(2, 3).T}, {"steps": 5}))
    for index in range(len(good)):
        for bad in (good[:index], good[:index] + bytes([good[index] ^ 1]) + good[index + 1 :]):
            path.write_bytes(bad)
            with pytest.raises(checkpoints.Damaged):
                checkpoints.read(path)
    path.write_bytes(good)
    assert checkpoints.read(path).tensors["x"].tolist() == [[0, 3], [1, 4], [2, 5]]


def test_resuming_falls_back_past_damage_and_trims_the_metrics(run, caplog):
    for path in checkpoints.paths(run)[1:]:
        path.write_bytes(b"")
    with RunFolder(run, record()) as folder:
        assert folder.metrics() == [{"iteration": 1}]
        advance(folder, [2])
    assert "Falling back to 000001-000000001.safetensors" in caplog.text
    assert [path.stem for path in checkpoints.paths(run)] == [
        "000001-000000001",
        "000002-000000002",
    ]


def test_a_run_with_only_damaged_checkpoints_is_not_silently_restarted(run):
    for path in checkpoints.paths(run):
        path.write_bytes(b"junk")
    metrics = (run / "metrics.jsonl").read_bytes()
    with pytest.raises(UsageError, match=r"no good checkpoint.*--fresh"):
        RunFolder(run, record())
    assert (run / "metrics.jsonl").read_bytes() == metrics
    with RunFolder(run, record(), fresh=True) as folder:
        assert folder.resumed is None


def test_a_run_whose_checkpoints_were_deleted_keeps_its_best_policy(run):
    (run / "best.safetensors").write_bytes(b"weeks of work")
    for path in checkpoints.paths(run):
        path.unlink()
    metrics = (run / "metrics.jsonl").read_bytes()
    with pytest.raises(UsageError, match=r"no checkpoint to resume from.*--fresh"):
        RunFolder(run, record())
    assert (run / "metrics.jsonl").read_bytes() == metrics
    with RunFolder(run, record(), fresh=True) as folder:
        assert folder.resumed is None


@pytest.mark.parametrize("tail", [b'{"iteration": 4}\n{"itera', b"\0\0\0\xff\n", b"7\n"])
def test_metrics_after_the_checkpoint_are_dropped(run, tail):
    with (run / "metrics.jsonl").open("ab") as file:
        file.write(tail)
    with RunFolder(run, record()) as folder:
        folder.append_metrics({"iteration": 4})
    lines = (run / "metrics.jsonl").read_text().splitlines()
    assert [json.loads(line)["iteration"] for line in lines] == [1, 2, 3, 4]


def test_other_settings_are_refused_by_name_and_change_nothing(run):
    before = contents(run)
    with pytest.raises(UsageError, match="seed was 0 and is now 1; hidden was 8,8 and is now none"):
        RunFolder(run, record(seed=1, settings={"hidden": ()}))
    assert contents(run) == before


def test_a_new_budget_or_a_setting_from_a_later_release_resumes_quietly(run, caplog):
    later = record(budget={"steps": 9}, settings={"hidden": (8, 8), "new": 1})
    with RunFolder(run, later) as folder:
        assert folder.resumed
    assert not caplog.text


def test_changed_code_is_a_warning(run, caplog):
    with RunFolder(run, record(code_hash="b", packages={"numpy": "2.1"})) as folder:
        assert folder.resumed
    assert "the source differs; numpy was 2.0 and is now 2.1" in caplog.text


def test_checkpoints_stand_in_for_a_damaged_record(run, caplog):
    (run / "run.json").write_text('{"form')
    with pytest.raises(UsageError, match="seed was 0"):
        RunFolder(run, record(seed=1))
    with RunFolder(run, record()) as folder:
        assert folder.resumed
    assert "run.json is damaged" in caplog.text
    assert json.loads((run / "run.json").read_text())["seed"] == 0


@pytest.mark.parametrize("fresh", [False, True])
def test_a_newer_format_is_left_alone(run, fresh):
    (run / "run.json").write_text('{"format": 2}')
    before = contents(run)
    with pytest.raises(UsageError, match="has format 2"):
        RunFolder(run, record(), fresh=fresh)
    assert contents(run) == before


def test_fresh_deletes_only_what_a_driver_wrote(run):
    theirs = {"notes.txt", "checkpoints/mine.safetensors", "logs/mine.log"}
    for name in theirs:
        (run / name).write_text("keep")
    with RunFolder(run, record(seed=5), fresh=True) as folder:
        assert (folder.resumed, folder.metrics()) == (None, [])
    left = {name for name in contents(run) if not name.startswith("attempts/")}
    assert left == theirs | {"run.json", "metrics.jsonl"}


@pytest.mark.parametrize("name", ["run.json", "metrics.jsonl", "best.safetensors"])
def test_another_programs_files_are_never_overwritten(tmp_path, name):
    (tmp_path / name).write_text("{}")
    with pytest.raises(UsageError, match=f"is not a Roving run.*{name}"):
        RunFolder(tmp_path, record(), fresh=True)
    assert contents(tmp_path) == {name: b"{}"}


def test_what_a_killed_driver_half_wrote_is_cleared(run):
    leftover = run / "checkpoints/.000001-000000004.safetensors.0123abcd.roving-partial"
    leftover.touch()
    with RunFolder(run, record()):
        assert not leftover.exists()


def test_a_folder_that_cannot_be_made_is_a_usage_error(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UsageError, match=r"Could not write .*file/run: Not a directory"):
        RunFolder(tmp_path / "file/run", record())


def test_a_full_disk_leaves_the_last_checkpoint_and_no_fragment(run):
    before = contents(run / "checkpoints")
    with (
        pytest.raises(RovingError, match=r"000002-000000004\.safetensors: File too large. Make"),
        no_file_larger_than(4096),
        RunFolder(run, record()) as folder,
    ):
        advance(folder, [4], size=10_000)
    assert contents(run / "checkpoints") == before
    assert json.loads((run / "run.json").read_text())["state"] == "failed"


def test_a_disk_with_no_room_at_all_still_frees_the_folder(run):
    folder = RunFolder(run, record())
    with no_file_larger_than(0):
        with pytest.raises(RovingError, match=r"metrics\.jsonl"), folder:
            advance(folder, [4])
        with pytest.raises(RovingError, match="Make room"):
            RunFolder(run, record())
    with RunFolder(run, record()) as folder:
        assert folder.resumed.facts["iteration"] == 3


def test_a_line_that_does_not_fit_is_refused_and_spoils_no_other(tmp_path, monkeypatch):
    monkeypatch.setenv("ROVING_RUN_DIR", str(tmp_path))
    roving.log(n=1)
    with no_file_larger_than(12), pytest.raises(RovingError, match="File too large"):
        roving.log(n=2)
    roving.log(n=3)
    lines = (tmp_path / "metrics.jsonl").read_text().splitlines()
    assert list(map(json.loads, lines)) == [{"n": 1}, {"n": 3}]


def test_a_replicas_lines_wait_for_room_and_are_written_once(tmp_path, monkeypatch):
    monkeypatch.setenv("ROVING_RUN_DIR", str(tmp_path))
    monkeypatch.setattr("roving._groups.replica.notice", (said := []).append)
    with no_file_larger_than(12):
        write_metrics(b'{"n": 1}\n{"n": 2}\n')
    write_metrics()
    assert (roving.Run(tmp_path).metrics(), len(said)) == ([{"n": 1}, {"n": 2}], 1)


@contextmanager
def renames_fail(name, times):
    """As on SMB while the target is open: it is deleted, and the rename is refused."""
    replace, failures = os.replace, iter(range(times))

    def broken(source, target):
        if os.path.basename(target) != name or next(failures, None) is None:
            return replace(source, target)
        Path(target).unlink(missing_ok=True)
        raise OSError(errno.ENOENT, os.strerror(errno.ENOENT))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "replace", broken)
        yield


def test_a_rename_that_fails_is_tried_again(run):
    with renames_fail("metrics.jsonl", 2), RunFolder(run, record()) as folder:
        assert len(folder.metrics()) == 3
    with tarfile.open(fileobj=(stream := io.BytesIO()), mode="w") as archive:
        archive.add(run / "run.json", "run.json")
    with renames_fail("copy", 2):
        exec_helper.unpack(io.BytesIO(stream.getvalue()), str(run / "copy"))
    assert (run / "copy").read_bytes() == (run / "run.json").read_bytes()


@pytest.mark.parametrize("name", ["metrics.jsonl", "best.safetensors"])
def test_what_could_not_be_renamed_is_kept_and_resuming_restores_it(run, name, monkeypatch):
    monkeypatch.setattr(disk, "RENAME_SECONDS", 0)
    best = Checkpoint({"x": np.zeros(1)}, {"iteration": 3})
    with RunFolder(run, record()) as folder:
        folder.save_best(best)
    with (
        pytest.raises(RovingError, match=r"kept in .*roving-partial"),
        renames_fail(name, 1),
        RunFolder(run, record()) as folder,
    ):
        folder.save_best(best)
    with RunFolder(run, record()) as folder:
        assert (len(folder.metrics()), checkpoints.read(run / "best.safetensors").facts) == (
            3,
            best.facts,
        )


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_no_space_left_on_device():
    writer = MetricsWriter(Path("/dev/full"))
    with pytest.raises(RovingError, match=r"No space left on device\. Make room") as raised:
        writer.append({"iteration": 1})
    writer.close()
    assert not isinstance(raised.value, UsageError)


def test_a_run_is_found_by_name_and_a_near_miss_is_suggested(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UsageError, match="no run or checkpoint at walker"):
        find("walker")
    with RunFolder(Path("runs/walker"), record()):
        assert find("walker") == find("runs/walker") == Path("runs/walker")
    with pytest.raises(UsageError, match="Did you mean 'walker'"):
        find("wlaker")
    Path("walker").mkdir()
    assert find("walker") == Path("runs/walker")


def test_a_signal_waits_for_the_end_of_the_block_then_reaches_its_handler():
    events = []
    before = signal.signal(signal.SIGTERM, lambda *_: events.append("handled"))

    def work():
        with DeferredSignals() as signals:
            signal.raise_signal(signal.SIGTERM)
            events.append("saved")
            signals.check()

    try:
        with pytest.raises(Interrupted, match="SIGTERM"):
            work()
    finally:
        signal.signal(signal.SIGTERM, before)
    assert events == ["saved", "handled"]


def test_a_second_ctrl_c_does_not_wait():
    before = signal.signal(signal.SIGINT, lambda *_: None)
    try:
        with DeferredSignals():
            signal.raise_signal(signal.SIGINT)
            with pytest.raises(KeyboardInterrupt):
                signal.raise_signal(signal.SIGINT)
    finally:
        signal.signal(signal.SIGINT, before)


def test_a_second_ctrl_c_still_reaches_the_programs_own_handler():
    def press_twice():
        with DeferredSignals():
            signal.raise_signal(signal.SIGINT)
            signal.raise_signal(signal.SIGINT)

    handled = []
    before = signal.signal(signal.SIGINT, lambda number, _: handled.append(number))
    try:
        with pytest.raises(KeyboardInterrupt):
            press_twice()
    finally:
        signal.signal(signal.SIGINT, before)
    assert handled == [signal.SIGINT]
