"""Pods of plain Jobs, in one namespace."""

from roving.backends._kubernetes.workers import KubernetesBackend

create = KubernetesBackend
