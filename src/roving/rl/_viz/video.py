"""Write GIF and MP4 files as their frames come."""

import struct
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray
from PIL import GifImagePlugin, Image

from roving import RovingError
from roving._messages import describe_exit
from roving.runs import replacing

Pixels = NDArray[np.uint8]

_COLOURS = 63
_UNCHANGED = _COLOURS
"""The transparent index, which leaves a pixel as the frames before drew it."""
# In levels of 255. A pixel is left alone while it is this near, since runs of those pack well.
_NEAR = 10
# So that nothing flickers, a palette lasts until this share of the pixels has no colour in it,
# or the mean error has grown by this much.
_FAR, _SHARE_TOO_FAR, _DRIFT = 48, 0.001, 3
_LOOP_FOR_EVER = b"!\xff\x0bNETSCAPE2.0\x03\x01\x00\x00\x00"


class GifWriter:
    """Writes a small GIF a frame at a time. Pillow's own writer holds every frame until the end."""

    def __init__(self, file: BinaryIO, fps: float) -> None:
        self._file, self._fps = file, fps
        self._count = 0
        self._palette = np.zeros((1, 3), np.uint8)
        self._first_error = -np.inf
        self._shown: Pixels | None = None

    def write(self, image: Image.Image) -> None:
        pixels = np.asarray(image)
        indices = self._nearest(pixels)
        errors = _distance(self._palette[indices], pixels)
        if (errors > _FAR).mean() > _SHARE_TOO_FAR or errors.mean() > self._first_error + _DRIFT:
            self._palette = _palette_for(image)
            indices = self._nearest(pixels)
            self._first_error = _distance(self._palette[indices], pixels).mean()
        drawn = self._palette[indices]
        if self._shown is None:
            self._file.write(b"GIF89a" + struct.pack("<HH3x", *image.size) + _LOOP_FOR_EVER)
            self._shown = drawn
        else:
            stays = _distance(self._shown, pixels) <= np.maximum(_distance(drawn, pixels), _NEAR)
            self._shown[~stays] = drawn[~stays]
            indices[stays] = _UNCHANGED
        self._append(indices)

    def close(self) -> None:
        self._file.write(b";")

    def _nearest(self, pixels: Pixels) -> Pixels:
        packed = pixels.astype(np.int32) @ np.array([1 << 16, 1 << 8, 1], np.int32)
        _, first, places = np.unique(packed.ravel(), return_index=True, return_inverse=True)
        colours, palette = pixels.reshape(-1, 3)[first], self._palette.astype(np.float32)
        nearest = (np.square(palette).sum(axis=1) - colours @ (2 * palette.T)).argmin(axis=1)
        indices: Pixels = nearest.astype(np.uint8)[places].reshape(packed.shape)
        return indices

    def _append(self, indices: Pixels) -> None:
        changed = Image.fromarray(indices != _UNCHANGED).getbbox() or (0, 0, 1, 1)
        frame = Image.fromarray(indices).crop(changed)
        frame.putpalette(self._palette.tobytes().ljust(3 * (_COLOURS + 1), b"\0"))
        # A delay is in hundredths of a second. Rounding the total keeps the speed true.
        start, end = (round(100 * count / self._fps) for count in (self._count, self._count + 1))
        self._count += 1
        self._file.writelines(
            GifImagePlugin.getdata(
                frame,
                changed[:2],
                duration=10 * (end - start),
                transparency=_UNCHANGED,
                disposal=1,
                include_color_table=True,
            )
        )


def _palette_for(image: Image.Image) -> Pixels:
    # By count alone, the sky would get the colours that the robot needs. By coverage, it has bands.
    common = _COLOURS // 3
    parts = (
        image.quantize(common, Image.Quantize.MEDIANCUT),
        image.quantize(_COLOURS - common, Image.Quantize.MAXCOVERAGE, kmeans=1),
    )
    return np.concatenate([np.array(p.getpalette(), np.uint8).reshape(-1, 3) for p in parts])


def _distance(a: Pixels, b: Pixels) -> NDArray[np.int16]:
    distance: NDArray[np.int16] = np.abs(a.astype(np.int16) - b).max(axis=2)
    return distance


MOST_FPS = {".mp4": 40, ".gif": 20}

Write = Callable[[Image.Image], None]


@contextmanager
def open_video(path: Path, fps: float, width: int | None) -> Iterator[Write]:
    """Give a function that appends a frame. The first decides the shape, and `width` the size."""
    is_gif = path.suffix.lower() == ".gif"
    with replacing(path) as partial, (_gif if is_gif else _mp4)(partial, fps) as append:
        sizes: list[tuple[int, int]] = []

        def write(image: Image.Image) -> None:
            if not sizes:
                across = width or image.width
                down = max(1, round(image.height * across / image.width))
                # The form of H.264 that every player takes has only even sizes.
                sizes.append((across, down) if is_gif else (across + across % 2, down + down % 2))
            append(image.resize(sizes[0], Image.Resampling.HAMMING))

        yield write


@contextmanager
def _gif(path: Path, fps: float) -> Iterator[Write]:
    with path.open("wb") as file:
        writer = GifWriter(file, fps)
        yield writer.write
        writer.close()


@contextmanager
def _mp4(path: Path, fps: float) -> Iterator[Write]:
    # imageio's own writer does not say when ffmpeg has failed.
    from imageio_ffmpeg import get_ffmpeg_exe

    with ExitStack() as stack:
        complaints = stack.enter_context(tempfile.TemporaryFile())
        try:
            ffmpeg = subprocess.Popen(
                [
                    *(get_ffmpeg_exe(), "-loglevel", "error", "-y"),
                    *("-f", "image2pipe", "-c:v", "ppm", "-framerate", f"{fps:.6f}", "-i", "-"),
                    *("-c:v", "libx264", "-pix_fmt", "yuv420p", "-movflags", "+faststart", path),
                ],
                stdin=subprocess.PIPE,
                stdout=complaints,
                stderr=complaints,
                bufsize=0,
            )
        except (OSError, RuntimeError) as error:
            raise RovingError(f"Could not start ffmpeg: {error}. Write a .gif instead.") from error
        stack.enter_context(ffmpeg)
        stack.callback(ffmpeg.kill)
        pipe = ffmpeg.stdin
        assert pipe
        with suppress(BrokenPipeError):  # It has given up, and will have said why.
            yield lambda image: image.save(pipe, "PPM")
        pipe.close()
        if status := ffmpeg.wait():
            complaints.seek(0)
            said = complaints.readline().decode(errors="replace").strip()
            raise RovingError(
                f"The video was not written: ffmpeg {describe_exit(status)}. {said}".rstrip(". ")
                + ". Check that the disk has room, or write a .gif instead."
            )
