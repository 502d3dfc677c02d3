"""What every backend must do for a driver that is outside it."""

import os

import engines
import pytest
from engines import BACKENDS, CONTAINERS, REMOTE, WITH_NODES, eventually

import roving

AWKWARD = """a "b" 'c' $(HOME) $$ ${X} `id` \\ % ; 日本語\nsecond line"""


@pytest.fixture(params=BACKENDS)
def backend(request, use):
    use(request.param, env={"AWKWARD": AWKWARD}, **engines.to_spread(request.param))
    return request.param


def test_a_process_with_a_pipe(backend, tasks, capfd):
    here, there = roving.Pipe()
    process = roving.Process(target=tasks.echo, args=(there,))
    process.start()
    there.close()
    for message in ("sent before it runs", os.urandom(20 << 20)):
        here.send(message)
        assert here.recv() == message
    here.send(None)
    with pytest.raises(EOFError):
        here.recv()
    process.join()
    assert process.exitcode == 7
    assert "said in a worker" in capfd.readouterr().out


def test_a_pool(backend, tasks, monkeypatch):
    monkeypatch.setenv("MKL_CBWR", "COMPATIBLE")
    with roving.Pool(2) as pool:
        assert pool.map(tasks.closure(3), range(1000)) == list(range(0, 3000, 3))
        assert pool.apply(len, (pool.share(bytes(3 << 20)),)) == 3 << 20
        assert pool.apply(tasks.read_data) == "hello\n"
        assert pool.apply(tasks.variable, ("AWKWARD",)) == AWKWARD
        assert pool.apply(tasks.variable, ("MKL_CBWR",)) == "COMPATIBLE"
        assert pool.apply(tasks.nested, (2,)) == [2, 1]
        assert pool.apply(tasks.die_first_time, (roving.Semaphore(1),)) == "second try"
        with pytest.raises(KeyError, match="its own words") as caught:
            pool.apply(tasks.fail, ("its own words",))
        assert "in fail" in str(caught.value.__cause__)


@pytest.mark.parametrize("backend", BACKENDS)
def test_workers_inherit_the_programs_state(backend, user):
    user.write("data/words.txt", "from the project")
    user.write(
        "settings.py", "import pathlib\nDATA, RATE = pathlib.Path(__file__).parent / 'data', 1"
    )
    user.write(
        "script.py",
        """
        import logging, os, roving, settings
        print("once")
        WORDS = {"path": os.path.abspath("data/words.txt")}
        TABLE, COUNTS, results = None, {"done": roving.Value("i", 0)}, open("results.csv", "w")
        def work(index):
            with COUNTS["done"].get_lock():
                COUNTS["done"].value += 1
            print(index, file=results)
            logging.info("task %d", index)
            texts = open(WORDS["path"]).read(), (settings.DATA / "words.txt").read_text()
            return TABLE[index] * settings.RATE, os.environ["MODE"], *{*texts}
        if __name__ == "__main__":
            logging.basicConfig(filename="run.log", format="%(message)s")
            logging.root.setLevel("INFO")
            TABLE, settings.RATE, os.environ["MODE"] = list(range(100_000)), 10, "fast"
            with roving.Pool(1) as pool:
                print(pool.map(work, [1, 2]), COUNTS["done"].value)
        """,
    )
    image = {"ROVING_IMAGE": engines.BASE_IMAGE} if backend in CONTAINERS else {}
    done = user(python=("script.py",), ROVING_BACKEND=backend, **image)
    results = [(number, "fast", "from the project") for number in (10, 20)]
    assert done.stdout == f"once\n{results} 2\n"
    assert (user.folder / "results.csv").read_text() == "1\n2\n"
    assert (user.folder / "run.log").read_text().endswith("task 1\ntask 2\n")


@pytest.mark.parametrize("backend", BACKENDS)
def test_files_end_up_where_they_would_on_a_laptop(backend, user):
    user.write("model.txt", "old")
    user.write(
        "script.py",
        """
        import os, roving, subprocess
        from pathlib import Path
        def save(index, barrier):
            barrier.wait()
            os.makedirs("out", exist_ok=True)
            subprocess.run(f"head -c 5000000 /dev/zero > out/{index}", shell=True)
            with open("results.csv", "a") as file:
                print(index, file=file)
            (roving.run_dir() / f"note-{index}").touch()
            return f"out/{index}"
        def train():
            text = Path("model.txt").read_text() + Path("rate.txt").read_text()
            global model  # It is still open as the worker is terminated.
            model = open("model.txt", "w")
            print(text, os.path.getsize("out/1"), "." * (2 << 20), file=model, flush=True)
        if __name__ == "__main__":
            with roving.Pool(2) as pool:
                names = pool.starmap(save, enumerate([roving.Barrier(2)] * 2), chunksize=1)
                print(*map(os.path.getsize, names), *sorted(open("results.csv").read().split()))
                print(*sorted(os.listdir(roving.run_dir())))
            Path("rate.txt").write_text(" and new")
            with roving.Pool(1) as pool:
                pool.apply(train)
            print(Path("model.txt").read_text().rstrip(". \\n"))
        """,
    )
    image = {"ROVING_IMAGE": engines.BASE_IMAGE} if backend in CONTAINERS else {}
    done = user(python=("script.py",), ROVING_BACKEND=backend, **image)
    assert done.stdout == "5000000 5000000 0 1\nnote-0 note-1\nold and new 5000000\n"


def test_queues_between_workers(backend, tasks):
    first, middle, last = roving.Queue(), roving.SimpleQueue(), roving.Queue(4)
    stages = [
        roving.Process(target=tasks.double_each, args=a) for a in [(first, middle), (middle, last)]
    ]
    for stage in stages:
        stage.start()
    for item in [*range(50), None]:
        first.put(item)
    assert [last.get(timeout=120) for _ in range(50)] == list(range(0, 200, 4))
    middle.put(None)
    for stage in stages:
        stage.join()
        assert stage.exitcode == 0


def test_a_lock_and_a_manager_across_jobs_and_nodes(backend, tasks):
    with roving.Manager() as manager, roving.Pool(4) as pool:
        places = pool.map(tasks.meet, [roving.Barrier(4)] * 4, chunksize=1)
        shared = manager.dict(count=0)
        pool.starmap(tasks.count_up, [(roving.Lock(), shared, 20)] * 4, chunksize=1)
        assert shared["count"] == 80
    nodes, hosts, _ = map(set, zip(*places, strict=True))
    assert len(hosts) == 4 or backend not in CONTAINERS
    assert len(nodes) > 1 or backend not in WITH_NODES


@pytest.mark.parametrize("backend", REMOTE)
def test_nothing_outlives_a_drivers_sigkill(backend, user):
    program = "import roving; p = roving.Pool(2); p.wait_until_workers_up(); print(); input()"
    before = engines.jobs()
    image = {"ROVING_IMAGE": engines.BASE_IMAGE} if backend in CONTAINERS else {}
    driver = user.start(python=("-c", program), ROVING_BACKEND=backend, **image)
    assert driver.stdout.readline() == "\n"
    assert len(engines.jobs() - before) >= 2
    driver.kill()
    eventually(lambda: engines.jobs() <= before, "its jobs to end", 60)
