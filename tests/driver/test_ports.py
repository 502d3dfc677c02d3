import socket

import pytest

import roving
from roving._core import listener
from roving._runner import bootstrap

pytestmark = pytest.mark.pure


def test_a_port_that_is_taken_is_passed_over_and_a_full_range_is_said():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        first = taken.getsockname()[1]
        with pytest.raises(
            roving.RovingError, match=f"Every port from {first} to {first} is taken"
        ):
            listener.listen("127.0.0.1", "", f"{first}-{first}")
        server, [(_, port)] = listener.listen("127.0.0.1", "", f"{first}-65535")
        server.close()
    assert port > first


def test_wrong_settings_are_refused():
    with pytest.raises(roving.RovingError, match=r"Unknown interface of .* 'ib9'"):
        listener.listen("0.0.0.0", "ib9", "")
    for wrong in ("9-1", "0", "1-70000", "a", "5-"):
        with pytest.raises(roving.RovingError, match="must be a port or a range"):
            roving.init(ports=wrong)


def test_a_job_tries_each_address_and_reports_each_failure():
    with socket.socket() as one, socket.socket() as two:
        for closed in (one, two):
            closed.bind(("127.0.0.1", 0))
        addresses = [one.getsockname(), two.getsockname()]
        with pytest.raises(SystemExit) as caught:
            bootstrap._dial(addresses)
        assert all(f"{host}:{port}: " in str(caught.value) for host, port in addresses)
        two.listen()
        with bootstrap._dial(addresses) as connected:
            assert connected.getpeername() == addresses[1]
