import io
import subprocess
import sys
import zipfile

import pytest

from roving._bundle import library

IMPORTS = """
import sys
sys.path.insert(0, sys.argv[1])
import {}
for name, module in sys.modules.items():
    if name.startswith("roving"):
        print(module.__file__)
"""
OF_A_JOB = "roving._core.supervisor, roving._core.versions, roving._core.worker_main"


def files_imported(tmp_path, content, modules):
    (tmp_path / "lib").write_bytes(content)
    command = sys.executable, "-I", "-c", IMPORTS.format(modules), tmp_path / "lib"
    files = subprocess.check_output(command, text=True).splitlines()
    assert all(file.startswith(str(tmp_path / "lib")) for file in files)
    return files


@pytest.fixture
def not_training(monkeypatch):
    monkeypatch.delitem(sys.modules, "roving.rl", raising=False)


def test_a_pools_job_compiles_nothing(tmp_path, not_training):
    modules = f"{OF_A_JOB}, roving.pool._worker_main, roving.queues, roving.synchronize"
    files = files_imported(tmp_path, library.for_workers(), modules)
    assert not [file for file in files if not file.endswith(".pyc")]


def test_a_job_that_trains_compiles_nothing(tmp_path):
    import roving.rl  # noqa: F401

    modules = f"{OF_A_JOB}, roving.rl._collect.evaluator_pool, roving.rl._collect.actor_host"
    files = files_imported(tmp_path, library.for_workers(), modules)
    assert not [file for file in files if not file.endswith(".pyc")]


def test_workers_are_sent_less_and_can_still_import_everything(tmp_path, not_training):
    def sources(content):
        names = zipfile.ZipFile(io.BytesIO(content)).namelist()
        return {name for name in names if name.endswith(".py")}

    assert len(library.for_workers()) < 0.6 * len(library.as_zip())
    assert sources(library.for_workers()) == sources(library.as_zip())
    files = files_imported(tmp_path, library.for_workers(), "roving._submit")
    assert str(tmp_path / "lib/roving/_submit.py") in files
