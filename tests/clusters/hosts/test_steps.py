"""Steps of an allocation, on this lab's Slurm."""

import pytest

pytest.register_assert_rewrite("slurm_steps")

from slurm_steps import *  # noqa: E402, F403
