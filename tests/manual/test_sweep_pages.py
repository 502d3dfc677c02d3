"""The pages about sweeps, roles and the dashboard, really run."""

import shutil

import pytest
from reading import SAYS_ITS_RANK, files

pytestmark = pytest.mark.timeout(600)


def test_search(reader):
    reader.save("fit.py")
    reader.instead |= {r"--samples \d+": "--samples 2"}
    reader.instead |= {"--steps 1 ": "--steps 2 ", "pbt": "pbt --interval 1"}
    reader.follow()
    assert files(reader, "runs/*/search.json") == ["search.json"] * 3


def test_sweeps(reader):
    reader.instead |= {"train.py": "train.py --steps 1024", "--cpu 2": "--cpu 1"}
    reader.instead |= {r"size=0.01,0.03 --grid seed=0..4": "size=0.01 --grid seed=0..1"}
    assert "MEAN return_mean" in reader.follow()
    (table,) = reader.folder.glob("examples/sb3_sweep/runs/sweep-train-*/results.csv")
    header, *rows = table.read_text().splitlines()
    assert ("return_mean" in header, len(rows)) == (True, 2)


def test_roles(reader):
    assert reader.follow("name:").count("[worker-1] rank 1") == 2
    reader.save("job.yaml")
    assert reader.follow("import roving").count("rank 3") == 2
    reader.follow()


def test_kubeflow(reader):
    # tests/libraries runs this manifest with the real program.
    reader.write("examples/roles/torch_ddp.py", SAYS_ITS_RANK)
    shutil.copy("examples/kubeflow/pytorchjob.yaml", "job.yaml")
    reader.define("helm() { cat job.yaml; }")
    assert reader.follow().count("[worker-1] rank 2") == 3


def test_dashboard(reader):
    reader.instead |= {"dashboard$": "dashboard --port 0"}
    reader.start("roving dashboard", says="http://127.0.0.1:")
    reader.start("roving dashboard --port 0", says="http://127.0.0.1:")
    reader.follow()
