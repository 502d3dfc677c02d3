"""The join script: all that a job needs to reach its driver. It holds a key, so it is a secret."""

import dataclasses
import sys
from collections.abc import Sequence

from roving._bundle import programs
from roving._bundle.bundle import Bundle
from roving._bundle.credentials import JOIN_SCRIPT
from roving._core.routing import here
from roving._interpreter import HOME
from roving._tls import Credentials


def program(
    credentials: Credentials,
    lost_after: float,
    bundle: Bundle | None,
    addresses: Sequence[tuple[str, int]],
    jobs_name: str = "",
    first_port: int = 0,
    is_replica: bool = False,
) -> bytes:
    """Return the bootstrap, with a call that has the driver's addresses and the job's key.

    With no `addresses`, the job waits to be called. With no `jobs_name`, it joins as an external
    worker. A replica's job exchanges no pickles, and so may have any Python.
    """
    fields = {
        "driver": here.address,
        "python": "" if is_replica else "{}.{}".format(*sys.version_info),
        "credentials": dataclasses.asdict(credentials),
        "preamble": credentials.preamble.hex(),
        "lost_after": lost_after,
        "bundle": bundle and bundle.digest,
        "home": None if bundle else HOME,
        "then": "roving._runner.replica_agent" if is_replica else "roving._core.supervisor",
        "addresses": list(addresses),
        "jobs_name": jobs_name,
        "first_port": first_port,
    }
    heading = f"{JOIN_SCRIPT} a run of Roving. Whoever holds it can run code in that run."
    bootstrap = programs.definition("roving._runner.bootstrap")
    # The fields have a line of their own, so that no traceback shows the key.
    return f"{heading}\n{bootstrap}fields = {fields!a}\nmain(fields)\n".encode()
