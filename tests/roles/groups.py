"""A user's terminal, and programs for replicas to run."""

import json
import subprocess
import sys
import textwrap

# Each listens where it was told to and calls all the others, as a framework would.
MEET = """
import json, os, socket, time
config = json.loads(os.environ["TF_CONFIG"])
task, cluster = config["task"], config["cluster"]
rank, size = int(os.environ["RANK"]), sum(map(len, cluster.values()))
def split(address):
    host, port = address.rsplit(":", 1)
    return host, int(port)
def listen(address):
    server = socket.socket()  # With no SO_REUSEADDR, the port must be wholly free.
    server.bind(split(address))
    server.listen(64)
    return server
def call(address):
    for _ in range(2000):
        try:
            return socket.create_connection(split(address), 30).close()
        except ConnectionRefusedError:
            time.sleep(0.02)
    raise TimeoutError(address)
leaders = "{MASTER_ADDR}:{MASTER_PORT} {JAX_COORDINATOR_ADDRESS}".format(**os.environ).split()
servers = [listen(a) for a in [cluster[task["type"]][task["index"]], *leaders * (rank == 0)]]
for address in [*(a for addresses in cluster.values() for a in addresses), *leaders]:
    call(address)
for server in servers:
    for _ in range(size):
        server.accept()[0].close()
"""


class Terminal:
    def __init__(self, folder):
        self.folder, self.started = folder, []

    def write(self, name, text):
        (self.folder / name).write_text(textwrap.dedent(text))

    def start(self, *words):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        command = sys.executable, "-m", "roving", *words
        self.started.append(subprocess.Popen(command, **pipes, start_new_session=True))
        return self.started[-1]

    def __call__(self, *words, status=0):
        process = self.start(*words)
        out, err = process.communicate(timeout=100)
        assert process.returncode == status, out + err
        return subprocess.CompletedProcess(words, status, out, err)

    def lines(self, run, name):
        text = (self.folder / "runs" / run / name).read_text()
        return list(map(json.loads, text.splitlines()))
