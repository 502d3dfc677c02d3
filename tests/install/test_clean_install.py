"""Roving as a newcomer gets it: in a clean venv outside the checkout, with no extras."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

pytestmark = pytest.mark.timeout(600)
PROJECT = Path(__file__).parents[2]
MOST_MEGABYTES = 60


def run(*command, status=0, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


def megabytes(folder):
    return sum(path.lstat().st_size for path in folder.rglob("*")) / 1e6


def pip(*words):
    run(sys.executable, "-m", "pip", "--quiet", *words)


@pytest.fixture
def home():
    """Not pytest's folder, which only its owner can enter."""
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o777)
        yield Path(folder)


def wheel(home):
    pip("wheel", "--no-deps", "--wheel-dir", home, PROJECT)
    return next(home.glob("*.whl"))


def git_url(home):
    """A repository of its own, so that what is not yet committed is tested too."""
    shutil.copytree(PROJECT / "src", (repository := home / "repository") / "src")
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(PROJECT / name, repository)
    for words in ("init", "add .", "-c user.name=test -c user.email= commit --message=Test"):
        run("git", *words.split(), cwd=repository)
    return f"git+{repository.as_uri()}"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_the_readme_works_with_the_base_install(source, home):
    # Root's own Python may be in a home that no one else can read.
    drops_root = os.geteuid() == 0 and source is git_url
    python = "/usr/bin/python3" if drops_root else sys.executable
    run(python, "-m", "venv", "--without-pip", venv := home / "venv")
    pip("--python", venv / "bin/python", "install", source(home))
    assert megabytes(venv) < MOST_MEGABYTES

    def newcomer(*command, status=0):
        variables = {"HOME": str(home), "PATH": f"{venv}/bin:/usr/bin:/bin"}
        user = {"user": "nobody", "extra_groups": []} if drops_root else {}
        return run(*command, status=status, cwd=home, env=variables, **user)

    example = re.search(r"```python\n(.*?)```", (PROJECT / "README.md").read_text(), re.S)[1]
    (home / "script.py").write_text(example.replace("Pool(64)", "Pool(4)"))
    assert newcomer("python", "script.py").endswith(", 998001]\n")
    assert "998001]" in newcomer("roving", "run", "--name", "first", "--", "python", "script.py")
    assert "998001]" in newcomer("roving", "logs", "first")
    assert "[worker-1] 1" in newcomer("roving", "run", "--replicas", "2", "printenv", "RANK")
    for extra, words in {"rl": "train ars Hopper-v5", "web": "dashboard"}.items():
        said = newcomer("roving", *words.split(), status=1)
        assert f"[{extra}]" in said
        assert "Traceback" not in said
