"""How any process of a run opens a stream to any other.

The processes form a tree, and an address is a path in it: `5f3a` is a driver, `5f3a/w1` its child,
and `5f3a/j2/w3` a worker in one of its jobs. To connect, a process makes a socket pair and sends
one end along the tree. On one host the descriptor itself travels, and the two processes then talk
directly; a link between hosts carries the stream's bytes instead.

So nothing on a host listens: there is no port or socket file to guard, or to leave behind.

A child that `os.fork` or `multiprocessing` started is a *guest*. It is given a door to send streams
through, and so can use its parent's locks and pipes, but no stream can be sent to it.
"""

import itertools
import os
import socket
from collections.abc import Callable, Coroutine
from multiprocessing import reduction
from typing import Any, NamedTuple, Protocol

from roving import _stdlib
from roving._driver import channel, loop
from roving._driver.channel import Channel, Route
from roving._wire import sockets

Service = Callable[[socket.socket, str], Coroutine[Any, Any, None] | None]
"""Takes over a new stream, given its origin's address. Runs on the I/O thread: must not block."""


class Edge(Protocol):
    def open(self, route: Route, stream: socket.socket) -> None:
        """Take over `stream`, and pass it to the neighbour."""


class Endpoint(NamedTuple):
    """A service of some process."""

    address: str
    key: str

    def connect(self) -> socket.socket:
        """A stream to the service. If that or its process is gone, the stream is at its end."""
        near, far = sockets.pair()
        route = Route(self.address, self.key, here.address)
        if isinstance(here.uplink, Channel) and not here.is_above(self.address):
            here.uplink.open_and_wait(route, far)
        else:
            loop.call(here.route, route, far)
        return loop.private(near)

    def __reduce__(self) -> tuple[Any, ...]:
        door = here if _stdlib.is_starting_standard_process() else None
        return _rebuild_endpoint, (door, *self)


def _rebuild_endpoint(door: None, address: str, key: str) -> Endpoint:
    return Endpoint(address, key)


class Node:
    """This process's place in the tree."""

    def __init__(self) -> None:
        self.address = os.urandom(4).hex()
        self.uplink: Edge | None = None
        self.edges: dict[str, Edge] = {}
        self._services: dict[str, Service] = {}
        self._numbers = itertools.count(1)
        self._door: Channel | None = None
        self._unheard: Channel | None = None

    def join(self, address: str, parent: Channel) -> None:
        self.address = address
        self.uplink = self._door = self._unheard = parent

    def become_guest(self, parent: str, door: Channel | None) -> None:
        self.edges, self._services, self._unheard = {}, {}, None
        self.uplink = self._door = door
        self.address = f"{parent}/g{os.getpid()}" if door else os.urandom(4).hex()

    def __reduce__(self) -> tuple[Any, ...]:
        """For a child that `multiprocessing` is starting: unpickling this makes it a guest."""
        assert self._door
        return _enter, (self.address, reduction.DupFd(self._door.sock.fileno()))

    def new_name(self, kind: str) -> str:
        return f"{kind}{next(self._numbers)}"

    def serve(self, service: Service, key: str = "") -> Endpoint:
        key = key or self.new_name("s")
        self._services[key] = service
        self.start_routing()
        return Endpoint(self.address, key)

    def withdraw(self, endpoint: Endpoint) -> None:
        self._services.pop(endpoint.key, None)

    def start_routing(self) -> None:
        """A process needs the I/O thread only once there is something for a stream to reach."""
        if self.uplink is None and self._door is None:
            inside, outside = sockets.datagram_pair(channel.BUFFER_BYTES)
            self._door, self._unheard = Channel(outside), Channel(loop.private(inside))
        unheard, self._unheard = self._unheard, None
        if unheard:
            loop.call(unheard.listen, self.route)

    def is_above(self, address: str) -> bool:
        return f"{address}/".startswith(f"{self.address}/")

    def shares_host_with(self, address: str) -> bool:
        return job_of(address) == job_of(self.address)

    def route(self, route: Route, stream: socket.socket) -> None:
        """On the I/O thread: deliver `stream`, pass it on, or close it if it has nowhere to go."""
        loop.private(stream)
        if route.address == self.address:
            if service := self._services.get(route.key):
                if work := service(stream, route.origin):
                    loop.spawn(work)
                return
            edge = None
        elif self.is_above(route.address):
            edge = self.edges.get(route.address[len(self.address) + 1 :].partition("/")[0])
        else:
            edge = self.uplink
        if edge:
            edge.open(route, stream)
        else:
            stream.close()


def _enter(parent: str, door: Any) -> None:
    here.become_guest(parent, Channel(sockets.adopt(door.detach())))


def job_of(address: str) -> str:
    """The address of the supervisor that the process runs under, or "" on the driver's host."""
    above, marker, below = address.rpartition("/j")
    return above + marker + below.partition("/")[0] if marker else ""


here = Node()
os.register_at_fork(after_in_child=lambda: here.become_guest(here.address, here._door))
