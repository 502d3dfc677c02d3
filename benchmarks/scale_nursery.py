"""Workers that are forked from one warm process, since 2,048 new interpreters need over 100 GB.

Each job is a real supervisor with its own TLS link, which asks here for its workers. They are:

- `policies`: processes that run Roving's own entry point, on their supervisor's descriptors;
- `processes`: the same, but the policy's part of an episode is simulated too (`scale_env`);
- `threads`: as `processes`, but with one process for each job (`scale_threads`).
"""

import contextlib
import functools
import gc
import importlib
import json
import os
import select
import signal
import socket
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from unittest import mock

from roving._core import spawn, supervisor
from roving._core.listener import JobListener
from roving._core.routing import here, job_of

ADDRESS = "BENCHMARKS_NURSERY"
KINDS = THREADS, PROCESSES, POLICIES = "threads", "processes", "policies"
LEAST_FREE_MB = 1500
WORKERS_MODULES = (
    *("roving._core.worker_main", "roving._core.versions", "roving.pool._worker_main"),
    "roving.rl._collect.evaluator_pool",
    *("benchmarks.scale_env", "benchmarks.scale_crowd", "benchmarks.scale_threads", "cloudpickle"),
)
ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}


@contextlib.contextmanager
def forked_workers(kind: str) -> Iterator[int]:
    """In the driver: jobs that start meanwhile get their workers here. Yields the nursery's pid."""

    def program(*arguments) -> bytes:
        field, script = "'then': {!r}".format, usual(*arguments).decode()
        if script.count(field(supervisor.__name__)) != 1:
            raise RuntimeError("The join script does not name the supervisor as expected.")
        return script.replace(field(supervisor.__name__), field(__name__)).encode()

    usual = JobListener.join_script
    with tempfile.TemporaryDirectory() as folder, listening(f"{folder}/nursery") as server:
        variables = {ADDRESS: server.getsockname(), "PYTHONPATH": str(Path(__file__).parents[1])}
        nursery = subprocess.Popen(
            [sys.executable, "-m", __name__, kind],
            stdin=server,
            env=os.environ | variables | ONE_THREAD,
            start_new_session=True,
        )
        server.close()
        try:
            with (
                mock.patch.dict(os.environ, variables),
                mock.patch.object(JobListener, "join_script", program),
            ):
                yield nursery.pid
        finally:
            nursery.kill()
            nursery.wait()


def listening(path: str) -> socket.socket:
    server = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    server.bind(path)
    server.listen(4096)
    return server


def supervise(*arguments):
    """Run a supervisor whose workers come from the nursery. A job's bootstrap calls this."""

    def start(child, launch, channel, parent_pipe, output) -> Forked:
        return Forked(launch, f"{here.address}/{child._name}", channel, parent_pipe)

    with mock.patch.object(spawn.Child, "_start", start):
        return supervisor.supervise(*arguments)


class Forked:
    """A forked worker, with as much of `subprocess.Popen` as a supervisor uses."""

    stderr = None

    def __init__(self, launch: spawn.Launch, address: str, channel: int, parent_pipe: int) -> None:
        reader, writer = os.pipe()
        self.stdout = open(reader, "rb", 0)  # noqa: SIM115  (the supervisor closes it)
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as nursery:
            nursery.connect(os.environ[ADDRESS])
            request = json.dumps([launch.module, address, launch.arguments]).encode()
            socket.send_fds(nursery, [request], [channel, parent_pipe, writer])
            os.close(writer)
            if not (answer := nursery.recv(64)):
                raise OSError("the nursery has ended")
        self.pid = int(answer)
        self.kill = functools.partial(self.send_signal, signal.SIGKILL)

    def send_signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.kill(self.pid, number)

    def wait(self) -> int:
        """Return a failure, since only the real parent knows. A pool reads it of early exits."""
        return 1


def warm_up(kind: str) -> None:
    """Import all that a worker needs, since what it imported itself would not be shared."""
    for name in WORKERS_MODULES:
        importlib.import_module(name)
    # Two surveys of what is installed are most of a worker's start, and no part of an iteration.
    mock.patch("roving._core.versions.tell").start()
    mock.patch("roving.rl._collect.workers.threadpool_limits").start()
    if kind != POLICIES:
        sys.modules["benchmarks.scale_env"].without_policies()
    gc.collect()
    gc.freeze()


def serve(kind: str) -> None:
    import psutil  # not at the top, where every supervisor would pay for it

    driver = os.getppid()
    warm_up(kind)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    server = socket.socket(fileno=0)
    while os.getppid() == driver:
        if psutil.virtual_memory().available < LEAST_FREE_MB << 20:
            print(
                f"Under {LEAST_FREE_MB} MB of memory is left. Use fewer workers.", file=sys.stderr
            )
            for child in psutil.Process().children():
                child.kill()
            return
        if select.select([server], [], [], 0.1)[0]:
            with server.accept()[0] as caller:
                request, fds, _, _ = socket.recv_fds(caller, 1 << 16, 3)
                module, address, arguments = json.loads(request)
                if kind == THREADS:
                    pid, inbox = host_of(job_of(address))
                    socket.send_fds(inbox, [request], fds)
                else:
                    pid = fork(become_worker, module, address, arguments, *fds)
                caller.send(b"%d" % pid)
            for fd in fds:
                os.close(fd)


@functools.cache
def host_of(job: str) -> tuple[int, socket.socket]:
    near, far = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    with far:
        return fork(sys.modules["benchmarks.scale_threads"].host, far), near


def fork(function: Callable[..., None], *arguments: object) -> int:
    if pid := os.fork():
        return pid
    try:
        os.setsid()  # Linux shares out the cores by session, and each supervisor has its own.
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # That was the nursery's socket.
        function(*arguments)
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(0)  # Tearing the interpreter down would copy every page that it shares.


def become_worker(
    module: str, address: str, arguments: list[str], channel: int, parent_pipe: int, output: int
) -> None:
    os.dup2(output, 1)
    os.dup2(output, 2)
    importlib.import_module(module).main(address, str(channel), str(parent_pipe), *arguments)


if __name__ == "__main__":
    serve(sys.argv[1])
