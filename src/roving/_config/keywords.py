"""The keywords of `roving.init` and `roving.submit`, for editors and type checkers.

Made by tools/generate.py from the source. Change that, and run it again.
"""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypedDict


class _Settings(TypedDict, total=False):
    """The built-in settings."""

    supervised: bool
    """Rehearse for a cluster: run local workers as if on other hosts, over TLS."""
    workers_per_job: int
    """How many of a pool's workers share one job."""
    worker_cpu: float
    """Each worker's CPUs, unless `roving.meta` or the pool gives them."""
    worker_gpu: float
    """Each worker's GPUs, unless `roving.meta` or the pool gives them."""
    worker_memory: float | str
    """Each worker's memory, such as `4G`, unless `roving.meta` or the pool gives it."""
    lost_after: float | str
    """How long a worker may be stopped, or a job silent, before it counts as lost."""
    start_timeout: float | str
    """How long a job may take to call the driver, or an attached driver to start."""
    interface: str
    """The driver's network interface, by name or IPv4 address, at which Slurm's and Ray's jobs and
    invited machines call it."""
    ports: int | str
    """The port or range in which the driver listens, such as `50000-50100`."""
    replica_ports: int | str
    """The range from which replicas and a ring's members get their ports."""
    warn_after: float | str
    """How long machines may stand idle before Roving warns of the waste."""
    image: str
    """Run jobs in this image."""
    base_image: str
    """The image on which the project's packages are installed."""
    registry: str
    """Where built images are pushed."""
    ship: bool
    """Send the working folder to jobs, which is the default."""
    ship_limit: float | str
    """The size of the largest working folder that is sent to jobs."""
    include: str | os.PathLike[str] | Sequence[str | os.PathLike[str]]
    """Send this file or folder to jobs, even though Git or `.rovingignore` ignores it."""
    volume: Sequence[str]
    """Mount a claim (Kubernetes) or a folder (Docker, Apptainer) in the driver and its workers, at
    `/persistent` by default, and keep the run folder on it."""
    env: Sequence[str] | Mapping[str, object]
    """Set a variable in the driver and its workers."""
    secret: Sequence[str]
    """Pass on this shell's variable, and never print its value or write it to a record."""
    workers_on: str
    """Where the workers run."""
    cpu: float
    """The CPUs of the driver, which is the command itself."""
    gpu: float
    """The driver's GPUs."""
    memory: float | str
    """The driver's memory, such as `4G`."""
    time: float | str
    """The driver's time limit, such as `90m` or `1:30:00`."""
    nodes: int
    """On Slurm, the nodes of the driver's allocation, over which its workers are spread."""
    name: str
    """The run's name."""
    out: str | os.PathLike[str]
    """The run folder, which is `runs/NAME` by default."""
    after: Any
    """Start when this run, array or sweep has finished with status 0."""
    mirror: str
    """Copy checkpoints, the best policy, snapshots, metrics and `run.json` to `URL/NAME` in an
    fsspec store, every 30 s and at the end."""
    requeue: int
    """Start the command again up to this many times after its time limit, and on Kubernetes and
    Slurm as often after its job is lost."""
    signal: str
    """The signal, such as `USR1`, that warns the command of a time limit, a preemption or `roving
    stop`."""
    fetch_limit: float | str
    """If a job has written more than this in its working folder, those files wait for `roving
    fetch`."""
    discard: bool
    """Fetch none of the run's files, and let its job be removed without them."""
    detach: bool
    """Print the run's name and return."""
    dry_run: bool
    """Print what would be sent to the engine."""
    up: bool
    """Prepare the target first: create the namespace (Kubernetes), pull the image afresh (Docker)
    or make the virtual environments (SSH)."""
    down: bool
    """Have the engine forget the job as soon as its files are safe."""
    user: str | int
    connect: Literal["auto", "dial", "forward"]
    network: Callable[..., Any] | str
    """The network that containers join."""
    docker_host: str
    """The engine's address."""
    context: str
    """The kubeconfig's context."""
    namespace: str
    """The namespace of all that Roving makes."""
    service_account: str
    """The account of all of a run's pods."""
    pull_secrets: Sequence[str]
    """The names of Secrets with which to pull images."""
    node_selector: Mapping[str, str]
    """A table of the labels that a pod's node must have."""
    tolerations: Sequence[str | Mapping[str, Any]]
    """The taints that pods tolerate, each as `KEY[=VALUE][:EFFECT]` or as a table."""
    pod_template: str | Mapping[str, Any]
    """A YAML file or a table that is laid over every pod."""
    platform: str
    """What images are built for, such as `linux/arm64`."""
    ttl: float | str
    """How long an ended driver's Job is kept if no one removes it."""
    storage_class: str
    """The class of a run's own claim, and of the claim for code of over 12 MB packed, which runs
    share if it gives `ReadWriteMany`."""
    claim_size: float | str
    """The size of a run's own claim."""
    queue: str | int
    cpu_limit: float
    """The CPU limit of each pod."""
    secret_from: Sequence[str]
    """A Secret of the namespace, as `NAME` or `NAME:KEY`, whose keys become variables of the
    driver, its workers and its replicas."""
    partition: str | int
    """The partition of the driver and its arrays."""
    clusters: str | int
    """The cluster that takes the jobs, as in `sbatch --clusters`."""
    account: str | int
    """The account that is charged, as in `sbatch --account`."""
    qos: str | int
    """The quality of service, as in `sbatch --qos`."""
    constraint: str
    """The features that nodes must have, as in `sbatch --constraint`."""
    gpu_type: str | int
    """The type in `--gres=gpu:TYPE:N`."""
    worker_time: float | str
    """The time limit of a workers' job."""
    setup: Sequence[str]
    """Bash lines that run first in every job."""
    sbatch: Sequence[str]
    """Any other options for the driver's job and for arrays of workers."""
    srun: Sequence[str]
    """Any other options for job steps."""
    apptainer: Sequence[str]
    """Further options for `apptainer exec`, which runs the `image`."""
    workers_as: Literal["array", "auto", "steps"]
    """Whether workers are a job `array` or `steps` of the driver's allocation."""
    python: str | os.PathLike[str]
    job_folder: str | os.PathLike[str]
    hosts: Sequence[str]
    """The hosts, by their names as `ssh` takes them."""
    ssh_options: Sequence[str]
    """Options for this machine's `ssh`, such as `"-F other-config"`."""
    environment: str
    """The venv's name, to use one that was made for other requirements."""
    address: str
    """The cluster, as `HOST:6379` or `ray://HOST:10001`."""
    dashboard: str
    """The address of the Jobs API."""
    token_file: str | os.PathLike[str]
    """A file that holds the cluster's token."""
    autoscale: bool
    """Wait for a node that does not exist yet."""
    resources: Mapping[str, float]
    """The custom resources that each worker or replica needs, such as `{ TPU = 4 }`."""
    pip: bool
    """Have Ray install the project's requirements and Roving's."""
    runtime_env: Mapping[str, Any]
    """A table of anything else for Ray's runtime environment, except `working_dir`."""
    option: Mapping[str, Any]
    """Any other settings, such as a plug-in's."""


class InitSettings(_Settings, total=False):
    """The keywords of `init`, with Fiber's."""

    cpu_per_job: Any
    debug: Any
    default_backend: Any
    default_image: Any
    ipc_active: Any
    ipc_admin_master_port: Any
    ipc_admin_worker_port: Any
    kubernetes_namespace: Any
    log_file: Any
    log_level: Any
    mem_per_job: Any
    merge_output: Any
    use_bash: Any
    use_push_queue: Any


class LaunchOptions(_Settings, total=False):
    """The keywords of `submit`, with a group's."""

    replicas: int | None
    restarts: int | None
    roles: Mapping[str, Any] | None
