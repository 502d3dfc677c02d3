"""A group's life on this machine. tests/clusters takes it through every backend."""

import json
import os
import signal
import socket
from pathlib import Path

import pytest
from groups import MEET
from support import announced_pid, is_gone, wait_until

import roving

WAIT = "echo $$ > pid-$RANK.new; mv pid-$RANK.new pid-$RANK; exec sleep 600"


def shell(script, *options):
    return "run", "--name", "job", *options, "--", "sh", "-c", script


def test_roles_meet_and_the_chiefs_end_stops_the_server(terminal, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    report = """
import roving
keys = "RANK", "LOCAL_RANK", "JAX_PROCESS_ID", "CUDA_VISIBLE_DEVICES", "WORD"
keys += "WORLD_SIZE", "PET_NNODES", "PET_NPROC_PER_NODE"
roving.log(task=task, **{key: os.environ.get(key) for key in keys})
print("I am", task["type"])
open(f"met-{rank}", "w").close()
while task["type"] == "ps" or not all(os.path.exists(f"met-{n}") for n in range(size)):
    time.sleep(0.02)
"""
    terminal.write("meet.py", MEET + report)
    terminal.write(
        "job.yaml",
        """
        name: words
        command: [python, meet.py]
        env: {WORD: all}
        roles:
          ps: {env: {WORD: own}}
          worker: {replicas: 2, gpu: 1}
          chief: {gpu: 2}
        """,
    )
    done = terminal("run", "-f", "job.yaml")
    seen = sorted(terminal.lines("words", "metrics.jsonl"), key=lambda line: line["RANK"])
    assert [(line["task"]["type"], line["task"]["index"]) for line in seen] == [
        ("chief", 0), ("worker", 0), ("worker", 1), ("ps", 0),
    ]  # fmt: skip
    assert [line["JAX_PROCESS_ID"] for line in seen] == [*"0123"]
    assert [line["CUDA_VISIBLE_DEVICES"] for line in seen] == ["4,5", "6", "7", ""]
    assert {line["WORLD_SIZE"] for line in seen} == {"3"}
    assert [line["PET_NNODES"] for line in seen] == ["3", "3", "3", None]
    assert [line["PET_NPROC_PER_NODE"] for line in seen] == ["2", "1", "1", None]
    assert {line["LOCAL_RANK"] for line in seen} == {"0"}
    assert [line["WORD"] for line in seen] == ["all", "all", "all", "own"]
    assert "[worker-1] I am worker\n" in done.stdout
    assert "The group has succeeded. Stopping ps-0." in done.stderr
    assert "Warning" not in done.stderr
    record = json.loads(Path("runs/words/run.json").read_text())
    assert (record["state"], record["command"]) == ("finished", ["python", "meet.py"])
    assert not list(Path("runs/words").glob(".*"))


def test_replicas_with_no_chief_are_all_waited_for(terminal):
    script = "[ $RANK = 0 ] || { until [ -e go ]; do sleep 0.02; done; exit 7; }"
    process = terminal.start(*shell(script, "--replicas", "2"))
    wait_until(Path("runs/job/events.jsonl").exists)
    wait_until(lambda: [w["name"] for w in roving.Run("job").status().workers] == ["worker-1"])
    Path("go").touch()
    assert process.wait(60) == 7


@pytest.mark.slow
def test_a_failure_restarts_everyone_until_it_passes(terminal):
    script = """
        echo start $TORCHELASTIC_RESTART_COUNT
        [ $TORCHELASTIC_RESTART_COUNT = 2 ] && exit
        [ $RANK = 0 ] && exec sleep 600 || exit 3
    """
    done = terminal(*shell(script, "--replicas", "2", "--restarts", "5"))
    assert terminal("logs", "job", "--job", "worker-0").stdout == "start 0\nstart 1\nstart 2\n"
    assert "The group starts again (2 of 5)." in done.stderr
    errors = [e["text"] for e in terminal.lines("job", "events.jsonl") if e["level"] == "error"]
    assert len(errors) == 2
    assert "failed first: it exited with status 3" in errors[0]


@pytest.mark.parametrize(
    ("death", "status", "starts", "sequel"),
    [("exit 3", 3, 1, "`restart: if-killed`"), ("kill -9 $$", 137, 2, "all of its restarts (1)")],
)
def test_a_roles_rule_and_the_limit_decide(terminal, death, status, starts, sequel):
    role = {"command": ["sh", "-c", f"echo begun; {death}"], "restart": "if-killed"}
    terminal.write("job.json", json.dumps({"restarts": 1, "roles": {"worker": role}}))
    done = terminal("run", "-f", "job.json", status=status)
    assert done.stdout.count("begun") == starts
    assert sequel in done.stderr


def test_the_blame_goes_to_the_first_to_fail_and_not_the_first_to_exit(terminal):
    source = """
        import atexit, os, time
        def outlive_rank_0():
            while os.path.exists("/proc/" + open("pid").read()):
                time.sleep(0.01)
        if os.environ["RANK"] == "0":
            with open("pid.new", "w") as file:
                file.write(str(os.getpid()))
            os.rename("pid.new", "pid")
        else:
            while not os.path.exists("pid"):
                time.sleep(0.01)
            atexit.register(outlive_rank_0)
            raise ValueError("the cause")
        while b"the cause" not in open("runs/job/logs/output-000001.log", "rb").read():
            time.sleep(0.01)
        raise ConnectionError("a peer has gone")
    """
    terminal.write("fail.py", source)
    done = terminal("run", "--name", "job", "--replicas", "2", "python", "fail.py", status=1)
    report = done.stderr[done.stderr.index("failed first") - 40 :]
    assert "worker-1 on" in report
    assert "    ValueError: the cause" in report
    assert "Then worker-0 failed too." in report
    assert roving.Run("job").status().reason.startswith("worker-1 on")


def test_a_replica_keeps_the_image_that_its_own_workers_are_to_have(terminal, monkeypatch):
    monkeypatch.setenv("ROVING_IMAGE", "for-workers")
    done = terminal(*shell("echo $ROVING_IMAGE", "--replicas", "1"))
    assert done.stdout == "[worker-0] for-workers\n"


def test_no_command_runs_unless_all_can(terminal):
    roles = {"worker": {"command": "touch ran", "replicas": 2}, "ps": {"command": "no-such-thing"}}
    terminal.write("job.json", json.dumps({"restarts": 3, "roles": roles}))
    done = terminal("run", "-f", "job.json", status=2)
    assert "The group cannot start: ps-0 on" in done.stderr
    assert done.stderr.count("Cannot run 'no-such-thing'") == 1
    assert not Path("ran").exists()


def test_ports_that_are_taken_are_refused_by_name(terminal):
    with socket.create_server(("", 0)) as taken:
        option = f"replica_ports={taken.getsockname()[1]}"
        done = terminal(*shell("true", "--replicas", "1", "--option", option), status=2)
    assert "Widen `replica_ports`" in done.stderr


@pytest.mark.slow
def test_a_lost_job_is_replaced_and_takes_its_command_with_it(terminal):
    script = f"[ $TORCHELASTIC_RESTART_COUNT = 1 ] && exit; {WAIT}"
    process = terminal.start(*shell(script, "--replicas", "2", "--restarts", "1"))
    commands = [announced_pid(f"pid-{rank}") for rank in range(2)]
    workers = {worker["job"]: worker for worker in roving.Run("job").status().workers}
    assert workers["worker-1"]["state"] == "running"
    os.kill(workers["worker-1"]["pid"], signal.SIGKILL)
    err = process.communicate(timeout=60)[1]
    assert process.returncode == 0
    assert "worker-1 on" in err
    assert "failed first: it was lost: its job was killed by SIGKILL" in err
    assert all(map(is_gone, commands))


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_replicas_and_their_children_end_with_the_run(terminal, number):
    process = terminal.start(*shell(f"sh -c '{WAIT}' & wait", "--replicas", "2"))
    grandchildren = [announced_pid(f"pid-{rank}") for rank in range(2)]
    process.send_signal(number)
    process.wait(60)
    wait_until(lambda: all(map(is_gone, grandchildren)))


def test_from_python_a_group_is_asked_to_stop_and_saves_its_work(terminal):
    source = """
        import os, time, roving
        while not roving.should_stop():
            roving.log(rank=os.environ["RANK"])
            time.sleep(0.05)
        (roving.run_dir() / f"saved-{os.environ['RANK']}").touch()
    """
    terminal.write("patient.py", source)
    run = roving.submit("python patient.py", replicas=2, name="job")
    wait_until(lambda: {line["rank"] for line in run.metrics()} == {"0", "1"})
    with pytest.raises(roving.RovingError, match="keeps its size"):
        run.scale(3)
    run.stop()
    assert run.status().state == "stopped"
    assert {path.name for path in Path("runs/job").glob("saved-*")} == {"saved-0", "saved-1"}


def test_a_replica_that_handles_the_chosen_signal_gets_it_once_and_another_is_ended(terminal):
    source = """
        import os, signal, time
        heard = []
        if os.environ["RANK"] == "0":
            signal.signal(signal.SIGUSR1, lambda *_: heard.append("warned"))
        open("up-" + os.environ["RANK"], "w").close()
        while not heard:
            time.sleep(0.02)
        time.sleep(0.5)
        print(*heard)
    """
    terminal.write("save.py", source)
    run = roving.submit("python save.py", replicas=2, name="job", signal="USR1")
    wait_until(lambda: Path("up-0").exists() and Path("up-1").exists())
    run.stop()
    assert run.logs("worker-0") == "warned\n"
    assert "had to be killed" not in run.logs()


def test_a_table_or_a_file_is_a_group_and_its_words_stay_as_they_are(terminal):
    words = ["printf", "%s|", "$(RANK)", "$$", "a 'b'\n"]
    table = {"roles": {"solo": {"command": words}}}
    terminal.write("my job.json", json.dumps(table))
    for run in [roving.submit(what) for what in (table, "my job.json")]:
        assert run.result(60) == 0
        assert run.logs("solo-0") == "$(RANK)|$$|a 'b'\n|"


@pytest.mark.parametrize(
    ("what", "options", "cause"),
    [
        (print, {"replicas": 2}, "Ring"),
        ("true", {"replicas": 0}, "nothing to run"),
        ("true", {"replicas": 10**6}, "at most 1024"),
        ("true", {"restarts": 1}, "for a group"),
        ({"roles": {"a": {"command": "true"}}}, {"replicas": 2}, "not both"),
        ("missing.yaml", {}, "missing.yaml"),
    ],
)
def test_a_wrong_call_starts_nothing(terminal, what, options, cause):
    with pytest.raises(roving.RovingError, match=cause):
        roving.submit(what, **options)
    assert not Path("runs").exists()


HEARS = """
import atexit, os, signal, sys, time, traceback
def hear(text):
    while text not in open("runs/job/logs/output-000001.log").read():
        time.sleep(0.01)
def outlast(seconds):
    hear("a peer has gone")
    time.sleep(seconds)
"""


@pytest.mark.parametrize(
    ("culprit", "victim", "report"),
    [
        # It is slower to exit than the others are waited for.
        ("atexit.register(outlast, 3)", "pass", "worker-1 on"),
        ("atexit.register(outlast, 600)", "pass", "The cause may be in worker-1"),
        ("pass", "time.sleep(1); signal.raise_signal(signal.SIGSEGV)", "worker-1 on"),
    ],
    ids=["slow", "stuck", "segfault"],
)
@pytest.mark.slow
def test_a_victim_is_not_blamed(terminal, culprit, victim, report):
    source = f"""
if os.environ["RANK"] == "1":
    {culprit}
    raise ValueError("the cause")
hear("ValueError: the cause")
{victim}
sys.exit("a peer has gone")
"""
    terminal.write("fail.py", HEARS + source)
    done = terminal("run", "--name", "job", "--replicas", "2", "python", "fail.py", status=1)
    assert f"\n{report}" in done.stderr


@pytest.mark.slow
def test_a_traceback_that_was_survived_is_no_failure(terminal):
    source = """
if os.environ["RANK"] == "1":
    hear("carrying on")
    sys.exit("the cause")
print("Traceback (most recent call last):", file=sys.stderr)
hear("Traceback")
print("carrying on")
hear("the cause")
time.sleep(1)
sys.exit("a peer has gone")
"""
    terminal.write("fail.py", HEARS + source)
    done = terminal("run", "--name", "job", "--replicas", "2", "python", "fail.py", status=1)
    assert "\nworker-1 on" in done.stderr


def test_a_worker_that_fails_while_the_chiefs_files_travel_spoils_nothing(terminal):
    chief = "head -c 100000000 /dev/zero >$ROVING_WORK_DIR/run/model"
    worker = "until ls -a runs/job | grep -q -e partial -e model; do sleep 0.01; done; exit 1"
    roles = {"chief": {"command": ["sh", "-c", chief]}, "worker": {"command": ["sh", "-c", worker]}}
    terminal.write("job.json", json.dumps({"name": "job", "restarts": 1, "roles": roles}))
    assert "starts again" not in terminal("run", "-f", "job.json").stderr
    assert Path("runs/job/model").stat().st_size == 100_000_000


def test_ctrl_c_reaches_the_programs_and_a_second_kills_them(terminal):
    source = """
        import os, time
        try:
            with open("pid.new", "w") as file:
                file.write(str(os.getpid()))
            os.rename("pid.new", "pid")
            time.sleep(600)
        except KeyboardInterrupt:
            open("saved", "w").close()
            time.sleep(600)
    """
    terminal.write("save.py", source)
    process = terminal.start("run", "--replicas", "1", "python", "save.py")
    pid = announced_pid("pid")
    os.killpg(process.pid, signal.SIGINT)
    wait_until(Path("saved").exists)
    os.killpg(process.pid, signal.SIGINT)
    said = process.communicate(timeout=60)[1]
    assert "Ctrl-C again kills them" in said
    assert "had to be killed" not in said
    assert is_gone(pid)


def test_a_manifests_variables_may_be_made_of_the_groups(terminal):
    variables = {"OF": "$(RANK)/$(WORLD_SIZE) $$(RANK)", "URL": "at $(OF)"}
    container = {
        "name": "pytorch",
        "image": "any",
        "command": ["sh", "-c", 'echo "$URL,$0"', "$(OF)"],
        "env": [{"name": name, "value": value} for name, value in variables.items()],
    }
    specs = {"Master": {"template": {"spec": {"containers": [container]}}}}
    job = {"apiVersion": "kubeflow.org/v1", "kind": "PyTorchJob", "metadata": {"name": "job"}}
    terminal.write("job.json", json.dumps(job | {"spec": {"pytorchReplicaSpecs": specs}}))
    assert terminal("run", "-f", "job.json").stdout == "[master-0] at 0/1 $(RANK),0/1 $(RANK)\n"


def test_an_allocation_has_the_settings_that_its_roles_agree_on(terminal):
    text = (
        "command: hostname\nroles: {a: {partition: big}, b: {partition: %s, gpu: 1, gpu_type: x}}"
    )
    words = "run", "-f", "job.yaml", "--on", "slurm", "--nodes", "2", "--dry-run"
    terminal.write("job.yaml", text % "big")
    assert {"--partition=big", "--gres=gpu:x:1"} <= set(terminal(*words).stdout.split())
    terminal.write("job.yaml", text % "small")
    assert "The roles differ in partition" in terminal(*words, status=2).stderr
