"""What a real API server cannot be made to do on demand: 429, 410, and answers that get lost."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from support import wait_until

from roving.backends._base import EngineError
from roving.backends._kubernetes import api
from roving.backends._kubernetes.cluster import PodWatcher
from roving.backends._options import KubernetesOptions

HANG_UP, SILENCE = None, "silence"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.asked.append(f"{self.command} {self.path}")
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
    server.asked, server.answers, server.block_on_close = [], [], False
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    config = {
        "current-context": "c",
        "contexts": [{"name": "c", "context": {"cluster": "c", "namespace": "team"}}],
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


def pod(name, version):
    return {"metadata": {"uid": name, "resourceVersion": version}}


def test_load_and_outages_are_ridden_out_and_a_refusal_is_not(server):
    server.answers += (429, {}), HANG_UP, (503, {}), (200, {"items": []}), (403, {"message": "no"})
    assert server.api.items("pods") == []
    with pytest.raises(EngineError, match=r"Kubernetes says: no\. Ask the cluster's"):
        server.api.items("pods")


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
