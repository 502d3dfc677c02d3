"""Steps of an allocation, on a current Slurm, which gives a batch script the step number -5."""

import pytest

pytest.register_assert_rewrite("slurm_steps")

from slurm_steps import *  # noqa: E402, F403
