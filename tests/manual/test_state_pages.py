"""The pages about what workers inherit, notebooks and Hydra, really run."""

import json
import re

import pytest
from reading import files

pytestmark = pytest.mark.timeout(600)

RUNS_CELLS = """
    import json, os, nbclient, nbformat
    from traitlets.config import Config
    del os.environ["PYTEST_CURRENT_TEST"]  # With it, a kernel hides its children's output.
    cells = [*map(nbformat.v4.new_code_cell, json.load(open("cells.json")))]
    notebook = nbformat.v4.new_notebook(cells=cells)
    config = Config({"KernelManager": {"transport": "ipc"}})
    nbclient.NotebookClient(notebook, allow_errors=True, config=config).execute()
    json.dump([cell.outputs for cell in cells], open("outputs.json", "w"))
"""
REDEFINES = """
class Box:
    def size(self): return {}
box = pool.apply(Box)
type(box) is Box, pool.apply(Box.size, (box,))
"""
FAILS = "def invert(x):\n    return 1 / x\npool.map(invert, [0])"
INTERRUPTED = """
import os, signal, time
def interrupt(group):
    if not os.path.exists("interrupted"):  # A task may run twice.
        os.mkdir("interrupted")
        os.killpg(group, signal.SIGINT)
    time.sleep(600)
pool.apply(interrupt, (os.getpgid(0),))
"""


def test_worker_state(reader):
    assert "[10, 20]" in reader.python()


def test_notebooks(reader):
    first, later, terminate, submit, train = (reader._smaller(step.text) for step in reader.steps)
    reader.steps.clear()
    cells = [first, later, REDEFINES.format(1), REDEFINES.format(2), FAILS, INTERRUPTED, terminate]
    reader.write("cells.json", json.dumps([*cells, "roving.active_children()", submit, train]))
    reader.write("run_cells.py", RUNS_CELLS)
    reader.shell("python run_cells.py")
    outputs = [
        output
        for cell in json.loads((reader.folder / "outputs.json").read_text())
        for output in cell
    ]
    *values, mean = (each["data"]["text/plain"] for each in outputs if "data" in each)
    assert values == ["[2, 4]", "[10, 20]", "(True, 1)", "(True, 2)", "[]", "210"]
    assert float(mean) > 0
    assert "".join(each.get("text", "") for each in outputs).count("scaling") == 4
    failure, interrupt = (each for each in outputs if "ename" in each)
    assert re.search(r"line 2, in invert\n +return 1 / x", "".join(failure["traceback"]))
    assert interrupt["ename"] == "KeyboardInterrupt"


def test_a_script_that_ipython_runs_again_is_read_again(scripts):
    source = """
        import IPython, pathlib
        shell = IPython.InteractiveShell.instance()
        for seconds in 1, 22:
            pathlib.Path("timed.py").write_text(
                f"import roving, socket\\nsocket.setdefaulttimeout({seconds})\\n"
                "with roving.Pool(1) as pool: print(pool.apply(socket.getdefaulttimeout))"
            )
            shell.run_line_magic("run", "timed.py")
    """
    assert scripts.output(source, interactive=True).split() == ["1.0", "22.0"]


def test_hydra(reader):
    reader.save("config.yaml")
    reader.save("app.py")
    table = reader.follow()
    assert re.search(r"finished +0.2 +0.4", table)
    seeds = ["seed-0.txt", "seed-1.txt", "seed-2.txt"]
    for folder in "outputs/*/*", "multirun/*/*/1", "runs/first/hydra", "runs/rates/*=0.2/out*/*/*":
        assert files(reader, f"{folder}/*.txt") == seeds
        (log,) = reader.folder.glob(f"{folder}/app.log")
        assert log.read_text().count("Running seed") == 3


@pytest.mark.parametrize("chdir", [False, True])
def test_a_job_has_the_project_and_hydras_folders_in_its_copy(scripts, supervised, chdir):
    (scripts.folder / "data.txt").write_text("data")
    (scripts.folder / ".gitignore").write_text("outputs")
    source = f"""
        import os, sys, hydra, roving
        from pathlib import Path
        from hydra.core.hydra_config import HydraConfig
        from roving.backends._local import LocalBackend
        LocalBackend.isolated = True
        def copy():
            data = Path(hydra.utils.to_absolute_path("data.txt"))
            Path(HydraConfig.get().runtime.output_dir, "copy.txt").write_text(data.read_text())
            return data.parent.name, os.path.samefile(".", data.parent)
        @hydra.main(version_base=None)
        def main(cfg):
            with roving.Pool(1) as pool:
                answer = pool.apply(copy)
            print(*answer, Path(HydraConfig.get().runtime.output_dir, "copy.txt").read_text())
        if __name__ == "__main__":
            sys.argv.append("hydra.job.chdir={chdir}")
            main()
    """
    assert scripts.output(source).splitlines()[-1] == f"code {not chdir} data"


def test_an_output_folder_outside_the_project_is_not_shipped_for_it(
    scripts, supervised, tmp_path_factory
):
    outside = tmp_path_factory.mktemp("outside")
    source = f"""
        import os, sys, hydra, roving
        from roving._bundle.bundle import project_folder
        from roving.backends._local import LocalBackend
        LocalBackend.isolated = True
        @hydra.main(version_base=None)
        def main(cfg):
            print(project_folder())
            roving.Pool(1).apply(os.getcwd)
        if __name__ == "__main__":
            sys.argv += "hydra.job.chdir=true", "hydra.run.dir={outside}"
            main()
    """
    done = scripts.run(source, status=1)
    assert done.stdout.strip() == str(scripts.folder)
    assert f"With hydra.job.chdir=true the working folder is {outside}" in done.stderr


@pytest.mark.parametrize("is_multirun", [False, True])
def test_each_line_of_a_multirun_names_its_point(scripts, is_multirun):
    source = f"""
        import sys, hydra, roving
        def work(lr): roving.log(lr=lr)
        @hydra.main(version_base=None)
        def main(cfg):
            work(cfg.lr)
            with roving.Pool(1) as pool:
                pool.apply(work, (cfg.lr,))
        if __name__ == "__main__":
            sys.argv += {["--multirun", "+lr=1,2"] if is_multirun else ["+lr=1"]}
            main()
    """
    scripts.run(source)
    (path,) = scripts.folder.rglob("metrics.jsonl")
    points = [
        {"hydra_job": lr - 1, "hydra_overrides": f"+lr={lr}", "lr": lr} for lr in (1, 1, 2, 2)
    ]
    rows = [*map(json.loads, path.read_text().splitlines())]
    assert rows == (points if is_multirun else [{"lr": 1}] * 2)
