"""Pods of plain Jobs, in one namespace."""

from roving._backends.kubernetes.workers import KubernetesBackend

create = KubernetesBackend
