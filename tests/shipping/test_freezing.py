"""Code is as it was at submission, wherever it is and however it is started. Data is not."""

import contextlib
import json
import os
import shutil
import site
import sqlite3
import subprocess
import sys
import sysconfig
import tempfile
import textwrap
import venv
from pathlib import Path

import pytest

import roving

PROJECT = {
    ".git/HEAD": "",
    ".gitignore": "data\n",
    "pyproject.toml": "",
    "assets/fact.txt": "old",
    "src/pkg/__init__.py": "",
    "src/pkg/__main__.py": "from pkg.cli import main\nmain()",
    "src/pkg/late.py": "WORD = 'old'",
    "src/pkg/cli.py": """
        import json, os, pathlib, pkgutil
        def main(*words):
            import flat, pkg.late
            fact = pathlib.Path(__file__).parents[2] / "assets/fact.txt"
            code = ["old", pkg.late.WORD, flat.WORD, open("config.yaml").read(), *words]
            assert len(list(pkgutil.iter_modules(pkg.__path__))) == 3
            print(json.dumps([sorted(set(code)), fact.read_text(), os.getcwd()]))
    """,
    "../library/flat/__init__.py": "WORD = 'old'",
    "jobs/config.yaml": "old",
    "jobs/secrets.yaml": "",
    "jobs/id_rsa": "",
    "jobs/helper.py": "WORD = 'old'",
    "jobs/train.py": """
        import inspect, os, sys, helper, pkg.cli
        assert os.path.samefile(os.path.dirname(__file__), ".")
        assert (__spec__ is None) == ("-m" not in sys.orig_argv)
        assert __name__ == "__main__" and os.path.samefile(sys.path[0], ".")
        assert "'old'" in inspect.getsource(helper)
        pkg.cli.main("old", helper.WORD, *sys.argv[1:])
    """,
    "jobs/run.sh": """
        set -eu
        cd "$(dirname "${BASH_SOURCE[0]}")"
        . "$VENV/bin/activate"
        export PYTHONPATH=.
        bash inner.sh old "$@"
    """,
    "jobs/inner.sh": '. "$VENV/bin/activate"\nPYTHONPATH=. python train.py old "$@"',
    "jobs/plain.sh": "PYTHONPATH=. python train.py old",
}
COMMANDS = [
    "python train.py",
    "python -m train",
    "python -m pkg",
    "tool",
    "bash run.sh old",
    "sh plain.sh",
]
# As setuptools installs a project whose packages are not in src/.
FINDER = """
    import importlib.util, sys
    class Finder:
        def find_spec(self, name, path=None, target=None):
            if name == "flat":
                return importlib.util.spec_from_file_location(name, {!r})
    sys.meta_path.append(Finder())
"""
# Stands for `sbatch`: the job is left for the test to start.
SBATCH = '#!/bin/sh\ncat >"$ROVING_HOME.job"\necho 7\n'


def write(folder, files):
    for name, text in files.items():
        (path := Path(os.path.normpath(folder / name))).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))
        if text.startswith("#!"):
            path.chmod(0o755)


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A project and a library that are installed editable. The user is in a subfolder."""
    write(folder := tmp_path / "my 'project'", PROJECT)
    venv.create(tmp_path / "venv", symlinks=True)
    python, library = tmp_path / "venv/bin/python", tmp_path / "library"
    lent = [str(Path(roving.__file__).parents[1]), *filter(os.path.isdir, sys.path)]
    lent = [lent[0], *(each for each in lent if each.endswith("site-packages"))]

    def record(origin):
        return json.dumps({"url": origin.as_uri(), "dir_info": {"editable": True}})

    installed = {
        "lent.pth": "\n".join(lent),
        "pkg.pth": str(folder / "src"),
        "pkg-1.dist-info/direct_url.json": record(folder),
        "pkg-1.dist-info/entry_points.txt": "[console_scripts]\ntool = pkg.cli:main\n",
        "flat.pth": "import flat_finder",
        "flat_finder.py": FINDER.format(str(library / "flat/__init__.py")),
        "flat-1.dist-info/direct_url.json": record(library),
    }
    write(Path(site.getsitepackages([str(tmp_path / "venv")])[0]), installed)
    tool = f"#!{python}\nfrom pkg.cli import main\nmain()"
    quiet = dict.fromkeys(("squeue", "scancel", "sacct"), "#!/bin/sh\n")
    write(python.parent, {"tool": tool, "sbatch": SBATCH, **quiet})
    write(python.parent, {"scontrol": "#!/bin/sh\necho 'MaxArraySize = 1001'"})
    monkeypatch.setenv("VENV", str(tmp_path / "venv"))
    monkeypatch.setenv("PATH", f"{python.parent}:{os.environ['PATH']}")
    monkeypatch.setenv("ROVING_HOME", str(tmp_path / "home"))
    monkeypatch.chdir(folder / "jobs")
    return folder


def run(*words, **options):
    done = subprocess.run(words, capture_output=True, text=True, timeout=90, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def edit(project):
    """Edit every file, delete a module, and add another."""
    for name, text in PROJECT.items():
        if not name.endswith("secrets.yaml"):
            write(project, {name: text.replace("old", "new")})
    (project / "src/pkg/late.py").rename(project / "src/pkg/renamed.py")
    (project / "src/pkg/renamed.py").touch()


def submit(name, *words):
    """Queue a run on a Slurm that starts nothing, and return its batch script."""
    said = run("python", "-m", "roving", "run", "--on=slurm", "--detach", "--name", name, *words)
    assert "id_rsa (may hold secrets)" in said.stderr
    return Path(f"{os.environ['ROVING_HOME']}.job").read_text()


def output_of(name, script):
    subprocess.run(["bash", "-c", script], timeout=90)
    return Path(f"runs/{name}/logs/output-000001.log").read_text()


@pytest.mark.slow
def test_a_queued_job_has_frozen_code_and_works_in_the_users_folder(project):
    scripts = {f"r{n}": submit(f"r{n}", *words.split()) for n, words in enumerate(COMMANDS)}
    function = "import roving, pkg.cli; roving.submit(pkg.cli.main, on='slurm', name='f')"
    run("python", "-c", function)
    scripts["f"] = Path(f"{os.environ['ROVING_HOME']}.job").read_text()
    edit(project)
    before = sorted(os.listdir())
    for name, script in scripts.items():
        assert output_of(name, script) == json.dumps([["old"], "new", os.getcwd()]) + "\n", name
    assert {*os.listdir()} - {"__pycache__"} == {*before}
    names = {path.name for path in Path("runs").rglob("*")}
    assert names.isdisjoint({"id_rsa", "secrets.yaml", "fact.txt"})
    for name in ("lib", "code/train.py", "project/src/pkg/cli.py"):
        copies = [path.stat().st_ino for path in Path("runs").glob(f"*/code-*/{name}")]
        assert (len(copies), len(set(copies))) == (len(scripts), 1)


def test_a_job_reads_the_settings_that_it_writes_itself(project):
    script = submit("r", "sh", "-c", "printf own >config.yaml; python train.py")
    edit(project)
    assert json.loads(output_of("r", script))[0] == ["old", "own"]


@pytest.mark.slow
def test_a_job_imports_the_modules_that_it_writes_itself(project):
    generate = """
        import os, pathlib, pickle
        assert pickle.loads(pickle.dumps([open, os.replace])) == [open, os.replace]
        pathlib.Path("helper.py").write_text("WORD = 'written'")
        pathlib.Path("next").write_text("WORD = 'renamed'")
        os.replace("next", "../../library/flat/__init__.py")
        import helper
        assert helper.WORD == "written"
    """
    write(project, {"jobs/generate.py": generate})
    script = submit("r", "sh", "-c", "python generate.py && python -m pkg")
    edit(project)
    assert json.loads(output_of("r", script))[0] == ["old", "renamed"]


@pytest.mark.slow
@pytest.mark.parametrize("edited", ["word_pb2.py", "word.proto"])
def test_a_job_imports_what_it_generates_from_the_sources_that_were_submitted(project, edited):
    header = "# -*- coding: utf-8 -*-\n# Generated by the protocol buffer compiler.  DO NOT EDIT!\n"
    write(project.parent / "venv/bin", {"protoc": "#!/bin/sh\ncat header $1 >word_pb2.py"})
    files = {
        "header": header,
        "word.proto": "WORD = 'generated'",
        "word_pb2.py": f"{header}WORD = 'stale'",
        "show.py": "import word_pb2, helper; print(word_pb2.WORD, helper.WORD)",
    }
    write(Path(), files)
    script = "python show.py; protoc word.proto; python show.py"
    queued = submit("r", "sh", "-c", script)
    write(Path(), {edited: f"{header}WORD = 'edited'", "helper.py": "WORD = 'new'"})
    os.utime("helper.py", (2**31, 2**31))  # As if it were edited while the job runs.
    assert output_of("r", queued).splitlines()[-2:] == ["stale old", "generated old"]


@pytest.mark.slow
def test_a_local_sweeps_waiting_runs_have_frozen_code_and_keep_their_files(project, tmp_path):
    saves = "import pathlib\npathlib.Path(__file__).with_name('made').write_text('')"
    write(project, {"src/pkg/__init__.py": saves, "config.yaml": "old"})
    (project / "edit.py").write_text(
        "import glob\n"
        f"for name in glob.glob({str(tmp_path / '[lm]*/**/*.py')!r}, recursive=True):\n"
        "    if '/runs/' not in name:\n"
        "        text = open(name).read()\n"
        "        open(name, 'w').write(text.replace('old', 'new'))"
    )
    words = "sweep", "--name=s", "--parallel=1", "--grid=do=python edit.py,tool", "sh", "-c", "{do}"
    run("python", "-m", "roving", *words, cwd=project)
    assert "'new'" in (project / "src/pkg/late.py").read_text()
    folder = project / "runs/s/do=tool"
    assert json.loads((folder / "logs/output-000001.log").read_text())[0] == ["old"]
    assert [*project.rglob("made")] == [folder / "src/pkg/made"]


def test_a_bundle_from_a_subfolder_has_the_projects_packages(project, tmp_path):
    write(project, {"common/tools.py": "", "jobs/up.py": "import sys\nsys.path.append('..')"})
    write(project, {"jobs/down.py": "import common.tools", "assets/.env": "", "data/big": ""})
    program = """if True:
        import io, sys, tarfile
        from roving._config import Settings
        from roving._bundle.bundle import Bundle
        bundle = Bundle.make(Settings(), b"")
        tarfile.open(fileobj=io.BytesIO(bundle.data)).extractall(sys.argv[1])
        print(*(f"{sys.argv[1]}/{each}" for each in bundle.search_path), sep=":", end="")
    """
    search_path = run("python", "-c", program, job := tmp_path / "job").stdout
    for folder in (project, tmp_path / "library"):
        shutil.rmtree(folder)
    os.chdir(job / "code")
    for words in (["train.py"], ["-m", "pkg"], [job / "bin/tool"]):
        said = run(sys.executable, *words, env={"PYTHONPATH": search_path}).stdout
        assert json.loads(said) == [["old"], "old", str(job / "code")]
    run(sys.executable, "down.py", env={"PYTHONPATH": search_path})
    assert {path.name for path in job.rglob("*")}.isdisjoint({".env", "id_rsa", "big"})


def test_a_replica_has_the_settings_that_were_edited_after_its_controller_started(project):
    controller = """if True:
        import os, subprocess
        from roving._runner.replica_agent import Command
        subprocess.run(["sh", "-c", "echo edited >config.yaml"])
        print(Command(["python", "train.py"], dict(os.environ)).process.stdout.read().decode())
    """
    assert json.loads(output_of("r", submit("r", "python", "-c", controller)))[0] == ["old"]


C_PROGRAM = '#include <stdio.h>\nint main(void) { puts("old"); }\n'
OUTSIDE_PYTHON = {
    "source": "echo $(. ./words.sh; echo $WORD)",
    "nested": "sh say.sh",
    "settings": "FILE=config.yaml; python -c pass; cat $FILE; echo",
    "isolated": "python -I say.py",
    "started": "python starts.py",
    "compiled": "./program",
    "built": "make --silent built && ./built",
    "login": "bash -c 'source words.sh && python -c pass && echo $WORD'",
    "wildcard": "python -c pass; cat conf*.yaml; echo",
}


# The kinds differ only in how the edit is detected, so `make test` runs three of them.
QUICK = "source", "settings", "started"


@pytest.mark.parametrize(
    "kind", [k if k in QUICK else pytest.param(k, marks=pytest.mark.long) for k in OUTSIDE_PYTHON]
)
def test_no_edit_reaches_a_queued_job_through_another_program(project, kind):
    script = f"({OUTSIDE_PYTHON[kind]}) >made/word; echo more >>history; echo new >a; mv a model"
    files = {
        "job.sh": f"mkdir made; {script}",
        "words.sh": "WORD=old",
        "say.sh": "echo old",
        "say.py": "print('old')",
        "starts.py": "import subprocess\nsubprocess.run(\n    ['sh', 'say.sh'],\n)",
        "program.c": C_PROGRAM,
        "built.c": C_PROGRAM,
    }
    write(Path(), {**files, "history": "begun\n", "model": ""})
    run("make", "program")
    queued = submit("r", "sh", "job.sh")
    edit(project)
    write(Path(), {name: text.replace("old", "new") for name, text in files.items()})
    run("make", "--always-make", "program")
    assert "was edited while this run waited" in output_of("r", queued)
    results = [Path(name).read_text() for name in ("made/word", "history", "model", "say.sh")]
    assert results == ["old\n", "begun\nmore\n", "new\n", "echo new"]
    assert {".work", "conflicts"}.isdisjoint(os.listdir("runs/r"))


@pytest.mark.long
def test_a_job_that_cannot_be_handed_an_edited_script_works_in_place(project):
    program = '"""See say.sh."""\nimport subprocess\nprint("old")'
    write(Path(), {"say.sh": "echo old", "main.py": program})
    queued = submit("r", "python", "main.py")
    write(Path(), {"say.sh": "echo new"})
    assert output_of("r", queued) == "old\n"


@pytest.mark.parametrize("is_on_another_disk", [pytest.param(False, marks=pytest.mark.long), True])
def test_a_job_in_a_copy_leaves_the_files_that_it_would_have_in_place(project, is_on_another_disk):
    script = """
        . ./words.sh
        mv outputs outputs.bak; mkdir outputs .cache; echo new >outputs/model
        gzip table; gunzip -c table.gz >unpacked
        echo 1 >last; mv last previous; echo 2 >last
        echo kept | tee .cache/features scores.tmp elsewhere/file
        test -e "$1/file" && python -c 'import sqlite3
        (base := sqlite3.connect("study.db")).execute("insert into t values (1)"); base.commit()
        open("count", "w").write(str(len(__import__("glob").glob("'"$2"'/study.db-*"))))'
    """
    (elsewhere := project.parent / "elsewhere").mkdir()
    os.symlink(elsewhere, "elsewhere")
    os.symlink(os.getcwd(), here := project.parent / "here")
    write(Path(), {"job.sh": script, "words.sh": "", "outputs/model": "old\n", "last": "0\n"})
    write(Path(), {"table": "rows"})
    with contextlib.closing(sqlite3.connect("study.db")) as base:
        base.executescript("pragma journal_mode=wal; create table t(x)")
    with tempfile.TemporaryDirectory(dir="/dev/shm" if is_on_another_disk else project) as runs:
        os.symlink(runs, "runs")
        queued = submit("r", "sh", "job.sh", str(elsewhere), str(here))
        write(Path(), {"words.sh": "WORD=new"})
        assert "was edited while this run waited" in output_of("r", queued)
    expected = {"outputs.bak/model": "old", "outputs/model": "new", "previous": "1", "last": "2"}
    expected |= {".cache/features": "kept", "scores.tmp": "kept", "count": "2", "unpacked": "rows"}
    assert {name: Path(name).read_text().strip() for name in expected} == expected


@pytest.mark.long
def test_neither_the_job_nor_the_user_takes_the_others_build_for_their_own(project):
    write(Path(), {"sim.c": C_PROGRAM, "Makefile": "sim: sim.o", ".gitignore": "sim\n*.o"})
    queued = submit("r", "sh", "-c", "make --silent && ./sim")
    write(Path(), {"sim.c": C_PROGRAM.replace("old", "new")})
    run("make")
    assert output_of("r", queued).endswith("\nold\n")
    assert run("sh", "-c", "make --silent && ./sim").stdout == "new\n"


def test_a_job_in_a_copy_overwrites_no_edit(project):
    write(Path(), {"words.sh": "WORD=old"})
    queued = submit("r", "sh", "-c", ". ./words.sh; echo $WORD >words.sh")
    write(Path(), {"words.sh": "WORD=new"})
    output_of("r", queued)
    assert Path("words.sh").read_text() == "WORD=new"
    assert Path("runs/r/conflicts/words.sh").read_text() == "old\n"


EXTENSION = """
    #include <Python.h>
    static PyModuleDef module = {PyModuleDef_HEAD_INIT, "fast", "old"};
    PyMODINIT_FUNC PyInit_fast(void) { return PyModule_Create(&module); }
"""


@pytest.mark.parametrize(
    ("source", "options", "command"),
    [
        pytest.param(C_PROGRAM, ["-oprogram"], ["./program"], marks=pytest.mark.long),
        (
            EXTENSION,
            ["-ofast.so", "-shared", "-fPIC", f"-I{sysconfig.get_path('include')}"],
            ["python", "-c", "import fast; print(fast.__doc__)"],
        ),
    ],
    ids=["program", "extension"],
)
def test_what_was_compiled_again_runs_as_it_was_submitted(project, source, options, command):
    def build(word):
        run("cc", *options, "-xc", "-", input=source.replace("old", word))

    build("old")
    queued = submit("r", *command)
    build("new")
    assert output_of("r", queued) == "old\n"


@pytest.mark.long
def test_the_files_of_a_job_in_a_copy_come_home_though_its_job_runner_was_killed(project):
    write(Path(), {"words.sh": "WORD=old"})
    queued = submit("r", "sh", "-c", ". ./words.sh; echo $WORD >model; kill -KILL $PPID")
    write(Path(), {"words.sh": "WORD=new"})
    output_of("r", queued)
    assert not os.path.exists("model")
    run("python", "-m", "roving", "ls")
    assert Path("model").read_text() == "old\n"
