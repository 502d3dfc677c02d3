import json
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from roving import RovingError
from roving._errors import UsageError
from roving._runs.folder import RunFolder
from roving._runs.lease import Lease
from roving._runs.record import Record


def leave_lease(folder, **changes):
    """A first attempt that is this process's, but for `changes`."""
    Lease(folder).release()
    edit_lease(folder, **{"expires": time.time() + 50, **changes})


def edit_lease(folder, **changes):
    file = folder / "attempts/000001.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def next_attempt(folder):
    lease = Lease(folder)
    lease.release()
    return lease.attempt


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_a_live_driver_is_named_and_a_killed_one_is_replaced_at_once(tmp_path):
    script = (
        "import sys, pathlib; from roving._runs.lease import Lease;"
        "Lease(pathlib.Path(sys.argv[1])); print(flush=True); input()"
    )
    command = [sys.executable, "-c", script, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as driver:
        driver.stdout.readline()
        with pytest.raises(UsageError, match=f"in use by process {driver.pid} on "):
            Lease(tmp_path)
        driver.kill()
        wait_until(lambda: psutil.Process(driver.pid).status() == psutil.STATUS_ZOMBIE)
        assert next_attempt(tmp_path) == 2


@pytest.mark.parametrize("elsewhere", [{"host": "node7"}, {"pid_namespace": "pid:[1]"}])
def test_a_driver_that_cannot_be_seen_holds_the_folder_until_its_lease_ends(tmp_path, elsewhere):
    leave_lease(tmp_path, process_started=0, **elsewhere)
    with pytest.raises(UsageError, match=r"the lease runs out in \d\d s"):
        Lease(tmp_path)
    edit_lease(tmp_path, expires=time.time() - 1)
    assert next_attempt(tmp_path) == 2


def test_a_reused_pid_holds_nothing(tmp_path):
    leave_lease(tmp_path, process_started=0)
    assert next_attempt(tmp_path) == 2


def test_a_system_without_proc(tmp_path, monkeypatch):
    def no_proc(path):
        raise FileNotFoundError(path)

    monkeypatch.setattr(os, "readlink", no_proc)
    leave_lease(tmp_path)
    with pytest.raises(UsageError, match="in use by process"):
        Lease(tmp_path)


def test_an_unfilled_lease_counts_only_while_it_is_new(tmp_path):
    file = tmp_path / "attempts/000001.json"
    file.parent.mkdir()
    file.touch()
    with pytest.raises(UsageError, match="just starting"):
        Lease(tmp_path)
    os.utime(file, (0, time.time() - 60))
    assert next_attempt(tmp_path) == 2


def test_a_lease_is_renewed(tmp_path):
    lease = Lease(tmp_path, seconds=0.1)
    file = tmp_path / "attempts/000001.json"
    first = json.loads(file.read_text())["expires"]
    wait_until(lambda: json.loads(file.read_text())["expires"] > first + 0.1)
    lease.release()
    assert json.loads(file.read_text())["expires"] == 0


def test_only_one_of_many_contenders_wins(tmp_path):
    start = threading.Barrier(8)

    def contend(_):
        start.wait()
        try:
            return Lease(tmp_path)
        except UsageError:
            return None

    for attempt in range(1, 11):
        with ThreadPoolExecutor(8) as threads:
            (winner,) = filter(None, list(threads.map(contend, range(8))))
        assert winner.attempt == attempt
        winner.release()


def test_a_cut_off_driver_stops_without_touching_its_successors_files(tmp_path):
    record = Record(name="walk", command=[], code_hash="", packages={})
    old = RunFolder(tmp_path, record)
    edit_lease(tmp_path, expires=0)
    with RunFolder(tmp_path, record) as new:
        with pytest.raises(RovingError, match=r"took over .* as attempt 2"), old:
            old.append_metrics({"iteration": 1})
        assert new.metrics() == []
        written = json.loads((tmp_path / "run.json").read_text())
        assert (written["attempt"], written["state"]) == (2, "running")
