"""What macOS's sockets would break. `make test-macos` runs these under an imitation of them."""

import pytest
from support import wait_until

from roving._core import loop
from roving._core.routing import BUFFER_BYTES, Channel, Route
from roving._core.wire import sockets


def test_a_job_is_sent_more_than_a_buffer_by_every_route(scripts, supervised):
    source = """
    import os, roving as mp

    def relay(data, inlet, outlet):
        for _ in range(100):
            outlet.send(len(data))
        outlet.send_bytes(inlet.recv_bytes() + data)

    def echo(inlet, back):
        back.put([inlet.recv() for _ in range(100)])
        back.put(inlet.recv_bytes())

    def keep(data):
        global kept
        kept = data

    if __name__ == "__main__":
        data, back = os.urandom(100_000), mp.Queue()
        (first, ours), (middle, theirs) = mp.Pipe(), mp.Pipe()
        # Both ends of the second pipe are in jobs, so the driver's I/O thread is its only reader.
        both = mp.Process(target=relay, args=(data, first, theirs)), mp.Process(
            target=echo, args=(middle, back)
        )
        for process in both:
            process.start()
        ours.send_bytes(data)
        assert (back.get(), back.get()) == ([len(data)] * 100, data * 2)
        with mp.Pool(1, keep, (data,)) as pool:
            print(pool.apply(lambda more: kept == more, (data,)))
    """
    assert scripts.output(source) == "True"


@pytest.mark.no_workers
def test_a_stream_is_held_open_until_it_has_been_received(monkeypatch):
    monkeypatch.setattr(sockets, "LOSES_SOCKETS_IN_FLIGHT", True)
    sender, receiver = map(Channel, sockets.datagram_pair(BUFFER_BYTES))
    (near, far), received = sockets.pair(), []
    loop.call(sender.open, Route("there", "key", "here"), far)
    assert sockets.is_readable(receiver.sock, 60)
    loop.call(received.append, "sent")
    wait_until(lambda: received)
    assert far.fileno() >= 0
    loop.call(receiver.listen, lambda route, stream: received.append(stream))
    wait_until(lambda: far.fileno() < 0 and len(received) == 2)
    with near, sender.sock:
        received[1].close()
        assert near.recv(1) == b""
    loop.call(receiver.close)
