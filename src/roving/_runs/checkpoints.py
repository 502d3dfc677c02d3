"""Checkpoints: safetensors files that carry their own facts and checksum."""

import hashlib
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from roving._errors import UsageError
from roving._runs.files import FORMAT, matching, notices, refuse_newer_format, unreadable

if TYPE_CHECKING:
    from numpy.typing import NDArray

NAME = re.compile(r"\d{6}-\d{9,}\.safetensors")

_CHECKSUM = re.compile(rb'"sha256": ?"([0-9a-f]{64})"')
_BLANK = b"0" * 64


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint's contents: arrays by name, and facts that JSON can hold."""

    tensors: Mapping[str, "NDArray[Any]"]
    facts: Mapping[str, Any]


class Damaged(UsageError):
    """A checkpoint's file is not whole, or is not a checkpoint."""

    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(path, reason)
        self.evidence = f"{path} is damaged: {reason}."

    def __str__(self) -> str:
        return f"{self.evidence} Use another checkpoint, or name the run folder to get a good one."


def file_name(attempt: int, iteration: int) -> str:
    # The attempt comes first, so a late write by a cut-off driver never counts as the newest.
    return f"{attempt:06d}-{iteration:09d}.safetensors"


def encode(checkpoint: Checkpoint) -> bytes:
    """Return a checkpoint's bytes. The checksum is taken while its own digits are zeros."""
    from safetensors.numpy import save

    facts = json.dumps({"format": FORMAT, **checkpoint.facts}, allow_nan=False)
    # safetensors writes an array's memory as it lies, whatever its strides.
    tensors = {name: tensor.copy(order="C") for name, tensor in checkpoint.tensors.items()}
    blank = save(tensors, {"roving": facts, "sha256": _BLANK.decode()})
    found = _CHECKSUM.search(blank)
    assert found is not None
    checksum = hashlib.sha256(blank).hexdigest().encode()
    return blank[: found.start(1)] + checksum + blank[found.end(1) :]


def read(path: Path) -> Checkpoint:
    """Read a checkpoint and verify its checksum. Raises `Damaged` if that fails."""
    from safetensors.numpy import load

    try:
        content = path.read_bytes()
    except OSError as error:
        raise unreadable(path, error) from error
    header_end = 8 + int.from_bytes(content[:8], "little")
    found = _CHECKSUM.search(content, 8, min(header_end, len(content)))
    if found is None:
        raise Damaged(path, f"its {len(content):,} bytes do not start as a Roving checkpoint does")
    blank = content[: found.start(1)] + _BLANK + content[found.end(1) :]
    if hashlib.sha256(blank).hexdigest().encode() != found[1]:
        raise Damaged(path, f"its {len(content):,} bytes do not match their checksum")
    facts = json.loads(json.loads(content[8:header_end])["__metadata__"]["roving"])
    refuse_newer_format(path, facts.pop("format"))
    return Checkpoint(load(content), facts)


def paths(folder: Path) -> list[Path]:
    """List the checkpoints of a run folder, oldest first."""
    return matching(folder / "checkpoints", NAME)


def newest_good(folder: Path) -> tuple[Path, Checkpoint] | None:
    """Read the newest undamaged checkpoint, or return None if the run has none yet.

    If all of them are damaged, this raises `UsageError`.
    """
    damage: list[str] = []
    for path in reversed(paths(folder)):
        try:
            checkpoint = read(path)
        except Damaged as damaged:
            damage.append(damaged.evidence)
            continue
        if damage:
            notices.warning("%s Falling back to %s.", " ".join(damage), path.name)
        return path, checkpoint
    if damage:
        raise UsageError(
            f"{folder} has no good checkpoint. {' '.join(damage)} "
            "Restore one from a copy, or train again with --fresh."
        )
    return None
