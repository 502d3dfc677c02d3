"""Finding and reading the files that users write."""

import os
import re
import sys
from typing import Any, BinaryIO

from roving._errors import UsageError


def find_table() -> tuple[dict[str, Any], str]:
    """The table of the nearest `roving.toml` or `[tool.roving]`, here or in a folder above."""
    folder = os.getcwd()
    while True:
        if os.path.isfile(path := os.path.join(folder, "roving.toml")):
            return parse_toml(read_text(path), path), path
        if os.path.isfile(path := os.path.join(folder, "pyproject.toml")):
            text = read_text(path)
            # Most have no such table, and their mistakes are not ours to report.
            if re.search(r"tool\.roving|(?m:^\s*roving\s*=)", text) and (
                table := _tool_table(text, path)
            ):
                return table, path
        if folder == os.path.dirname(folder):
            return {}, ""
        folder = os.path.dirname(folder)


def read_text(path: str, megabytes: int | None = None) -> str:
    """The text of a file as editors really save it: with a byte order mark, or as UTF-16."""
    try:
        with open(path, "rb") as file:
            return _decode(file, path, megabytes)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None


def read_standard_input(megabytes: int) -> str:
    return _decode(sys.stdin.buffer, "Standard input", megabytes)


def _decode(file: BinaryIO, path: str, megabytes: int | None) -> str:
    from json import detect_encoding

    data = file.read((megabytes << 20) + 1 if megabytes else -1)
    if megabytes and len(data) > megabytes << 20:
        raise UsageError(
            f"{path} is over {megabytes} MB, far too much for settings. Check its name."
        )
    try:
        text = data.decode(detect_encoding(data))
    except UnicodeDecodeError:
        text = data.decode("cp1252", errors="replace")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def parse_toml(text: str, path: str) -> dict[str, Any]:
    import tomllib

    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"{path} is not valid TOML: {error}.") from None


def _tool_table(text: str, path: str) -> Any:
    tools = parse_toml(text, path).get("tool")
    table = tools.get("roving", {}) if isinstance(tools, dict) else {}
    if not isinstance(table, dict):
        raise UsageError(f"In {path}, tool.roving must be a table.")
    return table
