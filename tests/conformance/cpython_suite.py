"""Run CPython's own multiprocessing tests against Roving.

    python cpython_suite.py              every case
    python cpython_suite.py Pool Queue   classes whose name holds one of these words

The tests come from the running interpreter's `test` package (on Debian, libpython3.11-testsuite).
Those that reach for private attributes or internals are left out, since a replacement cannot be
held to them. The run fails if any other fails, unless it is a listed difference; and also if a
listed difference passes.
"""

import inspect
import multiprocessing
import os
import re
import signal
import subprocess
import sys
import tempfile
import unittest
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from test import _test_multiprocessing as suite

import roving
from roving._core.shared import memory

# Each is explained in docs/concepts/differences.md.
DIFFERENCES = {
    "ProcessesProcess.test_parent_process": "a worker does not outlive its parent",
    "ProcessesQueue.test_queue_feeder_donot_stop_onexc": "put raises if it cannot pickle",
    "ProcessesPoolWorkerErrors.test_unpickleable_result": "a lambda can be returned",
}
SECONDS_PER_TEST = 180
SECONDS_PER_DIFFERENCE = 10
CLASSES = """Process SubclassingProcess Queue Lock Semaphore Condition Event Barrier Value Array
Containers Pool PoolWorkerErrors PoolWorkerLifetime Connection Poll""".split()  # noqa: SIM905
NAMES = """Process current_process parent_process active_children set_executable Pool Pipe Queue
JoinableQueue Lock RLock Semaphore BoundedSemaphore Condition Event Barrier Value Array RawValue
RawArray""".split()  # noqa: SIM905
INTERNALS = re.compile(
    r"(?<!\bself)(?<!\bcls)\._[a-z]|forkserver|reduction\.|\butil\.|\bheap\b|get_start_method|mock\b"
)


class RovingFirst:
    """Stands for `multiprocessing` in the tests: Roving's names, else the standard ones."""

    def __getattr__(self, name):
        return getattr(roving if hasattr(roving, name) else multiprocessing, name)


class Tally:
    """In place of the tests' own counter, whose raw shared memory cannot cross hosts."""

    def __init__(self):
        self.count = roving.Value("i", 0)

    def append(self, _):
        with self.count.get_lock():
            self.count.value += 1

    def __len__(self):
        return self.count.value


def check_no_one_waits(test, condition):
    """In place of the tests' own check, which reads the standard class's private semaphores."""
    assert repr(condition).endswith(", 0)>")


def build_cases():
    """One test class for each tested class, directly and through a manager."""
    suite.multiprocessing = RovingFirst()
    if os.environ.get("ROVING_SUPERVISED") == "1":
        suite._DummyList = Tally
        memory.VISIBLE_TO_OTHER_JOBS = False  # as if the workers were on another machine
    suite._TestCondition.check_invariant = check_no_one_waits
    found = {name: getattr(roving, name) for name in NAMES}
    direct = {n: v if isinstance(v, type) else staticmethod(v) for n, v in found.items()}
    nothing = classmethod(lambda cls: None)
    managed = {
        "Process": roving.Process,
        "setUpClass": classmethod(lambda cls: setattr(cls, "manager", roving.Manager())),
        "tearDownClass": classmethod(lambda cls: cls.manager.shutdown()),
    }
    mixins = {
        "processes": type(
            "Direct",
            (suite.ProcessesMixin,),
            {**direct, "setUpClass": nothing, "tearDownClass": nothing},
        ),
        "manager": type("Managed", (suite.ManagerMixin,), managed),
    }
    cases = {}
    for short in CLASSES:
        base = getattr(suite, "_Test" + short)
        for kind in sorted(set(base.ALLOWED_TYPES) & set(mixins)):
            name, bases = f"{kind.capitalize()}{short}", (base, mixins[kind], unittest.TestCase)
            cases[name] = type(name, bases, {"__module__": __name__})
    return cases


def public_tests(case):
    names = unittest.defaultTestLoader.getTestCaseNames(case)
    return [name for name in names if not INTERNALS.search(inspect.getsource(getattr(case, name)))]


class Reporter(unittest.TestResult):
    def __init__(self, out):
        super().__init__()
        self.out = out

    def startTest(self, test):
        self.errors, self.failures, self.skipped = [], [], []
        listed = f"{type(test).__name__}.{test._testMethodName}" in DIFFERENCES
        signal.alarm(SECONDS_PER_DIFFERENCE if listed else SECONDS_PER_TEST)

    def stopTest(self, test):
        signal.alarm(0)
        faults = self.errors + self.failures
        verdict = "failed" if faults else "skipped" if self.skipped else "passed"
        why = faults[0][1].strip().splitlines()[-1][:160] if faults else ""
        print(test._testMethodName, verdict, why, file=self.out, flush=True)


def run_here(name, report):
    def expire(*_):
        raise AssertionError("no answer in time")

    signal.signal(signal.SIGALRM, expire)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    with open(report, "w") as out:
        unittest.TestSuite(map(CASES[name], public_tests(CASES[name]))).run(Reporter(out))


def run_apart(name):
    """Run one class in a process of its own, and return a verdict for each test."""
    with tempfile.TemporaryDirectory() as folder:
        (report := Path(folder, "report")).touch()
        command = [sys.executable, os.path.abspath(__file__), "--case", name, report]
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        subprocess.run(command, cwd=folder, timeout=SECONDS_PER_TEST * 8, **quiet)
        said = dict(line.split(" ", 1) for line in report.read_text().splitlines())
    tests = public_tests(CASES[name])
    return {f"{name}.{test}": said.get(test, "failed (not reached)") for test in tests}


def main(words):
    chosen = [name for name in CASES if not words or any(word in name for word in words)]
    with ThreadPoolExecutor(2) as threads:
        verdicts = {k: v for part in threads.map(run_apart, chosen) for k, v in part.items()}
    counts = Counter()
    for test, verdict in verdicts.items():
        outcome = verdict.split()[0]
        if test in DIFFERENCES and outcome == "failed":
            outcome = "different"
            print(f"{test} differs on purpose: {DIFFERENCES[test]}")
        elif outcome == "failed" or (test in DIFFERENCES and outcome == "passed"):
            outcome = "failed"
            print(
                test, verdict if test not in DIFFERENCES else "is listed as different, but passed"
            )
        counts[outcome] += 1
    print("{passed} passed, {failed} failed, {skipped} skipped".format_map(counts))
    return int(bool(counts["failed"]) or not counts["passed"])


multiprocessing.set_start_method("spawn", force=True)
CASES = build_cases()
globals().update(CASES)

if __name__ == "__main__":
    sys.exit(run_here(*sys.argv[2:]) if sys.argv[1:2] == ["--case"] else main(sys.argv[1:]))
