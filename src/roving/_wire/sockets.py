"""Unix socket pairs, and descriptors sent over them."""

import array
import errno
import os
import select
import socket

_FD = array.array("i").itemsize
_ROOM_FOR_FDS = socket.CMSG_SPACE(4 * _FD)
# Plain ints: arithmetic on the enum members costs more than the system call.
_CLOSE_ON_EXEC = int(getattr(socket, "MSG_CMSG_CLOEXEC", 0))
_TRUNCATED = int(socket.MSG_CTRUNC)
DONT_WAIT = int(socket.MSG_DONTWAIT)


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


def events(sock: socket.socket, wanted: int, timeout: float | None) -> int:
    poll = select.poll()
    poll.register(sock, wanted)
    found = poll.poll(None if timeout is None else min(max(0, timeout) * 1000, 2**31 - 1))
    return found[0][1] if found else 0


def is_congested(error: OSError) -> bool:
    """Whether a send may succeed later. macOS says ENOBUFS; Linux limits descriptors in flight."""
    return error.errno in (errno.EAGAIN, errno.ENOBUFS, errno.ETOOMANYREFS)


def send_with(sock: socket.socket, data: bytes, fds: list[int], flags: int = 0) -> int:
    rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", fds))] if fds else []
    return sock.sendmsg([data], rights, flags)


def receive_with(sock: socket.socket, size: int, flags: int = 0) -> tuple[bytes, list[int]]:
    """Up to `size` bytes, and the descriptors that came with them."""
    data, ancillary, outcome, _ = sock.recvmsg(size, _ROOM_FOR_FDS, flags | _CLOSE_ON_EXEC)
    if outcome & _TRUNCATED:
        raise OSError(errno.EMFILE, "Too many open files to receive a message. Raise `ulimit -n`")
    if not ancillary:
        return data, []
    fds = array.array("i", ancillary[0][2]).tolist()
    if not _CLOSE_ON_EXEC:
        for fd in fds:
            os.set_inheritable(fd, False)
    return data, fds
