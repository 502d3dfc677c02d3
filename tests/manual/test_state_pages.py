"""The pages about what workers inherit, really run."""

import pytest

pytestmark = pytest.mark.timeout(600)


def test_inheritance(reader):
    assert "[10, 20]" in reader.python()
