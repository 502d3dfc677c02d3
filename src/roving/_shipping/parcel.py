"""One archive of all the code that a job needs beyond its image.

`lib` is the running copy of Roving, `bin/` holds its command, and `code/` is the snapshot of the
working folder.
"""

from __future__ import annotations

import hashlib
import io
import os
import tarfile
from collections.abc import Iterable, Mapping

from roving._errors import UsageError
from roving._notices import inform
from roving._settings import Settings
from roving._shipping.library import ROVING
from roving._shipping.snapshot import Snapshot
from roving._variables import PARCEL

_COMMAND = b'#!/bin/sh\nexec python3 -m roving "$@"\n'


class Parcel:
    def __init__(self, data: bytes, root: str | None, snapshot: Snapshot | None = None) -> None:
        self.data, self.root, self._snapshot = data, root, snapshot
        self.digest = hashlib.sha256(data).hexdigest()

    @classmethod
    def make(
        cls,
        settings: Settings,
        library: bytes,
        volumes: Iterable[str] = (),
        files: Mapping[str, bytes] = {},
    ) -> Parcel:
        files = {"lib": library, **files}
        if not settings.ship:
            return cls(_archive(None, files), None)
        snapshot = Snapshot(os.getcwd(), settings.include, settings.ship_limit, volumes)
        inform(str(snapshot))
        return cls(_archive(snapshot, files), snapshot.root, snapshot)

    @classmethod
    def received(cls) -> Parcel | None:
        """The one that this driver came in, which its workers get too."""
        folder = os.environ.get(PARCEL, "")
        if not folder or not os.path.exists(path := os.path.join(folder, "parcel.tar.gz")):
            return None
        code = os.path.realpath(os.path.join(folder, "code"))
        with open(path, "rb") as file:
            return cls(file.read(), code if os.path.isdir(code) else None)

    def is_current(self) -> bool:
        return not self._snapshot or self._snapshot.is_current()

    def locate(self, path: str) -> str | None:
        """Where in the parcel a path of this machine is, if anywhere."""
        real = os.path.realpath(path)
        for folder, name in ((ROVING, "lib/roving"), (self.root, "code")):
            if folder and f"{real}/".startswith(f"{folder}/"):
                return name + real[len(folder) :]
        return None


def _archive(snapshot: Snapshot | None, files: Mapping[str, bytes]) -> bytes:
    data = io.BytesIO()
    with tarfile.open(
        fileobj=data, mode="w:gz", compresslevel=1, format=tarfile.GNU_FORMAT
    ) as archive:
        _add_bytes(archive, "bin/roving", _COMMAND, 0o755)
        for name, content in files.items():
            _add_bytes(archive, name, content)
        if snapshot:
            _add(archive, "code", snapshot.root)
            for name in snapshot.paths:
                _add(archive, f"code/{name}", os.path.join(snapshot.root, name))
            for name, target in snapshot.links.items():
                link = tarfile.TarInfo(f"code/{name}")
                link.type, link.linkname = tarfile.SYMTYPE, target
                archive.addfile(link)
    return data.getvalue()


def _add(archive: tarfile.TarFile, name: str, path: str) -> None:
    try:
        status = os.stat(path)
        if os.path.isdir(path):
            folder = tarfile.TarInfo(name)
            folder.type, folder.mode = tarfile.DIRTYPE, 0o755
            return archive.addfile(folder)
        with open(path, "rb") as file:
            content = file.read()
    except FileNotFoundError:
        return None  # An editor's, or a running program's.
    except OSError as error:
        raise UsageError(
            f"Cannot ship {path}: {error.strerror}. Name it in .rovingignore."
        ) from None
    mode = 0o755 if status.st_mode & 0o100 else 0o644
    return _add_bytes(archive, name, content, mode, int(status.st_mtime))


def _add_bytes(
    archive: tarfile.TarFile, name: str, content: bytes, mode: int = 0o644, mtime: int = 0
) -> None:
    member = tarfile.TarInfo(name)
    member.size, member.mode, member.mtime = len(content), mode, mtime
    archive.addfile(member, io.BytesIO(content))
