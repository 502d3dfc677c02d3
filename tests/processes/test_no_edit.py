"""Programs written for `multiprocessing`, run on Roving without a change."""

import os
import subprocess
import sys
import textwrap

import pytest

import roving


def test_every_start_method_gives_roving(scripts):
    source = """
        import multiprocessing, roving as mp
        contexts = [mp.get_context(method) for method in mp.get_all_start_methods()]
        assert [each.get_start_method() for each in contexts] == mp.get_all_start_methods()
        print(mp.get_context() is multiprocessing.get_context("roving"), mp.get_start_method(True))
        mp.set_start_method("spawn")
        print(mp.get_start_method(), all(issubclass(c.Process, mp.Process) for c in contexts))
        try:
            mp.set_start_method("fork")
        except RuntimeError as error:
            print(error)
    """
    assert scripts.output(source) == "True None\nspawn True\ncontext has already been set"
    with pytest.raises(ValueError, match="Did you mean 'spawn'"):
        roving.get_context("spwan")


@pytest.mark.one_pass
def test_the_standard_library_itself_can_use_the_start_method(direct, scripts):
    source = """
        import multiprocessing as mp, roving
        from concurrent.futures import ProcessPoolExecutor
        def put(items, connection):
            items.put("queue")
            connection.send("pipe")
        if __name__ == "__main__":
            with ProcessPoolExecutor(2, mp.get_context("roving")) as executor:
                print(list(executor.map(abs, [-1, -2])))
            mp.set_start_method("roving")
            with mp.Pool(1) as pool:
                print(pool.apply(lambda: "lambda"))
            items, (here, there) = mp.Queue(), mp.Pipe()
            process = mp.Process(target=put, args=(items, there))
            process.start()
            print(items.get(), here.recv())
            process.join()
    """
    assert scripts.output(source) == "[1, 2]\nlambda\nqueue pipe"


FILES = {
    "main.py": """
        import sys
        import multiprocessing as mp
        import multiprocessing.pool, multiprocessing.util
        from multiprocessing import Pool
        from multiprocessing.managers import BaseManager
        from multiprocessing.reduction import ForkingPickler
        import concurrent.futures.process, helper, installed

        def who():
            modules = mp, multiprocessing, helper.multiprocessing, installed.multiprocessing
            return [m.__name__ for m in (*modules, concurrent.futures.process.mp)]

        if __name__ == "__main__":
            with Pool(1) as pool:
                assert pool.apply(lambda: who()) == who()
            assert multiprocessing.util.Finalize and BaseManager.__module__.startswith("roving")
            print(*who(), sys.site_was_customized, sys.argv[1:])
            sys.exit(7)
    """,
    "helper.py": "import multiprocessing",
    "site-packages/installed.py": "import multiprocessing",
    "site-packages/sitecustomize.py": "import sys; sys.site_was_customized = True",
}


def run(folder, *arguments):
    environment = {**os.environ, "PYTHONPATH": str(folder / "site-packages")}
    command = [sys.executable, "-m", "roving", "run", *arguments]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("options", "installed"),
    [(["--swap", "--"], "multiprocessing"), (["--swap", "--swap-in", "installed"], "roving")],
)
def test_swap_reaches_the_projects_modules_and_named_packages_alone(tmp_path, options, installed):
    (tmp_path / "site-packages").mkdir()
    for name, source in FILES.items():
        (tmp_path / name).write_text(textwrap.dedent(source))
    done = run(tmp_path, *options, sys.executable, "main.py", "--swap", "-I b")
    expected = f"roving roving roving {installed} multiprocessing True ['--swap', '-I b']\n"
    assert (done.stderr, done.stdout, done.returncode) == ("", expected, 7)


def test_swap_reaches_a_process_pool_executor_however_it_is_imported(tmp_path):
    (tmp_path / "site-packages").mkdir()
    library = "from concurrent.futures import ProcessPoolExecutor"
    (tmp_path / "site-packages/installed.py").write_text(library)
    source = """
        import installed, concurrent.futures as futures
        from concurrent.futures import ProcessPoolExecutor, as_completed
        from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor as Inner

        def who():
            own = ProcessPoolExecutor, futures.ProcessPoolExecutor, Inner
            others = installed.ProcessPoolExecutor, futures.ThreadPoolExecutor, BrokenProcessPool
            return [each.__module__.partition(".")[0] for each in (*own, *others)]

        if __name__ == "__main__":
            with ProcessPoolExecutor(1) as executor:
                assert next(as_completed([executor.submit(who)])).result() == who()
            print(*who())
    """
    (tmp_path / "main.py").write_text(textwrap.dedent(source))
    done = run(tmp_path, "--swap", sys.executable, "main.py")
    assert (done.stderr, done.stdout.split()) == ("", ["roving"] * 3 + ["concurrent"] * 3)


@pytest.mark.no_workers
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train.py"], "Cannot run 'train.py': No such file or directory. Try `python train.py`."),
        (["--swap-in", "stable-baselines3", "true"], "such as 'stable_baselines3'."),
        (["--swap", "--", "python3", "-X", "dev", "-uI", "a.py"], "cannot work with `python -I`"),
    ],
)
def test_a_wrong_call_is_one_line(tmp_path, arguments, message):
    done = run(tmp_path, *arguments)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert message in done.stderr
