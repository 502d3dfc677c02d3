"""Read Kubeflow's TFJob and PyTorchJob manifests as groups, for any target.

Each replica spec becomes a role. A PyTorchJob's roles also get the variables that Kubeflow's
training operator sets for torchrun. Whatever the target cannot honour gets a notice.
"""

import os
import re
from collections.abc import Mapping
from typing import Annotated, Any, NamedTuple

from msgspec.structs import replace

from roving._config import Rule
from roving._config.schema import Switch
from roving._groups import fields, pod_fields
from roving._groups.fields import FileField
from roving._groups.pod_role import literal, role_of
from roving._groups.spec import CHIEFS, Group, Restart
from roving._groups.target import (
    DEFAULT_RESTARTS,
    Draft,
    Target,
    Whole,
    assemble,
    replicas_of,
)
from roving._variables import IS_LEADER


class _JobKind(NamedTuple):
    """What differs between a TFJob and a PyTorchJob."""

    specs: str
    container: str
    roles: tuple[str, ...]
    restart: Restart
    own_keys: tuple[str, ...]


KINDS = {
    "TFJob": _JobKind(
        "tfReplicaSpecs",
        "tensorflow",
        ("Chief", "Master", "Worker", "PS", "Evaluator"),
        "never",
        ("successPolicy", "enableDynamicWorker"),
    ),
    "PyTorchJob": _JobKind(
        "pytorchReplicaSpecs",
        "pytorch",
        ("Master", "Worker"),
        "on-failure",
        ("nprocPerNode", "elasticPolicy"),
    ),
}
_VERSIONS = [f"kubeflow.org/{version}" for version in ("v1", "v1beta2", "v1beta1", "v1alpha2")]
_RESTARTS: dict[str, Restart] = {
    "Never": "never",
    "OnFailure": "on-failure",
    "Always": "on-failure",
    "ExitCode": "if-killed",
}
_RUN_POLICY = pod_fields.shape(
    "cleanPodPolicy managedBy",
    "backoffLimit activeDeadlineSeconds ttlSecondsAfterFinished suspend",
    schedulingPolicy=pod_fields.shape(
        "queue priorityClass", "minAvailable minResources scheduleTimeoutSeconds"
    ),
)
_ELASTIC = pod_fields.shape(
    "rdzvBackend rdzvHost rdzvId",
    "minReplicas maxReplicas maxRestarts nProcPerNode rdzvPort standalone metrics",
    rdzvConf=[pod_fields.shape("key value")],
)
_NOT_HONOURED = {
    "schedulingPolicy": "each replica is a job of its own in the target's queue",
    "managedBy": "Roving runs the replicas itself",
    "suspend": "the run starts at once",
    "enableDynamicWorker": "a group keeps its size",
}
_LAST_APPLIED = "kubectl.kubernetes.io/last-applied-configuration"
_LONGEST_NAME = 63
_PROCESSES = "PET_NPROC_PER_NODE"
_OPERATORS_PORT = 23456
_AboveZero = Annotated[int, Rule("a whole number above 0", above=0)]


def read_manifest(root: FileField, given: Mapping[str, FileField]) -> tuple[Group, Target]:
    """Read a manifest, with the caller's options `given` overriding it."""
    kind, spec, target = KINDS[root["kind"].value], root["spec"], Target({}, given)
    fields.refuse_unfilled(root)
    root.table(["apiVersion", "kind", "metadata", "spec", "status"])
    if not root["apiVersion"].choice(_VERSIONS):
        root["apiVersion"].must_be(_VERSIONS[0])
    stated = spec.table([kind.specs, "runPolicy", *kind.own_keys, *_RUN_POLICY])
    # Before version 1.3 of Kubeflow, the run policy's fields were in the spec itself.
    stated = {k: f for k, f in (stated | spec["runPolicy"].table(_RUN_POLICY)).items() if f}
    options = options_of_metadata(root["metadata"], target) | options_of_policy(stated, target)
    target.options = options | ({"ship": False} if target.takes_images else {}) | target.options
    specs = spec[kind.specs]
    if not specs:
        specs.must_be(f"a table of roles, such as {kind.roles[0]} and Worker")
    drafts = [_draft(field, kind, target, given) for field in specs.table().values()]
    note_host_names(root, "(master|chief|worker|ps)")
    rules = {"restarts": stated["backoffLimit"]} if "backoffLimit" in stated else {}
    group = assemble(drafts, specs, {**rules, **given}, target)
    if group.restarts and not (rules or "restarts" in given):
        spec["runPolicy"]["backoffLimit"].note(
            f"is not set. Kubeflow restarts without end, and Roving {DEFAULT_RESTARTS} times."
        )
    if "successPolicy" in kind.own_keys and "succeeds_with" not in given:
        group = _with_success_policy(group, spec["successPolicy"])
    if "nprocPerNode" in kind.own_keys:
        group = _for_torchrun(group, root, target)
    return group, target


def options_of_metadata(metadata: FileField, target: Target) -> dict[str, Any]:
    """Return the launch options that a job's name and namespace give."""
    tags = pod_fields.conform(metadata, pod_fields.METADATA)
    for key in ("labels", "annotations"):
        if tags.get(key, {}).keys() - {_LAST_APPLIED}:
            metadata[key].note(
                "is not honoured: no such object is made. Pods have their template's."
            )
    options = {}
    if field := metadata["name"] or metadata["generateName"]:
        suffix = os.urandom(3).hex()[:5] if field.key == "generateName" else ""
        name = _label(field, suffix, "[a-z]")
        options["name"] = target.drivers.valid_name(name)
        if options["name"] != name and "name" not in target.given:
            field.note(f"is too long for {target.name}, so the run is {options['name']}.")
    elif "name" not in target.given:
        metadata["name"].must_be("the job's name")
    if (field := metadata["namespace"]).text():
        namespace = _label(field, "", "[a-z0-9]")
        if "namespace" in target.own_keys:
            options["namespace"] = namespace
        else:
            target.cannot_honour(field, "it has no namespaces")
    return options


def _label(field: FileField, ending: str, first: str) -> str:
    """Return a name, checked by Kubernetes' rule on every target so that a laptop can test it."""
    name = field.text()
    if len(name + ending) > _LONGEST_NAME or not re.fullmatch(
        f"(?={first})[a-z0-9-]*[a-z0-9]", name + ending
    ):
        words = "-".join(re.findall("[a-z0-9]+", name.lower()))
        words = (words if re.match(first, words) else f"job-{words}")[: _LONGEST_NAME - 6]
        start = ", with a letter first" if first == "[a-z]" else ""
        suggestion = words.strip("-") + ("-" if ending else "")
        field.must_be(
            f"up to {_LONGEST_NAME} lower-case letters, digits and '-'{start}",
            f"Try {suggestion!r}.",
        )
    return name + ending


def options_of_policy(stated: Mapping[str, FileField], target: Target) -> dict[str, Any]:
    """Return the launch options that the fields of a run policy give. Other fields are passed."""
    options = {}
    for key, field in stated.items():
        if shape := _RUN_POLICY.get(key):
            pod_fields.conform(field, shape)
        if key in _NOT_HONOURED and field.value:
            field.note(f"is not honoured: {_NOT_HONOURED[key]}.")
        elif key == "cleanPodPolicy" and field.choice(["All", "Running", "None"]) == "None":
            field.note("is not honoured: replicas that still run are ended with the group.")
        elif key == "backoffLimit":
            field.setting(Whole)
        elif key == "activeDeadlineSeconds":
            options["time"] = field.setting(_AboveZero)
        elif key == "ttlSecondsAfterFinished":
            seconds = field.setting(Whole) or 1
            if "ttl" in target.own_keys:
                options["ttl"] = seconds
            else:
                target.cannot_honour(field, "an ended run stays until `roving clean`")
    return options


def _draft(
    field: FileField, kind: _JobKind, target: Target, given: Mapping[str, FileField]
) -> Draft:
    name = field.key.lower()
    if name not in map(str.lower, kind.roles):
        field.is_not_among(kind.roles, "role")
    field.table(["replicas", "restartPolicy", "template"])
    policy, of_pod = field["restartPolicy"], field["template"]["spec"]["restartPolicy"]
    restart = _RESTARTS.get(policy.choice([*_RESTARTS, ""]))
    if policy.value == "Always":
        policy.note("is honoured only after a failure: a replica that succeeds has ended.")
    if not (restart or given.keys() & {"restart", "restarts"}):
        restart = kind.restart
    if of_pod and _RESTARTS.get(of_pod.choice(_RESTARTS)) != restart:
        of_pod.note("has no effect, as under Kubeflow. Put it beside `replicas`.")
    role = role_of(name, field["template"], kind.container, target, given)
    return Draft(replace(role, replicas=replicas_of(field)), field, restart)


def note_host_names(root: FileField, roles: str) -> None:
    """Note each text that names a replica's host. `roles` is a pattern for the roles' names."""
    host = rf"(?<![\w/.-]){re.escape(root['metadata']['name'].text())}-{roles}-\d+"
    for leaf in root["spec"].leaves():
        if leaf.key != "rdzvHost" and (found := re.search(host, str(leaf.value))):
            leaf.note(
                f"names {found[0]}, a host that only Kubeflow makes. Use $(MASTER_ADDR) and "
                "$(MASTER_PORT), or TF_CONFIG."
            )


def _with_success_policy(group: Group, policy: FileField) -> Group:
    needs_all = policy.choice(["AllWorkers", ""])
    has_chief = any(role.name in CHIEFS for role in group.roles)
    if needs_all and has_chief:
        policy.note("has no effect, as under Kubeflow: a job with a chief succeeds with it.")
    return group if needs_all else replace(group, succeeds_with=group.succeeds_with[:1])


# What the operator tells torchrun.


def with_processes(group: Group, count: str, target: Target) -> Group:
    """Set torchrun's processes per node, unless the launch options do."""
    if not count or _PROCESSES in target.given_variables:
        return group
    return replace(group, roles=[replace(r, env=r.env | {_PROCESSES: count}) for r in group.roles])


def processes_in(field: FileField) -> str:
    if field and not re.fullmatch(r"auto|cpu|gpu|[1-9]\d*", field.text()):
        field.must_be("auto, cpu, gpu or a whole number above 0")
        return ""
    return field.text()


def _for_torchrun(group: Group, root: FileField, target: Target) -> Group:
    stated, policy = root["spec"]["nprocPerNode"], root["spec"]["elasticPolicy"]
    size, count = sum(role.replicas for role in group.roles), processes_in(stated)
    variables = {}
    # The operator sets WORLD_SIZE only if there is a master, and counts processes in it.
    if count.isdecimal() and any(role.name in CHIEFS for role in group.roles):
        variables["WORLD_SIZE"] = str(size * int(count))
    if policy:
        pod_fields.conform(policy, _ELASTIC)
        count = processes_in(policy["nProcPerNode"]) or count
        variables["PET_NNODES"] = _range_of_nodes(policy, size)
        variables |= _elastic_rendezvous(policy, root["metadata"]["name"].text())
    variables = {key: text for key, text in variables.items() if key not in target.given_variables}
    roles = [replace(role, templates=variables | role.templates) for role in group.roles]
    return with_processes(replace(group, roles=roles), count, target)


def _range_of_nodes(policy: FileField, size: int) -> str:
    fewest, most = policy["minReplicas"], policy["maxReplicas"]
    low, high = fewest.setting(_AboveZero), most.setting(_AboveZero)
    low, high = low or high or size, high or low or size
    if low > high:
        fewest.must_be(f"at most maxReplicas, {high}")
    elif low > size > 0:
        (fewest or most).wrong(
            f"makes torchrun wait for {low} replicas, but the job has {size}. Add replicas, or "
            "lower minReplicas."
        )
    elif low > 1 and policy["standalone"].setting(Switch):
        policy["standalone"].wrong(f"keeps each replica apart, but torchrun waits for {low}.")
    elif size > high:
        (most or fewest).note(f"lets only {high} of the {size} replicas work.")
    elif low < high:
        most.note(f"is given to torchrun, but the group keeps its size, which is {size}.")
    if policy["metrics"].value:
        policy["metrics"].note("is not honoured: a group keeps its size.")
    return f"{low}:{high}"


def _elastic_rendezvous(policy: FileField, job: str) -> dict[str, str]:
    """Return the templates of the variables by which torchrun's agents find each other."""
    backend = policy["rdzvBackend"].choice(["c10d", "etcd", "etcd-v2", ""]) or "c10d"
    host, port = policy["rdzvHost"].text(), policy["rdzvPort"].setting(_AboveZero)
    is_standalone, restarts = policy["standalone"].setting(Switch), policy["maxRestarts"]
    settings = {each["key"].text(): each["value"].text() for each in policy["rdzvConf"].items()}
    values = {"PET_RDZV_BACKEND": backend, "PET_RDZV_ID": policy["rdzvId"].text()}
    values["PET_MAX_RESTARTS"] = str(restarts.setting(Whole)) if restarts else ""
    values["PET_STANDALONE"] = "1" if is_standalone else ""
    values = {key: literal(text) for key, text in values.items()}
    settings = {literal(key): literal(text) for key, text in settings.items()}
    if host and not re.fullmatch(rf"{re.escape(job)}-(master|worker)-\d+(\..*)?", host):
        values["PET_RDZV_ENDPOINT"] = f"{literal(host)}:{port or _OPERATORS_PORT}"
    elif backend != "c10d":
        policy["rdzvHost"].must_be(f"the host of a server for {backend}", "Or use c10d.")
    else:
        values["PET_RDZV_ENDPOINT"] = "$(MASTER_ADDR):$(MASTER_PORT)"
        if not is_standalone:  # torchrun would guess by the host's name, which may lead elsewhere.
            settings["is_host"] = f"$({IS_LEADER})"
        if port:
            policy["rdzvPort"].note("is not honoured: the first replica is given a free port.")
    values["PET_RDZV_CONF"] = ",".join(f"{key}={text}" for key, text in settings.items())
    return {key: text for key, text in values.items() if text}
