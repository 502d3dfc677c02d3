"""Pipes, queues, locks and values against the standard library's, and a long `imap`'s memory."""

from collections.abc import Iterator

from benchmarks.harness import OURS, Figure, apart, compare

STANDARD = "multiprocessing"
PROBES = "benchmarks.messages_probe"
SHARED_USES = {
    "enter and leave a Lock": "lock",
    "acquire and release a Lock": "lock_calls",
    "enter and leave a Semaphore": "semaphore",
    "write a Value": "value",
    "write an Array's element": "array",
    "add to a Value that two processes contend for": "counter",
}


def contenders(probe: str, *arguments: str) -> dict:
    return {peer: apart(PROBES, probe, peer, *arguments) for peer in (OURS, STANDARD)}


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
    for name, use in SHARED_USES.items():
        cost = contenders("shared_cost", use)
        yield from compare(f"CPU to {name}", "ns", cost, at_most={STANDARD: 5})
    for name, use in (("locks", "lock"), ("Value writes", "value"), ("Array writes", "array")):
        yield from compare(
            f"{name} while their creator computes",
            "a second",
            contenders("shared_rate", use),
            at_least={STANDARD: 1 / 5},
            rounds=3,
        )
    growth = [apart(PROBES, "imap_growth", OURS)() for _ in range(3)]
    yield Figure("memory gained over a million imap tasks", growth, "MB", at_most=10)
