"""Read Kubeflow's TFJob and PyTorchJob manifests as groups, for any target.

Each replica spec becomes a role, whose command, variables and resources come from the main
container of its pod template. On Kubernetes the rest of the template is laid over Roving's own pod.
Whatever the target cannot honour gets a notice.
"""

import math
import os
import re
from collections.abc import Mapping
from typing import Annotated, Any, NamedTuple

from msgspec.structs import replace

from roving._config import Rule
from roving._config.resources import Resources
from roving._groups import fields, pod_fields
from roving._groups.fields import FileField, nearest
from roving._groups.roles_file import check_program, command_of
from roving._groups.spec import CHIEFS, Group, Restart, Role
from roving._groups.target import (
    DEFAULT_RESTARTS,
    SET_BY_ROVING,
    Draft,
    Target,
    Whole,
    assemble,
    replicas_of,
)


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
_AboveZero = Annotated[int, Rule("a whole number above 0", above=0)]


_ROLE_KEYS = "name", "image", "command", "args", "workingDir", "env"
_REFERENCE = r"\$\$|\$\(([^()]*)\)"
_KUBEFLOW_PORTS = "tfjob-port", "pytorchjob-port"
_EMPTY: tuple[object, ...] = None, {}, []
_NO_PODS = "it has no pods"
_INSTEAD = {
    "volumeMounts": "it has no pods. To mount a folder in an image, give -v FOLDER:PATH",
    "envFrom": "it has no pods. Give the variables with -e or --secret",
    "initContainers": "it has no pods. Do their work before the run",
}
_GPU = "nvidia.com/gpu"
_QUANTITY_EXAMPLES = {"cpu": "2 or 500m", "memory": "4Gi or 512Mi", _GPU: "1"}
_UNITS: dict[str, float] = {
    **{unit: 1000.0**power for power, unit in enumerate(["n", "u", "m", "", *"kMGTPE"], -3)},
    **{f"{unit}i": 1024.0**power for power, unit in enumerate("KMGTPE", 1)},
}
_QUANTITY = rf"\+?((?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)({'|'.join(_UNITS)})"
_MOST_OF_EACH = {"cpu": 1e6, "memory": 2.0**49, _GPU: 1e6}

_Amounts = dict[str, float]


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


def _metadata(metadata: FileField, target: Target) -> dict[str, Any]:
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


def _run_policy(stated: Mapping[str, FileField], target: Target) -> dict[str, Any]:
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
    role = _role_of(name, field["template"], kind.container, target, given)
    return Draft(replace(role, replicas=replicas_of(field)), field, restart)


def _note_host_names(root: FileField) -> None:
    host = rf"(?<![\w/.-]){re.escape(root['metadata']['name'].text())}-(master|chief|worker|ps)-\d+"
    for leaf in root["spec"].leaves():
        if found := re.search(host, str(leaf.value)):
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


def _with_processes(group: Group, spec: FileField, target: Target) -> Group:
    """Set torchrun's processes per node. Kubeflow's default, `auto`, is one for each GPU."""
    field = spec["nprocPerNode"] or spec["elasticPolicy"]["nProcPerNode"]
    if field and not re.fullmatch(r"auto|cpu|gpu|[1-9]\d*", field.text()):
        field.must_be("auto, cpu, gpu or a whole number above 0")
    key, roles = "PET_NPROC_PER_NODE", []
    for role in group.roles:
        count = field.text() or role.env.get(key) or role.gpu
        is_set = count and key not in target.given_variables
        roles.append(replace(role, env=role.env | {key: str(count)}) if is_set else role)
    return replace(group, roles=roles)


# A role's pod template.


def _role_of(
    name: str,
    template: FileField,
    container_name: str,
    target: Target,
    given: Mapping[str, FileField],
) -> Role:
    """Make the role that one pod template describes."""
    whole = pod_fields.conform(template, pod_fields.TEMPLATE)
    pod = template["spec"]
    if (container := _main_container(pod["containers"], container_name)) is None:
        return Role(name, [])
    _check_mounts(pod)
    image = _image(container["image"], target)
    variables, templates, deferred = _variables(container["env"], target)
    needs = _resources_of(container["resources"], target)
    for port in container["ports"].items():
        if port["name"].value in _KUBEFLOW_PORTS:
            port.note("is not honoured: each replica is given a free port.")
        elif not target.has_pods:
            target.cannot_honour(port, _NO_PODS)
    if not target.has_pods:
        _note_unused_pod_fields(template, container, target)
    return Role(
        name,
        _command(container, image, variables, target, given),
        cpu=needs.cpu,
        gpu=needs.gpu,
        memory=needs.memory,
        env=variables,
        image=image,
        workdir=_workdir(container["workingDir"], target),
        expands=True,
        templates=templates,
        settings=_pod_settings(whole, container, deferred, target) if target.has_pods else {},
    )


def _main_container(listed: FileField, name: str) -> FileField | None:
    containers = listed.items()
    for container in containers:
        for key in ("name", "image"):
            if isinstance(container.value, Mapping) and not container[key].text():
                container[key].must_be(f"the container's {key}")
    named = [container for container in containers if container["name"].value == name]
    if named or len(containers) == 1:
        main = (named or containers)[0]
        if isinstance(main.value, Mapping):
            return main
        main.must_be("a container")
    elif containers:
        listed.wrong(f"has none named {name!r}. Give that name to the one that trains.")
    else:
        listed.must_be(f"a list with a container named {name!r}")
    return None


def _check_mounts(pod: FileField) -> None:
    volumes = [volume["name"].text() for volume in pod["volumes"].items()]
    for container in (*pod["containers"].items(), *pod["initContainers"].items()):
        for mount in container["volumeMounts"].items():
            if (name := mount["name"].text()) not in volumes:
                advice = nearest(name, volumes) if any(volumes) else ""
                mount["name"].must_be("the name of one of the pod's volumes", advice)


def _image(field: FileField, target: Target) -> str:
    if field and not re.fullmatch(r"[\w.:-]+(/[a-z0-9._-]+)*(:[\w.-]+)?(@\w+:\w+)?", field.text()):
        field.must_be("an image's name, such as registry.example.com/team/app:1.0")
    if not target.takes_images:
        target.cannot_honour(field, target.drivers.refuses["image"])
        return ""
    # Every container has an image, so one that is given could never be a mere default.
    return target.default("image") or target.backend.registry_scheme + field.text()


def _variables(
    listed: FileField, target: Target
) -> tuple[dict[str, str], dict[str, str], list[dict[str, Any]]]:
    """Split a container's variables by when their values are known.

    Returns those known now, those known at a replica's start, and those that only the cluster
    knows.
    """
    known: dict[str, str] = {}
    templates: dict[str, str] = {}
    deferred: dict[str, dict[str, Any]] = {}
    given = dict(item.split("=", 1) for item in target.given.get("env", ()) if "=" in item)
    for item in listed.items():
        name, source = item["name"].text(), item["valueFrom"]
        value = _expanded(item["value"].text(), known)
        if not re.fullmatch(r"[^=\s]+", name):
            item["name"].must_be("a variable's name")
        elif value and source:
            item.wrong("has both value and valueFrom. Keep one.")
        elif not target.may_set(name, item) or name in target.given_variables:
            known |= {name: given[name]} if name in given else {}
        elif _names_in(value) & {*SET_BY_ROVING, *templates}:
            templates[name] = value
            known.pop(name, None)
        elif not (source or any(f"$({other})" in value for other in deferred)):
            known[name] = value.replace("$$", "$")
        elif target.has_pods:
            whole = pod_fields.conform(item, pod_fields.VARIABLE)
            deferred[name] = whole if source else {"name": name, "value": value}
        else:
            flag = f"--secret {name}" if source["secretKeyRef"] else f"-e {name}=VALUE"
            target.cannot_honour(source, f"{_NO_PODS}. Give {flag}")
    return known, templates, list(deferred.values())


def _names_in(text: str) -> set[str]:
    return set(re.findall(_REFERENCE, text))


def _expanded(text: str, variables: Mapping[str, str]) -> str:
    """Expand `$(NAME)` as Kubernetes does, but leave `$$` and unknown names for the replica."""

    def value_of(found: re.Match[str]) -> str:
        return _literal(variables[found[1]]) if found[1] in variables else found[0]

    return re.sub(_REFERENCE, value_of, text)


def _command(
    container: FileField,
    image: str,
    variables: Mapping[str, str],
    target: Target,
    given: Mapping[str, FileField],
) -> list[str]:
    command, arguments = (
        [_expanded(word.text(), variables) for word in container[key].items()]
        for key in ("command", "args")
    )
    check_program(container["command"], command)
    if command or container["command"].is_wrong:
        return command + arguments
    if "command" in given:
        target.default("command")
        return [*map(_literal, command_of(given["command"])), *arguments]
    if target.takes_images and container["image"].is_wrong:
        return []
    program, default, _ = target.entrypoint_of(image, container, bool(arguments))
    return [*map(_literal, program), *(arguments or map(_literal, default))]


def _literal(word: str) -> str:
    return word.replace("$", "$$")


def _workdir(field: FileField, target: Target) -> str:
    folder = field.text()
    is_here = target.backend.storage.is_shared and os.path.isdir(folder)
    if target.takes_images or is_here or not folder.startswith("/"):
        return folder
    target.cannot_honour(field, "it is a folder of the image. The working folder is used")
    return ""


def _note_unused_pod_fields(template: FileField, main: FileField, target: Target) -> None:
    def rest(table: FileField, *honoured: str) -> list[FileField]:
        return [
            f for key, f in table.table().items() if key not in honoured and f.value not in _EMPTY
        ]

    pod = template["spec"]
    for field in (
        *rest(template["metadata"]),
        *rest(pod, "containers", "restartPolicy"),
        *rest(main, *_ROLE_KEYS, "resources", "ports"),
    ):
        target.cannot_honour(field, _INSTEAD.get(field.key, _NO_PODS))
    for container in pod["containers"].items():
        if container != main:
            target.cannot_honour(container, f"only the container {main['name'].text()} runs")


def _pod_settings(
    whole: dict[str, Any], main: FileField, env: list[Any], target: Target
) -> dict[str, Any]:
    """Return, as settings for Roving's own pod, all of a template that the role does not hold."""
    pod = {key: value for key, value in whole["spec"].items() if key != "restartPolicy"}
    theirs = pod["containers"].pop(int(main.key))
    own = {key: value for key, value in theirs.items() if key not in _ROLE_KEYS}
    pod["containers"].insert(0, own | ({"env": env} if env else {}))
    if "serviceAccount" in pod:  # This older key would lose to Roving's use of the newer one.
        pod.setdefault("serviceAccountName", pod.pop("serviceAccount"))
    keeps_user = bool(target.own_setting("user"))
    beneath = _as_under_kubeflow(pod, keeps_user), target.own_setting("pod_template")
    metadata = {
        k: v for k, v in whole.get("metadata", {}).items() if k in ("labels", "annotations")
    }
    template = pod_fields.layered(main, *beneath, {"metadata": metadata, "spec": pod})
    # For root, Roving sets no HOME, and asks nothing of the user.
    return {"pod_template": template} | ({} if keeps_user else {"user": "0"})


def _as_under_kubeflow(pod: dict[str, Any], keeps_user: bool) -> dict[str, Any]:
    """Return a template that removes what Roving adds to a pod and an image may not expect."""
    container: dict[str, Any] = {}
    spec: dict[str, Any] = {"containers": [container]}
    if "memory" in pod["containers"][0].get("resources", {}).get("requests", {}):
        container["resources"] = {"limits": {"memory": None}}
    if "serviceAccountName" in pod:
        spec["automountServiceAccountToken"] = None
    if not keeps_user:
        spec["securityContext"] = dict.fromkeys(("runAsUser", "runAsGroup", "seccompProfile"))
        container["securityContext"] = dict.fromkeys(("allowPrivilegeEscalation", "capabilities"))
    return {"spec": spec}


# A container's requests and limits.


def _resources_of(resources: FileField, target: Target) -> Resources:
    requests = _amounts(resources["requests"], target)
    limits = _amounts(resources["limits"], target)
    for key in requests.keys() & limits.keys():
        if requests[key] > limits[key]:
            resources["requests"][key].must_be(
                f"at most its limit, {resources['limits'][key].text()}"
            )
    if resources["claims"] and not target.has_pods:
        target.cannot_honour(resources["claims"], "it has no pods")
    amounts = _one_amount_each(requests, limits, resources, target)
    cpu, gpu, memory = (amounts.get(key) for key in ("cpu", _GPU, "memory"))
    return Resources(
        round(cpu, 6) if cpu else None,
        None if gpu is None else int(gpu),
        math.ceil(memory / 2**20) if memory else None,
    )


def _one_amount_each(
    requests: _Amounts, limits: _Amounts, resources: FileField, target: Target
) -> _Amounts:
    """Choose between request and limit, since a role has one number to reserve or to enforce."""
    amounts, asked = limits | requests, resources["requests"]
    if target.has_pods:
        return amounts
    enforced = []
    if target.reserves_for_images:
        enforced = ["memory"]
    elif target.takes_images:
        enforced = ["cpu", "memory"]
    for key in ("cpu", "memory"):
        if key in limits and key in enforced:
            amounts[key] = limits[key]
        elif key in limits and not (target.reserves_for_images and amounts[key] == limits[key]):
            target.cannot_honour(resources["limits"][key], "nothing holds a replica to it")
        elif key in requests and key in enforced and target.reserves_for_images:
            asked[key].note(f"is a limit too on {target.name}. To allow more, add a limit.")
        elif key in requests and key in enforced:
            target.cannot_honour(asked[key], "it reserves nothing, and a request is no limit")
            del amounts[key]
    return amounts


def _amounts(table: FileField, target: Target) -> _Amounts:
    amounts = {}
    for key, field in table.table().items():
        if key in _QUANTITY_EXAMPLES:
            if (amount := _amount(key, field)) is not None:
                amounts[key] = amount
        elif not re.fullmatch(r".+/.+|ephemeral-storage|hugepages-.+", key):
            advice = nearest(
                _GPU if "gpu" in key.lower() else key, [*_QUANTITY_EXAMPLES, "ephemeral-storage"]
            )
            field.wrong(f"is not a known resource. {advice}")
        elif _amount(key, field) is not None and not target.has_pods:
            target.cannot_honour(field, f"it knows only cpu, memory and {_GPU}")
    return amounts


def _amount(key: str, field: FileField) -> float | None:
    found = re.fullmatch(_QUANTITY, field.text().strip())
    amount = float(found[1]) * _UNITS[found[2]] if found else math.inf
    if amount >= _MOST_OF_EACH.get(key, math.inf) or (key == _GPU and amount % 1):
        field.must_be(f"a quantity such as {_QUANTITY_EXAMPLES.get(key, '1 or 10Gi')}")
    elif found and key == "memory" and 0 < amount < 2**20:
        field.must_be("more than a few bytes", f"Did you mean {found[1]}Mi?")
    else:
        return amount
    return None
