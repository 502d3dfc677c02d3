import os
import subprocess
import sys
import tarfile
from io import BytesIO

import pytest

from roving._bundle import snapshot
from roving._bundle.bundle import Bundle
from roving._bundle.library import as_zip
from roving._bundle.snapshot import Snapshot
from roving._config import Settings
from roving._errors import UsageError


def make(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return root


def shipped(root, include=()):
    return {name for name in Snapshot(root, include, 1).paths if (root / name).is_file()}


PROJECT = {
    "train.py": "",
    "lib/keep.log": "",
    "lib/.gitignore": "!keep.log\nscratch/\n",
    "lib/scratch/a": "",
    "lib/runs/__init__.py": "",
    "other.log": "",
    "data/big": "",
    ".gitignore": "*.log\n/data\n",
    ".git/HEAD": "",
    ".env": "KEY=1",
    "lib/.env.production": "",
    "any-name/pyvenv.cfg": "",
    "runs/a/metrics.jsonl": "",
    "out/run.json": "",
    "out/attempts/000001.json": "",
    "__pycache__/train.pyc": "",
}
KEPT = {"train.py", "lib/keep.log", "lib/.gitignore", "lib/runs/__init__.py", ".gitignore"}


def test_one_file_is_not_called_files(tmp_path):
    assert "Shipping 1 file," in str(Snapshot(make(tmp_path, {"script.py": ""}), (), 1))


def test_what_is_left_out_is_said(tmp_path):
    assert shipped(make(tmp_path, PROJECT)) == KEPT
    said = str(Snapshot(tmp_path, (), 1))
    for part in ("5 files", ".env (may hold secrets)", "any-name (an env", "data (.gitignore)"):
        assert part in said


def test_include_overrides_each_rule(tmp_path):
    assert shipped(make(tmp_path, PROJECT), ["data/", "./.env"]) == KEPT | {"data/big", ".env"}
    for path, problem in [("nothing", "no such file"), ("..", "outside")]:
        with pytest.raises(UsageError, match=problem):
            shipped(tmp_path, [path])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", [".gitignore", ".rovingignore", ".dockerignore"])
def test_an_ignore_file_as_editors_save_it(tmp_path, name, encoding):
    make(tmp_path, {name: "données\r\n!\r\n# x\r\n".encode(encoding), "données/a": "", "b": ""})
    assert shipped(tmp_path) == {name, "b"}


def test_a_repositorys_rules_reach_a_project_inside_it(tmp_path):
    make(tmp_path, {".git/HEAD": "", ".gitignore": "*.npy\nscratch/\n"})
    for folder, kept in [("project", {"a.py"}), ("scratch", {"a.py", "b.npy"})]:
        assert shipped(make(tmp_path / folder, {"a.py": "", "b.npy": ""})) == kept


def test_past_a_limit_the_largest_folders_are_listed(tmp_path, monkeypatch):
    make(tmp_path, {"videos/a": bytes(2 << 20), "models/b": bytes(1 << 20), "a.py": ""})
    with pytest.raises(UsageError, match=r"(?s)is 1 MB.*2\.0 MB  videos/\n.*1\.0 MB  models/"):
        shipped(tmp_path)
    monkeypatch.setattr(snapshot, "MOST_FILES", 2)
    with pytest.raises(UsageError, match="more than 2 files"):
        shipped(tmp_path)


def test_a_bundle_holds_a_working_roving_and_no_link_that_leads_out(tmp_path, monkeypatch):
    project = make(tmp_path / "project", {"real.txt": "text", "go.sh": ""})
    (project / "go.sh").chmod(0o700)
    (project / "inside").symlink_to(project / "real.txt")
    (project / "outside").symlink_to(tmp_path)
    os.mkfifo(project / "fifo")
    monkeypatch.chdir(project)
    with tarfile.open(fileobj=BytesIO(Bundle.make(Settings(), as_zip()).data)) as archive:
        archive.extractall(job := tmp_path / "job", filter="data")
    assert sorted(os.listdir(job / "code")) == ["go.sh", "inside", "real.txt"]
    assert os.readlink(job / "code/inside") == "real.txt"
    assert os.access(job / "code/go.sh", os.X_OK)
    program = "import roving._core.supervisor, roving._core.worker_main, cloudpickle"
    subprocess.run(
        [sys.executable, "-S", "-c", program], env={"PYTHONPATH": str(job / "lib")}, check=True
    )


def test_a_bundles_bytes_depend_on_its_content_and_the_newest_checkpoint_stays_newest(tmp_path):
    program = """if True:
        import sys, time
        time.time = lambda: float(sys.argv[1])
        __import__(sys.argv[2])
        from roving._config import Settings
        from roving._bundle import library, bundle
        sys.stdout.buffer.write(bundle.Bundle.make(Settings(), library.as_zip()).data)
    """
    bundles = []
    for now, imported in ((10**9, "os"), (2 * 10**9, "roving.pool")):
        project = make(tmp_path / imported, {"main.py": "", "10.pt": "new", "9.pt": "old"})
        for age, name in enumerate(("main.py", "10.pt", "9.pt")):
            os.utime(project / name, (now - age, now - age))
        words = sys.executable, "-c", program, str(now), imported
        bundles.append(subprocess.check_output(words, cwd=project))
    assert bundles[0] == bundles[1]
    with tarfile.open(fileobj=BytesIO(bundles[0])) as archive:
        assert archive.getmember("code/10.pt").mtime > archive.getmember("code/9.pt").mtime


def test_an_ignored_name_with_accents_stays_behind_in_any_locale(tmp_path):
    make(tmp_path, {".gitignore": "naïve\n", "naïve": ""})
    show = "from roving._bundle.snapshot import Snapshot; print(*Snapshot('.', (), 1).paths)"
    variables = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    said = subprocess.check_output([sys.executable, "-c", show], cwd=tmp_path, env=variables)
    assert said == b".gitignore\n"
