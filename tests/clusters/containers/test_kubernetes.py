"""What only a cluster has: nodes to lose, claims, accounts and an API server."""

import contextlib
import filecmp
import functools
import os
import signal

import engines
import psutil
import pytest
from engines import BASE_IMAGE, CLAIM, eventually, kubectl, lab, last_parameters, objects

import roving

# It slows down while the claim holds the file `slow`, so that the run lasts as long as the test.
ENVIRONMENT = """
    import os, time, gymnasium
    class Patient(gymnasium.Wrapper):
        def reset(self, **options):
            time.sleep(os.path.exists("/persistent/slow"))
            return super().reset(**options)
    gymnasium.register("Patient-v0", lambda: Patient(gymnasium.make("Pendulum-v1")))
"""
TRAIN = "train es patient:Patient-v0 --seed 3 --steps 320000 --set directions=8".split()  # noqa: SIM905
OFTEN = "--set", "checkpoint_seconds=1"


def driver_pod():
    pods = objects("pods", "roving/role=driver")
    return next(pod for pod in pods if "deletionTimestamp" not in pod["metadata"])


@contextlib.contextmanager
def cut(node):
    lab("cut", node)
    try:
        yield
    finally:
        lab("mend", node)
        kubectl("wait", f"node/{node}", "--for=condition=Ready", "--timeout=120s")
        eventually(lambda: not kubectl("get", "nodes", "--output=jsonpath={..taints}"))


@pytest.mark.lab
@pytest.mark.long
def test_es_is_scaled_robbed_evicted_and_cut_and_ends_as_a_local_run_does(user):
    user.write("patient.py", ENVIRONMENT)
    user.write("slow", "")
    user("cp", "slow", f"{CLAIM}:/persistent/", "--on", "kubernetes")
    launch = "--on", "kubernetes", "-v", CLAIM, "--name", "es", "--workers", "2", "--fresh"
    attached = user.start(*TRAIN, *OFTEN, *launch)
    eventually(lambda: "es " in user("ls").stdout, "the image to be built", 600)
    user.working("es", 2)
    user("scale", "es", "8")
    workers = user.working("es", 8)
    assert {worker["host"] for worker in workers} == {"node1", "node2"}

    def replaced(gone):
        return lambda: not any(map(gone, user.working("es", 8)))

    kubectl("delete", "pod", objects("pods", "roving/role=workers")[0]["metadata"]["name"])
    eventually(lambda: {w["job"] for w in user.working("es", 8)} - {w["job"] for w in workers})
    other = ({"node1", "node2"} - {driver_pod()["spec"]["nodeName"]}).pop()
    with cut(other):
        eventually(replaced(lambda worker: worker["host"] == other), "workers to move")

    engines.evict(driver_pod())
    eventually(lambda: "Resuming from" in user("logs", "es").stdout, "the driver to restart")
    user.working("es", 8)  # It keeps the size that it was given.
    user("scale", "es", "2")
    user.working("es", 2)
    with cut(node := driver_pod()["spec"]["nodeName"]):
        eventually(lambda: kubectl("get", f"node/{node}", "--output=jsonpath={..taints}"))
        assert {worker["host"] for worker in user.working("es", 2)} == {"node1", "node2"} - {node}
    user("exec", "es", "--", "rm", "/persistent/slow")
    output, errors = attached.communicate(timeout=600)
    assert (attached.returncode, output.count("Resuming from iteration")) == (0, 2), output + errors

    user("cp", f"{CLAIM}:/persistent/runs/es", "fetched")
    user(*TRAIN, "--out", "local")
    assert last_parameters(user.folder / "fetched") == last_parameters(user.folder / "local")
    metrics = roving.Run(user.folder / "fetched").metrics()
    assert [row["iteration"] for row in metrics] == list(range(1, len(metrics) + 1))
    assert {2, 8} <= {row["workers"] for row in metrics}


def test_a_program_that_fails_by_itself_is_not_started_again(user):
    options = "--on", "kubernetes", "--image", BASE_IMAGE, "--requeue", "3", "--name", "once"
    user("run", *options, "--workers-on", "local", "--detach", "sh", "-c", "exit 9")
    kubectl("wait", "job", "--all", "--for=condition=Failed", "--timeout=100s")
    assert (len(objects("pods")), user.status("once")["exit_status"]) == (1, 9)


@pytest.mark.long
def test_a_run_whose_pod_went_with_its_node_is_still_known(user, tmp_path):
    options = "--on", "kubernetes", "--image", BASE_IMAGE, "-v", CLAIM, "--detach", "--discard"
    for name, code in (("good", 0), ("bad", 3)):
        user("run", *options, "--name", name, "sh", "-c", f"echo {name}; exit {code}")
    eventually(lambda: all({"succeeded", "failed"} & {*j["status"]} for j in objects("jobs")))
    colleague = {"ROVING_HOME": str(tmp_path / "colleague")}
    for words in (["ls"], ["status", "good"], ["clean"]):
        user(*words, "--on", "kubernetes", **colleague)
    assert len(objects("jobs", "roving/role=driver")) == 2
    kubectl("delete", "pods", "--all")
    assert [user.status(name)["exit_status"] for name in ("good", "bad")] == [0, 3]
    assert user("logs", "-f", "good").stdout == "good\n"


@pytest.mark.long
def test_watching_a_queued_run_does_not_withdraw_it(user):
    options = "--image", BASE_IMAGE, "--cpu", "9999", "--option", "start_timeout=1", "--detach"
    user("run", "--on", "kubernetes", "--name", "queued", *options, "true")
    with pytest.raises(TimeoutError, match="still pending"):
        roving.Run("queued").result(timeout=5)
    assert "insufficient cpu" in user.status("queued")["reason"]


@pytest.mark.lab
@pytest.mark.long
def test_a_detached_run_that_gets_its_node_late_does_not_keep_it_with_a_bad_image(user):
    nodes = [node["metadata"]["name"] for node in objects("nodes", "kubernetes.io/hostname")]
    options = "--image", f"{engines.REGISTRY}/no-such-image:1", "--name", "late", "--detach"
    kubectl("cordon", *nodes)
    try:
        user("run", "--on", "kubernetes", *options, "true")
        assert objects("pods", "roving/role=driver")
    finally:
        kubectl("uncordon", *nodes)
    eventually(lambda: not objects("pods"), "its pod to be withdrawn")
    status = user.status("late")
    assert (status["state"], "has no image" in status["reason"]) == ("failed", True)


@pytest.mark.parametrize(
    ("status", "state"), [(3, "failed"), pytest.param(0, "stopped", marks=pytest.mark.long)]
)
def test_a_save_that_fails_is_known_though_the_files_are_discarded(user, status, state):
    script = f"trap 'exit {status}' TERM; echo up; sleep 600 & wait"
    options = "--image", BASE_IMAGE, "--name", "walk", "--discard", "--requeue", "1"
    terminal = user.start("run", "--on", "kubernetes", *options, "sh", "-c", script)
    assert terminal.stdout.readline() == "up\n"
    user("stop", "walk")
    terminal.wait(300)
    assert user.status("walk")["state"] == state


@pytest.mark.long
def test_a_pod_does_not_wait_for_a_terminal_that_has_gone(user):
    script = "echo begun; until [ -e /tmp/go ]; do sleep 1; done"
    options = "--on", "kubernetes", "--image", BASE_IMAGE, "--name", "left"
    terminal = user.start("run", *options, "sh", "-c", script)
    assert terminal.stdout.readline() == "begun\n"
    terminal.send_signal(signal.SIGINT)
    assert "left goes on" in terminal.communicate()[1]
    user("exec", "left", "--", "touch", "/tmp/go")
    kubectl("wait", "job", "--all", "--for=condition=Complete", "--timeout=100s")


def test_a_driver_can_still_log_in_as_it_exits(user):
    program = """if 1:
        import roving
        pool = roving.Pool(1)
        pool.wait_until_workers_up()
        pool._worker_group.backend._cluster.api._pool.clear()  # As if they had timed out.
    """
    chosen = {"ROVING_BACKEND": "kubernetes", "ROVING_IMAGE": BASE_IMAGE}
    assert "Waiting" not in user(python=("-c", program), **chosen).stderr
    assert objects("jobs") == []


@pytest.mark.long
def test_cp_goes_both_ways_and_an_interrupted_one_leaves_no_half_file(user):
    for name in ("tree/a b/$(X).txt", "tree/日本語", "tree/empty"):
        user.write(name, name * (name != "tree/empty"))
    (user.folder / "tree/large").write_bytes(os.urandom(1 << 20) * 100)
    (user.folder / "tree/outside").symlink_to("/etc")
    there = f"{CLAIM}:/persistent/deep/tree"
    assert "leads out of the destination" in user("cp", "tree", there).stderr
    user("cp", there, "back")
    files = ["a b/$(X).txt", "日本語", "empty", "large"]
    assert filecmp.cmpfiles(user.folder / "tree", user.folder / "back", files, False)[0] == files
    assert "no such file" in user("cp", f"{there}/nothing", ".", status=2).stderr

    (user.folder / "cut").mkdir()
    copy = user.start("cp", f"{there}/large", "cut")
    while not os.listdir(user.folder / "cut"):
        assert copy.poll() is None
    copy.send_signal(signal.SIGINT)
    assert (copy.wait(60), os.listdir(user.folder / "cut")) == (1, [])


def test_requests_placement_and_the_overlay_reach_the_pods(use, tasks, tmp_path):
    node = objects("nodes", "kubernetes.io/hostname")[-1]["metadata"]["labels"]
    (tmp_path / "pod.yaml").write_text(
        "metadata: {labels: {team: a}}\nspec: {containers: [env: [{name: FROM, value: overlay}]]}"
    )
    kubectl("create", "serviceaccount", "special")
    use(
        "kubernetes",
        workers_per_job=2,
        node_selector={"kubernetes.io/hostname": node["kubernetes.io/hostname"]},
        tolerations=["spot=yes:NoSchedule"],
        pull_secrets="login",
        service_account="special",
        pod_template=str(tmp_path / "pod.yaml"),
    )
    with roving.Pool(2) as pool:
        sized = roving.meta(cpu=0.25, memory="100M")(functools.partial(os.getenv, "FROM"))
        assert pool.apply(sized) == "overlay"
        (pod,) = objects("pods", "team=a")
    spec = pod["spec"]
    assert spec["containers"][0]["resources"]["requests"] == {"cpu": "500m", "memory": "200Mi"}
    assert spec["nodeSelector"]["kubernetes.io/hostname"] == node["kubernetes.io/hostname"]
    assert (spec["serviceAccountName"], spec["imagePullSecrets"]) == (
        "special",
        [{"name": "login"}],
    )
    assert {"key": "spot", "operator": "Equal", "value": "yes", "effect": "NoSchedule"} in spec[
        "tolerations"
    ]


@pytest.mark.long
def test_pods_meet_the_restricted_security_standard(user):
    label = "pod-security.kubernetes.io/enforce"
    kubectl("label", "namespace", engines.NAMESPACE, f"{label}=restricted")
    try:
        program = "python", "-c", "import roving; print(roving.Pool(1).apply(abs, (-1,)))"
        words = "run", "--on", "kubernetes", "--option"
        assert user(*words, "user=1000", *program).stdout == "1\n"
        assert "violates PodSecurity" in user(*words, "user=0", *program, status=1).stderr
    finally:
        kubectl("label", "namespace", engines.NAMESPACE, f"{label}-")


@pytest.mark.lab
@pytest.mark.long
def test_a_pool_rides_out_an_api_server_that_is_away(use, tasks, caplog):
    (server,) = [
        process
        for process in psutil.Process(engines.hub_pid()).children(recursive=True)
        if process.name() == "kube-apiserver"
    ]
    use("kubernetes", lost_after=3)
    with roving.Pool(2) as pool:
        pool.wait_until_workers_up()
        before = set(roving.active_children())
        results = pool.map_async(tasks.slowly, range(40), chunksize=1)
        server.suspend()
        try:
            eventually(lambda: not before & set(roving.active_children()), "the links to be lost")
        finally:
            server.resume()
        assert results.get(300) == list(range(40))
