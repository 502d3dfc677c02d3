"""A ring, as in Fiber: one function runs in every member, and the members reduce together.

python ring.py
ROVING_BACKEND=slurm python ring.py
"""

import torch
from torch import distributed

import roving


def connect(ring):
    distributed.init_process_group("gloo")  # Roving has set RANK, MASTER_ADDR and the rest.


def add_up(rank, size):
    total = torch.tensor(rank + 1)
    distributed.all_reduce(total)
    print(f"Rank {rank} of {size} has the sum {total}.")
    distributed.destroy_process_group()


if __name__ == "__main__":
    roving.Ring(3, add_up, connect).run()
