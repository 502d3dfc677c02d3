"""`roving dashboard` itself."""

import os
import re
import signal
import socket
import subprocess
import sys

import psutil
from dashboard.serving import Client
from support import wait_until

import roving
from roving._runs import index


def refusal(*arguments, hidden=None):
    hide = f"sys.modules[{hidden!r}] = None" if hidden else "pass"
    program = f"import sys; {hide}; from roving._cli import main; main()"
    command = [sys.executable, "-c", program, "dashboard", *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode
    (line,) = done.stderr.splitlines()
    return line


def test_it_is_on_loopback_with_a_token_and_its_runs_outlive_it(project, monkeypatch):
    monkeypatch.delenv("ROVING_DASHBOARD_TOKEN", raising=False)
    monkeypatch.setenv("ROVING_TOKEN", "the-token")  # A policy server's clients have this one.
    command = [sys.executable, "-m", "roving", "dashboard", "--port=0"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, start_new_session=True, **pipes) as server:
        try:
            url, token = re.fullmatch(r"(.+)/#token=(\w{48})\n", server.stdout.readline()).groups()
            sockets = psutil.Process(server.pid).net_connections()
            assert [each.laddr.ip for each in sockets] == ["127.0.0.1"]
            assert Client(url).send("/api/runs").status == 401
            form = {"command": "sh -c 'until test -e go; do sleep 0.02; done'", "name": "heir"}
            Client(url).send("/api/runs", form, authorization=f"Bearer {token}")
            wait_until(index.entries, "the run to be submitted")
        finally:
            os.killpg(server.pid, signal.SIGINT)
        assert "Traceback" not in server.stderr.read()
    assert server.returncode == 0
    run = roving.Run("heir")
    assert run.status().state == "running"
    (project / "go").touch()
    assert run.result() == 0


def test_without_the_extra_it_says_which_to_install():
    assert "web" in refusal(hidden="fastapi")


def test_a_port_that_is_taken_is_one_line():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "another --port" in refusal(f"--port={taken.getsockname()[1]}")


def test_no_other_verb_loads_it():
    program = "import sys, roving._cli, roving._submit; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not {"roving._dashboard", "fastapi", "uvicorn"} & set(loaded)


def test_its_token_comes_from_a_variable_of_its_own(monkeypatch):
    monkeypatch.setenv("ROVING_DASHBOARD_TOKEN", "é")
    assert "Set ROVING_DASHBOARD_TOKEN to" in refusal()
