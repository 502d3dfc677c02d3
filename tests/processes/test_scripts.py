"""Programs as people write them: scripts with and without a guard, and notebooks."""

import pytest

INITIALIZED = """
    import roving

    model = None
    cache = {}
    SCALE = 1

    def load(value):
        global model
        model = value
        cache["loaded"] = True

    def predict(x):
        return model * x

    def main():
        global SCALE
        SCALE = 100
        with roving.Pool(2, load, (3,)) as pool:
            print(pool.map(predict, [1, 2]), pool.apply(lambda: (model * SCALE, cache)))
"""


@pytest.mark.parametrize(
    ("ending", "interactive"),
    [("if __name__ == '__main__': main()", False), ("main()", False), ("main()", True)],
    ids=["guarded", "unguarded", "notebook"],
)
def test_tasks_see_what_the_initializer_set(scripts, ending, interactive):
    output = scripts.output(f"{INITIALIZED}\n    {ending}", interactive=interactive)
    assert output == "[3, 6] (300, {'loaded': True})"


def test_a_notebooks_later_cells_reach_workers_that_are_already_running(scripts):
    source = """
        import roving
        options = {"scale": 1}
        def helper(x): return x
        def task(x): return helper(x) * options["scale"]
        with roving.Pool(1) as pool:
            print(pool.apply(task, (2,)))
            options["scale"] = 10
            print(pool.apply(task, (2,)))
            def helper(x): return -x
            print(pool.apply(task, (2,)))
            options = {"scale": 1}
            print(pool.apply(task, (2,)))
    """
    assert scripts.output(source, interactive=True).split() == ["2", "20", "-20", "-2"]


def test_a_notebooks_class_goes_there_and_back_and_stays_live(scripts):
    source = """
        import dataclasses, roving
        unit = "m"
        @dataclasses.dataclass
        class Length:
            value: int
            def show(self): return f"{self.value}{unit}"
        with roving.Pool(1) as pool:
            length = pool.apply(Length, (3,))
        unit = "km"
        print(length == Length(3), length.show())
    """
    assert scripts.output(source, interactive=True) == "True 3km"


def test_what_is_defined_under_the_guard_travels_and_the_rest_is_not_pickled(scripts):
    source = """
        import threading, roving
        lock = threading.Lock()
        class Box:
            def __init__(self, x): self.x = x
        def boxed(x):
            with lock:
                return Box(x)
        if __name__ == "__main__":
            class Step:
                size = 5
            def task(x):
                return boxed(x + Step.size)
            with roving.Pool(1) as pool:
                box = pool.apply(task, (1,))
            print(type(box) is Box, box.x)
    """
    assert scripts.output(source) == "True 6"


def test_each_call_has_the_globals_of_its_own_moment(scripts):
    source = """
        import roving
        large = bytes(200_000)
        def label(_): return len(large) and name
        with roving.Pool(2) as pool:
            results = []
            for name in range(200):
                results.append(pool.apply_async(lambda: name))
            print([result.get() for result in results] == list(range(200)))
            calls = []
            for name in "AB":
                calls.append(pool.imap(label, range(200)))
            print(set(zip(*calls)))
            for generation in range(20):
                weights = pool.share(generation)
                assert pool.map(lambda _: weights, range(4)) == [generation] * 4
    """
    assert scripts.output(source) == "True\n{('A', 'B')}"


def test_a_lambda_does_not_change_what_the_scripts_own_functions_see(scripts):
    source = """
        import roving
        SCALE, OPTIONS = 1, {"rate": 1}
        def named(): return SCALE, OPTIONS
        if __name__ == "__main__":
            SCALE, OPTIONS = 10, {"rate": 10}
            with roving.Pool(1) as pool:
                SCALE, OPTIONS["rate"] = 100, 100
                print(pool.apply(lambda: (SCALE, OPTIONS)), pool.apply(named))
    """
    assert scripts.output(source) == "(100, {'rate': 100}) (10, {'rate': 10})"


def test_a_classs_attributes_follow_the_same_rule_as_globals(scripts):
    source = """
        import roving
        class Model:
            weights, rate, made = None, 1, 0
        def load(): Model.weights, Model.made = "loaded", 99
        with roving.Pool(1, load) as pool:
            Model.rate = 2
            print(pool.apply(lambda: (Model.weights, Model.rate)))
            pool.apply(Model)
        print(Model.weights, Model.made)
    """
    assert scripts.output(source) == "('loaded', 2)\nNone 0"


def test_a_workers_own_pool_gets_its_changes_too(scripts):
    source = """
        import roving
        def inner():
            global step
            with roving.Pool(1) as pool:
                for step in (1, 2, 3):
                    print(pool.apply(lambda: step))
        roving.Process(target=inner).start()
    """
    assert scripts.output(source).split() == ["1", "2", "3"]


def test_editing_the_script_does_not_change_a_running_program(scripts):
    source = """
        import roving
        def version(): return "first"
        if __name__ == "__main__":
            with roving.Pool(1, maxtasksperchild=1) as pool:
                pool.apply(version)
                open(__file__, "w").write("half an edit(")
                print(pool.apply(version), pool.apply(version))
    """
    assert scripts.output(source) == "first first"


def test_spawning_workers_outside_the_guard_is_named(scripts):
    source = """
        import roving
        roving.get_context("spawn").Pool(1).apply(abs, (1,))
        if __name__ == "__main__":
            pass
    """
    error = scripts.run(source, status=1).stderr.strip().splitlines()[-1]
    assert 'Move the code that starts them under `if __name__ == "__main__":`' in error


def test_a_users_module_does_not_shadow_what_roving_needs_to_start(scripts, tmp_path):
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "elsewhere" / "socket.py").write_text("raise ImportError('the wrong one')")
    source = """
        import os, roving
        os.chdir("elsewhere")
        with roving.Pool(1) as pool:
            print(pool.apply(abs, (-1,)))
    """
    assert scripts.output(source) == "1"


def test_at_exit_children_are_waited_for_and_daemons_and_pools_are_ended(scripts):
    source = """
        import roving, support, time
        here, there = roving.Pipe()
        here.send("late")
        pool = roving.Pool(1)
        pool.apply_async(support.block)
        roving.Process(target=support.block, daemon=True).start()
        roving.Process(target=lambda: print(there.recv())).start()
    """
    assert scripts.output(source) == "late"
