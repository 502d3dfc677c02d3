"""What SSH and Ray have in common: plain hosts, on which `resident` does an engine's chores."""

import abc
import base64
import contextlib
import io
import json
import posixpath
import tarfile
import zlib
from collections.abc import Mapping
from typing import Any, ClassVar

from roving._backends import errands
from roving._backends.base import Backend
from roving._backends.launcher import DriverSpec, Launcher, Streams, WorkersJob
from roving._errors import UsageError
from roving._settings import Settings, Volume
from roving._settings.keys import PERSISTENT

_LOADER = """\
import sys, types
for name, source in {modules!r}.items():
    sys.modules[name] = module = types.ModuleType(name)
    exec(compile(source, name, "exec"), vars(module))
module.main(*{call!r})
"""


def program(place: list[Any], errand: str, *arguments: object) -> str:
    """Python source that does one of the resident's errands."""
    modules = {"roving": "", "roving._standalone": ""}
    for name in ("common", "inventory", "resident"):  # Each after those that it imports.
        modules[f"roving._standalone.{name}"] = errands.source_of(name)
    return _LOADER.format(modules=modules, call=(place, errand, list(arguments)))


def one_line(source: str) -> str:
    """The same with no quote or line break in it, so that any login shell passes it on whole."""
    packed = base64.b64encode(zlib.compress(source.encode(errors="backslashreplace"))).decode()
    return f'import base64,zlib;exec(zlib.decompress(base64.b64decode("{packed}")))'


def archive_of(files: Mapping[str, bytes]) -> bytes:
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return data.getvalue()


def with_plain_volumes(settings: Settings) -> Settings:
    """Nothing is mounted, so a volume's folder is at its own path."""
    for volume in settings.volumes:
        if volume.read_only or volume.destination not in (PERSISTENT, volume.source.rstrip("/")):
            raise UsageError(
                f"Nothing can be mounted on {settings.target}. Give -v {volume.source}."
            )
        if not volume.source.startswith("/") or not volume.source.strip("/"):
            raise UsageError(
                f"On {settings.target} a volume is a folder that its hosts have, by its whole "
                f"path, and not {volume.source!r}."
            )
    paths = ["/" + posixpath.normpath(volume.source).lstrip("/") for volume in settings.volumes]
    return settings._replace(volume=tuple(f"{path}:{path}" for path in paths))


class HostLauncher(Launcher):
    """A job is NAME@HOST, and keeps its files on that host until it is removed."""

    refuses: ClassVar[Mapping[str, str]] = {
        **Launcher.refuses,
        **dict.fromkeys(
            ("image", "registry", "base_image"), "its jobs run on the hosts themselves"
        ),
    }
    mounts = False

    def __init__(self, backend: Backend) -> None:
        self._options = backend.settings.options

    @abc.abstractmethod
    def _do(self, host: str, streams: Streams, errand: str, *arguments: object) -> int:
        """Have the resident on that host do an errand, and return its status."""

    def _host_of(self, job: str) -> str:
        return job.partition("@")[2]

    def own_folder(self, name: str, run_id: str) -> str:
        return f"{self._options.job_folder}/jobs/{name}-{run_id}/run"

    def execute(
        self, job: str, command: list[str], streams: Streams, worker: WorkersJob | None = None
    ) -> int:
        host, inner = (worker.host, worker.id) if worker else (self._host_of(job), "")
        return self._do(host, streams, "enter", name_of(job), inner, command)

    def download(self, job: str, path: str, stream: int) -> None:
        errands.run(self, job, "send", path, stdout=stream)

    def mounted(self, volume: Volume) -> contextlib.AbstractContextManager[str]:
        """Its source names a host."""
        return contextlib.nullcontext(f"@{volume.source}")


def name_of(job: str) -> str:
    return job.partition("@")[0]


def inbox(spec: DriverSpec, **more: object) -> dict[str, bytes]:
    """The files of a driver's job. Its variables go by its orders, where nothing expands them."""
    own = {"work": "work", "parcel": ["parcel"], "leaves_status": True, "owns_group": True}
    return {
        "keeper.zip": errands.keeper(),
        "orders.json": json.dumps(
            {**spec.orders, **own, "variables": spec.variables, **more}
        ).encode(),
        "parcel": spec.parcel,
        "note": spec.note.encode(),
    }
