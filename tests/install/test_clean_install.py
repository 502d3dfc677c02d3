"""Roving as a newcomer gets it: no extras, no privileges, and a venv outside the checkout."""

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
NEED_EXTRAS = {"rl": "train ars Hopper-v5", "web": "dashboard", "mirror": "run --mirror copy true"}
# What pip may need to reach its index.
FOR_PIP = re.compile(r"PIP_\w+|SSL_CERT_\w+|\w+_CA_BUNDLE|\w+_proxy", re.I)


class Newcomer:
    """Has this Python, an empty home and a new venv. In root's place, it is `nobody`."""

    def __init__(self, home):
        self.home = home
        self.venv = home / "venv"
        self._user = {"user": "nobody", "extra_groups": []} if os.geteuid() == 0 else {}
        self._variables = {key: os.environ[key] for key in os.environ if FOR_PIP.fullmatch(key)}
        self._variables |= {"HOME": str(home), "PATH": f"{self.venv}/bin:/usr/bin:/bin"}
        python = Path(sys.executable).resolve()
        if self._user:
            shutil.chown(home, "nobody")
            python = self._within_reach(python)
        self.run(python, "-m", "venv", self.venv)

    def run(self, *command, status=0):
        options = {"cwd": self.home, "env": self._variables, **self._user}
        done = subprocess.run(command, capture_output=True, text=True, **options)
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout + done.stderr

    def megabytes(self):
        return sum(path.lstat().st_size for path in self.venv.rglob("*")) / 1e6

    def _within_reach(self, python):
        """Root's Python may be in a home that no one else can enter, as pyenv's is."""
        if all(folder.stat().st_mode & 1 for folder in python.parents):
            return python
        unused = shutil.ignore_patterns("site-packages", "test", "*.a", "*.opt-?.pyc")
        copy = shutil.copytree(python.parents[1], self.home / "python", True, unused)
        self._variables["LD_LIBRARY_PATH"] = str(copy / "lib")
        return copy / "bin" / python.name


@pytest.fixture
def newcomer():
    # Not pytest's folder, which only its owner can enter.
    with tempfile.TemporaryDirectory() as folder:
        yield Newcomer(Path(folder))


def wheel(newcomer):
    build = "pip", "wheel", "--quiet", "--no-deps", "--wheel-dir", newcomer.home, PROJECT
    subprocess.run([sys.executable, "-m", *build], check=True)
    return next(newcomer.home.glob("*.whl"))


def git_url(newcomer):
    """A repository of its own, so that what is not yet committed is tested too."""
    newcomer.run("git", "init", repository := newcomer.home / "repository")
    shutil.copytree(PROJECT / "src", repository / "src")
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(PROJECT / name, repository)
    for words in ("add .", "-c user.name=test -c user.email= commit --message=Test"):
        newcomer.run("git", "-C", repository, *words.split())
    return f"roving @ git+file://localhost{repository}"  # Older pips insist on a host.


@pytest.mark.parametrize("source", [wheel, git_url])
def test_the_readme_works_with_the_base_install(source, newcomer):
    run, empty = newcomer.run, newcomer.megabytes()
    run("pip", "install", source(newcomer))
    assert newcomer.megabytes() - empty < MOST_MEGABYTES

    example = re.search(r"```python\n(.*?)```", (PROJECT / "README.md").read_text(), re.S)[1]
    (newcomer.home / "script.py").write_text(example.replace("Pool(64)", "Pool(4)"))
    assert run("python", "script.py").endswith(", 998001]\n")
    assert "998001]" in run("roving", "run", "--name", "first", "--", "python", "script.py")
    assert "998001]" in run("roving", "logs", "first")
    assert "[worker-1] 1" in run("roving", "run", "--replicas", "2", "printenv", "RANK")
    for extra, words in NEED_EXTRAS.items():
        said = run("roving", *words.split(), status=1)
        assert f"[{extra}]" in said
        assert "Traceback" not in said
