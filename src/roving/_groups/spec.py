"""The specification of a group: named roles, each with a command and a number of replicas.

The submitter writes it to a file in the run, and the group controller reads it there.
"""

from typing import Any, Literal

from msgspec import Struct

FILE = "group.json"
"""The submitted file that holds the plan."""

MOST_REPLICAS = 1024
CHIEFS = "chief", "master"
SERVERS = "ps"
"""The role of parameter servers, which never end by themselves."""
HELPERS = SERVERS, "evaluator"
"""The roles that wait for others, and are side roles unless their file says otherwise."""

Restart = Literal["never", "on-failure", "if-killed"]
"""Which of a replica's failures start the group again. `if-killed` is a signal or a lost job."""


class Role(Struct, frozen=True):
    """A command, the number of its replicas, and what each of them needs."""

    name: str
    command: list[str]
    replicas: int = 1
    cpu: float | None = None
    gpu: int | float | None = None
    memory: int | None = None
    """The memory of each replica, in MB."""
    restart: Restart = "never"
    env: dict[str, str] = {}
    image: str = ""
    workdir: str = ""
    expands: bool = False
    """Whether `$(NAME)` in the command stands for a variable, as in a Kubernetes manifest."""
    templates: dict[str, str] = {}
    """Variables whose values use `$(NAME)` for those that Roving sets, such as `MASTER_ADDR`."""
    settings: dict[str, Any] = {}
    """Settings that override the run's for this role, such as `partition` or `pod_template`."""
    side: bool | None = None

    @property
    def is_side(self) -> bool:
        """Whether it runs beside the ranks of PyTorch or JAX, and is not counted among them."""
        return self.name in HELPERS if self.side is None else self.side

    @property
    def replica_names(self) -> list[str]:
        return [f"{self.name}-{index}" for index in range(self.replicas)]


class Group(Struct, frozen=True):
    """The roles that run together, and the rules for their success and their restarts."""

    roles: list[Role]
    """The roles in order of rank, so a chief comes first."""
    succeeds_with: list[str]
    """The replicas, by name, whose success is the group's."""
    restarts: int = 0


class GroupPlan(Struct):
    """All that the group controller is told by the submitter."""

    name: str
    """The run's name."""
    group: Group
    settings: dict[str, dict[str, Any]]
    """The settings for each role's jobs, by the role's name."""
    signal: str = ""
    """The setting `signal`, which warns the replicas that the run is to stop."""
