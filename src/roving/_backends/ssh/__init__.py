"""Hosts that the user's own OpenSSH can reach."""

from roving._backends.ssh.workers import SshBackend

create = SshBackend
