"""All of a job's workers as threads of one process, which takes the least from the driver's cores.

Each thread has its own stream through the supervisor and runs the pool's own worker, so the driver
and the links carry all that they would. Only a shared value is loaded once, not by each worker.
"""

import functools
import json
import os
import socket
import threading

from roving._core import spawn
from roving._core.routing import Endpoint
from roving._core.state import spawn_data
from roving.pool import _share


def host(inbox: socket.socket) -> None:
    """Start a thread for each request that the nursery passes on. Ends when they all have."""
    starting, loading, load = threading.Lock(), threading.Lock(), _share._load
    running: set[str] = set()

    @functools.wraps(load)
    def load_in_turn(*endpoint: str) -> object:
        with loading:
            return load(*endpoint)

    def work(address: str, endpoint: list[str]) -> None:
        try:
            with starting:
                process = spawn_data.load(Endpoint(*endpoint))
            process.run()
        finally:
            running.remove(address)
        if not running:
            os._exit(0)

    _share._load = load_in_turn
    while True:
        request, (channel, parent_pipe, output), _, _ = socket.recv_fds(inbox, 1 << 16, 3)
        _, address, endpoint = json.loads(request)
        if not running:
            spawn.join_parent(address, str(channel), str(parent_pipe))
            os.dup2(output, 2)
        running.add(address)
        threading.Thread(target=work, args=(address, endpoint)).start()
