"""JAX over several processes: each holds a part of one array, and all of them learn its sum.

roving run --replicas 3 -- python jax_sum.py
"""

import os

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import roving


def main():
    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    jax.distributed.initialize(  # JAX reads JAX_COORDINATOR_ADDRESS itself, but not these two.
        num_processes=int(os.environ["JAX_NUM_PROCESSES"]),
        process_id=int(os.environ["JAX_PROCESS_ID"]),
    )
    rank, size = jax.process_index(), jax.process_count()
    spread = NamedSharding(Mesh(jax.devices(), "devices"), PartitionSpec("devices"))
    mine = np.full(jax.local_device_count(), rank + 1)
    total = int(jax.make_array_from_process_local_data(spread, mine).sum())

    print(f"Process {rank} of {size} has the sum {total}.")
    if rank == 0:
        roving.log(total=total)


if __name__ == "__main__":
    main()
