"""`rl.maximize`, on real workers."""

import re
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose

from roving import RovingError, rl
from roving._errors import UsageError

PEAK = np.array([[1.0, -2], [0.5, 3]])
START = np.zeros((2, 2))


def hill(x):
    return -np.square(x - PEAK).sum()


def noisy_hill(x):
    return hill(x) + np.random.normal()


def timeless(result):
    rows = [{**row, "seconds": None, "workers": None} for row in result.metrics]
    return result.x.tobytes(), result.fitness, rows


@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [("pgpe", {}), ("es", {"step_size": 0.1}), ("ars", {"step_size": 0.1})],
)
def test_it_finds_a_peak_and_writes_nothing(algorithm, settings, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = rl.maximize(hill, START, algorithm=algorithm, workers=1, **settings)
    assert_allclose(result.x, PEAK, atol=0.1)
    assert result.fitness == hill(result.x) >= max(row["fitness"] for row in result.metrics)
    assert (len(result.metrics), result.path, list(tmp_path.iterdir())) == (100, None, [])


@pytest.mark.slow
def test_a_resumed_search_on_other_workers_equals_an_unbroken_one(tmp_path):
    unbroken = rl.maximize(noisy_hill, START, iterations=9, workers=1)
    stopped = rl.maximize(noisy_hill, START, out=tmp_path, callback=lambda r: r["iteration"] == 4)
    assert len(stopped.metrics) == 4
    resumed = rl.maximize(noisy_hill, START, iterations=9, workers=2, out=tmp_path)
    assert timeless(resumed) == timeless(unbroken)
    with pytest.raises(UsageError, match="start was"):
        rl.maximize(noisy_hill, START + 1, out=tmp_path)
    with pytest.raises(UsageError, match="holds a vector in place of a policy"):
        rl.load_policy(tmp_path)


@pytest.mark.slow
def test_a_resumed_search_does_not_keep_the_value_of_another_function(tmp_path):
    rl.maximize(lambda x: 100.0, START, iterations=1, workers=1, out=tmp_path)
    with pytest.raises(UsageError, match="function was <lambda> and is now hill"):
        rl.maximize(hill, START, out=tmp_path)
    again = {"iterations": 2, "workers": 1, "out": tmp_path}
    with pytest.raises(UsageError, match="holds a run on another function"):
        rl.maximize(lambda x: 1.0, START, **again)
    assert rl.maximize(lambda x: 1.0, START, resume_anyway=True, **again).fitness == 1


@pytest.mark.slow
def test_a_search_resumes_only_with_the_same_arguments_and_answers(tmp_path):
    def near(peak, x):
        return -abs(x - peak).sum()

    def in_file(x):
        return near(float((tmp_path / "peak").read_text()), x)

    search = partial(rl.maximize, start=[0], iterations=1, workers=1)
    search(partial(near, 1), out=tmp_path / "a")
    with pytest.raises(UsageError, match=r"function\.peak was 1 and is now 2"):
        search(partial(near, 2), out=tmp_path / "a")
    (tmp_path / "peak").write_text("1")
    search(in_file, out=tmp_path / "b")
    (tmp_path / "peak").write_text("2")
    with pytest.raises(UsageError, match="it gives other values"):
        search(in_file, out=tmp_path / "b")


def test_a_search_that_is_wholly_out_of_bounds_says_so(caplog):
    rl.maximize(lambda x: -np.inf, START, iterations=1, workers=1)
    assert "no finite value in a whole iteration" in caplog.text


def test_minus_infinity_is_a_wall_and_nan_is_left_out(caplog):
    def walled(x):
        return np.nan if x[0] < -0.05 else -np.inf if x[0] > 1 else x[0]

    result = rl.maximize(walled, [0], until=0.9, step_size=0.02, noise_std=0.05, workers=1)
    assert 0.9 <= result.fitness == result.x[0] <= 1
    assert len(result.metrics) < 100
    assert "The function gave NaN" in caplog.text


@pytest.mark.parametrize(
    ("function", "kind", "message"),
    [
        (lambda x: 1 / 0, ZeroDivisionError, "division by zero"),
        (lambda x: x, UsageError, "must return one number, not ndarray of shape (2, 2)"),
        (lambda x: np.nan, RovingError, "NaN in every pair of points in iteration 1"),
        (lambda x, stream=(line for line in "ab"): 0, UsageError, "cannot be sent to workers"),
    ],
)
def test_a_function_that_goes_wrong(function, kind, message):
    with pytest.raises(kind, match=re.escape(message)):
        rl.maximize(function, START, workers=1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"function": 3}, "function cannot be 3"),
        ({"start": 10}, "such as numpy.zeros(10)"),
        ({"start": [1e99]}, "finite numbers"),
        ({"start": [[1], [1, 2]]}, "start must be an array of numbers"),
        ({"hidden": 4}, "Unknown pgpe setting 'hidden'"),
        ({"algorithm": "cma"}, "Choose from: ars, es, pgpe."),
        ({"iterations": 0}, "iterations cannot be 0"),
        ({"fresh": True}, "need a run folder"),
    ],
)
def test_a_wrong_call_is_refused(arguments, message):
    with pytest.raises(UsageError, match=re.escape(message)):
        rl.maximize(**{"function": hill, "start": START, **arguments})


def test_a_noisy_functions_fitness_is_not_that_of_its_luckiest_call():
    result = rl.maximize(lambda x: np.random.normal(), START, iterations=100, workers=1)
    luckiest = max(row["fitness"] for row in result.metrics)
    assert result.fitness < luckiest - 0.5
