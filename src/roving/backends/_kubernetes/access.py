"""The rights that a user needs to launch runs, and the account that gives a driver its own.

A driver gets an account and a role that its Job owns. The `edit` ClusterRole lets no one make
roles, so its holders' drivers share one account, which an administrator makes once. The user's own
login is never lent to a pod.
"""

import os

from roving._errors import RovingError
from roving._messages import notice
from roving.backends import DriverSpec, EngineError
from roving.backends._kubernetes.api import Object, is_over_quota
from roving.backends._kubernetes.cluster import Cluster
from roving.backends._kubernetes.manifests import POD_UID, head

SHARED_ACCOUNT = "roving-driver"
_RBAC = "rbac.authorization.k8s.io"
_REVIEWS = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"
_NEEDED_TO_LAUNCH = (
    ("create", "batch", "jobs"),
    ("create", "", "secrets"),
    ("get", "", "pods/log"),
    ("create", "", "pods/exec"),
)
_RULES_FOR_WORKERS = [
    {"apiGroups": ["batch"], "resources": ["jobs"], "verbs": ["create", "get", "patch", "delete"]},
    {"apiGroups": [""], "resources": ["pods"], "verbs": ["list", "watch", "delete"]},
    {"apiGroups": [""], "resources": ["pods/log"], "verbs": ["get"]},
    {"apiGroups": [""], "resources": ["events"], "verbs": ["list"]},
    {"apiGroups": [""], "resources": ["secrets"], "verbs": ["create"]},
]
_RULES_FOR_CONTROLLER = [
    *_RULES_FOR_WORKERS,
    {"apiGroups": ["batch"], "resources": ["jobs"], "verbs": ["list"]},
    {"apiGroups": [""], "resources": ["pods/exec"], "verbs": ["get", "create"]},
]
# Its submitter can do without these, and so can a controller.
_OPTIONAL_FOR_CONTROLLER = (
    ("", "persistentvolumeclaims", ["create", "get", "list", "patch", "delete"]),
    ("", "secrets", ["patch"]),
    ("", "resourcequotas", ["list"]),
    ("", "serviceaccounts", ["create"]),
    (_RBAC, "roles", ["create"]),
    (_RBAC, "rolebindings", ["create"]),
)


class Access:
    """What this user may do in a namespace, and may let a driver do."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster, self._settings = cluster, cluster.settings
        self._grants: dict[bool, bool] = {}

    def may(self, verb: str, group: str, resource: str) -> bool:
        if self._settings.dry_run:
            return True
        api, (kind, _, part) = self._cluster.api, resource.partition("/")
        asked = {"verb": verb, "group": group, "resource": kind, "subresource": part}
        review = {"spec": {"resourceAttributes": {**asked, "namespace": api.namespace}}}
        return bool(api.call("POST", _REVIEWS, review)["status"]["allowed"])

    def check(self) -> None:
        """Raise the reason if this user could launch no driver, or none that has workers."""
        self._check_launching()
        is_named = self._settings.options.service_account
        if not (is_named or self._can_grant(has_workers=True) or self._has_shared_account()):
            raise RovingError(self._request_to_administrator())

    def check_controller(self) -> None:
        """Raise the reason if a controller could get no account, or if its own lacks a right."""
        self._check_launching()
        has_account = self._settings.options.service_account or POD_UID in os.environ
        if not (has_account or self._can_give(_RULES_FOR_CONTROLLER)):
            raise RovingError(
                f"In {self._cluster.api.namespace} you may not give a pod the role that it needs "
                "to start runs, and your own login is never lent to one. Set `service_account` to "
                "an account that may launch runs, such as one with the `edit` role."
            )

    def _check_launching(self) -> None:
        denied = [f"{need[0]} {need[2]}" for need in _NEEDED_TO_LAUNCH if not self.may(*need)]
        if denied:
            raise RovingError(
                f"In {self._cluster.api.namespace} you may not {', '.join(denied)}. "
                "Ask the cluster's administrator for the `edit` role there."
            )

    def account_for(self, spec: DriverSpec) -> tuple[str, list[Object]]:
        """Return the account whose token a driver gets, if any, and what must be made for it."""
        has_workers = bool(spec.workers)
        if not (has_workers or spec.is_controller or (spec.command and self._settings.requeue > 0)):
            return "", []
        if named := self._settings.options.service_account:
            return named, []
        if spec.is_controller:
            return spec.job_name, _account(spec.job_name, self._rules_for_controller())
        if self._can_grant(has_workers):
            return spec.job_name, _account(spec.job_name, _rules(spec.job_name, has_workers))
        if self._has_shared_account():
            return SHARED_ACCOUNT, []
        doctor = f"roving doctor --on {self._settings.target}"
        notice(f"{self._lack(has_workers)} `{doctor}` prints what to ask of an administrator.")
        return "", []

    def _rules_for_controller(self) -> list[Object]:
        rules = list(_RULES_FOR_CONTROLLER)
        for group, resource, wanted in _OPTIONAL_FOR_CONTROLLER:
            if verbs := [verb for verb in wanted if self.may(verb, group, resource)]:
                rules.append({"apiGroups": [group], "resources": [resource], "verbs": verbs})
        return rules

    def _can_grant(self, has_workers: bool) -> bool:
        if has_workers not in self._grants:
            self._grants[has_workers] = self._can_give(_rules("roving-trial", has_workers))
        return self._grants[has_workers]

    def _can_give(self, rules: list[Object]) -> bool:
        return self._settings.dry_run or (
            self.may("create", "", "serviceaccounts")
            and self.may("create", _RBAC, "rolebindings")
            and self._can_make_role(rules)
        )

    def _can_make_role(self, rules: list[Object]) -> bool:
        """Make a role on trial, since no one may grant a right that they lack."""
        _, role, _ = _account(f"roving-trial-{os.urandom(4).hex()}", rules)
        try:
            self._cluster.api.call("POST", "roles", role, dryRun="All")
        except EngineError as refusal:
            if refusal.status not in (403, 404):
                raise
            return refusal.status == 404 or is_over_quota(refusal)
        return True

    def _has_shared_account(self) -> bool:
        only = f"metadata.name={SHARED_ACCOUNT}"
        return bool(self._cluster.api.visible("serviceaccounts", fieldSelector=only))

    def _lack(self, has_workers: bool) -> str:
        cause = f"You may not make roles in {self._cluster.api.namespace}, so a run there"
        if not has_workers:
            return f"{cause} will not be requeued."
        return (
            f"{cause} will not be requeued, and cannot start pods. If it starts Roving's workers, "
            "keep them in its own pod with --workers-on local."
        )

    def _request_to_administrator(self) -> str:
        import yaml

        objects = _account(SHARED_ACCOUNT, _RULES_FOR_WORKERS)
        for each in objects:
            each["metadata"] = {"name": SHARED_ACCOUNT, "namespace": self._cluster.api.namespace}
        # One document stays valid however it is indented.
        whole = {"apiVersion": "v1", "kind": "List", "items": objects}
        manifest = yaml.safe_dump(whole, sort_keys=False, default_flow_style=None)
        return (
            f"{self._lack(has_workers=True)} Or ask the cluster's administrator to apply this "
            f"once. It grants nothing that the `edit` role lacks.\n\n{manifest}"
        )


def _rules(job: str, has_workers: bool) -> list[Object]:
    """Return a driver's rights. With no workers, they are only those that end its restarts."""
    if has_workers:
        return _RULES_FOR_WORKERS
    return [
        {"apiGroups": ["batch"], "resources": ["jobs"], "verbs": ["patch"], "resourceNames": [job]},
        {"apiGroups": [""], "resources": ["pods"], "verbs": ["list"]},
    ]


def _account(name: str, rules: list[Object]) -> list[Object]:
    binding = {
        "subjects": [{"kind": "ServiceAccount", "name": name}],
        "roleRef": {"apiGroup": _RBAC, "kind": "Role", "name": name},
    }
    return [
        head("v1", "ServiceAccount", name),
        {**head(f"{_RBAC}/v1", "Role", name), "rules": rules},
        {**head(f"{_RBAC}/v1", "RoleBinding", name), **binding},
    ]
