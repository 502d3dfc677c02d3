"""All that a job needs to reach its driver. It holds a key, so it travels as a secret."""

import dataclasses
import sys
from collections.abc import Sequence

from roving._backends.errands import source_of
from roving._driver.node import here
from roving._interpreter import HOME
from roving._shipping.credentials import INVITATION
from roving._shipping.parcel import Parcel
from roving._wire.tls import Credentials


def program(
    credentials: Credentials,
    lost_after: float,
    parcel: Parcel | None,
    addresses: Sequence[tuple[str, int]],
    jobs_name: str = "",
    first_port: int = 0,
    is_replica: bool = False,
) -> bytes:
    """The starter's source, with a call at its end.

    With no `addresses`, the job waits to be called. With no `jobs_name`, it joins as a volunteer.
    A replica's job exchanges no pickles, and so may have any Python.
    """
    fields = {
        "driver": here.address,
        "python": "" if is_replica else "{}.{}".format(*sys.version_info),
        "credentials": dataclasses.asdict(credentials),
        "knock": credentials.knock.hex(),
        "lost_after": lost_after,
        "parcel": parcel and parcel.digest,
        "home": None if parcel else HOME,
        "then": "roving._standalone.usher" if is_replica else "roving._driver.supervisor",
        "addresses": list(addresses),
        "jobs_name": jobs_name,
        "first_port": first_port,
    }
    heading = f"{INVITATION} a run of Roving. Whoever holds it can run code in that run."
    # On a line of its own, so that no traceback shows the key.
    return f"{heading}\n{source_of('starter')}\nfields = {fields!a}\nmain(fields)\n".encode()
