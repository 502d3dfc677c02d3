"""Show a run's files: page through a log, search it in steps, and send any file whole.

Places in a log are byte offsets, so its size does not matter. Of the other files, a browser may
show only pictures and videos, since a run may write HTML or SVG.
"""

import itertools
import os
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import Any
from urllib.parse import quote

from starlette.responses import Response, StreamingResponse

from roving._dashboard.storage import FilePiece, Folder
from roving._runs.checkpoints import is_segment

PAGE_BYTES = 64 << 10
SEARCH_BYTES = 8 << 20
MOST_MATCHES = 200
_AROUND_A_MATCH = 200
_ESCAPES = re.compile(
    r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b]*(?:\x07|\x1b\\))|[\0-\x08\x0b-\x1f]"
)

_BYTES_A_PIECE = 4 << 20
_SHOWN = {
    ".mp4": "video/mp4",
    ".webm": "video/webm",
    ".gif": "image/gif",
    ".png": "image/png",
    ".jpg": "image/jpeg",
    ".jpeg": "image/jpeg",
    ".webp": "image/webp",
}
_CHECKPOINTS = ".safetensors", ".pt", ".pth", ".ckpt", ".onnx", ".keras", ".h5"


def page_before(folder: Folder, name: str, end: int | None) -> dict[str, Any]:
    """Return the page that ends at `end`, or the last page if that is None."""
    size, start, data = _read_before(folder, name, end, PAGE_BYTES)
    cut = data.find(b"\n", 0, len(data) - 1) + 1 if start else 0
    return _page(size, start + cut, data[cut:])


def page_after(folder: Folder, name: str, start: int) -> dict[str, Any]:
    size, data = folder.read(name, start, PAGE_BYTES)
    if start + len(data) < size:
        data = data[: data.rfind(b"\n") + 1 or None]
    return _page(size, start, data)


def search_log(folder: Folder, name: str, text: str, end: int | None) -> dict[str, Any]:
    """Search one step back from `end`. Returns the matches, newest first, and where it stopped.

    After the first step, `search_after` can go on from `next`.
    """
    size, start, data = _read_before(folder, name, end, SEARCH_BYTES)
    # The first line is the next step's. If it is very long, the steps overlap instead.
    floor = (data.find(b"\n", 0, PAGE_BYTES) + 1 or len(text.encode()) - 1) if start else 0
    lowest = floor if data[floor - 1 : floor] == b"\n" else 0
    found = list(itertools.islice(_find_lines(data, text, lowest), MOST_MATCHES))
    matches = [(start + place, _excerpt(data, place, text)) for place in found]
    limit = data.rfind(b"\n", 0, found[-1]) + 1 if found else 0
    is_cut_short = len(matches) == MOST_MATCHES and limit > floor
    reached = start + (limit if is_cut_short else floor)
    return {"size": size, "start": reached, "next": start + _settled(data), "matches": matches}


def search_after(folder: Folder, name: str, text: str, start: int) -> dict[str, Any]:
    """Search what a log has gained. Returns the count of matching lines, and the newest of them."""
    size, data = folder.read(name, start, SEARCH_BYTES)
    if start + len(data) < size:
        data = data[: _settled(data)]
    found = list(_find_lines(data, text, 0))
    matches = [(start + place, _excerpt(data, place, text)) for place in found[:MOST_MATCHES]]
    places = {"size": size, "end": start + len(data), "next": start + _settled(data)}
    return places | {"count": len(found), "matches": matches}


def _find_lines(data: bytes, text: str, lowest: int) -> Iterator[int]:
    """Yield one place of `text` in each line that has it, last first. ASCII's case is ignored."""
    wanted, lowered, limit = text.encode().lower(), data.lower(), len(data)
    while (found := lowered.rfind(wanted, lowest, limit)) >= 0:
        yield found
        limit = data.rfind(b"\n", 0, found) + 1


def _settled(data: bytes) -> int:
    """Return where an unfinished last line begins. One that is longer than a page is cut there."""
    start = data.rfind(b"\n") + 1
    return start if len(data) - start < PAGE_BYTES else len(data)


def _read_before(folder: Folder, name: str, end: int | None, most: int) -> tuple[int, int, bytes]:
    """Read up to `most` bytes before `end`. Returns the file's size, their offset, and them."""
    if end is None:
        size, data = folder.read(name, -most, most)
        return size, size - len(data), data
    start = max(0, end - most)
    size, data = folder.read(name, start, end - start)
    return size, min(start, size), data


def _page(size: int, start: int, data: bytes) -> dict[str, Any]:
    """Split bytes into a page's lines. `next` is set so that an unfinished line is sent again."""
    *whole, rest = data.split(b"\n")
    lines, offset = [], start
    for line in [*whole, rest] if rest else whole:
        lines.append((offset, _as_a_terminal_shows(line)))
        offset += len(line) + 1
    end = start + len(data)
    again = len(rest) if end == size and len(rest) < PAGE_BYTES else 0
    return {"size": size, "start": start, "end": end, "next": end - again, "lines": lines}


def _as_a_terminal_shows(line: bytes) -> str:
    """Decode a line without its escapes, or what a progress bar has written over."""
    shown = line.rstrip(b"\r").rpartition(b"\r")[2]
    return _ESCAPES.sub("", shown.decode(errors="replace"))


def _excerpt(data: bytes, start: int, text: str) -> str:
    end = start + len(text.encode())
    before = re.split(rb"[\r\n]", data[max(0, start - _AROUND_A_MATCH) : start])[-1]
    after = re.split(rb"[\r\n]", data[end : end + _AROUND_A_MATCH])[0]
    opening, closing = ("…" if len(part) == _AROUND_A_MATCH else "" for part in (before, after))
    return opening + _as_a_terminal_shows(before + data[start:end] + after) + closing


def kind_of(name: str) -> str:
    if shown := _SHOWN.get(_ending(name)):
        return shown.partition("/")[0]
    is_checkpoint = name.startswith("checkpoints/") or name.endswith(_CHECKPOINTS)
    return "checkpoint" if is_checkpoint and not is_segment(name) else "file"


async def file_response(
    name: str, wanted: str, read: Callable[[int, int], Awaitable[FilePiece]]
) -> Response:
    """Stream a file, or the part that the Range header `wanted` asks for, as in seeking a video."""
    size = (await read(0, 0)).size
    start, end, status = 0, size, 200
    shown = _SHOWN.get(_ending(name))
    file_name = f"filename*=UTF-8''{quote(os.path.basename(name), safe='')}"
    headers = {
        "accept-ranges": "bytes",
        "content-disposition": f"{'inline' if shown else 'attachment'}; {file_name}",
        "content-security-policy": "default-src 'none'; media-src 'self'; sandbox",
    }
    if (asked := re.fullmatch(r"bytes=(\d{0,18})-(\d{0,18})", wanted)) and any(asked.groups()):
        if asked[1]:
            start, end = int(asked[1]), min(size, int(asked[2] or size) + 1)
        else:
            start = max(0, size - int(asked[2]))
        if start >= end:
            return Response(status_code=416, headers={"content-range": f"bytes */{size}"})
        headers["content-range"], status = f"bytes {start}-{end - 1}/{size}", 206
    headers["content-length"] = str(end - start)

    async def pieces() -> AsyncIterator[bytes]:
        for offset in range(start, end, _BYTES_A_PIECE):
            yield (await read(offset, min(_BYTES_A_PIECE, end - offset))).data

    return StreamingResponse(pieces(), status, headers, shown or "application/octet-stream")


def _ending(name: str) -> str:
    return os.path.splitext(name)[1].lower()
