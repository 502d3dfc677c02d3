"""The schema of a pod template, so that a typo is found with no cluster to ask.

A *shape* describes a value. It is a table of shapes, a list of one shape, `str`, `TEXTS`, or
`object` for what is left to the cluster to judge. `layered`, at the end, merges templates.
"""

from typing import Any

from roving._errors import UsageError
from roving._groups.fields import FileField

TEXTS = dict[str, str]


_REMOVED = object()


def shape(texts: str = "", others: str = "", **nested: Any) -> dict[str, Any]:
    """Make a table's shape from the names of its text and other keys, and its nested shapes."""
    return dict.fromkeys(texts.split(), str) | dict.fromkeys(others.split(), object) | nested


def conform(field: FileField, wanted: Any) -> Any:
    """Check a field against a shape. Returns its value without nulls, and with text as text."""
    if isinstance(wanted, dict):
        inner = field.table(wanted)
        return {key: conform(value, wanted[key]) for key, value in inner.items() if value}
    if isinstance(wanted, list):
        return [conform(item, wanted[0]) for item in field.items()]
    if wanted == TEXTS:
        return {key: value.text() for key, value in field.table().items()}
    return field.text() if wanted is str else field.value


METADATA = shape(
    "name generateName namespace",
    "uid resourceVersion generation selfLink creationTimestamp deletionTimestamp "
    "deletionGracePeriodSeconds finalizers managedFields ownerReferences clusterName",
    labels=TEXTS,
    annotations=TEXTS,
)

_NAMED = shape("name", "optional")
_KEY = shape("name key", "optional")
_MATCH = [shape("key operator", values=[str])]
_LABELS = shape(matchLabels=TEXTS, matchExpressions=_MATCH)
_NODES = shape(matchExpressions=_MATCH, matchFields=_MATCH)
_PODS = shape(
    "topologyKey",
    "namespaces matchLabelKeys mismatchLabelKeys",
    labelSelector=_LABELS,
    namespaceSelector=_LABELS,
)
_BESIDE_PODS = shape(
    requiredDuringSchedulingIgnoredDuringExecution=[_PODS],
    preferredDuringSchedulingIgnoredDuringExecution=[shape("", "weight", podAffinityTerm=_PODS)],
)
_ON_NODES = shape(
    requiredDuringSchedulingIgnoredDuringExecution=shape(nodeSelectorTerms=[_NODES]),
    preferredDuringSchedulingIgnoredDuringExecution=[shape("", "weight", preference=_NODES)],
)
_SECURITY = shape(
    "",
    "runAsUser runAsGroup runAsNonRoot seLinuxOptions windowsOptions",
    seccompProfile=shape("type localhostProfile"),
    appArmorProfile=shape("type localhostProfile"),
)
_ACTION = shape(
    exec=shape(command=[str]),
    httpGet=shape("host path scheme", "port httpHeaders"),
    tcpSocket=shape("host", "port"),
)
_HOOK = _ACTION | shape(sleep=shape("", "seconds"))
_PROBE = _ACTION | shape(
    "",
    "grpc initialDelaySeconds periodSeconds timeoutSeconds successThreshold failureThreshold "
    "terminationGracePeriodSeconds",
)
_RESOURCES = shape("", "claims", requests=TEXTS, limits=TEXTS)
_VALUE_FROM = shape(
    "",
    "fileKeyRef",
    secretKeyRef=_KEY,
    configMapKeyRef=_KEY,
    fieldRef=shape("apiVersion fieldPath"),
    resourceFieldRef=shape("containerName resource divisor"),
)
VARIABLE = shape("name value", valueFrom=_VALUE_FROM)
_CONTAINER = shape(
    "name image imagePullPolicy workingDir restartPolicy terminationMessagePath "
    "terminationMessagePolicy",
    "stdin stdinOnce tty resizePolicy restartPolicyRules",
    command=[str],
    args=[str],
    env=[VARIABLE],
    envFrom=[shape("prefix", configMapRef=_NAMED, secretRef=_NAMED)],
    ports=[shape("name protocol hostIP", "containerPort hostPort")],
    resources=_RESOURCES,
    volumeMounts=[
        shape(
            "name mountPath subPath subPathExpr mountPropagation recursiveReadOnly",
            "readOnly bindMountOptions",
        )
    ],
    volumeDevices=[shape("name devicePath")],
    securityContext=_SECURITY
    | shape(
        "procMount",
        "privileged allowPrivilegeEscalation readOnlyRootFilesystem",
        capabilities=shape(add=[str], drop=[str]),
    ),
    lifecycle=shape("stopSignal", postStart=_HOOK, preStop=_HOOK),
    livenessProbe=_PROBE,
    readinessProbe=_PROBE,
    startupProbe=_PROBE,
)
_FILES = shape("", "defaultMode defaultUser optional", items=[shape("key path", "mode user")])
_VOLUME = shape(
    "name",
    "awsElasticBlockStore azureDisk cephfs cinder downwardAPI ephemeral fc flexVolume flocker "
    "gcePersistentDisk gitRepo glusterfs image iscsi photonPersistentDisk portworxVolume "
    "projected quobyte rbd scaleIO storageos vsphereVolume",
    persistentVolumeClaim=shape("claimName", "readOnly"),
    emptyDir=shape("medium sizeLimit", "mode"),
    hostPath=shape("path type"),
    nfs=shape("server path", "readOnly"),
    azureFile=shape("secretName shareName", "readOnly"),
    csi=shape("driver fsType", "readOnly nodePublishSecretRef", volumeAttributes=TEXTS),
    secret=_FILES | shape("secretName"),
    configMap=_FILES | shape("name"),
)
_POD = shape(
    "restartPolicy serviceAccount serviceAccountName schedulerName priorityClassName nodeName "
    "runtimeClassName preemptionPolicy dnsPolicy hostname hostnameOverride subdomain",
    "activeDeadlineSeconds terminationGracePeriodSeconds automountServiceAccountToken priority "
    "enableServiceLinks hostIPC hostNetwork hostPID hostUsers shareProcessNamespace os overhead "
    "setHostnameAsFQDN readinessGates schedulingGates schedulingGroup resourceClaims "
    "ephemeralContainers evictionResponders",
    containers=[_CONTAINER],
    initContainers=[_CONTAINER],
    volumes=[_VOLUME],
    resources=_RESOURCES,
    imagePullSecrets=[shape("name")],
    nodeSelector=TEXTS,
    tolerations=[shape("key operator value effect", "tolerationSeconds")],
    affinity=shape(nodeAffinity=_ON_NODES, podAffinity=_BESIDE_PODS, podAntiAffinity=_BESIDE_PODS),
    topologySpreadConstraints=[
        shape(
            "topologyKey whenUnsatisfiable nodeAffinityPolicy nodeTaintsPolicy",
            "maxSkew minDomains matchLabelKeys",
            labelSelector=_LABELS,
        )
    ],
    securityContext=_SECURITY
    | shape(
        "fsGroupChangePolicy seLinuxChangePolicy supplementalGroupsPolicy",
        "fsGroup supplementalGroups sysctls",
    ),
    hostAliases=[shape("ip", hostnames=[str])],
    dnsConfig=shape(nameservers=[str], searches=[str], options=[shape("name value")]),
)
TEMPLATE = shape(metadata=METADATA, spec=_POD)


def layered(field: FileField, *templates: Any) -> dict[str, Any]:
    """Merge pod templates, each a table or a file's path, so that the last one wins."""
    from roving.backends._kubernetes import pod_template

    merged: Any = {}
    try:
        for template in templates:
            # A null must outlast this merge, to remove its key in the last one.
            merged = pod_template.merge(
                merged, _swapped(pod_template.read(template), None, _REMOVED)
            )
    except UsageError as error:
        field.wrong(f"cannot be used: {error}")
    return dict(_swapped(merged, _REMOVED, None))


def _swapped(value: Any, old: object, new: object) -> Any:
    if isinstance(value, dict):
        return {key: _swapped(inner, old, new) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [_swapped(inner, old, new) for inner in value]
    return new if value is old else value
