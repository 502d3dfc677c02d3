"""Unix socket pairs, and descriptors sent over them.

A descriptor is *in flight* from when it is sent until it is received. Linux lets all of a user's
processes together have as many in flight as `ulimit -n`, and exempts only root. Every new stream
needs one, so a socket that may go unread is held to a small share of them.
"""

import array
import errno
import fcntl
import os
import resource
import select
import socket
import sys
import termios
from typing import Any

_FD = array.array("i").itemsize
MOST_FDS_A_MESSAGE = 8
ROOM_FOR_FDS = socket.CMSG_SPACE(MOST_FDS_A_MESSAGE * _FD)
# Plain ints: arithmetic on the enum members costs more than the system call.
CLOSE_ON_EXEC = int(getattr(socket, "MSG_CMSG_CLOEXEC", 0))
TRUNCATED = int(socket.MSG_CTRUNC)
DONT_WAIT = int(socket.MSG_DONTWAIT)
"""For any receive, and for a datagram's send. macOS ignores it in a stream's send."""

LOSES_SOCKETS_IN_FLIGHT = os.uname().sysname == "Darwin"
"""Whether a socket that no process has open may be taken for garbage, and emptied, in flight."""
LIMITS_FDS_IN_FLIGHT = sys.platform == "linux"
RETRY_SECONDS = 0.005
MOST_RETRIES = 2000
"""How often to retry a send that the limit refuses. Running processes catch up long before."""
TOO_MANY_IN_FLIGHT = (
    "This user's processes have sent each other more descriptors than `ulimit -n` allows, and "
    "have not received them. Raise `ulimit -n`, or end a program that has stopped reading."
)
# About what Linux charges a socket's buffer for a short message.
_BYTES_A_MESSAGE = 1024

Received = tuple[bytes, list[tuple[int, int, bytes]], int, Any]
"""What `recvmsg` returns."""


def pair(kind: int = socket.SOCK_STREAM) -> tuple[socket.socket, socket.socket]:
    """Two connected sockets that block, whatever `socket.setdefaulttimeout` says."""
    ends = socket.socketpair(socket.AF_UNIX, kind)
    for end in ends:
        end.setblocking(True)
    return ends


def datagram_pair(buffer_bytes: int) -> tuple[socket.socket, socket.socket]:
    """A pair whose messages arrive whole or not at all, so that its users need no lock."""
    ends = pair(socket.SOCK_DGRAM)
    for end in ends:
        end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, buffer_bytes)
        end.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, buffer_bytes)
    return ends


def adopt(fd: int) -> socket.socket:
    sock = socket.socket(fileno=fd)
    sock.setblocking(True)
    sock.set_inheritable(False)
    return sock


def is_readable(sock: socket.socket, timeout: float | None = 0) -> bool:
    """Whether data or end-of-file comes within `timeout` seconds."""
    return bool(events(sock, select.POLLIN, timeout))


def is_writable(sock: socket.socket) -> bool:
    return bool(events(sock, select.POLLOUT, 0))


def takes_at_once(sock: socket.socket, size: int) -> bool:
    """Whether a blocking send of `size` bytes would return without waiting for the reader."""
    # Linux calls a socket writable while most of its buffer is free, and macOS at a low-water mark.
    if sys.platform == "linux":
        room = sock.getsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF) // 4
    else:
        room = sock.getsockopt(socket.SOL_SOCKET, socket.SO_SNDLOWAT)
    return size <= room and is_writable(sock)


def events(sock: socket.socket, wanted: int, timeout: float | None) -> int:
    poll = select.poll()
    poll.register(sock, wanted)
    found = poll.poll(None if timeout is None else min(max(0, timeout) * 1000, 2**31 - 1))
    return found[0][1] if found else 0


def is_congested(error: OSError) -> bool:
    """Whether a send found the buffer full. macOS says ENOBUFS."""
    return error.errno in (errno.EAGAIN, errno.ENOBUFS)


def is_over_limit(error: OSError) -> bool:
    """Whether a send was refused because the user has too many descriptors in flight."""
    return error.errno == errno.ETOOMANYREFS


def descriptor_limit() -> int:
    """`ulimit -n`, or a large number if that is larger or there is none."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return limit if 0 <= limit < 65_536 else 65_536


def share_in_flight() -> int:
    """How many descriptors may wait in one queue or pipe.

    It is 4 of the usual 1,024, so that a process runs out of descriptors to make queues with
    before it has enough queues to reach the limit.
    """
    return max(1, descriptor_limit() // 256)


def has_room_for(sock: socket.socket, fds: int) -> bool:
    """Whether `fds` more are within a stream's share, if each unread message has as many."""
    if not fds or not LIMITS_FDS_IN_FLIGHT:
        return True
    unread = array.array("i", [0])
    fcntl.ioctl(sock, termios.TIOCOUTQ, unread)
    return round(unread[0] / _BYTES_A_MESSAGE) * fds < share_in_flight()


def watch_reads(sock: socket.socket) -> "select.epoll":
    """Return a Linux epoll that is ready once the other end next takes a message, or is closed."""
    watch = select.epoll()
    watch.register(sock, select.EPOLLOUT | select.EPOLLET)
    watch.poll(0)  # The first event says only that the buffer has room.
    return watch


def send_with(sock: socket.socket, data: bytes, fds: list[int], flags: int = 0) -> int:
    return sock.sendmsg([data], rights(fds), flags)


def rights(fds: list[int]) -> list[tuple[int, int, "array.array[int]"]]:
    """The ancillary data with which `sendmsg` passes `fds`."""
    return [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", fds))] if fds else []


def receive_with(sock: socket.socket, size: int, flags: int = 0) -> tuple[bytes, list[int]]:
    """Receive up to `size` bytes, and the descriptors that came with them."""
    received = data, ancillary, outcome, _ = sock.recvmsg(size, ROOM_FOR_FDS, flags | CLOSE_ON_EXEC)
    if not ancillary and not outcome & TRUNCATED:
        return data, []
    fds = fds_of(received)
    if outcome & TRUNCATED:
        close_all(fds)
        raise out_of_descriptors()
    return data, fds


def fds_of(received: Received) -> list[int]:
    fds = array.array("i", received[1][0][2]).tolist() if received[1] else []
    if not CLOSE_ON_EXEC:
        for fd in fds:
            os.set_inheritable(fd, False)
    return fds


def out_of_descriptors() -> OSError:
    return OSError(errno.EMFILE, "Too many open files to receive a message. Raise `ulimit -n`")


def close_all(fds: list[int]) -> None:
    """Close `fds`, and leave the list empty."""
    while fds:
        fd = fds[-1]
        del fds[-1]  # After a call such as `pop`, Ctrl-C could come between.
        os.close(fd)
