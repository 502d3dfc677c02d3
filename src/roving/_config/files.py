"""Reading the files that users write as text."""

import io
import sys
from typing import Any, BinaryIO

from roving._errors import UsageError


def read_text(path: str, megabytes: int | None = None, *, errors: str = "strict") -> str:
    """Read a file in UTF-8 or UTF-16, with or without a byte order mark, and with any line ends.

    Pass `errors="replace"` for a file that belongs to another tool, whose bytes are not Roving's
    to refuse.
    """
    try:
        with open(path, "rb") as file:
            return _decode(file, path, megabytes, errors)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None


def read_standard_input(megabytes: int) -> str:
    """Read standard input as `read_text` reads a file."""
    return _decode(sys.stdin.buffer, "Standard input", megabytes, "strict")


def _decode(file: BinaryIO, path: str, megabytes: int | None, errors: str) -> str:
    from json import detect_encoding

    data = file.read((megabytes << 20) + 1 if megabytes else -1)
    if megabytes and len(data) > megabytes << 20:
        raise UsageError(
            f"{path} is over {megabytes} MB, far too much for settings. Check its name."
        )
    try:
        return io.TextIOWrapper(io.BytesIO(data), detect_encoding(data), errors).read()
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UsageError(
            f"{path} is not UTF-8 text: line {line} has the byte "
            f"{error.object[error.start]:#04x}. Save it as UTF-8."
        ) from None


def parse_toml(text: str, path: str) -> dict[str, Any]:
    import tomllib

    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"{path} is not valid TOML: {error}.") from None
