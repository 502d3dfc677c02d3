"""Workers see the state that the program had when they started, as if they had been forked."""

import textwrap

import pytest


def write(folder, **modules):
    for name, source in modules.items():
        (folder / f"{name}.py").write_text(textwrap.dedent(source))


def test_globals_class_attributes_and_function_state_are_those_of_the_start(scripts):
    source = """
        import numpy as np, roving
        SCALE, OPTIONS, TABLE = 1, {"rate": [1]}, None
        class Model:
            depth, seen = 1, []
            class Inner:
                width = 1
        def counted(memo={}):
            return counted.calls, memo
        def read(_):
            state = SCALE, OPTIONS, TABLE.sum(), Model.depth, Model.seen, Model.Inner.width
            return *state, counted(), globals()["LATE"]
        def main():
            global SCALE, TABLE, LATE
            SCALE, TABLE, LATE = 10, np.ones(3, int), "late"
            OPTIONS["rate"].append(2)
            Model.depth, Model.Inner.width, counted.calls = 2, 3, 4
            Model.seen.append("a")
            counted()[1]["key"] = 5
            with roving.Pool(1, maxtasksperchild=1) as pool:
                SCALE = Model.depth = "too late"
                print(*{str(list(map(str, each))) for each in pool.map(read, range(2))})
        if __name__ == "__main__":
            main()
    """
    expected = [10, {"rate": [1, 2]}, 3, 2, ["a"], 3, (4, {"key": 5}), "late"]
    assert scripts.output(source) == str(list(map(str, expected)))


def test_the_projects_modules_have_the_drivers_values_and_share_its_objects(scripts, tmp_path):
    write(
        tmp_path,
        config="""
            UNSET, OPTIONS, PLUGINS, SEED = object(), {}, [], 0
            class Net:
                layers = 1
                def act(self): return "original"
            def memoize(function):
                cache = {}
                def call(key): return cache.setdefault(key, function(key))
                return call
            @memoize
            def seed_when_first_asked(key): return SEED
            def describe(option=UNSET): return option is UNSET
            def activate(x): return "original"
        """,
        plugin="import config; config.PLUGINS.append('plugin')",
        late="import config; config.SEED = -1",
    )
    source = """
        import functools, config, plugin, roving
        from config import OPTIONS
        def read():
            OPTIONS["worker"] = 1
            __import__("late")
            return (config.OPTIONS, config.PLUGINS, config.SEED, config.Net.layers,
                    config.Net().act(), config.seed_when_first_asked(0), config.describe(),
                    config.activate(0))
        if __name__ == "__main__":
            __import__("late")
            config.SEED = 3
            config.seed_when_first_asked(0)
            config.SEED, config.Net.layers, OPTIONS["driver"] = 7, 2, 1
            config.Net.act = lambda self: "patched"
            config.activate = functools.wraps(config.activate)(lambda x: "wrapped")
            with roving.Pool(1) as pool:
                print(pool.apply(read))
    """
    expected = {"driver": 1, "worker": 1}, ["plugin"], 7, 2, "patched", 3, True, "wrapped"
    assert scripts.output(source) == str(expected)


@pytest.mark.parametrize("home", ["script", "module"])
def test_state_that_plain_pickle_would_lose_is_copied_as_it_is(scripts, tmp_path, home):
    definitions = """
        import abc, contextvars, enum, functools, weakref, numpy as np
        @functools.lru_cache(8)
        def settings(name, *, version=0): return {}
        @functools.cache
        def square(x): return SCALE * x * x
        @functools.singledispatch
        def show(value): return "other"
        class Plugin(abc.ABC):
            instances = weakref.WeakSet()
        class Forgetful:
            def __getstate__(self): return {}
        class Node:
            def __init__(self, name): self.name, self.next = name, set()
            def __hash__(self): return hash(self.name)
        class Metres(np.ndarray): pass
        class Mode(enum.Enum):
            FAST = 1
        SCALE, CURRENT, HELD = 1, contextvars.ContextVar("current"), []
    """
    write(tmp_path, library=definitions)
    source = f"""
        {definitions if home == "script" else "from library import *"}
        import roving, {"__main__ as library" if home == "script" else "library"}
        class First(Plugin): pass
        class Second(Plugin): pass
        def read():
            forgetful, node, metres = HELD
            for length in range(3000):
                (node,) = node.next
            return (settings("a", version=1), square(2), square(3), show(1), issubclass(int, Plugin),
                    [each.__name__ for each in Plugin.__subclasses__()], len(Plugin.instances),
                    forgetful.table, node.name, metres.unit, CURRENT.get(), Mode.FAST.note)
        def main():
            settings("a", version=1)["rate"], _, library.SCALE = 2, square(2), 10
            show.register(int, lambda value: "int")
            Plugin.register(int), Plugin.instances.add(kept := First()), CURRENT.set("set")
            nodes = [Node(number) for number in range(3000)]
            for number, node in enumerate(nodes):
                node.next.add(nodes[number - 1])
            HELD.extend([Forgetful(), nodes[7], np.ones(1).view(Metres)])
            HELD[0].table, HELD[2].unit, Mode.FAST.note = "table", "m", "note"
            with roving.Pool(1) as pool:
                print(pool.apply(read))
        if __name__ == "__main__":
            main()
    """  # noqa: E501
    subclasses = ["First", "Second"]
    expected = {"rate": 2}, 4, 90, "int", True, subclasses, 1, "table", 7, "m", "set", "note"
    assert scripts.output(source) == str(expected)


def test_objects_that_were_one_are_one_in_the_worker(scripts):
    source = """
        import numpy as np, roving
        inner = []
        FIRST, SECOND = {"list": inner}, (inner, "large" * 100_000)
        GRID = np.zeros((2, 3), int)
        COLUMN = GRID[:, 1]
        def change(argument):
            argument.append(1)
            COLUMN[:] = 7
            print(FIRST, SECOND[:1], GRID.tolist())
        if __name__ == "__main__":
            roving.Process(target=change, args=(inner,)).start()
    """
    assert scripts.output(source) == "{'list': [1]} ([1],) [[0, 7, 0], [0, 7, 0]]"


def test_shared_values_stay_shared_wherever_they_are_nested(scripts, tmp_path):
    write(tmp_path, counters="import roving\nclass Counts:\n    done = roving.Value('i', 0)")
    source = """
        import counters, roving, types
        STATE = {"deep": [types.SimpleNamespace(raw=roving.RawArray("i", 2), queue=roving.Queue())]}
        def work(index, total=roving.Value("i", 0)):
            STATE["deep"][0].raw[index] = index + 1
            STATE["deep"][0].queue.put(index)
            for value in (counters.Counts.done, total):
                with value.get_lock():
                    value.value += 1
        if __name__ == "__main__":
            with roving.Pool(2) as pool:
                pool.map(work, range(2))
            (state,) = STATE["deep"]
            print(state.raw[:], {state.queue.get(), state.queue.get()})
            print(counters.Counts.done.value, work.__defaults__[0].value)
    """
    assert scripts.output(source) == "[1, 2] {0, 1}\n2 2"


def test_views_of_shared_memory_stay_views(scripts, direct):
    source = """
        import ctypes, numpy as np, roving
        from roving.shared_memory import SharedMemory
        raw = roving.RawArray(ctypes.c_int32 * 2, 2)
        grid, row = np.ctypeslib.as_array(raw), raw[1]
        def work(column):
            grid[0, 0], row[1], column[0], named[0], mapped[1] = 1, 2, 3, 4, 5
        if __name__ == "__main__":
            block = SharedMemory(create=True, size=8)
            named = np.ndarray(1, "i8", block.buf)
            mapped = np.memmap("mapped", "i8", "w+", shape=2)
            process = roving.Process(target=work, args=(grid[:, 1],))
            process.start()
            process.join()
            print(grid.tolist(), named[0], mapped.tolist())
            del named
            block.unlink()
    """
    assert scripts.output(source) == "[[1, 3], [0, 2]] 4 [0, 5]"


def test_top_level_effects_happen_once_and_open_files_are_shared(scripts, tmp_path):
    write(
        tmp_path,
        journal="""
            import logging
            print("importing")
            file = open("journal.txt", "w")
            logging.basicConfig(filename="run.log", filemode="w", format="%(message)s")
            def note(text):
                print(text, file=file, flush=True)
                logging.warning(text)
        """,
    )
    (tmp_path / "input.txt").write_text("header\nfirst\n")
    source = """
        import csv, os, journal, roving
        print("starting")
        os.mkdir("made once")
        table = open("table.csv", "w", newline="")
        writer = csv.writer(table, delimiter=";")
        writer.writerow(["x", "y"])
        lines = open("input.txt")
        lines.readline()
        def work(x):
            writer.writerow([x, lines.readline().strip()])
            journal.note("worker")
        if __name__ == "__main__":
            journal.note("before")
            with roving.Pool(1, maxtasksperchild=1) as pool:
                pool.map(work, [1, 2])
            writer.writerow(["end", lines.readline().strip()])
            journal.note("after")
    """
    assert scripts.output(source) == "importing\nstarting"
    assert (tmp_path / "table.csv").read_text() == "x;y\n1;first\n2;first\nend;first\n"
    for name in ("journal.txt", "run.log"):
        assert (tmp_path / name).read_text() == "before\nworker\nworker\nafter\n"


def test_a_workers_import_does_not_reset_a_database(scripts, tmp_path):
    write(
        tmp_path,
        store="""
            import sqlite3
            db = sqlite3.connect("data.db")
            db.row_factory = sqlite3.Row
            db.executescript('''
                begin; drop table if exists seen; create table seen (x);
                create index by_x on seen (x); insert into seen values ('a;b'); commit;
                pragma foreign_keys = on; -- The end.
            ''')
            with db:
                db.cursor().execute("delete from seen where x != ?", ["a;b"])
                db.executemany("insert into seen values (?)", ([x] for x in "c"))
                db.execute("create temp table own (x)")
                db.execute("insert into own values (7)")
            def note(x):
                with db:
                    db.execute("insert into seen values (?)", [x])
                return [*db.execute("select * from own, pragma_foreign_keys").fetchone()]
        """,
    )
    source = """
        import roving, store
        if __name__ == "__main__":
            store.note("driver")
            with roving.Pool(1, maxtasksperchild=1) as pool:
                print(*pool.map(store.note, "12"))
            print(*(row["x"] for row in store.db.execute("select x from seen order by rowid")))
    """
    assert scripts.output(source) == "[7, 1] [7, 1]\na;b c driver 1 2"


def test_a_worker_does_not_clean_up_what_is_the_drivers(scripts, tmp_path):
    write(
        tmp_path,
        scratch="""
            import atexit, os, shutil
            shutil.rmtree("folder", ignore_errors=True)
            os.makedirs("folder")
            if os.path.exists("owned"):
                os.remove("owned")
            atexit.register(shutil.rmtree, "folder")
        """,
    )
    source = """
        import os, tempfile, roving, scratch
        class Owned:
            def __init__(self, path):
                self.path, self.remove = path, os.remove
                open(path, "w").close()
            def __del__(self): self.remove(self.path)
        owned, temporary = Owned("owned"), tempfile.NamedTemporaryFile("w")
        def work(argument): print(owned.path, argument.path, file=temporary)
        if __name__ == "__main__":
            argument = Owned("folder/argument")
            process = roving.Process(target=work, args=(argument,))
            process.start()
            process.join()
            print(*map(os.path.exists, open(temporary.name).read().split()))
            del argument
    """
    assert scripts.output(source) == "True True"


def test_workers_print_where_the_program_has_sent_its_output(scripts, tmp_path):
    source = """
        import sys, roving
        class Tee:
            def __init__(self): self.streams = sys.stdout, open("copy.txt", "w", buffering=1)
            def write(self, text): [stream.write(text) for stream in self.streams]
            def flush(self): pass
        if __name__ == "__main__":
            sys.stdout = Tee()
            roving.Process(target=print, args=("from a worker",)).start()
    """
    assert scripts.output(source) == "from a worker"
    assert (tmp_path / "copy.txt").read_text() == "from a worker\n"


def test_what_cannot_travel_is_rebuilt_inside_the_drivers_values(scripts, tmp_path):
    write(
        tmp_path,
        store="""
            import sqlite3
            SETTINGS = {"database": sqlite3.connect("data.db"), "scale": 1}
            _lazy = None
            def lazy():
                global _lazy
                if _lazy is None:
                    _lazy = sqlite3.connect("data.db")
                return _lazy
        """,
    )
    source = """
        import ctypes, sqlite3, threading, roving, store
        from concurrent.futures import ThreadPoolExecutor
        class Client:
            def __init__(self):
                self.database, self.scale = sqlite3.connect("data.db"), 1
        client, lock, threads = Client(), threading.Lock(), ThreadPoolExecutor(1)
        database = sqlite3.connect("data.db", isolation_level=None)
        database.execute("create table numbers as select 1")
        memory = sqlite3.connect(":memory:")
        library = ctypes.CDLL(None)
        for function in (library.atof, library.strtod):
            function.restype = ctypes.c_double
        def use_lists(connection): connection.row_factory = lambda cursor, row: list(row)
        use_lists(database)
        def read():
            every = database, client.database, store.SETTINGS["database"], store.lazy(), memory
            with lock:
                rows = [each.execute("select * from numbers").fetchall() for each in every]
            scales = client.scale, store.SETTINGS["scale"]
            return rows, scales, threads.submit(library.atof, b"0.5").result()
        if __name__ == "__main__":
            client.scale = store.SETTINGS["scale"] = 10
            memory.execute("create table numbers as select 2")
            expected = read()
            with roving.Pool(1) as pool:
                print(pool.apply(read) == expected, expected[0][::4], *expected[1:])
    """
    assert scripts.output(source) == "True [[[1]], [(2,)]] (10, 10) 0.5"


def test_what_cannot_be_rebuilt_is_an_error_that_names_it_when_it_is_used(scripts, tmp_path):
    write(tmp_path, store="import sqlite3\ndatabase = sqlite3.connect('first.db')")
    source = """
        import gzip, mmap, sqlite3, roving, store
        replaced = sqlite3.connect("first.db")
        begun = (number for number in range(3))
        memory = mmap.mmap(-1, 8)
        archive = gzip.open("kept.gz", "wt")
        STATE = {"scale": 1}
        def use(name):
            value = store.database if name == "store.database" else globals()[name]
            return value["database"].cursor() if name == "STATE" else value.close()
        def scale(): return STATE["scale"]
        def main():
            global replaced
            replaced = store.database = sqlite3.connect("second.db")
            store.database = sqlite3.connect("third.db")
            STATE.update(scale=2, database=sqlite3.connect("first.db"))
            next(begun)
            with roving.Pool(1) as pool:
                print(pool.apply(scale))
                for name in ("replaced", "begun", "memory", "archive", "STATE", "store.database"):
                    try:
                        pool.apply(use, (name,))
                    except roving.RovingError as error:
                        print(f"`{name}` cannot be sent to a worker" in str(error) or error)
        if __name__ == "__main__":
            main()
    """
    assert scripts.output(source).split("\n") == ["2", *["True"] * 6]


@pytest.mark.parametrize("ending", ["if __name__ == '__main__': main()", "main()"])
def test_a_large_global_crosses_once_a_job_and_only_if_it_is_needed(scripts, supervised, ending):
    source = f"""
        import numpy as np, roving
        from roving._core.large_values import Stored
        def used(index): return int(USED[index])
        def unused(): return UNUSED
        def main():
            global USED, UNUSED
            USED, UNUSED = np.arange(1_000_000), np.ones(2_000_000)
            sizes, send = [], Stored.send
            type.__setattr__(Stored, "send", lambda self, *to: sizes.append(self._size) or send(self, *to))
            roving.init(workers_per_job=2)
            with roving.Pool(2) as pool:
                pool.wait_until_workers_up()
                results = [pool.apply_async(used, (index,)) for index in range(6)]
                print([each.get() for each in results], pool.map(used, range(3)))
            print([size // 1_000_000 for size in sizes if size > 1_000_000])
        {ending}
    """  # noqa: E501
    assert scripts.output(source) == "[0, 1, 2, 3, 4, 5] [0, 1, 2]\n[8]"


def test_log_records_reach_the_drivers_handlers_at_its_levels(scripts):
    source = """
        import io, logging, roving
        log = logging.getLogger("app")
        def work():
            log.debug("hidden")
            log.info("%d done", 3, extra={"tag": "t"})
            logging.getLogger("other").info("hidden")
            try:
                1 / 0
            except ZeroDivisionError:
                logging.exception("failed")
        def inner():
            with roving.Pool(1) as pool:
                pool.apply(work)
        if __name__ == "__main__":
            logging.basicConfig(stream=(text := io.StringIO()), format="%(name)s %(message)s")
            log.setLevel("INFO")
            log.addHandler(errors := logging.StreamHandler(text))
            errors.setLevel("ERROR")
            process = roving.Process(target=inner)
            process.start()
            process.join()
            lines = text.getvalue().splitlines()
            print(lines[:3], lines[-1])
    """
    assert scripts.output(source) == (
        "['app 3 done', 'root failed', 'Traceback (most recent call last):'] "
        "ZeroDivisionError: division by zero"
    )


def test_the_users_log_filters_run_in_the_worker_and_a_removed_handler_still_logs(scripts):
    source = """
        import logging, sys, roving
        JOB = "driver"
        def stamp(record):
            record.job = JOB
            return True
        def work(go):
            global JOB
            JOB = "worker"
            go.wait()
            logging.warning("late")
        if __name__ == "__main__":
            logging.basicConfig(stream=sys.stdout, format="%(job)s: %(message)s")
            logging.root.handlers[0].addFilter(stamp)
            roving.Process(target=work, args=(go := roving.Event(),)).start()
            logging.root.handlers.clear()
            go.set()
    """
    assert scripts.output(source) == "worker: late"


def test_the_settings_of_libraries_carry_over(scripts):
    source = """
        import csv, decimal, json, mimetypes, os, signal, socket, sys, warnings
        import gymnasium, numpy as np, roving
        mimetypes.add_type("text/mine", ".mine")
        class Mine(gymnasium.Env):
            observation_space = action_space = gymnasium.spaces.Discrete(7)
        def on_alarm(*_): pass
        def read():
            with pytest.raises(FloatingPointError):
                np.ones(1) / 0
            with pytest.raises(UserWarning):
                warnings.warn("this")
            return (mimetypes.guess_type("a.mine")[0], csv.field_size_limit(), os.environ["MODE"],
                    str(decimal.Decimal(1) / 3), sys.getrecursionlimit(), json.MARK,
                    signal.getsignal(signal.SIGALRM) is on_alarm, socket.getdefaulttimeout(),
                    int(gymnasium.make("Mine-v0").action_space.n))
        def never_called():
            socket.setdefaulttimeout(5)
        def main():
            csv.field_size_limit(99)
            gymnasium.register("Mine-v0", Mine)
            np.seterr(all="raise")
            warnings.simplefilter("error", UserWarning)
            signal.signal(signal.SIGALRM, on_alarm)
            sys.setrecursionlimit(1234)
            decimal.getcontext().prec, json.MARK, os.environ["MODE"] = 2, "patched", "fast"
            with roving.Pool(1) as pool:
                print(pool.apply(read))
        if __name__ == "__main__":
            import pytest
            main()
    """
    expected = "text/mine", 99, "fast", "0.33", 1234, "patched", True, None, 7
    assert scripts.output(source) == str(expected)


def test_a_job_gets_the_programs_paths_but_not_its_search_paths(scripts, supervised):
    source = """
        import os, roving
        from roving._core.state import libraries
        from roving.backends._local import LocalBackend
        LocalBackend.isolated = True
        os.environ.update(DATA_PATH=os.path.abspath("data"), CLASSPATH="/here")
        os.environ["QT_PLUGIN_PATH"] = "/venv/site-packages/qt"
        with roving.Pool(1) as pool:
            print(pool.apply(lambda: os.path.relpath(os.environ["DATA_PATH"])))
        print(*libraries.changed_variables().keys() & {"DATA_PATH", "CLASSPATH", "QT_PLUGIN_PATH"})
    """
    assert scripts.run(source).stdout == "data\nDATA_PATH\n"


def test_a_worker_logs_to_the_drivers_run_folder_after_a_change_of_folder(scripts, tmp_path):
    source = """
        import os, roving
        roving.log(step=1)
        os.mkdir("below"), os.chdir("below")
        with roving.Pool(1) as pool:
            pool.apply(roving.log, (), {"step": 2})
    """
    scripts.run(source)
    (metrics,) = tmp_path.rglob("metrics.jsonl")
    assert len(metrics.read_text().splitlines()) == 2


def test_a_module_that_is_edited_while_a_script_runs_stays_as_the_driver_has_it(scripts, tmp_path):
    write(tmp_path, model="def score(): return 1")
    source = """
        import importlib, pathlib, model, roving
        def in_a_new_worker():
            with roving.Pool(1) as pool:
                return pool.apply(model.score)
        if __name__ == "__main__":
            with roving.Pool(1, maxtasksperchild=1) as pool:
                scores = [pool.apply(model.score)]
                pathlib.Path("model.py").write_text("def score(): return 22")
                scores += pool.apply(model.score), pool.apply(in_a_new_worker), in_a_new_worker()
            importlib.reload(model)
            print(scores, in_a_new_worker())
    """
    assert scripts.output(source) == "[1, 1, 1, 1] 22"


@pytest.mark.parametrize("has_copy", [False, True])
def test_a_notebooks_workers_follow_reloads_and_not_edits(scripts, tmp_path, supervised, has_copy):
    write(tmp_path, model="def score(): return 1", unused="def f(): return 1")
    source = f"""
        import importlib, os, pathlib, time, model, roving, unused
        from roving.backends._local import LocalBackend
        LocalBackend.isolated = {has_copy}
        def edit(name, text):
            pathlib.Path(name).write_text(text)
            os.utime(name, (time.time() + 1,) * 2)
        def show():
            with roving.Pool(1) as pool:
                try:
                    print(pool.apply(model.score))
                except roving.RovingError as error:
                    print("importlib.reload(model)" in str(error))
        edit("unused.py", "def f(): return 22")
        edit("model.py", "def score(): return 22")
        show()
        importlib.reload(model)
        show()
        edit("model.py", "def score(): return 333")
        show()
        importlib.reload(model)
        show()
    """
    assert scripts.run(source, interactive=True).stdout.split() == ["True", "22", "22", "333"]


def test_each_worker_has_random_streams_of_its_own_unless_a_generator_was_seeded(scripts):
    source = """
        from random import Random, random
        from numpy.random import default_rng, rand
        import roving
        unseeded, seeded, standard = default_rng(), default_rng(1), Random()
        def draw(_): return random(), rand(), unseeded.random(), standard.random(), seeded.random()
        if __name__ == "__main__":
            with roving.Pool(2, maxtasksperchild=1) as pool:
                print([len(set(column)) for column in zip(*pool.map(draw, range(3)))])
    """
    assert scripts.output(source) == "[3, 3, 3, 3, 1]"


def test_a_workers_own_workers_see_its_changes_and_what_it_never_loaded(scripts, tmp_path):
    write(tmp_path, config="LEVEL = 0")
    source = """
        import roving
        CHANGED, UNTOUCHED = [0], [0]
        def read(): return CHANGED, UNTOUCHED, __import__("config").LEVEL
        def middle():
            CHANGED.append(2)
            with roving.Pool(1) as pool:
                print(pool.apply(getattr(__import__("__main__"), "read")))
        if __name__ == "__main__":
            CHANGED.append(1), UNTOUCHED.append(1)
            __import__("config").LEVEL = 1
            roving.Process(target=middle).start()
    """
    assert scripts.output(source) == "([0, 1, 2], [0, 1], 1)"


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_spawn_by_name_runs_the_script_again_and_inherits_nothing(scripts, method):
    source = f"""
        import roving
        SCALE, COUNT = 1, roving.Value("i", 0)
        def read(): return SCALE, COUNT.value, __name__, roving.get_start_method(True)
        def show(): print(read())
        if __name__ == "__main__":
            SCALE = COUNT.value = 10
            context = roving.get_context({method!r})
            with context.Pool(1) as pool, roving.Executor(1, context) as executor:
                print(pool.apply(read), executor.submit(read).result(), pool.apply(lambda: SCALE))
            roving.set_start_method({method!r})
            for kind in (roving.Process, roving.get_context("fork").Process):
                process = kind(target=show)
                process.start()
                process.join()
    """
    assert scripts.output(source).splitlines() == [
        "(1, 0, '__mp_main__', None) (1, 0, '__mp_main__', None) 10",
        f"(1, 0, '__mp_main__', {method!r})",
        f"(10, 10, '__main__', {method!r})",
    ]


def test_a_package_that_is_run_as_a_module_can_import_relatively(scripts, tmp_path):
    (package := tmp_path / "app").mkdir()
    main = """
        import roving
        def scaled(x):
            from .settings import FACTOR
            return FACTOR * x
        if __name__ == "__main__":
            from . import settings
            settings.FACTOR += 1
            for method in ("fork", "spawn"):
                with roving.get_context(method).Pool(1) as pool:
                    print(pool.map(scaled, [1]))
    """
    write(package, __init__="", settings="FACTOR = 3", __main__=main)
    source = "import subprocess, sys; subprocess.run([sys.executable, '-m', 'app'])"
    assert scripts.output(source) == "[4]\n[3]"


def test_a_pools_worker_is_a_daemon_that_can_start_the_standard_librarys_processes(scripts):
    source = """
        import multiprocessing, roving
        SCALE = 1
        def scaled(x): return SCALE * x
        def inner():
            with multiprocessing.get_context("fork").Pool(1) as pool:
                return pool.map(scaled, [2]), roving.current_process().daemon
        if __name__ == "__main__":
            SCALE = 10
            with roving.Pool(1) as pool:
                print(pool.apply(inner))
    """
    assert scripts.output(source) == "([20], True)"


def test_joblibs_workers_inherit_too(scripts):
    source = """
        import joblib, roving.joblib
        FACTOR = 1
        def scaled(x): return FACTOR * x
        if __name__ == "__main__":
            with joblib.parallel_config(backend="roving", n_jobs=1 + 1):
                for FACTOR in (5, 6):
                    print(joblib.Parallel()([joblib.delayed(scaled)(1)]))
                with joblib.Parallel() as reused:
                    for FACTOR in (7, 8, 7):
                        print({*reused(joblib.delayed(scaled)(1) for _ in range(9))})
    """
    assert scripts.output(source).split() == ["[5]", "[6]", "{7}", "{8}", "{7}"]


@pytest.mark.parametrize("others", ["", "logging.StreamHandler()"])
def test_notices_reach_the_terminal_once_though_the_log_is_a_file(scripts, tmp_path, others):
    source = f"""
        import logging, roving, support
        from roving._messages import notice
        logging.basicConfig(handlers=[logging.FileHandler("run.log"), {others}])
        def work():
            if support.first_time("died"):
                support.die()
            notice("From a worker.")
        if __name__ == "__main__":
            with roving.Pool(1) as pool:
                pool.apply(work)
            logging.getLogger("roving.rl").warning("From a collector.")
    """
    for said in scripts.run(source).stderr, (tmp_path / "run.log").read_text():
        assert said.count("A pool's worker") == said.count("From a worker.") == 1
        assert said.count("From a collector.") == 1
