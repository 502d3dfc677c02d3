"""One measurement of a shared object: `python -m benchmarks.messages_probe WHAT PEER [USE]`."""

import importlib
import sys
import time
import timeit

MEGABYTES = 64
# What to make, what to do with it, and in how many processes at once.
USES = {
    "lock": (lambda mp: mp.Lock(), "with shared: pass", 1),
    "lock_calls": (lambda mp: mp.Lock(), "shared.acquire(); shared.release()", 1),
    "semaphore": (lambda mp: mp.Semaphore(), "with shared: pass", 1),
    "value": (lambda mp: mp.Value("d"), "shared.value = 1", 1),
    "array": (lambda mp: mp.Array("d", 100), "shared[7] = 1", 1),
    "counter": (lambda mp: mp.Value("q"), "with shared.get_lock(): shared.value += 1", 2),
}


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


def repeat(statement, shared, connection):
    timer, count = timeit.Timer(statement, globals={"shared": shared}), 0
    connection.send("ready")
    connection.recv()
    began, cpu = time.perf_counter(), time.process_time()
    while (seconds := time.perf_counter() - began) < 0.5:
        timer.timeit(200)
        count += 200
    connection.send((count, time.process_time() - cpu, seconds))


def use_shared(peer, use, maker_computes):
    """How often workers used an object, the CPU seconds of all the processes, and the seconds."""
    mp, (make, statement, workers) = context(peer), USES[use]
    shared, pipes = make(mp), [mp.Pipe() for _ in range(workers)]
    processes = [mp.Process(target=repeat, args=(statement, shared, there)) for _, there in pipes]
    for process, (here, _) in zip(processes, pipes, strict=True):
        process.start()
        here.recv()
    began, cpu = time.perf_counter(), time.process_time()
    for here, _ in pipes:
        here.send("go")
    while maker_computes and time.perf_counter() - began < 0.6:
        pass
    counts, cpus, seconds = zip(*(here.recv() for here, _ in pipes), strict=True)
    cpu = time.process_time() - cpu + sum(cpus)
    for process in processes:
        process.join()
    return sum(counts), cpu, max(seconds)


def shared_cost(peer, use):
    count, cpu, _ = use_shared(peer, use, maker_computes=False)
    return 1e9 * cpu / count


def shared_rate(peer, use):
    count, _, seconds = use_shared(peer, use, maker_computes=True)
    return count / seconds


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
    print(globals()[sys.argv[1]](*sys.argv[2:]))
