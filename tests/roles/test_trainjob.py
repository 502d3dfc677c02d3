import re
from pathlib import Path

import pytest
import yaml

from roving._errors import UsageError
from roving._groups.reading import read

pytestmark = pytest.mark.pure

JOB = """\
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainJob
metadata: {name: small}
spec:
  runtimeRef: {name: torch-distributed}
  activeDeadlineSeconds: 600
  trainer:
    numNodes: 2
    command: [torchrun, train.py]
    env: [{name: RATE, value: 1e-3}]
    resourcesPerNode: {requests: {cpu: 2500m}}
"""
RUNTIME = """\
---
apiVersion: trainer.kubeflow.org/v1alpha1
kind: ClusterTrainingRuntime
metadata: {name: torch-distributed}
spec:
  mlPolicy: {numNodes: 5, torch: {}}
  template:
    spec:
      failurePolicy: {maxRestarts: 7}
      replicatedJobs:
        - name: node
          template:
            metadata:
              labels: {trainer.kubeflow.org/trainjob-ancestor-step: trainer}
            spec:
              template:
                spec:
                  nodeSelector: {disk: ssd}
                  containers:
                    - {name: logger, image: busybox}
                    - name: node
                      image: example.com/torch:2
                      command: [sleep]
                      args: [--rate=$(RATE)]
                      env: [{name: RATE, value: 1}, {name: ROOT, value: /data}]
                      resources: {limits: {nvidia.com/gpu: 4}}
"""
POD = """{
      nodeSelector: {zone: a}, volumes: [{name: data, emptyDir: {}}],
      containers: [{name: node, volumeMounts: [{name: data, mountPath: /data}]}]}"""
PATCHES = [
    f"  podSpecOverrides: [{{targetJobs: [{{name: node}}], {POD[1:]}]\n",
    f"  podTemplateOverrides: [{{targetJobs: [{{name: node}}], spec: {POD}}}]\n",
    "  runtimePatches: [{manager: me, trainingRuntimeSpec: {template: {spec: {replicatedJobs:\n"
    f"    [{{name: node, template: {{spec: {{template: {{spec: {POD}}}}}}}}}]}}}}}}}}]\n",
]


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def described(text, **given):
    Path("job.yaml").write_text(text)
    return read("job.yaml", given)


def test_a_job_for_a_stock_runtime_runs_alone():
    group, options, (notice,) = described(JOB)
    (role,) = group.roles
    assert (role.replica_names, role.command) == (["node-0", "node-1"], ["torchrun", "train.py"])
    assert (role.cpu, role.env) == (2.5, {"RATE": "1e-3", "PET_NPROC_PER_NODE": "3"})
    assert (group.succeeds_with, options["name"], options["time"]) == (
        role.replica_names, "small", 600,
    )  # fmt: skip
    assert "is taken to be Kubeflow's own torch-distributed" in notice
    assert described(JOB, on="docker", image="mine").group.roles[0].image == "mine"
    assert described(JOB.replace("torch-", "jax-")).group.roles[0].env == {"RATE": "1e-3"}


def test_a_job_amends_the_runtime_in_its_file():
    group, _, notices = described(JOB + RUNTIME, on="kubernetes")
    (role,) = group.roles
    assert (role.replicas, role.image, group.restarts) == (2, "example.com/torch:2", 7)
    assert role.command == ["torchrun", "train.py", "--rate=1e-3"]
    assert (role.env["ROOT"], role.cpu, role.gpu, notices) == ("/data", 2.5, None, [])


def test_what_the_job_leaves_out_is_the_runtimes():
    (role,) = described(JOB.partition("  trainer:")[0] + RUNTIME).group.roles
    assert (role.replicas, role.command, role.gpu) == (5, ["sleep", "--rate=1"], 4)
    assert role.env["PET_NPROC_PER_NODE"] == "4"


@pytest.mark.parametrize("patch", PATCHES, ids=lambda text: text.split(":")[0].strip())
def test_patches_reach_the_pod_and_keep_their_lines(patch):
    (role,) = described(JOB + patch + RUNTIME, on="kubernetes").group.roles
    pod = role.settings["pod_template"]["spec"]
    assert pod["nodeSelector"] == {"disk": "ssd", "zone": "a"}
    assert pod["containers"][0]["volumeMounts"] == [{"name": "data", "mountPath": "/data"}]
    assert pod["containers"][1] == {"name": "logger", "image": "busybox"}
    text = JOB + patch + RUNTIME
    notices = "\n".join(described(text).notices)
    for key, written in (("volumeMounts", "volumeMounts"), ("image", "example.com")):
        line = text[: text.index(written)].count("\n") + 1
        assert re.search(rf"line {line}: \S+\.{key} is not honoured", notices)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (JOB, "spec.trainer.image is missing, and so is the ClusterTrainingRuntime"),
        (JOB.replace("torch-distributed", "ours"), "`kubectl get clustertrainingruntime ours -o"),
        (JOB.replace("Ref: {", "Ref: {kind: TrainingRuntime, ") + RUNTIME, "is not in the file"),
        (JOB + RUNTIME.replace("torch: {}", "mpi: {}"), "mlPolicy.mpi needs a launcher"),
        (JOB + RUNTIME + "        - {name: dataset-initializer}\n", "runs only the trainer's"),
        (JOB + "  initializer: {model: {storageUri: hf://a}}\n" + RUNTIME, "initializer jobs"),
        (JOB.replace("torchrun, train.py", "tune, run") + RUNTIME, "runs torchtune"),
        (JOB.replace("numNodes", "numnodes") + RUNTIME, "Did you mean 'numNodes'?"),
        (JOB.replace("numNodes: 2", "numNodes: 0") + RUNTIME, "must be from 1 to 1024"),
        (RUNTIME, "Add its TrainJob"),
    ],
    ids=lambda text: "" if "\n" in text else text[:20],
)
def test_what_is_missing_or_cannot_run_is_named(text, expected):
    with pytest.raises(UsageError) as caught:
        described(text, on="kubernetes")
    assert expected in str(caught.value)
    assert "\n" not in str(caught.value)


@pytest.mark.slow
def test_any_wrong_shape_is_a_mistake_and_never_a_crash():
    def places(value):
        for key in range(len(value)) if isinstance(value, list) else value:
            yield value, key
            if isinstance(value[key], dict | list):
                yield from places(value[key])

    items, refused = list(yaml.safe_load_all(JOB + "".join(PATCHES) + RUNTIME)), 0
    for holder, key in list(places(items)):
        right = holder[key]
        for holder[key] in (None, 7, [None], {"x": []}):
            try:
                read({"kind": "List", "items": items}, {"on": "kubernetes", "command": ["go"]})
            except UsageError:
                refused += 1
        holder[key] = right
    assert refused > 200
