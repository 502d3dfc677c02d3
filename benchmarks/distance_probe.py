"""One measurement over a delayed link. Its arguments are its name and the round trip in ms."""

import os
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import roving
from benchmarks import delay, gradients_probe

WORKERS = 2
TASKS, TASK_SECONDS = 400, 0.01
ITEMS = 20_000


def share_of_ideal(**options: float) -> float:
    with roving.Pool(WORKERS) as pool:
        pool.wait_until_workers_up()
        began = time.perf_counter()
        pool.map(time.sleep, [TASK_SECONDS] * TASKS, **options)
        return TASKS * TASK_SECONDS / WORKERS / (time.perf_counter() - began)


def put_all(items) -> None:
    for index in range(ITEMS):
        items.put(index)


def get_all(items) -> None:
    if [items.get() for _ in range(ITEMS)] != list(range(ITEMS)):
        raise RuntimeError("The items did not all come in order.")


def log_all() -> None:
    for index in range(ITEMS):
        roving.log(step=index, loss=0.25)


def items_a_second(in_worker, in_driver, maxsize: int = 0) -> float:
    items = roving.Queue(maxsize)
    with roving.Pool(1) as pool:
        pool.wait_until_workers_up()
        began = time.perf_counter()
        task = pool.apply_async(in_worker, (items,))
        in_driver(items)
        task.get()
        return ITEMS / (time.perf_counter() - began)


def lines_a_second() -> float:
    with tempfile.TemporaryDirectory() as folder:
        os.environ["ROVING_RUN_DIR"] = folder
        with roving.Pool(1) as pool:
            pool.wait_until_workers_up()
            began = time.perf_counter()
            pool.apply(log_all)
            seconds = time.perf_counter() - began
            return Path(folder, "metrics.jsonl").read_bytes().count(b"\n") / seconds


PROBES = {
    "map": share_of_ideal,
    "map_timeout": partial(share_of_ideal, timeout=60),
    "puts": partial(items_a_second, put_all, get_all),
    "gets": partial(items_a_second, get_all, put_all),
    "bounded_puts": partial(items_a_second, put_all, get_all, 1000),
    "bounded_gets": partial(items_a_second, get_all, put_all, 1000),
    "log": lines_a_second,
    "impala": partial(gradients_probe.rate, "impala"),
}

if __name__ == "__main__":
    delay.install(float(sys.argv[2]))
    print(PROBES[sys.argv[1]]())
