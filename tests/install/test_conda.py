"""An environment.yml, installed by the real micromamba."""

import subprocess
import sys

import pytest

from roving._bundle import environment
from roving._config import Settings

pytestmark = pytest.mark.timeout(600)


def installer_for(text, folder):
    (project := folder / "project").mkdir()
    (project / "environment.yml").write_text(text)
    for name, content in environment.for_project(str(project), Settings(), ()).files.items():
        (folder / "sent" / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / "sent" / name).write_bytes(content)
    return [sys.executable, "-I", folder / "sent/installer.py", folder / "made"]


@pytest.mark.long
def test_a_machine_with_no_micromamba_gets_condas_packages_pips_and_rovings(tmp_path):
    text = "dependencies:\n- six\n- pip:\n  - attrs==23.2.0\nvariables:\n  LEVEL: 3\n"
    subprocess.run(["env", "PATH=/usr/bin:/bin", *installer_for(text, tmp_path)], check=True)
    program = "import attrs, msgspec, os, six; print(attrs.__version__, os.environ['LEVEL'])"
    said = subprocess.check_output([tmp_path / "made/bin/python", "-Ic", program], text=True)
    assert said == "23.2.0 3\n"
    assert list((tmp_path / "made/conda-meta").glob("six-*"))


def test_a_package_that_conda_cannot_install_is_named(tmp_path):
    (tmp_path / "channel/noarch").mkdir(parents=True)
    (tmp_path / "channel/noarch/repodata.json").write_text("{}")
    text = f"channels: ['file://{tmp_path}/channel', nodefaults]\ndependencies: [simulator=3]"
    done = subprocess.run(installer_for(text, tmp_path), capture_output=True, text=True)
    assert (done.returncode, "simulator =3" in done.stderr) == (1, True), done.stderr
