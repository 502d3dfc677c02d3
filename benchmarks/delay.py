"""A round trip of a chosen length on the link between a driver and its jobs.

A proxy in a process of its own passes each piece on after half of that time. It reads all the
while, so it adds latency and puts no limit on the bandwidth.
"""

import contextlib
import os
import queue
import socket
import subprocess
import sys
import threading
import time

_proxies: list[subprocess.Popen] = []


def install(milliseconds: float) -> None:
    """Have this process's workers go through supervisors, which dial it through the proxy."""
    from roving._core import listener

    def listen_behind_proxy(*arguments):
        server, addresses = listen(*arguments)
        command = [sys.executable, __file__, str(addresses[0][1]), str(milliseconds / 2000)]
        _proxies.append(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        return server, [("127.0.0.1", int(_proxies[-1].stdout.readline()))]

    os.environ["ROVING_SUPERVISED"] = "1"
    listen, listener.listen = listener.listen, listen_behind_proxy


def in_background(function, *arguments) -> None:
    threading.Thread(target=function, args=arguments, daemon=True).start()


def carry(source: socket.socket, sink: socket.socket, seconds: float) -> None:
    def deliver() -> None:
        with contextlib.suppress(OSError):
            for due, data in iter(pieces.get, None):
                if (early := due - time.monotonic()) > 0:
                    time.sleep(early)
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)

    pieces: queue.SimpleQueue = queue.SimpleQueue()
    sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    in_background(deliver)
    with contextlib.suppress(OSError):
        while data := source.recv(1 << 16):
            pieces.put((time.monotonic() + seconds, data))
    pieces.put(None)


def serve(server: socket.socket, port: int, seconds: float) -> None:
    while True:
        job, _ = server.accept()
        driver = socket.create_connection(("127.0.0.1", port))
        in_background(carry, job, driver, seconds)
        in_background(carry, driver, job, seconds)


if __name__ == "__main__":
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        in_background(serve, proxy, int(sys.argv[1]), float(sys.argv[2]))
        print(proxy.getsockname()[1], flush=True)
        sys.stdin.read()  # It ends with the driver.
