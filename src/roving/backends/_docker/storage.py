"""A run's files on Docker: on a volume, or in its container until that is removed."""

import contextlib
import os
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from roving._config import Volume
from roving._runner import exec_helper
from roving.backends._base import WORK, Launcher, Refusal, local_path
from roving.backends._docker.client import Engine
from roving.backends._docker.workers import DockerBackend
from roving.backends._remote_commands import NotThere, write_all
from roving.backends._storage import Files, Gone, Place, RemoteStorage


class InContainer(RemoteStorage):
    """Docker's storage. A volume is a folder of this machine, so a run folder on one is here."""

    def __init__(self, backend: DockerBackend, launcher: Launcher) -> None:
        self._backend, self._launcher = backend, launcher

    def own_place(self, name: str, run_id: str) -> Place:
        return Place(f"{WORK}/runs/{name}", stash=f"{WORK}/stash")

    def place(self, name: str, run_id: str, wanted: Path, volumes: Sequence[Volume]) -> Place:
        place = super().place(name, run_id, wanted, volumes)
        if not place.volume:
            return place
        volume = Volume.parse(place.volume)
        return place._replace(here=local_path(volume) + place.folder[len(volume.destination) :])

    def waits_for_fetch(self) -> str:
        return "in its container"

    @contextlib.contextmanager
    def open(self, job: str, place: Place) -> Iterator[Files]:
        if place.volume:
            yield _OnVolume(self._launcher, job, place)
        elif self._launcher.look(job):
            yield _OfContainer(self._launcher, job, self._backend.engine)
        else:
            raise Gone(f"Its container, {job}, has been removed.")


class _OfContainer(Files):
    """Read by the engine itself, since an ended container has no `exec`."""

    def __init__(self, launcher: Launcher, job: str, engine: Engine) -> None:
        super().__init__(launcher, job)
        self._engine = engine

    def _send(self, path: str, stream: int) -> None:
        try:
            with self._engine.asking(f"give {path}"):
                chunks = self._engine.api.get_archive(self.job, path)[0]
        except Refusal as refusal:
            if refusal.status == 404:
                raise NotThere(path) from None
            raise
        with contextlib.closing(chunks):
            for chunk in chunks:
                write_all(stream, chunk)


class _OnVolume(Files):
    """The files under a run folder that this machine has at another path."""

    def __init__(self, launcher: Launcher, job: str, place: Place) -> None:
        super().__init__(launcher, job)
        self._place = place

    def _here(self, path: str) -> str:
        return self._place.here + path.removeprefix(self._place.folder)

    def _send(self, path: str, stream: int) -> None:
        if not os.path.exists(self._here(path)):
            raise NotThere(path)
        with open(stream, "wb", closefd=False) as file:
            exec_helper.pack(self._here(path), file)

    def delete(self, path: str) -> None:
        shutil.rmtree(self._here(path), ignore_errors=True)  # The job's user may own it.
