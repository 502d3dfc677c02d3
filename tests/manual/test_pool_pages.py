"""The pages about pools, really run."""

import pytest
from reading import files

pytestmark = pytest.mark.timeout(600)


def test_multiprocessing(reader):
    reader.python(
        given="""
        import numpy, operator
        big_array, look_up, keys = numpy.arange(10**6), operator.getitem, range(9)
        """
    )
    reader.python(
        given="""
        import functools, types, roving
        pool, rows = roving.Pool(2), range(200)
        model = types.SimpleNamespace(predict=lambda rows: [-row for row in rows])
        """,
        then="assert scores == [-row for row in rows]",
    )
    reader.python(
        given="""
        import os, roving
        pool, workers, action, advance = roving.Pool(2), 2, 0, lambda n, action: os.getpid()
        pool.wait_until_workers_up()
        """,
        then="assert len({step.get() for step in steps}) == 2",
    )
    reader.python(
        given="""
        import roving as mp
        from sklearn import model_selection, tree
        simulate, x, y = str, [[n] for n in range(10)], [0, 1] * 5
        search = model_selection.GridSearchCV(tree.DecisionTreeClassifier(), {"max_depth": [1, 2]})
        class MyEnv:
            def step(self, action):
                return action + 1
        """,
        then="assert (future.result(), results) == ('1', [1, 1]) and search.best_params_",
    )
    reader.follow()


def test_moving(reader):
    reader.follow()
    assert files(reader, "runs/ppo-CartPole-v1-seed0/best.safetensors")
