"""`--signal`: what a command is sent when it is asked to stop."""

import os
import signal
import subprocess
import sys
import textwrap

import psutil
import pytest
from support import wait_until

from roving._runs.submission import in_words

SAVES = """
    import os, signal, subprocess, sys, time, roving
    def save(number, frame):
        time.sleep(0.2)
        with open("saved", "a") as file:
            print("driver" if os.getpid() == driver else "heir", helper.poll(), file=file)
        sys.exit()
    if __name__ == "__main__":
        driver, helper = os.getpid(), subprocess.Popen(["sleep", "600"])
        signal.signal(signal.SIGTERM, lambda *_: os.getpid() == driver or os._exit(0))
        signal.signal(signal.SIGUSR1, save)
        if not os.fork():
            time.sleep(600)
        pool = roving.Pool(1)
        pool.apply(abs, (1,))
        open("ready", "w").close()
        time.sleep(600)
"""


@pytest.fixture
def start(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    started = []

    def start(shell):
        words = "-m", "roving", "run", "--signal=USR1", "bash", "-c", shell
        started.append(subprocess.Popen([sys.executable, *words]))
        wait_until((tmp_path / "ready").exists)
        return started[-1]

    yield start
    for process in started:
        with process:
            process.kill()


@pytest.mark.slow
@pytest.mark.one_pass
@pytest.mark.parametrize("ends_the_shell", [False, True])
def test_only_the_program_that_handles_the_signal_gets_it(start, tmp_path, ends_the_shell):
    (tmp_path / "saves.py").write_text(textwrap.dedent(SAVES))
    runner = start("trap 'cp saved copied' EXIT; python saves.py; echo after")
    family = psutil.Process(runner.pid).children(recursive=True)
    if ends_the_shell:  # As Slurm's SIGTERM does, which every process is sent.
        runner.send_signal(signal.SIGSTOP)
        (shell,) = (each for each in family if each.name() == "bash")
        shell.terminate()
        wait_until(lambda: shell.status() == psutil.STATUS_ZOMBIE)
    runner.send_signal(signal.SIGTERM if ends_the_shell else signal.SIGUSR1)
    runner.send_signal(signal.SIGCONT)
    assert runner.wait(40) == (128 + signal.SIGTERM if ends_the_shell else 124)
    assert (tmp_path / "saved").read_text() == "driver None\n"
    assert os.path.exists("copied") != ends_the_shell


@pytest.mark.one_pass
def test_a_command_that_does_not_handle_it_gets_sigterm(start):
    runner = start(
        "trap 'touch terminated' TERM; touch ready; while [ ! -e terminated ]; do sleep 1; done"
    )
    runner.send_signal(signal.SIGUSR1)
    assert (runner.wait(40), os.path.exists("terminated")) == (124, True)


@pytest.mark.pure
def test_a_time_limit_in_words():
    assert [*map(in_words, (60, 90, 0.5, 5400, 2 * 86400))] == [
        "1 minute",
        "1 minute 30 seconds",
        "0.5 seconds",
        "1 hour 30 minutes",
        "2 days",
    ]
