"""Each run of a sweep on a shared disk has its own working folder."""

import glob
import json
import os
import signal
import subprocess
import sys
import textwrap
import venv
from importlib import util
from pathlib import Path
from urllib.parse import unquote

import pytest
from support import wait_until

from roving._runner import workspace


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (folder := tmp_path / "my 'project'").mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setenv("ROVING_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("SIGNS", str(tmp_path))
    return folder


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(textwrap.dedent(text))


def texts(folder, *skipped):
    paths = (path for path in Path(folder).rglob("*") if path.is_file())
    named = {str(path.relative_to(folder)): path for path in paths}
    return {name: path.read_text() for name, path in named.items() if not name.startswith(skipped)}


def fill(folder, count=workspace.MOST_ENTRIES + 1):
    os.makedirs(folder)
    for number in range(count):
        os.close(os.open(f"{folder}/{number}.png", os.O_CREAT, 0o644))


def make_large(*names):
    for name in names:
        with open(name, "wb") as file:
            file.truncate(workspace.MOST_BYTES + 1)


def start(*words):
    command = sys.executable, "-m", "roving", "sweep", "--name=s", *words
    return subprocess.Popen(command, text=True, stdout=subprocess.PIPE, stderr=subprocess.PIPE)


def sweep(*words, status=0):
    process = start(*words)
    said = "".join(process.communicate(timeout=240))
    logs = "".join(path.read_text() for path in Path("runs").glob("s/*/logs/output-*"))
    assert process.returncode == status, said + logs
    return logs


def test_what_a_run_writes_is_in_its_own_folder_and_never_in_the_project():
    write(
        {
            ".gitignore": "data\noutputs\n*.pt\n",
            "data/set.csv": "rows",
            "../shared_configs/base.yaml": "base",
            ".env": "KEY=1",
            "model.pt": "old",
            "history.txt": "begun ",
            "outputs/deep/result.txt": "old",
            "outputs/doomed.txt": "old",
            "run.sh": 'echo "$1" >model.pt; rm outputs/doomed.txt; exec python train.py "$1"',
            "train.py": """
                import os, pathlib, shutil, sys, roving
                n, here = sys.argv[1], pathlib.Path(__file__).resolve().parent
                inputs = "data/set.csv", "../shared_configs/base.yaml", ".env"
                roving.log(read=[open(path).read() for path in inputs])
                (here / "outputs/deep/result.txt").write_text(n)
                open("history.txt", "a").write(n)
                os.makedirs("runs/board")
                for name in ("runs/board/events", "run.json", "metrics.jsonl", "both", "same"):
                    open(name, "w").write(n)
                (roving.run_dir() / "both").write_text("other")
                shutil.copy("same", roving.run_dir())
                open(f"../above-{n}", "w").write(n)
            """,
        }
    )
    before = texts(".")
    logs = sweep("--grid=n=1,2", "sh", "run.sh", "{n}")
    assert texts(".", "runs/s/") == before
    for n in "12":
        folder = Path(f"runs/s/n={n}")
        assert texts(folder, "logs/", "run.json", "metrics.jsonl", ".files.json") == {
            "model.pt": f"{n}\n",
            "history.txt": f"begun {n}",
            "both": "other",
            **dict.fromkeys(["outputs/deep/result.txt", "runs/board/events", "same"], n),
            **{f"conflicts/{name}": n for name in ("run.json", "metrics.jsonl", "both", "same")},
        }
        assert json.loads((folder / "run.json").read_text())["state"] == "finished"
        assert json.loads((folder / "metrics.jsonl").read_text())["read"] == [
            "rows",
            "base",
            "KEY=1",
        ]
        assert Path(f"../above-{n}").read_text() == n
    assert "so this one is conflicts/run.json" in logs
    assert not [*Path("runs").rglob(".env"), *Path("runs").rglob("set.csv")]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("folder", "script"),
    [
        (".", "uv sync && uv run train.py"),
        ("sub", "cd sub; uv run train.py"),
        (".", "uv pip install -p .venv -e . && .venv/bin/python train.py"),
    ],
)
def test_uv_leaves_the_users_environment_pointing_at_the_users_folder(folder, script, monkeypatch):
    for name, value in {"OFFLINE": "1", "NO_CACHE": "1", "PYTHON": sys.executable}.items():
        monkeypatch.setenv(f"UV_{name}", value)
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable), prepend=os.pathsep)
    write(
        {
            f"{folder}/pyproject.toml": """
                project = { name = "net", version = "1" }
                build-system = { requires = ["uv_build"], build-backend = "uv_build" }
            """,
            f"{folder}/src/net/__init__.py": "",
            f"{folder}/train.py": "import net; open(net.__path__[0] + '/made', 'w').close()",
        }
    )
    subprocess.run(["uv", "sync", "-q"], cwd=folder, check=True)
    sweep("--grid=n=1", "-e", "N={n}", "sh", "-c", script)
    assert [*Path().rglob("made")] == [Path(f"runs/s/n=1/{folder}/src/net/made")]
    (link,) = Path(folder).glob(".venv/lib/*/site-packages/net.pth")
    assert Path(link.read_text().strip()) == Path(folder, "src").resolve()
    source = json.loads(link.with_name("net-1.dist-info").joinpath("direct_url.json").read_text())
    assert unquote(source["url"]) == f"file://{Path(folder).resolve()}"


@pytest.mark.slow
def test_a_run_imports_its_own_copy_while_an_install_points_at_another_runs(project, tmp_path):
    write({"src/net/__init__.py": ""})
    (other := tmp_path / "other").mkdir()
    script = f"""
        copy={other}/.work/root/${{PWD#*/.work/root/}}
        mkdir -p "$copy"; cp -r src "$copy"
        PYTHONPATH=$copy/src python -c "import net; open(net.__path__[0] + '/made', 'w')"
    """
    write({"job.sh": script})
    sweep("--grid=n=1", "-e", "N={n}", "sh", "job.sh")
    assert [*tmp_path.rglob("made")] == [project / "runs/s/n=1/src/net/made"]


@pytest.mark.slow
def test_pip_leaves_the_users_environment_pointing_at_the_users_folder(project):
    venv.create(".venv", symlinks=True)
    (site,) = Path().glob(".venv/lib/*/site-packages")
    (site / "pip").symlink_to(Path(util.find_spec("pip").origin).parent)
    write(
        {
            "pyproject.toml": """
                build-system = { requires = [], build-backend = "build", backend-path = ["."] }
            """,
            "build.py": """
                import os, zipfile
                def build_editable(folder, *_, **__):
                    name, info = "net-1-py3-none-any.whl", "net-1.dist-info"
                    fields = "Metadata-Version: 2.1\\nName: net\\nVersion: 1"
                    with zipfile.ZipFile(f"{folder}/{name}", "w") as wheel:
                        wheel.writestr("net.pth", os.path.abspath("src"))
                        wheel.writestr(f"{info}/METADATA", fields)
                        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0")
                        wheel.writestr(f"{info}/RECORD", "")
                    return name
            """,
            "src/net/__init__.py": "",
            "train.py": "import net; open(net.__path__[0] + '/made', 'w').close()",
        }
    )
    script = ". .venv/bin/activate; python -m pip install --no-index -e .[a] && python train.py"
    sweep("--grid=n=1", "-e", "N={n}", "sh", "-c", script)
    assert Path((site / "net.pth").read_text()) == project / "src"
    assert project.as_uri() + '"' in (site / "net-1.dist-info/direct_url.json").read_text()
    assert [*Path().rglob("made")] == [Path("runs/s/n=1/src/net/made")]


@pytest.mark.long
def test_what_is_too_large_to_copy_is_linked_and_is_not_written_through():
    write(
        {
            "train.py": """
                import os, pathlib, h5py, safetensors.numpy
                assert os.stat("model.pt").st_nlink == 2 and os.readlink("outputs/many")
                assert os.path.getsize("data/set.bin") > 500 << 20
                os.rename("model.pt", "renamed.pt")
                open("renamed.pt", "w").write("new")
                h5py.File("model.h5", "w").close()
                safetensors.numpy.save_file({}, "outputs/more/model.safetensors")
                os.makedirs("outputs/most", exist_ok=True)
                os.spawnlp(os.P_WAIT, "sh", "sh", "-c", "printf new >outputs/most/new")
                pathlib.Path("resolved.bin").resolve().write_text("new")
                for name in ("latest.bin", "outputs/many/7", "outputs/many/new", "data/cache"):
                    open(name, "w").write("new")
                open("outputs/many/8", "a").write("er")
                os.remove("outputs/many/9")
            """,
            "data/set.bin": "",
        }
    )
    fill("outputs/many")
    for folder in ("outputs/more", "outputs/most"):
        fill(folder, 2100)
    write(old := {f"outputs/many/{number}": "old" for number in "789"})
    before = sorted(glob.glob("outputs/*/*"))
    os.symlink("weights.bin", "latest.bin")
    os.mkdir("../scratch")
    os.symlink("../scratch", "runs")
    large = "model.pt", "model.h5", "resolved.bin", "weights.bin", "data/set.bin"
    make_large(*large)
    sweep("--grid=n=1", "python", "train.py", "{n}")
    assert {os.path.getsize(name) for name in large} == {workspace.MOST_BYTES + 1}
    assert sorted(glob.glob("outputs/*/*")) == before
    assert {name: Path(name).read_text() for name in old} == old
    assert os.listdir("data") == ["set.bin"]
    assert texts("runs/s/n=1/outputs/many") == {"7": "new", "8": "older", "new": "new"}
    for name in ("weights.bin", "resolved.bin", "renamed.pt", "outputs/most/new"):
        assert Path("runs/s/n=1", name).read_text() == "new"
    assert os.listdir("runs/s/n=1/outputs/more") == ["model.safetensors"]


@pytest.mark.long
def test_a_walk_finds_all_of_a_data_set_that_is_linked():
    program = """
        import glob, os, pathlib, pickle, shutil
        def counts(top):
            walked = sum(name.endswith(".png") for _, _, names in os.walk(top) for name in names)
            found = pathlib.Path(top).rglob("*.png"), glob.glob(f"{top}/**/*.png", recursive=True)
            return {walked, *(len(list(each)) for each in found)}
        assert os.readlink("data/train/c")
        assert counts("data") == counts(".") == {22110}, counts("data")
        open("data/train/b/cache", "w").close()
        assert counts(pathlib.Path("data").resolve()) == {22110}
        assert [*pathlib.Path("runs").rglob("best.pt")] == [pathlib.Path("runs/old/logs/best.pt")]
        pickle.dumps([os.scandir, os.path.islink, os.path.realpath])
        shutil.rmtree("data")
    """
    fill("data/train/a", 10)
    fill("data/train/b", 2100)
    fill("data/train/c", 20_000)
    write({"train.py": program, "runs/old/run.json": "", "runs/old/logs/best.pt": ""})
    sweep("--grid=n=1", "python", "train.py", "{n}")
    assert len(glob.glob("data/*/*/*")) == 22110


@pytest.mark.slow
def test_the_settings_that_past_experiments_recorded_are_not_code():
    names = "outputs/1/.hydra/config.yaml", "mlruns/0/meta.yaml", "loggers/wandb/__init__.py"
    write(dict.fromkeys(names, ""))
    sweep("--grid=n=1", "sh", "-c", f"cat {' '.join(names)} # {{n}}")
    (snapshot,) = Path("runs/s").glob("code-*/code")
    assert list(texts(snapshot)) == ["loggers/wandb/__init__.py"]


@pytest.mark.slow
def test_a_credential_is_read_in_place():
    secrets = "private/id_rsa", "private/.aws/config", "account.json", "private/account"
    write(dict.fromkeys(secrets, json.dumps({"client_secret": "a" * 30})))
    write({".gitignore": "private", "private/plain": ""})
    sweep("--grid=n=1", "sh", "-c", f"cat {' '.join(secrets)} && find . -type f >copies-{{n}}")
    copies = set(Path("runs/s/n=1/copies-1").read_text().split())
    assert "./private/plain" in copies
    assert not copies & {f"./{name}" for name in secrets}


@pytest.mark.slow
def test_a_run_that_failed_or_was_killed_goes_on_from_its_own_files(tmp_path):
    program = """
        import os, pathlib, sys, time
        path = pathlib.Path("checkpoints/step")
        path.write_text(step := str(int(path.read_text()) + 1))
        if step == "2":
            pathlib.Path(os.environ["SIGNS"], "runner").write_text(str(os.getppid()))
            time.sleep(90)
        sys.exit(step == "1")
    """
    write({"train.py": program, "checkpoints/step": "0"})
    words, step = ("--grid=n=1", "python", "train.py", "{n}"), Path("runs/s/n=1/checkpoints/step")
    sweep(*words, status=1)
    assert step.read_text() == "1"
    process, runner = start(*words), tmp_path / "runner"
    os.kill(int(wait_until(lambda: runner.exists() and runner.read_text())), signal.SIGKILL)
    process.communicate(timeout=240)
    assert step.read_text() == "2"
    sweep(*words)
    assert (step.read_text(), Path("checkpoints/step").read_text()) == ("3", "0")


@pytest.mark.slow
def test_a_redone_run_does_not_get_back_what_it_deleted():
    script = "test -e saves/10 && exec ls saves; rm -r saves; mkdir saves; touch saves/10; exit 1"
    write({"run.sh": script, "saves/900": ""})
    sweep("--grid=n=1", "sh", "run.sh", "{n}", status=1)
    assert sweep("--grid=n=1", "sh", "run.sh", "{n}") == "10\n"
    assert os.listdir("saves") == ["900"]


@pytest.mark.slow
def test_the_users_links_are_entered_only_to_keep_a_few_files_apart(project):
    write({"../scratch/results/model": "old"})
    fill("../scratch/images")
    for name, target in ("results", "scratch/results"), ("images", "scratch/images"), ("up", ""):
        os.symlink(project.parent / target, name)
    script = "echo {n} >results/model; test -L images -a -L up"
    sweep("--grid=n=1", "sh", "-c", script)
    assert Path("results/model").read_text() == "old"
    assert Path("runs/s/n=1/results/model").read_text() == "1\n"


@pytest.mark.slow
def test_a_redone_run_has_the_users_corrections_and_all_of_its_run_folder():
    script = """
        grep right settings.yaml && exec cmp step "$ROVING_RUN_DIR/step"
        echo "# tried" >>settings.yaml; echo "$1" | tee step "$ROVING_RUN_DIR/step"; exit 1
    """
    write({"run.sh": script, "settings.yaml": "wrong\n"})
    words = "--grid=n=1", "sh", "run.sh", "{n}"
    sweep(*words, status=1)
    write({"settings.yaml": "right\n"})
    sweep(*words)
    assert Path("runs/s/n=1/conflicts/settings.yaml").read_text() == "wrong\n# tried\n"


@pytest.mark.slow
def test_other_programs_find_all_of_the_data_and_write_none_of_the_projects():
    script = """
        frames=outputs/frames
        python -c pass --data unnamed
        test -L unnamed || exit 1
        find "$frames" inputs -type f | wc -l >count
        echo "$1" | tee "$frames/new" >model.bin
        for file in results/*; do echo "$1" >"$file"; done
    """
    fill("outputs/frames")
    fill("unnamed", 2100)
    write({"run.sh": script, "inputs/set.bin": "", "results/field": ""})
    make_large("model.bin", "results/field")
    os.truncate("inputs/set.bin", workspace.MOST_NAMED_BYTES + 1)
    sweep("--grid=n=1", "sh", "run.sh", "{n}")
    assert texts("runs/s/n=1", "logs/", "run.json", "metrics.jsonl", ".files.json") == {
        "count": f"{workspace.MOST_ENTRIES + 2}\n",
        "model.bin": "1\n",
        "outputs/frames/new": "1\n",
        "results/field": "1\n",
    }
    assert {*map(os.path.getsize, ("model.bin", "results/field"))} == {workspace.MOST_BYTES + 1}
    assert not os.path.exists("outputs/frames/new")


@pytest.mark.slow
def test_a_run_that_writes_through_a_link_fails_and_one_that_does_not_is_only_warned(project):
    make_large("model1.bin", "model2.bin")
    write({"run.sh": 'test $1 = 2 && cd "$2"; echo >"$(printf model%s.bin $1)"'})
    process = start("--parallel=1", "--grid=n=1,2", "sh", "run.sh", "{n}", str(project))
    said = "".join(process.communicate(timeout=240))
    assert "(n=1) failed with status 1. This run wrote to model1.bin in" in said
    assert "(n=2) finished" in said
    assert "Warning: model2.bin has changed in" in said


@pytest.mark.slow
def test_a_script_above_the_working_folder_is_frozen_too(project):
    write({".git/HEAD": "", "common/setup.sh": "WORD=old", "common/other": "kept"})
    edit = f'echo WORD=new >"{project}/common/setup.sh"'
    script = f". ../common/setup.sh; echo $WORD $(cat ../common/other) >../common/$1; {edit}"
    write({"jobs/run.sh": script})
    os.chdir("jobs")
    sweep("--parallel=1", "--grid=n=1,2", "sh", "run.sh", "{n}")
    assert texts("../common") == {
        "setup.sh": "WORD=new\n",
        "other": "kept",
        **dict.fromkeys("12", "old kept\n"),
    }
    assert not [*Path("runs").rglob("conflicts")]


def test_with_no_ship_the_runs_share_the_users_folder():
    sweep("--no-ship", "--grid=n=1,2", "sh", "-c", "echo {n} >>all")
    assert sorted(Path("all").read_text().split()) == ["1", "2"]
