"""Kubeflow's TFJob and PyTorchJob."""

import os
import re
from collections.abc import Mapping
from typing import Annotated, Any, NamedTuple

from msgspec.structs import replace

from roving._config import Rule
from roving._groups import fields, pod_fields
from roving._groups.fields import Field
from roving._groups.pods import role_of
from roving._groups.spec import CHIEFS, Group, Restart
from roving._groups.target import DEFAULT_RESTARTS, Draft, Target, Whole, assemble, replicas_of


class _Kind(NamedTuple):
    specs: str
    container: str
    roles: tuple[str, ...]
    restart: Restart
    own_keys: tuple[str, ...]


KINDS = {
    "TFJob": _Kind(
        "tfReplicaSpecs",
        "tensorflow",
        ("Chief", "Master", "Worker", "PS", "Evaluator"),
        "never",
        ("successPolicy", "enableDynamicWorker"),
    ),
    "PyTorchJob": _Kind(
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
    "minReplicas maxReplicas maxRestarts nProcPerNode rdzvPort rdzvConf standalone metrics",
)
_NOT_HONOURED = {
    "schedulingPolicy": "each replica is a job of its own in the target's queue",
    "managedBy": "Roving runs the replicas itself",
    "suspend": "the run starts at once",
    "enableDynamicWorker": "a group keeps its size",
    "elasticPolicy": "a group keeps the size that its replicas give it",
}
_LAST_APPLIED = "kubectl.kubernetes.io/last-applied-configuration"
_LONGEST_NAME = 63
_Positive = Annotated[int, Rule("a whole number above 0", above=0)]


def read_manifest(root: Field, given: Mapping[str, Field]) -> tuple[Group, Target]:
    kind, spec, target = KINDS[root["kind"].value], root["spec"], Target({}, given)
    fields.refuse_unfilled(root)
    root.table(["apiVersion", "kind", "metadata", "spec", "status"])
    if not root["apiVersion"].choice(_VERSIONS):
        root["apiVersion"].must_be(_VERSIONS[0])
    stated = spec.table([kind.specs, "runPolicy", *kind.own_keys, *_RUN_POLICY])
    # Before version 1.3 of Kubeflow, the run policy's fields were in the spec itself.
    stated = {k: f for k, f in (stated | spec["runPolicy"].table(_RUN_POLICY)).items() if f}
    options = _metadata(root["metadata"], target) | _run_policy(stated, target)
    target.options = options | ({"ship": False} if target.takes_images else {}) | target.options
    specs = spec[kind.specs]
    if not specs:
        specs.must_be(f"a table of roles, such as {kind.roles[0]} and Worker")
    drafts = [_draft(field, kind, target, given) for field in specs.table().values()]
    _note_host_names(root)
    rules = {"restarts": stated["backoffLimit"]} if "backoffLimit" in stated else {}
    group = assemble(drafts, specs, {**rules, **given}, target)
    if group.restarts and not (rules or "restarts" in given):
        spec["runPolicy"]["backoffLimit"].note(
            f"is not set. Kubeflow restarts without end, and Roving {DEFAULT_RESTARTS} times."
        )
    if "successPolicy" in kind.own_keys and "succeeds_with" not in given:
        group = _with_success_policy(group, spec["successPolicy"])
    if "nprocPerNode" in kind.own_keys:
        group = _with_processes(group, spec, target)
    return group, target


def _metadata(metadata: Field, target: Target) -> dict[str, Any]:
    tags = pod_fields.conform(metadata, pod_fields.METADATA)
    for key in ("labels", "annotations"):
        if tags.get(key, {}).keys() - {_LAST_APPLIED}:
            metadata[key].note(
                "is not honoured: no such object is made. Pods have their template's."
            )
    options = {}
    if field := metadata["name"] or metadata["generateName"]:
        name = _label(field, os.urandom(3).hex()[:5] * (field.key == "generateName"), "[a-z]")
        options["name"] = target.launcher.valid_name(name)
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


def _label(field: Field, ending: str, first: str) -> str:
    """Kubernetes' rule holds on every target, so that a laptop finds what a cluster would."""
    name = field.text()
    if len(name + ending) > _LONGEST_NAME or not re.fullmatch(
        f"(?={first})[a-z0-9-]*[a-z0-9]", name + ending
    ):
        words = "-".join(re.findall("[a-z0-9]+", name.lower()))
        words = (words if re.match(first, words) else f"job-{words}")[: _LONGEST_NAME - 6]
        start = ", with a letter first" * (first == "[a-z]")
        field.must_be(
            f"up to {_LONGEST_NAME} lower-case letters, digits and '-'{start}",
            f"Try {words.strip('-') + '-' * bool(ending)!r}.",
        )
    return name + ending


def _run_policy(stated: Mapping[str, Field], target: Target) -> dict[str, Any]:
    options = {}
    for key, field in stated.items():
        if shape := (_RUN_POLICY | {"elasticPolicy": _ELASTIC}).get(key):
            pod_fields.conform(field, shape)
        if key in _NOT_HONOURED and field.value:
            field.note(f"is not honoured: {_NOT_HONOURED[key]}.")
        elif key == "cleanPodPolicy" and field.choice(["All", "Running", "None"]) == "None":
            field.note("is not honoured: replicas that still run are ended with the group.")
        elif key == "backoffLimit":
            field.setting(Whole)
        elif key == "activeDeadlineSeconds":
            options["time"] = field.setting(_Positive)
        elif key == "ttlSecondsAfterFinished":
            seconds = field.setting(Whole) or 1
            if "ttl" in target.own_keys:
                options["ttl"] = seconds
            else:
                target.cannot_honour(field, "an ended run stays until `roving clean`")
    return options


def _draft(field: Field, kind: _Kind, target: Target, given: Mapping[str, Field]) -> Draft:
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


def _note_host_names(root: Field) -> None:
    host = rf"(?<![\w/.-]){re.escape(root['metadata']['name'].text())}-(master|chief|worker|ps)-\d+"
    for leaf in root["spec"].leaves():
        if found := re.search(host, str(leaf.value)):
            leaf.note(
                f"names {found[0]}, a host that only Kubeflow makes. Use $(MASTER_ADDR) and "
                "$(MASTER_PORT), or TF_CONFIG."
            )


def _with_success_policy(group: Group, policy: Field) -> Group:
    needs_all = policy.choice(["AllWorkers", ""])
    has_chief = any(role.name in CHIEFS for role in group.roles)
    if needs_all and has_chief:
        policy.note("has no effect, as under Kubeflow: a job with a chief succeeds with it.")
    return group if needs_all else replace(group, succeeds_with=group.succeeds_with[:1])


def _with_processes(group: Group, spec: Field, target: Target) -> Group:
    """Kubeflow's default, `auto`, is one for each GPU."""
    field = spec["nprocPerNode"] or spec["elasticPolicy"]["nProcPerNode"]
    if field and not re.fullmatch(r"auto|cpu|gpu|[1-9]\d*", field.text()):
        field.must_be("auto, cpu, gpu or a whole number above 0")
    key, roles = "PET_NPROC_PER_NODE", []
    for role in group.roles:
        count = field.text() or role.env.get(key) or role.gpu
        is_set = count and key not in target.given_variables
        roles.append(replace(role, env=role.env | {key: str(count)}) if is_set else role)
    return replace(group, roles=roles)
