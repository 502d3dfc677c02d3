"""What all of Kubeflow's kinds of job have in common: their header, name and run policy."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

from msgspec.structs import replace

from roving._config import Rule
from roving._groups import pod_fields
from roving._groups.fields import FileField
from roving._groups.spec import Group
from roving._groups.target import Target, Whole

RUN_POLICY = pod_fields.shape(
    "cleanPodPolicy managedBy",
    "backoffLimit activeDeadlineSeconds ttlSecondsAfterFinished suspend",
    schedulingPolicy=pod_fields.shape(
        "queue priorityClass", "minAvailable minResources scheduleTimeoutSeconds"
    ),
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
AboveZero = Annotated[int, Rule("a whole number above 0", above=0)]
PLACEHOLDER_ADVICE = (
    "Fill it in first, as in `helm template ... | roving run -f -`, or with `envsubst`."
)
_BRACES = r"\{\{.*?\}\}"
_VARIABLE = r"\$\{[A-Z_][A-Z0-9_]*\}"
_TOOL_PLACEHOLDER = (
    r"\{\{[^{}]{0,80}?(\.Values|\.Release|\.Chart|workflow|inputs)\.[^{}]{0,200}\}\}"
    r"|\$\{trialParameters\.\w+\}"
)
_SHELL = r"(\S*/)?(ba|da|z|a|k)?sh"


def check_header(root: FileField, versions: Sequence[str]) -> None:
    """Check an object's top level, and that none of it is still a template."""
    _refuse_unfilled(root)
    root.table(["apiVersion", "kind", "metadata", "spec", "status"])
    if not root["apiVersion"].choice(versions):
        root["apiVersion"].must_be(versions[0])


def target_of(
    root: FileField, policy: Mapping[str, FileField], given: Mapping[str, FileField]
) -> Target:
    """Return the target, with the launch options of a job's name and run policy beneath `given`."""
    target = Target({}, given)
    options = _options_of_metadata(root["metadata"], target) | _options_of_policy(policy, target)
    target.options = options | ({"ship": False} if target.takes_images else {}) | target.options
    return target


def _options_of_metadata(metadata: FileField, target: Target) -> dict[str, Any]:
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


def _options_of_policy(stated: Mapping[str, FileField], target: Target) -> dict[str, Any]:
    """Return the launch options that the fields of a run policy give. Other fields are passed."""
    options = {}
    for key, field in stated.items():
        if shape := RUN_POLICY.get(key):
            pod_fields.conform(field, shape)
        if key in _NOT_HONOURED and field.value:
            field.note(f"is not honoured: {_NOT_HONOURED[key]}.")
        elif key == "cleanPodPolicy" and field.choice(["All", "Running", "None"]) == "None":
            field.note("is not honoured: replicas that still run are ended with the group.")
        elif key == "backoffLimit":
            field.setting(Whole)
        elif key == "activeDeadlineSeconds":
            options["time"] = field.setting(AboveZero)
        elif key == "ttlSecondsAfterFinished":
            seconds = field.setting(Whole) or 1
            if "ttl" in target.own_keys:
                options["ttl"] = seconds
            else:
                target.cannot_honour(field, "an ended run stays until `roving clean`")
    return options


def note_host_names(root: FileField, roles: str) -> None:
    """Note each text that names a replica's host. `roles` is a pattern for the roles' names."""
    host = rf"(?<![\w/.-]){re.escape(root['metadata']['name'].text())}-{roles}-\d+"
    for leaf in root["spec"].leaves():
        if leaf.key != "rdzvHost" and (found := re.search(host, str(leaf.value))):
            leaf.note(
                f"names {found[0]}, a host that only Kubeflow makes. Use $(MASTER_ADDR) and "
                "$(MASTER_PORT), or TF_CONFIG."
            )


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


# Placeholders that Helm, `envsubst` or a pipeline should have filled in.


def placeholders_in(text: str) -> list[tuple[int, str]]:
    """Find the `{{ ... }}` placeholders that keep a file from being YAML, with their lines."""
    bare = (re.sub(r"""'[^']*'|"[^"]*"|#.*""", "", line[:1000]) for line in text.split("\n"))
    found = (re.search(_BRACES, line) for line in bare)
    return [(number, match[0]) for number, match in enumerate(found, 1) if match]


def _refuse_unfilled(manifest: FileField) -> None:
    """Record a mistake for each placeholder that is left in a manifest.

    Where a program or a shell may be meant to read the braces, only those of known tools count.
    """
    leaves = [leaf for leaf in manifest.leaves() if isinstance(leaf.value, str)]
    words = [leaf for leaf in leaves if leaf.keys[-2:-1] in (("command",), ("args",))]
    programs = {word.keys[:-2] for word in words if word.keys[-2] == "command"}
    shells = {word.keys[:-2] for word in words if re.fullmatch(_SHELL, word.value)}
    for leaf in leaves:
        if {"annotations", "managedFields", "status"} & set(leaf.keys):
            continue
        if leaf.keys[-2:-1] in (("command",), ("args",)):
            is_literal = leaf.keys[:-2] in programs and leaf.keys[:-2] not in shells
            pattern = f"{_TOOL_PLACEHOLDER}|{_VARIABLE}" if is_literal else _TOOL_PLACEHOLDER
        elif leaf.key == "value":
            pattern = f"{_TOOL_PLACEHOLDER}|^{_VARIABLE}$"
        else:
            pattern = rf"{_BRACES}|\$\{{.*?\}}|\$[A-Z_]+"
        if found := re.search(pattern, leaf.value[:10_000]):
            leaf.wrong(f"has the placeholder {found[0][:80]}. {PLACEHOLDER_ADVICE}")
        elif leaf.key == "value" and (found := re.search(_VARIABLE, leaf.value)):
            leaf.note(f"has {found[0]}, which is passed as it is. Only $(NAME) is expanded.")
