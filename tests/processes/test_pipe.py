import array
import os
import pickle
import select
import threading

import numpy as np
import pytest
from support import Unpicklable, die, finish, start, wait_for_file

import roving
from roving.connection import wait


def echo(connection, unused=None):
    if unused:
        unused.close()
    try:
        while True:
            connection.send(connection.recv())
    except EOFError:
        pass


@pytest.fixture
def echoing():
    here, there = roving.Pipe()
    process = start(echo, there, here)  # Both ends, as Stable-Baselines3 does.
    there.close()
    with here:
        yield here
    process.join()
    assert process.exitcode == 0


@pytest.mark.parametrize("size", [0, 1, 200, 240, 241, 70_000, 128 << 10, 9 << 20])
def test_messages_of_any_size_arrive_whole(echoing, size):
    data = os.urandom(size)
    for message in (data, np.frombuffer(bytearray(data), np.uint8), [bytearray(data)] * 2):
        echoing.send(message)
        assert pickle.dumps(echoing.recv()) == pickle.dumps(message)


def test_one_thread_can_send_while_another_receives(echoing):
    messages = [os.urandom(100_000) for _ in range(200)]
    sender = threading.Thread(target=lambda: [echoing.send(message) for message in messages])
    sender.start()
    assert [echoing.recv() for _ in messages] == messages
    sender.join()


def test_a_failed_send_leaves_the_pipe_usable(echoing):
    with pytest.raises(TypeError):
        echoing.send([1, Unpicklable()])
    echoing.send(2)
    assert echoing.recv() == 2


@pytest.mark.no_workers
def test_bytes_and_one_way_ends_behave_as_in_the_standard_library():
    reader, writer = roving.Pipe(duplex=False)
    writer.send_bytes(b"abcdefgh", 2, 3)
    writer.send_bytes(array.array("i", [1, 2]))
    writer.send_bytes(b"much too long")
    assert reader.recv_bytes() == b"cde"
    into = array.array("i", [0, 0, 0])
    assert reader.recv_bytes_into(into, 4) == 8
    assert list(into) == [0, 1, 2]
    with pytest.raises(OSError, match="read-only"):
        reader.send(1)
    with pytest.raises(OSError, match="write-only"):
        writer.recv()
    with pytest.raises(OSError, match="bad message length"):
        reader.recv_bytes(4)
    with pytest.raises(BrokenPipeError):
        writer.send(1)


def test_all_that_a_child_sent_arrives_after_it_has_gone():
    here, there = roving.Pipe()
    process = start(lambda: [there.send(bytes([index]) * 1000) for index in range(100)])
    there.close()
    process.join()
    assert [here.recv()[0] for _ in range(100)] == list(range(100))
    with pytest.raises(EOFError):
        here.recv()


def test_writers_that_share_an_end_under_a_lock_keep_their_order():
    def write():
        for _ in range(30):
            with turn.get_lock():
                turn.value += 1
                writer.send((turn.value, bytes(100_000)))

    (reader, writer), turn = roving.Pipe(duplex=False), roving.Value("i", 0)
    processes = [start(write) for _ in range(3)]
    assert [reader.recv() for _ in range(90)] == [(n, bytes(100_000)) for n in range(1, 91)]
    finish(*processes)


def look_then_take_one(shared, answers):
    answers.send((shared.poll(0), shared.recv(), shared.poll(0), bool(wait([shared], 0))))


def test_a_child_takes_from_a_shared_end_only_what_it_receives():
    shared, writer = roving.Pipe()
    answers, there = roving.Pipe()
    for index in range(3):
        writer.send(index)
    for index in range(2):
        start(look_then_take_one, shared, there).join()
        assert answers.recv() == (True, index, True, True)
    assert shared.recv() == 2


def answer_when_readable(connection):
    connection.send(connection.poll(0))
    fd = connection.fileno()
    for _ in range(3):
        select.select([fd], [], [])
        connection.send(-connection.recv())


def test_a_childs_descriptor_is_readable_when_a_message_waits():
    here, there = roving.Pipe()
    process = start(answer_when_readable, there)
    assert here.recv() is False
    for number in (1, 2, 3):
        here.send(number)
        assert here.recv() == -number
    process.join()


@pytest.mark.parametrize("parent_keeps_the_childs_end", [False, True])
@pytest.mark.parametrize(
    ("target", "cause"), [(die, "killed by SIGKILL"), (lambda: {}["key"], "KeyError: 'key'")]
)
def test_a_dead_peer_is_an_error_with_the_cause(target, cause, parent_keeps_the_childs_end):
    here, there = roving.Pipe()
    process = start(lambda connection: target(), there)
    if not parent_keeps_the_childs_end:
        there.close()
    assert wait([here]) == [here]
    with pytest.raises(EOFError, match=f"(?s){process.name} .*{cause}") as caught:
        here.recv()
    assert isinstance(caught.value.__cause__, roving.WorkerLost)
    with pytest.raises(BrokenPipeError, match=cause):
        [here.send(bytes(50_000)) for _ in range(1000)]


def test_an_end_can_be_given_to_a_second_child_after_the_first_has_died():
    here, there = roving.Pipe()
    start(lambda connection: die(), there).join()
    assert not here.poll(0)
    process = start(lambda connection: connection.send("second"), there)
    assert here.recv() == "second"
    process.join()


def send_for_ever(connection):
    with pytest.raises(BrokenPipeError):  # noqa: PT012
        while True:
            connection.send("anyone there?")


def test_a_child_learns_that_its_parent_closed_the_pipe():
    here, there = roving.Pipe()
    process = start(send_for_ever, there)
    here.recv()
    here.close()
    process.join()
    assert process.exitcode == 0


def test_ends_travel_through_pipes_and_between_siblings(echoing):
    first, second = roving.Pipe()
    echoing.send(second)
    second.close()
    second = echoing.recv()  # It has been to the child and back.
    processes = start(lambda: first.send("hello")), start(lambda: second.send(second.recv() * 2))
    second.close()
    for process in processes:
        process.join()
    assert first.recv() == "hellohello"
    with pytest.raises(EOFError):
        first.recv()


def test_a_child_can_hand_out_an_end_of_its_own_pipe():
    def serve(connection):
        mine, theirs = roving.Pipe()
        connection.send(theirs)
        theirs.close()
        echo(mine)

    here, there = roving.Pipe()
    process = start(serve, there)
    with here.recv() as theirs:
        theirs.send("over")
        assert theirs.recv() == "over"
    process.join()


def test_an_end_given_to_a_task_survives_a_retry_and_is_then_closed(pool, tmp_path):
    def task(connection):
        if not (tmp_path / "once").exists():
            (tmp_path / "once").touch()
            die()
        wait_for_file(tmp_path / "closed")
        connection.send("second try")

    here, there = roving.Pipe()
    result = pool.apply_async(task, (there,))
    there.close()
    (tmp_path / "closed").touch()
    assert here.recv() == "second try"
    result.get()
    with pytest.raises(EOFError):
        here.recv()


@pytest.mark.no_workers
@pytest.mark.parametrize(
    "ends",
    [
        "near, far = roving.Pipe(); put, get = near.send, far.recv",
        "queue = roving.Queue(); put, get = queue.put, queue.get",
    ],
)
def test_a_socket_can_be_sent_before_any_process_is_made(scripts, ends):
    source = f"""
        import roving, socket
        {ends}
        here, there = socket.socketpair()
        put(there)
        get().send(b"hello")
        print(here.recv(5))
    """
    assert scripts.output(source) == "b'hello'"
