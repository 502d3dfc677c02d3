"""Playing episodes again, to be looked at.

Returns are measured on other copies of the environment, so drawing cannot change them.
"""

import importlib
import itertools
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from typing import Any

import gymnasium
import numpy as np
from PIL import Image
from threadpoolctl import threadpool_limits

from roving._errors import MissingExtra, RovingError, UsageError
from roving.rl._collect.evaluator import Evaluator
from roving.rl._envs.environment import Env, build, resolve, summarise
from roving.rl._policy.files import Rules, SavedPolicy

_USUAL_FPS = 30

Draw = Callable[[], Image.Image]
Viewer = Callable[[int, Draw], bool]
"""Gets the number of each moment, and a way to draw it. Returns whether to go on."""


class _Cut(BaseException):
    """Ends an episode from within. An evaluator would blame an Exception on the environment."""


class Camera:
    def __init__(self, saved: SavedPolicy) -> None:
        self._saved = saved
        rules = saved.rules
        plain = resolve(rules.environment, rules.env_args, rules.wrappers)
        env = build(plain.name, plain.make)
        metadata = env.metadata
        self.is_mujoco = hasattr(env.unwrapped, "mujoco_renderer")
        with suppress(Exception):
            env.close()
        if "rgb_array" not in metadata.get("render_modes", ()):
            raise UsageError(
                f"Environment {plain.name} cannot be drawn: its metadata has no 'rgb_array' in "
                "render_modes. Add that, and a render() that returns the picture."
            )
        self.fps = float(metadata.get("render_fps") or _USUAL_FPS)
        """How many steps make a second."""

    def roll(self, seeds: Sequence[int], stochastic: bool, viewer: Viewer) -> None:
        policy, rules = self._saved.policy, self._saved.rules
        arguments = {**rules.env_args, "render_mode": "rgb_array"}
        drawable = resolve(rules.environment, arguments, rules.wrappers)
        moments = itertools.count()

        def look(env: Env) -> None:
            try:
                go_on = viewer(next(moments), lambda: _draw(env, rules))
            except Exception as error:
                raise _Cut(error) from None
            if not go_on:
                raise _Cut(None)

        evaluator = Evaluator(lambda: _Watched(drawable.make(), look), policy.architecture, rules)
        with threadpool_limits(1), closing(evaluator):
            evaluator.load(policy)
            try:
                for seed in seeds:
                    if failure := evaluator.play(seed, stochastic=stochastic).failure:
                        raise RovingError(
                            f"Environment {rules.environment} failed while it was being drawn. "
                            f"It {failure.summary}. Mend it, then run this again."
                        )
            except _Cut as cut:
                if error := cut.args[0]:
                    raise error from error.__cause__


class _Watched(gymnasium.Wrapper[Any, Any, Any, Any]):
    def __init__(self, env: Env, look: Callable[[Env], None]) -> None:
        super().__init__(env)
        self._look = look
        _follow_the_robot(env)

    def reset(self, **arguments: Any) -> Any:
        answer = self.env.reset(**arguments)
        self._look(self.env)
        return answer

    def step(self, action: Any) -> Any:
        answer = self.env.step(action)
        self._look(self.env)
        return answer


def _follow_the_robot(env: Env) -> None:
    """Newer Gymnasiums leave the camera standing, and a good policy is soon out of sight."""
    inner: Any = env.unwrapped
    if hasattr(inner, "mujoco_renderer") and inner.camera_name is None and inner.camera_id is None:
        mujoco = importlib.import_module("mujoco")
        # With no such camera this is -1, the standing one.
        camera = mujoco.mj_name2id(inner.model, mujoco.mjtObj.mjOBJ_CAMERA, "track")
        inner.mujoco_renderer.camera_id = camera


def _draw(env: Env, rules: Rules) -> Image.Image:
    try:
        frame = np.asarray(env.render())
    except Exception as error:
        if isinstance(error, gymnasium.error.DependencyNotInstalled) and "pygame" in str(error):
            raise MissingExtra("pygame", "video") from None
        raise RovingError(
            f"Environment {rules.environment} could not be drawn: {summarise(error)}. "
            "Check that its render() works outside Roving."
        ) from error
    if frame.dtype != np.uint8 or frame.shape[2:] not in ((3,), (4,)) or not frame.size:
        raise RovingError(
            f"Environment {rules.environment} drew {frame.dtype} of shape {frame.shape}. "
            "Its render() must return uint8 of shape (height, width, 3)."
        )
    return Image.fromarray(frame).convert("RGB")
