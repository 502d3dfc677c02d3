"""Two bursts of work on an elastic pool, which holds no job between them.

Its arguments are the seconds of a task, and the CPUs and GPUs of a worker.
"""

import sys
import time

import roving

if __name__ == "__main__":
    seconds, cpu, gpu = map(float, sys.argv[1:])
    with roving.Pool(3, min_workers=0, idle_timeout=2, cpu=cpu, gpu=int(gpu)) as pool:
        for _ in range(2):
            pool.map(time.sleep, [seconds] * 6, chunksize=1)
            while roving.active_children():
                time.sleep(0.1)
            time.sleep(seconds / 2)
