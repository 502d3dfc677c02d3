"""Read a TrainJob of Kubeflow Trainer v2 as a group with one role, named `node`.

A TrainJob only amends a runtime, which holds the pod template and says how the pods are told of
each other. So it can run if that runtime is in the same file, or is one of Kubeflow's own that adds
nothing but an image. Each layer keeps its own lines, for the messages.
"""

import dataclasses
import math
from collections.abc import Iterator, Mapping

from msgspec.structs import replace

from roving._groups import manifest, pod_fields, pod_role
from roving._groups.fields import FileField, compose, overlay
from roving._groups.pod_fields import shape
from roving._groups.spec import MOST_REPLICAS, Group
from roving._groups.target import Draft, Target, Whole, assemble

KIND = "TrainJob"
RUNTIMES = "ClusterTrainingRuntime", "TrainingRuntime"

_VERSION = "trainer.kubeflow.org/v1alpha1"
_NODE = "node"
_STEP_LABEL = "trainer.kubeflow.org/trainjob-ancestor-step"
_OWN_CONTROLLER = "trainer.kubeflow.org/trainjob-controller"
_STOCK_RUNTIMES = {"torch-distributed": "torch", "jax-distributed": "jax"}
_POLICIES = "torch", "jax", "mpi", "flux", "xgboost"
_RUN_POLICY = "suspend", "managedBy", "activeDeadlineSeconds", "ttlSecondsAfterFinished"
_PATCHES = "podSpecOverrides", "podTemplateOverrides", "runtimePatches"
_SPEC = "runtimeRef", "trainer", "initializer", "labels", "annotations", *_RUN_POLICY, *_PATCHES
_OF_CONTAINER = "image", "command", "args", "env"
_TRAINER = *_OF_CONTAINER, "numNodes", "numProcPerNode", "resourcesPerNode"
_JOB_PATCH = shape("name", template=shape("", "metadata", spec=shape("", "template")))
_RUNTIME_PATCH = shape(
    "manager",
    "time",
    trainingRuntimeSpec=shape(
        template=shape("", "metadata", spec=shape(replicatedJobs=[_JOB_PATCH]))
    ),
)
_NO_OBJECT = "is not honoured: Roving makes no JobSet."


def runtime_of(job: FileField, objects: list[FileField]) -> FileField | None:
    """Find, among a file's objects, the runtime that a job refers to."""
    reference = job["spec"]["runtimeRef"]
    wanted = reference["kind"].text() or RUNTIMES[0], reference["name"].text()
    named = (o for o in objects if (o["kind"].value, o["metadata"]["name"].text()) == wanted)
    return next(named, None) if reference else None


def read_manifest(
    root: FileField, runtime: FileField | None, given: Mapping[str, FileField]
) -> tuple[Group, Target]:
    """Read a TrainJob and its runtime, with the caller's options `given` overriding them."""
    spec, trainer = root["spec"], root["spec"]["trainer"]
    for each in filter(None, (root, runtime)):
        manifest.check_header(each, [_VERSION])
    target = manifest.target_of(root, _read_spec(spec), given)
    manifest.note_host_names(root, _NODE)
    # A field that is missing reads as empty, which is what a stock runtime adds.
    defined = (runtime or spec["runtimeRef"])["spec"]
    framework = _framework_of(defined) if runtime else _stock_framework(spec, target)
    job = _trainers_job(defined) if runtime else defined["job"]
    if framework is None or job is None:
        return Group([], []), target
    template = _pod_template(job, spec)
    role = pod_role.role_of(_NODE, template, _NODE, target, given, needs_image=bool(runtime))
    if role.command[:2] == ["tune", "run"]:
        (trainer or spec).wrong(
            "runs torchtune, whose recipe and configuration only Kubeflow's controller adds. Give "
            "a command that starts the recipe with torchrun."
        )
    nodes = trainer["numNodes"] or defined["mlPolicy"]["numNodes"]
    if (count := nodes.setting(Whole)) is not None and not 0 < count <= MOST_REPLICAS:
        nodes.must_be(f"from 1 to {MOST_REPLICAS}")
    restarts = defined["template"]["spec"]["failurePolicy"]["maxRestarts"]
    restarts = restarts or job["template"]["spec"]["backoffLimit"]
    rules = {**({"restarts": restarts} if restarts else {}), **given}
    role = replace(role, replicas=1 if nodes.is_wrong else count or 1)
    draft = Draft(role, spec, None if "restart" in given else "on-failure")
    group = assemble([draft], spec, rules, target)
    stated = trainer["numProcPerNode"] or defined["mlPolicy"]["torch"]["numProcPerNode"]
    if framework == "torch":
        return manifest.with_processes(group, _processes(stated, template, group), target), target
    if stated:
        stated.note("has no effect, as under Kubeflow, since the runtime is not PyTorch's.")
    return group, target


def _read_spec(spec: FileField) -> dict[str, FileField]:
    """Check the job's own fields, and return those of its run policy."""
    stated = spec.table(_SPEC)
    spec["trainer"].table(_TRAINER)
    spec["runtimeRef"].table(["name", "kind", "apiGroup"])
    if spec["initializer"].value:
        spec["initializer"].wrong(
            "needs Kubeflow's initializer jobs, which Roving does not run. Fetch the data and the "
            "model before the run or in its command, and take this out."
        )
    for key in ("labels", "annotations"):
        if spec[key].value:
            spec[key].note(_NO_OBJECT)
    return {
        k: f for k, f in stated.items() if k in _RUN_POLICY and f and f.value != _OWN_CONTROLLER
    }


def _stock_framework(spec: FileField, target: Target) -> str | None:
    """Name the framework of a runtime that is not in the file, or say what is missing."""
    reference = spec["runtimeRef"]
    name, kind = reference["name"], reference["kind"].choice(RUNTIMES) or RUNTIMES[0]
    if not name.text():
        name.must_be("the name of the job's runtime, such as torch-distributed")
        return None
    advice = (
        f"Add a line `---` and the output of `kubectl get {kind.lower()} {name.text()} -o yaml`."
    )
    if kind != RUNTIMES[0] or name.text() not in _STOCK_RUNTIMES:
        name.wrong(
            f"is the {kind} {name.text()}, which is not in the file. It holds the rest of this "
            f"TrainJob: its pods, and how they meet. {advice}"
        )
        return None
    if target.takes_images and not (spec["trainer"]["image"] or target.default("image")):
        spec["trainer"]["image"].wrong(
            f"is missing, and so is the {kind} that would give it. {advice} Or give --image."
        )
        return None
    name.note(f"is not in the file, and is taken to be Kubeflow's own {name.text()}, unchanged.")
    return _STOCK_RUNTIMES[name.text()]


def _framework_of(defined: FileField) -> str | None:
    """Check a runtime's policies, and name its framework. It is "" if the runtime has none."""
    defined.table(["mlPolicy", "podGroupPolicy", "template"])
    if defined["podGroupPolicy"].value:
        defined["podGroupPolicy"].note(
            "is not honoured: each replica is a job of its own in the target's queue."
        )
    policies = defined["mlPolicy"].table(["numNodes", *_POLICIES])
    framework = next((key for key in _POLICIES if policies.get(key)), "")
    if framework not in ("torch", "jax", ""):
        policies[framework].wrong(
            "needs a launcher or a tracker that only Kubeflow sets up. Roving runs the TrainJobs "
            "of `torch` and `jax`, and those with no framework."
        )
        return None
    for key, field in defined["mlPolicy"]["torch"].table().items():
        if key != "numProcPerNode" and field:
            field.note("is not honoured: torchrun is told the group's one size and address.")
    return framework


def _trainers_job(defined: FileField) -> FileField | None:
    """Find the replicated job that trains. Any other is a mistake, since the job depends on it."""
    job_set = defined["template"]["spec"]
    jobs = job_set["replicatedJobs"].items()
    labels = (job["template"]["metadata"]["labels"][_STEP_LABEL].value for job in jobs)
    labelled = [job for job, label in zip(jobs, labels, strict=True) if label == "trainer"]
    if not (found := labelled or [job for job in jobs if job["name"].value == _NODE]):
        job_set["replicatedJobs"].wrong(f"has no job with the label {_STEP_LABEL}: trainer.")
        return None
    job = found[0]
    for other in (each for each in jobs if each != job):
        other.wrong(
            f"is the job {other['name'].text()}, but Roving runs only the trainer's. Do its work "
            "before the run, and take it out."
        )
    if job["replicas"].setting(Whole) not in (None, 1):
        job["replicas"].must_be("1", "Give the number of pods in numNodes.")
    for table, honoured in (
        (defined["template"]["metadata"], ("creationTimestamp",)),
        (job_set, ("replicatedJobs", "failurePolicy")),
        (job_set["failurePolicy"], ("maxRestarts",)),
        (job, ("name", "groupName", "replicas", "template")),
        (job["template"]["spec"], ("template", "backoffLimit")),
    ):
        for key, field in table.table().items():
            if key not in honoured and field.value:
                field.note(_NO_OBJECT)
    return job


def _pod_template(job: FileField, spec: FileField) -> FileField:
    """Lay the TrainJob's patches, and then its trainer, over the runtime's pod template."""
    template, trainer = job["template"]["spec"]["template"], spec["trainer"]
    for patch in _patches(spec, job["name"].text() or _NODE):
        template = overlay(template, patch)
    name = dataclasses.replace(trainer["name"], value=_NODE)
    own = {"name": name} | {key: trainer[key] for key in _OF_CONTAINER if trainer[key]}
    listed = template["spec"]["containers"]
    containers = {each["name"].text(): each for each in listed.items()}
    if job and _NODE not in containers:
        listed.wrong(f"has none named {_NODE!r}, which is the one that a TrainJob amends.")
    parts = (
        overlay(containers[_NODE], compose(trainer, own)).table() if _NODE in containers else own
    )
    if resources := trainer["resourcesPerNode"]:  # They take the place of the runtime's, whole.
        parts["resources"] = resources
    containers[_NODE] = compose(trainer, parts)
    pod = template["spec"].table() | {"containers": compose(listed, list(containers.values()))}
    return compose(template, template.table() | {"spec": compose(template["spec"], pod)})


def _patches(spec: FileField, job: str) -> Iterator[FileField]:
    """Yield the pod templates that amend a job's, in each of the forms that Trainer has had."""

    def is_meant(names: list[FileField]) -> bool:
        for name in (each for each in names if each.text() != job):
            name.must_be(f"{job}, the trainer's job")
        return any(name.text() == job for name in names)

    for key in ("podSpecOverrides", "podTemplateOverrides"):
        for patch in spec[key].items():
            parts = {name: field for name, field in patch.table().items() if name != "targetJobs"}
            if not patch["targetJobs"].items():
                patch["targetJobs"].must_be(f"a list such as [{{name: {job}}}]")
            if is_meant([each["name"] for each in patch["targetJobs"].items()]):
                amends = compose(patch, parts)
                yield compose(patch, {"spec": amends}) if key == "podSpecOverrides" else amends
    for patch in spec["runtimePatches"].items():
        pod_fields.conform(patch, _RUNTIME_PATCH)
        job_set = patch["trainingRuntimeSpec"]["template"]
        for each in job_set["spec"]["replicatedJobs"].items():
            if is_meant([each["name"]]):
                yield each["template"]["spec"]["template"]
            if each["template"]["metadata"].value:
                each["template"]["metadata"].note(_NO_OBJECT)
        if job_set["metadata"].value:
            job_set["metadata"].note(_NO_OBJECT)


def _processes(stated: FileField, template: FileField, group: Group) -> str:
    """Return torchrun's processes per node: by default one for each GPU, or else for each CPU."""
    count = manifest.processes_in(stated) or "auto"
    if count not in ("auto", "cpu") or not group.roles:
        return count
    (role,) = group.roles
    if count == "auto" and role.gpu:
        return str(math.ceil(role.gpu))
    (main,) = (c for c in template["spec"]["containers"].items() if c["name"].value == _NODE)
    return str(max(1, pod_role.whole_cpus(main) or math.ceil(role.cpu or 0)))
