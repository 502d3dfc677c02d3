"""What the contract's workers run. Their image has Python and nothing else."""

import os
import signal
import socket
import time

import roving


def whereabouts(_=None):
    return os.environ.get("ROVING_NODE_NAME"), socket.gethostname(), os.getpid()


def closure(factor):
    return lambda x: factor * x


def meet(barrier):
    barrier.wait(120)
    return whereabouts()


def echo(connection):
    print("said in a worker")
    while (message := connection.recv()) is not None:
        connection.send(message)
    raise SystemExit(7)


def double_each(inbox, outbox):
    for item in iter(inbox.get, None):
        outbox.put(2 * item)


def count_up(lock, shared, times):
    for _ in range(times):
        with lock:
            shared["count"] += 1


def die_first_time(first):
    if first.acquire(False):
        os.kill(os.getpid(), signal.SIGKILL)
    return "second try"


def fail(message):
    raise KeyError(message)


def nested(count):
    with roving.Pool(1) as pool:
        return pool.map(abs, range(-count, 0))


def variable(name):
    return os.environ.get(name)


def slowly(value):
    time.sleep(0.2)
    return value


def read_data():
    with open("data/greeting.txt") as file:
        return file.read()


def privileges():
    with open("/proc/self/status") as file:
        facts = dict(line.split(":", 1) for line in file)
    return os.getuid(), int(facts["CapEff"], 16), int(facts["NoNewPrivs"])


def hoard():
    return len([bytearray(b"x") * (50 << 20) for _ in range(20)])


def illegal_instruction():
    os.kill(os.getpid(), signal.SIGILL)


def load(module):
    __import__(module)


def gpus_after(barrier):
    barrier.wait(120)
    return variable("CUDA_VISIBLE_DEVICES")
