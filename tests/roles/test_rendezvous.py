"""Choosing addresses and ports, on networks that the labs do not have."""

import json
import socket

import pytest

import roving
from roving._core.rendezvous import Participant, Rendezvous, ports_for
from roving._runner import ports


def member(rank, host, gpus=0, job="", is_side=False):
    addresses = {"172.17.0.1": "docker0", f"10.0.0.{host}": "ib0", "127.0.0.1": "lo"}
    ports = [100 * rank + 100 + n for n in range(ports_for(rank))]
    endpoint = {
        "ports": ports,
        "probe_port": 9,
        "addresses": addresses,
        "network": host,
        "machine": host,
        "job": job,
    }
    return Participant(
        f"worker-{rank}", "worker", f"node{host}", endpoint | {"cpus": 8}, gpus, None, is_side
    )


def meet(members, works=lambda address: address.startswith("10."), interface=""):
    meeting = Rendezvous(members, 1, interface)
    calls = map(meeting.endpoints_for, range(len(members)))
    meeting.settle(
        [[[*filter(works, endpoint["addresses"])] for endpoint in endpoints] for endpoints in calls]
    )
    return meeting


def test_the_address_that_answers_is_chosen_and_ranks_count_by_machine():
    meeting = meet([member(0, 1), member(1, 2), member(2, 1)])
    variables = meeting.variables(2)
    assert json.loads(variables["TF_CONFIG"]) == {
        "cluster": {"worker": ["10.0.0.1:100", "10.0.0.2:200", "10.0.0.1:300"]},
        "task": {"type": "worker", "index": 2},
    }
    wanted = {
        "MASTER_ADDR": "10.0.0.1", "MASTER_PORT": "102", "JAX_COORDINATOR_ADDRESS": "10.0.0.1:101",
        "RANK": "2", "WORLD_SIZE": "3", "LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "2",
        "GROUP_RANK": "0", "GROUP_WORLD_SIZE": "2",
    }  # fmt: skip
    assert wanted.items() <= variables.items()
    assert meeting.defaults(2)["GLOO_SOCKET_IFNAME"] == "ib0"
    assert [meeting.defaults(rank)["OMP_NUM_THREADS"] for rank in range(3)] == ["4", "8", "4"]


def test_a_side_role_is_in_no_count_of_ranks():
    meeting = meet([member(0, 1), member(1, 1), member(2, 1, is_side=True)])
    counts = "WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_WORLD_SIZE", "PET_NNODES", "JAX_NUM_PROCESSES"
    assert [meeting.variables(0)[key] for key in counts] == [*"22122"]
    assert len(json.loads(meeting.variables(0)["TF_CONFIG"])["cluster"]["worker"]) == 3


def test_nccl_is_told_of_a_chosen_interface_and_of_gpus_that_another_job_hides():
    def for_nccl(meeting, rank):
        return {key: text for key, text in meeting.defaults(rank).items() if "NCCL" in key}

    together = [member(0, 1, 1, "7"), member(1, 1, 1, "7"), member(2, 2, 1, "8")]
    assert for_nccl(meet(together), 0) == {}
    assert for_nccl(meet(together, interface="10.0.0.1"), 0) == {"NCCL_SOCKET_IFNAME": "=ib0"}
    apart = meet([member(0, 1, 1, "7"), member(1, 1, 1, "8")])
    assert [for_nccl(apart, n) for n in (0, 1)] == [{"NCCL_HOSTID": f"node1-{n}"} for n in (7, 8)]


def test_a_peer_out_of_reach_is_named_with_where_it_was_called():
    with pytest.raises(
        roving.RovingError, match="worker-0 on node1 cannot reach worker-1 on node2"
    ):
        meet([member(0, 1), member(1, 2)], lambda address: address == "10.0.0.1")


@pytest.mark.parametrize("is_linux", [True, False])
def test_a_port_is_free_and_its_use_is_seen(monkeypatch, is_linux):
    monkeypatch.setattr(ports, "IS_LINUX", is_linux)
    monkeypatch.setattr(ports, "addresses", lambda preferred: {"127.0.0.1": "lo"})
    place = ports.PortReservation(1, "20000-29999", "")
    place.hand_over()
    assert not place.is_used([])
    with socket.create_server(("127.0.0.1", place.ports[0])):
        assert place.is_used([])
    place.close()


def test_a_talk_that_is_over_is_still_seen():
    place = ports.PortReservation(1, "20000-29999", "")
    place.hand_over()
    with socket.create_server(address := ("127.0.0.1", place.ports[0])) as server:
        socket.create_connection(address).close()
        server.accept()[0].close()
    assert place.is_used(place.ports)
    place.close()


def test_a_port_that_was_handed_over_is_given_to_no_other_group():
    place = ports.PortReservation(1, "20000-29999", "")
    place.hand_over()
    (port,) = place.ports
    with pytest.raises(OSError, match="are free"):
        ports.PortReservation(0, f"{port}-{port}", "")
    place.close()
    ports.PortReservation(0, f"{port}-{port}", "").close()
