"""Running `roving` as a user does, in the working folder."""

import json
import os
import shutil
import subprocess
import sys

ROVING = [sys.executable, "-m", "roving"]


def roving(*arguments, status=0, without=None, **variables):
    """`without` is a package to hide. A variable that is None is unset."""
    command = ROVING
    if without:
        hide = f"import sys; sys.modules[{without!r}] = None; from roving._cli import main; main()"
        command = [sys.executable, "-c", hide]
    done = subprocess.run(
        [*command, *map(str, arguments)],
        env={key: value for key, value in (os.environ | variables).items() if value is not None},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    assert done.returncode == status, done.stderr
    assert "Traceback" not in done.stderr
    return done


def result(*arguments, **options):
    return json.loads(roving(*arguments, "--json", **options).stdout)


def program(name):
    path = shutil.which(name)
    assert path, f"{name} is not on PATH. See test-extras in CONTRIBUTING.md."
    return path
