"""The pages about sweeps, roles and the dashboard, really run."""

import shutil

import pytest
from reading import BLOCK, PAGE_OF, SAYS_ITS_RANK, files, steps

pytestmark = pytest.mark.timeout(600)


def test_first_study(reader):
    reader.save("fit.py")
    said = reader.follow()
    for language, table in BLOCK.findall(PAGE_OF["test_first_study"].read_text()):
        assert language != "text" or table in said


def test_search(reader):
    reader.write("fit.py", steps(PAGE_OF["test_first_study"])[0].text)
    reader.instead |= {r"--samples \d+": "--samples 2"}
    reader.instead |= {"--steps 1 ": "--steps 2 ", "pbt": "pbt --interval 1"}
    reader.follow()
    assert files(reader, "runs/*/search.json") == ["search.json"] * 2


def test_sweeps(reader):
    reader.instead |= {"train.py": "train.py --steps 1024", "--cpu 2": "--cpu 1"}
    reader.instead |= {"20 --grid seed=0..4": "1 --grid seed=0..1"}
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
    reader.follow()
