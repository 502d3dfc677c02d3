"""Video files, written as their frames come."""

import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from PIL import Image

from roving._errors import RovingError
from roving._wording import describe_exit
from roving.rl._seeing.gif import GifWriter
from roving.rl._seeing.out_files import replacing

MOST_FPS = {".mp4": 40, ".gif": 20}

Write = Callable[[Image.Image], None]


@contextmanager
def open_video(path: Path, fps: float, width: int | None) -> Iterator[Write]:
    """The first frame decides the shape, and unless `width` does, the size."""
    is_gif = path.suffix.lower() == ".gif"
    with replacing(path) as partial, (_gif if is_gif else _mp4)(partial, fps) as append:
        sizes: list[tuple[int, int]] = []

        def write(picture: Image.Image) -> None:
            if not sizes:
                across = width or picture.width
                down = max(1, round(picture.height * across / picture.width))
                # The form of H.264 that every player takes has only even sizes.
                sizes.append((across, down) if is_gif else (across + across % 2, down + down % 2))
            append(picture.resize(sizes[0], Image.Resampling.HAMMING))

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
            yield lambda picture: picture.save(pipe, "PPM")
        pipe.close()
        if status := ffmpeg.wait():
            complaints.seek(0)
            said = complaints.readline().decode(errors="replace").strip()
            raise RovingError(
                f"The video was not written: ffmpeg {describe_exit(status)}. {said}".rstrip(". ")
                + ". Check that the disk has room, or write a .gif instead."
            )
