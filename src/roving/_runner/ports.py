"""Reserving a group member's ports, and finding out at which addresses its peers can be reached.

Ports come from below the range that the kernel hands out, so that no outgoing connection takes one
in the seconds between its release and the program's use of it.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import random
import socket
import struct
import sys
import threading
import time
from collections.abc import Container, Iterable, Iterator
from typing import Any

from roving._runner import sysinfo

IS_LINUX = sys.platform == "linux"
SECONDS_TO_REACH = 20.0
_SECONDS_FOR_A_CALL = 2.0
_CONNECTED, _STILL_CALLING = "01", "02"
_FIRST_UNPRIVILEGED_PORT = 1024
_GET_ADDRESS = 0x8915 if IS_LINUX else 0xC0206921


class PortReservation:
    """Holds `count` free ports of the range `ports` until a program is about to use them.

    It also listens on one more, the probe port, where it answers `reach` with a random token.
    """

    def __init__(self, count: int, ports: str, interface: str) -> None:
        self._claims: list[socket.socket] = []
        *self._held, self._probe = self._reserve(count + 1, ports)
        self.ports = [sock.getsockname()[1] for sock in self._held]
        self.endpoint: dict[str, Any] = {
            "ports": self.ports,
            "probe_port": self._probe.getsockname()[1],
            "password": os.urandom(8).hex(),
            "addresses": addresses(interface),
            "machine": _machine(),
            "network": _network(),
            "job": os.environ.get("SLURM_JOB_ID", ""),
            "cpus": len(sysinfo.cpus()),
        }
        self._probe.listen(socket.SOMAXCONN)
        threading.Thread(target=self._answer, name="roving-probe", daemon=True).start()

    def _reserve(self, count: int, ports: str) -> list[socket.socket]:
        first, last = map(int, ports.split("-"))
        found: list[socket.socket] = []
        for port in random.SystemRandom().sample(range(first, last + 1), last - first + 1):
            with contextlib.suppress(OSError), contextlib.ExitStack() as undo:
                claims = [undo.enter_context(_claim(port))] if IS_LINUX else []
                found.append(_bind(port))
                self._claims += claims
                undo.pop_all()
            if len(found) == count:
                return found
        for sock in (*found, *self._claims):
            sock.close()
        raise OSError(f"fewer than {count} of the ports {ports} are free. Widen `replica_ports`")

    def _answer(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                caller = self._probe.accept()[0]
                with contextlib.suppress(OSError), caller:
                    caller.sendall(self.endpoint["password"].encode())

    def hand_over(self) -> None:
        """Release the ports to the program. Other groups still keep away from them."""
        with contextlib.suppress(OSError):
            self._probe.shutdown(socket.SHUT_RDWR)  # Closing alone would not wake its thread.
        for sock in (self._probe, *self._held):
            sock.close()

    def is_used(self, of_peers: Container[int]) -> bool:
        """Whether a program listens on a port here, or has lately talked to a peer's.

        A connection stays in the kernel's table for a minute, at whichever end closed it first.
        """
        if not IS_LINUX:
            return any(map(_is_listening, self.ports))
        return any(
            near in self.ports or (far in of_peers and state != _STILL_CALLING)
            for near, far, state, _ in _tcp_table()
        )

    def close(self) -> None:
        self.hand_over()
        for claim in self._claims:
            claim.close()


def calls_of(pids: Iterable[int]) -> set[tuple[int, int]]:
    """Return the near and far ports of these processes' connections to unprivileged ports."""
    held = set()
    for pid in pids:
        with contextlib.suppress(OSError):
            for fd in os.listdir(f"/proc/{pid}/fd"):
                with contextlib.suppress(OSError):
                    held.add(os.readlink(f"/proc/{pid}/fd/{fd}"))
    return {
        (near, far)
        for near, far, state, inode in _tcp_table()
        if state == _CONNECTED and far >= _FIRST_UNPRIVILEGED_PORT and f"socket:[{inode}]" in held
    }


def _tcp_table() -> Iterator[tuple[int, int, str, str]]:
    """Yield each socket's near port, far port, state and inode."""
    for table in ("tcp", "tcp6"):
        with contextlib.suppress(OSError), open(f"/proc/net/{table}") as rows:
            for row in map(str.split, list(rows)[1:]):
                yield int(row[1][-4:], 16), int(row[2][-4:], 16), row[3], row[9]


def _claim(port: int) -> socket.socket:
    """Lock a port's number, by a socket name that one process of a network can hold at a time."""
    return _bound(socket.socket(socket.AF_UNIX), f"\0roving-port-{port}")


def _bind(port: int) -> socket.socket:
    if not socket.has_dualstack_ipv6():
        return _bound(socket.socket(), ("", port))
    sock = socket.socket(socket.AF_INET6)
    sock.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
    return _bound(sock, ("", port))


def _bound(sock: socket.socket, address: Any) -> socket.socket:
    try:
        sock.bind(address)
    except OSError:
        sock.close()
        raise
    return sock


def _is_listening(port: int) -> bool:
    for host in addresses(""):
        with contextlib.suppress(OSError), socket.create_connection((host, port), 0.1):
            return True
    return False


def addresses(preferred: str) -> dict[str, str]:
    """Return this machine's addresses, each with its interface, the likeliest first."""
    found = {}
    with socket.socket(type=socket.SOCK_DGRAM) as sock:
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):  # It has none.
                answer = fcntl.ioctl(sock, _GET_ADDRESS, struct.pack("256s", name.encode()))
                found[socket.inet_ntoa(answer[20:24])] = name
    usual: list[str] = []
    with contextlib.suppress(OSError), open("/proc/net/route") as routes:
        usual = [row[0] for row in map(str.split, routes) if row[1] == "00000000"]

    def rank(pair: tuple[str, str]) -> tuple[bool, ...]:
        return pair[0].startswith("127."), preferred not in pair, pair[1] not in usual

    return dict(sorted(found.items(), key=rank))


def _machine() -> str:
    """Return an id that is the same in all of a machine's containers."""
    with contextlib.suppress(OSError), open("/proc/sys/kernel/random/boot_id") as file:
        return file.read().strip()
    return socket.gethostname()


def _network() -> str:
    """Return an id that is the same for processes that share a loopback."""
    with contextlib.suppress(OSError):
        return f"{_machine()} {os.readlink('/proc/self/ns/net')}"
    return socket.gethostname()


def reach(endpoints: list[dict[str, Any]], seconds: float) -> list[list[str]]:
    """Return, for each of these peers, the addresses at which its probe port answers."""
    reached: list[list[str]] = [[] for _ in endpoints]

    def call(endpoint: dict[str, Any], host: str, found: list[str]) -> None:
        address, password = (host, endpoint["probe_port"]), endpoint["password"].encode()
        with contextlib.suppress(OSError):  # noqa: SIM117
            with socket.create_connection(address, _SECONDS_FOR_A_CALL) as sock:
                # Many machines have a Docker bridge at one address, so an answer is not enough.
                if sock.recv(len(password)) == password:
                    found.append(host)

    deadline = time.monotonic() + seconds
    while True:
        calls = [
            threading.Thread(target=call, args=(endpoint, host, found), daemon=True)
            for endpoint, found in zip(endpoints, reached)
            for host in endpoint["addresses"]
            if not found and not host.startswith("127.")
        ]
        for each in calls:
            each.start()
        for each in calls:
            each.join()
        if all(reached) or time.monotonic() > deadline:
            return reached
        time.sleep(0.2)  # A new pod's routes can take a moment.
