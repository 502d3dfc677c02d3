"""Runs and pools in a Kueue queue. Kueue is imitated, and the rest of the cluster is real."""

import json

import pytest
from engines import BASE_IMAGE, REGISTRY, eventually, objects, roving_objects
from kueue_imitation import LABEL, Kueue

import roving

pytestmark = pytest.mark.lab

RUN = "run", "--on", "kubernetes", "--image", BASE_IMAGE
NO_QUOTA = "waiting in the queue team: insufficient unused quota for cpu"


@pytest.fixture(scope="module")
def installed():
    with Kueue().installed() as kueue:
        kueue.add_queue("team")
        yield kueue


@pytest.fixture
def kueue(installed):
    installed.cpus, installed.manages_all_jobs = 0, False
    installed.seen.clear()
    yield installed
    assert installed.escaped == []


@pytest.mark.long
def test_a_run_waits_is_preempted_starts_again_and_is_stopped(kueue, user):
    script = "trap 'echo saved >> log; exit' TERM; echo start >> log; echo up; sleep 600 & wait"
    terminal = user.start(*RUN, "--queue", "team", "--name", "walk", "sh", "-c", script)
    assert any(NO_QUOTA in line for line in terminal.stderr)
    assert (user.status("walk")["state"], objects("pods")) == ("pending", [])

    kueue.cpus = 1
    assert terminal.stdout.readline() == "up\n"
    kueue.cpus = 0
    kueue.preempt(*kueue.admitted)
    eventually(lambda: user.status("walk")["state"] != "running" and not objects("pods"))
    assert user.status("walk")["state"] == "pending"
    kueue.cpus = 1
    assert terminal.stdout.readline() == "up\n"

    kueue.cpus = 0  # The fetch must not wait behind others.
    user("stop", "walk")
    assert (user.folder / "log").read_text().split() == ["start", "saved"] * 2
    assert user.status("walk")["state"] == "stopped"


@pytest.mark.long
def test_a_pool_runs_with_what_is_admitted_and_outlives_a_preemption(kueue, use, tasks, caplog):
    kueue.cpus = 0.2
    use("kubernetes", pod_template={"metadata": {"labels": {LABEL: "team"}}})
    with roving.Pool(3) as pool:
        eventually(lambda: pool.apply(abs, (-1,)))
        expected = f"2 of 3 workers running, 1 pending: {NO_QUOTA}"
        eventually(lambda: expected in caplog.text, expected)
        assert len(objects("pods")) == 2
        results = pool.map_async(tasks.slowly, range(20), chunksize=1)
        kueue.preempt(min(kueue.admitted))
        assert results.get(300) == list(range(20))
        kueue.cpus = 1
        eventually(lambda: len(kueue.seen) == 4)
        pool.wait_until_workers_up()


@pytest.mark.long
def test_workers_say_that_their_driver_holds_the_quota(kueue, user):
    kueue.cpus = 0.1
    program = "import roving; print(roving.Pool(1).apply(abs, (-7,)))"
    words = "run", "--on", "kubernetes", "--queue", "team", "--name", "walk"
    terminal = user.start(*words, "python", "-c", program)
    said = next(line for line in terminal.stdout if "pending" in line and "quota" in line)
    assert NO_QUOTA in said
    assert "The driver holds some of that quota" in said
    kueue.cpus = 0.2
    assert (terminal.stdout.read().split()[-1], terminal.wait(300)) == ("7", 0)
    labels = [job["metadata"]["labels"] for job in kueue.seen.values()]
    queued = {(each["roving/role"], each["roving/run-name"]) for each in labels if LABEL in each}
    assert queued == {("driver", "walk"), ("workers", "walk")}


@pytest.mark.long
def test_of_drivers_that_hold_the_whole_quota_the_newest_gives_way(kueue, user):
    kueue.cpus = 0.2
    program = "import roving; print(roving.Pool(1).apply(abs, (-7,)))"
    script = f"echo up; until [ -e /tmp/go ]; do sleep 0.1; done; python -c '{program}'"
    words = "run", "--on", "kubernetes", "--queue", "team", "--name"
    runs = {}
    for name in ("first", "second"):
        runs[name] = user.start(*words, name, "sh", "-c", script)
        assert runs[name].stdout.readline() == "up\n"
    for name in runs:
        user("exec", name, "--", "touch", "/tmp/go")
    assert any("this one gives up after `start_timeout`" in line for line in runs["second"].stdout)
    user("stop", "second")  # In place of ten minutes' wait.
    said = runs["first"].stdout.read()
    assert (said.split()[-1], "gives up" in said, runs["first"].wait(300)) == ("7", False, 0)


@pytest.mark.long
def test_a_roles_replicas_are_admitted_together_and_start_again_after_a_preemption(kueue, user):
    kueue.cpus = 1
    words = "run", "--on", "kubernetes", "--queue", "team", "--replicas", "2"
    script = "echo met; [ $TORCHELASTIC_RESTART_COUNT = 1 ] || sleep 600"
    terminal = user.start(*words, "sh", "-c", script)
    assert any("met" in line for line in terminal.stdout)
    (replicas,) = objects("jobs", "roving/role=workers")
    assert replicas["spec"]["parallelism"] == 2
    kueue.cpus = 0.1
    kueue.preempt(replicas["metadata"]["name"])
    assert any("was preempted in the queue team" in line for line in terminal.stdout)
    kueue.cpus = 1
    output = terminal.stdout.read()
    assert (terminal.wait(300), output.count("met")) == (0, 2), output


@pytest.mark.long
def test_what_could_never_start_is_refused_and_what_waits_can_be_stopped(kueue, user):
    assert "Did you mean 'team'?" in user(*RUN, "--queue", "taem", "true", status=2).stderr
    words = "run", "--on", "kubernetes", "--queue", "team", "--detach", "--name", "walk"
    said = user(*words, "--image", f"{REGISTRY}/no-such-image:1", "true", status=1).stderr
    assert "has no image" in said
    user(*words, "--image", BASE_IMAGE, "true")
    assert "waiting in the queue team" in user("status", "walk").stdout
    user("stop", "walk")
    eventually(lambda: not roving_objects())
    kueue.manages_all_jobs = True
    assert "Give --queue. Choose from: team." in user(*RUN, "true", status=2).stderr


@pytest.mark.long
def test_a_namespaces_default_queue_is_used(kueue, user):
    kueue.add_queue("default")  # It stays, so this test is the last.
    kueue.cpus = 1
    assert user(*RUN, "echo", "ran").stdout == "ran\n"
    assert f'"{LABEL}": "default"' in json.dumps(kueue.seen)
