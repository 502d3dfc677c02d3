"""Jobs behind a supervisor: the path that every remote backend takes."""

import os
import queue
import signal
import sys
import threading
import time

import psutil
import pytest
from support import announce_and_block, announced_pid, block, die, first_time, is_gone, wait_until

import roving
from roving._core import loop
from roving.backends import JobStatus
from roving.backends._local import LocalBackend, LocalWorkers
from roving.pool._rescue import MOST_HOSTS_LOST

pytestmark = [pytest.mark.one_pass, pytest.mark.usefixtures("supervised")]


def supervisors():
    return {psutil.Process(worker.pid).ppid() for worker in roving.active_children()}


def test_workers_share_jobs_and_a_replacement_takes_the_free_place():
    roving.init(workers_per_job=2)
    with roving.Pool(3, retries=0) as pool:
        pool.wait_until_workers_up()
        before = supervisors()
        assert len(before) == 2
        assert os.getpid() not in before
        pool.apply_async(die).wait()
        pool.wait_until_workers_up()
        assert supervisors() <= before
    wait_until(lambda: all(map(is_gone, before)), "the jobs to end with their pool")


def block_twice(folder):
    for turn in ("first", "second"):
        if first_time(folder / turn):
            announce_and_block(folder / f"{turn}.pid")
    return "third try"


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP], ids=["gone", "cut off"])
def test_a_lost_job_is_not_blamed_on_its_tasks(how, tmp_path):
    roving.init(lost_after=1)
    with roving.Pool(1, retries=1) as pool:
        result = pool.apply_async(block_twice, (tmp_path,))
        os.kill(announced_pid(tmp_path / "first.pid"), signal.SIGKILL)  # Its one retry is spent.
        worker = announced_pid(tmp_path / "second.pid")
        os.kill(psutil.Process(worker).ppid(), how)
        assert result.get() == "third try"
        wait_until(lambda: is_gone(worker))


@pytest.mark.slow
def test_a_jobs_end_is_not_blamed_on_a_task_though_its_worker_is_signalled_first(tmp_path):
    with roving.Pool(1, retries=1) as pool:
        result = pool.apply_async(block_twice, (tmp_path,))
        os.kill(announced_pid(tmp_path / "first.pid"), signal.SIGKILL)  # Its one retry is spent.
        worker = psutil.Process(announced_pid(tmp_path / "second.pid"))
        supervisor = worker.parent()
        worker.terminate()  # As `scancel` does to each process in turn.
        while worker.is_running():
            time.sleep(0.01)
        supervisor.terminate()
        assert result.get() == "third try"


@pytest.mark.slow
def test_a_sigterm_for_a_worker_alone_is_its_own_end():
    process = roving.Process(target=signal.raise_signal, args=(signal.SIGTERM,))
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGTERM


@pytest.mark.slow
def test_a_task_that_takes_down_each_job_ends_too():
    with roving.Pool(2) as pool, pytest.raises(roving.WorkerLost) as caught:
        pool.apply(lambda: (os.kill(os.getppid(), signal.SIGKILL), block()))
    assert f"was on {MOST_HOSTS_LOST + 1} jobs that were lost" in str(caught.value)
    assert "was killed by SIGKILL" in str(caught.value)


def test_a_process_on_a_silent_job_ends_with_that_cause(tmp_path):
    roving.init(lost_after=1)
    here, there = roving.Pipe()
    process = roving.Process(target=lambda _: announce_and_block(tmp_path / "pid"), args=(there,))
    process.start()
    there.close()
    os.kill(psutil.Process(announced_pid(tmp_path / "pid")).ppid(), signal.SIGSTOP)
    with pytest.raises(EOFError, match=r"was lost: its job .* did not answer for 1 s"):
        here.recv()


def test_a_job_that_fails_before_it_calls_shows_its_log(monkeypatch, tmp_path):
    broken = tmp_path / "python"
    broken.write_text("#!/bin/sh\necho 'libpython: not found' >&2\nexit 127\n")
    broken.chmod(0o700)
    monkeypatch.setattr(sys, "executable", str(broken))
    message = r"(?s)cannot start.*exited with status 127.*libpython: not found"
    with roving.Pool(1) as pool, pytest.raises(roving.RovingError, match=message):
        pool.apply(abs, (1,))


@pytest.fixture
def queue_that_never_moves(monkeypatch):
    """What the local backend cannot be made to show: jobs that stay pending."""
    queued = set()

    def submit(self, spec, count):
        ids = [f"{spec.name}-{index}" for index in range(count)]
        queued.update(ids)
        return ids

    pending = JobStatus("pending", "insufficient cpu")
    monkeypatch.setattr(LocalWorkers, "submit", submit)
    monkeypatch.setattr(LocalWorkers, "status", lambda self, ids: dict.fromkeys(ids, pending))
    monkeypatch.setattr(LocalWorkers, "cancel", lambda self, ids: queued.difference_update(ids))
    monkeypatch.setattr(LocalWorkers, "logs", lambda self, job_id: "")
    yield queued
    wait_until(lambda: not queued, "the pending jobs to be withdrawn")


@pytest.mark.slow
def test_start_does_not_wait_for_the_job(queue_that_never_moves):
    processes = [roving.Process(target=block) for _ in range(100)]
    for process in processes:
        process.start()
    wait_until(lambda: len(queue_that_never_moves) == 100)
    assert {(process.is_alive(), process.pid) for process in processes} == {(True, None)}
    for process in processes:
        process.terminate()
        process.join()
        assert process.exitcode == -signal.SIGTERM


def test_a_job_that_never_starts_ends_with_the_engines_reason(queue_that_never_moves):
    roving.init(start_timeout=1)
    with roving.Pool(1) as pool, pytest.raises(roving.RovingError) as caught:
        pool.apply(abs, (1,))
    assert "in 1 s (`start_timeout`), and was pending: insufficient cpu" in str(caught.value)


def test_the_default_timeout_does_not_count_a_wait_for_ones_turn(
    queue_that_never_moves, monkeypatch
):
    status = JobStatus("pending", "others are ahead", queued=True)
    monkeypatch.setattr(LocalWorkers, "status", lambda self, ids: dict.fromkeys(ids, status))
    monkeypatch.setattr(LocalBackend, "start_timeout", 3600)
    roving.init(env="TEST=queued")  # It needs a backend of its own.
    (process := roving.Process(target=block)).start()
    job = wait_until(lambda: process._worker.job)

    def outlives(seconds):
        def check():
            job._requested -= seconds
            job._left_queue_at -= seconds
            job._timer.cancel()
            job._give_up()
            answers.put(job.is_awaited)

        answers = queue.SimpleQueue()
        loop.call(check)
        return answers.get()

    wait_until(lambda: job.status.queued)
    assert outlives(86400)
    status = JobStatus("pending", "pulling its image")
    wait_until(lambda: not job.status.queued)
    assert outlives(1800)
    assert not outlives(1800)
    process.join()
    assert "in 3600 s (`start_timeout`), and was pending: pulling" in process._worker.exit_message()


def test_closing_a_pool_withdraws_its_queued_workers(queue_that_never_moves):
    pool = roving.Pool(2, cpu=1)
    wait_until(lambda: len(queue_that_never_moves) == 2)
    pool.close()
    wait_until(lambda: not queue_that_never_moves, "the pending jobs to be withdrawn")
    pool.join()


def test_a_wait_for_queued_workers_ends_if_their_pool_is_closed(queue_that_never_moves):
    pool = roving.Pool(1)
    closer = threading.Thread(
        target=lambda: (wait_until(lambda: queue_that_never_moves), pool.close())
    )
    closer.start()
    with pytest.raises(roving.RovingError, match="has been closed"):
        pool.wait_until_workers_up()
    closer.join()


def test_jobs_that_are_cancelled_together_are_told_of_in_one_line(
    queue_that_never_moves, monkeypatch, caplog
):
    monkeypatch.setenv("ROVING_RUN_NAME", "my run")
    roving.init(env="TEST=cancelled")  # Other tests' losses would put off its notice.
    with roving.Pool(30, cpu=1):
        wait_until(lambda: len(queue_that_never_moves) == 30)
        ended = dict.fromkeys(queue_that_never_moves, JobStatus("ended", "was cancelled"))
        monkeypatch.setattr(LocalWorkers, "status", lambda self, ids: ended)
        (line,) = wait_until(lambda: [line for line in caplog.messages if "cancelled" in line])
        wait_until(lambda: len(queue_that_never_moves - ended.keys()) == 30)
    assert line.split()[3] in ended
    assert line.endswith(
        "was cancelled, and 29 others ended too. The pool replaces them. To stop or shrink the "
        "run, use `roving stop 'my run'` or `roving scale 'my run' N`."
    )


def test_a_jobs_lack_of_memory_reaches_its_process_though_the_link_closes_first(
    monkeypatch, tmp_path
):
    process = roving.Process(target=announce_and_block, args=(tmp_path / "pid",))
    process.start()
    pid = announced_pid(tmp_path / "pid")
    with monkeypatch.context() as patch:
        patch.setattr(LocalWorkers, "status", lambda self, ids: {})
        os.kill(psutil.Process(pid).ppid(), signal.SIGKILL)
        wait_until(lambda: process._worker.job._has_hung_up)
        killed = JobStatus.exited(137, out_of_memory=True)
        patch.setattr(LocalWorkers, "status", lambda self, ids: dict.fromkeys(ids, killed))
        process.join()
    assert (process.exitcode, process._worker.ending.out_of_memory) == (-signal.SIGKILL, True)
    assert "was OOMKilled" in process._worker.exit_message()


def test_jobs_carry_the_name_of_their_run_or_script(scripts):
    source = """
        import os, roving, support
        from roving.backends._local import LocalWorkers
        def submit(self, spec, count):
            print(spec.run)
            raise roving.RovingError("No.")
        LocalWorkers.submit = submit
        support.start(print).join()
        os.environ["ROVING_RUN_NAME"] = "walker"
        support.start(print).join()
    """
    assert scripts.output(source).split() == ["script", "walker"]


def test_a_supervisor_imports_nothing_that_unpickles(scripts):
    source = (
        "import sys, roving._core.supervisor; print('roving._core.wire.pickling' in sys.modules)"
    )
    assert scripts.output(source) == "False"


def test_a_job_that_starts_after_its_driver_has_gone_ends_at_once(scripts, tmp_path):
    scripts.run("""
        import os, roving, support
        from roving.backends._local import LocalWorkers
        def submit(self, spec, count):
            open("spec", "wb").write(spec.program)
            os._exit(0)
        LocalWorkers.submit = submit
        roving.Process(target=print).start()
        support.block()
    """)
    late = """
        import os, subprocess, sys
        os.environ["ROVING_JOB_INDEX"] = "0"
        sys.exit(subprocess.run([sys.executable, "spec"]).returncode)
    """
    assert "Cannot reach the driver at 127.0.0.1" in scripts.run(late, status=1).stderr


def test_a_pipe_that_no_one_reads_stalls_no_other_stream_of_its_job():
    def flood(connection):
        while True:
            connection.send_bytes(bytes(100_000))

    roving.init(workers_per_job=2)
    _unread, there = roving.Pipe()
    with roving.Pool(2) as pool:
        pool.apply_async(flood, (there,))
        assert pool.map(len, [bytes(1 << 20)] * 50, chunksize=1) == [1 << 20] * 50
        (supervisor,) = supervisors()
        assert psutil.Process(supervisor).memory_info().rss < 100e6
