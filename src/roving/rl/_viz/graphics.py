"""Finding a way for MuJoCo to draw on this machine.

MuJoCo chooses its GL library once, as it is imported, and a wrong choice can abort the process.
So each is tried in a process of its own.
"""

import os
import subprocess
import sys

from roving._messages import describe_exit

_VARIABLE = "MUJOCO_GL"
_PACKAGES = {"egl": "libegl1 libgl1-mesa-dri", "osmesa": "libosmesa6", "glfw": "libgl1"}
_PATIENCE_SECONDS = 60
_TRIAL = """
import sys
sys.unraisablehook = lambda error: None  # A half-made context's complaints would hide the cause.
import mujoco
context = mujoco.GLContext(8, 8)
context.make_current()
mujoco.MjrContext(mujoco.MjModel.from_xml_string("<mujoco/>"), 100).free()
context.free()
"""


def choose_gl() -> str | None:
    """Call it before MuJoCo is imported. If nothing works, returns one line that says so."""
    if theirs := os.environ.get(_VARIABLE):
        if theirs not in _PACKAGES:
            return f"{_VARIABLE} cannot be {theirs!r}. Unset it, or use {', '.join(_PACKAGES)}."
        if failure := _try(theirs):
            return (
                f"MuJoCo cannot draw with {_VARIABLE}={theirs} ({failure}). Unset it, or install "
                f"its library: on Debian or Ubuntu, `apt install {_PACKAGES[theirs]}`."
            )
        return None
    candidates = list(_PACKAGES) if sys.platform == "linux" else ["glfw"]
    for name in candidates:
        if not _try(name):
            os.environ[_VARIABLE] = name
            return None
    return (
        f"MuJoCo found no OpenGL library to draw with (it tried {', '.join(candidates)}). "
        f"Install OSMesa: on Debian or Ubuntu, `apt install {_PACKAGES['osmesa']}`."
    )


def _try(name: str) -> str | None:
    """Why it does not work."""
    try:
        # -P: a mujoco.py in the working folder is not the one that Gymnasium will get.
        done = subprocess.run(
            [sys.executable, "-P", "-c", _TRIAL],
            env={**os.environ, _VARIABLE: name},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_PATIENCE_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return f"no answer in {_PATIENCE_SECONDS} s"
    if not done.returncode:
        return None
    return done.stderr.strip().rpartition("\n")[2][:200] or f"it {describe_exit(done.returncode)}"
