"""What a real API server cannot be made to do on demand: 401, 429, 410, and lost answers."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from support import wait_until

from roving.backends import Settings
from roving.backends._base import EngineError
from roving.backends._kubernetes import KubernetesBackend, api, drivers
from roving.backends._kubernetes.cluster import PodWatcher
from roving.backends._options import KubernetesOptions

HANG_UP, SILENCE = None, "silence"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.asked.append(f"{self.command} {self.path}")
        self.server.logins.append(self.headers.get("Authorization"))
        answer = self.server.answers.pop(0) if self.server.answers else SILENCE
        if answer is SILENCE:
            threading.Event().wait()
        if answer is not HANG_UP:
            status, *lines = answer
            self.send_response(status)
            self.end_headers()
            self.wfile.write("".join(json.dumps(line) + "\n" for line in lines).encode())

    do_POST = do_GET

    def log_message(self, *details):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.asked, server.logins, server.answers, server.block_on_close = [], [], [], False
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    (tmp_path / "token").write_text("first")
    version = "client.authentication.k8s.io/v1"
    answer = json.dumps(
        {"apiVersion": version, "kind": "ExecCredential", "status": {"token": "%s"}}
    )
    script = f"token=$(cat '{tmp_path}/token') && printf '{answer}' $token"
    plugin = {"apiVersion": version, "command": "sh", "args": ["-c", script]}
    config = {
        "current-context": "c",
        "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u", "namespace": "team"}}],
        "users": [{"name": "u", "user": {"exec": plugin}}],
        "clusters": [
            {"name": "c", "cluster": {"server": f"http://127.0.0.1:{server.server_port}"}}
        ],
    }
    (tmp_path / "config").write_text(json.dumps(config))
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "config"))
    server.api = api.Api(KubernetesOptions())
    yield server
    server.shutdown()
    server.server_close()


def backend_at(server, **options):
    backend = KubernetesBackend(Settings(options=KubernetesOptions(**options)))
    backend._cluster.api = server.api
    return backend


def pod(name, version):
    return {"metadata": {"uid": name, "resourceVersion": version}}


def test_load_and_outages_are_ridden_out_and_a_refusal_is_not(server):
    server.answers += (429, {}), HANG_UP, (503, {}), (200, {"items": []}), (403, {"message": "no"})
    assert server.api.items("pods") == []
    with pytest.raises(EngineError, match=r"Kubernetes says: no\. Ask the cluster's"):
        server.api.items("pods")


def test_a_refused_login_is_renewed_even_if_its_plugin_fails_once(server, tmp_path, monkeypatch):
    token = tmp_path / "token"
    changes = [token.unlink, lambda: token.write_text("second")]
    clock = SimpleNamespace(monotonic=time.monotonic, sleep=lambda seconds: changes.pop(0)())
    monkeypatch.setattr(api, "time", clock)
    server.answers += (200, {"items": []}), (401, {}), (401, {}), (200, {"items": []})
    assert server.api.items("pods") == server.api.items("pods") == []
    assert server.logins == ["Bearer first", "Bearer first", None, "Bearer second"]


def test_a_stream_renews_its_login_too(server, tmp_path):
    (tmp_path / "token").write_text("second")
    server.answers += (401, {}), (401, {}), (200, {}), (200, "a line")
    assert list(server.api.lines("pods/p/log", 60)) == [b'"a line"\n']
    assert server.logins[-1] == "Bearer second"


def test_a_login_that_has_never_worked_is_not_waited_for(server):
    server.answers += (401, {}), (401, {})
    with pytest.raises(EngineError, match="Log in to the cluster again"):
        server.api.items("pods")


def test_warnings_are_listed_in_pages_and_shared(server):
    def page(name, **metadata):
        event = {"involvedObject": {"name": name}, "reason": "FailedMount", "message": "no"}
        return 200, {"metadata": metadata, "items": [event]}

    server.answers += page("a", **{"continue": "more"}), page("b")
    cluster = backend_at(server)._cluster
    assert list(cluster.warnings()) == list(cluster.warnings()) == ["a", "b"]
    assert ["continue=more" in asked for asked in server.asked] == [False, True]
    assert all("limit=" in asked for asked in server.asked)


def test_a_round_of_a_sweep_costs_two_requests(server, monkeypatch):
    monkeypatch.setattr(drivers, "_SECONDS_OF_SAME_LISTING", 600)
    names = [f"run-{number}" for number in range(5)]
    spec = {"suspend": False, "backoffLimit": 0}
    role = {"labels": {"roving/role": "driver"}}
    jobs = [{"metadata": {"name": name, **role}, "spec": spec, "status": {}} for name in names]
    running = {"containerStatuses": [{"name": "roving", "state": {"running": {}}}]}
    pods = [
        {"metadata": {"labels": {"roving/job": name}, "creationTimestamp": ""}}
        | {"spec": {"nodeName": name}, "status": running}
        for name in names
    ]
    for job, its_pod in zip(jobs, pods, strict=True):
        server.answers += (200, job), (200, {"items": [its_pod]})
    server.answers += [(200, {"items": jobs}), (200, {"items": pods})] * 2
    status = backend_at(server).drivers.status
    for _ in range(3):
        assert [status(name).host for name in names] == names
    assert len(server.asked) == 2 * len(names) + 2 + 2


@pytest.mark.parametrize(
    ("nodes", "selector", "expected"),
    [
        (["amd64", "arm64", "arm64"], {}, "arm64"),
        (["amd64", "arm64", "arm64"], {"pool": "0"}, "amd64"),
        (["arm64"], {"pool": "scaled to none"}, "arm64"),
        (None, {}, "amd64"),
        (None, {"kubernetes.io/arch": "arm64"}, "arm64"),
    ],
)
def test_an_image_is_for_the_nodes_that_pods_may_get(server, nodes, selector, expected):
    listed = [
        {"metadata": {"labels": {"pool": str(number)}}, "spec": {}}
        | {"status": {"nodeInfo": {"architecture": kind}}}
        for number, kind in enumerate(nodes or ())
    ]
    server.answers.append((200, {"items": listed}) if nodes else (403, {}))
    assert backend_at(server, node_selector=selector)._platform_of_nodes() == f"linux/{expected}"


def test_a_creation_whose_answer_was_lost_is_not_a_conflict(server):
    job = {"kind": "Job", "metadata": {"name": "j"}}
    exists = 409, {"reason": "AlreadyExists", "message": "exists"}
    server.answers += (
        (409, {"reason": "Conflict"}),
        HANG_UP,
        exists,
        (200, pod("made", "1")),
        exists,
    )
    assert server.api.create(job) == pod("made", "1")
    with pytest.raises(EngineError, match="exists"):
        server.api.create(job)


def test_a_server_that_never_answers_is_named(server, monkeypatch):
    monkeypatch.setattr(api, "SECONDS_OF_FIRST_CONTACT", 0)
    server.answers.append(HANG_UP)
    with pytest.raises(EngineError, match=r"does not answer at http://127\.0\.0\.1"):
        server.api.items("pods")


@pytest.mark.parametrize("expiry", [(410, {}), (200, {"type": "ERROR", "object": {"code": 410}})])
def test_an_expired_watch_lists_again_and_misses_no_deletion(server, expiry):
    def listing(version, *pods):
        return 200, {"metadata": {"resourceVersion": version}, "items": pods}

    added = 200, {"type": "ADDED", "object": pod("b", "2")}
    server.answers += (
        listing("1", pod("a", "1")),
        added,
        (429, {}),
        expiry,
        listing("9", pod("b", "2")),
    )
    deleted = {}
    PodWatcher(
        server.api,
        "x=y",
        lambda p: deleted.update({p["metadata"]["uid"]: "deletionTimestamp" in p["metadata"]}),
    )
    wait_until(lambda: len(server.asked) == 6)
    assert deleted == {"a": True, "b": False}
    versions = [request.partition("resourceVersion=")[2][:1] for request in server.asked]
    assert versions == ["", "1", "2", "2", "", "9"]
