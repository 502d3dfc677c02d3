"""Pipes and queues against the standard library's, and the memory of a long `imap`."""

from collections.abc import Iterator

from benchmarks.harness import OURS, Figure, apart, compare

STANDARD = "multiprocessing"
PROBES = "benchmarks.messages_probe"


def contenders(probe: str) -> dict:
    return {peer: apart(PROBES, probe, peer) for peer in (OURS, STANDARD)}


def figures() -> Iterator[Figure]:
    yield from compare(
        "Pipe round trip", "µs", contenders("pipe_round_trip"), at_most={STANDARD: 1.2}
    )
    for name, probe in (("Queue", "queue_items"), ("Queue(100)", "bounded_queue_items")):
        yield from compare(
            f"small items, {name}", "a second", contenders(probe), at_least={STANDARD: 1}
        )
    for name, probe in (("Pipe", "pipe_arrays"), ("Queue", "queue_arrays")):
        yield from compare(
            f"64 MB arrays, {name}", "MB/s", contenders(probe), at_least={STANDARD: 4}, rounds=3
        )
    growth = [apart(PROBES, "imap_growth", OURS)() for _ in range(3)]
    yield Figure("memory gained over a million imap tasks", growth, "MB", at_most=10)
