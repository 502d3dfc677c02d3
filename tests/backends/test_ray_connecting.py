"""Ray Client's server dies at random as it starts, which no real cluster does on demand."""

import pytest

from roving import RovingError
from roving.backends._ray import cluster

pytestmark = pytest.mark.pure
DEATH = "RuntimeError: Starting Ray client server failed."


@pytest.mark.parametrize(
    ("errors", "is_opened"), [([DEATH] * 3, True), ([DEATH] * 4, False), (["Bad token."], False)]
)
def test_only_a_death_at_the_start_is_tried_again(monkeypatch, errors, is_opened):
    left = list(errors)

    def client_process(*arguments):
        if left:
            raise RovingError(left.pop())
        return "the client_process"

    monkeypatch.setattr(cluster, "ClientProcess", client_process)
    if is_opened:
        assert cluster._open("ray://head:10001", {}, None) == "the client_process"
    else:
        with pytest.raises(RovingError, match=errors[0]):
            cluster._open("ray://head:10001", {}, None)
