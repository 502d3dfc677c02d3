"""Count the CPUs that this process may use, and keep libraries' threads within a share of them."""

import math
import os
from collections.abc import Iterator, Mapping

from roving._messages import notice
from roving._variables import STEP_OF

_THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "BLIS_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "NUMEXPR_NUM_THREADS",
)
# They choose among kernels that round differently, so a run repeats only if its jobs have them too.
_ARITHMETIC_VARIABLES = (
    "OPENBLAS_CORETYPE",
    "OPENBLAS_L2_SIZE",
    "MKL_CBWR",
    "NPY_DISABLE_CPU_FEATURES",
    "NPY_ENABLE_CPU_FEATURES",
    "PYTHONHASHSEED",
)


def arithmetic_variables() -> dict[str, str]:
    """Return the variables set here that affect arithmetic, for jobs to have too."""
    return {name: os.environ[name] for name in _ARITHMETIC_VARIABLES if name in os.environ}


def cpu_count() -> int:
    """Return the number of CPUs that this process may use, which is at least 1.

    Unlike `multiprocessing.cpu_count`, this is not the size of the machine. It is the least of the
    process's CPU affinity, its cgroup's quota (rounded up) and its Slurm allocation. It takes no
    arguments, and does not raise: a limit that cannot be read is ignored.

    Example:
        with roving.Pool(max(1, roving.cpu_count() - 1)) as pool:  # leave one for the driver
            squares = pool.map(square, range(100))
    """
    affinity = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min([affinity or 1, *cgroup_quotas(), *_slurm_allocations()])


def _slurm_allocations() -> Iterator[int]:
    """Yield the task's own CPUs if it asked for some, or else the job's CPUs on this node."""
    for name in ("SLURM_CPUS_PER_TASK", "SLURM_CPUS_ON_NODE"):
        value = os.environ.get(name, "")
        if value.isdecimal() and int(value):
            yield int(value)
            return


def warn_of_idle_nodes() -> None:
    """Tell the user, once, that local workers leave the other nodes of a Slurm allocation idle."""
    nodes = os.environ.get("SLURM_JOB_NUM_NODES", "")
    # A program that `srun` has started on every node uses them all.
    if nodes not in ("", "1", os.environ.get("SLURM_STEP_NUM_NODES")) and STEP_OF not in os.environ:
        notice(
            f"This Slurm allocation has {nodes} nodes, but the backend is local, so all workers "
            "run on this machine. To use every node, set ROVING_BACKEND=slurm, or give "
            "`roving run` the option --workers-on slurm."
        )


def cgroup_quotas(proc: str = "/proc/self") -> Iterator[int]:
    """Yield the quota, rounded up, of this process's cgroup and of each one above it."""
    for folder in _cgroup_folders(proc):
        version_2 = _read(f"{folder}/cpu.max").split()
        version_1 = [_read(f"{folder}/cpu.cfs_{name}_us").strip() for name in ("quota", "period")]
        for words in (version_2, version_1):
            if len(words) == 2 and all(word.isdecimal() and int(word) for word in words):
                yield math.ceil(int(words[0]) / int(words[1]))


def _cgroup_folders(proc: str) -> Iterator[str]:
    groups = {}
    for line in _read(f"{proc}/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            groups["cgroup" if controllers else "cgroup2"] = path
    for line in _read(f"{proc}/mountinfo").splitlines():
        mount, _, filesystem = line.partition(" - ")
        kind, options = filesystem.split()[0], filesystem.split()[-1]
        if kind not in groups or (kind == "cgroup" and "cpu" not in options.split(",")):
            continue
        # In a container, the mount shows only the part of the hierarchy below `root`.
        root, folder = mount.split()[3:5]
        yield folder
        below = os.path.relpath(groups[kind], root)
        if below != "." and not below.startswith(".."):
            for name in below.split("/"):
                folder = f"{folder}/{name}"
                yield folder


def _read(path: str) -> str:
    try:
        with open(path, errors="surrogateescape") as file:
            return file.read()
    except OSError:
        return ""


def cap_threads(environment: Mapping[str, str], threads: int) -> dict[str, str]:
    """Return `environment` with BLAS and OpenMP held to `threads`, unless the user has chosen."""
    # Each library's own variable overrides OpenMP's, and so would undo that choice.
    if environment.get("OMP_NUM_THREADS"):
        return dict(environment)
    caps = {name: str(threads) for name in _THREAD_VARIABLES if not environment.get(name)}
    return {**environment, **caps}
