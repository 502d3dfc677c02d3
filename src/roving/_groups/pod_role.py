"""Make a role of a Kubernetes pod template, for any target.

The role's command, variables and resources come from the template's main container. On Kubernetes
the rest of the template is laid over Roving's own pod. Whatever the target cannot honour gets a
notice.
"""

import math
import os
import re
from collections.abc import Mapping
from string import ascii_letters
from typing import Any

from roving._config.resources import Resources, quantity
from roving._groups import pod_fields
from roving._groups.fields import FileField, nearest
from roving._groups.roles_file import check_program, command_of
from roving._groups.spec import Role
from roving._groups.target import SET_BY_ROVING, Target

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
_MOST_OF_EACH = {"cpu": 1e6, "memory": 2.0**49, _GPU: 1e6}

_Amounts = dict[str, float]


def role_of(
    name: str,
    template: FileField,
    container_name: str,
    target: Target,
    given: Mapping[str, FileField],
    needs_image: bool = True,
) -> Role:
    """Make the role that one pod template describes."""
    whole = pod_fields.conform(template, pod_fields.TEMPLATE)
    pod = template["spec"]
    if (container := _main_container(pod["containers"], container_name, needs_image)) is None:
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


def _main_container(listed: FileField, name: str, needs_image: bool) -> FileField | None:
    """Find the container that trains: the one of this name, or the only one."""
    containers = listed.items()
    for container in containers:
        for key in ("name", "image") if needs_image else ("name",):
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
        if field:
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
        return literal(variables[found[1]]) if found[1] in variables else found[0]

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
        return [*map(literal, command_of(given["command"])), *arguments]
    if target.takes_images and container["image"].is_wrong:
        return []
    program, default, _ = target.entrypoint_of(image, container, bool(arguments))
    return [*map(literal, program), *(arguments or map(literal, default))]


def literal(word: str) -> str:
    """Escape a text in which `$(NAME)` is to stand for no variable."""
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
    names = [container.get("name") for container in pod["containers"]]
    name = main["name"].text()
    theirs = pod["containers"].pop(names.index(name) if name in names else 0)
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


def whole_cpus(container: FileField) -> int:
    """Return the CPUs that a container requests, or else its limit, rounded up. It may be 0."""
    stated = container["resources"]["requests"]["cpu"] or container["resources"]["limits"]["cpu"]
    return math.ceil(_amount("cpu", stated) or 0) if stated else 0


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
    amount = quantity(text := field.text().strip())
    if amount is None or amount >= _MOST_OF_EACH.get(key, math.inf) or (key == _GPU and amount % 1):
        field.must_be(f"a quantity such as {_QUANTITY_EXAMPLES.get(key, '1 or 10Gi')}")
    elif key == "memory" and 0 < amount < 2**20:
        field.must_be("more than a few bytes", f"Did you mean {text.rstrip(ascii_letters)}Mi?")
    else:
        return amount
    return None
