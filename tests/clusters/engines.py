"""The engines as their own command lines show them, so that Roving is not its own witness."""

import json
import os
import subprocess
import sys
import urllib.request
from pathlib import Path

import psutil

from roving.backends.testing import Engine
from roving.backends.testing import eventually as eventually
from roving.backends.testing._contract import BUSY as BUSY

IS_HOSTS_LAB = "LAB_SSH_CONFIG" in os.environ
"""There are two labs, and the tests that they share run on the backends of the one they are in."""

BASE_IMAGE = os.environ.get("TEST_BASE_IMAGE") or os.environ.get("LAB_IMAGE")
REGISTRY = os.environ.get("TEST_REGISTRY") or os.environ.get("LAB_REGISTRY")
NAMESPACE = f"roving-test-{os.urandom(3).hex()}"
CLAIM = "results"
VENV_CLAIM = "venv"
CONTAINERS = ["docker", "kubernetes"]
HOSTS = ["slurm", "ssh", "ray"]
WITH_NODES = ["kubernetes", *HOSTS]
REMOTE = HOSTS if IS_HOSTS_LAB else CONTAINERS
BACKENDS = ["local", *REMOTE] if IS_HOSTS_LAB else REMOTE
"""`local` would be the same in both labs, so it runs in the one whose user is not root."""


def command(*words, **options):
    done = subprocess.run(words, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def kubectl(*words, **options):
    return command("kubectl", "--namespace", NAMESPACE, *words, **options)


def apply(version, kind, name, **body):
    manifest = {"apiVersion": version, "kind": kind, "metadata": {"name": name}, **body}
    kubectl("apply", "--filename=-", input=json.dumps(manifest))


def objects(kind, selector="roving/role"):
    return json.loads(kubectl("get", kind, "--selector", selector, "--output=json"))["items"]


def containers(role=""):
    label = f"label=roving.role{'=' * bool(role)}{role}"
    return set(command("docker", "ps", "--all", "--quiet", "--filter", label).split())


def roving_objects():
    kinds = "jobs,secrets,persistentvolumeclaims,serviceaccounts,roles,rolebindings"
    owned = objects(kinds, "app.kubernetes.io/managed-by=roving") + objects("pods")
    return [f"{each['kind']}/{each['metadata']['name']}" for each in owned]


def to_lend(backend, folder="lib/python3.11/site-packages"):
    """Settings that give jobs a folder of the client's venv, since PyTorch in an image is slow."""
    if IS_HOSTS_LAB:
        return {"env": f"PYTHONPATH=/run/venv/{folder}"}
    source = VENV_CLAIM if backend == "kubernetes" else sys.prefix
    return {
        "image": BASE_IMAGE,
        "volume": f"{source}:/venv:ro",
        "env": f"PYTHONPATH=/venv/{folder}",
    }


def squeue(*words):
    return command("squeue", "--noheader", "--array", *words).splitlines()


def ray_api(path):
    token = Path(os.environ["RAY_AUTH_TOKEN_PATH"]).read_text()
    url = f"{os.environ['RAY_API_SERVER_ADDRESS']}/api/{path}"
    request = urllib.request.Request(url, headers={"Authorization": f"Bearer {token}"})
    with urllib.request.urlopen(request, timeout=60) as answer:
        return json.load(answer)


def ray_actors():
    query = "detail=1&limit=1000&filter_keys=state&filter_predicates=!%3D&filter_values=DEAD"
    actors = ray_api(f"v0/actors?{query}")["data"]["result"]["result"]
    return [actor for actor in actors if actor["class_name"].startswith("Roving")]


def processes_of_jobs():
    """The lab's hosts share one table of processes."""
    marks = {"ROVING_JOB_INDEX", "ROVING_RUN_ID"}
    everyone = (process.info for process in psutil.process_iter(["pid", "environ"]))
    return [process["pid"] for process in everyone if marks & {*(process["environ"] or ())}]


def jobs():
    """All that this lab's engines hold for Roving."""
    if not IS_HOSTS_LAB:
        return {*roving_objects(), *containers()}
    actors = (f"actor {actor['class_name']} {actor['actor_id']}" for actor in ray_actors())
    return {*squeue("--format=job %i %j"), *actors, *(f"pid {n}" for n in processes_of_jobs())}


class LabEngines(Engine):
    """All of this lab's engines together."""

    config = Path(__file__).with_name("project").joinpath("roving.toml").read_text()

    def jobs(self):
        return jobs()

    def public_records(self):
        return repr([command("scontrol", "show", "jobs"), ray_api("jobs/")] if IS_HOSTS_LAB else [])

    def volume(self, folder):
        return super().volume(folder) if IS_HOSTS_LAB else CLAIM

    def clear(self):
        command("scancel", "--me") if IS_HOSTS_LAB else clear_kubernetes()


def last_parameters(folder):
    from safetensors.numpy import load_file

    tensors = load_file(max((folder / "checkpoints").glob("*.safetensors")))
    return {name: tensor.tobytes() for name, tensor in tensors.items()}


def lab(*words):
    command(os.environ["LAB"], *words)


def evict(pod):
    name = pod["metadata"]["name"]
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
    path = f"/api/v1/namespaces/{NAMESPACE}/pods/{name}/eviction"
    kubectl("create", "--raw", path, "--filename=-", input=json.dumps(eviction))


def hub_pid():
    with open(os.path.join(os.path.dirname(os.environ["KUBECONFIG"]), "../hub/pid")) as file:
        return int(file.read())


def clear_kubernetes():
    kubectl("delete", "jobs", "--all")
    kubectl("delete", "persistentvolumeclaims", "--selector", "roving/role", "--wait=false")
