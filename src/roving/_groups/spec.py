"""A group: named roles whose replicas start together, and know each other's addresses.

What a submitter has settled, and hands to the conductor.
"""

from typing import Any, Literal

from msgspec import Struct

MOST_REPLICAS = 1024
CHIEFS = "chief", "master"
SERVERS = "ps"
"""The role that never ends by itself."""

Restart = Literal["never", "on-failure", "if-killed"]
"""Which of a replica's failures start the group again. `if-killed` is a signal or a lost job."""


class Role(Struct, frozen=True):
    name: str
    command: list[str]
    replicas: int = 1
    cpu: float | None = None
    gpu: int | None = None
    memory: int | None = None
    """In MB."""
    restart: Restart = "never"
    env: dict[str, str] = {}
    image: str = ""
    workdir: str = ""
    expands: bool = False
    """Whether `$(NAME)` in the command stands for a variable, as in a Kubernetes manifest."""
    templates: dict[str, str] = {}
    """Variables whose values are made in that way of the group's own, such as `MASTER_ADDR`."""
    settings: dict[str, Any] = {}
    """Laid over the run's for this role's jobs, such as `partition`, `volume` or `pod_template`."""

    @property
    def replica_names(self) -> list[str]:
        return [f"{self.name}-{index}" for index in range(self.replicas)]


class Group(Struct, frozen=True):
    roles: list[Role]
    """In the order of their ranks, so a chief comes first."""
    succeeds_with: list[str]
    """The replicas, by name, whose success is the group's."""
    restarts: int = 0


FILE = "group.json"


class Plan(Struct):
    name: str
    """The run's."""
    group: Group
    settings: dict[str, dict[str, Any]]
    """For each role's jobs."""
