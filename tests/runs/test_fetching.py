"""Bringing a run's files home, from a storage that is another folder of this machine."""

import contextlib
import io
import json
import math
import os
import shutil
import subprocess
import sys
import tarfile
import time
from pathlib import Path

import pytest

from roving._bundle.bundle import Bundle
from roving._config import Settings
from roving._errors import UsageError
from roving._runner import exec_helper, run_record
from roving._runner.changes import Stash
from roving._runs import checkpoints, outputs
from roving._runs.index import Entry
from roving.backends._remote_commands import NotThere
from roving.backends._storage import Files, Place, RemoteStorage


class OtherFolder(Files):
    def _send(self, path, stream):
        if not os.path.exists(path):
            raise NotThere(path)
        with open(stream, "wb", closefd=False) as file:
            exec_helper.pack(path, file)


class Nearby(RemoteStorage):
    def own_place(self, name, run_id):
        return Place("")

    def open(self, job, place):
        return contextlib.nullcontext(OtherFolder(None, job))


class Job:
    """A job that has a copy of the user's folder, less the files that are named."""

    def __init__(self, root, run_id, left_out=(), volume=""):
        self.work, self.folder = root / f"work-{run_id}", root / "far/run"
        shutil.copytree(".", self.work, ignore=shutil.ignore_patterns("runs", *left_out))
        time.sleep(0.02)  # A file's time comes from a coarser clock.
        places = {"folder": str(self.folder), "local": os.path.abspath("runs/fit")}
        places |= {"volume": volume}
        places |= {"home": os.getcwd(), "stash": str(root / f"far/stash-{run_id}")}
        now = time.time()
        self.entry = Entry(name="fit", id=run_id, created=now, packed=now, command=[], **places)
        self.stash = Stash(str(self.work), self.entry.stash)
        time.sleep(0.02)

    def start(self):
        record = {"format": 1, "name": "fit", "submission": self.entry.id, "command": []}
        record |= {"code_hash": "", "packages": {}, "created": self.entry.id}
        (self.folder / "logs").mkdir(parents=True, exist_ok=True)
        (self.folder / "run.json").write_text(json.dumps(record))
        Path(run_record.mark_of(str(self.folder), self.entry.id)).touch()

    def fetch_changes(self, megabytes=math.inf):
        self.stash.update()
        outputs.fetch_changes(self.entry, Nearby(), megabytes)

    def fetch_folder(self):
        outputs.fetch_folder(self.entry, Nearby(), self.entry.local)


@pytest.fixture
def submit(tmp_path, monkeypatch):
    monkeypatch.setenv("ROVING_HOME", str(tmp_path / "home"))
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    return lambda run_id="a", **options: Job(tmp_path, run_id, **options)


def files(folder="."):
    found = (path for path in Path(folder).rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_text() for path in found}


def shipped(settings):
    with tarfile.open(fileobj=io.BytesIO(Bundle.make(settings, b"").data)) as bundle:
        return {each.name for each in bundle if each.isfile() and each.name.startswith("code/")}


def test_a_second_fetch_follows_the_job_but_keeps_what_was_here_or_was_edited(submit):
    Path("config").write_text("shipped")
    job = submit()
    for name in ("config", "step-1.pt", "notes"):
        (job.work / name).write_text("first")
    job.fetch_changes()
    Path("notes").write_text("my edit")
    for name in ("config", "step-1.pt"):
        (job.work / name).unlink()
    for name in ("step-2.pt", "notes"):
        (job.work / name).write_text("second")
    job.fetch_changes()
    assert files() == {
        "step-2.pt": "second",
        "notes": "my edit",
        "runs/fit/conflicts/notes": "second",
        "runs/fit/replaced/config": "first",
    }


def write(*names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(name)


def test_what_the_job_deletes_or_renames_is_set_aside_unless_it_has_changed(submit, caplog):
    write("old.pt", "todo/x", "edited", "out/seen", "out/unseen", "file", "folder/a")
    job = submit(left_out=["unseen"])
    script = "rm -r old.pt edited out file folder; mv todo done; mkdir file; touch file/b folder"
    subprocess.run(["sh", "-c", script], cwd=job.work, check=True)
    Path("edited").write_text("my edit")
    job.fetch_changes()
    gone = "old.pt", "todo/x", "out/seen", "file", "folder/a"
    assert files() == {
        "done/x": "todo/x",
        "file/b": "",
        "folder": "",
        "edited": "my edit",
        "out/unseen": "out/unseen",
        **{f"runs/fit/replaced/{name}": name for name in gone},
    }
    assert not os.path.exists("todo")
    assert "Each of out, edited was deleted by the job, but stays here" in caplog.text


def test_a_deleted_file_that_the_user_or_the_job_puts_back_is_here_after_the_next_fetch(submit):
    write("by the user", "by the job")
    job = submit()
    (job.work / "by the user").unlink()
    (job.work / "by the job").rename(job.work / "away")
    job.fetch_changes()
    os.rename("runs/fit/replaced/by the user", "by the user")
    (job.work / "away").rename(job.work / "by the job")
    job.fetch_changes()
    assert sorted(os.listdir()) == ["by the job", "by the user", "runs"]


def test_a_file_that_was_put_back_stays_though_another_run_is_fetched_meanwhile(submit):
    write("data")
    job, other = submit(), submit("b")
    (job.work / "data").unlink()
    job.fetch_changes()
    os.rename("runs/fit/replaced/data", "data")
    (other.work / "result").touch()
    other.fetch_changes()
    job.fetch_changes()
    assert files() == {"data": "data", "result": ""}


def test_a_deletion_does_not_reach_through_a_link(submit, tmp_path):
    write("data/x")
    job = submit()
    os.rename("data", tmp_path / "outside")
    os.symlink(tmp_path / "outside", "data")
    shutil.rmtree(job.work / "data")
    job.fetch_changes()
    assert Path("data/x").read_text() == "data/x"


def test_a_file_that_the_job_never_saw_is_kept_when_the_job_replaces_it(submit):
    Path("results.csv").write_text("last year's")
    job = submit(left_out=["results.csv"])
    (job.work / "results.csv").write_text("today's")
    job.fetch_changes()
    assert files() == {"results.csv": "today's", "runs/fit/replaced/results.csv": "last year's"}


def test_of_two_runs_that_write_one_file_neither_is_lost(submit):
    jobs = submit("a"), submit("b")
    for job in jobs:
        (job.work / "model.pt").write_text(job.entry.id)
        job.fetch_changes()
    assert files() == {"model.pt": "a", "runs/fit/conflicts/model.pt": "b"}


def test_files_keep_their_times_and_nothing_comes_past_the_limit(submit):
    job = submit()
    (job.work / "old.pt").write_bytes(bytes(2 << 20))
    os.utime(job.work / "old.pt", (1000.5, 1000.5))
    with pytest.raises(outputs.TooLarge, match=r"wrote 2\.0 MB"):
        job.fetch_changes(megabytes=1)
    assert os.listdir() == []
    job.fetch_changes()
    assert os.path.getmtime("old.pt") == 1000.5


def test_a_run_folder_is_updated_by_its_successor_and_set_aside_for_a_stranger(submit):
    first = submit("a", volume="v")
    first.start()
    (first.folder / "checkpoint-1").write_text("1")
    first.fetch_folder()
    Path("runs/fit/my plot").write_text("mine")

    second = submit("b", volume="v")
    second.start()
    (second.folder / "checkpoint-1").rename(second.folder / "checkpoint-2")
    second.fetch_folder()
    assert sorted(os.listdir("runs/fit")) == ["checkpoint-2", "logs", "my plot", "run.json"]

    shutil.rmtree(second.folder)
    third = submit("c", volume="v")
    third.start()
    third.fetch_folder()
    assert sorted(os.listdir("runs/fit")) == ["earlier", "logs", "run.json"]
    assert len(list(Path("runs/fit/earlier").glob("*/checkpoint-2"))) == 1
    with pytest.raises(UsageError, match="`ship_limit` is 0 MB"):
        outputs.pack_folder(third.entry, megabytes=0)


def test_results_that_git_ignores_go_with_the_next_job(submit, caplog):
    Path(".gitignore").write_text("*.pt\nout/\n*.env\n")
    Path(".rovingignore").write_text("out/videos/\n")
    Path("downloaded.pt").write_text("not a result")
    job = submit(left_out=["downloaded.pt"])
    (job.work / "out/videos").mkdir(parents=True)
    for name in ("model.pt", "out/best", "out/videos/1.mp4", "token.env"):
        (job.work / name).write_text("made")
    (job.work / "huge.pt").write_bytes(bytes(2 << 20))
    job.fetch_changes()
    expected = {"code/.gitignore", "code/.rovingignore", "code/model.pt", "code/out/best"}
    assert shipped(Settings(ship_limit=1)) == expected
    assert "huge.pt (a result that is past `ship_limit`)" in caplog.text


def test_results_under_runs_go_with_the_next_job_but_fetched_run_folders_do_not(submit):
    job = submit()
    (job.work / "runs/detect").mkdir(parents=True)
    (job.work / "runs/detect/best.pt").write_text("made")
    job.start()
    job.fetch_folder()
    job.fetch_changes()
    assert shipped(Settings()) == {"code/runs/detect/best.pt"}


def test_a_stash_that_is_half_deleted_deletes_nothing_here(submit):
    job = submit()
    (job.work / "model.pt").write_text("made")
    job.fetch_changes()
    shutil.rmtree(f"{job.entry.stash}/files")
    outputs.fetch_changes(job.entry, Nearby(), math.inf)
    assert files() == {"model.pt": "made"}


def test_links_lead_to_the_same_files_here(submit):
    os.symlink("scratch/out", "out")
    job = submit(left_out=["out"])
    (job.work / "out/a").mkdir(parents=True)
    (job.work / "out/a/3.pt").write_text("made")
    (job.work / "latest.pt").symlink_to(job.work / "out/a/3.pt")
    job.fetch_changes()
    assert files() == {"scratch/out/a/3.pt": "made", "latest.pt": "made"}


def test_packing_a_folder_sends_no_credential_and_gives_no_other_run_a_claim_on_it(submit):
    job = submit("a")
    job.start()
    job.fetch_folder()
    os.mkdir("runs/fit/replaced")
    for name in ("notes", "replaced/results.csv", "prod.env"):
        Path("runs/fit", name).write_text("mine")
    with tarfile.open(fileobj=io.BytesIO(outputs.pack_folder(submit("b").entry, 1))) as archive:
        sent = {each.name for each in archive if each.isfile()}
    assert sent == {"run/run.json", "run/notes", "run/logs/.submission-a"}
    job.fetch_folder()
    assert {"notes", "replaced/results.csv", "prod.env"} <= files("runs/fit").keys()


def with_segments(job, iteration, *names, size=1):
    shutil.rmtree(job.folder / "checkpoints", ignore_errors=True)
    (job.folder / checkpoints.SEGMENTS).mkdir(parents=True)
    checkpoint = checkpoints.encode(checkpoints.Checkpoint({}, {}, dict.fromkeys(names)))
    (job.folder / "checkpoints" / checkpoints.file_name(1, iteration)).write_bytes(checkpoint)
    for name in names:
        checkpoints.segment_path(job.folder, name).write_bytes(bytes(size))
        os.utime(checkpoints.segment_path(job.folder, name), (1, 1))


def test_fetched_segments_go_with_the_last_checkpoint_that_needs_them(submit):
    job = submit("a")
    job.start()
    with_segments(job, 1, "a", "b")
    job.fetch_folder()
    with_segments(job, 2, "b", "c")
    checkpoints.segment_path(job.folder, "b").unlink()
    job.fetch_folder()
    assert sorted(path.stem for path in Path("runs").rglob("segments/*")) == ["b", "c"]


def test_a_segment_that_is_here_is_not_sent_again(submit, monkeypatch):
    class Here:
        python = sys.executable

        def execute(self, job, command, streams):
            stdin, stdout, stderr = streams[:3]
            return subprocess.call(command, stdin=stdin, stdout=stdout, stderr=stderr)

    def fetched():
        arrived.clear()
        job.fetch_folder()
        return [Path(name).stem for name in arrived if checkpoints.SEGMENTS in name]

    def write(source, member, path, write=exec_helper._write):
        arrived.append(member.name)
        write(source, member, path)

    arrived, job = [], submit("a")
    monkeypatch.setattr(exec_helper, "_write", write)
    monkeypatch.setattr(Nearby, "open", lambda *_: contextlib.nullcontext(Files(Here(), "job")))
    job.start()
    with_segments(job, 1, "a", "b", "c")
    assert fetched() == ["a", "b", "c"]
    with_segments(job, 2, "b", "c", "d")
    checkpoints.segment_path(Path(job.entry.local), "c").unlink()
    assert fetched() == ["c", "d"]
    assert sorted(path.stem for path in Path("runs").rglob("segments/*")) == ["b", "c", "d"]

    shutil.rmtree(job.folder / "logs")
    submit("b").start()  # Another run has the folder now, and has taken the segments over.
    fetched()
    assert len(os.listdir(Path(job.entry.local, checkpoints.SEGMENTS))) == 3


@pytest.mark.parametrize(("megabytes", "is_sent"), [(1, False), (2, True)])
def test_a_replay_buffer_past_the_limit_stays_behind(submit, caplog, megabytes, is_sent):
    job = submit("a")
    job.start()
    with_segments(job, 1, "a", size=1 << 20)
    job.fetch_folder()
    packed = outputs.pack_folder(submit("b").entry, megabytes)
    with tarfile.open(fileobj=io.BytesIO(packed)) as archive:
        assert sum(name.endswith(".safetensors") for name in archive.getnames()) == 1 + is_sent
    assert ("without its replay buffer" in caplog.text) != is_sent


def test_a_folder_of_the_users_choice_is_not_emptied_for_another_run(submit):
    for job in (submit("a"), other := submit("b")):
        shutil.rmtree(job.folder, ignore_errors=True)
        job.start()
        with pytest.raises(UsageError) if job is other else contextlib.nullcontext():
            outputs.fetch_folder(job.entry, Nearby(), os.getcwd())
    assert sorted(os.listdir()) == ["logs", "run.json"]
