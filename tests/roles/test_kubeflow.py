import json
import re
from pathlib import Path

import pytest
import yaml
from msgspec.structs import replace

from roving import _init
from roving._config.resources import Resources
from roving._errors import UsageError
from roving._groups.reading import read
from roving._groups.spec import Group, Role
from roving.backends._base import JobSpec
from roving.backends._kubernetes import manifests

pytestmark = pytest.mark.pure

EXAMPLES = Path(__file__).parents[2] / "examples" / "kubeflow"
FULL = """\
apiVersion: kubeflow.org/v1
kind: PyTorchJob
metadata:
  name: mnist
  namespace: team-a
spec:
  nprocPerNode: 2
  runPolicy: {backoffLimit: 5, activeDeadlineSeconds: 600}
  pytorchReplicaSpecs:
    Worker:
      replicas: 2
      restartPolicy: ExitCode
      template:
        metadata:
          labels: {version: 1.10}
        spec:
          serviceAccountName: trainer
          volumes: [{name: data, persistentVolumeClaim: {claimName: mnist}}]
          containers:
            - {name: logger, image: busybox}
            - name: pytorch
              image: example.com/mnist:1
              workingDir: /no/such/folder
              command: [python, train.py]
              args: [--rate, 1e-3, --out=$(OUT), --rank=$(RANK), $$(OUT)]
              env:
                - {name: ROOT, value: /data}
                - {name: OUT, value: $(ROOT)/$$}
                - name: TOKEN
                  valueFrom: {secretKeyRef: {name: keys, key: token}}
                - {name: HEADER, value: $(ROOT) $(TOKEN)}
              resources:
                requests: {cpu: 500m, memory: 1.5Gi}
                limits: {nvidia.com/gpu: 2}
              volumeMounts: [{name: data, mountPath: /data}]
"""


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def described(text, **given):
    Path("job.yaml").write_text(text)
    return read("job.yaml", given)


def mistakes(text, **given):
    with pytest.raises(UsageError) as caught:
        described(text, **given)
    return str(caught.value)


def job(kind="TFJob", roles=("Worker",), replica=(), container=(), **spec):
    container = {"name": "main", "image": "app", "command": ["go"], **dict(container)}
    each = {"template": {"spec": {"containers": [container]}}, **dict(replica)}
    key = "tfReplicaSpecs" if kind == "TFJob" else "pytorchReplicaSpecs"
    head = {"apiVersion": "kubeflow.org/v1", "kind": kind, "metadata": {"name": "job"}}
    return head | {"spec": {key: dict.fromkeys(roles, each), **spec}}


def named_in(findings):
    """The line and the last key of each."""
    found = (re.search(r"line (\d+): (?:\S*\.)?(\S+)", each) for each in findings)
    return [(int(match[1]), match[2]) for match in found]


def pod_of(role, options):
    given = {key: value for key, value in options.items() if key != "on"}
    settings, _ = _init.load({**given, **role.settings, "backend": "kubernetes"})
    spec = JobSpec("job", b"", Resources(role.cpu, role.gpu, role.memory))
    return manifests.workers(settings, "job", spec, 1, {manifests.OWNER: "me"})["spec"]["template"]


@pytest.mark.parametrize(
    ("file", "replicas"),
    [
        ("tfjob.yaml", ["chief-0", "worker-0", "worker-1", "ps-0"]),
        ("pytorchjob.yaml", ["master-0", "worker-0", "worker-1"]),
    ],
)
def test_the_examples(file, replicas):
    group, _, notices = read(EXAMPLES / file, {"on": "kubernetes"})
    assert [name for role in group.roles for name in role.replica_names] == replicas
    assert (group.succeeds_with, notices) == (replicas[:1], [])
    assert (EXAMPLES.parents[1] / group.roles[0].command[1]).is_file()


def test_on_a_laptop_all_that_is_not_honoured_is_named():
    group, options, notices = described(FULL)
    arguments = ["--rate", "1e-3", "--out=/data/$$", "--rank=$(RANK)", "$$(OUT)"]
    env = {"ROOT": "/data", "OUT": "/data/$", "HEADER": "/data $(TOKEN)", "PET_NPROC_PER_NODE": "2"}
    worker = Role("worker", ["python", "train.py", *arguments], 2, 0.5, 2, 1536, "if-killed", env)
    assert group == Group([replace(worker, expands=True)], ["worker-0", "worker-1"], 5)
    assert options == {"on": "local", "name": "mnist", "time": 600}
    assert named_in(notices) == [
        *((5, "namespace"), (15, "labels"), (17, "serviceAccountName"), (18, "volumes")),
        *((20, "containers[0]"), (22, "image"), (23, "workingDir"), (30, "valueFrom")),
        (35, "volumeMounts"),
    ]


def test_on_kubernetes_the_pod_is_the_manifests():
    beneath = {"spec": {"priorityClassName": "low", "serviceAccountName": "other"}}
    group, options, notices = described(FULL, on="kubernetes", pod_template=beneath)
    (role,) = group.roles
    assert (role.image, role.workdir, notices) == ("example.com/mnist:1", "/no/such/folder", [])
    assert (options["namespace"], options["ship"]) == ("team-a", False)
    template = pod_of(role, options)
    pod = template["spec"]
    ours, sidecar = pod["containers"]
    assert template["metadata"]["labels"]["version"] == "1.10"
    assert sidecar == {"name": "logger", "image": "busybox"}
    assert (pod["priorityClassName"], pod["serviceAccountName"]) == ("low", "trainer")
    assert (pod["restartPolicy"], ours["command"][0]) == ("Never", "python3")
    assert "automountServiceAccountToken" not in pod
    assert {"name": "data", "mountPath": "/data"} in ours["volumeMounts"]
    assert ours["resources"]["requests"]["memory"] == "1.5Gi"
    assert ours["resources"]["limits"] == {"nvidia.com/gpu": "2"}
    assert ours["env"][-2:] == [
        {"name": "TOKEN", "valueFrom": {"secretKeyRef": {"name": "keys", "key": "token"}}},
        {"name": "HEADER", "value": "/data $(TOKEN)"},
    ]


def test_the_image_runs_as_its_own_user_unless_one_is_set():
    group, options, _ = read(job(), {"on": "kubernetes"})
    pod = pod_of(group.roles[0], options)["spec"]
    assert pod["securityContext"] == pod["containers"][0]["securityContext"] == {}
    assert "HOME" not in [variable["name"] for variable in pod["containers"][0]["env"]]
    group, options, _ = read(job(), {"on": "kubernetes", "user": "1234"})
    assert pod_of(group.roles[0], options)["spec"]["securityContext"]["runAsUser"] == 1234


def test_options_win_over_the_manifest():
    given = {"image": "new", "env": ["ROOT=/x"], "secret": ["TOKEN"], "ship": True, "name": "two"}
    group, options, notices = described(FULL, on="docker", **given)
    (role,) = group.roles
    assert (role.image, role.env["OUT"], options["ship"]) == ("new", "/x/$", True)
    assert (options["name"], "ROOT" in role.env, "TOKEN" in str(notices)) == ("two", False, False)


def test_under_apptainer_the_image_comes_from_its_registry_and_has_a_runscript():
    manifest = job(container={"command": None, "args": ["--fast"]})
    (role,) = read(manifest, {"on": "slurm"}).group.roles
    assert (role.image, role.command) == ("docker://app", ["/.singularity.d/runscript", "--fast"])


@pytest.mark.parametrize(
    ("on", "resources", "cpu", "memory", "noted"),
    [
        ("docker", {"requests": {"cpu": 1, "memory": "1Gi"}}, None, None, 2),
        ("docker", {"requests": {"cpu": 1}, "limits": {"cpu": 2, "memory": 1e9}}, 2, 954, 0),
        ("slurm", {"requests": {"memory": "1Gi"}}, None, 1024, 1),
        ("slurm", {"limits": {"cpu": "1500m", "memory": "2G"}}, 1.5, 1908, 0),
        ("ray", {"requests": {"memory": "1Gi"}, "limits": {"memory": "2Gi"}}, None, 1024, 1),
        ("local", {"limits": {"amd.com/gpu": 1}}, None, None, 1),
    ],
)
def test_requests_and_limits(on, resources, cpu, memory, noted):
    group, _, notices = read(job(container={"resources": resources}), {"on": on})
    assert (group.roles[0].cpu, group.roles[0].memory) == (cpu, memory)
    assert sum("resources" in notice for notice in notices) == noted


@pytest.mark.parametrize(
    ("manifest", "given", "rule", "limit"),
    [
        (job(), {}, "never", 0),
        (job(backoffLimit=4), {}, "never", 0),
        (job(), {"restarts": "4"}, "on-failure", 4),
        (job(replica={"restartPolicy": "Always"}, backoffLimit=4), {}, "on-failure", 4),
        (job("PyTorchJob"), {}, "on-failure", 3),
        (job("PyTorchJob", runPolicy={"backoffLimit": 0}), {}, "on-failure", 0),
        (job("PyTorchJob", runPolicy={"backoffLimit": 0}), {"restarts": 1}, "on-failure", 1),
    ],
)
def test_restarts(manifest, given, rule, limit):
    group = read(manifest, given).group
    assert (group.roles[0].restart, group.restarts) == (rule, limit)


def test_a_tfjob_succeeds_with_its_first_worker_unless_told_otherwise():
    parts = {"roles": ["PS", "Worker"], "replica": {"replicas": 2}}
    assert read(job(**parts), {}).group.succeeds_with == ["worker-0"]
    group = read(job(**parts, successPolicy="AllWorkers"), {}).group
    assert group.succeeds_with == ["worker-0", "worker-1"]


def for_torchrun(roles=("Worker",), replicas=2, **spec):
    replica = {"replicas": replicas}
    role = read(job("PyTorchJob", roles, replica, **spec), {}).group.roles[-1]
    return role.env | role.templates


def test_the_world_is_counted_in_processes_where_the_operator_counts_it():
    both = "Master", "Worker"
    assert for_torchrun(both, 1, nprocPerNode=4) == {"PET_NPROC_PER_NODE": "4", "WORLD_SIZE": "8"}
    assert for_torchrun(both, 1, nprocPerNode="auto") == {"PET_NPROC_PER_NODE": "auto"}
    assert for_torchrun(nprocPerNode=4) == {"PET_NPROC_PER_NODE": "4"}


def test_an_elastic_policy_gives_torchrun_a_rendezvous():
    assert for_torchrun(elasticPolicy={"rdzvHost": "job-worker-0"}) == {
        "PET_NNODES": "2:2",
        "PET_RDZV_BACKEND": "c10d",
        "PET_RDZV_ENDPOINT": "$(MASTER_ADDR):$(MASTER_PORT)",
        "PET_RDZV_CONF": "is_host=$(ROVING_IS_LEADER)",
    }
    policy = {"rdzvBackend": "etcd", "rdzvHost": "etcd", "rdzvPort": 2379, "rdzvId": "$(a)"}
    policy |= {"minReplicas": 1, "maxReplicas": 3, "maxRestarts": 0, "nProcPerNode": 2}
    assert for_torchrun(elasticPolicy=policy | {"rdzvConf": [{"key": "timeout", "value": 9}]}) == {
        "PET_NNODES": "1:3",
        "PET_NPROC_PER_NODE": "2",
        "PET_MAX_RESTARTS": "0",
        "PET_RDZV_BACKEND": "etcd",
        "PET_RDZV_ENDPOINT": "etcd:2379",
        "PET_RDZV_ID": "$$(a)",
        "PET_RDZV_CONF": "timeout=9",
    }


@pytest.mark.parametrize(
    ("policy", "expected"),
    [
        ({"maxReplicas": 3}, "wait for 3 replicas, but the job has 2"),
        ({"minReplicas": 2, "maxReplicas": 1}, "at most maxReplicas"),
        ({"standalone": True}, "keeps each replica apart"),
        ({"rdzvBackend": "etcd"}, "the host of a server for etcd"),
    ],
)
def test_an_elastic_policy_that_could_never_meet_is_a_mistake(policy, expected):
    with pytest.raises(UsageError, match=expected):
        for_torchrun(elasticPolicy=policy)


@pytest.mark.parametrize(
    ("manifest", "expected"),
    [
        (
            job("PyTorchJob", elasticPolicy={"minReplicas": 1, "maxReplicas": 3}, backoffLimit=1),
            "keeps its size",
        ),
        (job("PyTorchJob"), "backoffLimit is not set"),
        (job(runPolicy={"suspend": True}), "suspend"),
        (job(runPolicy={"cleanPodPolicy": "None"}), "cleanPodPolicy"),
        (job(runPolicy={"schedulingPolicy": {"queue": "a"}}), "schedulingPolicy"),
        (job(container={"env": [{"name": "MASTER_PORT", "value": "1"}]}), "its value wins"),
        (job(container={"ports": [{"name": "tfjob-port", "containerPort": 2}]}), "a free port"),
        (job(container={"args": ["--at=job-worker-0:2222"]}), "a host that only Kubeflow makes"),
    ],
)
def test_what_no_target_honours(manifest, expected):
    (notice,) = read(manifest, {"on": "kubernetes"}).notices
    assert expected in notice


def test_what_kubectl_get_prints():
    stored = job(runPolicy={"suspend": False, "cleanPodPolicy": "Running"})
    stored["metadata"] |= {"uid": "1", "creationTimestamp": None, "managedFields": [{"f:a": {}}]}
    stored["metadata"]["annotations"] = {"kubectl.kubernetes.io/last-applied-configuration": "{}"}
    listed = {"apiVersion": "v1", "kind": "List", "items": [stored | {"status": {"a": 1}}]}
    for dump in (yaml.safe_dump, json.dumps):
        assert described(dump(listed), on="docker") == read(job(), {"on": "docker"})


def test_other_objects_in_the_file_are_named():
    text = f"---\napiVersion: v1\nkind: Secret\nmetadata: {{name: keys}}\n---\n{FULL}---\n"
    (notice,) = described(text, on="kubernetes").notices
    assert notice.startswith("job.yaml, line 3: kind is Secret keys, which is not applied")


def test_a_generated_name_differs_each_time():
    manifest = job() | {"metadata": {"generateName": "job-"}}
    names = {read(manifest, {}).options["name"] for _ in range(3)}
    assert len(names) > 1
    assert all(re.fullmatch(r"job-\w{5}", name) for name in names)


@pytest.mark.parametrize("on", ["local", "kubernetes"])
def test_all_mistakes_come_at_once_on_every_target(on):
    text = FULL.replace("name: mnist", "name: My_MNIST").replace("claimName", "claimname")
    text = text.replace("1.5Gi", "4GB").replace("ExitCode", "Exitcode").replace("args", "arg")
    lines = mistakes(text, on=on).split("\n")[1:]
    expected = (4, "name"), (12, "restartPolicy"), (18, "claimname"), (25, "arg"), (33, "memory")
    assert named_in(lines) == list(expected)
    assert lines[0].endswith("Try 'my-mnist'.")
    assert lines[2].endswith("Did you mean 'claimName'?")


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("PyTorchJob", "PytorchJob", "Did you mean 'PyTorchJob'?"),
        ("PyTorchJob", "MPIJob", "must be TFJob, PyTorchJob or TrainJob"),
        ("kubeflow.org/v1", "v1", "kubeflow.org/v1"),
        ("Worker:", "Workers:", "Did you mean 'Worker'?"),
        ("Worker:", "Master:", "one chief"),
        ("name: pytorch", "name: torch", "has none named 'pytorch'"),
        ("command: [python, train.py]", "", "Add `command`"),
        ("[python, train.py]", "python train.py", "must be a list"),
        ("1.5Gi", "512m", "Did you mean 512Mi?"),
        ("nvidia.com/gpu: 2", "gpu: 2", "Did you mean 'nvidia.com/gpu'?"),
        ("nvidia.com/gpu: 2", "nvidia.com/gpu: 0.5", "must be a quantity"),
        ("nvidia.com/gpu: 2", "memory: 1Gi", "at most its limit"),
        ("name: data, mountPath", "name: date, mountPath", "Did you mean 'data'?"),
        ("example.com/mnist:1", "${IMAGE}", "has the placeholder ${IMAGE}"),
        ("example.com/mnist:1", '"{{ .Values.image }}"', "has the placeholder {{ .Values.image }}"),
        ("replicas: 2", "replicas: $WORKERS", "has the placeholder $WORKERS"),
        ("1e-3", "'${RATE}'", "has the placeholder ${RATE}"),
        ("/data}]\n", f"/data}}]\n---\n{FULL}", "line 38: kind begins a second job"),
    ],
    ids=lambda text: text[:20],
)
def test_a_mistake_is_explained_once(old, new, expected):
    message = mistakes(FULL.replace(old, new))
    assert expected in message
    assert "\n" not in message


def test_a_chart_that_helm_has_not_rendered():
    text = FULL.replace("name: mnist", "name: {{ .Release.Name }}")
    heading, *lines = mistakes(text.replace("replicas: 2", "replicas: {{ .Values.n }}")).split("\n")
    assert "helm template" in heading
    assert [line.strip() for line in lines] == [
        "job.yaml, line 4: {{ .Release.Name }}",
        "job.yaml, line 11: {{ .Values.n }}",
    ]


def test_braces_that_are_a_shells_own_are_no_placeholder():
    script = "python -c 'print(f\"{{1}}\")' ${RANK}"
    manifest = job(container={"command": ["/bin/bash", "-c"], "args": [script]})
    assert read(manifest, {}).group.roles[0].command[-1] == script


def test_any_wrong_shape_is_a_mistake_and_never_a_crash():
    def places(value):
        for key in range(len(value)) if isinstance(value, list) else value:
            yield value, key
            if isinstance(value[key], dict | list):
                yield from places(value[key])

    manifest, refused = yaml.safe_load(FULL), 0
    for holder, key in list(places(manifest)):
        right = holder[key]
        for holder[key] in (None, 7, [None], {"x": []}):
            try:
                read(manifest, {"on": "kubernetes", "command": ["go"]})
            except UsageError:
                refused += 1
        holder[key] = right
    assert refused > 150
