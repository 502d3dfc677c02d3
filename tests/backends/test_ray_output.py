"""Ray writes its announcement of a job after starting it, and no real cluster is late on demand."""

import types

import pytest

from roving.backends._ray.drivers import _FIRST_LINE, RayDrivers

pytestmark = pytest.mark.pure
ANNOUNCEMENT = "Running entrypoint for job mine: exec python start.py\n"
WRITES = ["Runtime env is setting up.\n", _FIRST_LINE, "one\n", "t", "wo\n"]


def drivers_with_log(writes):
    async def tail(job):
        for text in writes:
            yield text

    drivers = RayDrivers.__new__(RayDrivers)
    drivers._dashboard = "http://head:8265"
    drivers._client = types.SimpleNamespace(
        tail_job_logs=tail, get_job_logs=lambda job: "".join(writes)
    )
    return drivers


@pytest.mark.parametrize("follow", [False, True])
@pytest.mark.parametrize("place", range(len(WRITES) + 1))
def test_output_is_the_commands_own_wherever_the_announcement_lands(place, follow):
    writes = [*WRITES[:place], ANNOUNCEMENT, *WRITES[place:]]
    output, cursor = b"", {}
    for length in range(3, len(writes) + 1):  # Each look carries on from the last.
        for _, news in drivers_with_log(writes[:length]).output("mine", follow, cursor):
            output += news
    assert output == b"one\ntwo\n"
