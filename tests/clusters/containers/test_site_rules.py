"""A namespace as sites have it: limits and quotas, Secrets, the `edit` role, and GKE's GPUs."""

import contextlib
import json
import os
import re
import signal

import pytest
from engines import (
    BASE_IMAGE,
    CLAIM,
    NAMESPACE,
    REGISTRY,
    apply,
    eventually,
    kubectl,
    objects,
    roving_objects,
)

import roving
from roving import _init, backends
from roving._errors import QueueFull

RUN = "run", "--on", "kubernetes"
BARE = *RUN, "--image", BASE_IMAGE
# The lab has cgroup v1, whose kernel kills one process. If that is the first, the rest die with it.
# So this fills the memory with a file, from a process that is smaller than the first.
EXHAUST = "echo 1000 > /proc/1/oom_score_adj && exec head -c 1G /dev/zero > /dev/shm/all"


@contextlib.contextmanager
def rule(kind, **spec):
    apply("v1", kind, "rule", spec=spec)
    try:
        if kind == "ResourceQuota":
            eventually(lambda: "used" in kubectl("get", "quota/rule", "--output=json"))
        yield
    finally:
        kubectl("delete", kind, "rule")


@contextlib.contextmanager
def made(*words):
    kubectl("create", *words)
    try:
        yield
    finally:
        kubectl("delete", words[0], next(w for w in words[1:] if w != "generic"))


def worker_jobs():
    return backends.create(*_init.load({"backend": "kubernetes", "image": BASE_IMAGE})).workers


def workers_resources():
    pods = objects("pods", "roving/role=workers")
    return [pod["spec"]["containers"][0]["resources"] for pod in pods]


def test_a_pool_gets_the_limits_that_a_quota_demands_and_runs_with_what_fits(use, tasks):
    with rule("ResourceQuota", hard={"limits.cpu": "1", "limits.memory": "8Gi"}):
        use("kubernetes")
        with roving.Pool(3) as pool:
            assert pool.apply(abs, (-1,)) == 1
            eventually(lambda: len(workers_resources()) == 2)
            assert workers_resources()[0]["limits"] == {"cpu": "500m", "memory": "2Gi"}


def test_a_script_that_is_killed_leaves_no_job_waiting_for_a_quota(user):
    program = f"""if True:
        import roving
        roving.init("kubernetes", image={BASE_IMAGE!r})
        with roving.Pool(8) as pool:
            input(f"{{pool.apply(int)}}\\n")
    """
    with rule("ResourceQuota", hard={"pods": "1"}):
        script = user.start(python=["-c", program])
        assert script.stdout.readline() == "0\n"
        script.terminate()
        assert script.wait() == -signal.SIGTERM
        eventually(lambda: not roving_objects(), "its Job to be deleted", 60)


@pytest.mark.long
def test_a_driver_its_workers_and_a_fetch_keep_within_a_limit_range(user):
    bounds = {
        "type": "Container",
        "default": {"cpu": "500m"},
        "defaultRequest": {"cpu": "250m"},
        "min": {"cpu": "200m", "memory": "300M"},
        "max": {"cpu": "2", "memory": "1G"},
        "maxLimitRequestRatio": {"cpu": "2"},
    }
    program = (
        "import roving; open('sum', 'w').write(str(roving.Pool(1, cpu=0.7).apply(abs, (-3,))))"
    )
    with rule("LimitRange", limits=[bounds]):
        user(*RUN, "python", "-c", program)
        assert (user.folder / "sum").read_text() == "3"
        said = user(*BARE, "--cpu", "3", "true", status=1).stderr
        assert "maximum cpu usage per Container is 2" in said
        assert "--cpu-limit" in said


@pytest.mark.long
def test_cpu_limit_reaches_the_kernel(user):
    files = "/sys/fs/cgroup/cpu.max", "/sys/fs/cgroup/cpu/cpu.cfs_quota_us"
    shown = user(*BARE, "--cpu-limit", "0.75", "sh", "-c", f"cat {' '.join(files)} 2>/dev/null; :")
    assert shown.stdout.split()[0] == "75000"
    assert (
        "`cpu_limit` is 1" in user(*BARE, "--cpu", "2", "--cpu-limit", "1", "true", status=2).stderr
    )


@pytest.mark.long
def test_a_quota_of_jobs_is_a_full_queue():
    spec = backends.JobSpec("full", b"", backends.Resources())
    quota = rule("ResourceQuota", hard={"count/jobs.batch": "0"})
    with quota, pytest.raises(QueueFull, match="count/jobs"):
        worker_jobs().submit(spec, 2)


@pytest.mark.long
def test_a_run_that_a_quota_could_never_hold_is_refused_with_what_to_lower(user):
    with rule("ResourceQuota", hard={"requests.cpu": "1", "requests.storage": "9Gi"}):
        assert "lower `claim_size`" in user(*BARE, "--detach", "true", status=2).stderr
        large = "--detach", "--option", "claim_size=100", "--cpu", "2"
        assert "amounts that it allows" in user(*BARE, *large, "true", status=1).stderr
        eventually(lambda: not roving_objects())


@pytest.mark.long
def test_a_sweep_larger_than_a_quota_of_jobs_leaves_room_to_fetch_its_files(user):
    words = "sweep", *BARE[1:], "--workers-on", "local", "--name", "s", "--grid", "n=1,2,3"
    with rule("ResourceQuota", hard={"count/jobs.batch": "3"}):
        assert "as there is room" in user(*words, "--", "touch", "made-{n}").stderr
    assert len(list(user.folder.glob("runs/s/*/made-*"))) == 3


@pytest.mark.long
def test_cancelled_workers_leave_nothing_even_if_their_pods_come_later():
    workers, program = worker_jobs(), b"import time; time.sleep(600)"
    spec = backends.JobSpec("some", program, backends.Resources(), run="My run!")
    with rule("ResourceQuota", hard={"pods": "2"}):
        ids = workers.submit(spec, 3)
        eventually(lambda: [s.state for s in workers.status(ids).values()].count("running") == 2)
        assert len(objects("pods,jobs", "roving/run-name=My-run")) == 3
        first, *others = sorted(ids, key=lambda job: workers.status(ids)[job].state != "running")
        workers.cancel(others)
    # Now that there is room, the Job makes the pod that it could not.
    eventually(lambda: workers.status([first]) and objects("jobs")[0]["status"].get("failed") == 2)
    eventually(lambda: len(objects("pods")) == 1)
    workers.cancel([first])
    eventually(lambda: not roving_objects())


@pytest.mark.long
def test_secret_from_reaches_drivers_workers_and_replicas(user):
    program = "import os, roving; print(os.getenv('A'), roving.Pool(1).apply(os.getenv, ('B',)))"
    with made("secret", "generic", "keys", "--from-literal=A=one", "--from-literal=B=two"):
        assert user(*RUN, "--secret-from", "keys", "python", "-c", program).stdout == "one two\n"
        words = *RUN, "--secret-from", "keys:B", "--replicas", "1", "sh", "-c", "echo $A-$B"
        assert " -two" in user(*words).stdout
        assert "Unknown key 'C'" in user(*BARE, "--secret-from", "keys:C", "true", status=2).stderr
    assert (
        'secret "keys" not found' in user(*BARE, "--secret-from", "keys", "true", status=2).stderr
    )
    # Only the kubelet can say so, if the submitter does not look.
    template = {"spec": {"containers": [{"envFrom": [{"secretRef": {"name": "keys"}}]}]}}
    user.write("pod.yaml", json.dumps(template))
    said = user(*BARE, "--option", "pod_template=pod.yaml", "true", status=1).stderr
    assert 'lacks a Secret: secret "keys" not found' in said


@pytest.mark.long
def test_a_user_with_only_edit_gets_a_manifest_and_then_pools(user, tmp_path):
    binding = "--clusterrole=edit", f"--serviceaccount={NAMESPACE}:editor"
    with made("serviceaccount", "editor"), made("rolebinding", "editor", *binding):
        config = json.loads(kubectl("config", "view", "--minify", "--flatten", "--output=json"))
        config["users"][0]["user"] = {"token": kubectl("create", "token", "editor").strip()}
        (tmp_path / "config").write_text(json.dumps(config))
        login = {"KUBECONFIG": str(tmp_path / "config")}
        program = "import roving; print(roving.Pool(1).apply(abs, (-1,)))"
        here = user(python=("-c", program), ROVING_BACKEND="kubernetes", **login)
        assert here.stdout == "1\n"

        said = user(*RUN, "python", "-c", program, status=1, **login).stderr
        assert ("--workers-on local" in said, "apiVersion" in said) == (True, False)
        said = user("doctor", *RUN[1:], status=1, **login).stdout
        manifest = re.search(r"^ *apiVersion.*?\n\n", said, re.DOTALL | re.MULTILINE)[0]
        kubectl("apply", "--filename=-", input=manifest)
        try:
            done = user(*RUN, "python", "-c", program, **login)
            assert (done.stdout, "administrator" in done.stderr) == ("1\n", False)
        finally:
            kubectl("delete", "--filename=-", input=manifest)


@pytest.mark.long
def test_a_detached_run_with_a_bad_image_is_withdrawn_at_once(user):
    words = *RUN, "--detach", "--image", f"{REGISTRY}/no-such-image:1"
    assert "has no image" in user(*words, "true", status=1).stderr
    eventually(lambda: not roving_objects())


@pytest.mark.long
def test_so_is_one_that_has_to_wait_for_a_node(user):
    words = *RUN, "--detach", "--image", f"{REGISTRY}/no-such-image:1", "--cpu", "9999"
    assert "has no image" in user(*words, "true", status=1).stderr
    eventually(lambda: not roving_objects())


@pytest.mark.lab
@pytest.mark.long
def test_a_driver_whose_whole_container_runs_out_of_memory_ends(user):
    command = (
        "sh",
        "-c",
        f"echo began; until grep -rq began $ROVING_RUN_DIR/logs; do :; done; {EXHAUST}",
    )
    words = *BARE, "--workers-on", "local", "--memory", "150", "-v", CLAIM
    user(*words, "--name", "alone", "--requeue", "10", "--detach", *command)
    kubectl("wait", "job", "--all", "--for=condition=Failed", "--timeout=200s")
    assert objects("jobs")[0]["status"]["failed"] == 2  # The second pod only ends the Job.
    user(*words, "--name", "watched", *command, status=137)
    for name in ("alone", "watched"):
        user("cp", f"{CLAIM}:/persistent/runs/{name}", name, "--on", "kubernetes")
        record = json.loads((user.folder / name / "run.json").read_text())
        assert (record["state"], record["exit_status"]) == ("failed", 137)
        assert "OOMKilled" in record["error"]
        assert (user.folder / name / "logs/output-000001.log").read_text() == "began\n"
        assert not (user.folder / name / "logs/output-000002.log").exists()
        assert "OOMKilled" in user.status(name)["reason"]


@pytest.mark.lab
@pytest.mark.long
def test_a_task_that_kills_its_whole_container_fails_alone(use):
    script = f"import os; os.execvp('sh', ['sh', '-c', {EXHAUST!r}])"
    use("kubernetes")
    with roving.Pool(1, memory=200, retries=0) as pool:
        results = pool.imap(exec, ["", "", script, ""])
        assert [next(results), next(results)] == [None, None]
        with pytest.raises(roving.WorkerLost, match="OOMKilled"):
            next(results)
        assert next(results) is None


@pytest.mark.long
def test_gkes_gpu_driver_is_searched_after_the_images_own_libraries(user):
    container = {
        "env": [{"name": "LD_LIBRARY_PATH", "value": "/own"}],
        "volumeMounts": [{"name": "driver", "mountPath": "/usr/local/nvidia/lib64"}],
    }
    pod = {"containers": [container], "volumes": [{"name": "driver", "emptyDir": {}}]}
    user.write("pod.yaml", json.dumps({"spec": pod}))
    program = """if 1:
        import os, roving
        print(os.environ["LD_LIBRARY_PATH"], roving.Pool(1).apply(os.getenv, ("LD_LIBRARY_PATH",)))
    """
    for registry in (os.environ["ROVING_REGISTRY"], ""):  # With none, each pod installs.
        words = *RUN, "--option", "pod_template=pod.yaml", "python", "-c", program
        said = user(*words, ROVING_REGISTRY=registry).stdout
        assert said.split()[-2:] == ["/own:/usr/local/nvidia/lib64"] * 2
