"""What a link between hosts carries inside TLS: packets of many streams, and control messages."""

from __future__ import annotations

import enum
import struct
from collections.abc import Iterator

HEADER = struct.Struct("<BII")  # kind, stream, length
LARGEST = 4 << 20


class Kind(enum.IntEnum):
    """What a packet holds."""

    MESSAGE = 1  # JSON for the other end of the link itself
    OPEN = 2  # a new stream, and the JSON of its route
    DATA = 3
    CREDIT = 4  # the receiver has passed on another half of the stream's window
    END = 5
    FILES = 6  # a packet of `transfer`


_KINDS = {kind.value: kind for kind in Kind}


class PacketError(ValueError):
    """The bytes on a link are not packets."""


def encode(kind: Kind, stream: int, payload: bytes = b"") -> bytes:
    """Return one packet of a stream, with its header."""
    if len(payload) > LARGEST:
        raise PacketError(f"A packet of {len(payload):,} bytes is over the limit of {LARGEST:,}")
    return HEADER.pack(kind, stream, len(payload)) + payload


class Parser:
    """Cuts a link's bytes into packets. A header alone reserves no memory, whatever it claims."""

    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes) -> Iterator[tuple[Kind, int, bytes]]:
        """Yield the kind, stream and payload of each packet that `data` completes."""
        buffer = self._buffer
        buffer += data
        while len(buffer) >= HEADER.size:
            kind, stream, length = HEADER.unpack_from(buffer)
            if kind not in _KINDS or length > LARGEST:
                raise PacketError(f"No packet has kind {kind} and {length:,} bytes")
            end = HEADER.size + length
            if len(buffer) < end:
                return
            payload = bytes(memoryview(buffer)[HEADER.size : end])
            del buffer[:end]
            yield _KINDS[kind], stream, payload
