"""The contract: what every backend must do, tested as its users would see it.

The tests run scripts and commands in a new project's folder. The scripts import only Roving and
the standard library, so they run in an image that has nothing but Python.
"""

import json
import os
import signal
import subprocess
from collections.abc import Iterator
from pathlib import Path

import pytest

from roving.backends.testing._harness import Engine, User, eventually

_AWKWARD = [
    "a b", "it's", '"q"', "$(HOME)", "$$", "${PATH}", "`id`", "%s\\", "日本語", "", "-x", "1\n2",
]  # fmt: skip
BUSY = """
    import time, roving
    def work(x):
        if x == 0:
            print("from a worker")
            roving.log(by="worker")
        time.sleep(0.02)
    if __name__ == "__main__":
        print("begun")
        with roving.Pool(2) as pool:
            pool.apply(work, (0,))
            while not roving.should_stop():
                pool.map(work, range(1, 17), chunksize=1)
        (roving.run_dir() / "saved").write_text("in time")
"""
_TASKS = """
    import os, signal, socket, roving
    def closure(factor):
        return lambda x: factor * x
    def echo(connection):
        print("said in a worker")
        while (message := connection.recv()) is not None:
            connection.send(message)
        raise SystemExit(7)
    def read_data():
        return open("data/greeting.txt").read()
    def variable(name):
        return os.environ.get(name)
    def nested(count):
        with roving.Pool(1) as pool:
            return pool.map(abs, range(-count, 0))
    def die_first_time(first):
        if first.acquire(False):
            os.kill(os.getpid(), signal.SIGKILL)
        return "second try"
    def fail(message):
        raise KeyError(message)
    def double_each(inbox, outbox):
        for item in iter(inbox.get, None):
            outbox.put(2 * item)
    def meet(barrier):
        barrier.wait(120)
        return os.environ.get("ROVING_NODE_NAME"), socket.gethostname()
    def count_up(lock, shared, times):
        for _ in range(times):
            with lock:
                shared["count"] += 1
"""


def _drive(engine: Engine, user: User, *arguments: str) -> subprocess.CompletedProcess[str]:
    """Run the project's `script.py` here, with its workers on the engine."""
    user.write("tasks.py", _TASKS)
    variables = {"ROVING_BACKEND": engine.backend, **engine.variables}
    return user(*arguments, python=["script.py"], **variables)  # type: ignore[arg-type]


class _Fixtures:
    @pytest.fixture(autouse=True)
    def nothing_is_left_on_the_engine(self, engine: Engine) -> Iterator[None]:
        with engine.left_clear():
            yield

    @pytest.fixture
    def user(self, engine: Engine, tmp_path: Path) -> Iterator[User]:
        with User.at(engine, tmp_path) as user:
            yield user


class WorkersContract(_Fixtures):
    """What a backend must do for a driver outside it. A subclass needs an `engine` fixture."""

    def test_a_process_with_a_pipe(self, engine: Engine, user: User) -> None:
        """A `Process` runs in a job, and talks to its driver through a `Pipe`."""
        user.write(
            "script.py",
            """
            import os, roving, tasks
            if __name__ == "__main__":
                here, there = roving.Pipe()
                process = roving.Process(target=tasks.echo, args=(there,))
                process.start()
                there.close()
                for message in ("sent before it runs", os.urandom(20 << 20)):
                    here.send(message)
                    assert here.recv() == message
                here.send(None)
                try:
                    here.recv()
                except EOFError:
                    process.join()
                    print("it ended with", process.exitcode)
            """,
        )
        lines = _drive(engine, user).stdout.splitlines()
        assert sorted(lines) == ["it ended with 7", "said in a worker"]

    def test_a_pool(self, engine: Engine, user: User) -> None:
        """A pool's workers run in jobs, and see the project's code and data."""
        user.write("data/greeting.txt", "hello")
        user.write(
            "script.py",
            """
            import os, sys, roving, tasks
            if __name__ == "__main__":
                os.environ["MKL_CBWR"] = "COMPATIBLE"
                roving.init(env={"AWKWARD": sys.argv[1]})
                with roving.Pool(2) as pool:
                    assert pool.map(tasks.closure(3), range(1000)) == list(range(0, 3000, 3))
                    assert pool.apply(len, (pool.share(bytes(3 << 20)),)) == 3 << 20
                    assert pool.apply(tasks.read_data) == "hello"
                    assert pool.apply(tasks.variable, ("AWKWARD",)) == sys.argv[1]
                    assert pool.apply(tasks.variable, ("MKL_CBWR",)) == "COMPATIBLE"
                    assert pool.apply(tasks.nested, (2,)) == [2, 1]
                    assert pool.apply(tasks.die_first_time, (roving.Semaphore(1),)) == "second try"
                    try:
                        pool.apply(tasks.fail, ("its own words",))
                    except KeyError as error:
                        print(error, "in fail" in str(error.__cause__))
            """,
        )
        assert _drive(engine, user, " ; ".join(_AWKWARD)).stdout == "'its own words' True\n"

    def test_workers_inherit_the_programs_state(self, engine: Engine, user: User) -> None:
        """Workers see the driver's globals, as they would after a fork."""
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
        done = _drive(engine, user)
        results = [(number, "fast", "from the project") for number in (10, 20)]
        assert done.stdout == f"once\n{results} 2\n"
        assert (user.folder / "results.csv").read_text() == "1\n2\n"
        assert (user.folder / "run.log").read_text().endswith("task 1\ntask 2\n")

    def test_files_end_up_where_they_would_on_a_laptop(self, engine: Engine, user: User) -> None:
        """Files that workers write arrive in the driver's folder."""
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
        done = _drive(engine, user)
        assert done.stdout == "5000000 5000000 0 1\nnote-0 note-1\nold and new 5000000\n"

    def test_queues_between_workers(self, engine: Engine, user: User) -> None:
        """Queues carry items from one job to another."""
        user.write(
            "script.py",
            """
            import roving, tasks
            if __name__ == "__main__":
                first, middle, last = roving.Queue(), roving.SimpleQueue(), roving.Queue(4)
                pairs = (first, middle), (middle, last)
                stages = [roving.Process(target=tasks.double_each, args=pair) for pair in pairs]
                for stage in stages:
                    stage.start()
                for item in [*range(50), None]:
                    first.put(item)
                print([last.get(timeout=120) for _ in range(50)])
                middle.put(None)
                for stage in stages:
                    stage.join()
                    print(stage.exitcode)
            """,
        )
        assert _drive(engine, user).stdout == f"{list(range(0, 200, 4))}\n0\n0\n"

    def test_a_lock_and_a_manager_across_jobs_and_nodes(self, engine: Engine, user: User) -> None:
        """A lock guards a manager's object against workers in several jobs."""
        user.write(
            "script.py",
            """
            import roving, tasks
            if __name__ == "__main__":
                with roving.Manager() as manager, roving.Pool(4) as pool:
                    places = pool.map(tasks.meet, [roving.Barrier(4)] * 4, chunksize=1)
                    shared = manager.dict(count=0)
                    pool.starmap(tasks.count_up, [(roving.Lock(), shared, 20)] * 4, chunksize=1)
                    print(shared["count"], *(len(set(names)) for names in zip(*places)))
            """,
        )
        count, nodes, hostnames = map(int, _drive(engine, user).stdout.split())
        assert count == 80
        assert nodes >= engine.nodes
        assert hostnames >= engine.hostnames

    def test_nothing_outlives_a_drivers_sigkill(self, engine: Engine, user: User) -> None:
        """The engine has none of a driver's jobs left after the driver is killed."""
        program = "import roving; p = roving.Pool(2); p.wait_until_workers_up(); print(); input()"
        before = engine.jobs()
        driver = user.start(
            python=("-c", program), ROVING_BACKEND=engine.backend, **engine.variables
        )
        assert driver.stdout
        assert driver.stdout.readline() == "\n"
        assert len(engine.jobs() - before) >= 2
        driver.kill()
        eventually(lambda: engine.jobs() <= before, "its jobs to end", 60)


class RunsContract(_Fixtures):
    """What a backend must do for `roving run`. A subclass needs an `engine` fixture."""

    def test_from_submission_to_results(self, engine: Engine, user: User) -> None:
        """The commands that look after a run work at each stage of its life."""
        before = engine.jobs()
        user.write("busy.py", BUSY)
        name = f"busy-{os.urandom(2).hex()}"
        options = ["--on", engine.backend, "-v", user.volume, "--name", name]
        options += "--option", "supervised=true"
        said = user("run", *options, "--detach", "--", "python", "busy.py")
        assert (said.stdout, "Its run folder is" in said.stderr) == (f"{name}\n", True)
        assert "is still" in user("run", *options, "true", status=2).stderr
        user.working(name, 2)
        assert f"{name}  {engine.backend}" in " ".join(user("ls").stdout.split("\n"))

        user("scale", name, "4")
        workers = user.working(name, 4)
        assert all(0 < worker["busy_share"] <= 1 for worker in workers)
        is_spread = len({worker["host"] for worker in workers}) > 1
        assert is_spread or engine.nodes == engine.hostnames == 1
        assert "4 of 4 workers running" in user("status", name).stdout
        assert len(json.loads(user("status", name, "--json").stdout)["workers"]) == 4
        script = "cat busy.py - | tail -n 1; exit 5"
        for job in ([], ["--job", workers[0]["job"]]):
            assert (
                user("exec", name, *job, "--", "sh", "-c", script, input="in\n", status=5).stdout
                == "in\n"
            )

        follower = user.start("logs", "-f", name)
        assert follower.stdout
        assert follower.stdout.readline() == "begun\n"
        user("stop", name)
        assert follower.wait(120) == 0
        assert user.status(name)["state"] == "stopped"
        eventually(lambda: len(engine.jobs() - before) <= engine.jobs_left_by_stop)
        # A busy engine may have kept a worker waiting, and the driver then says why.
        lines = [
            line for line in user("logs", name).stdout.splitlines() if " pending: " not in line
        ]
        assert lines == ["begun", "from a worker"]
        user("fetch", name, "copy")
        assert (user.folder / "copy/saved").read_text() == "in time"
        assert (user.folder / "copy/metrics.jsonl").read_text() == '{"by": "worker"}\n'
        (log,) = (user.folder / "copy/logs").glob("job-*.log")
        assert user("logs", name, "--job", log.stem[4:]).stdout == "from a worker\n"

    def test_text_arrives_unchanged_and_a_secret_is_never_shown(
        self, engine: Engine, user: User
    ) -> None:
        """Arguments and variables survive quoting, and a secret stays hidden."""
        user.write(
            "show.py",
            """
            import json, os, sys, roving
            def seen():
                values = [os.environ[f"V{n}"] for n in range(len(sys.argv) - 1)]
                return values, os.environ["TOKEN"][::-1]
            if __name__ == "__main__":
                with roving.Pool(1) as pool:
                    roving.log(arguments=sys.argv[1:], driver=seen(), worker=pool.apply(seen))
                sys.exit(42)
            """,
        )
        word = os.urandom(8).hex()
        secret = f"{word} '$(X)\""
        variables = [f"--env=V{number}={text}" for number, text in enumerate(_AWKWARD)]
        words = "--on", engine.backend, "--name", "show", *variables, "--secret", "TOKEN"
        command = "--", "python", "show.py", *_AWKWARD
        shown = user("run", *words, "--dry-run", *command, TOKEN=secret)
        assert "show.py" in shown.stdout
        done = user("run", *words, *command, TOKEN=secret, status=42)
        seen = [_AWKWARD, secret[::-1]]
        logged = json.loads((user.folder / "runs/show/metrics.jsonl").read_text())
        assert logged == {"arguments": _AWKWARD, "driver": seen, "worker": seen}
        kept = [path.read_bytes() for path in user.folder.parent.rglob("*") if path.is_file()]
        assert word not in repr((shown, done, kept, engine.public_records()))

    def test_submit_gives_a_functions_value_or_its_error(self, engine: Engine, user: User) -> None:
        """`roving.submit` brings a function's value or exception back."""
        user.write(
            "script.py",
            """
            import functools, sys, roving
            def compute(divisor):
                print("computing")
                roving.log(divisor=divisor)
                return 6 / divisor
            if __name__ == "__main__":
                calls = (functools.partial(compute, divisor) for divisor in (2, 0))
                good, bad = (roving.submit(call, on=sys.argv[1]) for call in calls)
                try:
                    bad.result()
                except ZeroDivisionError:
                    print("raised")
                print(good.result())
                again = roving.Run(good.name)
                print(again.status().state, again.result(), repr(again.logs()), again.metrics())
            """,
        )
        printed = user(engine.backend, python=["script.py"]).stdout
        assert printed == "raised\n3.0\nfinished 3.0 'computing\\n' [{'divisor': 2}]\n"

    def test_a_run_outlives_its_terminal_and_is_found_from_another_machine(
        self, engine: Engine, user: User
    ) -> None:
        """A run goes on without its submitter, and is found without the index."""
        user.write("busy.py", BUSY)
        terminal = user.start(
            "run", "--on", engine.backend, "--name", "lasting", "python", "busy.py"
        )
        assert terminal.stdout
        assert terminal.stdout.readline() == "begun\n"
        terminal.send_signal(signal.SIGKILL)
        user.working("lasting", 2)
        elsewhere = str(user.folder.parent / "other")
        assert "lasting" in user("ls", "--on", engine.backend, ROVING_HOME=elsewhere).stdout
        assert (
            "is still running"
            in user("run", "--on", engine.backend, "--name", "lasting", "true", status=2).stderr
        )
        user("stop", "lasting", "--on", engine.backend, ROVING_HOME=elsewhere)
        assert (user.folder / "runs/lasting/saved").read_text() == "in time"

    def test_a_sweep_redoes_only_what_did_not_finish(self, engine: Engine, user: User) -> None:
        """A sweep that is run again keeps the results that it has."""
        user.write("trial.py", "import roving, sys\nroving.log(score=6 / int(sys.argv[1]))")
        words = ["sweep", "--on", engine.backend, "--grid", "n=0..2", "--metric", "score", "--json"]
        if engine.sweeps_on_volume:
            words += "-v", user.volume
        words += "--name", f"sweep-{os.urandom(2).hex()}", "--", "python", "trial.py", "{n}"
        runs = json.loads(user(*words, status=1).stdout)["runs"]
        assert [(run["state"], run["metrics"]) for run in runs] == [
            ("finished", {"score": 6}),
            ("finished", {"score": 3}),
            ("failed", {}),
        ]
        user.write("trial.py", "import roving\nroving.log(score=4)")
        runs = json.loads(user(*words).stdout)["runs"]
        assert [(run["parameters"]["n"], run["metrics"]["score"]) for run in runs] == [
            ("1", 6),
            ("0", 4),
            ("2", 3),
        ]

    def test_the_doctor_finds_nothing_wrong_with_a_sound_target(
        self, engine: Engine, user: User
    ) -> None:
        """`roving doctor` passes on an engine that works."""
        findings = json.loads(
            user("doctor", "--on", engine.backend, "-v", user.volume, "--json").stdout
        )
        sound = [finding["topic"] for finding in findings if finding["level"] == "ok"]
        assert {"Access", "Workers", "CPU", "GPUs"} <= set(sound)
        assert sound.count("Files") >= 2
