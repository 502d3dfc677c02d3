"""Every object that Roving creates on Kubernetes. Nothing here talks to the cluster."""

import base64
import copy
import hashlib
import json
import math
import re
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple, Self

from roving._runner.bootstrap import INDEX_VARIABLE
from roving._runner.job_runner import SECONDS_TO_STOP
from roving._variables import DRIVER_SIZE, HOST
from roving.backends import DriverSpec, JobSpec, Resources, Settings, Volume
from roving.backends import _containers as containers
from roving.backends import _remote_commands as remote_commands
from roving.backends._kubernetes import kueue, limits
from roving.backends._kubernetes.api import Object
from roving.backends._kubernetes.no_restarts import CONTAINER
from roving.backends._kubernetes.no_restarts import JOB as JOB
from roving.backends._kubernetes.pod_template import merge, read
from roving.backends._kubernetes.states import HOLDER, INSTALLER

ROLE, OWNER, RUN, RUN_NAME, ANNOTATION, _NUMBER = (
    f"roving/{key}" for key in ("role", "owner", "run", "run-name", "note", "number")
)
_INDEX = "batch.kubernetes.io/job-completion-index"
ARCHITECTURE = "kubernetes.io/arch"
POD_NAME, POD_UID, POD_IP = "ROVING_POD_NAME", "ROVING_POD_UID", "ROVING_POD_IP"
POD_PACKAGES = "ROVING_POD_PACKAGES"
"""Names the Secrets from which a driver's pod installed its packages. Its workers use them too."""
POD_RULES = "ROVING_POD_RULES"
"""Holds the `Rules` that a driver's submitter found."""

SHARED_PREFIX = "roving-code-"
"""Begins the name of a Secret or a claim that every run with the same code owns."""
OWN_FILES = "/roving-files"
"""Where a driver that has no volume keeps its files."""
SHARED_CODE = "/roving-code"
"""Where it mounts the claim that has its code, if that is too large for Secrets."""

# Long enough for the driver to read the log of a job that failed.
_WORKERS_TTL = 20
_DISCARDED_TTL = 3600
_SECRET_BYTES = 1000 << 10
_HELPER_NEEDS = Resources(memory=256)
_HELPER_CPUS = 0.5
_HOLDER_NEEDS = Resources(cpu=0.01, memory=128)
_MEGABYTES_TO_INSTALL = 512
_HELPER_SECONDS = 12 * 3600
_TRIAL_SECONDS = 60
_PACKAGES_MOUNT = {"name": "roving-packages", "mountPath": containers.PACKAGES, "readOnly": True}
# An autoscaler judges a node by its pods' requests, so it would take a busy one for idle.
_NOT_TO_BE_MOVED = {
    "cluster-autoscaler.kubernetes.io/safe-to-evict": "false",
    "karpenter.sh/do-not-disrupt": "true",
}


class Rules(NamedTuple):
    """What a namespace demands of pods, and what its claims allow."""

    bounds: Mapping[str, limits.Bounds] = {}
    disks: Collection[str] = ()
    """The claims that only one node can mount."""

    @classmethod
    def parse(cls, text: str) -> Self:
        bounds, disks = json.loads(text)
        return cls({name: limits.Bounds(*each) for name, each in bounds.items()}, disks)


def job_name(name: str) -> str:
    return f"roving-{name}"


def selector(*jobs: str) -> str:
    """Return the label selector of these Jobs, and of their pods."""
    return f"{JOB} in ({','.join(jobs)})"


def number_of(pod: Object) -> str:
    """Return a workers' pod's number in its request."""
    notes = pod["metadata"]["annotations"]
    return str(notes.get(_NUMBER) or notes[_INDEX])


def workers(
    settings: Settings,
    name: str,
    spec: JobSpec,
    count: int,
    labels: Mapping[str, str],
    packages: Collection[str] = (),
    rules: Rules = Rules(),  # noqa: B008
    number: int | None = None,
) -> Object:
    """Describe a Job of workers, or with a `number` the Job of just that one of the request.

    Each pod first installs what the Secrets in `packages` hold.
    """
    command = ["python3", "-IS", f"{containers.INBOX}/start.py"]
    labels = {**labels, ROLE: "workers", JOB: name, **_named_for(spec.run)}
    source = _INDEX if number is None else _NUMBER
    container = {
        "command": list(map(_literal, containers.with_packages(command) if packages else command)),
        "env": [_field(INDEX_VARIABLE, f"metadata.annotations['{source}']")],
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
    template = _template(settings, labels, spec.resources, container, pod, rules, [name], packages)
    _fit(template, rules, limits.usual(spec.resources, spec.workers))
    if number is not None:
        template = merge(template, {"metadata": {"annotations": {_NUMBER: str(number)}}})
    return _job(
        name if number is None else f"{name}-{number}",
        template,
        kueue.queue_of(settings),
        completionMode="Indexed",
        completions=count,
        parallelism=count,
        backoffLimitPerIndex=0,  # The driver replaces what it still needs.
        ttlSecondsAfterFinished=_WORKERS_TTL,
        activeDeadlineSeconds=deadline(settings),
    )


def deadline(settings: Settings, age: float = 0) -> int:
    """Return a workers' Job's deadline, which ends the pods that a dead driver left waiting."""
    return math.ceil(age + settings.start_timeout) + 120


def driver(
    settings: Settings,
    spec: DriverSpec,
    rules: Rules,
    *,
    account: str,
    inbox: Collection[str],
    packages: Collection[str],
    has_claim: bool,
    bundle: tuple[Volume, str] | None,
) -> Object:
    """Describe a driver's Job, which is suspended.

    Args:
        account: The account whose token it gets. Without one it is never started again, since it
            could not say that a failure is its own, and final.
        inbox: The Secrets that hold its files.
        packages: The Secrets from which it installs its packages.
        has_claim: Whether it has a claim of its own, under the Job's name.
        bundle: The claim and the path of code that is not in its inbox.
    """
    name, variables = spec.job_name, dict(spec.variables)
    if packages:
        variables[POD_PACKAGES] = " ".join(packages)
    if spec.workers:
        used = {v.source for each in (spec.workers, *spec.roles.values()) for v in each.volumes}
        variables[POD_RULES] = json.dumps([rules.bounds, sorted(used.intersection(rules.disks))])
    env = [*_variables(variables), _field(POD_NAME, "metadata.name")]
    env += [_field(POD_UID, "metadata.uid"), _field(POD_IP, "status.podIP")]
    env += [_from_secret(f"{name}-secrets", key) for key in spec.secrets]
    container: Object = {"env": env}
    if spec.command:
        container["command"] = list(
            map(_literal, containers.entry(spec, bundle[1] if bundle else ""))
        )
    pod: Object = {"terminationGracePeriodSeconds": SECONDS_TO_STOP}
    if account:
        pod |= {"automountServiceAccountToken": True, "serviceAccountName": account}
    labels = {ROLE: "driver", JOB: name, RUN: spec.id, **_named_for(spec.name)}
    if has_claim:
        settings = settings._replace(volume=(*settings.volume, f"{name}:{OWN_FILES}"))
    if bundle and bundle[0] not in settings.volumes:
        mount = str(bundle[0]._replace(read_only=True))
        settings = settings._replace(volume=(*settings.volume, mount))
    template = _template(settings, labels, spec.resources, container, pod, rules, inbox, packages)
    if spec.runner["folder"].startswith(f"{OWN_FILES}/") and not has_claim:
        _keep_files_in_pod(template["spec"], settings)
    if spec.is_controller and packages:  # It gives them to each run, which may outlast it.
        _main(template["spec"])["volumeMounts"].append(dict(_PACKAGES_MOUNT))
    _fit(template, rules, limits.usual(spec.resources))
    for variable in _main(template["spec"]).get("env", ()):
        if variable["name"] == DRIVER_SIZE:
            variable["value"] = "{:g} {:g}".format(*limits.held_by(template["spec"]))
    restarts = max(settings.requeue, 0) if account or not spec.command else 0
    job = _job(name, template, kueue.queue_of(settings), suspend=True, backoffLimit=restarts)
    if containers.may_vanish(settings, spec) or (has_claim and settings.down and settings.detach):
        job["spec"]["ttlSecondsAfterFinished"] = 0
    elif ttl := settings.options.ttl or (_DISCARDED_TTL if settings.discard else 0):
        job["spec"]["ttlSecondsAfterFinished"] = int(ttl)
    job["metadata"]["annotations"] = {ANNOTATION: spec.annotation}
    return job


def _keep_files_in_pod(pod: Object, settings: Settings) -> None:
    """Give a driver a folder in place of a claim. Unless discarded, it outlasts the command."""
    driver = _main(pod)
    mount: Object = {"name": "roving-files", "mountPath": OWN_FILES}
    pod["volumes"].append({"name": "roving-files", "emptyDir": {}})
    driver["volumeMounts"].append(mount)
    if not settings.discard:
        alike: Object = {key: driver[key] for key in ("image", "securityContext") if key in driver}
        command = ["sh", "-c", "trap exit TERM; sleep 2147483647 & wait"]
        resources = limits.resources(_HOLDER_NEEDS, min(settings.options.cpu_limit, _HELPER_CPUS))
        own: Object = {"command": command, "resources": resources, "volumeMounts": [mount]}
        pod["containers"].append({"name": HOLDER, **alike, **own})


def helper(
    settings: Settings, name: str, volume: Volume | None, queue: str, rules: Rules
) -> Object:
    """Describe a Job that only mounts a claim, or with none only pulls the image.

    It ends by itself soon after its last use.
    """
    pod: Object = {"terminationGracePeriodSeconds": 0}
    command = ["true"]
    if volume:
        # A disk can be attached to one node only.
        beside = {
            "labelSelector": {"matchLabels": {_claim_label(volume): "mounted"}},
            "topologyKey": "kubernetes.io/hostname",
        }
        preferred = [{"weight": 100, "podAffinityTerm": beside}]
        rule = {"preferredDuringSchedulingIgnoredDuringExecution": preferred}
        pod["affinity"] = {"podAffinity": rule}
        command = remote_commands.command("python3", "hold")
    cpu_limit = min(settings.options.cpu_limit, _HELPER_CPUS)
    options = settings.options._replace(secret_from=(), cpu_limit=cpu_limit)
    settings = settings._replace(volume=(str(volume),) if volume else (), options=options)
    container = {"command": list(map(_literal, command))}
    labels = {ROLE: "helper", JOB: name}
    template = _template(settings, labels, _HELPER_NEEDS, container, pod, rules)
    _fit(template, rules, limits.usual(Resources(cpu=_HELPER_CPUS)))
    return _job(
        name,
        template,
        queue,
        backoffLimit=0,
        ttlSecondsAfterFinished=0,
        activeDeadlineSeconds=_HELPER_SECONDS if volume else _TRIAL_SECONDS,
    )


def in_secrets(
    name: str, files: Mapping[str, bytes], shared: str = ""
) -> dict[str, dict[str, bytes]]:
    """Divide files among Secrets. Those whose names begin with `shared` are named by content."""
    groups: list[dict[str, bytes]] = []
    by_content = {}
    for key, data in files.items():
        if shared and key.startswith(shared):
            digest = hashlib.sha256(key.encode() + data).hexdigest()[:32]
            by_content[SHARED_PREFIX + digest] = {key: data}
        elif groups and sum(map(len, groups[-1].values())) + len(data) <= _SECRET_BYTES:
            groups[-1][key] = data
        else:
            groups.append({key: data})
    return by_content | {f"{name}-{number}": group for number, group in enumerate(groups)}


def secret(name: str, files: Mapping[str, bytes]) -> Object:
    data = {key: base64.b64encode(value).decode() for key, value in files.items()}
    return {**head("v1", "Secret", name), "immutable": True, "data": data}


def owned_by(manifest: Object, *owners: Object) -> Object:
    references = [
        {key: owner[key] for key in ("apiVersion", "kind")}
        | {key: owner["metadata"][key] for key in ("name", "uid")}
        for owner in owners
    ]
    return {**manifest, "metadata": {**manifest["metadata"], "ownerReferences": references}}


def head(version: str, kind: str, name: str) -> Object:
    labels = {"app.kubernetes.io/managed-by": "roving"}
    return {"apiVersion": version, "kind": kind, "metadata": {"name": name, "labels": labels}}


def _job(name: str, template: Object, queue: str, **spec: object) -> Object:
    job = {**head("batch/v1", "Job", name), "spec": {**spec, "template": template}}
    template["metadata"]["labels"].pop(kueue.LABEL, None)  # Kueue admits the Job, not its pods.
    job["metadata"]["labels"] |= template["metadata"]["labels"]
    if queue:
        job["metadata"]["labels"][kueue.LABEL] = queue
        job["spec"]["suspend"] = True
    return job


def _named_for(run: str) -> dict[str, str]:
    """Return the label that names a run, with only the characters that a label may have."""
    value = re.sub(r"[^A-Za-z0-9_.-]+", "-", run)[:63].strip("_.-")
    return {RUN_NAME: value} if value else {}


def _template(
    settings: Settings,
    labels: Mapping[str, str],
    needs: Resources,
    container: Object,
    pod: Object,
    rules: Rules,
    inbox: Iterable[str] = (),
    packages: Collection[str] = (),
) -> Object:
    options = settings.options
    user, group = containers.user_and_group(options.user)
    volumes, mounts = _volumes(settings.volumes, list(inbox))
    secrets = [wanted.partition(":") for wanted in options.secret_from]
    env = [*_variables(containers.identity(user)), _field(HOST, "spec.nodeName")]
    env += [_from_secret(name, key) for name, _, key in secrets if key]
    container = {
        "name": CONTAINER,
        "image": settings.image or settings.base_image,
        **container,
        "env": list({each["name"]: each for each in env + container.get("env", [])}.values()),
        "resources": limits.resources(needs, options.cpu_limit),
        "volumeMounts": mounts,
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
    }
    if whole := [{"secretRef": {"name": name}} for name, _, key in secrets if not key]:
        container["envFrom"] = whole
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
        "nodeSelector": _architecture(settings) | options.node_selector,
        "tolerations": _tolerations(settings, needs),
        "securityContext": security,
        "containers": [container],
        "volumes": volumes,
        **pod,
    }
    labels = {**labels, **{_claim_label(volume): "mounted" for volume in settings.volumes}}
    spec = {key: value for key, value in spec.items() if value not in ("", [], {})}
    ours = {"metadata": {"labels": labels, "annotations": _NOT_TO_BE_MOVED}, "spec": spec}
    merged = merge(ours, theirs := copy.deepcopy(read(options.pod_template)))
    if "fsGroup" not in (theirs.get("spec", {}).get("securityContext") or {}):
        own = [v.source for v in settings.volumes if v.destination in (OWN_FILES, SHARED_CODE)]
        _spare_shared_claims(merged["spec"], {*own, *rules.disks})
    if packages:
        merged["spec"] = _with_installer(merged["spec"], packages, needs)
    return dict(merge(merged, {"metadata": {"labels": labels}}))


def _spare_shared_claims(pod: Object, private: set[str]) -> None:
    """Keep a pod's `fsGroup` from the claims that may hold a whole team's files.

    A new disk is writable only with one, but the kubelet then changes the group of every file on
    each of the pod's claims, unless the claim itself is read-only.
    """
    claims = {v["name"]: c for v in pod.get("volumes", ()) if (c := v.get("persistentVolumeClaim"))}
    shared = {name: c for name, c in claims.items() if c.get("claimName") not in private}
    mounts = [mount for each in pod["containers"] for mount in each.get("volumeMounts", ())]
    written = {mount["name"] for mount in mounts if not mount.get("readOnly")}
    if shared.keys() & written or (shared and shared == claims):
        pod.get("securityContext", {}).pop("fsGroup", None)
    else:
        for volume in (volume for volume in pod.get("volumes", ()) if volume["name"] in shared):
            volume["persistentVolumeClaim"]["readOnly"] = True


def _with_installer(pod: Object, secrets: Iterable[str], needs: Resources) -> Object:
    """Add the installer. It copies the main container, so a template's proxy applies."""
    sources = [{"secret": {"name": name}} for name in secrets]
    volumes = [
        {"name": "roving-installed", "emptyDir": {}},
        {"name": "roving-packages", "projected": {"sources": sources}},
    ]
    installed = {"name": "roving-installed", "mountPath": containers.INSTALLED}
    main = _main(pod)
    main["volumeMounts"] = [*main.get("volumeMounts", ()), installed]
    inherited = "image", "imagePullPolicy", "env", "envFrom", "resources", "securityContext"
    installer = {
        "name": INSTALLER,
        **{key: main[key] for key in inherited if key in main},
        "command": list(map(_literal, containers.install())),
        "volumeMounts": [*main["volumeMounts"], _PACKAGES_MOUNT],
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


def _main(pod: Object) -> Object:
    listed: list[Object] = pod["containers"]
    return next(each for each in listed if each["name"] == CONTAINER)


def _fit(template: Object, rules: Rules, usual: Mapping[str, float]) -> None:
    """Give Roving's containers the requests and limits that the namespace demands."""
    pod = template["spec"]
    for each in (*pod.get("initContainers", ()), *pod["containers"]):
        if rules.bounds and each["name"] in (CONTAINER, INSTALLER, HOLDER):
            own = {**usual, "cpu": _HELPER_CPUS} if each["name"] == HOLDER else usual
            each["resources"] = limits.fitted(each.get("resources", {}), rules.bounds, own)


def _architecture(settings: Settings) -> dict[str, str]:
    """Select the nodes that can run an image of the project's registry, which has one platform."""
    is_built = settings.registry and settings.image.startswith(settings.registry)
    platform = re.fullmatch(r"linux/(\w+)(/\w+)?", settings.options.platform)
    return {ARCHITECTURE: platform[1]} if is_built and platform else {}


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
        given.append(limits.GPU)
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


def _claim_label(volume: Volume) -> str:
    return f"roving/claim-{hashlib.sha256(volume.source.encode()).hexdigest()[:12]}"


def _variables(variables: Mapping[str, str]) -> list[Object]:
    return [{"name": key, "value": _literal(value)} for key, value in variables.items()]


def _field(name: str, path: str) -> Object:
    return {"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}}


def _from_secret(name: str, key: str) -> Object:
    return {"name": key, "valueFrom": {"secretKeyRef": {"name": name, "key": key}}}


def _literal(text: str) -> str:
    """Escape text, since Kubernetes expands `$(NAME)` and makes one `$` of two."""
    return text.replace("$", "$$")
