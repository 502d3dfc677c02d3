"""Checkpoints: safetensors files that carry their own facts and checksum.

What is large and changes only by growing, such as a replay buffer, goes in *segments*. These are
files of the same form in a folder beside the checkpoints. Each is written once, before the first
checkpoint that names it, and is deleted after the last.
"""

import hashlib
import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from roving._errors import UsageError
from roving._runs.files import (
    FORMAT,
    matching,
    notices,
    refuse_newer_format,
    unreadable,
    write_whole,
    writing,
)

if TYPE_CHECKING:
    from numpy.typing import NDArray

NAME = re.compile(r"\d{6}-\d{9,}\.safetensors")
SEGMENTS = "checkpoints/segments"
SEGMENT_NAME = re.compile(r"\w[\w-]*\.safetensors")

_CHECKSUM = re.compile(rb'"sha256": ?"([0-9a-f]{64})"')
_BLANK = b"0" * 64


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint's contents: arrays by name, and facts that JSON can hold."""

    tensors: Mapping[str, "NDArray[Any]"]
    facts: Mapping[str, Any]
    segments: Mapping[str, Callable[[], "Checkpoint"]] = field(default_factory=dict)
    """Large parts that several checkpoints share, each as a function that gives its contents.

    A name is of letters, digits and hyphens, and must never stand for other contents: a segment
    that the folder has is not written again. Reading one that is damaged or missing raises
    `UsageError`.
    """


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

    named = {"segments": list(checkpoint.segments)} if checkpoint.segments else {}
    facts = json.dumps({"format": FORMAT, **checkpoint.facts, **named}, allow_nan=False)
    # safetensors writes an array's memory as it lies, whatever its strides.
    tensors = {name: tensor.copy(order="C") for name, tensor in checkpoint.tensors.items()}
    blank = save(tensors, {"roving": facts, "sha256": _BLANK.decode()})
    found = _CHECKSUM.search(blank)
    assert found is not None
    checksum = hashlib.sha256(blank).hexdigest().encode()
    return blank[: found.start(1)] + checksum + blank[found.end(1) :]


def write(path: Path, checkpoint: Checkpoint) -> None:
    """Write a checkpoint's file whole, and make its folder if need be."""
    with writing(path):
        path.parent.mkdir(exist_ok=True)
    write_whole(path, encode(checkpoint))


def read(path: Path) -> Checkpoint:
    """Read a checkpoint's file, and verify its checksum.

    Raises:
        UsageError: The file cannot be read, is damaged, or is from a newer release.
    """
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
    facts = _facts(content[8:header_end])
    refuse_newer_format(path, facts.pop("format"))
    run = path.absolute().parent.parent
    segments = {name: partial(read, segment_path(run, name)) for name in facts.pop("segments", ())}
    return Checkpoint(load(content), facts, segments)


def _facts(header: bytes) -> Any:
    return json.loads(json.loads(header)["__metadata__"]["roving"])


def segment_path(folder: Path, name: str) -> Path:
    """Return the file of a run folder's segment."""
    if not SEGMENT_NAME.fullmatch(file := f"{name}.safetensors"):
        raise UsageError(f"{name!r} cannot name a segment. Use letters, digits and hyphens.")
    return folder / SEGMENTS / file


def is_segment(name: str) -> bool:
    """Whether a path, relative to a run folder, is that of a segment."""
    return name.startswith(f"{SEGMENTS}/")


def unneeded_segments(folder: Path) -> list[Path]:
    """List the segments of a run folder that none of its checkpoints names."""
    unneeded = {path.stem: path for path in matching(folder / SEGMENTS, SEGMENT_NAME)}
    for path in paths(folder) if unneeded else ():
        # A checkpoint whose header is damaged will never be resumed from.
        with suppress(ValueError, LookupError, TypeError), path.open("rb") as file:
            length = min(int.from_bytes(file.read(8), "little"), path.stat().st_size)
            for name in _facts(file.read(length))["segments"]:
                unneeded.pop(name, None)
    return list(unneeded.values())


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
