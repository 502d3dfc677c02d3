"""Each form of project in a real image, in a pod that has no registry, and on an SSH host."""

import os

import engines
import projects
import pytest
from engines import BASE_IMAGE, CONTAINERS, IS_HOSTS_LAB
from made_up import index, make_wheel

pytestmark = pytest.mark.lab

PLACES = ["ssh"] if IS_HOSTS_LAB else CONTAINERS
FORMS = "poetry.lock", "pylock.toml", "uv.lock", "setup.py", "setup.cfg", "environment.yml"
SHOW = """
import importlib, importlib.util, msgspec
names = "arrays", "plots", "sibling", "solver", "study"
print({n: importlib.import_module(n).MARK for n in names if importlib.util.find_spec(n)})
"""


@pytest.fixture
def address(tmp_path):
    projects.stock(tmp_path / "index")
    place = ("login", 0) if IS_HOSTS_LAB else (os.environ["LAB_CLIENT_IP"], 8098)
    with index(tmp_path / "index", *place) as address:
        yield address


@pytest.fixture
def run(backend, user, tmp_path):
    """Run a command where pip asks an index, as the lab's own does not: the wheelhouse."""

    def run(*command, steps=()):
        if backend == "ssh":
            ask = 'unset PIP_NO_INDEX; export PIP_INDEX_URL="file://$PIP_FIND_LINKS"'
            (python := tmp_path / "python").write_text(f'#!/bin/sh\n{ask}\nexec python3 "$@"')
            python.chmod(0o755)
            hosts = "--option", "hosts=node2", "--option", f"python={python}"
            return user("run", "--on", "ssh", *hosts, "--up", "--down", *command).stdout
        ask = "RUN sed -i -E '/^no-index/d; s/^find-links(.*)/&\\nindex-url\\1/' /etc/pip.conf"
        image = f"{engines.REGISTRY}/roving-test-base:{os.urandom(4).hex()}"
        recipe = "\n".join([f"FROM {BASE_IMAGE}", ask, *steps])
        engines.command("docker", "build", "--tag", image, "-", input=recipe)
        engines.command("docker", "push", image)
        settings = {"ROVING_BASE_IMAGE": image, "ROVING_REGISTRY": ""}
        return user("run", "--on", backend, *command, **settings).stdout

    return run


@pytest.mark.long
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("backend", PLACES)
def test_a_job_has_the_projects_own_packages(form, run, user, address, tmp_path):
    if form == "environment.yml":
        projects.stock_channel(tmp_path / "index")
    projects.write(form, user.folder, address)
    assert run("python", "-c", SHOW) == f"{projects.MARKS}\n"


if not IS_HOSTS_LAB:

    @pytest.mark.long
    @pytest.mark.parametrize("backend", CONTAINERS)
    def test_a_base_images_package_stays_unless_it_does_not_fit(run, user, address, tmp_path):
        make_wheel(tmp_path / "index", "plots", "0.1", mark="the image's")
        steps = [
            f"RUN pip install --index-url {address} plots==0.1 arrays==1.0",
            "RUN printf '#!/usr/bin/python3\\nimport sys; exec(sys.argv[1])' >/usr/local/bin/tool",
            "RUN chmod +x /usr/local/bin/tool",
        ]
        user.write("requirements.txt", f"--extra-index-url {address}\nplots\nsolver\narrays>1")
        marks = {"arrays": "2.0", "plots": "the image's", "solver": "1"}
        assert run("tool", SHOW, steps=steps) == f"{marks}\n"
