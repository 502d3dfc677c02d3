"""The pages about pools, really run."""

import pytest
from reading import PAGE_OF

pytestmark = pytest.mark.timeout(600)


def test_first_pool(reader):
    answer = "pi is about 3.1424"
    assert answer in PAGE_OF["test_first_pool"].read_text()
    reader.save("pi.py")
    assert reader.follow(up_to="[targets").count(answer) == 2
    reader.save("roving.toml")
    assert answer in reader.follow(up_to="rm pi.txt")
    said = reader.follow()
    assert answer in said
    assert said.endswith("\n3.1424\n")


def test_move_a_script(reader):
    assert "64, 81]" in reader.python()
    reader.write("script.py", "import multiprocessing; print(multiprocessing.__name__)")
    assert reader.follow(up_to="import gymnasium").splitlines().count("roving") == 2
    reader.python(then="assert isinstance(envs.processes[0], roving.Process)")
    assert reader.python() == "1024\n"
    reader.python(
        given="""
        from sklearn import model_selection, tree
        x, y = [[n] for n in range(10)], [0, 1] * 5
        search = model_selection.GridSearchCV(tree.DecisionTreeClassifier(), {"max_depth": [1, 2]})
        """,
        then="assert search.best_params_",
    )


def test_scale_a_pool(reader):
    given = "import roving; simulate = str"
    for _ in range(2):
        reader.python(given, then="assert scores == list(map(str, range(100)))")
    reader.python(given)
    reader.python(
        given="""
        import operator, roving
        big_array, look_up, keys = list(range(10**5)), operator.getitem, range(9)
        """,
        then="assert values == list(keys)",
    )
    reader.python(
        given="""
        import types, roving
        rows, model = range(200), types.SimpleNamespace(predict=lambda rows: [-row for row in rows])
        """,
        then="assert scores == [-row for row in rows]",
    )
    reader.python(
        given="import operator, roving; advance, action = operator.add, 1",
        then="assert observations == list(range(1, 9))",
    )


def test_from_fiber(reader):
    assert reader.follow() == "[1, 2]\n"
