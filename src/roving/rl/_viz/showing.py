"""`roving eval --video` and `--watch`: play episodes again, and draw them.

Returns are measured on other copies of the environment, so drawing cannot change them.
"""

import importlib
import itertools
import math
import os
import subprocess
import sys
from collections.abc import Callable, Generator, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import gymnasium
import numpy as np
from msgspec import Meta
from PIL import Image
from threadpoolctl import threadpool_limits

from roving import RovingError, UsageError
from roving._messages import describe_exit
from roving.rl._collect.evaluation import report_seeds
from roving.rl._collect.evaluator import Episode, Evaluator
from roving.rl._collect.games_evaluator import GamesEvaluator
from roving.rl._envs.environment import Env, Environment, build
from roving.rl._envs.errors import summarise
from roving.rl._envs.pettingzoo_rules import resolve_any
from roving.rl._extra import MissingExtra, require_extra
from roving.rl._league.against import Rival
from roving.rl._league.matches import Rules
from roving.rl._policy.team import member_for
from roving.rl._policy_files import SavedPolicy, load_saved
from roving.rl._settings import EnvSpec, Seed
from roving.rl._viz import out_path
from roving.rl._viz.video import MOST_FPS, open_video
from roving.runs import notice
from roving.settings import parse

if TYPE_CHECKING:
    from roving.rl._viz.window import Window

_GL_VARIABLE = "MUJOCO_GL"
_GL_PACKAGES = {"egl": "libegl1 libgl1-mesa-dri", "osmesa": "libosmesa6", "glfw": "libgl1"}
_GL_OFF = "", "disable", "disabled", "off", "0"
_GL_PROBE_SECONDS = 60
_GL_PROBE = """
import sys
sys.unraisablehook = lambda error: None  # A half-made context's complaints would hide the cause.
import mujoco
context = mujoco.GLContext(8, 8)
context.make_current()
mujoco.MjrContext(mujoco.MjModel.from_xml_string("<mujoco/>"), 100).free()
context.free()
"""


def choose_gl() -> str | None:
    """Choose the OpenGL library that MuJoCo draws with, or return why none works.

    MuJoCo reads the choice once, as it is imported, so call this before that. A wrong choice can
    abort the process, so each is tried in a process of its own.
    """
    if theirs := os.environ.get(_GL_VARIABLE):
        if theirs not in _GL_PACKAGES:
            return (
                f"{_GL_VARIABLE} cannot be {theirs!r}. Unset it, or use {', '.join(_GL_PACKAGES)}."
            )
        if failure := _gl_failure(theirs):
            return (
                f"MuJoCo cannot draw with {_GL_VARIABLE}={theirs} ({failure}). Unset it, or "
                f"install its library: on Debian or Ubuntu, `apt install {_GL_PACKAGES[theirs]}`."
            )
        return None
    candidates = list(_GL_PACKAGES) if sys.platform == "linux" else ["glfw"]
    for name in candidates:
        if not _gl_failure(name):
            os.environ[_GL_VARIABLE] = name
            return None
    return (
        f"MuJoCo found no OpenGL library to draw with (it tried {', '.join(candidates)}). "
        f"Install OSMesa: on Debian or Ubuntu, `apt install {_GL_PACKAGES['osmesa']}`."
    )


def _gl_failure(name: str) -> str | None:
    """Why MuJoCo cannot draw with this library, or None if it can."""
    try:
        # -P: a mujoco.py in the working folder is not the one that Gymnasium will get.
        done = subprocess.run(
            [sys.executable, "-P", "-c", _GL_PROBE],
            env={**os.environ, _GL_VARIABLE: name},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_GL_PROBE_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return f"no answer in {_GL_PROBE_SECONDS} s"
    if not done.returncode:
        return None
    return done.stderr.strip().rpartition("\n")[2][:200] or f"it {describe_exit(done.returncode)}"


_USUAL_FPS = 30
_WITH_PYGAME = "pettingzoo:classic/", "pettingzoo:mpe/"

Draw = Callable[[], Image.Image]
Viewer = Callable[[int, Draw], bool]
"""Gets the number of each step, and a function that draws it. Returns whether to go on."""
OnStep = Callable[[Env], None]


class _EndEpisode(BaseException):
    """Ends an episode from within. An evaluator would blame an Exception on the environment."""


class Camera:
    """Plays a saved policy in an environment that can be drawn."""

    def __init__(self, saved: SavedPolicy, rival: Rival | None = None) -> None:
        self._saved, self._rival = saved, rival
        env_spec = saved.env_spec
        plain = resolve_any(env_spec.environment, env_spec.env_args, env_spec.wrappers)
        env = build(plain.name, plain.make, agents=True)
        metadata = env.metadata
        self.is_mujoco = hasattr(env.unwrapped, "mujoco_renderer")
        with suppress(Exception):
            env.close()
        if "rgb_array" not in metadata.get("render_modes", ()):
            raise UsageError(
                f"Environment {plain.name} cannot be drawn: its metadata has no 'rgb_array' in "
                "render_modes. Add that, and a render() that returns the image."
            )
        self.fps = float(metadata.get("render_fps") or _USUAL_FPS)
        """The number of steps in a second of the simulated world."""

    def play(self, seeds: Sequence[int], stochastic: bool, viewer: Viewer) -> None:
        """Play an episode for each seed, and call `viewer` after each reset and step."""
        env_spec = self._saved.env_spec
        arguments = {**env_spec.env_args, "render_mode": "rgb_array"}
        drawable = resolve_any(env_spec.environment, arguments, env_spec.wrappers)
        steps = itertools.count()

        def on_step(env: Env) -> None:
            try:
                go_on = viewer(next(steps), lambda: _draw(env, env_spec))
            except Exception as error:
                raise _EndEpisode(error) from None
            if not go_on:
                raise _EndEpisode(None)

        play = self._games if drawable.agents else self._episodes
        with threadpool_limits(1), closing(play(drawable, seeds, stochastic, on_step)) as episodes:
            try:
                for episode in episodes:
                    if failure := episode.failure:
                        raise RovingError(
                            f"Environment {env_spec.environment} failed while it was being drawn. "
                            f"It {failure.summary}. Mend it, then run this again."
                        )
            except _EndEpisode as end:
                if error := end.args[0]:
                    raise error from error.__cause__

    def _episodes(
        self, drawable: Environment, seeds: Sequence[int], stochastic: bool, on_step: OnStep
    ) -> Generator[Episode, None, None]:
        policy, env_spec = self._saved.policy, self._saved.env_spec
        evaluator = Evaluator(
            lambda: _Watched(drawable.make(), on_step), policy.architecture, env_spec
        )
        with closing(evaluator):
            evaluator.load(policy)
            for seed in seeds:
                yield evaluator.play(seed, stochastic=stochastic)

    def _games(
        self, drawable: Environment, seeds: Sequence[int], stochastic: bool, on_step: OnStep
    ) -> Generator[Episode, None, None]:
        """Play episodes of several agents, or the games of the match, one at a time."""
        policy, env_spec, rival = self._saved.policy, self._saved.env_spec, self._rival
        built: list[Env] = []
        assert drawable.agents

        def make() -> Env:
            built[:] = [drawable.make()]
            built[0].reset()  # Its outer checks are never stepped, and would refuse to draw.
            return built[0]

        options: dict[str, Any] = {"stochastic": stochastic, "watch": lambda *_: on_step(built[0])}
        if rival and rival.member:
            rules = Rules(make, drawable.agents, env_spec, tuned=False)
            for game in rival.games(policy, drawable, seeds):
                yield from rules.play(
                    policy, rival.member, [game], opening=rival.opening, **options
                )
            return
        members = [member_for(policy, name) for name in drawable.agents.names]
        with closing(GamesEvaluator(make, drawable.agents, env_spec, tuned=False)) as evaluator:
            for seed in seeds:
                yield from evaluator.match(members, [seed], **options)


class _Watched(gymnasium.Wrapper[Any, Any, Any, Any]):
    def __init__(self, env: Env, on_step: OnStep) -> None:
        super().__init__(env)
        self._on_step = on_step
        _follow_the_robot(env)

    def reset(self, **arguments: Any) -> Any:
        returned = self.env.reset(**arguments)
        self._on_step(self.env)
        return returned

    def step(self, action: Any) -> Any:
        returned = self.env.step(action)
        self._on_step(self.env)
        return returned


def _follow_the_robot(env: Env) -> None:
    """Choose MuJoCo's tracking camera. A good policy soon leaves the standing one's sight."""
    inner: Any = env.unwrapped
    if hasattr(inner, "mujoco_renderer") and inner.camera_name is None and inner.camera_id is None:
        mujoco = importlib.import_module("mujoco")
        # With no such camera this is -1, the standing one.
        camera = mujoco.mj_name2id(inner.model, mujoco.mjtObj.mjOBJ_CAMERA, "track")
        inner.mujoco_renderer.camera_id = camera


def _draw(env: Env, env_spec: EnvSpec) -> Image.Image:
    try:
        frame = np.asarray(env.render())
    except Exception as error:
        if isinstance(error, gymnasium.error.DependencyNotInstalled) and "pygame" in str(error):
            raise MissingExtra("pygame", "video") from None
        raise RovingError(
            f"Environment {env_spec.environment} could not be drawn: {summarise(error)}. "
            "Check that its render() works outside Roving."
        ) from error
    if frame.dtype != np.uint8 or frame.shape[2:] not in ((3,), (4,)) or not frame.size:
        raise RovingError(
            f"Environment {env_spec.environment} drew {frame.dtype} of shape {frame.shape}. "
            "Its render() must return uint8 of shape (height, width, 3)."
        )
    return Image.fromarray(frame).convert("RGB")


_MOST_FPS_IN_A_WINDOW = 60


class Video(NamedTuple):
    """The arguments of `--video` and its options."""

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


class Display:
    """A video or a window, or both. Make it before the run is played, which may import MuJoCo."""

    def __init__(self, run: str, rival: Rival | None, video: Video | None, watch: bool) -> None:
        if rival and rival.member is None:
            raise UsageError(
                "A game against a person is shown at the terminal. Drop --video and --watch."
            )
        env_spec, self._rival, self._video = load_saved(run).env_spec, rival, video
        self._window = _ready_pygame(env_spec.environment, watch)
        may_be_mujoco = not env_spec.from_function and _may_be_mujoco(env_spec.environment)
        self._no_gl = choose_gl() if may_be_mujoco else None
        # With any other wrong value, MuJoCo cannot even be imported.
        if self._no_gl and os.environ.get(_GL_VARIABLE, "") not in _GL_OFF:
            raise RovingError(self._no_gl)

    def show(self, saved: SavedPolicy, episodes: int, seed: object, stochastic: bool) -> None:
        """Play again the episodes that were measured."""
        seeds = report_seeds(episodes, parse("seed", seed, Seed))
        camera = Camera(saved, self._rival)
        if self._no_gl and camera.is_mujoco:
            raise RovingError(self._no_gl)
        if video := self._video:
            _record(camera, seeds if video.seconds else seeds[:1], stochastic, video)
        if self._window:
            with closing(self._window):
                _watch(camera, seeds, stochastic, self._window)


def _ready_pygame(title: str, watch: bool) -> "Window | None":
    """Keep pygame from looking for a sound card or a display, and make the window for `--watch`."""
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
    os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
    if not watch:
        os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
        return None
    require_extra("video", "pygame")
    from roving.rl._viz.window import Window

    return Window(title)


def _may_be_mujoco(environment: str) -> bool:
    """Guess from the registry alone, since importing a user's module may import MuJoCo."""
    entry_point = str(getattr(gymnasium.registry.get(environment), "entry_point", ""))
    is_known = entry_point.startswith("gymnasium.envs.") or environment.startswith(_WITH_PYGAME)
    return "mujoco" in entry_point or not is_known


def _record(camera: Camera, seeds: list[int], stochastic: bool, video: Video) -> None:
    stride = math.ceil(camera.fps / MOST_FPS[video.path.suffix.lower()])
    recorded = 0.0
    with open_video(video.path, camera.fps / stride, video.width) as write:

        def viewer(step: int, draw: Draw) -> bool:
            nonlocal recorded
            recorded = (step + 1) / camera.fps
            if step % stride == 0:
                write(draw())
            return recorded < (video.seconds or math.inf)

        camera.play(seeds, stochastic, viewer)
    if video.seconds and recorded < video.seconds:
        notice(f"The episodes ended after {recorded:.1f} s of video. For more, raise --episodes.")


def _watch(camera: Camera, seeds: list[int], stochastic: bool, window: "Window") -> None:
    stride = math.ceil(camera.fps / _MOST_FPS_IN_A_WINDOW)

    def viewer(step: int, draw: Draw) -> bool:
        if step % stride == 0 and not window.is_behind(step / camera.fps):
            window.show(draw(), step / camera.fps)
        return not window.is_closed

    camera.play(seeds, stochastic, viewer)
