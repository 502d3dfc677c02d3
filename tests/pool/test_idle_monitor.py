import re
import time

import pytest
from support import wait_until

import roving
from roving._messages import notice
from roving.pool._scaling import _Sample, warning_between

pytestmark = pytest.mark.one_pass

SPAN = 0.4


def sleep_after(barrier, seconds):
    barrier.wait()
    time.sleep(seconds)


@pytest.fixture(autouse=True)
def impatient():
    notice.cache_clear()
    roving.init(warn_after=SPAN)


def test_an_idle_pool_is_warned_of_once(caplog):
    with roving.Pool(2):
        wait_until(lambda: "A pool of 2 is not being used" in caplog.text)
        notice.cache_clear()
        time.sleep(2 * SPAN)
    assert caplog.text.count("not being used") == 1
    assert "`map`" in caplog.text


@pytest.mark.parametrize("earlier_tasks", [0, 30])
def test_a_pool_that_is_given_one_task_at_a_time_is_warned_of(caplog, earlier_tasks):
    with roving.Pool(3) as pool:
        pool.map(time.sleep, [0.05] * earlier_tasks, chunksize=1)
        while "have had no task" not in caplog.text:
            pool.apply(time.sleep, (0.1,))
    # A slow start may leave one of them out of the count.
    assert re.search(r"[12] of a pool's [23] workers have had no task", caplog.text)


@pytest.mark.parametrize(
    ("before", "after", "is_unused"),
    [
        pytest.param({}, {}, True, id="no one worked"),
        pytest.param({}, {"c": 60}, False, id="a newcomer worked"),
        pytest.param({"c": 0}, {}, False, id="one worked and left"),
    ],
)
def test_the_work_of_those_who_come_and_go_is_not_overlooked(before, after, is_unused):
    idle = {"a": 0, "b": 0}
    warning = warning_between(_Sample(0, idle | before, 0), _Sample(60, idle | after, 0), span=60)
    assert ("not being used" in warning) == is_unused


def test_a_pool_that_waits_for_its_last_task_is_not(caplog):
    barrier = roving.Barrier(2)
    with roving.Pool(2) as pool:
        pool.starmap(sleep_after, [(barrier, 0), (barrier, 4 * SPAN)], chunksize=1)
    assert caplog.text == ""


def test_a_pool_at_work_is_not_though_no_task_has_ended(caplog):
    with roving.Pool(2) as pool:
        pool.map(time.sleep, [4 * SPAN] * 2, chunksize=1)
    assert caplog.text == ""
