"""Programs are built for a Python that has neither Roving nor this interpreter's version."""

import ast
import glob
import io
import json
import os
import shutil
import signal
import subprocess
import sys
import tarfile
import zipfile

import pytest
from support import wait_until

from roving._bundle import library, programs
from roving.backends._ray import actors

PROGRAMS = [
    "roving._runner.bootstrap",
    "roving._runner.exec_helper",
    "roving._runner.host_helper",
    "roving._runner.job_runner",
    "roving.backends._kubernetes.no_restarts",
]
LONGEST_ARGUMENT = 128 << 10  # Linux's limit.


@pytest.fixture(scope="module")
def python():
    """Python 3.8 where the machine has one, and otherwise this one."""
    for candidate in (
        *glob.glob(os.path.expanduser("~/.pyenv/versions/3.8*/bin/python")),
        "python3.8",
    ):
        if shutil.which(candidate) and not subprocess.run([candidate, "-V"]).returncode:
            return candidate
    return sys.executable


def run(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


@pytest.mark.parametrize("module", PROGRAMS)
def test_a_program_loads_with_the_standard_library_alone_and_leaves_no_module(python, module):
    report = "print(main.__module__, [name for name in sys.modules if 'roving' in name])"
    assert run(python, "-IS", "-", input=programs.definition(module) + report) == f"{module} []\n"


@pytest.mark.parametrize("module", PROGRAMS)
def test_a_program_is_ascii_and_has_the_syntax_of_python_3_8(module):
    script = programs.script(module, "naïve")
    assert script.isascii()
    [line] = (line for line in script.splitlines() if line.startswith("sources = "))
    for source in ast.literal_eval(line.partition(" = ")[2]).values():
        ast.parse(source, feature_version=(3, 8))


def test_the_ray_backup_pickles_its_actor_for_a_node_that_lacks_roving():
    dump = "import cloudpickle; print(cloudpickle.dumps(main.__globals__['actors'].{}).hex())"
    dump = dump.format(actors.RovingCommand.__name__)
    data = run(sys.executable, "-", input=programs.definition("roving.backends._ray.backup") + dump)
    load = (
        "import pickle, sys; pickle.loads(bytes.fromhex(input())); print('roving' in sys.modules)"
    )
    assert run(sys.executable, "-c", load, input=data) == "False\n"


def test_a_package_that_was_already_imported_is_put_back():
    definition = programs.definition("roving._runner.bootstrap")
    script = f"import roving\n{definition}print(sys.modules['roving'] is roving)"
    assert run(sys.executable, "-", input=script) == "True\n"


def test_a_command_within_a_host_command_passes_through_a_shell_and_fits_in_an_argument(
    python, tmp_path
):
    (odd := tmp_path / "it's $HOME").mkdir()
    inner = programs.command(python, "roving._runner.exec_helper", "exists", odd)
    place = [str(tmp_path), "", []]
    script = programs.script("roving._runner.host_helper", place, "enter", ["", "", inner])
    line = f"exec {python} -Ic '{programs.one_line(script)}'"
    assert run("sh", "-c", line) == "yes"
    assert len(line) < LONGEST_ARGUMENT / 4


def test_a_traceback_shows_neither_the_arguments_nor_the_sources(python, tmp_path):
    (tmp_path / "start.py").write_text(programs.script("roving._runner.bootstrap", {"key": "hush"}))
    said = subprocess.run([python, tmp_path / "start.py"], capture_output=True, text=True).stderr
    assert "KeyError" in said
    assert "hush" not in said
    assert len(said) < 1000


def test_a_shipped_copy_of_roving_builds_the_same_program(tmp_path):
    (tmp_path / "lib").write_bytes(library.as_zip())
    assert zipfile.is_zipfile(tmp_path / "lib")
    build = "from roving._bundle import programs; print(programs.script(sys.argv[2]), end='')"
    build = f"import sys; sys.path.insert(0, sys.argv[1]); {build}"
    built = run(sys.executable, "-c", build, tmp_path / "lib", PROGRAMS[3])
    assert built == programs.script(PROGRAMS[3])


def start_job(python, folder, command):
    """Start the job runner as a plain host does, with a bundle that holds `greeting`."""
    with tarfile.open(folder / "bundle", "w:gz") as archive:
        member = tarfile.TarInfo("code/greeting")
        member.size = 5
        archive.addfile(member, io.BytesIO(b"hello"))
    spec = {
        "command": ["sh", "-c", command], "folder": str(folder / "run"), "work": "work",
        "bundle": ["bundle"], "record": {"packages": {}}, "search_paths": {}, "time": 0,
        "requeue": 0, "mirror": [], "afterwards": [], "signals": {}, "owns_group": True,
    }  # fmt: skip
    (folder / "spec.json").write_text(json.dumps(spec))
    (folder / "runner.py").write_text(programs.script("roving._runner.job_runner"))
    words = python, "-IS", folder / "runner.py", folder / "spec.json"
    return subprocess.Popen(words, stdout=subprocess.PIPE, start_new_session=True)


def test_the_job_runner_runs_a_command_in_its_bundle_and_ends_with_its_status(python, tmp_path):
    with start_job(python, tmp_path, "cat greeting; exit 7") as runner:
        assert (runner.communicate()[0], runner.returncode) == (b"hello", 7)
    assert (tmp_path / "run/logs/output-000001.log").read_text() == "hello"


def test_what_a_command_left_behind_ends_when_the_job_runner_is_killed(python, tmp_path):
    with start_job(python, tmp_path, "sleep 600 & echo $!; wait") as runner:
        orphan = runner.stdout.readline().strip().decode()
        runner.send_signal(signal.SIGKILL)

    def has_ended():
        state = subprocess.run(["ps", "-o", "state=", "-p", orphan], capture_output=True).stdout
        return state.strip() in (b"", b"Z")

    wait_until(has_ended)


def test_threads_build_programs_and_parse_scripts_at_once(scripts):
    """A collection inside Python 3.11's `ast.parse` can switch threads, which breaks it."""
    source = """
        import gc, time
        from concurrent.futures import ThreadPoolExecutor
        from roving._bundle import programs
        from roving._core.wire import by_value

        def work(depth, number):
            if depth:
                return work(depth - 1, number)
            programs.definition.__wrapped__("roving._runner.host_helper")
            return len(by_value.parse("x = [[1, 2], f(3)]\\n" * 500 + f"y = {number}").body)

        gc.callbacks.append(lambda phase, info: time.sleep(0.001))
        with ThreadPoolExecutor(4) as threads:
            print(*set(threads.map(work, range(8), range(8))))
    """
    assert scripts.output(source) == "501"
