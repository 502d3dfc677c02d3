"""Tasks, queues, `roving.log` and `impala`, with a round trip of 20 ms between driver and jobs.

Each worker is in a job of its own, with a real supervisor and a TLS link through `delay`'s proxy.
`map` is a new pool's first call, of 400 tasks that sleep, on two workers. Items and lines are timed
from the submission of one task that handles 20,000 to its result. `impala` is set up as in the
`gradients` suite, and is compared with itself over the same proxy with no delay.
"""

from collections.abc import Iterator

from benchmarks.harness import OURS, Figure, apart, compare

PROBES = "benchmarks.distance_probe"
MILLISECONDS = 20
ROUNDS = 3
SHARES = {"map of 10 ms tasks": "map", "map of 10 ms tasks, with timeout=": "map_timeout"}
RATES = {
    "small items that a worker puts, Queue": "puts",
    "small items that a worker gets, Queue": "gets",
    "small items that a worker puts, Queue(1000)": "bounded_puts",
    "small items that a worker gets, Queue(1000)": "bounded_gets",
    "a worker's calls of roving.log": "log",
}


def samples(probe: str) -> list[float]:
    return [apart(PROBES, probe, MILLISECONDS)() for _ in range(ROUNDS)]


def figures() -> Iterator[Figure]:
    for name, probe in SHARES.items():
        yield Figure(name, samples(probe), "x the ideal speed", at_least=0.85)
    for name, probe in RATES.items():
        yield Figure(name, samples(probe), "a second", at_least=5000)
    yield from compare(
        "impala steps learnt from a second, CartPole-v1",
        "steps/s",
        {OURS: apart(PROBES, "impala", MILLISECONDS), "no delay": apart(PROBES, "impala", 0)},
        at_least={"no delay": 0.8},
        rounds=ROUNDS,
    )
