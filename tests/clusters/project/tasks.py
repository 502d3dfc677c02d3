"""What the labs' workers run. Their image has Python and nothing else."""

import os
import signal
import socket
import time


def location(_=None):
    return os.environ.get("ROVING_NODE_NAME"), socket.gethostname(), os.getpid()


def meet(barrier):
    barrier.wait(120)
    return location()


def echo(connection):
    print("said in a worker")
    while (message := connection.recv()) is not None:
        connection.send(message)
    raise SystemExit(7)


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
