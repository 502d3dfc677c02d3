"""`roving eval --video` and `--watch`, judged by the pictures."""

import os
import subprocess
from pathlib import Path

import imageio_ffmpeg
import numpy as np
import pytest
from commands import ROVING, program, result, roving
from PIL import Image, ImageGrab, ImageSequence
from support import wait_until

from roving._runs import checkpoints
from roving.rl._envs.environment import resolve
from roving.rl._policy.layers import Architecture
from roving.rl._policy.policy import Policy
from roving.rl._policy_files import SavedPolicy
from roving.rl._settings import EnvSpec
from roving.rl._viz.video import GifWriter

# Every process that starts with this on its path finds no GL library but those in ALLOWED_GL.
HIDE_GL = """
import ctypes, os
load = ctypes.CDLL.__init__
def refuse(self, name, *args, **kwargs):
    if any(gl in str(name) for gl in {"EGL", "OSMesa"} - {os.environ.get("ALLOWED_GL")}):
        raise OSError(f"{name}: cannot open shared object file")
    load(self, name, *args, **kwargs)
ctypes.CDLL.__init__ = refuse
"""


@pytest.fixture(autouse=True)
def headless(tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    (tmp_path / "sitecustomize.py").write_text(HIDE_GL)
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}{os.pathsep}{Path(__file__).parent}")
    monkeypatch.setenv("ALLOWED_GL", "OSMesa")
    for name in ("DISPLAY", "WAYLAND_DISPLAY", "MUJOCO_GL", "PYOPENGL_PLATFORM", "SDL_VIDEODRIVER"):
        monkeypatch.delenv(name, raising=False)


def idle_policy(name, episode_steps=1000, **env_args):
    """The path of a checkpoint whose policy does nothing."""
    environment = resolve(name)
    architecture = Architecture(
        observations=environment.observations,
        actions=environment.actions,
        hidden=(),
        activation="tanh",
        bias=False,
        observation_clip=None,
    )
    ones = np.ones(architecture.observations.size, np.float32)
    policy = Policy(architecture, np.zeros(architecture.parameter_count, np.float32), ones, ones)
    env_spec = EnvSpec(
        environment=name,
        from_function=False,
        episode_steps=episode_steps,
        rebuild_env=False,
        env_args=env_args,
    )
    path = Path("../idle.safetensors")
    path.write_bytes(checkpoints.encode(SavedPolicy(policy, env_spec, 0).to_checkpoint()))
    return path


def gif_frames(path):
    with Image.open(path) as gif:
        frames = [
            (np.array(f.convert("RGB")), f.info["duration"]) for f in ImageSequence.Iterator(gif)
        ]
    return np.array([frame for frame, _ in frames], int), sum(time for _, time in frames) / 1000


def mp4_frames(path):
    facts, *frames = imageio_ffmpeg.read_frames(path)
    width, height = facts["size"]
    pixels = np.frombuffer(b"".join(frames), np.uint8).reshape(-1, height, width, 3)
    return pixels.astype(int), facts["duration"]


def orange(frame):
    """Where MuJoCo's robots are."""
    return frame[..., 0] > frame[..., 2] + 50


def test_a_video_has_every_step_in_order_and_leaves_the_returns_alone():
    policy = idle_policy("painters:Painter-v0")
    assert result("eval", policy, "--video=a.mp4") == result("eval", policy) | {"video": "a.mp4"}
    frames, seconds = mp4_frames("a.mp4")
    assert (frames.shape, seconds) == ((20, 32, 46, 3), 0.5)
    np.testing.assert_allclose(frames[:, 9, 9, 0], range(0, 240, 12), atol=5)


def test_a_gif_is_as_wide_and_as_long_as_asked_and_keeps_real_time():
    policy = idle_policy("painters:Painter-v0")
    roving("eval", policy, "--video=a.gif", "--video-width=90", "--video-seconds=0.8")
    frames, seconds = gif_frames("a.gif")
    assert (frames.shape, seconds) == ((16, 62, 90, 3), 0.8)
    np.testing.assert_allclose(
        frames[:, 9, 9, 0], [*range(0, 240, 24), *range(0, 144, 24)], atol=10
    )


def test_a_gif_stores_only_what_moves_and_finds_new_colours():
    still = (
        np.random.default_rng(0).integers(2, size=(64, 64, 1), dtype=np.uint8).repeat(3, 2) * 255
    )
    frames = np.array([still] * 20)
    for number in range(1, 20):
        frames[number, :4, number : number + 4] = 255, 0, 0
    sizes = []
    with open("a.gif", "wb") as file:
        writer = GifWriter(file, 15)
        for frame in frames:
            writer.write(Image.fromarray(frame))
            sizes.append(file.tell())
        writer.close()
    np.testing.assert_array_equal(gif_frames("a.gif")[0], frames)
    assert np.diff(sizes).max() < sizes[0] / 3


def test_classic_control_is_drawn_quietly_and_says_when_pygame_is_missing():
    command = "eval", idle_policy("CartPole-v1"), "--video=a.gif"
    said = roving(*command, without="pygame", status=1).stderr
    assert said.startswith("pygame is not installed. It comes with Roving's video extra")
    assert os.listdir() == []
    assert roving(*command).stderr == ""
    frames, _ = gif_frames("a.gif")
    assert (frames[0] != frames[-1]).any()


def test_mujoco_falls_back_to_osmesa_and_the_camera_follows_the_robot():
    policy = idle_policy("strays:Stray-v0", 3, width=64, height=64)
    assert roving("eval", policy, "--video=a.gif", "--episodes=1").stderr == ""
    assert orange(gif_frames("a.gif")[0][-1]).sum() > 20


@pytest.mark.parametrize(
    ("choice", "message"),
    [(None, "apt install libosmesa6"), ("egl", "apt install libegl1"), ("gl", "cannot be 'gl'")],
)
def test_a_missing_gl_library_is_one_line(choice, message):
    command = "eval", idle_policy("Hopper-v5", 3), "--video=a.mp4"
    (line,) = roving(*command, ALLOWED_GL=None, MUJOCO_GL=choice, status=1).stderr.splitlines()
    assert message in line
    assert os.listdir() == []


def test_a_failure_in_mid_film_keeps_the_old_file():
    Path("a.mp4").write_text("old")
    command = "eval", idle_policy("painters:Painter-v0"), "--video=a.mp4"
    said = roving(*command, OUT_OF_PAINT="1", status=1).stderr
    assert "could not be drawn: RuntimeError: out of paint" in said
    said = roving(*command, IMAGEIO_FFMPEG_EXE=program("false"), status=1).stderr
    assert "ffmpeg exited with status 1" in said
    assert {path.name: path.read_text() for path in Path().iterdir()} == {"a.mp4": "old"}


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--video=a.avi", "ends in .mp4 or .gif"),
        ("--video-width=99", "Add --video"),
        ("--video=a.gif", "Blind-v0 cannot be drawn"),
        ("--watch", "--watch found no display (DISPLAY is not set)"),
    ],
)
def test_a_mistake_is_one_line(option, message):
    said = roving("eval", idle_policy("painters:Blind-v0"), option, status=2).stderr
    (line,) = said.splitlines()
    assert message in line


@pytest.fixture
def display(monkeypatch):
    command = [program("Xvfb"), "-displayfd", "1", "-screen", "0", "320x240x24", "-nolisten", "tcp"]
    with subprocess.Popen([*command, "-noreset"], stdout=subprocess.PIPE, text=True) as server:
        try:
            monkeypatch.setenv("DISPLAY", name := f":{int(server.stdout.readline())}")
            yield name
        finally:
            server.terminate()


def test_a_window_shows_the_robot_until_escape_is_pressed(display):
    policy = idle_policy("Swimmer-v5", 400, width=96, height=96)
    command = [*ROVING, "eval", policy, "--watch"]  # Its 160 s are more than a test may take.
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as watching:

        def shows_the_robot():
            assert watching.poll() is None
            return orange(np.array(ImageGrab.grab(xdisplay=display), int)).sum() > 20

        try:
            wait_until(shows_the_robot, "the robot on the screen")
            keys = "search", "--onlyvisible", "--class", ".", "windowfocus", "--sync"
            subprocess.run([program("xdotool"), *keys], check=True)
            subprocess.run([program("xdotool"), "key", "Escape"], check=True)
            assert "Evaluation return" in watching.communicate()[0]
            assert watching.returncode == 0
        finally:
            watching.kill()
