"""The body of each request to create a container. Nothing here talks to the engine."""

from typing import Any

from roving._runner.bootstrap import INDEX_VARIABLE
from roving._runner.sysinfo import share, visible_gpus
from roving.backends import DriverSpec, JobSpec, Resources, Settings
from roving.backends import _containers as containers
from roving.backends._base import local_path

ROLE, OWNER, ANNOTATION = "roving.role", "roving.owner", "roving.note"
# In place of the engine's defaults, which may rotate the log or keep none.
_WHOLE_LOG = {
    "Type": "json-file",
    "Config": {"max-size": "1000g", "max-file": "1", "compress": "false"},
}


def container_of(job: str) -> str:
    return f"roving-{job}"


def worker(settings: Settings, spec: JobSpec, index: int, owner: str) -> dict[str, Any]:
    """Describe a workers' container. Its program comes on its input, which ends with the driver."""
    config = _container(settings, spec.resources, {INDEX_VARIABLE: str(index)})
    read = f"import sys; exec(sys.stdin.buffer.read({len(spec.program)}))"
    config["HostConfig"] |= {"AutoRemove": True, "Init": True, "LogConfig": {"Type": "none"}}
    return config | {
        "Entrypoint": ["python3", "-IS", "-c", read],
        "Labels": {ROLE: "workers", OWNER: owner},
        "OpenStdin": True,
        "StdinOnce": True,
        "AttachStdin": True,
        "Healthcheck": {"Test": ["NONE"]},
    }


def driver(settings: Settings, spec: DriverSpec, variables: dict[str, str]) -> dict[str, Any]:
    """Describe a driver's container."""
    config = _container(settings, spec.resources, spec.variables | variables)
    config["HostConfig"]["AutoRemove"] = containers.may_vanish(settings, spec)
    config["HostConfig"]["LogConfig"] = _WHOLE_LOG
    if spec.slot is not None and (count := spec.resources.gpu) and (gpus := visible_gpus()):
        # Asked only for a count, Docker gives every container the same ones.
        chosen = {"DeviceIDs": share(gpus, count, spec.slot), "Capabilities": [["gpu"]]}
        config["HostConfig"]["DeviceRequests"] = [chosen]
    if spec.command:
        config |= {"Entrypoint": containers.entry(spec), "StopSignal": "SIGTERM"}
    return config | {"Labels": {ROLE: "driver", ANNOTATION: spec.annotation}}


def _container(settings: Settings, needs: Resources, variables: dict[str, str]) -> dict[str, Any]:
    user, group = containers.user_and_group(settings.options.user)
    host: dict[str, Any] = {
        "CapDrop": ["ALL"],
        "SecurityOpt": ["no-new-privileges"],
        "NetworkMode": settings.options.network,
        # PyTorch's loaders need more than Docker's 64 MB. What is unused costs nothing.
        "ShmSize": (needs.memory or 2048) << 20,
        "Mounts": [
            {
                "Type": "bind",
                "Source": local_path(v),
                "Target": v.destination,
                "ReadOnly": v.read_only,
            }
            for v in settings.volumes
        ],
    }
    if needs.cpu:
        host["NanoCpus"] = round(needs.cpu * 1e9)
    if needs.memory:
        host["Memory"] = host["MemorySwap"] = needs.memory << 20
    if needs.gpu:
        host["DeviceRequests"] = [{"Count": needs.gpu, "Capabilities": [["gpu"]]}]
    return {
        "Image": settings.image,
        "User": f"{user}:{group}",
        "Env": [f"{key}={value}" for key, value in (containers.identity(user) | variables).items()],
        "HostConfig": host,
    }
