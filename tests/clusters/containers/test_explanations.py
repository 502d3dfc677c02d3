"""Every wait and failure comes with the engine's own reason."""

import json

import engines
import pytest
from engines import BASE_IMAGE, CONTAINERS, REGISTRY, apply, eventually, kubectl

import roving

NO_IMAGE = f"{REGISTRY}/no-such-image:1"


def failure_of(function, *args, **options):
    with pytest.raises((roving.RovingError, ImportError)) as caught:  # noqa: SIM117
        with roving.Pool(1, retries=0, **options) as pool:
            pool.apply(function, args)
    return " ".join([str(caught.value), *getattr(caught.value, "__notes__", ())])


@pytest.mark.parametrize("backend", CONTAINERS)
class TestOnBoth:
    def test_a_bad_image(self, backend, use, user):
        use(backend, image=NO_IMAGE)
        said = user("run", "--on", backend, "--image", NO_IMAGE, "true", status=1).stderr
        for message in (failure_of(abs, 1), said):
            assert NO_IMAGE in message
            assert "not found" in message

    @pytest.mark.long_on("kubernetes")
    def test_out_of_memory(self, backend, use, tasks, user):
        use(backend)
        assert "OOMKilled" in failure_of(tasks.hoard, memory=200)
        options = "--on", backend, "--image", BASE_IMAGE, "--memory", "100"
        done = user("run", *options, "python", "-c", "b'x' * 10**9", status=137)
        assert "OOMKilled" in done.stderr

    @pytest.mark.long_on("kubernetes")
    def test_an_illegal_instruction(self, backend, use, tasks):
        use(backend)
        assert "this CPU lacks a feature" in failure_of(tasks.illegal_instruction)

    @pytest.mark.long
    def test_a_missing_module(self, backend, use, tasks, user):
        use(backend)
        lack = f"has pytest {pytest.__version__}; the image {BASE_IMAGE} has none"
        assert lack in failure_of(tasks.load, "pytest")
        words = "--on", backend, "--image", BASE_IMAGE, "python", "-c"
        assert lack in user("run", *words, "import pytest", status=1).stderr
        assert "base_image" in user("run", *words, "import roving; roving.Pool()", status=1).stderr

    @pytest.mark.long_on("kubernetes")
    def test_another_python(self, backend, user):
        program = """
            import sys, roving
            from roving._core import listener
            listener.PYTHON = "3.99"
            roving.Pool(1).apply(abs, (1,))
        """
        user.write("main.py", program)
        done = user(python=["main.py"], status=1, ROVING_BACKEND=backend, ROVING_IMAGE=BASE_IMAGE)
        assert "but the driver has 3.99" in done.stderr


def test_a_full_cluster_is_said_and_the_pool_goes_on(use, tasks, caplog):
    nodes = engines.objects("nodes", "kubernetes.io/hostname")
    use("kubernetes")
    with roving.Pool(len(nodes) + 3, cpu=0.6 * int(nodes[0]["status"]["capacity"]["cpu"])) as pool:
        assert pool.map(tasks.slowly, range(10)) == list(range(10))
        expected = f"{len(nodes)} of {len(nodes) + 3} workers running, 3 pending: insufficient cpu"
        eventually(lambda: expected in caplog.text, expected)


@pytest.mark.long
def test_a_request_that_cannot_be_met_ends_at_the_start_timeout(use, user):
    use("kubernetes", start_timeout=5)
    assert "insufficient nvidia.com/gpu" in failure_of(abs, 1, gpu=64)
    options = "--image", BASE_IMAGE, "--cpu", "9999", "--option", "start_timeout=5"
    said = user("run", "--on", "kubernetes", *options, "true", status=1).stderr
    assert "is pending: insufficient cpu" in said
    assert "did not start in 5 s" in said


def test_a_quota(use, tasks, caplog):
    apply("v1", "ResourceQuota", "few", spec={"hard": {"pods": "1"}})
    try:
        eventually(lambda: "used" in kubectl("get", "quota/few", "--output=json"))
        use("kubernetes")
        with roving.Pool(3) as pool:
            assert pool.apply(abs, (-1,)) == 1
            expected = "1 of 3 workers running, 2 pending: exceeded quota: few"
            eventually(lambda: expected in caplog.text, expected)
    finally:
        kubectl("delete", "quota/few")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["-v", "resuts"], "not found in roving-test"),
        (["-v", "./folder"], "cannot name a claim"),
        (["--name", "My_Run"], "Try --name my-run."),
        (["--option", "context=nowhere"], "Unknown context 'nowhere'"),
        (["--option", "network=host"], "another backend's setting"),
    ],
)
def test_a_wrong_call_is_refused_before_anything_is_sent(user, options, message):
    assert message in user("run", "--on", "kubernetes", *options, "true", status=2).stderr
    assert engines.roving_objects() == []


@pytest.mark.long
def test_a_forbidden_verb(user):
    kubectl("create", "serviceaccount", "powerless")
    options = "--on", "kubernetes", "--option", "service_account=powerless"
    done = user(
        "run", *options, "python", "-c", "import roving; roving.Pool(1).apply(id)", status=1
    )
    assert 'powerless" cannot list resource "pods"' in done.stdout


def test_a_user_who_may_not_make_roles_or_read_logs_is_told(user, tmp_path):
    kubectl("create", "serviceaccount", "limited")
    rights = "--verb=*", "--resource=jobs,pods,secrets,serviceaccounts"
    kubectl("create", "role", "limited", *rights)
    account = f"--serviceaccount={engines.NAMESPACE}:limited"
    kubectl("create", "rolebinding", "limited", "--role=limited", account)
    config = json.loads(kubectl("config", "view", "--minify", "--flatten", "--output=json"))
    config["users"][0]["user"] = {"token": kubectl("create", "token", "limited").strip()}
    (tmp_path / "config").write_text(json.dumps(config))
    words = "run", "--on", "kubernetes", "--image", BASE_IMAGE, "--requeue", "2", "false"
    said = user(*words, status=1, KUBECONFIG=str(tmp_path / "config")).stderr
    for part in ("will not be requeued", 'resource "pods/log"', 'resource "pods/exec"'):
        assert part in said
    assert len(engines.objects("pods")) == 1


def test_an_eviction(use, tasks):
    use("kubernetes")
    here, there = roving.Pipe()
    process = roving.Process(target=tasks.echo, args=(there,))
    process.start()
    there.close()
    here.send("up")
    assert here.recv() == "up"
    engines.evict(engines.objects("pods")[0])
    with pytest.raises(EOFError, match="was evicted: Eviction API"):
        here.recv()
