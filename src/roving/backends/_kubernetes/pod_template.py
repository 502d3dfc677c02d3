"""The user's pod template, which is laid over each of Roving's."""

from typing import Any

from roving._config import read_text
from roving._errors import UsageError
from roving.backends._kubernetes.api import Object
from roving.backends._kubernetes.no_restarts import CONTAINER

_APPENDED = {"tolerations", "envFrom", "hostAliases"}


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
