"""Where a driver listens for its jobs."""

import errno
import socket

from roving._backends.base import EVERY_ADDRESS
from roving._errors import RovingError, unknown


def listen(host: str, interface: str, ports: str) -> tuple[socket.socket, list[tuple[str, int]]]:
    """A listening socket, and the addresses at which to try it, the likeliest first."""
    hosts = _own_addresses(interface) if host == EVERY_ADDRESS else [host]
    if interface and host == EVERY_ADDRESS:
        host, hosts = hosts[0], hosts[:1]
    first, last = map(int, (ports or "0-0").split("-"))
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    for port in range(first, last + 1):
        try:
            server = socket.create_server((host, port), family=family, backlog=socket.SOMAXCONN)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise RovingError(f"Cannot listen at {host}:{port}: {error.strerror}.") from None
        else:
            return server, [(each, server.getsockname()[1]) for each in hosts]
    raise RovingError(f"Every port from {first} to {last} is taken. Widen the setting `ports`.")


def _own_addresses(interface: str) -> list[str]:
    """Loopback last, since on another machine it means that machine."""
    import psutil

    found = {
        name: addresses
        for name, each in psutil.net_if_addrs().items()
        if (addresses := [a.address for a in each if a.family == socket.AF_INET])
    }
    everything = {address for addresses in found.values() for address in addresses}
    if not interface:
        return sorted(everything, key=lambda address: (address.startswith("127."), address))
    if interface not in {*found, *everything}:
        raise unknown(f"interface of {socket.gethostname()}", interface, found)
    return found.get(interface, [interface])
