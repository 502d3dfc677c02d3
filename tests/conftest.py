import gc
import os
import signal
import subprocess
import sys
import textwrap
import types
from pathlib import Path

import pytest
from support import LazyModule, wait_until, without_lost_jobs

import roving
from roving._core import worker_group

# A shell's background job starts with Ctrl-C ignored, and its children would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

# These need more than `make test` installs, so pytest takes them only when they are named.
OTHER_TARGETS = {
    "clusters": "test-clusters",
    "extras": "test-extras",
    "install": "test-install",
    "libraries": "test-libraries",
    "manual": "test-manual",
    "simulators": "test-simulators",
    "stress": "stress",
}
collect_ignore = list(OTHER_TARGETS)
TESTS = Path(__file__).parent


def pytest_terminal_summary(terminalreporter, config):
    if any(TESTS.is_relative_to(Path(path).resolve()) for path in config.args):
        for folder, target in OTHER_TARGETS.items():
            terminalreporter.write_line(f"NOT RUN tests/{folder}: use `make {target}`")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keep the bytecode of the tests and their imports, which takes half of this step to make."""
    setting, sys.dont_write_bytecode = sys.dont_write_bytecode, False
    try:
        return (yield)
    finally:
        sys.dont_write_bytecode = setting


def pytest_collection_finish(session):
    # Each worker would inherit the variables of all the test modules.
    for name in [name for name in sys.modules if name.startswith("test_")]:
        del sys.modules[name]
    # Workers on an engine have the packages of their own machine.
    if not any(item.path.is_relative_to(TESTS / "clusters") for item in session.items):
        sys.path.insert(1, str(TESTS / "for_workers"))
        for module in {item.module for item in session.items}:
            drop_pytests_objects(module)
    gc.freeze()  # What exists now lasts, so collections need not go through it.


def drop_pytests_objects(module):
    """Remove the collected marks and fixtures. A worker would import pytest to inherit them."""
    variables = vars(module)
    variables.pop("pytestmark", None)
    for name, value in [*variables.items()]:
        if type(value).__module__ == "_pytest.fixtures":
            del variables[name]
        elif isinstance(value, types.FunctionType):
            vars(value).pop("pytestmark", None)
    if "@pytest_ar" in variables:  # What rewritten assertions call when they fail.
        variables["@pytest_ar"] = LazyModule(variables["@pytest_ar"].__name__)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    sys.modules[item.module.__name__] = item.module
    try:
        return (yield)
    finally:
        del sys.modules[item.module.__name__]


@pytest.fixture(autouse=True, scope="session")
def own_index_and_python(tmp_path_factory):
    os.environ["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    os.environ["ROVING_HOME"] = str(tmp_path_factory.mktemp("home"))


@pytest.fixture(autouse=True)
def nothing_is_left_running():
    before = set(roving.active_children())
    yield
    roving.init()
    wait_until(lambda: set(roving.active_children()) <= before, "the test's workers to end")
    # A notice of lost jobs may be held back for 30 s, and would then be a later test's.
    for _, jobs in list(worker_group._connected.values()):
        if jobs:
            jobs._lost.tell()


@pytest.fixture(scope="session")
def compilation_cache(pytestconfig):
    """Keep what JAX compiles in this process for the next run of the tests."""
    import jax
    from jax.experimental.compilation_cache import compilation_cache

    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    compilation_cache.set_cache_dir(str(pytestconfig.cache.mkdir("jax")))
    compilation_cache.reset_cache()


@pytest.fixture
def supervised(monkeypatch):
    """Workers go through a supervisor and TLS, whichever pass this is."""
    monkeypatch.setenv("ROVING_SUPERVISED", "1")


@pytest.fixture
def direct(monkeypatch):
    monkeypatch.setenv("ROVING_SUPERVISED", "0")


@pytest.fixture
def pool():
    with roving.Pool(2) as pool:
        pool.wait_until_workers_up()
        yield pool


class Scripts:
    """Runs programs as users write them, each in a process group of its own."""

    def __init__(self, folder):
        self.folder = folder
        self.started = []

    def start(self, source, *, interactive=False, unprivileged=False):
        source = textwrap.dedent(source)
        (self.folder / "script.py").write_text(source)
        tests = os.path.dirname(__file__)
        command = [sys.executable, *(["-c", source] if interactive else ["script.py"])]
        search_path = os.pathsep.join(filter(None, [tests, os.environ.get("PYTHONPATH")]))
        process = subprocess.Popen(
            [os.path.join(tests, "unprivileged"), *command] if unprivileged else command,
            cwd=self.folder,
            env={**os.environ, "PYTHONPATH": search_path, "PYTHONUNBUFFERED": "1"},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        self.started.append(process)
        return process

    def run(self, source, *, status=0, **options):
        process = self.start(source, **options)
        out, err = process.communicate(timeout=90)
        assert process.returncode == status, err
        return subprocess.CompletedProcess(process.args, status, out, err)

    def output(self, source, **options):
        done = self.run(source, **options)
        assert without_lost_jobs(done.stderr) == ""
        return done.stdout.strip()


@pytest.fixture
def scripts(tmp_path):
    scripts = Scripts(tmp_path)
    yield scripts
    for process in scripts.started:
        with process:
            process.kill()
