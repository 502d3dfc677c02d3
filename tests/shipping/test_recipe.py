from importlib import metadata

import pytest

from roving._errors import UsageError
from roving._settings import Settings
from roving._shipping.recipe import for_project

pytestmark = pytest.mark.no_workers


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
    assert made.files["requirements.txt"] == b"roving-tools"
    assert "gymnasium" in made.dockerfile
    assert "roving" not in made.dockerfile.lower()


def test_the_project_itself_stands_for_its_dependencies(recipe):
    project = '[project]\ndependencies = ["six"]\noptional-dependencies = {dev = ["attrs"]}'
    made = recipe({"requirements.txt": "-e .[dev]\n", "pyproject.toml": project})
    assert made.files["requirements.txt"] == b"six\nattrs"
    with pytest.raises(UsageError, match="Name a wheel of it"):
        recipe({"requirements.txt": "-e ../sibling\n"})


def test_training_with_no_requirements_gets_this_machines_versions(recipe):
    assert f"numpy=={metadata.version('numpy')}" in recipe({}, extras=["rl"]).dockerfile
    assert "numpy==" not in recipe({"requirements.txt": "numpy<3"}, extras=["rl"]).dockerfile


def test_a_dockerfile_depends_on_code_only_if_that_is_not_shipped(recipe):
    files = {"Dockerfile": "FROM x\nCOPY setup.sh *.py /\nCOPY . /app", "a.py": "", "setup.sh": ""}
    first, unshipped = recipe(files).digest, recipe({}, ship=False).digest
    assert recipe({"a.py": "edited", "lib/b.yaml": "new"}).digest == first
    assert recipe({}, ship=False).digest != unshipped
    assert recipe({"setup.sh": "edited"}).digest != first
