"""Only a run's own jobs get in. Each test calls the listener of a driver that it started itself."""

import contextlib
import json
import os
import pickle
import socket
import ssl

import psutil
import pytest
from support import square

import roving
from roving import _tls
from roving._core import listener, worker_group
from roving._runner import packets

pytestmark = [pytest.mark.one_pass, pytest.mark.usefixtures("supervised")]


@pytest.fixture
def jobs(supervised):
    return worker_group._connect(None)[1]


def call(jobs):
    return socket.create_connection(jobs._listener.addresses[0], timeout=60)


def is_dropped(sock):
    try:
        while sock.recv(4096):  # TLS may send an alert first.
            pass
    except (ConnectionError, ssl.SSLError):
        pass
    return True


class Canary:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize("sends_preamble", [False, True])
def test_a_pickle_in_the_clear_is_dropped_unread(jobs, tmp_path, sends_preamble):
    with call(jobs) as sock:
        sock.sendall(
            jobs._listener.job_credentials.preamble * sends_preamble
            + pickle.dumps(Canary(tmp_path / "ran"))
        )
        assert is_dropped(sock)
    assert not (tmp_path / "ran").exists()


def handshake(jobs, context):
    sock = call(jobs)
    sock.sendall(jobs._listener.job_credentials.preamble)
    return context.wrap_socket(sock)


def test_tls_without_the_runs_key_is_never_heard(jobs, monkeypatch):
    heard = []
    monkeypatch.setattr(
        jobs._listener, "on_message", lambda link, hello: (heard.append(hello), link.abort())
    )
    anonymous = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    another_runs = _tls.issue()[1].context(server=False)
    genuine = jobs._listener.job_credentials.context(server=False)
    for name, context in {"anonymous": anonymous, "other": another_runs, "own": genuine}.items():
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        with contextlib.suppress(OSError), handshake(jobs, context) as sock:
            assert sock.version() == "TLSv1.3"
            sock.sendall(packets.encode(packets.Kind.MESSAGE, 0, json.dumps(name).encode()))
            assert is_dropped(sock)
    assert heard == ["own"]


def test_a_job_does_not_trust_another_runs_driver(jobs):
    with pytest.raises(ssl.SSLCertVerificationError):
        handshake(jobs, _tls.issue()[1].context(server=False))


def test_a_crowd_of_silent_callers_neither_stalls_the_listener_nor_grows_it(jobs):
    with contextlib.ExitStack() as stack:
        crowd = [stack.enter_context(call(jobs)) for _ in range(listener.MOST_PENDING + 50)]
        with roving.Pool(1) as pool:
            assert pool.apply(square, (3,)) == 9
        assert len(jobs._listener._pending) <= listener.MOST_PENDING
        assert is_dropped(crowd[0])


def test_the_key_is_in_no_command_line_environment_or_named_file(jobs, pool):
    key = jobs._listener.job_credentials.key.splitlines()[1]
    assert key not in repr(jobs._listener.job_credentials)
    family = psutil.Process().children(recursive=True)
    assert len(family) >= 4
    for process in family:
        with contextlib.suppress(psutil.NoSuchProcess):  # an earlier test's job
            assert key not in repr((process.cmdline(), process.environ()))
            assert [file for file in process.open_files() if os.path.exists(file.path)] == []
