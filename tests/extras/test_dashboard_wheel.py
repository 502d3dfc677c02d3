import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_the_wheel_has_every_asset_of_the_dashboard(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "--target=wheel", "--directory", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    (wheel,) = tmp_path.glob("*.whl")
    files = (ROOT / "src/roving/_dashboard/assets").rglob("*.*")
    assets = {file.relative_to(ROOT / "src").as_posix() for file in files}
    assert "roving/_dashboard/assets/vendor/uPlot.LICENSE" in assets
    with zipfile.ZipFile(wheel) as archive:
        assert assets <= set(archive.namelist())
