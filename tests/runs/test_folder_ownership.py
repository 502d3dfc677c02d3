"""A folder belongs to one run."""

import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support import announced_pid, is_gone, wait_until

import roving
from roving._errors import UsageError
from roving._runner.run_record import RunRecord
from roving._runs.folder import RunFolder
from roving._runs.record import Record
from roving._runs.submission import Submission
from roving._runs.tracker import Tracker
from roving._sweeps import results
from roving._sweeps.manage import stop_by_name
from roving._sweeps.plan import Plan
from roving._sweeps.sweep import Sweep
from roving.backends._storage import Place

TRAINING = Record(name="a", command=[], code_hash="", packages={}, algorithm="es")
WAITS = "sh", "-c", "echo $$ > pid.new; mv pid.new pid; exec sleep 600"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ROVING_HOME", str(tmp_path / "home"))


def logs(row, then="true"):
    return ["sh", "-c", f"""echo '{row}' >> "$ROVING_RUN_DIR/metrics.jsonl"; {then}"""]


def sweep(command, **options):
    found = Sweep(Plan([*command, "{n}"], [{"n": "0"}]), None, options)
    with found.taken():
        found.start()
        found.see_through()
        (row,) = found.tabulate().rows
    return row


def start(submission, folder="runs/a"):
    """What a job runner does as its job starts."""
    record = json.loads(TRAINING.encode()) | {"algorithm": None, "submission": submission}
    written = RunRecord({"folder": folder, "record": record})
    os.close(written.log)
    return written


def kept(folder):
    return [path.read_text() for path in Path(folder).glob("earlier/*/metrics.jsonl")]


def test_a_reused_name_has_its_own_metrics_and_its_predecessor_keeps_its_own():
    (first := roving.submit(logs('{"old": 1}'), name="a")).result()
    queued = Submission(None, {"name": "a"}, "a")
    queued.spec(["true"])
    assert Tracker(queued.entry).metrics() == []
    (second := roving.submit(logs('{"new": 2}'), name="a")).result()
    assert (first.metrics(), second.metrics()) == ([{"old": 1}], [{"new": 2}])
    (aside,) = Path("runs/a/earlier").iterdir()
    assert roving.Run(aside).metrics() == [{"old": 1}]
    assert roving.Run(aside).status().state == "finished"


def test_a_later_start_of_the_same_run_keeps_its_metrics_and_ends_a_torn_line():
    start("one")
    (metrics := Path("runs/a/metrics.jsonl")).write_text('{"n": 1}\n{"n')
    assert start("one").start == 2
    assert (metrics.read_text(), kept("runs/a")) == ('{"n": 1}\n{"n\n', [])


def test_a_training_keeps_its_metrics_through_its_submissions():
    with RunFolder(Path("runs/a"), TRAINING) as folder:
        folder.append_metrics({"iteration": 1})
    start("one")
    Path("runs/a/run.json").write_text('{"form')
    start("two")
    assert roving.Run("runs/a").metrics() == [{"iteration": 1}]
    assert [path.read_text() for path in Path("runs/a").glob("*.damaged")] == ['{"form']


def test_a_training_stops_when_its_folder_is_deleted_and_made_anew(tmp_path):
    old = RunFolder(tmp_path / "a", TRAINING)
    shutil.rmtree(old.path)
    with RunFolder(old.path, TRAINING):
        records = old.path / "run.json", *old.path.glob("attempts/*.json")
        before = [path.read_bytes() for path in records]
        with pytest.raises(roving.RovingError, match="was deleted"), old:
            old.append_metrics({"iteration": 1})
        assert [path.read_bytes() for path in records] == before


def test_a_command_is_ended_when_its_folder_is_deleted_and_made_anew(monkeypatch):
    words = sys.executable, "-m", "roving", "run", "--name=a", *WAITS
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True) as old:
        try:
            pid = announced_pid("pid")
            monkeypatch.setenv("ROVING_HOME", os.path.abspath("another home"))
            with pytest.raises(UsageError, match="started from elsewhere"):
                roving.submit("true", name="a")
            shutil.rmtree("runs/a")
            start("new")
            record = Path("runs/a/run.json").read_text()
            assert "now holds another run" in old.communicate(timeout=60)[1]
        finally:
            old.kill()
    assert (old.returncode, is_gone(pid), Path("runs/a/run.json").read_text()) == (1, True, record)


def test_a_run_cannot_log_in_its_successors_folder_but_may_empty_its_own(monkeypatch):
    for key, value in {"RUN_DIR": "runs/a", "RUN_ID": "old", "START": "1"}.items():
        monkeypatch.setenv(f"ROVING_{key}", value)
    start("old")
    shutil.rmtree("runs/a")
    roving.log(by="old")
    start("new")
    with pytest.raises(roving.RovingError, match="now holds another run"):
        roving.log(by="old")
    assert (roving.Run("runs/a").metrics(), kept("runs/a")) == ([], ['{"by": "old"}\n'])


def test_one_of_many_submissions_of_a_name_is_taken():
    def submit(_):
        try:
            return roving.submit(WAITS, name="a")
        except UsageError:
            return None

    with ThreadPoolExecutor(4) as threads:
        runs = list(filter(None, threads.map(submit, range(4))))
    for run in runs:
        run.stop()
    assert len(runs) == 1


@pytest.mark.parametrize("text", ['{"format": 1, "name": "x"}', "[]", "not JSON"])
def test_another_programs_record_is_never_replaced(text):
    Path("out/logs").mkdir(parents=True)
    Path("out/run.json").write_text(text)
    start("one")
    with pytest.raises(UsageError, match="another program's"):
        roving.submit("true", out="out")
    with pytest.raises(OSError, match="another program's"):
        start("one", "out")
    with pytest.raises(UsageError, match="another program's"):
        roving.Run("runs/a").fetch("out")
    assert Path("out/run.json").read_text() == text


def test_a_record_that_the_command_wrote_itself_is_left_alone():
    with RunFolder(Path("runs/a"), TRAINING):
        first = start("one")
    Path("runs/a/run.json").write_text("{}")
    first.end("failed", 1, "")
    start("one").end("finished", 0, "")
    with pytest.raises(UsageError, match=r"would overwrite run\.json"):
        RunFolder(Path("runs/a"), TRAINING, fresh=True)
    assert Path("runs/a/run.json").read_text() == "{}"


def test_a_folder_whose_name_is_not_text_is_refused():
    with pytest.raises(UsageError, match="is not UTF-8"):
        roving.submit("true", name="a", out=os.fsdecode(b"caf\xe9"))


@pytest.mark.slow
def test_a_redone_point_has_only_its_own_metrics(monkeypatch):
    command = "sh", "trial.sh"
    Path("trial.sh").write_text(logs('{"old": 1}', "exit 1")[-1])
    folder = sweep(command).folder
    with RunFolder(Path(folder, "nested"), TRAINING) as training:
        training.append_metrics({"iteration": 7})
    with monkeypatch.context() as patch:
        patch.setattr(type(Submission(None, {}, "a").drivers), "submit", lambda *_: "lost")
        assert sweep(command).metrics == {}
    Path("trial.sh").write_text(logs('{"new": 2}')[-1])
    assert (sweep(command).metrics, kept(folder)) == ({"new": 2}, ['{"old": 1}\n'])


def test_a_point_that_is_fetched_sets_its_predecessors_copy_aside(monkeypatch):
    command = logs('{"old": 1}', "exit 1")
    folder = sweep(command).folder
    found = Sweep(Plan([*command, "{n}"], [{"n": "0"}]), None, {})
    with found.taken():
        monkeypatch.setattr(found.submission.storage, "place", lambda *_: Place("/far"))
        monkeypatch.setattr(found.submission.drivers, "submit", lambda spec: "job")
        found.start()
        found._start_more([])
    assert (results.last_metrics(Path(folder)), kept(folder)) == ({}, ['{"old": 1}\n'])


@pytest.mark.slow
def test_a_sweep_with_another_value_of_a_passed_variable_is_another_sweep(monkeypatch):
    command = logs("""{"data": "'$DATA'"}""")
    monkeypatch.setenv("DATA", "a")
    first = sweep(command, env=["DATA"])
    sweep(command, env=["DATA"], name="s")
    monkeypatch.setenv("DATA", "b")
    assert sweep(command, env=["DATA"]).metrics == {"data": "b"}
    with pytest.raises(UsageError, match="another value of DATA"):
        sweep(command, env=["DATA"], name="s")
    monkeypatch.setenv("DATA", "a")
    assert sweep(command, env=["DATA"]) == first


@pytest.mark.parametrize("out", [None, "far"])
def test_a_run_is_refused_a_sweeps_name_and_its_folder(out):
    folder = Path(sweep(["true"], name="s", **{"out": out} if out else {}).folder).parent
    for options in ({"name": "s"}, {"name": "s", "out": "other"}, {"name": "x", "out": folder}):
        with pytest.raises(UsageError, match="sweep"):
            roving.submit("true", **options)
    with pytest.raises(UsageError, match="holds a sweep"):
        RunFolder(folder, TRAINING, fresh=True)


def test_stopping_a_run_spares_another_projects_sweep_of_its_name(tmp_path, monkeypatch):
    sweep(["true"], name="s")
    (tmp_path / "other").mkdir()
    monkeypatch.chdir("other")
    assert stop_by_name("s", None) == 0
    roving.submit("true", name="s").result()
    assert stop_by_name("s", None) is None


def test_a_sweep_stops_when_its_folder_is_deleted_and_its_runs_are_not_the_next_ones():
    old = Sweep(Plan([*WAITS, "{n}"], [{"n": "0"}]), None, {"name": "s", "ship": False})
    with ThreadPoolExecutor(1) as threads, old.taken():
        try:
            old.start()
            ending = threads.submit(old.see_through)
            announced_pid("pid")
            wait_until(old._going)
            shutil.rmtree("runs/s")
            with pytest.raises(roving.RovingError, match="was deleted or moved"):
                ending.result(60)
            with pytest.raises(UsageError, match="its run s-0 goes on"):
                sweep(["true"], name="s")
        finally:
            old.stop()
    assert sweep(["true"], name="s").state == "finished"


@pytest.mark.slow
def test_a_sweep_runs_and_prints_letters_that_the_locale_lacks():
    Path("runs.json").write_text('[{"word": "\\u00fc"}]')
    words = "sweep", "--from=runs.json", "-e", "W={word}", "sh", "-c", 'echo "$0$W" > got', "{word}"
    locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    table = subprocess.check_output(
        [sys.executable, "-m", "roving", *words], env=os.environ | locale
    )
    (got,) = Path("runs").glob("*/*/got")
    assert (b"\\xfc" in table, got.read_text("utf-8")) == (True, "üü\n")


@pytest.fixture
def first_release(tmp_path):
    """Run folders, a sweep and their index entries, as the first release wrote them."""
    stored = json.loads(Path(__file__).with_name("first-release.json").read_text())
    for name, content in stored.items():
        text = content if isinstance(content, str) else json.dumps(content)
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text.replace("ROOT", str(tmp_path)))
    Path("runs/queued/code-8e66d282/code/runs").symlink_to(tmp_path / "runs")


@pytest.mark.slow
def test_the_verbs_delete_nothing_of_the_first_releases(first_release, tmp_path, monkeypatch):
    def verb(*words):
        return subprocess.check_output([sys.executable, "-m", "roving", *words], text=True)

    def contents(folder):
        paths = (Path(top, name) for top, _, names in os.walk(folder) for name in names)
        return {path.relative_to(folder): path.read_bytes() for path in paths}

    Path("bin").mkdir()
    Path("bin/squeue").symlink_to(shutil.which("true"))  # Slurm has forgotten the job.
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=os.pathsep)
    before, model = contents("runs"), Path("code-8e66d282/code/model.pt")
    assert {
        run["name"]: (run["state"], run["needs_fetch"]) for run in json.loads(verb("ls", "--json"))
    } == {
        "queued": ("finished", False),
        "kept": ("finished", False),
        "sweep-trial-caaf-0": ("finished", False),
        "sweep-trial-caaf-1": ("failed", False),
    }
    assert json.loads(verb("status", "queued", "--json"))["exit_status"] == 0
    assert verb("logs", "queued") == "saved\n"
    verb("fetch", "queued", "copy")
    assert contents("copy") == contents("runs/queued")
    assert "Removed the job of queued." in verb("clean", "--forget")
    assert os.listdir("home/slurm") == []
    assert contents("runs") == before

    roving.submit("true", name="queued").result()
    assert ("copy" / model).read_text() == ("runs/queued" / model).read_text() == "trained"


@pytest.mark.slow
def test_what_the_first_release_stored_opens_whole(first_release, monkeypatch):
    run = roving.Run("kept")
    assert (run.status().state, run.metrics()) == ("finished", [{"old": 0}])

    monkeypatch.setenv("DATA", "a")
    Path("trial.py").write_text("import roving; roving.log(new=1)")
    words = "sweep", "-e", "DATA", "--grid=n=0,1", "--json", "python", "trial.py", "{n}"
    rows = json.loads(subprocess.check_output([sys.executable, "-m", "roving", *words]))["runs"]
    assert [row["metrics"] for row in rows] == [{"old": 0}, {"new": 1}]
    assert kept(rows[1]["folder"]) == ['{"old": 1}\n']

    roving.submit("true", name="kept").result()
    assert (roving.Run("kept").metrics(), kept("runs/kept")) == ([], ['{"old": 0}\n'])
