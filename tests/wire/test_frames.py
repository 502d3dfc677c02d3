import contextlib
import os
import socket

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from roving._core.wire import frames, sockets
from roving._core.wire.frames import HEADER, Frame, FrameError, FrameReader
from roving._runner import packets
from roving._runner.packets import Kind, PacketError

pytestmark = pytest.mark.no_workers
seeded = settings(derandomize=True, deadline=None, max_examples=200, database=None)

part = st.builds(lambda seed, n: seed * n, st.binary(max_size=9), st.sampled_from([1, 27, 900]))
messages = st.lists(st.lists(part, max_size=4), max_size=3)


def on_the_wire(parts):
    return b"".join(Frame(parts, same_host=False)._pieces)


@contextlib.contextmanager
def pair():
    first, second = sockets.pair()
    with first, second:
        yield first, second


def drain(reader, into):
    with contextlib.suppress(BlockingIOError):
        while True:
            into.append([bytes(piece) for piece in reader.read(sockets.DONT_WAIT)])


@seeded
@given(messages, st.lists(st.integers(1, 9000), min_size=1))
def test_frames_are_read_back_however_the_stream_is_cut(sent, cuts):
    data, received = b"".join(map(on_the_wire, sent)), []
    with pair() as (writer, sock):
        reader = FrameReader(sock)
        for cut in [*cuts, len(data)]:
            writer.sendall(data[:cut])
            data = data[cut:]
            drain(reader, received)
    assert received == sent


@seeded
@given(st.lists(part, max_size=3), st.data())
def test_a_frame_cut_short_is_never_delivered(parts, data):
    whole = on_the_wire(parts)
    with pair() as (writer, sock):
        writer.sendall(whole[: data.draw(st.integers(1, len(whole) - 1))])
        writer.close()
        with pytest.raises(EOFError, match="in the middle of a message"):
            FrameReader(sock).read()


sizes = st.integers(0, 600) | st.integers(2**50, 2**64 - 1)
counts = st.integers(0, 5) | st.integers(0, 2**32 - 1)


@seeded
@given(sizes, counts, st.booleans(), st.binary(max_size=900))
def test_garbage_is_a_frame_error_or_parts_within_the_stated_size(size, count, in_file, rest):
    with pair() as (writer, sock):
        writer.sendall(HEADER.pack(size, count, in_file, rest) + rest)
        writer.close()
        with contextlib.suppress(FrameError, EOFError):
            parts = FrameReader(sock).read()
            assert len(parts) == count
            assert sum(map(len, parts)) <= size


def test_a_reader_leaves_the_next_frame_in_the_socket():
    with pair() as (writer, sock):
        for parts in ([b"a"], [b"b" * 1000], [b"c", b"d"]):
            Frame(parts, True).write(writer)
        assert [bytes(FrameReader(sock).read()[0][:1]) for _ in range(3)] == [b"a", b"b", b"c"]


def test_thousands_of_parts_fit_in_one_frame():
    parts = [bytes([index % 256]) * 3 for index in range(2000)]
    with pair() as (writer, sock):
        writer.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 20)
        Frame(parts, False).write(writer)
        assert list(map(bytes, FrameReader(sock).read())) == parts


@pytest.mark.skipif(not frames.RECYCLES, reason="only Linux has memory files")
def test_a_memory_file_is_reused_only_when_no_one_can_read_it():
    size = 7 * frames.LARGE

    def store(byte):
        fd = frames.store([byte * size], size)
        return fd, os.fstat(fd).st_ino

    with pair() as (writer, sock):
        fd, first = store(b"a")
        Frame.of_file(fd, size, 1).write(writer)
        in_flight, second = store(b"b")
        (view,) = FrameReader(sock).read()
        viewed, third = store(b"c")
        assert len({first, second, third}) == 3
        assert bytes(view) == b"a" * size
        del view
        freed, fourth = store(b"d")
        assert fourth == first
    for fd in (in_flight, viewed, freed):
        os.close(fd)


def test_keeping_many_large_messages_does_not_use_up_descriptors():
    before = len(os.listdir("/dev/fd"))
    with pair() as (writer, sock):
        reader, kept = FrameReader(sock), []
        for index in range(400):
            Frame([bytes([index % 256]) * frames.LARGE], True).write(writer)
            kept.append(reader.read()[0])
    assert [view[-1] for view in kept] == [index % 256 for index in range(400)]
    assert len(os.listdir("/dev/fd")) - before < 150


packet = st.tuples(st.sampled_from(Kind), st.integers(0, 2**32 - 1), st.binary(max_size=50))


@seeded
@given(st.lists(packet), st.integers(1, 40))
def test_packets_are_read_back_however_the_stream_is_cut(sent, step):
    data, parser = b"".join(packets.encode(*one) for one in sent), packets.Parser()
    pieces = [data[start : start + step] for start in range(0, len(data), step)]
    assert [one for piece in pieces for one in parser.feed(piece)] == sent


@seeded
@given(st.lists(packet, min_size=1), st.data())
def test_damaged_packets_are_refused_or_stay_within_what_was_sent(sent, data):
    damaged = bytearray(b"".join(packets.encode(*one) for one in sent))
    damaged[data.draw(st.integers(0, len(damaged) - 1))] = data.draw(st.integers(0, 255))
    with contextlib.suppress(PacketError):
        received = list(packets.Parser().feed(bytes(damaged)))
        assert damaged.startswith(b"".join(packets.encode(*one) for one in received))


def test_an_oversized_packet_is_refused_on_its_header():
    with pytest.raises(PacketError):
        list(packets.Parser().feed(packets.HEADER.pack(Kind.DATA, 1, packets.LARGEST + 1)))


def test_a_message_in_a_reference_cycle_can_be_collected(scripts):
    source = """
    import gc
    from roving._core.wire import frames

    view = memoryview(bytearray(1000))
    cycle = [view, frames.snapshot([b"first", view])]
    cycle += frames.Frame(cycle[1], False), frames.Frame([view], False), cycle
    del view, cycle
    gc.collect()
    print(len(frames._lenders))
    """
    assert scripts.output(source) == "0"
