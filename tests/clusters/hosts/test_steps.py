"""Steps of an allocation, on this lab's Slurm."""

from slurm_steps import *  # noqa: F403
