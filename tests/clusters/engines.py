"""The engines as their own command lines show them, so that Roving is not its own witness."""

import json
import os
import subprocess
import time

BASE_IMAGE = os.environ.get("TEST_BASE_IMAGE") or os.environ["LAB_IMAGE"]
REGISTRY = os.environ.get("TEST_REGISTRY") or os.environ["LAB_REGISTRY"]
NAMESPACE = f"roving-test-{os.urandom(3).hex()}"
CLAIM = "results"
CONTAINERS = ["docker", "kubernetes"]
BACKENDS = ["local", *CONTAINERS]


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
    kinds = "jobs,secrets,serviceaccounts,roles,rolebindings"
    owned = objects(kinds, "app.kubernetes.io/managed-by=roving") + objects("pods")
    return [f"{each['kind']}/{each['metadata']['name']}" for each in owned]


def lab(*words):
    command(os.environ["LAB"], *words)


def eventually(condition, what="a condition", seconds=180):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.3)
    return value


def evict(pod):
    name = pod["metadata"]["name"]
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
    path = f"/api/v1/namespaces/{NAMESPACE}/pods/{name}/eviction"
    kubectl("create", "--raw", path, "--filename=-", input=json.dumps(eviction))


def hub_pid():
    with open(os.path.join(os.path.dirname(os.environ["KUBECONFIG"]), "../hub/pid")) as file:
        return int(file.read())
