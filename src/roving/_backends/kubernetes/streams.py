"""Commands in pods, and forwarded ports. Both are WebSockets whose first byte names a channel."""

import contextlib
import json
import os
import select
import socket
from collections.abc import Iterator
from typing import Any

from roving._backends.base import Refusal
from roving._backends.errands import write_all
from roving._backends.kubernetes.api import Api
from roving._backends.launcher import Streams

_INPUT, _OUTPUT, _ERRORS, _STATUS, _RESIZE, _CLOSE = 0, 1, 2, 3, 4, 255
_V4, _V5 = "v4.channel.k8s.io", "v5.channel.k8s.io"
_READ_BYTES = 1 << 17
_PORT_BYTES = 2
_SECONDS_BETWEEN_PINGS = 20
_SECONDS_STUCK = 120


def execute(api: Api, pod: str, container: str, command: list[str], streams: Streams) -> int:
    wanted = {"stdin": streams.stdin is not None, "stdout": True, "tty": streams.terminal}
    query = {key: str(on).lower() for key, on in {**wanted, "stderr": not streams.terminal}.items()}
    path = f"pods/{pod}/exec"
    link = api.websocket(path, f"{_V5},{_V4}", container=container, command=command, **query)
    if streams.terminal:
        columns, rows = os.get_terminal_size(streams.stdout)
        link.send_binary(bytes([_RESIZE]) + json.dumps({"Width": columns, "Height": rows}).encode())
    report = b""
    for channel, data in _exchange(link, streams.stdin, ends_with_input=False):
        if channel == _STATUS:
            report += data
        elif channel in (_OUTPUT, _ERRORS):
            write_all(streams.stdout if channel == _OUTPUT else streams.stderr, data)
    if not report:
        raise Refusal(f"The connection to the pod {pod} broke. Try again.")
    status = json.loads(report)
    for cause in status.get("details", {}).get("causes", ()):
        if cause.get("reason") == "ExitCode":
            return int(cause["message"])
    if status.get("status") != "Success":  # It may be empty if the container has just ended.
        raise Refusal(f"Kubernetes says: {status.get('message', 'the command was cut off')}.")
    return 0


def forward(api: Api, pod: str, port: int, stream: socket.socket) -> None:
    link = api.websocket(f"pods/{pod}/portforward", _V4, ports=port)
    to_skip = {0: _PORT_BYTES, 1: _PORT_BYTES}  # Each channel begins with the port's number.
    for channel, message in _exchange(link, stream.fileno(), ends_with_input=True):
        data, to_skip[channel] = message[to_skip[channel] :], 0
        if channel and data:
            raise ConnectionError(data.decode(errors="replace"))
        stream.sendall(data)


def _exchange(link: Any, source: int | None, ends_with_input: bool) -> Iterator[tuple[int, bytes]]:
    """Send what `source` gives, and yield what comes. One thread does both, as TLS demands."""
    from websocket import ABNF, WebSocketException

    sock = link.sock
    link.settimeout(_SECONDS_STUCK)
    poll = select.poll()
    for fd in (sock.fileno(), *([] if source is None else [source])):
        poll.register(fd, select.POLLIN)
    try:
        with contextlib.suppress(WebSocketException):
            while True:
                buffered = hasattr(sock, "pending") and sock.pending()
                ready = dict(poll.poll(0 if buffered else _SECONDS_BETWEEN_PINGS * 1000))
                if buffered or sock.fileno() in ready:
                    kind, data = link.recv_data(control_frame=True)
                    if kind == ABNF.OPCODE_CLOSE:
                        return
                    if kind == ABNF.OPCODE_BINARY and data:
                        yield data[0], data[1:]
                elif not ready:
                    link.ping()  # Load balancers drop a quiet connection.
                elif source is not None and (data := os.read(source, _READ_BYTES)):
                    with contextlib.suppress(OSError):  # What was sent to us says why.
                        link.send_binary(bytes([_INPUT]) + data)
                elif ends_with_input:
                    return
                elif source is not None:
                    poll.unregister(source)
                    if link.getheaders().get("sec-websocket-protocol") == _V5:
                        with contextlib.suppress(OSError):
                            link.send_binary(bytes([_CLOSE, _INPUT]))
    finally:
        link.shutdown()
