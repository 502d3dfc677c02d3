"""The pool against the standard library's, and against Ray's tasks for large arguments."""

from collections.abc import Iterator

from benchmarks.harness import OURS, Figure, apart, compare, in_turn, medians

STANDARD = "multiprocessing"


def contenders(probe: str, *others: str) -> dict:
    return {peer: apart("benchmarks.pool_probe", probe, peer) for peer in (OURS, STANDARD, *others)}


def absolute(name: str, unit: str, probe: str, **target: float) -> Figure:
    samples = in_turn(contenders(probe), rounds=5)
    return Figure(name, samples[OURS], unit, detail=medians(samples, unit), **target)


def figures() -> Iterator[Figure]:
    yield from compare(
        "empty apply_async tasks", "a second", contenders("throughput"), at_least={STANDARD: 5}
    )
    yield from compare(
        "round trip of apply", "µs", contenders("round_trip"), at_most={STANDARD: 0.5}
    )
    yield absolute("efficiency on 1 ms tasks", "", "efficiency", at_least=0.92)
    yield from compare(
        "64 MB arguments",
        "MB/s",
        contenders("large_arguments", "ray"),
        at_least={STANDARD: 8, "ray": 1},
        rounds=3,
    )
    yield from compare(
        "new pool to first result",
        "ms",
        contenders("first_result"),
        at_most={STANDARD: 2.5},
        rounds=9,
    )
    yield absolute("memory of an idle worker", "MB", "idle_memory", at_most=30)
