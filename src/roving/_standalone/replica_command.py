"""A replica's command, and all that it starts."""

from __future__ import annotations

import contextlib
import os
import select
import signal
import subprocess
import sys
import time

from roving._standalone import frozen, inventory
from roving._standalone.family import Family, reap_orphans
from roving._standalone.shared_disk import list_edits

_PIECE_BYTES = 256 << 10
_SECONDS_TO_DIE = 120.0
_KILL_THE_GROUP = 'trap "" TERM; read _; kill -KILL -"$1"'


class Command:
    def __init__(self, words: list[str], environment: dict[str, str]) -> None:
        self.oom_kills = inventory.oom_kills()
        self._stand_ins = contextlib.ExitStack()
        if code := frozen.FrozenCode.current(environment):
            environment = {**environment, **frozen.hooks_for(environment, words)}
            if edits := environment.get(frozen.EDITS_VARIABLE):  # It has waited since then.
                own = list_edits(f"{edits}.replicas", code.edits)
                environment[frozen.EDITS_VARIABLE] = own
            words = self._stand_ins.enter_context(frozen.frozen_scripts(code, words, os.getcwd()))
        self.process = subprocess.Popen(
            words,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=environment,
            start_new_session=True,
        )
        self._undertaker = None
        # On a plain host, nothing else ends the command if this process is killed.
        with contextlib.suppress(FileNotFoundError):  # An image with no shell ends whole anyway.
            self._undertaker = subprocess.Popen(
                ["/bin/sh", "-c", _KILL_THE_GROUP, "roving", str(self.process.pid)],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
        streams = enumerate((self.process.stdout, self.process.stderr), 1)
        self.pipes = {stream: fd for fd, stream in streams if stream}
        self.family = Family(self.process.pid)
        self.is_halted = False
        self.kill_at = float("inf")
        self.look_at = time.monotonic()
        """When to see next whether it listens on its ports; 0 once it has."""

    def read(self) -> list[tuple[int, bytes]]:
        found = []
        for pipe in select.select(list(self.pipes), [], [], 0)[0]:
            if data := os.read(pipe.fileno(), _PIECE_BYTES):
                found.append((self.pipes[pipe], data))
            else:
                del self.pipes[pipe]
                pipe.close()
        return found

    def has_ended(self) -> bool:
        """One that is halted is waited for with its children, which do a script's real work."""
        if time.monotonic() > self.kill_at + _SECONDS_TO_DIE:
            sys.exit("The command does not end even on SIGKILL, as when a disk or a GPU hangs.")
        if time.monotonic() > self.kill_at:
            self.family.send_signal(signal.SIGKILL)
        reap_orphans([*filter(None, (self.process, self._undertaker))])
        return self.process.poll() is not None and not (self.is_halted and self.family.living())

    def close(self) -> None:
        self.family.send_signal(signal.SIGKILL)
        if self._undertaker:
            self._undertaker.communicate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(1)
        for pipe in self.pipes:
            pipe.close()
        self._stand_ins.close()
