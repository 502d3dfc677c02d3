"""Kubernetes through Roving, against bare `kubectl`. Run it with `make bench-clusters`."""

import json
import os
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

import psutil

from benchmarks.harness import OURS, Figure, compare

PODS = 32
BARE = "bare kubectl"

POOL = """
import sys, time, roving
from roving.backends._kubernetes.api import Api
pods, seconds, requests = int(sys.argv[1]), float(sys.argv[2]), []
address = Api._url
Api._url = lambda *arguments: requests.append(None) or address(*arguments)
with roving.Pool(pods) as pool:
    pool.wait_until_workers_up()
    print("up", flush=True)
    time.sleep(1)
    before = len(requests)
    time.sleep(seconds)
    print(len(requests) - before)
"""


def figures() -> Iterator[Figure]:
    with tempfile.TemporaryDirectory() as scratch:
        project = Path(scratch, "project")
        project.mkdir()
        os.environ |= {
            "ROVING_HOME": f"{scratch}/home",
            "ROVING_BACKEND": "kubernetes",
            "ROVING_BASE_IMAGE": os.environ["LAB_IMAGE"],
            "ROVING_REGISTRY": os.environ["LAB_REGISTRY"],
        }
        edit_and_run(project)  # The image is built once, and pulled by a node.
        yield from compare(
            "from a code edit to the first line of output",
            "s",
            {OURS: lambda: edit_and_run(project), BARE: bare_run},
            at_most={BARE: 3},
        )
        yield from compare(
            f"{PODS} pods ready",
            "s",
            {OURS: lambda: seconds_to("up", pool(PODS, 0), project), BARE: bare_job},
            at_most={BARE: 1.5},
        )
        for pods in (2, PODS):
            count = subprocess.run(pool(pods, 30), cwd=project, capture_output=True, check=True)
            name = f"API requests in 30 s with {pods} pods running"
            yield Figure(name, [int(count.stdout.split()[-1])], at_most=1)


def pool(pods: int, seconds: float) -> list[str]:
    image = f"ROVING_IMAGE={os.environ['LAB_IMAGE']}"
    return ["env", image, sys.executable, "-c", POOL, str(pods), str(seconds)]


def edit_and_run(project: Path) -> float:
    word = uuid.uuid4().hex
    (project / "train.py").write_text(f"print({word!r})\n")
    return seconds_to(word, [sys.executable, "-m", "roving", "run", "python", "train.py"], project)


def bare_run() -> float:
    options = f"--image={os.environ['LAB_IMAGE']}", "--restart=Never", "--attach", "--rm", "--quiet"
    return seconds_to(
        "ran", ["kubectl", "run", "bare", *options, "--", "python", "-c", "print('ran')"]
    )


def bare_job() -> float:
    container = {"name": "bare", "image": os.environ["LAB_IMAGE"], "command": ["sleep", "600"]}
    container["resources"] = {"requests": {"cpu": "100m"}}
    pod = {"restartPolicy": "Never", "terminationGracePeriodSeconds": 0, "containers": [container]}
    spec = {"parallelism": PODS, "completions": PODS, "template": {"spec": pod}}
    job = {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "bare"}, "spec": spec}
    began = time.perf_counter()
    kubectl("create", "--filename=-", input=json.dumps(job))
    kubectl("wait", "job/bare", f"--for=jsonpath={{.status.ready}}={PODS}", "--timeout=300s")
    seconds = time.perf_counter() - began
    kubectl("delete", "job/bare")
    settle()
    return seconds


def seconds_to(line: str, command: list[str], folder: Path | None = None) -> float:
    began = time.perf_counter()
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, cwd=folder, text=True, **streams) as process:
        first = process.stdout.readline()
        seconds = time.perf_counter() - began
        process.stdout.read()
    if first.strip() != line:
        raise RuntimeError(f"{command} printed {first!r}")
    settle()
    return seconds


def settle() -> None:
    """Nodes go on tearing pods down after the API server has forgotten them."""
    while kubectl("get", "pods", "--output=name"):
        time.sleep(0.5)
    while psutil.cpu_percent(interval=2) > 25:
        pass


def kubectl(*arguments: str, **options: str) -> str:
    done = subprocess.run(["kubectl", *arguments], capture_output=True, text=True, **options)
    if done.returncode:
        raise RuntimeError(done.stderr)
    return done.stdout
