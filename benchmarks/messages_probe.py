"""One measurement of a pipe or queue: `python -m benchmarks.messages_probe WHAT PEER`."""

import importlib
import sys
import time

MEGABYTES = 64


def context(peer):
    return importlib.import_module(peer).get_context("spawn")


def rate(peer, partner, arguments, count, work):
    """Times the second of two rounds of `work`, against a process that runs `partner`."""
    process = context(peer).Process(target=partner, args=arguments, daemon=True)
    process.start()
    for _ in range(2):
        began = time.perf_counter()
        work()
    seconds = time.perf_counter() - began
    process.terminate()  # Before its pipes close, which it would report.
    process.join()
    return count / seconds


def echo(connection):
    while True:
        connection.send(connection.recv())


def pipe_round_trip(peer, count=20_000):
    here, there = context(peer).Pipe()

    def work():
        for index in range(count):
            here.send(index)
            here.recv()

    return 1e6 / rate(peer, echo, (there,), count, work)


def produce(go, send, count, large):
    if large:
        import numpy

        arrays = [numpy.full(MEGABYTES * 10**6 // 8, float(index)) for index in range(count)]
    while go.recv():
        for index in range(count):
            send(arrays[index] if large else (index, "item"))


def stream(peer, send, receive, count, large):
    go, going = context(peer).Pipe()

    def work():
        go.send(True)
        for index in range(count):
            item = receive()
            assert (item.mean() if large else item[0]) == index

    return rate(peer, produce, (going, send, count, large), count, work)


def queue_items(peer):
    items = context(peer).Queue()
    return stream(peer, items.put, items.get, 100_000, large=False)


def bounded_queue_items(peer):
    items = context(peer).Queue(100)
    return stream(peer, items.put, items.get, 50_000, large=False)


def queue_arrays(peer):
    items = context(peer).Queue()
    return MEGABYTES * stream(peer, items.put, items.get, 12, large=True)


def pipe_arrays(peer):
    here, there = context(peer).Pipe()
    return MEGABYTES * stream(peer, there.send, here.recv, 12, large=True)


def imap_growth(peer, count=1_000_000):
    """MB that the driver and its workers gain between the first tenth of the tasks and the last."""
    import psutil

    def memory():
        family = [psutil.Process(), *psutil.Process().children(recursive=True)]
        return sum(process.memory_info().rss for process in family) / 1e6

    with context(peer).Pool(2) as pool:
        for index, text in enumerate(pool.imap(str, (index for index in range(count)))):
            assert text == str(index)
            if index == count // 10:
                early = memory()
        return memory() - early


if __name__ == "__main__":
    print(globals()[sys.argv[1]](sys.argv[2]))
