"""The part of `fiber.backend` that a ring's initializer calls."""

from roving import _meeting
from roving._standalone.berth import addresses

__all__ = ["get_backend"]


class _Backend:
    def get_listen_addr(self) -> tuple[str, int, str]:
        """This process's address, port and interface. Outside a ring, the port is 0."""
        if _meeting.own_address:
            return _meeting.own_address
        address, interface = next(iter(addresses("").items()))
        return address, 0, interface


def get_backend() -> _Backend:
    return _Backend()
