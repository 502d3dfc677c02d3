"""All that a job needs to call its driver. It holds a key, so it travels as a secret."""

import dataclasses
import json

from roving._wire.tls import Credentials


@dataclasses.dataclass(frozen=True)
class Invitation:
    driver: str
    """The driver's address in the tree of processes."""
    jobs_name: str
    host_and_port: tuple[str, int]
    credentials: Credentials
    lost_after: float

    def encode(self) -> bytes:
        return json.dumps(dataclasses.asdict(self)).encode()

    @classmethod
    def decode(cls, data: bytes) -> "Invitation":
        fields = json.loads(data)
        fields["host_and_port"] = tuple(fields["host_and_port"])
        fields["credentials"] = Credentials(**fields["credentials"])
        return cls(**fields)
