"""A program whose processes share files. It prints the same with `multiprocessing` as with Roving.

Its first argument names the module, and the second is the size of `weights.bin`.
"""

import glob
import importlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

WORKERS = 2


def prepare(folder):
    shutil.copy(__file__, folder)
    (folder / "params.json").write_text("old")
    (folder / "old.json").write_text('{"old": true}')


def begin(*shared):
    global lock, barrier
    lock, barrier = shared


def read_inputs():
    weights = Path("weights.bin").read_bytes()
    return subprocess.getoutput("cat params.json"), len(weights), weights[-1], glob.glob("gone*")


def add_entry(name, key):
    with lock:
        entries = json.loads(Path(name).read_text()) if os.path.exists(name) else {}
        Path(name).write_text(json.dumps({**entries, key: True}))


def add_lines(number):
    with lock:
        is_new = not os.path.exists("table.txt")
        with open("table.txt", "a") as table:
            table.write("name value\n" * is_new + f"row {number}\n")
        with open("repeated.txt", "a") as table:
            table.write("x y\n1 2\n")
        return len(Path("table.txt").read_text().splitlines())


def write_part(number):
    os.makedirs("parts", exist_ok=True)
    Path(f"parts/{number}").write_text(str(number))


def sum_parts():
    return sum(int(Path(name).read_text()) for name in glob.glob("parts/*"))


def together(task):
    """Run tasks two at a time, so that each worker has half of them."""
    barrier.wait()
    return task[0](*task[1:])


def main(mp, size):
    with mp.Pool(WORKERS, begin, (mp.Lock(), mp.Barrier(WORKERS))) as pool:

        def run(tasks):
            pairs = (tasks[n : n + WORKERS] for n in range(0, len(tasks), WORKERS))
            return [result for pair in pairs for result in pool.map(together, pair, 1)]

        run([(int,)] * WORKERS)
        for turn in range(3):
            Path("params.json").write_text(str(turn))
            Path("weights.bin").write_bytes(bytes([turn]) * size)
            Path(f"gone{turn}").touch()
            print("inputs", run([(read_inputs,)] * WORKERS))
            os.remove(f"gone{turn}")
        for name in ("old.json", "new.json"):
            run([(add_entry, name, str(key)) for key in range(12)])
            print(name, sorted(json.loads(Path(name).read_text())))
        for turn in range(2):
            run([(write_part, 6 * turn + number) for number in range(6)])
            print("parts", run([(sum_parts,)] * WORKERS))
        print("lines seen", sorted(run([(add_lines, number) for number in range(8)])))
    for name in ("table.txt", "repeated.txt"):
        print(name, sorted(Path(name).read_text().splitlines()))
    print(sorted(name for name in os.listdir() if name != "__pycache__"))


if __name__ == "__main__":
    main(importlib.import_module(sys.argv[1]), int(sys.argv[2]))
