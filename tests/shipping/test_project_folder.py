"""What a job gets from a script that has changed its folder, or that has variables of its own."""

import textwrap
from unittest.mock import Mock

import pytest

from roving._core.spawn import WorkerExit
from roving._core.worker_handle import WorkerHandle

ISOLATED = """
    import os, roving
    from roving._bundle.bundle import project_folder
    from roving.backends._local import LocalBackend
    LocalBackend.isolated = True
"""


def test_workers_get_the_project_that_a_script_left_and_a_run_gets_the_subfolder(
    scripts, supervised
):
    (scripts.folder / "data.txt").write_text("data")
    source = f"""{textwrap.indent(ISOLATED, "    ")}
        def prepare(self, extras):
            print(os.path.relpath(project_folder()))  # Images and packages come from there.
            return self
        def copy():
            with open("../data.txt") as data, open("copy.txt", "w") as file:
                file.write(data.read())
            return os.path.basename(os.path.abspath(".."))
        if __name__ == "__main__":
            LocalBackend.prepare = prepare
            os.mkdir("out"), os.chdir("out")
            with roving.Pool(1) as pool:
                print(pool.apply(copy))
            print(os.path.relpath(project_folder()))
    """
    assert scripts.run(source).stdout.split() == ["..", "code", "."]
    assert (scripts.folder / "out/copy.txt").read_text() == "data"


@pytest.mark.no_workers
def test_a_script_that_moves_to_its_own_folder_has_that_as_its_project(scripts):
    source = """
        import os
        from roving._bundle.bundle import for_own_workers, project_folder
        os.mkdir("own"), os.chdir("own")
        __file__ = os.path.abspath("script.py")
        with for_own_workers():
            print(os.path.relpath(project_folder()))
    """
    assert scripts.output(source) == "."


def test_a_variable_that_only_the_driver_has_is_explained(scripts, supervised, monkeypatch):
    monkeypatch.setenv("API_TOKEN", "hidden")
    source = f"""{textwrap.indent(ISOLATED, "    ")}
        def read(name, is_variable):
            os.environ.pop(name, None)  # A local job, unlike a pod, has inherited it.
            return (os.environ if is_variable else dict())[name]
        if __name__ == "__main__":
            with roving.Pool(1) as pool:
                for case in ("API_TOKEN", True), ("API_TOKEN", False), ("NOWHERE", True):
                    try:
                        pool.apply(read, case)
                    except KeyError as error:
                        print(getattr(error, "__notes__", None))
    """
    advice, *others = scripts.run(source).stdout.splitlines()
    assert ("--secret API_TOKEN" in advice, "hidden" in advice) == (True, False)
    assert others == ["None", "None"]


@pytest.mark.parametrize("end", ["", "\n"], ids=["a job's log", "a traceback"])
def test_advice_on_a_dead_worker_has_a_line_of_its_own(monkeypatch, end):
    monkeypatch.setenv("API_TOKEN", "hidden")
    worker = WorkerHandle("Worker 1", Mock(), Mock())
    worker.ending = WorkerExit(1, "exited", f"in __getitem__\nKeyError: 'API_TOKEN'{end}")
    *_, error, advice = worker.exit_message().splitlines()
    assert (error, "--secret API_TOKEN" in advice) == ("KeyError: 'API_TOKEN'", True)
