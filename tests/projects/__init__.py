"""One small project in each of the forms that jobs must honour, and the index that it uses.

The index has `arrays` 1.0 and 2.0, and a stranger's `roving`, `study` and `sibling`.
"""

import hashlib
import io
import json
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

from made_up import make_wheel, source_tree
from uv import find_uv_bin

MARKS = {"arrays": "1.0", "sibling": "built", "solver": "1"}
"""What each form installs."""

STANDARD = """
[project]
name = "study"
version = "1"
requires-python = ">=3.11"
dependencies = ["roving", "sibling"]
optional-dependencies.figures = ["plots"]
[tool.uv.sources]
sibling = {path = "../sibling", editable = true}
[[tool.uv.index]]
url = "ADDRESS"
default = true
"""


def stock(folder):
    for name, version in [("arrays", "1.0"), ("arrays", "2.0"), ("plots", "1")]:
        make_wheel(folder, name, version)
    make_wheel(folder, "solver", "1", ["arrays"])
    for name in ("roving", "study", "sibling"):
        make_wheel(folder, name, "9", mark="a stranger's")


def write(form, folder, address):
    """poetry.lock is Poetry 2.5's own work, which `poetry lock` in its folder would repeat."""
    # Without a lock, the sibling's own pin chooses.
    pin = "" if "lock" in form else "arrays==1.0"
    files = source_tree("../sibling", "sibling", f"solver {pin}")
    listed = f"--extra-index-url {address}\n../sibling\n"
    if form == "poetry.lock":
        names = "pyproject.toml", "poetry.lock"
        files |= {name: (Path(__file__).parent / "poetry" / name).read_text() for name in names}
    elif form in ("uv.lock", "pylock.toml"):
        files["pyproject.toml"] = STANDARD
    elif form == "setup.py":
        files[form] = "from setuptools import setup\n"
        files[form] += "setup(install_requires=['solver', 'roving'])"
    elif form == "setup.cfg":
        files[form] = "[options]\ninstall_requires =\n  solver\n  roving"
    else:
        channels = f"channels: [{address}conda, nodefaults]"
        files[form] = f"{channels}\ndependencies: [python, {{pip: [-r list.txt]}}]"
        files["list.txt"] = listed
    if form.startswith("setup"):
        files |= {"requirements.txt": f"{listed}-e .", "../sibling/needs.txt": pin}
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text.replace("ADDRESS", address.rstrip("/")))
    if form in ("uv.lock", "pylock.toml"):
        _uv(folder, "lock", "--upgrade-package", "arrays==1.0")
    if form == "pylock.toml":
        _uv(folder, "export", "--output-file", form)
        (folder / "uv.lock").unlink()
        (folder / "pyproject.toml").unlink()


def _uv(folder, *words):
    command = find_uv_bin(), "--quiet", "--no-cache", *words, "--python", sys.executable
    subprocess.run(command, cwd=folder, check=True)


def stock_channel(folder):
    """A conda channel of the real micromamba, and of a `python` that is a venv of the machine's."""
    python = {"pyvenv.cfg": b"home = /usr/bin\n", "lib/python3.11/site-packages/README": b""}
    python |= dict.fromkeys(["bin/python", "bin/python3"], "/usr/bin/python3.11")
    micromamba = {"bin/micromamba": Path(shutil.which("micromamba")).read_bytes()}
    (folder := folder / "conda/noarch").mkdir(parents=True)
    packages = ("python", "3.11.0", python), ("pip", "1", {}), ("micromamba", "2.0", micromamba)
    records = dict(_conda_package(folder, *each) for each in packages)
    (folder / "repodata.json").write_text(json.dumps({"packages": records}))


def _conda_package(folder, name, version, files):
    """A file whose content is text is a link."""
    record = {"name": name, "version": version, "build": "0", "build_number": 0, "depends": []}
    info = {"info/index.json": json.dumps(record).encode(), "info/files": "\n".join(files).encode()}
    with tarfile.open(
        path := folder / f"{name}-{version}-0.tar.bz2", "w:bz2", compresslevel=1
    ) as tar:
        for place, content in (info | files).items():
            member = tarfile.TarInfo(place)
            if isinstance(content, str):
                member.type, member.linkname = tarfile.SYMTYPE, content
                tar.addfile(member)
            else:
                member.size, member.mode = len(content), 0o755
                tar.addfile(member, io.BytesIO(content))
    data = path.read_bytes()
    return path.name, {**record, "sha256": hashlib.sha256(data).hexdigest(), "size": len(data)}
