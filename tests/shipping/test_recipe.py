import fcntl
import json
import subprocess
import sys
import tomllib
from importlib import metadata

import pytest

from roving._bundle import recipe as context
from roving._bundle.recipe import for_project
from roving._config import Settings
from roving._errors import UsageError

pytestmark = pytest.mark.pure

LIST = "project/roving-requirements.txt"


def needs(recipe):
    return " ".join(json.loads(recipe.files["plan.json"])["needs"])


@pytest.fixture
def recipe(tmp_path):
    def write_and_plan(files, extras=(), encoding="utf-8", **settings):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(text, encoding, newline="")
        return for_project(str(tmp_path), Settings(**settings), extras, "")

    return write_and_plan


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_requirements_as_people_save_them_make_the_same_image(recipe, encoding):
    clean = recipe({"requirements.txt": "six\nattrs>=20\n"})
    messy = {"requirements.txt": "six  # old\r\n\r\n-r more/b.txt\r\n", "more/b.txt": "attrs>=20"}
    assert recipe(messy, encoding=encoding).digest == clean.digest
    assert recipe({"more/b.txt": "attrs>=21"}).digest != clean.digest


@pytest.mark.parametrize(
    "line", ["roving[rl]", "Roving [rl] >= 0.1", "roving[rl] @ git+https://example.org/r.git"]
)
def test_roving_is_never_installed_but_its_extras_are(recipe, line):
    made = recipe({"pyproject.toml": f'[project]\ndependencies = ["{line}", "roving-tools"]'})
    assert made.files[LIST] == b"roving-tools"
    assert "gymnasium" in needs(made)
    assert "roving" not in needs(made).lower()


def test_the_project_itself_stands_for_its_dependencies(recipe):
    project = '[project]\ndependencies = ["six"]\noptional-dependencies = {dev = ["attrs"]}'
    made = recipe({"requirements.txt": "-e .[dev]\n", "pyproject.toml": project})
    assert made.files[LIST] == b"six\nattrs"


def test_training_with_no_requirements_gets_this_machines_versions(recipe):
    assert f"numpy=={metadata.version('numpy')}" in needs(recipe({}, extras=["rl"]))
    assert "pettingzoo" not in needs(recipe({}, extras=["rl"]))
    assert f"mpe2=={metadata.version('mpe2')}" in needs(recipe({}, extras=["rl", "pettingzoo"]))
    assert "numpy==" not in needs(recipe({"requirements.txt": "numpy<3"}, extras=["rl"]))


@pytest.mark.parametrize(("has", "is_added"), [("six==1", True), ("jax-cuda13-plugin==1", False)])
def test_a_dockerfile_gets_cuda_unless_its_jax_has_a_gpu(recipe, tmp_path, has, is_added):
    made = recipe({"Dockerfile": "FROM python"}, extras=["learn", "cuda"])
    step = made.dockerfile.partition("RUN ")[2].replace("/tmp/", f"{tmp_path}/")
    python3 = f'python3() {{ case $3 in list) echo {has};; install) printf "%s\\n" "$@";; esac; }}'
    installed = subprocess.check_output(["sh", "-c", f"{python3}; {step}"], text=True).split("\n")
    assert "optax>=0.2.4" in installed
    assert ("jax[cuda12]>=0.6" in installed) == is_added


def test_a_dockerfile_depends_on_code_only_if_that_is_not_shipped(recipe):
    files = {"Dockerfile": "FROM x\nCOPY setup.sh *.py /\nCOPY . /app", "a.py": "", "setup.sh": ""}
    first, unshipped = recipe(files).digest, recipe({}, ship=False).digest
    assert recipe({"a.py": "edited", "lib/b.yaml": "new"}).digest == first
    assert recipe({}, ship=False).digest != unshipped
    assert recipe({"setup.sh": "edited"}).digest != first


def test_a_dockerfile_depends_on_the_code_that_it_runs(recipe):
    text = "FROM x\nCOPY . /app\nRUN python /app/tools/get.py\nCMD python train.py"
    first = recipe({"Dockerfile": text, "tools/get.py": "", "train.py": ""}).digest
    assert recipe({"train.py": "edited"}).digest == first
    assert recipe({"tools/get.py": "edited"}).digest != first


def test_a_dockerfile_depends_on_the_data_in_a_folder_that_it_copies(recipe):
    first = recipe({"Dockerfile": "FROM x\nCOPY maps/ /opt/maps", "maps/a.json": "1"}).digest
    assert recipe({"maps/load.py": "new", "notes.md": "new"}).digest == first
    assert recipe({"maps/a.json": "2"}).digest != first


def test_the_program_keeps_its_lock_on_a_file_that_a_dockerfile_copies(recipe, tmp_path):
    recipe({"Dockerfile": "FROM x\nCOPY maps/ /opt/maps", "maps/a.json": "1"})
    take = "from fcntl import *; lockf(open('maps/a.json', 'a'), LOCK_EX | LOCK_NB)"
    with open(tmp_path / "maps/a.json", "a") as holder:
        fcntl.lockf(holder, fcntl.LOCK_EX)
        recipe({})
        other = subprocess.run([sys.executable, "-c", take], cwd=tmp_path, capture_output=True)
    assert b"BlockingIOError" in other.stderr


@pytest.mark.parametrize(
    ("address", "is_secret"),
    [
        ("https://index.example.org/q7Lk2Xw9Rt4Bn6Zp/team/simple/", True),
        ("https://index.example.org/t/me-0a1b2c3d-aaaa-bbbb-cccc/channel", True),
        ("https://index.example.org/whl/cu124/nvidia-cuda-runtime-cu12/", False),
        (f"https://index.example.org/packages/ab/cd/{'0a1' * 20}/", False),
    ],
)
def test_a_token_in_a_path_is_copied_into_no_layer(recipe, address, is_secret):
    made = recipe({"requirements.txt": f"--extra-index-url {address}\nsix"})
    assert ("COPY" not in made.dockerfile) == is_secret
    assert address not in made.dockerfile


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"requirements.txt": "-e ../sibling"}, "no such file or folder"),
        ({"pyproject.toml": "[tool.poetry]", "poetry.lock": ""}, "lists no packages"),
        ({"pylock.toml": "[[packages]]"}, "pylock.toml is not laid out"),
        ({"environment.yml": "dependencies: numpy"}, "must be a list"),
        ({"pyproject.toml": '[project]\ndependencies = "numpy"'}, "must be a list of text"),
        ({"requirements.txt": "-f ./wheels"}, "no such folder"),
        ({"requirements.txt": "roving[rll]"}, "Did you mean 'rl'"),
    ],
)
def test_what_cannot_be_honoured_is_refused(recipe, files, message):
    with pytest.raises(UsageError, match=message):
        recipe(files)


def test_a_local_wheel_keeps_its_extras_and_marker(recipe):
    made = recipe({"requirements.txt": "w/a.whl[x]; os_name == 'posix'", "w/a.whl": "wheel"})
    assert made.files[LIST] == b"./w/a.whl[x] ; os_name == 'posix'"
    assert made.files["project/w/a.whl"] == b"wheel"


def test_white_space_in_a_dockerfile_neither_builds_nor_hides_an_input(recipe):
    first = recipe({"Dockerfile": "FROM x\nCOPY a \\\n b /\n", "a": "", "b": ""}).digest
    assert recipe({"Dockerfile": "FROM x\nCOPY a \\ \n b /"}).digest == first
    assert recipe({"b": "edited"}).digest != first


def test_a_dockerfile_sees_no_secret_and_is_not_asked_for_roving(
    recipe, tmp_path_factory, tmp_path
):
    project = '[project]\nname = "p"\ndependencies = [\n  "roving[docker]",\n  "attrs",\n]\n'
    files = {"requirements.txt": "attrs\nroving[rl]\nroving-tools\n", "pyproject.toml": project}
    files["Dockerfile"] = "FROM x\nCOPY *.whl .env /"
    made = recipe({**files, ".env": "", ".gitignore": "*.whl", "a.whl": ""})
    context.fill(copy := tmp_path_factory.mktemp("context"), str(tmp_path), made.context)
    assert ((copy / ".env").exists(), (copy / "a.whl").exists()) == (False, True)
    assert (copy / "requirements.txt").read_text().split() == ["attrs", "roving-tools"]
    assert tomllib.loads((copy / "pyproject.toml").read_text())["project"]["dependencies"] == [
        "attrs"
    ]
    assert all(package in made.dockerfile for package in ("gymnasium", "docker>="))
    assert (tmp_path / "requirements.txt").read_text() == files["requirements.txt"]
