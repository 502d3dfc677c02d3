"""Waits and small tasks that many tests use. Workers import this, so it stays light."""

import importlib
import os
import re
import signal
import time
from pathlib import Path

PATIENCE = 60


def wait_until(condition, what="a condition"):
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.005)
    return value


def without_lost_jobs(said):
    """Drop the notices of losses. Whether a job's comes before its driver ends is up to chance."""
    return re.sub(r"(?m)^(The workers' job|A pool's worker) .*\n?", "", said)


def is_gone(pid):
    import psutil

    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def identity(value):
    return value


def square(x):
    return x * x


def wait_for_file(path):
    wait_until(Path(path).exists, f"{path} to exist")


def first_time(path):
    """True for one caller alone, across all processes."""
    try:
        Path(path).touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def die(number=signal.SIGKILL):
    os.kill(os.getpid(), number)
    time.sleep(PATIENCE)


def block():
    time.sleep(10 * PATIENCE)


def announce_and_block(path):
    Path(f"{path}.new").write_text(str(os.getpid()))
    os.rename(f"{path}.new", path)
    block()


def announced_pid(path):
    wait_for_file(path)
    return int(Path(path).read_text())


class LazyModule:
    def __init__(self, name):
        self.name = name

    def __reduce__(self):
        return LazyModule, (self.name,)

    def __getattr__(self, name):
        return getattr(importlib.import_module(self.name), name)


class Unpicklable:
    def __reduce__(self):
        raise TypeError("this refuses to be pickled")


class Unloadable:
    def __reduce__(self):
        return refuse_to_load, ()


def refuse_to_load():
    raise ImportError("this refuses to be unpickled")


def start(target, *args):
    import roving

    process = roving.Process(target=target, args=args)
    process.start()
    return process


def finish(*processes):
    for process in processes:
        process.join(PATIENCE)
    assert [process.exitcode for process in processes] == [0] * len(processes)


def waiters():
    """The ids of the waiters that were started in the working folder."""
    import psutil

    everyone = (each.info for each in psutil.process_iter(["cmdline", "cwd", "pid"]))
    ours = (each for each in everyone if each["cwd"] == os.getcwd())
    return [each["pid"] for each in ours if "_runs.waiter" in " ".join(each["cmdline"] or ())]
