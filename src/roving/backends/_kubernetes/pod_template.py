"""The user's pod template, which is laid over each of Roving's."""

from typing import Any, TypedDict

import msgspec

from roving._config import read_text
from roving._errors import UsageError
from roving.backends._kubernetes.api import Object
from roving.backends._kubernetes.no_restarts import CONTAINER

_APPENDED = {"tolerations", "envFrom", "hostAliases"}


# The parts that Roving itself reads. The API server checks the rest.
class _Metadata(TypedDict, total=False):
    labels: dict[str, str | None] | None
    annotations: dict[str, str | None] | None


class _Spec(TypedDict, total=False):
    containers: list[Object]
    volumes: list[Object] | None
    securityContext: Object | None


class _Pod(TypedDict, total=False):
    metadata: _Metadata
    spec: _Spec


def read(given: str | Object) -> Object:
    """Read a pod template: a Pod's manifest, or just its `metadata` and `spec`."""
    source = given if isinstance(given, str) else "pod_template"
    content = (_read_file(given) if given and isinstance(given, str) else given) or {}
    if (
        not isinstance(content, dict)
        or content.keys() - {"apiVersion", "kind", "metadata", "spec"}
        or content.get("kind", "Pod") != "Pod"
    ):
        raise UsageError(f"{source} must be a Pod, or hold just a pod's `metadata` and `spec`.")
    try:
        msgspec.convert(content, _Pod)
    except msgspec.ValidationError as error:
        raise UsageError(
            f"{source} is not a pod's manifest: {error}. Put quotes around a label or an "
            "annotation that looks like a number or a date, and a plain space after each colon."
        ) from None
    template = {part: dict(content[part]) for part in ("metadata", "spec") if part in content}
    template.get("metadata", {}).pop("name", None)
    if listed := template.get("spec", {}).get("containers"):
        template["spec"]["containers"] = list(map(_named, listed))
    return template


def _read_file(path: str) -> Any:
    import yaml

    from roving._config.documents import Document

    text = read_text(path)
    Document(path, text, "YAML").parse()  # It says what is wrong, and on which line.
    return yaml.safe_load(text)  # As kubectl reads it, to which the mode 0644 is octal.


def _named(container: Object) -> Object:
    """Give Roving's name to a container that has no image, and so cannot be a sidecar."""
    is_sidecar = "image" in container and "name" in container
    return container if is_sidecar else {**container, "name": CONTAINER}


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
