"""The accounts in a run folder, from which its core-hours and GPU-hours are summed.

Each process that holds CPUs for the run has an account: a small file that it alone writes. The
file says what has been used so far, what is held now, and when it will next be written. So a reader
can bring a live one up to date, and one whose writer was killed is off by no more than that pause.
"""

from __future__ import annotations

import contextlib
import glob
import json
import os
import time

FOLDER = "logs/.usage"

# It is overwritten in place, since a rename can fail on SMB and would revive a deleted folder.
_BYTES = 256
_SHORTEST_PAUSE, _LONGEST_PAUSE = 1.0, 30.0
_PAUSES_IN_A_LIFE = 20


class Account:
    """One process's account. A disk that refuses it costs the figures, and never the run."""

    def __init__(self, folder: str, submission: str) -> None:
        name = f"{submission or 'script'}-{os.urandom(4).hex()}.json"
        self._path = os.path.join(folder, FOLDER, name)
        self._opened = self.due = time.monotonic()
        with contextlib.suppress(OSError):
            os.makedirs(os.path.dirname(self._path), exist_ok=True)
            open(self._path, "x").close()

    def write(self, core_seconds: float, gpu_seconds: float, cpus: float, gpus: float) -> None:
        """Record what has been used and what is held. Call it again by `due`."""
        now = time.monotonic()
        pause = min(max((now - self._opened) / _PAUSES_IN_A_LIFE, _SHORTEST_PAUSE), _LONGEST_PAUSE)
        self.due = now + pause
        used = {"core_seconds": core_seconds, "gpu_seconds": gpu_seconds}
        facts = {**used, "cpus": cpus, "gpus": gpus, "time": time.time(), "pause": pause}
        text = json.dumps({key: round(value, 3) for key, value in facts.items()})
        with contextlib.suppress(OSError), open(self._path, "r+") as file:
            file.write(text.ljust(_BYTES - 1) + "\n")


def hours_in(folder: str, submission: str = "") -> dict[str, float]:
    """Sum a folder's accounts, or one submission's, as `core_hours` and `gpu_hours`, if any."""
    cores, gpus = [], []
    for path in _accounts(folder, submission):
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError), open(path) as file:
            facts = json.load(file)
            since = min(max(time.time() - facts["time"], 0), facts["pause"])
            cores.append(facts["core_seconds"] + since * facts["cpus"])
            gpus.append(facts["gpu_seconds"] + since * facts["gpus"])
    if not cores:
        return {}
    return {"core_hours": round(sum(cores) / 3600, 6), "gpu_hours": round(sum(gpus) / 3600, 6)}


def start_afresh(folder: str, submission: str) -> None:
    """Empty all accounts but a submission's own. A deletion might not reach a fetched copy."""
    own = _accounts(folder, submission) if submission else []
    for path in set(_accounts(folder, "")).difference(own):
        with contextlib.suppress(OSError):
            os.truncate(path, 0)


def _accounts(folder: str, submission: str) -> list[str]:
    place = glob.escape(os.path.join(os.path.expanduser(folder), FOLDER))
    return glob.glob(os.path.join(place, f"{submission}-*.json" if submission else "*.json"))
