"""The server with more connections than it has room for, and with ones that stall."""

import errno
import http.client
import json
import logging
import socket
import ssl
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from urllib.parse import urlsplit

import pytest
from served import TOKEN, Desk, listening, self_signed
from support import wait_until

from roving import rl
from roving._messages import notice
from roving._web import admission, server
from roving.rl._serving.app import App

ROOM, TRUSTED_ROOM = 6, 4
AUTHORIZED = f"Authorization: Bearer {TOKEN}\r\n".encode()
STALLS = {
    "silent": b"",
    "in its headers": b"POST /get_action HTTP/1.1\r\nHost: a",
    "in its body": b"POST /get_action HTTP/1.1\r\nContent-Length: 9\r\n\r\n{",
    "in its body, with the token": (
        b"POST /get_action HTTP/1.1\r\nContent-Length: 9\r\n" + AUTHORIZED + b"\r\n{"
    ),
    "after offering an upgrade": (
        b"GET /nothing HTTP/1.1\r\nHost: a\r\nConnection: Upgrade\r\nUpgrade: h2c\r\n\r\n"
    ),
    "without reading": b"GET / HTTP/1.1\r\n\r\n" * 100,
    "without reading thousands": b"GET / HTTP/1.1\r\n\r\n" * 2000,
}
# Long enough for a hundred copies of the page to fill the kernel's buffers.
TITLE = "a" * 50_000


@pytest.fixture(autouse=True)
def admissions(monkeypatch):
    """Makes the room small and the waits short, and gives each `Admission` that is made."""
    made = []

    def record(*arguments):
        made.append(admission.Admission(*arguments))
        return made[-1]

    monkeypatch.setattr(server, "Admission", record)
    monkeypatch.setattr(server, "_SECONDS_TO_FINISH", 0.2)
    monkeypatch.setattr(admission, "_most_connections", lambda: ROOM)
    monkeypatch.setattr(admission, "_SECONDS_TO_SHOW_TOKEN", 0.05)
    return made


@pytest.fixture
def logged(monkeypatch):
    """Gives the messages that any logger emits."""
    messages = []

    def keep(logger, record):
        messages.append(logging.Formatter().format(record))

    notice.cache_clear()
    monkeypatch.setattr(logging.Logger, "handle", keep)
    return messages


def connect(url, stack):
    return stack.enter_context(socket.create_connection(("127.0.0.1", urlsplit(url).port), 60))


def keep_alive(url, stack):
    """Gives a function that asks for the status, always on one connection."""
    connection = http.client.HTTPConnection(urlsplit(url).netloc, timeout=60)
    stack.enter_context(closing(connection))

    def ask():
        connection.request("GET", "/status", headers={"Authorization": f"Bearer {TOKEN}"})
        return json.load(connection.getresponse())

    ask()
    return ask


@pytest.mark.parametrize("has_tls", [False, True], ids=["plain", "tls"])
def test_stalled_connections_make_way_quietly(has_tls, tmp_path, admissions, logged):
    certificate, key = self_signed(tmp_path) if has_tls else (None, None)
    tls = ssl.create_default_context(cafile=certificate)
    app = App(Desk(tmp_path).service, TOKEN, TITLE)
    # The server ends first, while they are still stalled.
    with ExitStack() as stalled, listening(app, certificate=certificate, key=key) as url:
        for how, beginning in STALLS.items():
            for _ in range(ROOM + 2):
                connection = connect(url, stalled)
                with suppress(OSError):  # It has been closed already.
                    if has_tls:
                        connection = tls.wrap_socket(connection, server_hostname="127.0.0.1")
                    stalled.enter_context(connection).sendall(beginning)
            with rl.PolicyClient(url, TOKEN, ca_file=certificate) as client:
                assert client.get_action(client.start_episode(), [0]) in (0, 1)
            wait_until(lambda: len(admissions[0]._tasks) <= ROOM, f"those {how} to be closed")
    assert not admissions[0]._tasks
    assert len(logged) == 2, logged
    assert all("being closed" in message for message in logged)


def test_stalled_handshakes_make_way_quietly(tmp_path, admissions, logged):
    certificate, key = self_signed(tmp_path)
    service = Desk(tmp_path).service
    with ExitStack() as stalled, listening(service, certificate=certificate, key=key) as url:
        for beginning in (b"", b"\x16\x03\x01\x02\x00\x01", b"GET / HTTP/1.1\r\n\r\n") * ROOM:
            connect(url, stalled).sendall(beginning)
        with rl.PolicyClient(url, TOKEN, ca_file=certificate) as client:
            assert client.start_episode("a") == "a"
        wait_until(lambda: len(admissions[0]._tasks) <= ROOM)
    assert not admissions[0]._tasks
    assert len(logged) == 1, logged


def test_only_the_token_displaces_a_client_and_the_quietest_goes(tmp_path):
    with ExitStack() as stack, listening(Desk(tmp_path).service) as url:
        first, quietest, *others = (keep_alive(url, stack) for _ in range(TRUSTED_ROOM))
        anonymous = [connect(url, stack) for _ in range(ROOM)]
        for connection in anonymous:
            connection.sendall(b"GET /docs HTTP/1.1\r\nAuthorization: Bearer guess\r\n\r\n")
        while anonymous[-3].recv(1 << 16):  # Until it is closed, since two have room.
            pass
        for ask in (quietest, first, *others):
            assert ask()["actions"] == 0
        keep_alive(url, stack)
        with pytest.raises(ConnectionError):
            quietest()
        assert all(ask() for ask in (first, *others))


def test_a_new_connection_has_time_to_send_the_token(tmp_path, admissions, monkeypatch):
    monkeypatch.setattr(admission, "_SECONDS_TO_SHOW_TOKEN", 3600)
    with ExitStack() as stack, listening(Desk(tmp_path).service) as url:
        crowd = [connect(url, stack) for _ in range(3 * ROOM)]
        wait_until(lambda: admissions[0]._resuming, "the server to be full")
        for connection in crowd:
            connection.sendall(b"GET /status HTTP/1.1\r\n" + AUTHORIZED + b"\r\n")
            assert connection.recv(12) == b"HTTP/1.1 200"


def test_clients_that_displace_one_another_lose_and_double_no_step(tmp_path, logged):
    count, steps = 3 * ROOM, 10
    desk = Desk(tmp_path, batch_steps=count * steps)

    def play(number):
        with clients[number] as client:
            for seen in range(number * steps + 1, (number + 1) * steps):
                client.get_action(number, [seen])
                client.log_returns(number, seen)
            client.end_episode(number, [0])

    with listening(desk.service) as url, ThreadPoolExecutor(count) as threads:
        clients = [rl.PolicyClient(url, TOKEN) for _ in range(count)]
        for number, client in enumerate(clients):  # Most are displaced with a reward in hand.
            client.get_action(client.start_episode(number), [number * steps])
            client.log_returns(number, number * steps)
        list(threads.map(play, range(count)))
    assert any(f"Over {TRUSTED_ROOM} clients" in message for message in logged)
    assert desk.service.metrics()["actions"] == count * steps
    learnt = desk.clients.take().steps
    assert sorted(learnt.rewards.ravel()) == list(range(count * steps))
    assert (learnt.rewards == learnt.observations[:-1, :, 0]).all()


@pytest.mark.parametrize(
    ("sent", "answers"),
    [
        (b"GET /nothing HTTP/1.1\r\n\r\n" * 99 + b"GET /nothing HTTP/1.0\r\n\r\n", 100),
        (b"GET /nothing HTTP/1.1\r\n\r\n" * 999 + b"GET /nothing HTTP/1.0\r\n\r\n", 0),
        (b"GET /nothing HTTP/1.1\r\nCookie: " + b"a" * 70_000, 0),
    ],
    ids=["pipelined", "too many pipelined", "long headers"],
)
def test_one_connection_cannot_fill_the_memory(sent, answers, tmp_path):
    received = b""
    with ExitStack() as stack, listening(Desk(tmp_path).service) as url:
        connection = connect(url, stack)
        with suppress(ConnectionError):
            connection.sendall(sent)
            while more := connection.recv(1 << 16):
                received += more
    assert received.count(b"HTTP/1.1 401") == answers


def test_a_lack_of_descriptors_is_reported_once_and_outlasted(tmp_path, monkeypatch, logged):
    failures, accept = [OSError(errno.EMFILE, "Too many open files")] * 5, socket.socket.accept

    def fail_at_first(listening):
        if failures:
            raise failures.pop()
        return accept(listening)

    with ExitStack() as stack, listening(Desk(tmp_path).service) as url:
        monkeypatch.setattr(socket.socket, "accept", fail_at_first)
        assert keep_alive(url, stack)()["actions"] == 0
    assert len(logged) == 1
    assert "Too many open files" in logged[0]
