"""The runs that were started from this machine: a small file each, under `ROVING_HOME`."""

import json
from pathlib import Path
from typing import Any

import msgspec

from roving._errors import RovingError
from roving._notices import notice
from roving._runs.files import write_whole
from roving._variables import home

_NAME_A_CLUSTER = "backend", "context", "namespace", "hosts", "address"


class Ending(msgspec.Struct, frozen=True):
    state: str
    reason: str = ""
    exit_status: int | None = None


class Entry(msgspec.Struct, frozen=True, kw_only=True):
    """A reader ignores keys that it does not know, so a key added later needs a default."""

    name: str
    id: str
    created: float
    command: list[str]
    target: str = "local"
    settings: dict[str, Any] = {}
    """Enough to reach its engine again."""
    job: str = ""
    folder: str = ""
    """The run folder, as the driver sees it. The image's own command has none."""
    volume: str = ""
    """The one that holds that folder."""
    local: str = ""
    """Where the folder is on this machine, or is to be fetched to."""
    is_local: bool = False
    """Whether `local` has all that there is."""
    is_foreign: bool = False
    """Whether it was found on an engine. Only `stop` may then remove its job."""
    was_asked_to_stop: bool = False
    """To whoever else is watching, its end would look like a failure."""
    ending: Ending | None = None
    earlier_logs: int = 0
    """How many starts its folder had seen before it was submitted."""
    is_training: bool = False
    """Whether `train` or `serve` began it."""
    sweep: str = ""
    slot: int | None = None
    images_of_roles: list[str] = []
    """A group's programs run in these, and not in that of its settings."""

    @property
    def is_only_in_job(self) -> bool:
        """Whether it has a folder, which is neither here nor on a volume."""
        return bool(self.folder) and not (self.is_local or self.volume)

    @property
    def shown_folder(self) -> str:
        claim = self.volume.partition(":")[0]
        if self.is_local or not claim or claim.startswith("/"):
            return self.local if self.is_local else self.folder
        return f"{claim}:{self.folder}"

    @property
    def control(self) -> str:
        return f"roving-{self.name[:40]}-{self.id}"


def entries() -> list[Entry]:
    """Oldest first."""
    found = filter(None, (load(path.stem) for path in _folder().glob("*.json")))
    return sorted(found, key=lambda entry: entry.created)


def load(run_id: str) -> Entry | None:
    try:
        return msgspec.json.decode((_folder() / f"{run_id}.json").read_bytes(), type=Entry)
    except (OSError, msgspec.DecodeError):
        return None


def save(entry: Entry) -> None:
    try:
        _folder().mkdir(0o700, parents=True, exist_ok=True)
        write_whole(_path(entry), msgspec.json.format(msgspec.json.encode(entry)))
    except (OSError, RovingError):
        notice(f"Cannot write in {_folder()}, so `roving ls` will miss this run. Set ROVING_HOME.")


def forget(entry: Entry) -> None:
    _path(entry).unlink(missing_ok=True)


def sharing_folder_with(new: Entry) -> list[Entry]:
    def place(entry: Entry) -> object:
        if entry.is_local or not entry.volume:
            return entry.local or entry.id
        cluster = [json.dumps(entry.settings.get(key)) for key in _NAME_A_CLUSTER]
        return cluster, entry.volume, entry.folder

    return [entry for entry in entries() if entry.id != new.id and place(entry) == place(new)]


def _folder() -> Path:
    return Path(home(), "runs")


def _path(entry: Entry) -> Path:
    return _folder() / f"{entry.id}.json"
