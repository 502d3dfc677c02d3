"""The life of a run, the same on every backend."""

import functools
import json
import os
import signal

import engines
import pytest
from engines import BACKENDS, BASE_IMAGE, CLAIM, CONTAINERS, eventually

import roving

AWKWARD = [
    "a b",
    "it's",
    '"q"',
    "$(HOME)",
    "$$",
    "${PATH}",
    "`id`",
    "%s\\",
    "日本語",
    "",
    "-x",
    "1\n2",
]
BUSY = """
    import time, roving
    def work(x):
        if x == 0:
            print("from a worker")
            roving.log(by="worker")
        time.sleep(0.02)
    if __name__ == "__main__":
        print("begun")
        with roving.Pool(2) as pool:
            pool.apply(work, (0,))
            while not roving.should_stop():
                pool.map(work, range(1, 17), chunksize=1)
        (roving.run_dir() / "saved").write_text("in time")
"""


@pytest.mark.parametrize("backend", BACKENDS)
def test_from_submission_to_results(backend, user):
    user.write("busy.py", BUSY)
    name = f"busy-{os.urandom(2).hex()}"
    options = "--on", backend, "-v", CLAIM, "--name", name, "--option", "supervised=true"
    said = user("run", *options, "--detach", "--", "python", "busy.py")
    assert (said.stdout, "Its outputs survive in" in said.stderr) == (f"{name}\n", True)
    assert "is still" in user("run", *options, "true", status=2).stderr
    user.working(name, 2)
    assert f"{name}  {backend}" in " ".join(user("ls").stdout.split("\n"))

    user("scale", name, "4")
    workers = user.working(name, 4)
    assert all(0 < worker["busy_share"] <= 1 for worker in workers)
    assert len({worker["host"] for worker in workers}) > 1 or backend == "local"
    assert "4 of 4 workers running" in user("status", name).stdout
    script = "cat busy.py - | tail -n 1; exit 5"
    for job in ([], ["--job", workers[0]["job"]]):
        assert (
            user("exec", name, *job, "--", "sh", "-c", script, input="in\n", status=5).stdout
            == "in\n"
        )

    follower = user.start("logs", "-f", name)
    assert follower.stdout.readline() == "begun\n"
    user("stop", name)
    assert follower.wait(120) == 0
    assert user.status(name)["state"] == "stopped"
    eventually(lambda: not engines.roving_objects())
    assert user("logs", name).stdout == "begun\nfrom a worker\n"
    user("fetch", name, "copy")
    assert (user.folder / "copy/saved").read_text() == "in time"
    assert (user.folder / "copy/metrics.jsonl").read_text() == '{"by": "worker"}\n'
    (log,) = (user.folder / "copy/logs").glob("job-*.log")
    assert user("logs", name, "--job", log.stem[4:]).stdout == "from a worker\n"


@pytest.mark.parametrize("backend", BACKENDS)
def test_text_arrives_unchanged_and_a_secret_is_never_shown(backend, user):
    user.write(
        "show.py",
        """
        import json, os, sys, roving
        def seen():
            values = [os.environ[f"V{n}"] for n in range(len(sys.argv) - 1)]
            return values, os.environ["TOKEN"][::-1]
        if __name__ == "__main__":
            with roving.Pool(1) as pool:
                roving.log(arguments=sys.argv[1:], driver=seen(), worker=pool.apply(seen))
            sys.exit(42)
        """,
    )
    secret = "hunter2 '$(X)\""
    variables = [f"--env=V{number}={text}" for number, text in enumerate(AWKWARD)]
    words = "--on", backend, "--name", "show", *variables, "--secret", "TOKEN"
    command = "--", "python", "show.py", *AWKWARD
    shown = user("run", *words, "--dry-run", *command, TOKEN=secret)
    assert "show.py" in shown.stdout
    done = user("run", *words, *command, TOKEN=secret, status=42)
    seen = [AWKWARD, secret[::-1]]
    logged = json.loads((user.folder / "runs/show/metrics.jsonl").read_text())
    assert logged == {"arguments": AWKWARD, "driver": seen, "worker": seen}
    kept = [path.read_text() for path in user.folder.parent.rglob("*") if path.is_file()]
    assert "hunter2" not in repr((shown, done, kept))


@pytest.mark.parametrize("backend", CONTAINERS)
def test_a_code_edit_builds_nothing_and_a_new_requirement_does(backend, user):
    steps = "COPY requirements.txt /", "RUN pip install -r /requirements.txt", "COPY . /app"
    user.write("Dockerfile", "\n".join([f"FROM {BASE_IMAGE}", *steps]))
    unique = f"# {os.urandom(8).hex()}\n"
    for requirements, code, is_built in [
        (unique, "print(1)", True),
        (unique, "print(2)", False),
        (unique + "attrs\n", "import attrs; print(3)", True),
    ]:
        user.write("requirements.txt", requirements)
        user.write("main.py", code)
        done = user("run", "--on", backend, "python", "main.py")
        assert (done.stdout, "Building" in done.stderr) == (f"{code[-2]}\n", is_built)
    user.write("main.py", "print(4)")
    assert user("run", "--on", backend, "--no-ship", "python", "/app/main.py").stdout == "4\n"


@pytest.mark.parametrize("backend", CONTAINERS)
def test_an_image_with_no_python_and_an_images_own_command(backend, user):
    image = f"{engines.REGISTRY}/roving-test-plain:{os.urandom(4).hex()}"
    recipe = (
        f'FROM {BASE_IMAGE}\nRUN rm -f /usr/bin/python* /usr/local/bin/python*\nCMD ["echo", "own"]'
    )
    engines.command("docker", "build", "--tag", image, "-", input=recipe)
    engines.command("docker", "push", image)
    user.write("note.txt", "shipped\n")
    assert "shipped\n" in user("run", "--on", backend, "--image", image, "cat", "note.txt").stdout
    assert user("run", "--on", backend, "--image", image).stdout == "own\n"


@pytest.mark.parametrize("backend", CONTAINERS)
def test_swap_reaches_jobs(backend, user):
    user.write("helper.py", "import multiprocessing\ndef name(): return multiprocessing.__name__")
    user.write(
        "main.py", "import helper, multiprocessing as m\nprint(m.Pool(1).apply(helper.name))"
    )
    assert user("run", "--on", backend, "--swap", "python", "main.py").stdout == "roving\n"


@pytest.mark.parametrize("backend", BACKENDS)
def test_submit_gives_a_functions_value_or_its_error(backend, user, monkeypatch):
    monkeypatch.chdir(user.folder)

    def compute(divisor):
        print("computing")
        roving.log(divisor=divisor)
        return 6 / divisor

    good, bad = (roving.submit(functools.partial(compute, n), on=backend) for n in (2, 0))
    with pytest.raises(ZeroDivisionError):
        bad.result()
    assert good.result() == 3
    again = roving.Run(good.name)
    assert (again.status().state, again.result()) == ("finished", 3)
    assert (again.logs(), again.metrics()) == ("computing\n", [{"divisor": 2}])


@pytest.mark.parametrize("backend", CONTAINERS)
def test_a_run_outlives_its_terminal_and_is_found_from_another_machine(backend, user, tmp_path):
    user.write("busy.py", BUSY)
    terminal = user.start("run", "--on", backend, "--name", "lasting", "python", "busy.py")
    assert terminal.stdout.readline() == "begun\n"
    terminal.send_signal(signal.SIGKILL)
    user.working("lasting", 2)
    elsewhere = {"ROVING_HOME": str(tmp_path / "other")}
    assert "lasting" in user("ls", "--on", backend, **elsewhere).stdout
    assert (
        "is still running"
        in user("run", "--on", backend, "--name", "lasting", "true", status=2).stderr
    )
    user("stop", "lasting", "--on", backend, **elsewhere)
    assert (user.folder / "runs/lasting/saved").read_text() == "in time"


def test_two_runs_of_one_name_keep_their_own_results(user):
    options = "--on", "docker", "--image", BASE_IMAGE, "--detach", "--name", "same"
    for word in ("first", "second"):
        user("run", *options, "sh", "-c", f"echo {word} > $ROVING_RUN_DIR/word")
        eventually(lambda: "running" not in user("ls").stdout)
    user("clean")
    assert {p.read_text() for p in user.folder.glob("runs/same*/word")} == {"first\n", "second\n"}


def test_docker_leaves_files_to_the_user_and_mounts_nothing_else(user):
    (user.folder / "out").mkdir()
    (user.folder / "out").chmod(0o777)
    options = "--on", "docker", "-v", "out", "--option", "user=1234", "--name", "mine", "--detach"
    user("run", *options, "sh", "-c", "touch /persistent/made; exec sleep 600")
    eventually((user.folder / "out/made").exists)
    assert (user.folder / "out/made").stat().st_uid == 1234
    (container,) = json.loads(engines.command("docker", "inspect", *engines.containers("driver")))
    assert [mount["Destination"] for mount in container["Mounts"]] == ["/persistent"]


def test_a_deployment_joins_a_pool(user):
    user.write("busy.py", BUSY)
    user("run", "--on", "kubernetes", "--name", "host", "--detach", "python", "busy.py")
    user.working("host", 2)
    user("invite", "host", "--to", "invitation")
    engines.kubectl("create", "secret", "generic", "door", f"--from-file={user.folder}/invitation")
    mount = {"name": "door", "mountPath": "/door"}
    container = {"name": "w", "image": BASE_IMAGE, "command": ["python3", "/door/invitation", "2"]}
    pod = {
        "containers": [{**container, "volumeMounts": [mount]}],
        "volumes": [{"name": "door", "secret": {"secretName": "door"}}],
    }
    labels = {"app": "helpers"}
    spec = {
        "selector": {"matchLabels": labels},
        "template": {"metadata": {"labels": labels}, "spec": pod},
    }
    engines.apply("apps/v1", "Deployment", "helpers", spec=spec)
    try:
        user.working("host", 4)
    finally:
        engines.kubectl("delete", "deployment/helpers", "secret/door")
    user.working("host", 2)
