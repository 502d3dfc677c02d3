"""The pages about code, packages and files, really run."""

import pytest

pytestmark = pytest.mark.timeout(600)


def test_find_files(reader):
    assert "[0, 1, 2, 3]" in reader.python()
    reader.write("train.py", "open('model.pt', 'w').write('weights')")
    reader.follow()
    assert (reader.folder / "model.pt").read_text() == "weights"
    assert (reader.folder / "runs/fit/run.json").exists()
