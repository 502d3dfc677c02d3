"""A dashboard in this process, calls to it as its page makes them, and runs for it to show."""

import contextlib
import http.client
import json
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlencode

from support import wait_until

from roving._dashboard import app
from roving._runs import sweep_record
from roving._runs.record import Record
from roving._sweeps.points import folder_of
from roving._web.listener import Address, HttpListener

TOKEN = "the-token"
POOL = """
import time, roving
if __name__ == "__main__":
    with roving.Pool(1) as pool:
        while not roving.should_stop():
            pool.map(time.sleep, [0.01] * 8, chunksize=1)
"""


class Reply(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: bytes


class Client:
    def __init__(self, url):
        self.url = url
        self.port = int(url.rpartition(":")[2])

    def send(self, path, body=None, **headers):
        """A header that is None is left out."""
        headers = {"authorization": f"Bearer {TOKEN}", "content-type": "application/json"} | headers
        given = {name: value for name, value in headers.items() if value is not None}
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port)) as connection:
            method, content = ("GET", None) if body is None else ("POST", json.dumps(body))
            connection.request(method, path, content, given)
            reply = connection.getresponse()
            return Reply(reply.status, reply.headers, reply.read())

    def call(self, path, body=None, status=200, **query):
        reply = self.send(f"/api/{path}?{urlencode(query)}", body)
        while reply.status == 202:
            reply = self.send(f"/api/calls/{json.loads(reply.body)['call']}")
        assert reply.status == status, reply.body
        return json.loads(reply.body)

    def runs(self):
        return {run["name"]: run for run in self.call("runs")["runs"]}

    def path_of(self, name):
        return f"runs/{self.runs()[name]['key']}"

    def when(self, name, state):
        def look():
            run = self.runs().get(name)
            return run and run["state"] == state and run

        return wait_until(look, f"{name} to be {state}")


@contextlib.contextmanager
def serving(port=0):
    with (
        HttpListener(Address("127.0.0.1", port)) as listener,
        app.dashboard(TOKEN, "127.0.0.1", listener.ip) as served,
    ):
        listener.serve(served)
        yield Client(listener.url)


def write_run(name, metrics=(), log=None, **facts):
    """A folder under ./runs, as a run that has ended leaves it."""
    folder = Path("runs", name).absolute()
    (folder / "logs").mkdir(parents=True)
    usual = {"state": "finished", "command": ["python", "train.py"], "code_hash": ""}
    (folder / "run.json").write_bytes(Record(name=name, packages={}, **usual | facts).encode())
    append_metrics(folder, metrics)
    if log is not None:
        (folder / "logs/output-000001.log").write_text(log)
    return folder


def append_metrics(folder, metrics):
    with open(folder / "metrics.jsonl", "a") as file:
        file.writelines(f"{json.dumps(line)}\n" for line in metrics)


def write_training(name, training_return, result=None, **facts):
    """A training's folder, with a `result` if it has finished."""
    line = {"iteration": 1, "steps": 100, "return_mean": training_return, "failed_episodes": 0}
    usual = {"algorithm": "ppo", "environment": "CartPole-v1", "seed": 0, "result": result}
    return write_run(name, [line], **usual | facts)


def write_sweep(name, runs, **ranking):
    """A sweep's folder. `runs` has each run's parameters, and its metrics or None if it waits."""
    folder = Path("runs", name).absolute()
    folder.mkdir(parents=True)
    points = {folder_of(point): point for point, _ in runs}
    for run, (_, metrics) in zip(points, runs, strict=True):
        if metrics is not None:
            write_run(f"{name}/{run}", metrics)
    record = sweep_record.extended(folder, ["python", "train.py"], [], {}, points)
    sweep_record.write(folder, record | {"ranking": ranking})
    return folder
