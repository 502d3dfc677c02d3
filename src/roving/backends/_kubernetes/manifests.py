"""Every object that Roving creates on Kubernetes. Nothing here talks to the cluster."""

import base64
import copy
import hashlib
import math
import os
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from roving._config import read_text
from roving._errors import UsageError
from roving._runner.bootstrap import INDEX_VARIABLE
from roving._runner.job_runner import SECONDS_TO_STOP
from roving._variables import HOST
from roving.backends import DriverSpec, JobSpec, Resources, Settings, Volume
from roving.backends import _containers as containers
from roving.backends import _remote_commands as remote_commands
from roving.backends._kubernetes.api import Object
from roving.backends._kubernetes.states import CONTAINER, HOLDER, INSTALLER

_APPENDED = {"tolerations", "envFrom", "hostAliases"}


ROLE, JOB, OWNER, RUN, ANNOTATION = (
    f"roving/{key}" for key in ("role", "job", "owner", "run", "note")
)
INDEX = "batch.kubernetes.io/job-completion-index"
POD_NAME, POD_UID, POD_IP = "ROVING_POD_NAME", "ROVING_POD_UID", "ROVING_POD_IP"
POD_PACKAGES = "ROVING_POD_PACKAGES"
"""Names the Secrets from which a driver's pod installed its packages. Its workers use them too."""

SHARED_PREFIX = "roving-code-"
"""Begins the name of a Secret or a claim that every run with the same code owns."""
Inbox = dict[str, dict[str, bytes]]
"""A driver's files, by the name of their Secret."""
OWN_FILES = "/roving-files"
"""Where a driver that has no volume keeps its files."""
SHARED_CODE = "/roving-code"
"""Where it mounts the claim that has its code, if that is too large for Secrets."""

# Without a request, the scheduler sees no reason to use a second node.
_LEAST_CPU = 0.1
# Long enough for the driver to read the log of a job that failed.
_WORKERS_TTL = 20
_DISCARDED_TTL = 3600
_SECRET_BYTES = 1000 << 10
_HELPER_NEEDS = Resources(memory=256)
_HOLDER_NEEDS = Resources(cpu=0.01, memory=128)
_MEGABYTES_TO_INSTALL = 512
_HELPER_SECONDS = 12 * 3600

_RULES_FOR_WORKERS = [
    {"apiGroups": ["batch"], "resources": ["jobs"], "verbs": ["create", "get", "patch", "delete"]},
    {"apiGroups": [""], "resources": ["pods"], "verbs": ["list", "watch", "delete"]},
    {"apiGroups": [""], "resources": ["pods/log"], "verbs": ["get"]},
    {"apiGroups": [""], "resources": ["events"], "verbs": ["list"]},
    {"apiGroups": [""], "resources": ["secrets"], "verbs": ["create"]},
]


def job_name(name: str) -> str:
    return f"roving-{name}"


def workers(
    settings: Settings,
    name: str,
    spec: JobSpec,
    count: int,
    labels: Mapping[str, str],
    packages: Collection[str] = (),
) -> Object:
    """Describe a Job of workers. Each pod first installs what the Secrets in `packages` hold."""
    command = ["python3", "-IS", f"{containers.INBOX}/start.py"]
    labels = {**labels, ROLE: "workers", JOB: name}
    container = {
        "command": list(map(_literal, containers.with_packages(command) if packages else command)),
        "env": [_field(INDEX_VARIABLE, f"metadata.annotations['{INDEX}']")],
    }
    # A group's roles can have settings, and so owners, of their own.
    peers = {key: labels[key] for key in ((RUN, ROLE) if RUN in labels else (OWNER,))}
    spread = {
        "maxSkew": 1,
        "topologyKey": "kubernetes.io/hostname",
        "whenUnsatisfiable": "ScheduleAnyway",
        "labelSelector": {"matchLabels": peers},
    }
    pod = {"terminationGracePeriodSeconds": 0, "topologySpreadConstraints": [spread]}
    return _job(
        name,
        _template(settings, labels, spec.resources, container, pod, [name], packages),
        completionMode="Indexed",
        completions=count,
        parallelism=count,
        backoffLimitPerIndex=0,  # The driver replaces what it still needs.
        ttlSecondsAfterFinished=_WORKERS_TTL,
        # Lifted once all have started. It ends those that a dead driver left in the queue.
        activeDeadlineSeconds=math.ceil(settings.start_timeout) + 120,
    )


def driver(
    settings: Settings,
    name: str,
    spec: DriverSpec,
    inbox: Inbox,
    has_claim: bool,
    packages: Mapping[str, bytes],
    bundle: tuple[Volume, str] | None,
) -> list[Object]:
    """The Job, which is suspended, and then all that it is to own.

    `has_claim` says whether it has a claim of its own, under the same name. `bundle` is the claim
    and the path of code that is not in its inbox.
    """
    restarts = max(settings.requeue, 0)
    values = {f"{name}-secrets": {k: os.fsencode(v) for k, v in spec.secrets.items()}}
    to_install = package_secrets(name, packages)
    env = _variables(spec.variables | ({POD_PACKAGES: " ".join(to_install)} if packages else {}))
    env += [_field(POD_NAME, "metadata.name"), _field(POD_UID, "metadata.uid")]
    env += [_field(POD_IP, "status.podIP")]
    for key in spec.secrets:
        source = {"name": f"{name}-secrets", "key": key}
        env.append({"name": key, "valueFrom": {"secretKeyRef": source}})
    container: Object = {"env": env}
    if spec.command:
        container["command"] = list(
            map(_literal, containers.entry(spec, bundle[1] if bundle else ""))
        )
    rules = _RULES_FOR_WORKERS if spec.workers else []
    if restarts and spec.command and not rules:
        rules = [{**_RULES_FOR_WORKERS[0], "verbs": ["patch"], "resourceNames": [name]}]
    pod: Object = {"terminationGracePeriodSeconds": SECONDS_TO_STOP}
    access = []
    if rules:
        pod["automountServiceAccountToken"] = True
    if rules and not settings.options.service_account:
        pod["serviceAccountName"], access = name, _access(name, rules)
    labels = {ROLE: "driver", JOB: name, RUN: spec.id}
    if has_claim:
        settings = settings._replace(volume=(*settings.volume, f"{name}:{OWN_FILES}"))
    if bundle and bundle[0] not in settings.volumes:
        mount = str(bundle[0]._replace(read_only=True))
        settings = settings._replace(volume=(*settings.volume, mount))
    template = _template(settings, labels, spec.resources, container, pod, inbox, to_install)
    if spec.runner["folder"].startswith(f"{OWN_FILES}/") and not has_claim:
        _keep_files_in_pod(template["spec"], is_held=not settings.discard)
    job = _job(name, template, suspend=True, backoffLimit=restarts)
    if containers.may_vanish(settings, spec) or (has_claim and settings.down and settings.detach):
        job["spec"]["ttlSecondsAfterFinished"] = 0
    elif ttl := settings.options.ttl or (_DISCARDED_TTL if settings.discard else 0):
        job["spec"]["ttlSecondsAfterFinished"] = int(ttl)
    job["metadata"]["annotations"] = {ANNOTATION: spec.annotation}
    return [
        job,
        *access,
        *(secret(n, data) for n, data in (values | inbox | to_install).items() if data),
    ]


def _keep_files_in_pod(pod: Object, is_held: bool) -> None:
    """Give a driver a folder in place of a claim. One that `is_held` outlasts its command."""
    driver = next(each for each in pod["containers"] if each["name"] == CONTAINER)
    mount = {"name": "roving-files", "mountPath": OWN_FILES}
    pod["volumes"].append({"name": "roving-files", "emptyDir": {}})
    driver["volumeMounts"].append(mount)
    if is_held:
        alike = {key: driver[key] for key in ("image", "securityContext") if key in driver}
        command = ["sh", "-c", "trap exit TERM; sleep 2147483647 & wait"]
        own = {"command": command, "resources": _resources(_HOLDER_NEEDS), "volumeMounts": [mount]}
        pod["containers"].append({"name": HOLDER, **alike, **own})


def own_claim(settings: Settings, name: str, annotation: str) -> Object:
    """The claim of a run that has no volume. It has no owner, so that it outlasts the run's Job."""
    claim = _claim(settings, name, "ReadWriteOnce", settings.options.claim_size)
    claim["metadata"]["labels"] |= {ROLE: "driver", JOB: name}
    claim["metadata"]["annotations"] = {ANNOTATION: annotation}
    return claim


def code_claim(settings: Settings, name: str, size: int) -> Object:
    """The claim for code of `size` bytes. Drivers on any node mount it, and their Jobs own it."""
    claim = _claim(settings, name, "ReadWriteMany", 1024 + (size >> 20))
    claim["metadata"]["labels"][ROLE] = "code"
    return claim


def _claim(settings: Settings, name: str, mode: str, megabytes: int) -> Object:
    claim = _head("v1", "PersistentVolumeClaim", name)
    size = {"storage": f"{megabytes}Mi"}
    claim["spec"] = {"accessModes": [mode], "resources": {"requests": size}}
    if settings.options.storage_class:
        claim["spec"]["storageClassName"] = settings.options.storage_class
    return claim


def inbox_of(name: str, files: Mapping[str, bytes], shares_code: bool) -> Inbox:
    """Divide a driver's files among Secrets. With `shares_code`, code is named by content."""
    parts = {key: data for key, data in files.items() if shares_code and key.startswith("parcel-")}
    own = _in_secrets({key: data for key, data in files.items() if key not in parts})
    inbox = {f"{name}-{number}": group for number, group in enumerate(own)}
    for key, data in parts.items():
        inbox[SHARED_PREFIX + hashlib.sha256(key.encode() + data).hexdigest()[:32]] = {key: data}
    return inbox


def helper(settings: Settings, name: str, volume: Volume) -> Object:
    """Describe a Job that only mounts a claim. It ends by itself soon after its last use."""
    # A disk can be attached to one node only.
    beside = {
        "labelSelector": {"matchLabels": {_claim_label(volume): "mounted"}},
        "topologyKey": "kubernetes.io/hostname",
    }
    preferred = [{"weight": 100, "podAffinityTerm": beside}]
    pod = {
        "terminationGracePeriodSeconds": 0,
        "affinity": {"podAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": preferred}},
    }
    container = {"command": list(map(_literal, remote_commands.command("python3", "hold")))}
    settings = settings._replace(volume=(str(volume),))
    template = _template(settings, {ROLE: "helper", JOB: name}, _HELPER_NEEDS, container, pod)
    return _job(
        name,
        template,
        backoffLimit=0,
        ttlSecondsAfterFinished=0,
        activeDeadlineSeconds=_HELPER_SECONDS,
    )


def package_secrets(name: str, files: Mapping[str, bytes]) -> dict[str, dict[str, bytes]]:
    """The contents, by name, of the Secrets from which a Job's pods install their packages."""
    return {f"{name}-packages-{number}": part for number, part in enumerate(_in_secrets(files))}


def secret(name: str, files: Mapping[str, bytes]) -> Object:
    data = {key: base64.b64encode(value).decode() for key, value in files.items()}
    return {**_head("v1", "Secret", name), "immutable": True, "data": data}


def owned_by(manifest: Object, owner: Object) -> Object:
    reference = {key: owner[key] for key in ("apiVersion", "kind")}
    reference |= {key: owner["metadata"][key] for key in ("name", "uid")}
    return {**manifest, "metadata": {**manifest["metadata"], "ownerReferences": [reference]}}


def _head(version: str, kind: str, name: str) -> Object:
    labels = {"app.kubernetes.io/managed-by": "roving"}
    return {"apiVersion": version, "kind": kind, "metadata": {"name": name, "labels": labels}}


def _job(name: str, template: Object, **spec: object) -> Object:
    job = {**_head("batch/v1", "Job", name), "spec": {**spec, "template": template}}
    job["metadata"]["labels"] |= template["metadata"]["labels"]
    return job


def _access(name: str, rules: list[Object]) -> list[Object]:
    group = "rbac.authorization.k8s.io"
    binding = {
        "subjects": [{"kind": "ServiceAccount", "name": name}],
        "roleRef": {"apiGroup": group, "kind": "Role", "name": name},
    }
    return [
        _head("v1", "ServiceAccount", name),
        {**_head(f"{group}/v1", "Role", name), "rules": rules},
        {**_head(f"{group}/v1", "RoleBinding", name), **binding},
    ]


def _template(
    settings: Settings,
    labels: Mapping[str, str],
    needs: Resources,
    container: Object,
    pod: Object,
    inbox: Iterable[str] = (),
    packages: Collection[str] = (),
) -> Object:
    options = settings.options
    user, group = containers.user_and_group(options.user)
    volumes, mounts = _volumes(settings.volumes, list(inbox))
    env = [*_variables(containers.identity(user)), _field(HOST, "spec.nodeName")]
    container = {
        "name": CONTAINER,
        "image": settings.image or settings.base_image,
        **container,
        "env": list({each["name"]: each for each in env + container.get("env", [])}.values()),
        "resources": _resources(needs),
        "volumeMounts": mounts,
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
    }
    security = {
        "runAsUser": user,
        "runAsGroup": group,
        "seccompProfile": {"type": "RuntimeDefault"},
    }
    if user:
        security |= {
            "runAsNonRoot": True,
            "fsGroup": group,
            "fsGroupChangePolicy": "OnRootMismatch",
        }
    spec = {
        "restartPolicy": "Never",
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "serviceAccountName": options.service_account,
        "imagePullSecrets": [{"name": name} for name in options.pull_secrets],
        "nodeSelector": options.node_selector,
        "tolerations": _tolerations(settings, needs),
        "securityContext": security,
        "containers": [container],
        "volumes": volumes,
        **pod,
    }
    labels = {**labels, **{_claim_label(volume): "mounted" for volume in settings.volumes}}
    spec = {key: value for key, value in spec.items() if value not in ("", [], {})}
    ours = {"metadata": {"labels": labels}, "spec": spec}
    merged = merge(ours, read(options.pod_template))
    if packages:
        merged["spec"] = _with_installer(merged["spec"], packages, needs)
    return dict(merge(merged, {"metadata": {"labels": labels}}))


def _with_installer(pod: Object, secrets: Iterable[str], needs: Resources) -> Object:
    """Add the installer. It copies the main container, so a template's proxy applies."""
    sources = [{"secret": {"name": name}} for name in secrets]
    volumes = [
        {"name": "roving-installed", "emptyDir": {}},
        {"name": "roving-packages", "projected": {"sources": sources}},
    ]
    installed = {"name": "roving-installed", "mountPath": containers.INSTALLED}
    given = {"name": "roving-packages", "mountPath": containers.PACKAGES, "readOnly": True}
    (main,) = (each for each in pod["containers"] if each["name"] == CONTAINER)
    main["volumeMounts"] = [*main.get("volumeMounts", ()), installed]
    inherited = "image", "imagePullPolicy", "env", "envFrom", "resources", "securityContext"
    installer = {
        "name": INSTALLER,
        **{key: main[key] for key in inherited if key in main},
        "command": list(map(_literal, containers.install())),
        "volumeMounts": [*main["volumeMounts"], given],
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }
    if needs.memory and needs.memory < _MEGABYTES_TO_INSTALL:
        more = {"limits": {"memory": f"{_MEGABYTES_TO_INSTALL}Mi"}}
        installer = merge(installer, {"resources": more})
    return {
        **pod,
        "initContainers": [*pod.get("initContainers", ()), copy.deepcopy(installer)],
        "volumes": [*pod.get("volumes", ()), *volumes],
    }


def _resources(needs: Resources) -> Object:
    limits: Object = {}
    if needs.memory:
        limits["memory"] = f"{needs.memory}Mi"
    if needs.gpu:
        limits["nvidia.com/gpu"] = str(needs.gpu)
    cpu = f"{math.ceil(round((needs.cpu or _LEAST_CPU) * 1000, 6))}m"
    return {"requests": {"cpu": cpu, **limits}, "limits": limits}


def _volumes(claims: list[Volume], secrets: list[str]) -> tuple[list[Object], list[Object]]:
    # PyTorch's loaders need more than the runtime's 64 MB.
    volumes: list[Object] = [{"name": "roving-shm", "emptyDir": {"medium": "Memory"}}]
    mounts: list[Object] = [{"name": "roving-shm", "mountPath": "/dev/shm"}]
    if secrets:
        sources = [{"secret": {"name": name}} for name in secrets]
        volumes.append({"name": "roving", "projected": {"sources": sources}})
        mounts.append({"name": "roving", "mountPath": containers.INBOX, "readOnly": True})
    # A claim that is listed twice hangs the pod.
    names = {v.source: f"claim-{number}" for number, v in enumerate(claims)}
    volumes += [{"name": n, "persistentVolumeClaim": {"claimName": c}} for c, n in names.items()]
    mounts += [
        {"name": names[v.source], "mountPath": v.destination, "readOnly": v.read_only}
        for v in claims
    ]
    return volumes, mounts


def _tolerations(settings: Settings, needs: Resources) -> list[Object]:
    given = list(settings.options.tolerations)
    if needs.gpu:
        given.append("nvidia.com/gpu")
    # By default, a pod waits five minutes for a node that is gone.
    brief = {"operator": "Exists", "effect": "NoExecute"}
    return [
        *(each if isinstance(each, dict) else _toleration(each) for each in given),
        *(
            {"key": f"node.kubernetes.io/{state}", **brief}
            | {"tolerationSeconds": math.ceil(settings.lost_after)}
            for state in ("not-ready", "unreachable")
        ),
    ]


def _toleration(taint: str) -> Object:
    pair, _, effect = taint.partition(":")
    key, equals, value = pair.partition("=")
    match = {"operator": "Equal", "value": value} if equals else {"operator": "Exists"}
    return {"key": key, **match, **({"effect": effect} if effect else {})}


def _in_secrets(files: Mapping[str, bytes]) -> list[dict[str, bytes]]:
    groups: list[dict[str, bytes]] = []
    for name, content in files.items():
        if not groups or sum(map(len, groups[-1].values())) + len(content) > _SECRET_BYTES:
            groups.append({})
        groups[-1][name] = content
    return groups


def _claim_label(volume: Volume) -> str:
    return f"roving/claim-{hashlib.sha256(volume.source.encode()).hexdigest()[:12]}"


def _variables(variables: Mapping[str, str]) -> list[Object]:
    return [{"name": key, "value": _literal(value)} for key, value in variables.items()]


def _field(name: str, path: str) -> Object:
    return {"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}}


def _literal(text: str) -> str:
    """Escape text, since Kubernetes expands `$(NAME)` and makes one `$` of two."""
    return text.replace("$", "$$")


# The user's pod template, which is laid over Roving's.


def read(given: str | Object) -> Object:
    """Read a pod template: a Pod's manifest, or just its `metadata` and `spec`."""
    source = "pod_template"
    content: Any = given or {}
    if isinstance(given, str) and given:
        import yaml

        source = given
        try:
            content = yaml.safe_load(read_text(given)) or {}
        except yaml.YAMLError as error:
            raise UsageError(f"{given} is not valid YAML: {error}") from None
    parts = ("metadata", "spec")
    if (
        not isinstance(content, dict)
        or content.keys() - {"apiVersion", "kind", *parts}
        or content.get("kind", "Pod") != "Pod"
        or not all(isinstance(content.get(part, {}), dict) for part in parts)
    ):
        raise UsageError(f"{source} must be a Pod, or hold just a pod's `metadata` and `spec`.")
    template = {part: dict(content[part]) for part in parts if part in content}
    template.get("metadata", {}).pop("name", None)
    if isinstance(listed := template.get("spec", {}).get("containers"), list):
        template["spec"]["containers"] = list(map(_named, listed))
    return template


def _named(container: Any) -> Any:
    """Give Roving's name to a container that has no image, and so cannot be a sidecar."""
    is_ours = isinstance(container, dict) and not ("image" in container and "name" in container)
    return {**container, "name": CONTAINER} if is_ours else container


def merge(ours: Any, theirs: Any, key: str = "") -> Any:
    """Lay a template over ours. Tables merge, as do lists of named tables; `null` removes."""
    if isinstance(ours, dict) and isinstance(theirs, dict):
        merged = {**ours, **{k: merge(ours.get(k), v, k) for k, v in theirs.items()}}
        return {k: v for k, v in merged.items() if v is not None}
    if not (isinstance(ours, list) and isinstance(theirs, list)):
        return theirs
    if key in _APPENDED:
        return theirs + ours
    name = "mountPath" if key == "volumeMounts" else "name"
    if not all(isinstance(item, dict) and name in item for item in ours + theirs):
        return theirs
    by_name = {item[name]: item for item in ours}
    for item in theirs:
        whole = key != "containers"
        by_name[item[name]] = item if whole else merge(by_name.get(item[name]), item)
    return list(by_name.values())
