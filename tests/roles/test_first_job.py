"""The stumbles of a first distributed job. Each ends in a message that names its cause.

Pods that crowd onto one node need a cluster, so that one is in tests/clusters/test_roles.py.
"""

from pathlib import Path

import pytest
from groups import MEET
from support import wait_until

ALONE = "may be doing the whole job alone"
TFJOB = """
    apiVersion: kubeflow.org/v1
    kind: TFJob
    metadata:
      name: {name}
    spec:
      tfReplicaSpecs:
        Worker:
          replicas: 2
          restartPolicy: Never
          template:
            spec:
              containers:
                - name: tensorflow
                  image: example/mnist
                  command: [python, train.py, "--rank=$(RANK)"]
"""


def deploy(terminal, program, *options, name="mnist", status=0):
    terminal.write("job.yaml", TFJOB.format(name=name))
    terminal.write("train.py", program)
    return terminal("run", "-f", "job.yaml", *options, status=status)


def test_a_capital_letter_in_the_name(terminal):
    said = deploy(terminal, "", name="MyMnist", status=2).stderr
    assert "job.yaml, line 5" in said
    assert "'MyMnist'" in said
    assert "mymnist" in said
    assert not Path("runs").exists()


def test_logs_of_replicas_that_are_gone(terminal):
    done = deploy(terminal, MEET + "import sys; print('given', sys.argv[1])")
    assert "image is not honoured on local" in done.stderr
    assert ALONE not in done.stderr
    assert terminal("logs", "mnist", "--job", "worker-1").stdout == "given --rank=1\n"
    assert "worker-0, worker-1" in terminal("logs", "mnist", "--job", "worker-7").stderr


@pytest.mark.slow
def test_a_worker_dies_without_a_word_on_an_old_cpu(terminal):
    program = """
        import os, signal, time
        if os.environ["RANK"] == "1":
            signal.raise_signal(signal.SIGILL)
        time.sleep(600)
    """
    said = deploy(terminal, program, status=132).stderr
    assert "worker-1 on" in said
    assert "this CPU lacks a feature that a library needs" in said
    assert "roving doctor" in said
    assert "SIGILL" in terminal("status", "mnist").stdout


def test_every_replica_runs_the_whole_job_alone(terminal):
    script = "until [ -e go ]; do sleep 0.02; done"
    options = "--name", "job", "--replicas", "2", "--option", "warn_after=0.2"
    process = terminal.start("run", *options, "--", "sh", "-c", script)
    events = Path("runs/job/events.jsonl")
    wait_until(lambda: events.exists() and ALONE in events.read_text(), "a warning in mid-run")
    Path("go").touch()
    said = process.communicate(timeout=60)[1]
    assert said.count(ALONE) == 1
    assert "init_process_group" in said


@pytest.mark.parametrize(
    ("options", "warnings"),
    [
        (("--replicas", "2"), 1),
        (("--replicas", "1"), 0),
        (("--replicas", "2", "--option", "warn_after=0"), 0),
    ],
)
def test_a_short_job_is_warned_at_its_end_unless_that_is_pointless(terminal, options, warnings):
    assert terminal("run", *options, "true").stderr.count(ALONE) == warnings


@pytest.mark.slow
def test_replicas_that_meet_late_on_a_port_of_their_own_are_cleared(terminal):
    source = """
        import os, pathlib, socket, time
        def hear(text):
            while text not in pathlib.Path("runs/job/logs/output-000001.log").read_text():
                time.sleep(0.02)
        hear("alone")
        if os.environ["RANK"] == "0":
            server = socket.create_server(("127.0.0.1", 0))
            os.symlink(str(server.getsockname()[1]), "port")
            print("listening")
            call = server.accept()
        else:
            hear("] listening")
            call = socket.create_connection(("127.0.0.1", int(os.readlink("port"))))
        hear("have now met")
    """
    terminal.write("own.py", source)
    options = "--name", "job", "--replicas", "2", "--option", "warn_after=0.2"
    assert terminal("run", *options, "python", "own.py").stderr.count(ALONE) == 1
