"""Where the suites keep their runs, and draw their curves for `make figures` to publish."""

import shutil
import subprocess
import sys
from pathlib import Path

FOLDER = Path("runs/benchmarks")


def emptied(name: str) -> Path:
    """Runs that were left there would resume, and be reported as if they were new."""
    shutil.rmtree(FOLDER / name, ignore_errors=True)
    return FOLDER / name


def draw(name: str, *options: str) -> None:
    """The runs in the folder of that name."""
    words = "plot", str(FOLDER / name), f"--to={FOLDER / name}.png", *options
    subprocess.run([sys.executable, "-m", "roving", *words], check=True)
