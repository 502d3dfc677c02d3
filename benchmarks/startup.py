"""What a newcomer waits for first: the import, and the command line's help."""

import subprocess
import sys
import time
from collections.abc import Callable, Iterator

from benchmarks.harness import Figure, in_turn, medians

ROUNDS = 21


def milliseconds(*words: str) -> Callable[[], float]:
    def measure() -> float:
        start = time.perf_counter()
        subprocess.run([sys.executable, *words], check=True, stdout=subprocess.DEVNULL)
        return 1000 * (time.perf_counter() - start)

    return measure


def figures() -> Iterator[Figure]:
    programs = {
        "bare Python": milliseconds("-c", "pass"),
        "import": milliseconds("-c", "import roving"),
        "help": milliseconds("-m", "roving", "--help"),
    }
    samples = in_turn(programs, ROUNDS)
    bare, importing, helping = samples.values()
    extra = [ours - theirs for ours, theirs in zip(importing, bare, strict=True)]
    yield Figure("import roving", extra, "ms over bare Python", at_most=50)
    yield Figure("roving --help", helping, "ms", at_most=300, detail=medians(samples, "ms"))
