"""The pages about code, packages and files, really run."""

import pytest

pytestmark = pytest.mark.timeout(600)


def test_files(reader):
    assert "[0, 1, 2, 3]" in reader.python()
