"""The part of `fiber.backend` that a ring's initializer calls."""

from roving._core import rendezvous
from roving._runner.ports import addresses

__all__ = ["get_backend"]


class _FiberBackend:
    def get_listen_addr(self) -> tuple[str, int, str]:
        """Return this process's address, port and interface. Outside a ring, the port is 0."""
        if rendezvous.own_address:
            return rendezvous.own_address
        address, interface = next(iter(addresses("").items()))
        return address, 0, interface


def get_backend() -> _FiberBackend:
    """Return an object whose `get_listen_addr()` gives this process's address, as in Fiber."""
    return _FiberBackend()
