"""The code bundle: one archive of all the code that a job needs beyond its image.

`lib` is the running copy of Roving, `bin/` holds commands, and `code/` is the snapshot of the
working folder. `project/` and `packages/` have the user's code from outside that folder.
"""

from __future__ import annotations

import contextlib
import gzip
import hashlib
import io
import os
import sys
import tarfile
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from roving import _stdlib
from roving._bundle import credentials, merging, user_files
from roving._bundle.library import ROVING, as_zip
from roving._bundle.packages import Packages, Selection
from roving._bundle.snapshot import Snapshot
from roving._config import Settings
from roving._errors import UsageError
from roving._messages import inform
from roving._runner.frozen import FrozenCode, is_code
from roving._runner.paths import below, is_within
from roving._variables import BUNDLE

_COMMAND = b'#!/bin/sh\nexec python3 -m roving "$@"\n'
_CONSOLE_SCRIPT = """#!/usr/bin/env python3
import sys
from {module} import {owner}
if __name__ == "__main__":
    sys.exit({function}())
"""
_RENAMED = "packages/by-name"
_NEVER_COPIED = credentials.REASON, "a volume"
# The year 2000. A zip file, and so a wheel, cannot hold a time before 1980.
_FIRST_TIME = 946_684_800
_left = ContextVar("left", default="")


class Bundle:
    """A code bundle's bytes, and where on this machine its folders came from."""

    is_in_place = False
    """Whether its job works in the user's own folder."""

    def __init__(self, data: bytes, origins: Mapping[str, str] = {}) -> None:
        self.data, self.digest = data, hashlib.sha256(data).hexdigest()
        self.origins = dict(sorted(origins.items(), key=lambda pair: -len(pair[1])))
        """For each of its folders, the one here that it is a copy of. Inner ones come first."""
        self.root = self.origins.get("code")
        self.search_path: list[str] = []
        """Its folders that the user's packages are imported from."""
        self.manifest: dict[str, Any] = {}
        """If it is `of_code`: what a job must know to use it in place."""
        self._parts: list[Snapshot] = []

    def __getstate__(self) -> dict[str, Any]:
        """Leave out this machine's lists of files, and Roving, which a reader of pickles has."""
        return {**vars(self), "_parts": [], "data": _with_library(self.data, b"")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, data=_with_library(state["data"], as_zip()))

    @classmethod
    def make(
        cls,
        settings: Settings,
        library: bytes,
        volumes: Iterable[str] = (),
        files: Mapping[str, bytes] = {},
        command: Sequence[str] = (),
    ) -> Bundle:
        """Pack a bundle for a job that has none of this machine's files."""
        files = {"lib": library, **files}
        if not settings.ship:
            return cls(_archive({}, files))
        results = merging.delivered(root := project_folder())
        if not is_within(root, os.getcwd()):
            raise UsageError(
                f"With hydra.job.chdir=true the working folder is {os.getcwd()}, but a job gets "
                f"only a copy of the project, {root}. Put hydra.run.dir and hydra.sweep.dir inside "
                "the project, or set hydra.job.chdir=false."
            )
        snapshot = Snapshot(root, settings.include, settings.ship_limit, volumes, results)
        packages = Packages(snapshot, command, shares_disk=False)
        inform(" ".join(map(str, [snapshot, *packages.parts.values()])))
        return cls._of(snapshot, packages, files | _console_scripts(packages))

    @classmethod
    def of_code(
        cls,
        settings: Settings,
        volumes: Iterable[str] = (),
        files: Mapping[str, bytes] = {},
        command: Sequence[str] = (),
    ) -> Bundle:
        """Pack only the code, for a job on a shared disk, which finds the rest in place."""
        if not settings.ship:
            return cls(_archive({}, files))
        snapshot = Selection(project_folder(), True, include=settings.include, volumes=volumes)
        packages = Packages(snapshot, command, shares_disk=True)
        # An image has none of this environment's commands.
        scripts = _console_scripts(packages) if settings.image else {}
        bundle = cls._of(snapshot, packages, {**files, **scripts})
        parts = {"code": snapshot, **packages.parts}
        skipped = [name for name, why in snapshot.skipped.items() if why in _NEVER_COPIED]
        bundle.manifest = {
            "origins": bundle.origins,
            "packages": {
                name: os.path.join(path, "__init__.py") if os.path.isdir(path) else path
                for name, path in packages.modules.items()
            },
            "without_logins": [f"{k}/{name}" for k in parts for name in parts[k].rewritten],
            "never_copied": [*skipped, *snapshot.rewritten],
            "credential_names": credentials.NAMES,
            "credential_contents": credentials.CONTENTS,
        }
        return bundle

    @classmethod
    def _of(cls, snapshot: Snapshot, packages: Packages, files: Mapping[str, bytes]) -> Bundle:
        parts = {"code": snapshot, **packages.parts}
        places = cls(b"", {name: part.root for name, part in parts.items()})
        search_path = [*filter(None, map(places.locate, packages.search_path))]
        # The working folder keeps its place in the project.
        links = {
            f"{name}/{rest}": "code"
            for name, part in packages.parts.items()
            if (rest := below(part.root, snapshot.root))
        }
        for name, path in packages.modules.items():
            if Path(path).stem != name and (target := places.locate(path)):
                links[f"{_RENAMED}/{name}{'' if os.path.isdir(path) else '.py'}"] = target
                search_path.append(_RENAMED)
        bundle = cls(_archive(parts, files, links), places.origins)
        bundle.search_path, bundle._parts = [*dict.fromkeys(search_path)], [*parts.values()]
        return bundle

    @classmethod
    def received(cls) -> Bundle | None:
        """Return the bundle that this driver came in, if any. Its workers get it too."""
        folder = os.environ.get(BUNDLE, "")
        if not folder or not os.path.exists(path := os.path.join(folder, "parcel.tar.gz")):
            return None
        places = {name: os.path.join(folder, name) for name in ("code", "project", "packages")}
        origins = {name: os.path.realpath(at) for name, at in places.items() if os.path.isdir(at)}
        with open(path, "rb") as file:
            return cls(file.read(), origins)

    def announce_freezing(self) -> None:
        """Tell the user what a bundle from `of_code` holds, and what it leaves out."""
        if not self._parts:
            return
        text = f"Freezing the code: {'; '.join(part.summary for part in self._parts)}."
        skipped = self._parts[0].skipped.items()
        if secret := [f"{name} ({why})" for name, why in skipped if why == credentials.REASON]:
            text += f" Left out, and read in place: {', '.join(secret)}."
        inform(text)

    def is_current(self) -> bool:
        """Whether packing again would give the same files."""
        is_here = not self._parts or os.path.realpath(project_folder()) == self.root
        return is_here and all(part.is_current() for part in self._parts)

    def locate(self, path: str) -> str | None:
        """Return the place in the bundle of a path on this machine, if it has one."""
        real = os.path.realpath(path)
        for name, folder in {"lib/roving": ROVING, **self.origins}.items():
            if (rest := below(folder, real)) is not None:
                return os.path.join(name, rest).rstrip("/")
        return None

    def origin_of(self, place: str) -> str | None:
        """Return the path on this machine that a place in the bundle is a copy of, if any."""
        for name, folder in self.origins.items():
            if (rest := below(name, place)) is not None:
                return os.path.normpath(os.path.join(folder, rest))
        return None


class LibraryBundle(Bundle):
    """A bundle of Roving alone, for a worker whose image sees the driver's files in place."""

    is_in_place = True

    def __init__(self, library: bytes, code: FrozenCode | None) -> None:
        super().__init__(_archive({}, {"lib": library}))
        self._code = code

    def locate(self, path: str) -> str | None:
        """Return the user's code by its own path. The driver's other packages have none."""
        code, path = self._code, os.path.abspath(path)
        is_users = code and (code.copy_of(path) or is_within(code.workspace or code.root, path))
        is_installed = "site-packages" in path.split("/")
        return super().locate(path) or (path if is_users and not is_installed else None)


def project_folder() -> str:
    """Return the working folder, or the project that Hydra or a script has left for it."""
    hydra = sys.modules.get("hydra.core.hydra_config")
    left = _left.get()
    if hydra and hydra.HydraConfig.initialized():
        runtime = hydra.HydraConfig.get().runtime
        left, output = str(runtime.cwd), getattr(runtime, "output_dir", None)
        if output and os.path.realpath(output) == os.getcwd():
            return left
    return left if left and is_within(left, os.getcwd()) else os.getcwd()


@contextlib.contextmanager
def for_own_workers() -> Iterator[None]:
    """Within the block, a script that has moved to a subfolder keeps the project it started in.

    A script that moves to its own folder has chosen that as its project. So has one that submits a
    run from a subfolder, since the run's command is relative to it.
    """
    script = os.path.realpath(getattr(sys.modules["__main__"], "__file__", None) or "/")
    first = _stdlib.first_folder()
    has_left = first and is_within(first, script) and not is_within(os.getcwd(), script)
    before = _left.set(first if has_left else "")
    try:
        yield
    finally:
        _left.reset(before)


def with_data(
    bundle: bytes, snapshot: Snapshot, results: Collection[str], more: Mapping[str, str]
) -> bytes:
    """Return a bundle that has the code of `bundle`, and the data of a later `snapshot`.

    Files that are `results` of runs are data, whatever their kind. `more` maps the names of further
    files to their paths.
    """

    def is_data(name: str) -> bool:
        with contextlib.suppress(OSError):
            return name in written or not is_code(os.path.join(snapshot.root, name))
        return False  # It is code that has been deleted since.

    written, data = set(results), io.BytesIO()
    with tarfile.open(fileobj=io.BytesIO(bundle)) as earlier, _packing(data) as archive:
        kept = set()
        for member in earlier:
            top, _, name = member.name.partition("/")
            if top != "code" or not name or not is_data(name):
                archive.addfile(member, earlier.extractfile(member) if member.isfile() else None)
                kept.add(member.name)
        _add_snapshot(archive, "code", snapshot, without=kept)
        for name, path in more.items():
            if name not in snapshot.paths:
                _add(archive, f"code/{name}", path)
    return data.getvalue()


def _with_library(bundle: bytes, library: bytes) -> bytes:
    data = io.BytesIO()
    with tarfile.open(fileobj=io.BytesIO(bundle)) as earlier, _packing(data) as archive:
        for member in earlier:
            if member.name == "lib":
                _add_bytes(archive, member.name, library)
            else:
                archive.addfile(member, earlier.extractfile(member) if member.isfile() else None)
    return data.getvalue()


def _console_scripts(packages: Packages) -> dict[str, bytes]:
    scripts = {}
    for name, target in packages.commands().items():
        module, _, function = (part.strip() for part in target.partition(":"))
        owner = function.partition(".")[0]
        text = _CONSOLE_SCRIPT.format(module=module, owner=owner, function=function)
        scripts[f"bin/{name}"] = text.encode()
    return scripts


def _archive(
    parts: Mapping[str, Snapshot], files: Mapping[str, bytes], links: Mapping[str, str] = {}
) -> bytes:
    """Pack the parts. The same files give the same bytes, whenever they were written."""
    data = io.BytesIO()
    with _packing(data) as archive:
        for name, content in {"bin/roving": _COMMAND, **files}.items():
            _add_bytes(archive, name, content, 0o755 if name.startswith("bin/") else 0o644)
        for folder, snapshot in parts.items():
            _add(archive, folder, snapshot.root)
            _add_snapshot(archive, folder, snapshot)
        for name, target in links.items():
            _add_link(archive, name, os.path.relpath(f"/{target}", os.path.dirname(f"/{name}")))
    return data.getvalue()


@contextlib.contextmanager
def _packing(data: io.BytesIO) -> Iterator[tarfile.TarFile]:
    with (
        gzip.GzipFile(fileobj=data, mode="wb", compresslevel=1, mtime=0) as packed,
        tarfile.open(fileobj=packed, mode="w", format=tarfile.GNU_FORMAT) as archive,
    ):
        yield archive


def _add_snapshot(
    archive: tarfile.TarFile, folder: str, snapshot: Snapshot, without: Collection[str] = ()
) -> None:
    ranks = _ranks_by_age(snapshot)
    for name, path in _sources(snapshot).items():
        if (whole := f"{folder}/{name}") not in without:
            _add(archive, whole, path, snapshot.rewritten.get(name), ranks.get(name, 0))
    for name, target in snapshot.links.items():
        if (whole := f"{folder}/{name}") not in without:
            _add_link(archive, whole, target)


def _sources(snapshot: Snapshot) -> dict[str, str]:
    """Return the path that each file is read from. A job passes on its own frozen modules."""
    sources = {name: os.path.join(snapshot.root, name) for name in snapshot.paths}
    if code := FrozenCode.current():
        for name, path in sources.items():
            if name.endswith(".py"):
                sources[name] = code.copy_of(path) or path
        if code.root == snapshot.root:  # Some may have been deleted since.
            for name in sorted(name for name in code.code("code") if name.endswith(".py")):
                sources.setdefault(name, os.path.join(code.folder, "code", name))
    return sources


def _add_link(archive: tarfile.TarFile, name: str, target: str) -> None:
    link = tarfile.TarInfo(name)
    link.type, link.linkname = tarfile.SYMTYPE, target
    archive.addfile(link)


def _ranks_by_age(snapshot: Snapshot) -> dict[str, int]:
    """Rank the files of each folder and type by age, so that the newest checkpoint stays so."""
    alike: dict[tuple[str, str], list[tuple[int, str]]] = {}
    for name in snapshot.paths:
        if (suffix := os.path.splitext(name)[1]) != ".py":
            with contextlib.suppress(OSError):
                changed = os.stat(os.path.join(snapshot.root, name)).st_mtime_ns
                alike.setdefault((os.path.dirname(name), suffix), []).append((changed, name))
    return {name: rank for each in alike.values() for rank, (_, name) in enumerate(sorted(each))}


def _add(
    archive: tarfile.TarFile, name: str, path: str, text: str | None = None, rank: int = 0
) -> None:
    try:
        status = os.stat(path)
        if os.path.isdir(path):
            folder = tarfile.TarInfo(name)
            folder.type, folder.mode, folder.mtime = tarfile.DIRTYPE, 0o755, _FIRST_TIME + rank
            return archive.addfile(folder)
        with user_files.opened(path) as file:
            content = file.read() if text is None else text.encode()
    except FileNotFoundError:
        return None  # An editor's, or a running program's.
    except OSError as error:
        raise UsageError(
            f"Cannot ship {path}: {error.strerror}. Name it in .rovingignore."
        ) from None
    return _add_bytes(archive, name, content, 0o755 if status.st_mode & 0o100 else 0o644, rank)


def _add_bytes(
    archive: tarfile.TarFile, name: str, content: bytes, mode: int = 0o644, rank: int = 0
) -> None:
    member = tarfile.TarInfo(name)
    member.size, member.mode, member.mtime = len(content), mode, _FIRST_TIME + rank
    archive.addfile(member, io.BytesIO(content))
