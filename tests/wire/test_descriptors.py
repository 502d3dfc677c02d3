"""What an unprivileged user with `ulimit -n 1024` can do, however many messages are unread."""

import os
import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has this limit")

STILL_WORKS = """
    def check_that_streams_can_be_opened():
        process = mp.Process(target=int)
        process.start()
        process.join(60)
        assert process.exitcode == 0
"""


def run(scripts, source):
    imports = "    import os, threading, numpy as np, roving as mp\n"
    return scripts.run(imports + STILL_WORKS + source, unprivileged=True)


def test_the_tests_own_user_is_held_to_the_limit(scripts):
    source = """
    import errno, resource, socket
    assert os.getuid() and resource.getrlimit(resource.RLIMIT_NOFILE)[1] <= 1024
    resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
    near, far = socket.socketpair()
    try:
        for _ in range(2):
            socket.send_fds(near, [b"+"], [0] * 100)
    except OSError as error:
        print(errno.errorcode[error.errno])
    """
    assert run(scripts, source).stdout == "ETOOMANYREFS\n"


def test_long_backlogs_of_large_items_hold_up_nothing_and_arrive_in_order(scripts):
    source = """
    queues = [mp.Queue() for _ in range(40)]
    for index in range(1200):
        queues[index % 40].put(np.full(5000, index))
    check_that_streams_can_be_opened()
    assert [queues[index % 40].get(timeout=60)[-1] for index in range(1200)] == list(range(1200))
    """
    assert run(scripts, source).stderr == ""


def test_a_large_item_does_not_wait_for_small_ones_to_be_read(scripts):
    source = """
    items = mp.Queue()
    for index in range(100):
        items.put(index)
    items.put(bytes(100_000))
    print(len(items._direct.sender.backlog))
    """
    assert run(scripts, source).stdout == "0\n"


@pytest.mark.skipif(not hasattr(os, "memfd_create"), reason="this Python has no memory files")
def test_writers_wait_for_unread_pipes_and_hold_up_nothing_else(scripts):
    source = """
    import fcntl, struct, termios
    from support import wait_until
    from roving._core.wire import frames, sockets

    def write(pipes):
        def fill(pipe):
            for index in range(200):
                pipe.send(np.full(17_000, index))
        for pipe in pipes:
            threading.Thread(target=fill, args=(pipe,)).start()

    readers, writers = zip(*(mp.Pipe(duplex=False) for _ in range(6)))
    mp.Process(target=write, args=(writers,)).start()
    wait_until(lambda: not any(sockets.has_room_for(pipe._sock, 1) for pipe in writers))
    check_that_streams_can_be_opened()
    for pipe in readers:
        (unread,) = struct.unpack("i", fcntl.ioctl(pipe.fileno(), termios.FIONREAD, bytes(4)))
        assert unread <= 8 * frames.HEADER.size
        assert [pipe.recv()[-1] for _ in range(200)] == list(range(200))
    """
    assert run(scripts, source).stderr == ""


def test_a_pool_takes_more_shares_than_there_are_descriptors(scripts):
    source = """
    import resource
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    with mp.Pool(1) as pool:
        shares = [pool.share(np.full(17_000 if n % 9 else 1, n)) for n in range(300)]
        assert pool.apply(lambda arrays: [a[-1] for a in arrays], (shares,)) == list(range(300))
    """
    assert run(scripts, source).stderr == ""


@pytest.mark.one_pass
def test_when_others_have_used_up_the_limit_messages_go_on_or_say_why(scripts, direct):
    source = """
    import resource, socket
    from support import identity
    from roving._core.wire import sockets

    def start_stream():
        sockets.MOST_RETRIES = 3
        try:
            mp._core.routing.Endpoint("elsewhere", "anything").connect()
        except mp.RovingError as error:
            return str(error)

    def limit(count):
        resource.setrlimit(resource.RLIMIT_NOFILE, (count, 1024))

    array, items, (near, far) = np.arange(50_000), mp.Queue(), socket.socketpair()
    with mp.Pool(1) as pool:
        # Lower limits, so as to leave the user's other processes enough.
        pool.apply(limit, (200,))
        socket.send_fds(near, [b"+"], [0] * 250)
        limit(200)
        assert np.array_equal(pool.apply(identity, (array,)), array)
        print(pool.apply(start_stream))
        items.put(array)
        late = mp.Process(target=items.put, args=("late",))
        late.start()
        far.close()
        late.join()
    assert sorted(len(items.get(timeout=60)) for _ in range(2)) == [4, 50_000]
    """
    assert "Raise `ulimit -n`" in run(scripts, source).stdout
