"""Read Kubeflow's TFJob and PyTorchJob manifests as groups, for any target.

Each replica spec becomes a role. A PyTorchJob's roles also get the variables that Kubeflow's
training operator sets for torchrun. Whatever the target cannot honour gets a notice.
"""

import re
from collections.abc import Mapping
from typing import NamedTuple

from msgspec.structs import replace

from roving._config.schema import Switch
from roving._groups import manifest, pod_fields
from roving._groups.fields import FileField
from roving._groups.manifest import (
    RUN_POLICY,
    AboveZero,
    note_host_names,
    processes_in,
    with_processes,
)
from roving._groups.pod_role import literal, role_of
from roving._groups.spec import CHIEFS, Group, Restart
from roving._groups.target import DEFAULT_RESTARTS, Draft, Target, Whole, assemble, replicas_of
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
_ELASTIC = pod_fields.shape(
    "rdzvBackend rdzvHost rdzvId",
    "minReplicas maxReplicas maxRestarts nProcPerNode rdzvPort standalone metrics",
    rdzvConf=[pod_fields.shape("key value")],
)
_OPERATORS_PORT = 23456


def read_manifest(root: FileField, given: Mapping[str, FileField]) -> tuple[Group, Target]:
    """Read a manifest, with the caller's options `given` overriding it."""
    kind, spec = KINDS[root["kind"].value], root["spec"]
    manifest.check_header(root, _VERSIONS)
    stated = spec.table([kind.specs, "runPolicy", *kind.own_keys, *RUN_POLICY])
    # Before version 1.3 of Kubeflow, the run policy's fields were in the spec itself.
    stated = {k: f for k, f in (stated | spec["runPolicy"].table(RUN_POLICY)).items() if f}
    target = manifest.target_of(root, stated, given)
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


def _with_success_policy(group: Group, policy: FileField) -> Group:
    needs_all = policy.choice(["AllWorkers", ""])
    has_chief = any(role.name in CHIEFS for role in group.roles)
    if needs_all and has_chief:
        policy.note("has no effect, as under Kubeflow: a job with a chief succeeds with it.")
    return group if needs_all else replace(group, succeeds_with=group.succeeds_with[:1])


# What the operator tells torchrun.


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
    low, high = fewest.setting(AboveZero), most.setting(AboveZero)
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
    host, port = policy["rdzvHost"].text(), policy["rdzvPort"].setting(AboveZero)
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
