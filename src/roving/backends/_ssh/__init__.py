"""Hosts that the user's own OpenSSH can reach."""

from roving.backends._ssh.workers import SshBackend

create = SshBackend
