"""What `roving eval --video` and `--watch` do beyond measuring returns."""

import math
import os
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NamedTuple

import gymnasium
from msgspec import Meta

from roving._errors import RovingError, require_extra
from roving._messages import notice
from roving.rl._collect.evaluation import Returns, evaluate, report_seeds
from roving.rl._parsing import parse
from roving.rl._policy.files import SavedPolicy, load_saved
from roving.rl._settings import Batch
from roving.rl._viz.camera import Camera, Draw
from roving.rl._viz.graphics import choose_gl
from roving.rl._viz.out_files import out_path
from roving.rl._viz.video import MOST_FPS, open_video

if TYPE_CHECKING:
    from roving.rl._viz.window import Window

_MOST_FPS_IN_A_WINDOW = 60


class Video(NamedTuple):
    path: Path
    width: int | None
    seconds: float | None

    @classmethod
    def parse(cls, path: str, width: str | None, seconds: str | None) -> "Video":
        video = cls(
            out_path("--video", path, list(MOST_FPS)),
            parse("--video-width", width, Annotated[int, Meta(ge=16, le=4096)] | None),
            parse("--video-seconds", seconds, Annotated[float, Meta(gt=0)] | None),
        )
        if video.path.suffix.lower() == ".mp4":
            require_extra("video", "imageio_ffmpeg")
        return video


def evaluate_and_show(
    run: str,
    *,
    episodes: object,
    stochastic: bool,
    video: Video | None,
    watch: bool,
    anyway: bool = False,
) -> tuple[SavedPolicy, Returns]:
    seeds = report_seeds(parse("episodes", episodes, Batch))
    rules = load_saved(run).rules
    window = _ready_pygame(rules.environment, watch)
    may_be_mujoco = not rules.from_function and _may_be_mujoco(rules.environment)
    no_gl = choose_gl() if may_be_mujoco else None
    # With any other wrong value, MuJoCo cannot even be imported.
    if no_gl and os.environ.get("MUJOCO_GL", "") not in ("", "disable", "disabled", "off", "0"):
        raise RovingError(no_gl)
    saved, returns = evaluate(run, episodes=episodes, stochastic=stochastic, anyway=anyway)
    camera = Camera(saved)
    if no_gl and camera.is_mujoco:
        raise RovingError(no_gl)
    if video:
        _film(camera, seeds if video.seconds else seeds[:1], stochastic, video)
    if window:
        with closing(window):
            _watch(camera, seeds, stochastic, window)
    return saved, returns


def _ready_pygame(title: str, watch: bool) -> "Window | None":
    """Environments that draw with pygame start all of it, and it would look for a sound card."""
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
    os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
    if not watch:
        os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
        return None
    require_extra("video", "pygame")
    from roving.rl._viz.window import Window

    return Window(title)


def _may_be_mujoco(environment: str) -> bool:
    """It must be judged unseen: importing a user's module may import MuJoCo."""
    entry_point = str(getattr(gymnasium.registry.get(environment), "entry_point", ""))
    return "mujoco" in entry_point or not entry_point.startswith("gymnasium.envs.")


def _film(camera: Camera, seeds: list[int], stochastic: bool, video: Video) -> None:
    stride = math.ceil(camera.fps / MOST_FPS[video.path.suffix.lower()])
    filmed = 0.0
    with open_video(video.path, camera.fps / stride, video.width) as write:

        def viewer(moment: int, draw: Draw) -> bool:
            nonlocal filmed
            filmed = (moment + 1) / camera.fps
            if moment % stride == 0:
                write(draw())
            return filmed < (video.seconds or math.inf)

        camera.roll(seeds, stochastic, viewer)
    if video.seconds and filmed < video.seconds:
        notice(f"The episodes ended after {filmed:.1f} s of video. For more, raise --episodes.")


def _watch(camera: Camera, seeds: list[int], stochastic: bool, window: "Window") -> None:
    stride = math.ceil(camera.fps / _MOST_FPS_IN_A_WINDOW)

    def viewer(moment: int, draw: Draw) -> bool:
        if moment % stride == 0 and not window.is_behind(moment / camera.fps):
            window.show(draw(), moment / camera.fps)
        return not window.is_closed

    camera.roll(seeds, stochastic, viewer)
