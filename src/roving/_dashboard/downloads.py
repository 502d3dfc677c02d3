"""Send a run's files. Only pictures and videos are shown, since a run may write HTML or SVG."""

import os
import re
from collections.abc import AsyncIterator, Awaitable, Callable
from urllib.parse import quote

from starlette.responses import Response, StreamingResponse

from roving._dashboard.storage import FilePiece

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


def kind_of(name: str) -> str:
    if shown := _SHOWN.get(_ending(name)):
        return shown.partition("/")[0]
    return (
        "checkpoint" if name.startswith("checkpoints/") or name.endswith(_CHECKPOINTS) else "file"
    )


async def response(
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
