"""How a group's members come to know each other: whose address is what, and how each is told.

A machine has several addresses, and only a call shows which one its peers can use. So before a
group starts, each member is called by one on another network, and the first member by all.
"""

import json
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from roving._cpus import cap_threads
from roving._errors import RovingError
from roving._runner.ports import SECONDS_TO_REACH
from roving._variables import IS_LEADER

if TYPE_CHECKING:
    from roving.backends import Backend

_SECONDS_HALF_STARTED = 600.0

own_address: tuple[str, int, str] | None = None
"""In a ring's member, its address, port and interface."""


class Participant(NamedTuple):
    """One process of a group, as the rendezvous knows it."""

    name: str
    role: str
    host: str
    endpoint: dict[str, Any]
    """The `endpoint` of its port reservation: its addresses, ports, network and machine."""
    gpus: int
    threads: int | None
    is_side: bool = False
    """Whether it is left out of the ranks of PyTorch and JAX. Such members come last."""


def ports_for(rank: int) -> int:
    """Return how many ports a member needs: one for TensorFlow, and in the first two more.

    Those two are for the coordinators of JAX and PyTorch.
    """
    return 1 if rank else 3


def seconds_to_gather(backend: "Backend") -> float:
    """Return how long the members that have their machines are kept waiting for the rest."""
    given = backend.settings.start_timeout
    return given if given != backend.start_timeout else min(given, _SECONDS_HALF_STARTED)


class Rendezvous:
    """Decides who calls whom, chooses each member's address, and gives each its variables."""

    def __init__(
        self, members: Sequence[Participant], patience: float, interface: str = ""
    ) -> None:
        """`interface` is the setting, if the user has chosen one."""
        self._members, self._is_interface_chosen = members, bool(interface)
        self._size = sum(not member.is_side for member in members) or len(members)
        self.seconds = min(patience, SECONDS_TO_REACH)
        self._callees: list[list[int]] = [[] for _ in members]
        networks = [member.endpoint["network"] for member in members]
        for rank, network in enumerate(networks):
            others = [n % len(members) for n in range(rank, rank + len(members))]
            others = [other for other in others if networks[other] != network]
            # Containers of one machine may reach each other at addresses that no one else can.
            others.sort(key=lambda other: members[other].host == members[rank].host)
            for caller in others[:1] if rank else others:
                self._callees[caller].append(rank)
        self.ports = [port for member in members for port in member.endpoint["ports"]]
        self.addresses = ["127.0.0.1"] * len(members)

    def endpoints_for(self, rank: int) -> list[dict[str, Any]]:
        """Return the endpoints of the members that this one is to call."""
        return [self._members[callee].endpoint for callee in self._callees[rank]]

    def settle(self, answers: Sequence[list[list[str]]]) -> None:
        """Choose each member's address from those that its callers reached, or raise."""
        usable: dict[int, list[str]] = {}
        for caller, callees, reached in zip(self._members, self._callees, answers, strict=True):
            for rank, found in zip(callees, reached, strict=True):
                known = usable.get(rank, self._members[rank].endpoint["addresses"])
                usable[rank] = [address for address in known if address in found]
                if not usable[rank]:
                    raise RovingError(_out_of_reach(caller, self._members[rank]))
                self.addresses[rank] = usable[rank][0]

    def variables(self, rank: int, restarts: int = 0) -> dict[str, str]:
        """Return the variables by which TensorFlow, PyTorch and JAX find a member's peers."""
        members, own, size = self._members, self._members[rank], self._size
        cluster: dict[str, list[str]] = {}
        for member, address in zip(members, self.addresses, strict=True):
            cluster.setdefault(member.role, []).append(f"{address}:{member.endpoint['ports'][0]}")
        index = sum(member.role == own.role for member in members[:rank])
        # One that has GPUs of its own uses no others, so its first device is always number 0.
        nodes = [n if m.gpus or n >= size else m.endpoint["network"] for n, m in enumerate(members)]
        node = list(dict.fromkeys(nodes)).index(nodes[rank])
        leader, (_, jax_port, torch_port) = self.addresses[0], members[0].endpoint["ports"]
        values = {
            "TF_CONFIG": json.dumps(
                {"cluster": cluster, "task": {"type": own.role, "index": index}}
            ),
            "RANK": rank,
            "WORLD_SIZE": size,
            "LOCAL_RANK": nodes[:rank].count(nodes[rank]),
            "LOCAL_WORLD_SIZE": nodes.count(nodes[rank]),
            "GROUP_RANK": node,
            "GROUP_WORLD_SIZE": len(set(nodes[:size])),
            "NODE_RANK": node,
            "ROLE_NAME": own.role,
            "ROLE_RANK": index,
            "ROLE_WORLD_SIZE": len(cluster[own.role]),
            "MASTER_ADDR": leader,
            "MASTER_PORT": torch_port,
            "TORCHELASTIC_RESTART_COUNT": restarts,
            "JAX_COORDINATOR_ADDRESS": f"{leader}:{jax_port}",
            "JAX_NUM_PROCESSES": size,
            "JAX_PROCESS_ID": rank,
            IS_LEADER: int(rank == 0),
        }
        if rank < size:  # These are for a command that is `torchrun` itself.
            values |= {
                "PET_MASTER_ADDR": leader,
                "PET_MASTER_PORT": torch_port,
                "PET_NNODES": size,
                "PET_NODE_RANK": rank,
            }
        return {key: str(value) for key, value in values.items()}

    def defaults(self, rank: int) -> dict[str, str]:
        """Return the variables that a member gets only if the user has not set them."""
        own = self._members[rank]
        neighbours = Counter(member.endpoint["machine"] for member in self._members)
        threads = own.threads or max(1, own.endpoint["cpus"] // neighbours[own.endpoint["machine"]])
        # Without its own address, torchrun gives its peers the host's name, which no pod can find.
        values = {"PYTHONUNBUFFERED": "1", "PET_LOCAL_ADDR": self.addresses[rank]}
        if own.gpus:
            values["PET_NPROC_PER_NODE"] = str(own.gpus)
        return values | self.network_defaults(rank) | cap_threads({}, threads)

    def network_defaults(self, rank: int) -> dict[str, str]:
        """Return those of the `defaults` that tell Gloo and NCCL how to reach a member's peers."""
        own = self._members[rank]
        # Gloo would use the address of the host's name, which is often a loopback's.
        values = {"GLOO_SOCKET_IFNAME": self.interface(rank)}
        if self._is_interface_chosen:  # Otherwise NCCL is left to look for the fastest network.
            values["NCCL_SOCKET_IFNAME"] = f"={self.interface(rank)}"  # A bare name is a prefix.
        # Slurm hides one job's GPUs from another. NCCL fails to open them, unless it takes the two
        # jobs for different hosts.
        near = (m for m in self._members if m.endpoint["network"] == own.endpoint["network"])
        if own.gpus and any(m.gpus and m.endpoint["job"] != own.endpoint["job"] for m in near):
            values["NCCL_HOSTID"] = f"{own.host}-{own.endpoint['job']}"
        return values

    def interface(self, rank: int) -> str:
        return str(self._members[rank].endpoint["addresses"].get(self.addresses[rank], "lo"))


def _out_of_reach(caller: Participant, callee: Participant) -> str:
    hosts = [host for host in callee.endpoint["addresses"] if not host.startswith("127.")]
    where = f"at port {callee.endpoint['probe_port']} of {' or '.join(hosts)}"
    return (
        f"{caller.name} on {caller.host} cannot reach {callee.name} on {callee.host}"
        f"{f' {where}' if hosts else ', which has no IPv4 address'}. A firewall or a network "
        "policy may be in the way: open a range between the machines, and name it in "
        "`replica_ports`."
    )
