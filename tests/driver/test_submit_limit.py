"""A site that takes only so many jobs at once. They are real jobs, behind a count."""

import logging
import os
import signal

import psutil
import pytest
from support import finish, start, wait_for_file, wait_until

import roving
from roving._core import job_notices, jobs
from roving._errors import QueueFull
from roving.backends._local import LocalWorkers

pytestmark = [pytest.mark.one_pass, pytest.mark.usefixtures("supervised")]

REASON = "the site's limit on submitted jobs is reached"


class Site:
    def __init__(self):
        self.limit, self.held, self.requests = 2, set(), []


@pytest.fixture
def site(monkeypatch, caplog, request):
    site, submit, cancel = Site(), LocalWorkers.submit, LocalWorkers.cancel

    def limited(self, spec, count):
        site.requests.append(count)
        if not (room := site.limit - len(site.held)):
            raise QueueFull("MaxSubmitJobsPerUser")
        site.held.update(ids := submit(self, spec, min(count, room)))
        return ids

    def freeing(self, ids):
        cancel(self, ids)
        site.held.difference_update(ids)

    monkeypatch.setattr(LocalWorkers, "submit", limited)
    monkeypatch.setattr(LocalWorkers, "cancel", freeing)
    monkeypatch.setattr(job_notices, "_SECONDS_TO_SETTLE", 0.05)
    monkeypatch.setattr(jobs, "_FIRST_PAUSE_WHEN_FULL", 600)
    monkeypatch.setattr(jobs, "_LONGEST_PAUSE_WHEN_FULL", 600)
    caplog.set_level(logging.INFO, "roving")
    # Settings of its own give each test a queue of its own.
    site.init = lambda **more: roving.init(env=f"TEST={request.node.name}", **more)
    site.init()
    yield site
    wait_until(lambda: not site.held, "the jobs to end")


def test_processes_take_turns_and_the_engine_is_asked_once_for_each(site, caplog, tmp_path):
    processes = [start(wait_for_file, tmp_path / "go") for _ in range(5)]
    wait_until(lambda: "2 of 5 workers running, 3 pending: " + REASON in caplog.text)
    told = len(caplog.records)
    processes.pop().terminate()
    (tmp_path / "go").touch()
    finish(*processes)
    assert site.requests == [1] * 5  # One was refused, and the one that was ended never went.
    assert not [line for line in caplog.messages[told:] if REASON in line]


def test_a_pool_works_with_what_fits_and_takes_room_that_others_leave(site, monkeypatch):
    monkeypatch.setattr(jobs, "_FIRST_PAUSE_WHEN_FULL", 0.01)
    site.limit = 1
    with roving.Pool(3) as pool:
        assert pool.map(abs, [-1, -2]) == [1, 2]
        site.limit = 3
        pool.wait_until_workers_up()
    assert site.requests[:2] == [3, 2]
    assert len(site.requests) < 20  # With a pause that doubles, so many would take an hour.


def test_a_process_goes_before_a_pool_that_has_jobs(site):
    with roving.Pool(5, cpu=1) as pool:
        wait_until(lambda: len(site.held) == 2)
        process = start(abs, 1)
        wait_until(lambda: REASON in process._worker.report()["reason"])
        worker = wait_until(lambda: [w for w in roving.active_children() if w.pid])[0]
        os.kill(psutil.Process(worker.pid).ppid(), signal.SIGKILL)
        finish(process)
        assert pool.apply(abs, (-1,)) == 1


def test_a_limit_that_never_lifts_ends_the_wait_with_its_reason(site):
    site.limit = 0
    site.init(start_timeout=0.2)
    with roving.Pool(2) as pool, pytest.raises(roving.RovingError, match=f"pending: {REASON}"):
        pool.apply(abs, (1,))


@pytest.mark.slow
def test_a_ring_that_cannot_fit_gives_its_machines_back(site, monkeypatch):
    monkeypatch.setattr("roving._core.rendezvous._SECONDS_HALF_STARTED", 0.5)
    with pytest.raises(roving.RovingError, match=f"of 3 members have waited .*{REASON}"):
        roving.Ring(3, print).run()
