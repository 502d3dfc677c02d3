"""Jobs that are Ray's own."""

import os
import re
import signal
from pathlib import Path

import pytest
from engines import command, eventually, ray_actors, ray_api

import roving
from roving.backends._ray.drivers import RayDrivers


def test_workers_are_actors_that_hold_their_resources_and_a_wait_is_explained(use, tasks, caplog):
    use("ray")
    with roving.Pool(3, cpu=3, memory=100) as pool:
        expected = "2 of 3 workers running, 1 pending: Ray has too little CPU free"
        eventually(lambda: expected in caplog.text, expected)
        assert pool.apply(abs, (-1,)) == 1
        alive = [actor for actor in ray_actors() if actor["state"] == "ALIVE"]
    assert [a["required_resources"] for a in alive] == [{"CPU": 3, "memory": 100 << 20}] * 2
    assert len({actor["node_id"] for actor in alive}) == 2
    assert all(actor["name"].startswith("roving-") for actor in alive)


@pytest.mark.long
def test_ray_client_with_a_token_from_a_file(use, tasks, monkeypatch):
    token = os.environ["RAY_AUTH_TOKEN_PATH"]
    for name in [name for name in os.environ if name.startswith("RAY_AUTH")]:
        monkeypatch.delenv(name)
    use("ray", address="ray://login:10001", token_file=token)
    with roving.Pool(1) as pool:
        assert pool.apply(tasks.read_data) == "hello\n"
    monkeypatch.undo()


@pytest.mark.long
def test_a_driver_is_a_job_off_the_head_node_with_its_runtime_environment(user):
    user.write("requirements.txt", "attrs\n")
    user.write(
        "main.py",
        """
        import os, socket, sys, roving
        def facts():
            return os.environ["FROM_RAY"], "runtime_resources/pip" in sys.prefix
        if __name__ == "__main__":
            with roving.Pool(1) as pool:
                print(socket.gethostname()[:4], *facts(), *pool.apply(facts))
        """,
    )
    options = "--option=pip=true", '--option=runtime_env={"env_vars": {"FROM_RAY": "yes"}}'
    done = user("run", "--on", "ray", "--name", "own", "--cpu", "2", *options, "python", "main.py")
    assert done.stdout == "node yes True yes True\n"
    (job,) = [job for job in ray_api("jobs/") if (job["submission_id"] or "").startswith("own-")]
    assert job["status"] == "SUCCEEDED"
    assert job["runtime_env"]["working_dir"].startswith("gcs://")


@pytest.mark.long
def test_rays_announcement_stays_out_of_the_output_however_late_it_comes(user):
    """A busy node writes it after the job's first lines, so the job repeats it there."""
    script = """
        log=/proc/$PPID/fd/1
        echo one
        until grep -qx one $log && line=$(grep start.py $log); do sleep 0.1; done
        echo "$line" >>$log
        echo two
    """
    assert user("run", "--on", "ray", "--", "sh", "-ec", script).stdout == "one\ntwo\n"


def test_a_pending_job_is_withdrawn_with_its_secrets(user):
    options = "--on", "ray", "--option", "autoscale=true", "--cpu", "50", "--secret", "KEY"
    user("run", *options, "--name", "waiting", "--detach", "true", KEY="hunter2")
    assert user("stop", "waiting").stdout == "waiting has stopped.\n"
    assert "PENDING" not in {job["status"] for job in ray_api("jobs/")}


@pytest.mark.long
def test_a_setting_wins_over_rays_variables_which_other_threads_never_miss(user, monkeypatch):
    dashboard = os.environ["RAY_API_SERVER_ADDRESS"]
    user.write("roving.toml", f'[targets.ray]\ndashboard = "{dashboard}"\n')
    unset = []
    with monkeypatch.context() as patch:
        patch.chdir(user.folder)
        patch.setenv("RAY_API_SERVER_ADDRESS", "http://127.0.0.1:1")
        patch.setattr(os, "unsetenv", unset.append)
        run = roving.submit(["true"], on="ray")
        eventually(lambda: run.status().state == "finished", "the run to finish")
        assert not unset


def lose_the_node(monkeypatch):
    """Tell runs of a node that Ray does not have, as after an autoscaler has removed theirs."""
    host_of = RayDrivers._host_of
    monkeypatch.setattr(
        RayDrivers, "_host_of", lambda self, job: host_of(self, job) if "@" in job else "removed"
    )


def test_an_ended_runs_files_outlast_its_node(user, monkeypatch):
    script = "head -c 300000 /dev/zero > model.pt; echo 1 > $ROVING_RUN_DIR/score"
    user("run", "--on", "ray", "--name", "far", "--detach", "--", "sh", "-c", script)
    assert user.ended("far") == "finished"
    lose_the_node(monkeypatch)
    monkeypatch.chdir(user.folder)
    assert (roving.Run("far").fetch() / "score").read_text() == "1\n"
    assert (user.folder / "model.pt").stat().st_size == 300_000


@pytest.mark.long
def test_a_killed_runs_node_is_kept_in_use_until_its_files_are_off_it(user, monkeypatch):
    script = "echo 1 > $ROVING_RUN_DIR/score; echo $PPID; sleep 600"
    terminal = user.start("run", "--on", "ray", "--name", "far", "--", "sh", "-c", script)
    runner = int(terminal.stdout.readline())
    terminal.kill()
    (guard,) = eventually(lambda: [a for a in ray_actors() if a["state"] == "ALIVE"], "a guard")
    assert list(guard["required_resources"].values()) == [0.001]
    os.kill(runner, signal.SIGKILL)
    eventually(lambda: not ray_actors(), "the guard to let go")
    lose_the_node(monkeypatch)
    monkeypatch.chdir(user.folder)
    assert (roving.Run("far").fetch() / "score").read_text() == "1\n"


@pytest.mark.long
def test_a_node_whose_files_could_not_be_copied_is_not_idle_until_they_are_fetched(user):
    Path(folder := f"/run/scratch/{os.urandom(4).hex()}").touch()  # Only the head has this file.
    options = "--on", "ray", "--option", f"job_folder={folder}", "--name", "far", "--detach"
    user("run", *options, "touch", "model.pt")
    assert user.ended("far") == "finished"
    as_an_autoscaler_sees_it = """if True:
        import os, ray, time
        from ray.autoscaler.v2.sdk import get_cluster_status
        address = ray.init().address_info["gcs_address"]
        def busy():
            nodes = get_cluster_status(address).active_nodes
            return sum(node.ip_address not in address for node in nodes)
        while busy() != 1:
            time.sleep(0.2)
        print("one", flush=True)
        while busy():
            time.sleep(0.2)
    """
    watcher = user.start(python=["-c", as_an_autoscaler_sees_it])
    assert watcher.stdout.readline() == "one\n"
    # The actor that answered the last question may still be ending.
    eventually(lambda: [each["class_name"] for each in ray_actors()] == ["RovingGuard"])
    assert watcher.poll() is None
    user("fetch", "far")
    assert watcher.wait(120) == 0
    assert (user.folder / "model.pt").exists()


@pytest.mark.long
def test_workers_share_a_gpu_on_the_node_that_has_a_custom_resource(use, tasks):
    use("ray", resources={"node2": 30})
    with roving.Pool(2, gpu=0.5) as pool:
        assert len(set(pool.map(tasks.gpus_after, [roving.Barrier(2)] * 2, chunksize=1))) == 1
        assert pool.apply(tasks.location)[0] == "node2"
        held = [actor["required_resources"] for actor in ray_actors() if actor["state"] == "ALIVE"]
    assert held == [{"CPU": 1, "GPU": 0.5, "node2": 30}] * 2


@pytest.mark.long
def test_a_run_with_a_fraction_of_a_gpu_names_its_actors_and_a_missing_resource(user):
    program = """
        import os, ray, roving
        with roving.Pool(3) as pool:
            seen = pool.map(lambda b: (b.wait(), os.getenv("CUDA_VISIBLE_DEVICES"))[1],
                            [roving.Barrier(3)] * 3, chunksize=1)
            ray.init()
            print("seen", sorted(map(seen.count, set(seen))), ray.available_resources()["GPU"])
            print(ray.util.list_named_actors(all_namespaces=True))
    """
    user.write("main.py", program)
    options = "run", "--on", "ray", "--name", "half", "--gpu", "0.25", "--worker-gpu", "0.5"
    said = user(*options, "--option=workers_per_job=3", "python", "main.py").stdout
    assert "seen [1, 2] 1.75" in said
    assert "'roving-half-" in said
    said = user(*options, '--option=resources={"TPU": 4}', "python", "main.py", status=1).stdout
    assert "is large enough for cpu=1, gpu=0.5, TPU=4" in said


# The lab's hosts share one table of processes, in which Ray would take the head for its own.
JOIN = "ray.init(_node_ip_address=socket.gethostbyname(socket.gethostname()), {})"
RAY_PROGRAM = f"""
    import os, pathlib, socket, subprocess, ray, beside
    from study import model

    PROJECT = pathlib.Path(__file__).parent.parent
    DATA, RUN = PROJECT / "data.txt", pathlib.Path(os.environ["ROVING_RUN_DIR"])

    def look():
        return model.NAME, beside.NAME, open("data.txt").read(), DATA.read_text(), os.environ["A"]

    @ray.remote
    class Writer:
        def write(self, node, role):
            (PROJECT / "out" / node).write_bytes(node.encode() * 600_000)
            (RUN / node).write_text(role)
            (PROJECT / "both.txt").write_text(role)
            with open(PROJECT / "log.txt", "a") as log:
                print(node, file=log)
            if role == "far":
                subprocess.run("echo far >shell.txt", shell=True, cwd=PROJECT)
                (PROJECT / "shipped.txt").write_text(role)
                self.unclosed = open(PROJECT / "unclosed.bin", "wb", 0)
                self.unclosed.write(bytes(2_000_000))

    (PROJECT / "out").mkdir()
    {JOIN}
    writers = []
    for node in sorted(["node1", "node2"], key=socket.gethostname().__ne__):
        print("saw", *ray.get(ray.remote(look).options(resources={{{{node: 1}}}}).remote()))
        writers.append(Writer.options(resources={{{{node: 1}}}}).remote())
        ray.get(writers[-1].write.remote(node, "far" if writers[1:] else "near"))
        assert (PROJECT / "out" / node).read_bytes() == node.encode() * 600_000
"""


@pytest.mark.parametrize(
    "arguments", ["", pytest.param("runtime_env={'working_dir': '.'}", marks=pytest.mark.long)]
)
def test_a_ray_programs_tasks_have_the_project_on_every_node_and_their_files_come_home(
    user, arguments
):
    for name in ("data", "shipped"):
        user.write(f"{name}.txt", name)
    user.write("study/model.py", "NAME = 'model'")
    user.write("beside.py" if arguments else "scripts/beside.py", "NAME = 'beside'")
    user.write("scripts/main.py", RAY_PROGRAM.format(arguments))
    options = "--on", "ray", "--name", "own", "-e", "A=given", "-e", "PYTHONPATH=."
    said = user("run", *options, "python", "scripts/main.py").stdout
    assert said.count("saw model beside data data given\n") == 2

    def read(name):
        return (user.folder / name).read_text()

    assert all(read(f"out/{node}") == node * 600_000 for node in ("node1", "node2"))
    assert {read("runs/own/node1"), read("runs/own/node2")} == {"near", "far"}
    assert sorted(read("log.txt").split()) == ["node1", "node2"]
    assert (read("shipped.txt"), read("shell.txt")) == ("far", "far\n")
    assert read("unclosed.bin") == "\0" * 2_000_000
    assert (read("both.txt"), read("runs/own/conflicts/both.txt")) == ("near", "far")
    assert "both.txt has changed here" in said


FAR_TASK = f"""
    import json, os, pathlib, socket, sys, ray

    def write():
        pathlib.Path("model.pt").write_text("weights")

    if sys.argv[1] == "no way back":
        config = json.loads(os.environ["RAY_JOB_CONFIG_JSON_ENV_VAR"])
        config["runtime_env"]["env_vars"]["ROVING_TASKS_RECEIVER"] = '["login", 1]'
        os.environ["RAY_JOB_CONFIG_JSON_ENV_VAR"] = json.dumps(config)
    else:
        os.chmod(".", 0o500)
    {JOIN.format("")}
    (far,) = {{"node1", "node2"}} - {{socket.gethostname()}}
    print(far, "says", ray.get(ray.remote(lambda: 7).options(resources={{far: 1}}).remote()))
    ray.get(ray.remote(write).options(resources={{far: 1}}).remote())
"""


@pytest.mark.parametrize("fault", ["no way back", "no room"])
@pytest.mark.long
def test_a_tasks_file_that_cannot_come_home_fails_the_run_and_stays_where_it_says(user, fault):
    user.write("main.py", FAR_TASK)
    said = user("run", "--on", "ray", "python", "main.py", fault, status=1).stdout
    (node,) = re.findall(r"(node\d) says 7", said)
    error = next(line for line in said.splitlines() if f"be brought from {node}" in line)
    assert "model.pt" in error
    (folder,) = re.findall(r"under (\S+) there", error)
    ssh = "ssh", "-F", os.environ["LAB_SSH_CONFIG"], node
    assert command(*ssh, f"cat {folder}/code/model.pt") == "weights"


LOSES_A_NODE = f"""
    import os, socket, sys, psutil, ray

    @ray.remote
    class Writer:
        def write(self, closes):
            self.file = open("model.pt", "wb", 0)
            self.file.write(bytes(2_000_000))
            if closes:
                self.file.close()
            return os.path.dirname(os.getcwd())

    {JOIN.format("")}
    (far,) = {{"node1", "node2"}} - {{socket.gethostname()}}
    writer = Writer.options(resources={{far: 1}}).remote()
    copy = ray.get(writer.write.remote(sys.argv[1] == "closed"))
    everyone = psutil.process_iter(["cmdline"])
    (sender,) = (each for each in everyone if copy in (each.info["cmdline"] or ()))
    sender.kill()
    if sys.argv[1] == "written again":
        open("model.pt", "w").close()
"""


@pytest.mark.parametrize(("file", "status"), [("open", 1), ("closed", 0), ("written again", 0)])
@pytest.mark.long
def test_a_node_that_is_lost_fails_the_run_only_if_it_takes_a_file_along(user, file, status):
    """The process that sends a node's files is killed, which to the driver is the same."""
    user.write("main.py", LOSES_A_NODE)
    said = user("run", "--on", "ray", "python", "main.py", file, status=status).stdout
    assert ("was lost before it had sent model.pt" in said) == bool(status)
    assert (user.folder / "model.pt").exists() != bool(status)
