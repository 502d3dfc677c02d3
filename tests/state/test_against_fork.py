"""Generated programs give the same output under the standard library's fork and under Roving.

Each program keeps values in several places, changes them at several moments, and has workers read
and change them. `FORK_SEEDS=200 pytest` tries more programs than usual.
"""

import os
import random
import subprocess
import sys

import pytest

SEEDS = int(os.environ.get("FORK_SEEDS", 6))

# The statement that makes a place, and the expression that reads or assigns it.
PLACES = [
    ("{n} = {v}", "{n}"),
    ("{n} = {{'deep': [{v}]}}", "{n}['deep'][0]"),
    ("{n} = types.SimpleNamespace(x={v})", "{n}.x"),
    ("class {n}:\n    x = {v}", "{n}.x"),
    ("class {n}_:\n    x = {v}\nclass {n}({n}_): pass", "{n}.x"),
    ("@dataclasses.dataclass\nclass {n}_:\n    x: int\n{n} = {n}_({v})", "{n}.x"),
    ("def {n}(): pass\n{n}.x = {v}", "{n}.x"),
    ("def {n}(memo=[{v}]): return memo", "{n}()[0]"),
    ("def {n}_(box):\n    return lambda: box\n{n} = {n}_([{v}])", "{n}()[0]"),
    ("{n}_ = [{v}]\n{n} = {{'same': {n}_}}", "{n}['same'][0]"),
    ("{n} = {{'lock': threading.Lock(), 'x': {v}}}", "{n}['x']"),
    ("{n} = bytearray(200_000)", "{n}[-1]"),
    ("{n} = mp.Value('i', {v})", "{n}.value"),
    ("{n} = {{'raw': mp.RawArray('i', [{v}])}}", "{n}['raw'][0]"),
    ("class {n}:\n    array = mp.Array('i', [{v}])", "{n}.array[0]"),
]
IMPORTS = "import dataclasses, functools, threading, types\nimport MODULE as mp\n"
TASKS = """
class Tally:
    def __init__(self): self.seen = 0
    def add(self, x):
        self.seen += x
        return self.seen
def append(items, x):
    items.append(x)
    return len(items)
def send(queue):
    change(0)
    queue.put(read(0))
"""
USES = [
    "with mp.Pool(2) as pool:\n    {late}\n    print(pool.map(read, range(3)))",
    "with mp.Pool(1, change, (0,)) as pool:\n    print(pool.apply(read, (0,)))",
    "with mp.Pool(1) as pool:\n    pool.map(change, range(2))\n    print(pool.apply(read, (0,)))",
    "with mp.Pool(2) as pool:\n    print(pool.map(Tally().add, range({v})))",
    "with mp.Pool(2) as pool:\n    print(list(pool.imap(Tally().add, range({v}), 3)))",
    "with mp.Pool(2) as pool:\n    print(list(pool.imap(functools.partial(append, []), range(9))))",
    "with mp.Pool(2) as pool:\n    print(pool.starmap(append, zip([[]] * {v}, range({v}))))",
    "queue = mp.Queue()\nprocess = mp.Process(target=send, args=(queue,))\nprocess.start()\n"
    "print(queue.get())\nprocess.join()",
]


def indent(lines):
    return "".join(f"    {line}\n" for each in lines for line in each.splitlines())


def generate(seed):
    """The source of a script, and of the module `settings` that it imports."""
    rng = random.Random(seed)
    script, module, places = [IMPORTS, "import settings\nprint('top')"], [IMPORTS], []
    for number, (making, place) in enumerate(rng.sample(PLACES, 10)):
        name = f"place{number}"
        making, place = making.format(n=name, v=rng.randrange(100)), place.format(n=name)
        home = rng.choice(["script", "module", "imported"])
        (script if home == "script" else module).append(making)
        if home == "imported":
            script.append(f"from settings import {name}")
        places.append(f"settings.{place}" if home == "module" else place)

    def assign(count):
        return [f"{place} = {rng.randrange(100)}" for place in rng.sample(places, count)]

    declare = f"global {', '.join(f'place{number}' for number in range(10))}"
    changes = [f"{place} += 1" for place in rng.sample(places, 5)]
    script += [*assign(3), TASKS, f"def change(_):\n{indent([declare, *changes])}"]
    script.append(f"def read(_): return {', '.join(places)}")
    is_guarded = seed % 3 > 0
    steps = []
    for use in rng.sample(USES, 3):
        # Without a guard, Roving's functions bring the globals of their call.
        late = "pass" if not is_guarded else assign(1)[0]
        steps += [*assign(3), use.format(late=late, v=rng.randrange(9, 99)), "print(read(0))"]
    script.append(f"def main():\n{indent([declare, *steps])}")
    ending = [*assign(2), "main()"]
    script.append(
        f"if __name__ == '__main__':\n{indent(ending)}" if is_guarded else "\n".join(ending)
    )
    return "\n".join(script), "\n".join(module)


def run(folder, sources, library):
    (folder := folder / library).mkdir()
    prelude = "import multiprocessing; multiprocessing.set_start_method('fork')\n"
    script, module = (source.replace("MODULE", library) for source in sources)
    (folder / "script.py").write_text(prelude * (library == "multiprocessing") + script)
    (folder / "settings.py").write_text(module)
    command = [sys.executable, "-u", "script.py"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=90)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("seed", range(SEEDS))
@pytest.mark.one_pass
def test_a_generated_program_prints_the_same_as_under_fork(seed, tmp_path):
    sources = generate(seed)
    expected = run(tmp_path, sources, "multiprocessing")
    assert len(expected.splitlines()) == 7
    assert run(tmp_path, sources, "roving") == expected, sources[0]
