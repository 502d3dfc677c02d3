"""Giving each GPU of a Docker engine to one container at a time.

Asked for a count of GPUs, Docker gives every container the same ones. So Roving names them, and
repeats the names in a label. The engine's list of live containers is then the record of who holds
what, for every user and machine, and a container that ends frees its GPUs however it ends.

Two programs may choose the same GPU at once. Each looks at the list again between creating its
container and starting it, so at least one sees the other, and whoever does gives way.
"""

import datetime
import functools
import os
import random
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from roving._errors import UsageError
from roving._messages import counted
from roving._runner.sysinfo import visible_gpus
from roving.backends import EngineError
from roving.backends._docker.client import OWNER, ROLE, Client, name_of
from roving.backends._gpus import WaitingDriver, held_by_driver, must_give_way

GPUS = "roving.gpus"
_WANTED, _WAITING = "roving.wanted", ".waiting"
SECONDS_TO_START = 60
"""A container that has not started after so long was left by a program that was killed."""
_SECONDS_TO_GIVE_WAY = 0.5


class Claim(NamedTuple):
    """The GPUs that one container holds."""

    container: str
    owner: str
    gpus: list[str]


class Gpus:
    """One engine's GPUs.

    Args:
        client: The engine.
        image: An image that it has, in which to count them.
        known: Their names, if they have been counted already.
    """

    def __init__(self, client: Client, image: str, known: list[str] | None = None) -> None:
        self._client, self._image, self._known = client, image, known

    @functools.cached_property
    def all(self) -> list[str]:
        """Name the GPUs that may be used: this process's, if the engine is on this machine."""
        return self._known or (self._client.is_by_socket and visible_gpus()) or self._ask_engine()

    def _ask_engine(self) -> list[str]:
        """Docker does not list GPUs, but puts `nvidia-smi` in a container that has some."""
        name = f"roving-gpus-{os.urandom(4).hex()}"
        host = {
            "DeviceRequests": [{"Count": -1, "Capabilities": [["gpu"]]}],
            "NetworkMode": "none",
            "CapDrop": ["ALL"],
            "LogConfig": {"Type": "json-file"},
        }
        command = ["nvidia-smi", "--query-gpu=index", "--format=csv,noheader"]
        config = {"Image": self._image, "Entrypoint": command, "Labels": {ROLE: "workers"}}
        self._client.create(name, config | {"HostConfig": host})
        try:
            self._client.start(name)
            output = b"".join(data for _, data in self._client.logs(name, follow=True))
            said = output.decode(errors="replace").strip()
        except EngineError as refusal:
            said = str(refusal)
        finally:
            self._client.remove(name)
        if not (found := [line for line in said.splitlines() if line.isdecimal()]):
            raise UsageError(
                f"Docker has no GPU to give. {said.rstrip('.')}. Its machine needs NVIDIA's driver "
                "and Container Toolkit."
            )
        return found

    def refuse_too_many(self, count: int, driver: str = "") -> None:
        """Refuse a request that could never be met beside the container `driver`."""
        if count > len(self.all):
            raise UsageError(
                f"Docker has {counted(len(self.all), 'GPU')}, too few for gpu={count}."
            )
        held = sum(len(claim.gpus) for claim in self.claims() if claim.container == driver)
        if count > len(self.all) - held:
            raise held_by_driver(count)

    def must_give_way(self, driver: str, wanted: int) -> bool:
        """Mark a driver whose workers wait for `wanted` GPUs, and say whether it is to fail.

        The mark is a container that is never started. With nothing wanted, it is removed.
        """
        held = {claim.container: len(claim.gpus) for claim in self.claims()}
        marks = {name_of(c): int(c["Labels"][_WANTED]) for c in self._client.labelled(_WANTED)}
        wanted = wanted if driver in held else 0
        if marks.get(own := driver + _WAITING, 0) != wanted:
            self._client.remove(own)
            if wanted:
                config = {"Image": self._image, "Entrypoint": ["true"]}
                labels = {ROLE: "workers", _WANTED: str(wanted)}
                self._client.create(own, config | {"Labels": labels})
            return False
        waiting = {
            name: WaitingDriver("", name, count, marks[name + _WAITING])
            for name, count in held.items()
            if name + _WAITING in marks
        }
        gpus = {"": len(self.all)}
        return driver in waiting and must_give_way(waiting[driver], waiting.values(), gpus)

    def claims(self) -> list[Claim]:
        """List the containers that are running with GPUs, or are about to."""
        found = self._client.labelled(GPUS)
        live = [each for each in found if each["State"] in ("running", "paused", "restarting")]
        if new := [each for each in found if each["State"] == "created"]:
            # Its clock may not be this machine's.
            now = datetime.datetime.fromisoformat(self._client.info()["SystemTime"])
            live += (each for each in new if now.timestamp() - each["Created"] < SECONDS_TO_START)
        return [
            Claim(name_of(c), c["Labels"].get(OWNER, ""), c["Labels"][GPUS].split(","))
            for c in live
        ]

    def _free(self, but_for: str) -> list[str]:
        taken = {gpu for each in self.claims() if each.container != but_for for gpu in each.gpus}
        return [gpu for gpu in self.all if gpu not in taken]

    def create(
        self, name: str, config: dict[str, Any], fill: Callable[[], object] = lambda: None
    ) -> bool:
        """Create a container with GPUs of its own, or return False if too few are free.

        It must be started at once, so anything slow that must come first belongs in `fill`.
        """
        if not (count := count_in(config)):
            self._client.create(name, config)
            fill()
            return True
        while len(chosen := self._free(name)[:count]) == count:
            requests = {"DeviceRequests": [{"DeviceIDs": chosen, "Capabilities": [["gpu"]]}]}
            labels = config["Labels"] | {GPUS: ",".join(chosen)}
            host = config["HostConfig"] | requests
            self._client.create(name, config | {"HostConfig": host, "Labels": labels})
            fill()
            if {*chosen} <= {*self._free(name)}:
                return True
            self._client.remove(name)
            time.sleep(random.uniform(0, _SECONDS_TO_GIVE_WAY))
        return False


def count_in(config: dict[str, Any]) -> int:
    """Return how many GPUs a container's description asks for."""
    return sum(request["Count"] for request in config["HostConfig"].get("DeviceRequests", ()))
