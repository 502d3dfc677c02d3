"""Containers with no command, against a registry on loopback and a stand-in for `docker`."""

import base64
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs

import pytest

from roving._errors import UsageError
from roving._groups.reading import read

LOGIN = base64.b64encode(b"ada:secret").decode()
CONFIG = {"Entrypoint": ["python", "main.py"], "Cmd": ["--help"], "WorkingDir": "/app"}
PAGES = {
    "/v2/team/app/manifests/1": {
        "manifests": [
            {"digest": "sha256:arm", "platform": {"os": "linux", "architecture": "arm64"}},
            {"digest": "sha256:amd", "platform": {"os": "linux", "architecture": "amd64"}},
        ]
    },
    "/v2/team/app/manifests/sha256:amd": {"config": {"digest": "sha256:config"}},
    "/v2/team/app/manifests/odd": ["not", "a", "manifest"],
}


class Registry(BaseHTTPRequestHandler):
    def do_GET(self):
        who, realm = self.headers["Authorization"], f"http://{self.server.host}/token"
        self.server.requests += 1
        if self.path.startswith("/token"):
            is_allowed = who == f"Basic {LOGIN}" or not self.server.is_private
            self.answer(200, {"token": "pass"}) if is_allowed else self.answer(401)
        elif self.path == "/store":
            self.answer(400) if who else self.answer(200, {"config": CONFIG})
        elif who != "Bearer pass":
            self.answer(401, header=("WWW-Authenticate", f'Bearer realm="{realm}",service="test"'))
        elif self.path.endswith("/blobs/sha256:config"):
            self.answer(307, header=("Location", "/store"))
        else:
            self.answer(200 if self.path in PAGES else 404, PAGES.get(self.path))

    def do_POST(self):
        form = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())
        self.answer(200 if form["refresh_token"] == ["refresh"] else 401, {"access_token": "pass"})

    def answer(self, status, body=None, header=("Content-Type", "application/json")):
        self.send_response(status)
        self.send_header(*header)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def registry(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for variable in ("PATH", "DOCKER_CONFIG"):  # No real engine or login is in reach.
        monkeypatch.setenv(variable, str(tmp_path))
    with ThreadingHTTPServer(("127.0.0.1", 0), Registry) as server:
        server.host, server.is_private = f"127.0.0.1:{server.server_port}", False
        server.requests = 0
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def install(program, answer):
    program.write_text(f"#!/bin/sh\necho '{json.dumps(answer)}'\n")
    program.chmod(0o755)


def command_of(registry, tag="1", **container):
    container |= {"name": "tensorflow", "image": f"{registry.host}/team/app:{tag}"}
    spec = {"tfReplicaSpecs": {"Worker": {"template": {"spec": {"containers": [container]}}}}}
    head = {"apiVersion": "kubeflow.org/v1", "kind": "TFJob", "metadata": {"name": "job"}}
    return read(head | {"spec": spec}, {"on": "kubernetes"}).group.roles[0].command


def test_arguments_replace_the_images_own(registry):
    assert command_of(registry) == ["python", "main.py", "--help"]
    assert command_of(registry, args=["--go"]) == ["python", "main.py", "--go"]


def test_a_role_with_no_command_runs_in_the_images_folder(registry):
    table = {"image": f"{registry.host}/team/app:1", "roles": {"a": {}}}
    (role,) = read(table, {"on": "docker"}).group.roles
    assert (role.command[1], role.workdir) == ("main.py", "/app")


def test_the_engine_is_asked_first(registry, tmp_path):
    install(tmp_path / "docker", {"Entrypoint": None, "Cmd": ["sh", "-c", "echo $$"]})
    assert (command_of(registry), registry.requests) == (["sh", "-c", "echo $$$$"], 0)


@pytest.mark.parametrize("kept", [{"auth": LOGIN}, {"identitytoken": "refresh"}, "by a helper"])
def test_a_private_image_needs_dockers_login(registry, tmp_path, kept):
    registry.is_private = True
    with pytest.raises(UsageError, match=r"401 .*docker login 127.*Add `command`"):
        command_of(registry)
    install(tmp_path / "docker-credential-safe", {"Username": "ada", "Secret": "secret"})
    config = {"auths": {registry.host: kept}} if isinstance(kept, dict) else {"credsStore": "safe"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert command_of(registry)[1] == "main.py"


@pytest.mark.parametrize(("tag", "cause"), [("2", "404"), ("odd", "as a registry does")])
def test_an_image_that_cannot_be_looked_up(registry, tag, cause):
    with pytest.raises(UsageError, match=rf"containers\[0\] has no command.*{cause}.*`command`"):
        command_of(registry, tag)
