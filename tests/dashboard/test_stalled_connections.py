"""The dashboard with more connections than it has room for."""

import http.client
import logging
import socket
from contextlib import ExitStack, closing

from dashboard.serving import TOKEN, serving, write_run

from roving._web import admission


def test_they_break_neither_a_page_nor_a_download_and_log_no_error(monkeypatch, caplog):
    monkeypatch.setattr(admission, "_most_connections", lambda: 9)
    monkeypatch.setattr(admission, "_SECONDS_TO_SHOW_TOKEN", 0.2)
    size = 32 << 20
    with open(write_run("run") / "best.mp4", "wb") as file:
        file.truncate(size)
    with ExitStack() as stack, serving() as client:

        def get(path, connection=None, **headers):
            connection = connection or http.client.HTTPConnection("127.0.0.1", client.port)
            stack.enter_context(closing(connection)).request("GET", path, headers=headers)
            return connection, connection.getresponse()

        def stall(text):
            place = "127.0.0.1", client.port
            connection = stack.enter_context(socket.create_connection(place, 60))
            connection.sendall(text.encode())
            return connection

        files = client.call(f"{client.path_of('run')}/files")["files"]
        link = next(f"/{file['url']}" for file in files if file["name"] == "best.mp4")
        _, download = get(link)
        get(link)  # It is never read, and must not hold up the end.
        page, reply = get("/api/runs", authorization=f"Bearer {TOKEN}")
        reply.read()
        headers = f"Host: localhost\r\nAuthorization: Bearer {TOKEN}\r\nContent-Length: 9"
        stall(f"POST /api/runs HTTP/1.1\r\n{headers}\r\n\r\n{{")
        silent = [stall("") for _ in range(12)]

        assert "run" in client.runs()
        assert silent[0].recv(1) == b""
        assert get("/", page)[1].status == 200
        assert len(download.read()) == size
    assert not [record for record in caplog.records if record.levelno >= logging.ERROR]
